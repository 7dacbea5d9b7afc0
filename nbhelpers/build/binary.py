"""What a `llama_main` is, read from the file: its platform, back ends and tracing."""

import mmap
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from elftools.common.exceptions import ELFError
from elftools.elf.elffile import ELFFile

from nbhelpers._core.checklist import Check
from nbhelpers._core.console import shorten
from nbhelpers._core.errors import CookbookError
from nbhelpers.backends import BACKENDS

ANDROID_LOADER = "/system/bin/linker64"
PAGE_BYTES = 16384
ANDROID_ABIS = {"EM_AARCH64": "arm64-v8a", "EM_X86_64": "x86_64"}
LINUX_MACHINES = {"EM_AARCH64": "aarch64", "EM_X86_64": "x86_64"}
# Text that is in the binary only if the feature is. The flag's name, etdump_path, always is.
MARKS = {
    **{name: backend.delegate_id.encode() for name, backend in BACKENDS.items()},
    "tracing": b"ETDump file written to",
    "logging": b"Resetting threadpool",
    "prompt_file": b"prompt_file",
}


@dataclass(frozen=True)
class Binary:
    platform: str
    loader: str | None
    alignment: int
    libraries: list[str]
    features: list[str]

    @property
    def backends(self) -> list[str]:
        return [name for name in BACKENDS if name in self.features]

    @property
    def variant(self) -> str:
        return "tracing" if "tracing" in self.features else "plain"


def inspect(path: Path) -> Binary:
    with path.open("rb") as file:
        try:
            elf: Any = ELFFile(file)
            machine = elf["e_machine"]
            loaders = [segment.get_interp_name() for segment in elf.iter_segments("PT_INTERP")]
            alignment = min(segment["p_align"] for segment in elf.iter_segments("PT_LOAD"))
            libraries = [
                tag.needed
                for segment in elf.iter_segments("PT_DYNAMIC")
                for tag in segment.iter_tags("DT_NEEDED")
            ]
        except (ELFError, ValueError) as error:
            raise CookbookError(
                f"{shorten(path)} is not a whole Linux or Android program. Give the llama_main "
                "that a build made."
            ) from error
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            features = [name for name, mark in MARKS.items() if content.find(mark) >= 0]
    loader = loaders[0] if loaders else None
    if loader and loader.startswith("/system/bin/linker"):
        platform = f"android-{ANDROID_ABIS.get(machine, machine)}"
    else:
        platform = f"linux-{LINUX_MACHINES.get(machine, machine)}"
    return Binary(platform, loader, alignment, libraries, features)


def check_binary(binary: Binary, platform: str, *, page_bytes: int = PAGE_BYTES) -> list[Check]:
    """Can it run on `platform`, whose pages have that size, and what does it lack?"""

    def feature(name: str, fix: str, needed: bool = False) -> Check:
        has = name in binary.features
        return Check(name, "yes" if has else "no", has, fix, needed)

    rebuild = "Build it with 03_build."
    checks = [
        Check(
            "built for", binary.platform, binary.platform == platform, f"The target is {platform}."
        ),
        Check("back ends", ", ".join(binary.backends) or "none", bool(binary.backends), rebuild),
        feature("prompt_file", "Use a llama_main of ExecuTorch 1.4 or newer.", needed=True),
        feature("logging", f"Failures will have no message, and memory no figure. {rebuild}"),
        feature("tracing", "Only 05_profile needs it."),
    ]
    if platform.startswith("android-"):
        checks += [
            Check("loader", str(binary.loader), binary.loader == ANDROID_LOADER, rebuild),
            Check(
                "page alignment",
                f"{binary.alignment // 1024} KB",
                binary.alignment >= PAGE_BYTES,
                f"Phones with 16 KB pages cannot start it. {rebuild}",
                needed=binary.alignment < page_bytes,
            ),
        ]
        if extra := [name for name in binary.libraries if "_shared" in name or "llama" in name]:
            checks.append(
                Check("libraries", ", ".join(extra), False, f"Link statically. {rebuild}")
            )
    return checks
