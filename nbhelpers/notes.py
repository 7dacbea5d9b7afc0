"""Notes: what each finished notebook leaves in the workspace for the later ones.

Notebooks that a person runs share `steps/`. A headless run works on a copy of its own under
`runs/`, so two runs cannot mix their models, and publishes it when it ends.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nbhelpers import target
from nbhelpers._core.errors import CookbookError
from nbhelpers.export import Program
from nbhelpers.model import Model
from nbhelpers.run.generate import Deployment
from nbhelpers.run.runner import runner_for
from nbhelpers.workspace import Json, Workspace, read_json, safe_name, write_json

STEPS = ("setup", "export", "build", "deploy", "profile", "quality", "compare", "serve")
MAIN_JOB = STEPS[:5]
FOUNDATIONS = STEPS[:3]  # the notes that later notebooks read


def notebook_name(step: str) -> str:
    return f"{STEPS.index(step) + 1:02}_{step}"


@dataclass(frozen=True)
class Notes:
    workspace: Workspace
    run_id: str = ""

    @property
    def folder(self) -> Path:
        return self.workspace.root / (f"runs/{safe_name(self.run_id)}" if self.run_id else "steps")

    def get(self, step: str) -> Json | None:
        path = self.folder / f"{step}.json"
        return read_json(path) if path.is_file() else None

    def all(self) -> dict[str, Json]:
        return {step: note for step in STEPS if (note := self.get(step))}

    def facts(self, step: str) -> Json:
        if note := self.get(step):
            return note["facts"]
        raise CookbookError(
            f"Run {notebook_name(step)} first, with the same workspace "
            f"(`nbhelpers run --only {step}`)."
        )

    def put(self, step: str, note: Json) -> None:
        """Keep a note. If later notes were built on other facts, they no longer hold."""
        before = self.get(step)
        if step in FOUNDATIONS and (before is None or before["facts"] != note["facts"]):
            for later in STEPS[STEPS.index(step) + 1 :]:
                self.drop(later)
        write_json(self.folder / f"{step}.json", note)

    def drop(self, step: str) -> None:
        (self.folder / f"{step}.json").unlink(missing_ok=True)

    def model(self) -> Model:
        return Model.open(self.workspace, self.facts("setup")["model"])

    def programs(self) -> list[Program]:
        return [Program.open(self.workspace, folder) for folder in self.facts("export")["programs"]]

    def target_of(self, step: str) -> str:
        return (self.get(step) or {}).get("parameters", {}).get("target") or target.HOST

    def runners(self) -> Json:
        """For each platform that 03_build has prepared, the folders of its runners."""
        return self.facts("build")["runners"] if self.get("build") else {}

    def deployments(
        self, target_name: str = "", backend: str = "", *, tracing: bool = False, **limits: Any
    ) -> list[Deployment]:
        """Each program that the target's runner can run: `backend`'s first, or else the GPU's."""
        programs, build = self.programs(), self.facts("build")
        device = target.connect(target_name or self.target_of("build"))
        runner = runner_for(self.workspace, build, device, tracing=tracing)
        first = runner.choose(programs, backend)
        others = [p for p in programs if p is not first and p.backend in runner.backends]
        return [Deployment(self.workspace, device, runner, p, **limits) for p in [first, *others]]
