"""Runners: commands with `llama_main`'s flags and output."""

from dataclasses import dataclass
from functools import cached_property

from nbhelpers._core import process
from nbhelpers._core.errors import CookbookError
from nbhelpers.backends import BACKENDS
from nbhelpers.export import Program
from nbhelpers.target import HOST, Target, Upload
from nbhelpers.workspace import Artifact, Json, Workspace, tool_versions

BINARY = "llama_main"


@dataclass(frozen=True)
class Runner:
    """A `llama_main` in the workspace or, with no artifact, ExecuTorch's Python runtime."""

    artifact: Artifact | None = None

    @property
    def backends(self) -> list[str]:
        in_python = [name for name, backend in BACKENDS.items() if backend.in_python]
        return self.artifact.facts["backends"] if self.artifact else in_python

    @property
    def can_trace(self) -> bool:
        return not self.artifact or "tracing" in self.artifact.facts["binary"]["features"]

    @cached_property
    def predates_1_5(self) -> bool:
        """Judged by a shader that came with that release, just after the fix for long chunks."""
        return (
            bool(self.artifact) and b"unfold_copy_buffer" not in self.uploads[0].path.read_bytes()
        )

    @property
    def name(self) -> str:
        if self.artifact:
            slowed = " (tracing)" if self.can_trace else ""  # it times each operator, asked or not
            return f"{BINARY} {self.artifact.sha256(BINARY)[:12]}{slowed}"
        return f"Python runtime {tool_versions('executorch')['executorch']}"

    @property
    def uploads(self) -> list[Upload]:
        if not self.artifact:
            return []
        return [Upload(self.artifact.folder / BINARY, self.artifact.sha256(BINARY), True)]

    def command(self, uploaded: list[str]) -> list[str]:
        return uploaded or process.python_module("nbhelpers.run.host_runner")

    def choose(self, programs: list[Program], backend: str = "") -> Program:
        """The program for `backend`; with none named, the GPU's if this runner can run it."""
        by_backend = {program.backend: program for program in programs}
        for candidate in [backend] if backend else BACKENDS:
            if candidate in by_backend and candidate in self.backends:
                return by_backend[candidate]
        raise CookbookError(
            f"Nothing can run{f' on {backend}' if backend else ''}: the export is for "
            f"{' and '.join(by_backend)}, and the runner ({self.name}) has "
            f"{' and '.join(self.backends)}. Export for one of those in 02_export, or get a "
            "Vulkan runner in 03_build."
        )


def runner_for(
    workspace: Workspace, build: Json, target: Target, *, tracing: bool = False
) -> Runner:
    """The runner that 03_build, whose note is `build`, prepared for this kind of target."""
    if folders := build["runners"].get(target.platform):
        # A runner that was built elsewhere stands alone, and does both jobs as best it can.
        folder = folders.get("tracing" if tracing else "plain") or next(iter(folders.values()))
        return Runner(workspace.open(folder))
    if target.name == HOST:
        return Runner()
    raise CookbookError(
        f"There is no runner for {target.name} ({target.platform}). Run 03_build with that "
        f"target first: `nbhelpers run --only build --target {target.name}`."
    )
