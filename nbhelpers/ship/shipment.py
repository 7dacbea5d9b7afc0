"""A workspace's files on their way into a bundle: what stops them, and what is known of them."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from nbhelpers import export
from nbhelpers._core import CookbookError, Json
from nbhelpers.backends import XNNPACK
from nbhelpers.compare import verdicts
from nbhelpers.export import Program
from nbhelpers.model import Model
from nbhelpers.model.chats import Chat
from nbhelpers.model.feature import Feature
from nbhelpers.run import check, evidence
from nbhelpers.run.generate import Deployment
from nbhelpers.run.runner import Runner, runner_for
from nbhelpers.run.verdicts import Verdict
from nbhelpers.ship.bundle import Bundle, write_bundle
from nbhelpers.ship.contents import CPU_FILE, CheckResult, Contents, FasterFile, ProgramFile
from nbhelpers.ship.trial import Trial
from nbhelpers.target import Host
from nbhelpers.workspace import Workspace

NOTEBOOK = "09_ship"
TRIAL_KIND = "chat from the bundle"
# Notes refuse an unfinished 01, 02 or 03 themselves. 05 and 08 say nothing of what is shipped.
MUST_BE_FINISHED = {"deploy": "04_deploy", "quality": "06_quality", "compare": "07_compare"}


class EarlierSteps(Protocol):
    """What is needed of `Notes`."""

    workspace: Workspace

    def get(self, step: str) -> Mapping[str, Any] | None:
        """The note that a step left."""

    def unfinished(self) -> Mapping[str, str]:
        """The steps that were started and not finished."""

    def model(self) -> Model:
        """01's model."""

    def programs(self) -> list[Program]:
        """02's files."""

    def runners(self) -> Json:
        """03's runners."""

    def feature(self, step: str, own: Json, chats: list[Chat] | None = None) -> Feature:
        """The user's chats and system prompt."""

    def chats_by_file(self) -> list[list[Chat]]:
        """All of the user's chats."""


class CheckRow(NamedTuple):
    """A row of the table of what was checked on what."""

    file: str
    check: str
    on: str
    kind: str | None = None
    runner: str | None = None
    by: str | None = None


class Shipment:
    """02's files for `backends`. Raises if a check or a gate has failed, or has not finished.

    With no `system_prompt`, it takes the one that all of the user's chats share, if they do.
    """

    def __init__(
        self,
        notes: EarlierSteps,
        backends: Sequence[str],
        system_prompt: str = "",
        cpu_threads: int = 0,
    ) -> None:
        self._notes, self._workspace, self._cpu_threads = notes, notes.workspace, cpu_threads
        exported = notes.programs()
        _require_steps_finished(notes)
        _require_gate_passed(notes, exported)
        self.programs = _programs_to_ship(notes.workspace, exported, backends)
        self.tokenizer = exported[0].tokenizer
        self.tokenizer.artifact.verify()
        # This notebook's own failures are left until its checks have had a chance to clear them.
        self._require_none_failed(except_by=NOTEBOOK)
        by_file = notes.chats_by_file()
        first_file = by_file[0] if by_file else []
        self.feature = notes.feature("ship", {"system_prompt": system_prompt}, first_file)
        self._chats = [chat for chats in by_file for chat in chats]

    def trial(self, prompt: str = "", follow_up: str = "", max_new_tokens: int = 0) -> Trial:
        """The chat that the bundle must hold: the user's own questions, unless others are given."""
        has_schema = any(each.json_schema is not None for each in self.programs.values())
        return Trial.of(self.feature, NOTEBOOK, prompt, follow_up, max_new_tokens, has_schema)

    def of_another_feature(self, program: Program, chats: Path) -> "Shipment":
        """A shipment of `program` alone, for the feature in the file `chats`."""
        other = copy.copy(self)
        other.programs = {f"{program.backend}.pte": program}
        other.feature = self._notes.feature("ship", {"text_file": str(chats)})
        other._chats = list(other.feature.chats)
        return other

    def check_here(self, trial: Trial) -> None:
        """Check a chat and a long prompt on this computer, with each file that it can run."""
        built = runner_for(self._workspace, self._notes.runners(), Host())
        question, system_prompt = trial.questions[0], self.feature.system_prompt
        chat = self.tokenizer.chat_prompt(self.feature.messages(question))
        for program in self.programs.values():
            able = [runner for runner in (built, Runner()) if program.backend in runner.backends]
            if not able:
                continue
            here = Deployment(self._workspace, Host(), able[0], program, self._cpu_threads)
            prompts = {
                "chat": chat,
                "long prompt": check.long_prompt(here, question, system_prompt),
            }
            runs = {
                name: here.generate(prompt, max_new_tokens=trial.max_new_tokens)
                for name, prompt in prompts.items()
            }
            check.require_passed(check.marked([here], runs, by=NOTEBOOK))

    def checks(self) -> list[CheckRow]:
        """The verdict that stands for each file, device and kind of check."""
        rows = []
        for name, program in self.programs.items():
            standing = evidence.standing(self._workspace, program.sha256)
            for each in standing:
                rows.append(
                    CheckRow(name, each.check, each.device, each.kind, each.runner, each.by)
                )
            if not standing:
                rows.append(CheckRow(name, "unchecked", "nothing"))
        return rows

    def contents(self) -> Contents:
        """The files and their facts, as `write_bundle` takes them."""
        self._require_none_failed(except_kind=TRIAL_KIND)
        first = next(iter(self.programs.values()))
        contents = Contents(
            name=first.model_name,
            tokenizer=self.tokenizer,
            programs=[self._described(program) for program in self.programs.values()],
            system_prompt=self.feature.system_prompt,
            json_schema=first.json_schema,
            chats=self._chats,
            faster=self._faster(),
        )
        if not first.weights:  # a file from elsewhere does not say what it was made from
            return contents
        model = self._source_of(first)
        versions = first.artifact.record["inputs"]["tools"]
        return replace(
            contents, base_model=model.base_model, licence=model.licence, versions=versions
        )

    def write(self, folder: str | Path, trial: Trial) -> Bundle:
        """Write the bundle, which must first answer the `trial` rightly from its own folder."""

        def judge(answers: list[tuple[str, bytes]]) -> list[Verdict]:
            program = self.programs[CPU_FILE]
            here = Deployment(self._workspace, Host(), Runner(), program, self._cpu_threads)
            found = check.check_deployment(
                here, TRIAL_KIND, answers, by=NOTEBOOK, new_tokens=trial.max_new_tokens
            )
            self._require_none_failed()
            return found

        return write_bundle(folder, self.contents(), judge, trial)

    def _require_none_failed(
        self, except_by: str | None = None, except_kind: str | None = None
    ) -> None:
        for name, program in self.programs.items():
            for entry in evidence.standing(self._workspace, program.sha256):
                if entry.check == "failed" and entry.by != except_by and entry.kind != except_kind:
                    why = f" ({entry.reason})" if entry.reason else ""
                    raise CookbookError(
                        f"{name} failed its check in {entry.by}, on {entry.device}{why}, so it is "
                        f"not shipped. {entry.remedy} Or leave it out of backends."
                    )

    def _described(self, program: Program) -> ProgramFile:
        checks = [
            CheckResult(entry.check, entry.device, entry.runner, entry.by)
            for entry in evidence.standing(self._workspace, program.sha256)
            if entry.kind != TRIAL_KIND  # `write_bundle` holds that chat anew
        ]
        file = ProgramFile.of(program, program.backend, program.variant, program.run_bytes)
        upgrades = program.options.upgrades if program.weights else None
        # The recorded hash, by which a file that was damaged since is noticed when it is copied.
        return replace(
            file,
            sha256=program.sha256,
            checks=checks,
            quality=self._quality_of(program),
            layers_in_8_bits=upgrades or (),
        )

    def _source_of(self, program: Program) -> Model:
        """01's model, which has the newest licence, unless 02 was given another model's file."""
        if self._notes.get("setup") and program.is_made_from(self._notes.model()):
            return self._notes.model()
        return export.source_model(self._workspace, program)

    def _quality_of(self, program: Program) -> Json | None:
        """06's figures, if they are of this very file."""
        note = self._notes.get("quality")
        if not note or note["facts"].get("files", {}).get(program.variant) != program.sha256:
            return None
        return note["facts"]["recipes"][program.variant]

    def _faster(self) -> list[FasterFile]:
        hashes = [program.sha256 for program in self.programs.values()]
        return [
            FasterFile(each.device, f"{each.backend}.pte" if each.backend else None, each.reason)
            for each in verdicts.choices(self._workspace, hashes)
        ]


def _require_steps_finished(notes: EarlierSteps) -> None:
    for step in notes.unfinished():
        if step in MUST_BE_FINISHED:
            raise CookbookError(
                f"{MUST_BE_FINISHED[step]} was started and did not finish, so what it would have "
                f"found is unknown. Run it to its end (`nbhelpers run --only {step}`), then ship."
            )


def _require_gate_passed(notes: EarlierSteps, exported: Sequence[Program]) -> None:
    """For all of 02's files, since they share their weights."""
    verdicts.require_gate_passed(notes.workspace, [program.sha256 for program in exported])
    note = notes.get("compare")
    if note and note["facts"]["problem"]:
        problem = note["facts"]["problem"]
        raise CookbookError(f"07_compare did not pass, so nothing is shipped. {problem}")


def _programs_to_ship(
    workspace: Workspace, exported: Sequence[Program], backends: Sequence[str]
) -> dict[str, Program]:
    """By their names in the bundle. The CPU's file is exported now if 02 left it out."""
    by_backend = {program.backend: program for program in exported}
    if XNNPACK.name in backends and XNNPACK.name not in by_backend:
        twin = export.control_for(workspace, exported[0])
        if twin:
            by_backend[XNNPACK.name] = twin
    chosen = {f"{name}.pte": each for name, each in by_backend.items() if name in backends}
    if not chosen:
        raise CookbookError(f"02_export made no file for {backends[0]}. Change backends.")
    for program in chosen.values():
        program.artifact.verify()
    return chosen
