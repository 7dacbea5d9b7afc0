"""The programs that a runner's build needs, each checked before the long compile."""

import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from functools import cache
from importlib import metadata
from pathlib import Path

from nbhelpers._core import Check, process, shorten
from nbhelpers.build.options import TOOLCHAIN_FILE
from nbhelpers.build.source import first_match

FROM_CONDA = "`make` installs it from environment.yml when conda, mamba or micromamba is present."
OLDEST_CMAKE = (3, 26)
OLDEST_NDK = 27
PREFERRED_NDK = 28
USUAL_SDKS = ("~/Android/Sdk", "~/Library/Android/sdk", "/opt/android-sdk", "/usr/lib/android-sdk")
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
    """A program's path, looked for where our commands look."""
    return shutil.which(program, path=process.search_path())


def check_tools(platform: str, ndk: str = "") -> Iterator[Check]:
    """Whether each tool that a build for `platform` needs is here, and new enough."""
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
    """Whether this CMake is new enough."""
    text = process.run([cmake, "--version"]).stdout if cmake else ""
    match = re.search(r"(\d+)\.(\d+)\.\d+", text)
    new_enough = bool(match and (int(match[1]), int(match[2])) >= OLDEST_CMAKE)
    fix = f"Install CMake 3.26 or newer. {FROM_CONDA}"
    return Check("cmake", match[0] if match else "missing", new_enough, fix)


def check_glslc(glslc: str | None) -> Check:
    """Whether this shader compiler has the extensions that ExecuTorch's shaders use."""
    fix = f"Put a current glslc first on PATH; the NDK's is too old. {FROM_CONDA}"
    if not glslc:
        return Check("glslc", "missing", False, fix)
    if environment := _refused_probe(glslc, os.stat(glslc).st_ctime_ns):
        return Check("glslc", f"cannot compile the {environment} probe shader", False, fix)
    return Check("glslc", "compiles the probe shaders", True)


@cache  # 01 and 03 both ask
def _refused_probe(glslc: str, _changed_at: int) -> str | None:
    with tempfile.TemporaryDirectory() as folder:
        for environment, body in PROBE_SHADERS.items():
            Path(folder, "probe.comp").write_text(f"#version 450 core\n{body}")
            argv = [glslc, "probe.comp", f"--target-env={environment}", "-o", "probe.spv"]
            if process.run(argv, cwd=folder).returncode:
                return environment
    return None


def ndk_revision(ndk: Path) -> tuple[int, ...]:
    """Its version's three numbers, or none if the folder is not a whole NDK."""
    revision = first_match(ndk / "source.properties", r"Pkg\.Revision\s*=\s*(\d+\.\d+\.\d+)")
    is_whole = revision and (ndk / TOOLCHAIN_FILE).is_file()
    return tuple(map(int, revision.split("."))) if is_whole else ()


def find_ndk(given: str = "") -> Path | None:
    """The one that was named; else an r28, as Arm's page uses; else the newest."""
    named = [given] if given else _variables("ANDROID_NDK", "ANDROID_NDK_HOME", "ANDROID_NDK_ROOT")
    if named:
        return Path(named[0]).expanduser().resolve()
    candidates = []
    for name in [*_variables("ANDROID_HOME", "ANDROID_SDK_ROOT"), *USUAL_SDKS]:
        sdk = Path(name).expanduser()
        candidates += [*sdk.glob("ndk/*"), sdk / "ndk-bundle"]
    whole = [ndk for ndk in candidates if ndk_revision(ndk)]
    preferred = [ndk for ndk in whole if ndk_revision(ndk)[0] == PREFERRED_NDK]
    return max(preferred or whole, key=ndk_revision, default=None)


def _variables(*names: str) -> list[str]:
    """The values of those environment variables that are set."""
    return [os.environ[name] for name in names if os.environ.get(name)]


def check_ndk(ndk: Path | None) -> Check:
    """Whether this is a whole NDK, and new enough."""
    if ndk is None:
        return Check("Android NDK", "missing", False, GET_NDK)
    if not (revision := ndk_revision(ndk)):
        return Check("Android NDK", f"{shorten(ndk)} is not an NDK", False, GET_NDK)
    return Check("Android NDK", ".".join(map(str, revision)), revision[0] >= OLDEST_NDK, GET_NDK)
