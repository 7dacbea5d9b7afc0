"""The programs that a runner's build needs, each checked before the long compile."""

import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from nbhelpers._core import Check, process, shorten
from nbhelpers.build.options import TOOLCHAIN_FILE
from nbhelpers.build.source import first_match

FROM_CONDA = "`make` installs it from environment.yml when conda, mamba or micromamba is present."
OLDEST_CMAKE, OLDEST_NDK = (3, 26), 27
GET_NDK = (
    'Install r28c with `sdkmanager "ndk;28.2.13676358"`, or in Android Studio under SDK Manager > '
    "SDK Tools. If it is in an unusual place, set ANDROID_NDK or the parameter `ndk`. "
    "A built runner, given as `runner`, needs no tools."
)
TORCH_HEADER = "ATen/cpu/vec/vec.h"  # ExecuTorch's optimized kernels include it
# One shader for each extension that ExecuTorch's need and that the NDK's glslc lacks.
PROBE_SHADERS = {
    "vulkan1.1": "#extension GL_EXT_integer_dot_product : require\n"
    "layout(std430, binding = 0) buffer B { int v[]; };\n"
    "void main() { v[0] = dotPacked4x8AccSatEXT(v[1], v[2], v[3]); }\n",
    "vulkan1.3": "#extension GL_KHR_cooperative_matrix : require\nvoid main() {}\n",
}


def which(program: str) -> str | None:
    return shutil.which(program, path=process.search_path())


def check_tools(platform: str, ndk: str = "") -> Iterator[Check]:
    if not platform.startswith(("android-", "linux-")):
        yield Check("system", platform, False, "host_vulkan needs Linux. Turn it off.")
    yield check_cmake(which("cmake"))
    yield check_glslc(which("glslc"))
    # flatc is built for this computer even when the runner is for a phone.
    for name in ("ninja", "git", "make", "c++"):
        fix = f"Install {name} with your system's packages."
        yield Check(name, "found" if which(name) else "missing", bool(which(name)), fix)
    headers = find_torch_headers()
    found = f"{TORCH_HEADER} is {'present' if headers else 'missing'}"
    yield Check("torch's headers", found, bool(headers), "Install torch again.")
    if platform.startswith("android-"):
        yield check_ndk(find_ndk(ndk))


def find_torch_headers() -> Path | None:
    """pip's torch has them in its package, and conda-forge's in the environment."""
    package = Path(str(metadata.distribution("torch").locate_file("torch")))
    folders = (package / "include", Path(sys.base_prefix, "include"))
    return next((folder for folder in folders if (folder / TORCH_HEADER).is_file()), None)


def check_cmake(cmake: str | None) -> Check:
    text = process.run([cmake, "--version"]).stdout if cmake else ""
    match = re.search(r"(\d+)\.(\d+)\.\d+", text)
    new_enough = bool(match and (int(match[1]), int(match[2])) >= OLDEST_CMAKE)
    fix = f"Install CMake 3.26 or newer. {FROM_CONDA}"
    return Check("cmake", match[0] if match else "missing", new_enough, fix)


def check_glslc(glslc: str | None) -> Check:
    fix = f"Put a current glslc first on PATH; the NDK's is too old. {FROM_CONDA}"
    if not glslc:
        return Check("glslc", "missing", False, fix)
    with tempfile.TemporaryDirectory() as folder:
        for environment, body in PROBE_SHADERS.items():
            Path(folder, "probe.comp").write_text(f"#version 450 core\n{body}")
            argv = [glslc, "probe.comp", f"--target-env={environment}", "-o", "probe.spv"]
            if process.run(argv, cwd=folder).returncode:
                return Check("glslc", f"cannot compile the {environment} probe shader", False, fix)
    return Check("glslc", "compiles the probe shaders", True)


def ndk_revision(ndk: Path) -> tuple[int, ...]:
    revision = first_match(ndk / "source.properties", r"Pkg\.Revision\s*=\s*(\d+\.\d+\.\d+)")
    is_whole = revision and (ndk / TOOLCHAIN_FILE).is_file()
    return tuple(map(int, revision.split("."))) if is_whole else ()


def find_ndk(given: str = "") -> Path | None:
    """The one that was named; else an r28, as Arm's page uses; else the newest."""
    names = ("ANDROID_NDK", "ANDROID_NDK_HOME", "ANDROID_NDK_ROOT")
    if named := next(filter(None, [given, *map(os.environ.get, names)]), None):
        return Path(named).expanduser().resolve()
    sdks = [
        *filter(None, map(os.environ.get, ("ANDROID_HOME", "ANDROID_SDK_ROOT"))),
        *("~/Android/Sdk", "~/Library/Android/sdk", "/opt/android-sdk", "/usr/lib/android-sdk"),
    ]
    found = [
        (revision[0] == 28, revision, ndk)
        for sdk in sdks
        for ndk in (*Path(sdk).expanduser().glob("ndk/*"), Path(sdk).expanduser() / "ndk-bundle")
        if (revision := ndk_revision(ndk))
    ]
    return max(found)[2] if found else None


def check_ndk(ndk: Path | None) -> Check:
    if ndk is None:
        return Check("Android NDK", "missing", False, GET_NDK)
    if not (revision := ndk_revision(ndk)):
        return Check("Android NDK", f"{shorten(ndk)} is not an NDK", False, GET_NDK)
    return Check("Android NDK", ".".join(map(str, revision)), revision[0] >= OLDEST_NDK, GET_NDK)
