"""A chat from the bundle alone: its own `chat.py`, in a process that cannot import this package."""

import json
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from nbhelpers._core import CookbookError, process
from nbhelpers.model import Tokenizer
from nbhelpers.model.feature import USUAL_FOLLOW_UP, USUAL_QUESTION, Feature, as_messages
from nbhelpers.run.runner import Runner
from nbhelpers.run.verdicts import Verdict
from nbhelpers.ship.contents import CheckResult

# Gives a verdict on each (prompt, greedy output) of the CPU file.
Judge = Callable[[list[tuple[str, bytes]]], Sequence[Verdict]]
TIMEOUT_SECONDS = 1800
USUAL_ROOM = 32  # tokens, for an answer
JSON_ROOM = 256  # as much as the examples allow, since JSON that is cut is of no use
_DRIVER = """
import json, pathlib, runpy, sys
sys.modules["nbhelpers"] = None
folder, exchange = map(pathlib.Path, sys.argv[1:])
questions, max_new_tokens, is_one_chat = json.loads(exchange.read_bytes())
chat = runpy.run_path(str(folder / "chat.py"))["Chat"](folder, max_new_tokens=max_new_tokens)
answers = []
for question in questions:
    answers.append(chat.say(question)._asdict())
    if not is_one_chat:
        chat.clear()
exchange.write_text(json.dumps(answers))
"""


@dataclass(frozen=True)
class Trial:
    """The chat that a bundle must hold before it takes its name."""

    questions: Sequence[str] = (USUAL_QUESTION, USUAL_FOLLOW_UP)
    max_new_tokens: int = USUAL_ROOM
    by: str = "export_model"  # whom the manifest credits with the check
    is_one_chat: bool = True  # or else each question starts a chat of its own

    @classmethod
    def of(
        cls,
        feature: Feature,
        by: str,
        prompt: str = "",
        follow_up: str = "",
        max_new_tokens: int = 0,
        has_schema: bool = False,
    ) -> "Trial":
        """The user's own first two questions, in place of whatever is not given."""
        questions = [feature.question(prompt), feature.follow_up(follow_up)]
        is_one_chat = bool(follow_up.strip()) or not (feature.examples or has_schema)
        usual = JSON_ROOM if has_schema and not feature.examples else USUAL_ROOM
        return cls(questions, feature.room(max_new_tokens, usual), by, is_one_chat)


@dataclass(frozen=True)
class _Answer:
    text: str
    ending: str
    prompt: list[int]
    tokens: list[int]


def hold_trial(
    folder: Path, trial: Trial, tokenizer: Tokenizer, system_prompt: str, judge: Judge
) -> tuple[list[dict[str, str]], CheckResult]:
    """The chat's questions and answers, and the verdict on them. Raises if an answer is wrong.

    An answer that a limit ended also has `cut_short`: "token_limit" or "context_full".
    """
    said: list[str] = []
    outputs = []
    answers = _run_example(folder, trial)
    for question, answer in zip(trial.questions, answers, strict=True):
        earlier = said if trial.is_one_chat else []
        prompt = tokenizer.chat_prompt(as_messages(system_prompt, [*earlier, question]))
        if answer.prompt != tokenizer.encode(prompt):
            raise CookbookError(
                "The bundle's chat.py gave the model other tokens than the checked prompt's. "
                "Its chat template may read a variable that an app cannot set: simplify it."
            )
        outputs.append((prompt, b"".join(map(tokenizer.piece, answer.tokens))))
        said += [question, answer.text]
    verdicts = judge(outputs)
    for verdict in verdicts:
        if verdict.check == "failed":
            raise CookbookError(
                f"The bundle's answer is wrong, so nothing was written: {verdict.reason}. "
                "Export again."
            )
    passed = bool(verdicts) and all(verdict.check == "passed" for verdict in verdicts)
    result = CheckResult("passed" if passed else "unchecked", "host", Runner().name, trial.by)
    chat = as_messages("", said)
    for message, answer in zip(chat[1::2], answers, strict=True):
        if answer.ending != "end_of_turn":
            message["cut_short"] = answer.ending
    return chat, result


def _run_example(folder: Path, trial: Trial) -> list[_Answer]:
    with tempfile.TemporaryDirectory(prefix="nbhelpers-") as scratch:
        exchange = Path(scratch, "chat.json")
        job = [list(trial.questions), trial.max_new_tokens, trial.is_one_chat]
        exchange.write_text(json.dumps(job))
        argv: process.Argv = [sys.executable, "-P", "-c", _DRIVER, folder, exchange]
        ended = process.run(argv, timeout=TIMEOUT_SECONDS)
        if ended.returncode:
            last_line = ended.stderr.strip().rpartition("\n")[2]
            raise CookbookError(f"The bundle's own example failed: {last_line}")
        return [_Answer(**answer) for answer in json.loads(exchange.read_bytes())]
