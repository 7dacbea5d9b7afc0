"""ExecuTorch's source: the release that matches the installed package."""

import re
import shutil
from pathlib import Path

from nbhelpers._core import process
from nbhelpers._core.checklist import Check
from nbhelpers._core.console import Progress, shorten, size_text
from nbhelpers._core.errors import CookbookError
from nbhelpers.workspace import Workspace, digest, tool_versions

REPOSITORY = "https://github.com/pytorch/executorch.git"
TORCH_RELEASE = "2.14"  # whose headers that release compiles against
SOURCE_AND_BUILD_BYTES = 12e9
# Upstream's own check overlooks the first three.
SUBMODULES = (
    *(
        f"backends/vulkan/third-party/{n}"
        for n in ("Vulkan-Headers", "VulkanMemoryAllocator", "volk")
    ),
    *(f"backends/xnnpack/third-party/{n}" for n in ("FP16", "FXdiv", "XNNPACK", "cpuinfo")),
    "backends/xnnpack/third-party/pthreadpool",
    "kernels/optimized/third-party/eigen",
    *(f"third-party/{name}" for name in ("flatbuffers", "flatcc", "gflags", "json")),
    *(f"extension/llm/tokenizers/third-party/{name}" for name in ("abseil-cpp", "re2", "pcre2")),
)


def release() -> str:
    return tool_versions("executorch")["executorch"]


def fetch(workspace: Workspace) -> Path:
    """Clone the release's tag and its submodules. A cut download goes on from the last one."""
    checkout = workspace.root / "source" / release() / "executorch"
    complete = checkout.with_name("complete")
    with workspace.lock("source"):
        if complete.exists() and checkout.is_dir():
            return checkout
        log = workspace.new_log("clone")
        if not checkout.is_dir():
            partial = checkout.with_name("partial")
            shutil.rmtree(partial, ignore_errors=True)
            _git(log, "clone", "--depth=1", f"--branch=v{release()}", REPOSITORY, partial)
            partial.rename(checkout)
        # --force, because an update that was cut leaves a submodule at its commit but empty.
        update = ("submodule", "update", "--init", "--recursive", "--force", "--depth=1")
        _git(log, "-C", checkout, *update)
        complete.touch()
    return checkout


def check_release(workspace: Workspace) -> list[Check]:
    """What can be known of the release's source before it is fetched."""
    free = shutil.disk_usage(workspace.root).free
    room = free >= SOURCE_AND_BUILD_BYTES or (workspace.root / "source" / release()).is_dir()
    fix = f"The source and its build need {size_text(SOURCE_AND_BUILD_BYTES)}. Free some."
    return [check_torch(), Check("disk", f"{size_text(free)} free", room, fix)]


def check_source(checkout: Path) -> list[Check]:
    version = _first_match(checkout / "version.txt", r"(\d+\.\d+\.\d+)")
    pinned = _first_match(checkout / "torch_pin.py", r'TORCH_VERSION = "(\d+\.\d+)')
    empty = [name for name in SUBMODULES if not any((checkout / name).glob("[!.]*"))]
    return [
        Check(
            "folder name",
            checkout.name,
            checkout.name == "executorch",
            "Rename the checkout to executorch: its includes depend on that.",
        ),
        Check(
            "source release",
            version or "no version.txt",
            version == release(),
            f"Run `git checkout v{release()}` there, to match the installed package.",
        ),
        Check(
            "submodules",
            f"empty: {', '.join(empty)}" if empty else "present",
            not empty,
            "Run `git submodule update --init --recursive` in the checkout.",
        ),
        check_torch(pinned or TORCH_RELEASE),
    ]


def check_torch(pinned: str = TORCH_RELEASE) -> Check:
    torch = tool_versions("torch")["torch"]
    fix = f"ExecuTorch's source compiles against torch {pinned}. Install that release."
    return Check("torch release", torch, torch.startswith(f"{pinned}."), fix)


def fingerprint(checkout: Path) -> str:
    """Changes with the commit, the submodules' commits and any edit to a tracked file."""
    questions = (("rev-parse", "HEAD"), ("diff", "HEAD", "--submodule=diff"))
    answers = [process.run(["git", "-C", checkout, *words], show=False) for words in questions]
    if not (checkout / ".git").exists() or any(answer.exit_code for answer in answers):
        raise CookbookError(
            f"{shorten(checkout)} is not a git checkout. Clone ExecuTorch with git."
        )
    return digest([answer.text for answer in answers])


def _first_match(path: Path, pattern: str) -> str | None:
    match = re.search(pattern, path.read_text()) if path.is_file() else None
    return match[1] if match else None


def _git(log: Path, *arguments: str | Path) -> None:
    with Progress(desc="Fetching the source", bar_format="{desc} {elapsed}") as bar:
        result = process.run(
            ["git", *arguments],
            env={"GIT_TERMINAL_PROMPT": "0"},
            log=log,
            on_poll=lambda pid: bar.update(),
        )
    if result.exit_code:
        lines = result.stderr.decode(errors="replace").strip().splitlines()
        cause = next((line for line in lines if line.startswith("fatal")), "".join(lines[-1:]))
        raise CookbookError(
            f"git could not fetch ExecuTorch: {cause}\nCheck the network and run again, or set "
            f"`checkout` to your own clone, or `runner` to a built one.\nLog: {shorten(log)}"
        )
