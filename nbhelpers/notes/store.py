"""Notes: what each finished notebook leaves in the workspace for the later ones.

Notebooks that a person runs share `steps/`. A headless run works on a copy of its own under
`runs/`, so two runs cannot mix their models, and publishes it when it ends.

A note stays until a new one replaces it. Meanwhile an empty file, `STEP.started`, says that the
step was begun again and has not finished. Even a full disk usually has room for that.
"""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypedDict, cast

from nbhelpers import older_formats
from nbhelpers._core import CookbookError
from nbhelpers.notes.notebook_files import FOUNDATIONS, STEPS, TITLES
from nbhelpers.workspace import Json, Workspace, read_json, safe_name, write_json

if TYPE_CHECKING:  # the methods import these when called, so that a notebook starts at once
    from nbhelpers.export import Program
    from nbhelpers.model import Model
    from nbhelpers.model.chats import Chat
    from nbhelpers.model.feature import Feature
    from nbhelpers.run.generate import Deployment


class Note(TypedDict):
    """What one finished run of a notebook left."""

    time: str
    parameters: Json  # as the notebook had them
    facts: Json  # what it gave to `Step.finish`
    exhibits: list[str]  # HTML for the report


class Failure(NamedTuple):
    """Where the last headless run stopped, and why."""

    step: str
    error: str


class Notes:
    """The notes of a workspace: the shared ones, or those of the headless run `run_id`.

    If there is a `run_steps`, it is called with the steps whose notes are needed and missing.
    """

    def __init__(
        self,
        workspace: Workspace,
        run_id: str = "",
        run_steps: Callable[[list[str]], None] | None = None,
    ) -> None:
        self.workspace = workspace
        self._run_steps = run_steps
        self.folder = workspace.root / (f"runs/{safe_name(run_id)}" if run_id else "steps")

    def get(self, step: str) -> Note | None:
        """A step's last note, even if the step has been started again since."""
        path = self._path(step)
        if not path.is_file():
            return None
        return cast(Note, older_formats.note(step, read_json(path)))

    def all(self) -> dict[str, Note]:
        """Each note that there is, in the order of the steps."""
        return {step: note for step in STEPS if (note := self.get(step))}

    def require(self, step: str) -> Note:
        """A step's note, to build on. If there is none to trust, say what must be run."""
        self._require_finished(step)
        if note := self.get(step):
            return note
        missing = [step]
        for earlier in reversed(FOUNDATIONS[: STEPS.index(step)]):
            if self.get(earlier):
                break
            missing.insert(0, earlier)
        if self._run_steps:
            self._run_steps(missing)
        if note := self.get(step):
            return note
        raise CookbookError(
            f"Run {', then '.join(TITLES[step] for step in missing)} first, with the same "
            f"workspace (`nbhelpers run --only {','.join(missing)}`)."
        )

    def _require_finished(self, step: str) -> None:
        needed = set(FOUNDATIONS[: STEPS.index(step) + 1])
        export = self.get("export")
        if step != "setup" and export and export["parameters"].get("pte"):
            needed.remove("setup")  # a file from elsewhere is not made from 01's model
        for unfinished, why in self.unfinished().items():
            if unfinished in needed:
                raise CookbookError(
                    f"{why}\nWhat it left before is not used in its place. Run "
                    f"{TITLES[unfinished]} to its end first (`nbhelpers run --only {unfinished}`)."
                )

    def facts(self, step: str) -> Json:
        """The facts of `require(step)`."""
        return self.require(step)["facts"]

    def start(self, step: str) -> None:
        """Mark a step as begun. Its next note takes the mark away."""
        self.folder.mkdir(parents=True, exist_ok=True)
        self._mark(step).touch()

    def unmark(self, step: str) -> None:
        """Take back `start`."""
        self._mark(step).unlink(missing_ok=True)

    def unfinished(self) -> dict[str, str]:
        """The steps that were started and have not finished, each with a sentence that says so."""
        failure, found = self.failure(), {}
        for step in STEPS:
            failed_here = failure is not None and failure.step == step
            # A later step can fail by its verdict, with its work finished. These three cannot.
            if self._mark(step).exists() or (failed_here and step in FOUNDATIONS):
                found[step] = f"{TITLES[step]} was started and has not finished."
                if failure and failed_here:
                    found[step] += f" {failure.error}"
        return found

    def failure(self) -> Failure | None:
        """The last headless run's. It stands until the next run, or until its step is finished."""
        path = self._path("failure")
        if not path.is_file():
            return None
        stored = read_json(path)
        return Failure(stored["step"], stored["error"])

    def set_failure(self, failure: Failure | None) -> None:
        """Replace the last headless run's failure, or clear it."""
        if failure:
            write_json(self._path("failure"), failure._asdict())
        else:
            self._path("failure").unlink(missing_ok=True)

    def put(self, step: str, note: Note) -> None:
        """Keep a note. If later notes were built on other facts, they no longer hold."""
        self._keep_older_verdicts()
        before = self.get(step)
        if step in FOUNDATIONS and (before is None or before["facts"] != note["facts"]):
            for later in STEPS[STEPS.index(step) + 1 :]:
                self.drop(later)
        write_json(self._path(step), note)
        self.unmark(step)
        failure = self.failure()
        if failure and failure.step == step:
            self.set_failure(None)

    def drop(self, step: str) -> None:
        """Forget that a step was ever run."""
        self._keep_older_verdicts()
        if self.get(step):  # which refuses a file of that name that is no note
            self._path(step).unlink()
        self.unmark(step)

    def _keep_older_verdicts(self) -> None:
        """An older note of 04_deploy may be the only record of a failed check."""
        note = self.get("deploy")
        if note and older_formats.unrecorded_runs(note["facts"]):
            from nbhelpers.run import evidence

            evidence.append(self.workspace)

    def _path(self, step: str) -> Path:
        return self.folder / f"{step}.json"

    def _mark(self, step: str) -> Path:
        return self.folder / f"{step}.started"

    def model(self) -> "Model":
        """The model that 01_setup prepared."""
        from nbhelpers.model import Model, StoredTokenizer

        artifact = self.workspace.open(self.facts("setup")["model"])
        return Model(artifact, StoredTokenizer(self.workspace.open(artifact.facts["tokenizer"])))

    def programs(self) -> "list[Program]":
        """The files that 02_export made."""
        from nbhelpers.export import Program

        return [Program.open(self.workspace, folder) for folder in self.facts("export")["programs"]]

    def feature(self, step: str, own: Json, chats: "list[Chat] | None" = None) -> "Feature":
        """The user's chats and system prompt, for a step that has these parameters of its `own`.

        What it was not given comes from the other steps. The system prompt is its own, or else the
        one that the chats share, or else the one that another step was given. Give `chats` if
        they have been read already.
        """
        from nbhelpers.model.feature import Feature, shared_system_prompt
        from nbhelpers.notes.users_feature import chats_in, system_prompt_in

        others = {name: note["parameters"] for name, note in self.all().items() if name != step}
        if chats is None:
            chats = next(chats_in(own, others), [])
        system_prompt = own.get("system_prompt", "")
        if not system_prompt and not shared_system_prompt(chats):
            system_prompt = system_prompt_in(others)
        programs = self.programs()
        longest = min(program.max_prompt_tokens for program in programs)
        return Feature.of(chats, system_prompt, programs[0].tokenizer, longest)

    def chats_by_file(self) -> "list[list[Chat]]":
        """All the chats that any step was given. The first file's are those of the `feature`."""
        from nbhelpers.notes.users_feature import chats_in

        given = {name: note["parameters"] for name, note in self.all().items()}
        return list(chats_in({}, given))

    def target_of(self, step: str) -> str:
        """The target that a step was run for, or else the host."""
        note = self.get(step)
        if not note:
            return "host"
        return note["facts"].get("target") or note["parameters"].get("target") or "host"

    def runners(self) -> dict[str, dict[str, str]]:
        """For each platform that 03_build has prepared, the folders of its runners."""
        note = self.get("build")
        return note["facts"]["runners"] if note else {}

    def deployments(
        self, target_name: str = "", backend: str = "", *, tracing: bool = False, **limits: Any
    ) -> "list[Deployment]":
        """Each program that the target's runner can run: `backend`'s first, or else the GPU's."""
        from nbhelpers.run.generate import Deployment
        from nbhelpers.run.runner import runner_for
        from nbhelpers.target import connect

        built, programs = self.facts("build")["runners"], self.programs()
        device = connect(target_name or self.target_of("build"))
        runner = runner_for(self.workspace, built, device, tracing)
        first = runner.choose(programs, backend)
        others = [p for p in programs if p is not first and p.backend in runner.backends]
        return [Deployment(self.workspace, device, runner, p, **limits) for p in [first, *others]]
