"""The CMake options of a runner's build, each with its reason."""

import sys
import textwrap
from dataclasses import dataclass, replace
from pathlib import Path

from nbhelpers.build.tools import TOOLCHAIN_FILE

Option = tuple[str, str, str]  # name, value, reason

CORE: list[Option] = [
    ("EXECUTORCH_BUILD_VULKAN", "ON", "the GPU back end and its shaders"),
    ("EXECUTORCH_BUILD_XNNPACK", "ON", "the CPU back end, to compare with"),
    ("EXECUTORCH_BUILD_EXTENSION_LLM_RUNNER", "ON", "the prefill and decode loop"),
    ("EXECUTORCH_BUILD_EXTENSION_LLM", "ON", "tokenizers"),
    ("EXECUTORCH_BUILD_EXTENSION_MODULE", "ON", "loads and calls a .pte"),
    ("EXECUTORCH_BUILD_EXTENSION_DATA_LOADER", "ON", "maps the file into memory"),
    ("EXECUTORCH_BUILD_EXTENSION_FLAT_TENSOR", "ON", "Module needs it"),
    ("EXECUTORCH_BUILD_EXTENSION_NAMED_DATA_MAP", "ON", "Module needs it"),
    ("EXECUTORCH_BUILD_EXTENSION_TENSOR", "ON", "wraps token ids as tensors"),
    ("EXECUTORCH_BUILD_KERNELS_LLM", "ON", "attention and the KV cache on the CPU"),
    ("EXECUTORCH_BUILD_KERNELS_OPTIMIZED", "ON", "the LLM kernels need it"),
    ("EXECUTORCH_BUILD_KERNELS_QUANTIZED", "ON", "the 4-bit embedding"),
    ("EXECUTORCH_ENABLE_LOGGING", "ON", "a Release build is otherwise silent, even as it fails"),
    ("EXECUTORCH_LOG_LEVEL", "Info", "memory and timings are logged at this level"),
    ("EXECUTORCH_PAL_DEFAULT", "posix", "log to stderr, not to logcat"),
    ("EXECUTORCH_BUILD_ANDROID_JNI", "OFF", "the Llama JNI library is unused, and fails to link"),
    ("EXECUTORCH_BUILD_EXECUTOR_RUNNER", "OFF", "another runner, which we do not use"),
    ("EXECUTORCH_BUILD_TESTS", "OFF", "upstream's tests"),
    ("CMAKE_INSTALL_LIBDIR", "lib", "where the second stage looks"),
]
TRACING = {
    "EXECUTORCH_BUILD_DEVTOOLS": "the ETDump writer",
    "EXECUTORCH_ENABLE_EVENT_TRACER": "a timer around each operator, which costs speed",
}
# Included into upstream's llama project, so that the checkout stays unpatched.
HOOK_OPTION = "CMAKE_PROJECT_llama_runner_INCLUDE"
HOOK_FILE = Path(__file__).with_name("llama_main.cmake")
_PLACEHOLDERS = {sys.executable: "PYTHON", str(HOOK_FILE): "NBHELPERS/build/llama_main.cmake"}


@dataclass(frozen=True)
class Plan:
    """One runner to build. `platform` is a target's; `ndk` is needed when that is Android."""

    platform: str
    tracing: bool
    ndk: Path | None = None

    @property
    def name(self) -> str:
        return f"{self.platform}-{'tracing' if self.tracing else 'plain'}"

    def shared_options(self, build_folder: Path) -> list[Option]:
        options = [
            ("CMAKE_BUILD_TYPE", "Release", "optimized"),
            ("CMAKE_INSTALL_PREFIX", str(build_folder), "the second stage finds the first here"),
            ("PYTHON_EXECUTABLE", sys.executable, "generates code, and supplies torch's headers"),
        ]
        if self.platform.startswith("android-"):
            toolchain = (self.ndk or Path("NDK")) / TOOLCHAIN_FILE
            options += [
                ("CMAKE_TOOLCHAIN_FILE", str(toolchain), "the NDK's compiler"),
                ("ANDROID_ABI", self.platform.removeprefix("android-"), "the phone's processor"),
                ("ANDROID_PLATFORM", "android-28", "Android 9 brought Vulkan 1.1"),
                ("ANDROID_SUPPORT_FLEXIBLE_PAGE_SIZES", "ON", "newer phones have 16 KB pages"),
            ]
        return options

    def core_options(self, glslc: str) -> list[Option]:
        switch = "ON" if self.tracing else "OFF"
        shaders = ("GLSLC_PATH", glslc, "the shader compiler that passed the probe")
        return [*CORE, shaders, *((name, switch, reason) for name, reason in TRACING.items())]

    def runner_options(self) -> list[Option]:
        return [
            (HOOK_OPTION, str(HOOK_FILE), "finds libraries beside the runner; links the tracer"),
            ("NBHELPERS_TRACING", "ON" if self.tracing else "OFF", "read by that file"),
        ]

    def explained(self) -> list[Option]:
        """Every option, with words in capitals for this computer's paths."""
        generic = replace(self, ndk=None)
        options = generic.shared_options(Path("BUILD"))
        options += [*generic.core_options("GLSLC"), *generic.runner_options()]
        return [(name, _PLACEHOLDERS.get(value, value), why) for name, value, why in options]

    def as_script(self) -> str:
        commands = replace(self, ndk=None).commands(Path("executorch"), Path("BUILD"), "GLSLC", 4)
        script = "\n".join(map(" ".join, commands))
        for path, placeholder in _PLACEHOLDERS.items():
            script = script.replace(path, placeholder)
        wrapped = (textwrap.wrap(line, 96, break_on_hyphens=False) for line in script.split("\n"))
        return "\n\n".join(" \\\n    ".join(lines) for lines in wrapped)

    def commands(self, checkout: Path, folder: Path, glslc: str, jobs: int) -> list[list[str]]:
        """Configure and install the core libraries, then configure and link `llama_main`."""

        def configure(source: Path, build: Path, options: list[Option]) -> list[str]:
            defined = [f"-D{n}={value}" for n, value, _ in [*self.shared_options(folder), *options]]
            return ["cmake", "-S", str(source), "-B", str(build), "-G", "Ninja", *defined]

        # Upstream's runner looks for gflags exactly three folders above its own build.
        llama = "examples/models/llama"
        return [
            configure(checkout, folder, self.core_options(glslc)),
            ["cmake", "--build", str(folder), f"-j{jobs}", "--target", "install"],
            configure(checkout / llama, folder / llama, self.runner_options()),
            ["cmake", "--build", str(folder / llama), f"-j{jobs}", "--target", "llama_main"],
        ]
