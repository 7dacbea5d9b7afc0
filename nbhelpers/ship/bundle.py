"""Write a bundle: copy the files, prove the tokenizer, hold a chat, and only then name it."""

import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from nbhelpers._core import CookbookError, shorten, size_text
from nbhelpers.model.feature import as_messages
from nbhelpers.ship.chat_format import find_chat_format
from nbhelpers.ship.contents import CPU_FILE, CheckResult, Contents, ProgramFile
from nbhelpers.ship.folder import replacing, require_free
from nbhelpers.ship.manifest import Manifest, manifest_of
from nbhelpers.ship.readme import FILES, readme
from nbhelpers.ship.tokenizer_files import TokenizerProof, write_tokenizer_files
from nbhelpers.ship.trial import Judge, Trial, hold_trial
from nbhelpers.workspace import file_sha256, require_disk

USUAL_TRIAL = Trial()


@dataclass(frozen=True, repr=False)
class Bundle:
    """A bundle that has been written."""

    folder: Path
    manifest: Manifest
    tokenizer_proof: TokenizerProof
    chat: list[dict[str, str]]  # the trial, as `hold_trial` gives it. Empty without the CPU file

    def __repr__(self) -> str:
        files = [
            f"{name} ({size_text(entry.bytes)}, {entry.check})"
            for name, entry in self.manifest.programs.items()
        ]
        return f"<Bundle in {shorten(self.folder)}: {', '.join(files)}. See its README.md>"

    @property
    def checks(self) -> dict[str, str]:
        """For each `.pte`, "passed" or "unchecked"."""
        return {name: entry.check for name, entry in self.manifest.programs.items()}


def write_bundle(
    folder: str | Path, contents: Contents, judge: Judge, trial: Trial = USUAL_TRIAL
) -> Bundle:
    """Write `contents` to `folder`, which must be absent, empty or an unchanged bundle.

    If there is a CPU file, the bundle's own `chat.py` answers the `trial`, and `judge` checks
    those answers. After any failure, `folder` is as it was.
    """
    place = require_free(folder)
    _require_no_failure(contents.programs)
    _require_trial_fits(contents, trial)
    with tempfile.TemporaryDirectory(prefix="nbhelpers-") as scratch, replacing(place) as draft:
        contents = replace(contents, tokenizer=contents.tokenizer.for_apps(Path(scratch)))
        tokenizer, system_prompt = contents.tokenizer, contents.system_prompt
        proof = write_tokenizer_files(tokenizer, contents.chats, draft)
        chat_format = find_chat_format(tokenizer, system_prompt)
        _copy_programs(contents.programs, draft)
        manifest = manifest_of(contents, proof, chat_format)
        examples = _examples_for(manifest)
        for name in examples:
            shutil.copyfile(FILES / name, draft / name)

        chat: list[dict[str, str]] = []
        if CPU_FILE in manifest.programs:
            manifest.write(draft)  # chat.py reads it
            if trial.is_one_chat:  # so a rambling answer must leave room for the next question
                longest = manifest.programs[CPU_FILE].context_length // 4
                trial = replace(trial, max_new_tokens=min(trial.max_new_tokens, longest))
            chat, result = hold_trial(draft, trial, tokenizer, system_prompt, judge)
            manifest = manifest_of(_with_cpu_check(contents, result), proof, chat_format)
        page = readme(manifest, proof, examples, trial.questions[0])
        (draft / "README.md").write_text(page, encoding="utf-8")
        manifest.write(draft)
    return Bundle(place, manifest, proof, chat)


def _require_no_failure(programs: Sequence[ProgramFile]) -> None:
    for program in programs:
        if program.check == "failed":
            raise CookbookError(
                f"{program.name} failed its check, so it is not shipped. Leave it out of backends."
            )


def _require_trial_fits(contents: Contents, trial: Trial) -> None:
    """A system prompt that leaves no room for a question would fail in every app."""
    tokenizer = contents.tokenizer
    prompt = tokenizer.chat_prompt(as_messages(contents.system_prompt, trial.questions[:1]))
    count = len(tokenizer.encode(prompt))
    limit = min(program.max_prompt_tokens for program in contents.programs)
    if count > limit:
        raise CookbookError(
            f"The system prompt and the first question have {count:,} tokens, and the files take "
            f"{limit:,}. Shorten them, or export with a larger context_length."
        )


def _copy_programs(programs: Sequence[ProgramFile], draft: Path) -> None:
    require_disk(draft, sum(program.path.stat().st_size for program in programs), "The bundle")
    for program in programs:
        copy = shutil.copyfile(program.path, draft / program.name)
        if file_sha256(copy) != program.sha256:
            raise CookbookError(f"The copy of {program.name} is damaged. Check the disk.")


def _examples_for(manifest: Manifest) -> list[str]:
    """Those that are right for this model as they stand."""
    examples = []
    if manifest.tokenizer.stock_runner_reads_it:
        if manifest.tokenizer.chat_format:
            examples.append("Chat.kt")
        examples.append("chat.ts")
    if CPU_FILE in manifest.programs:  # ExecuTorch for Python has no Vulkan
        examples.append("chat.py")
    return examples


def _with_cpu_check(contents: Contents, result: CheckResult) -> Contents:
    programs = [
        replace(each, checks=[*each.checks, result]) if each.name == CPU_FILE else each
        for each in contents.programs
    ]
    return replace(contents, programs=programs)
