"""What quantization costs: how far a program's predictions are from the float model's."""

from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd

from nbhelpers._core import worker
from nbhelpers._core.errors import CookbookError
from nbhelpers._core.textfile import read_text
from nbhelpers.export import Program, control_for, source_model
from nbhelpers.export.artifacts import TOOLS, WEIGHTS_FILE
from nbhelpers.model import Model, Tokenizer
from nbhelpers.model.chats import Chat, read_text_or_chats, text_id
from nbhelpers.target import Host
from nbhelpers.workspace import Json, Workspace, digest, tool_versions

SHIPPED_TEXT = Path(__file__).parents[1] / "data" / "evaluation.txt"
PASSAGES, PASSAGE_TOKENS = 8, 256
BLOCK_TOKENS = 32  # neighbouring tokens err together, so whole blocks are resampled
TOKEN_CHARACTERS = 32  # more than any real text averages
Cases = list[tuple[list[int], list[int]]]  # each a prompt, and the tokens that are scored after it
Requests = list[tuple[list[int], int]]  # each a prompt, and the most tokens of its answer


@dataclass(frozen=True)
class Passages:
    cases: Cases
    text_id: str = ""
    turns: list[tuple[Chat, int]] = field(default_factory=list)  # each answer's chat and place

    @property
    def tokens(self) -> list[list[int]]:
        return [prompt + scored for prompt, scored in self.cases]


def read_passages(
    model: Model,
    path: str | Path = "",
    count: int = PASSAGES,
    length: int = PASSAGE_TOKENS,
    max_answers: int = 50,
    context_length: int = 2048,
) -> Passages:
    """The start of a file of text or chats; with no path, of the shipped text."""
    text, tokenizer = read_text_or_chats(path or SHIPPED_TEXT), model.tokenizer
    if not isinstance(text, str):
        return _from_chats(tokenizer, text, max_answers, length, context_length)
    opening = tokenizer.encode(tokenizer.bos)
    step, first = length - len(opening), length // 2 + 1  # half is only context, as in llama.cpp
    ids = tokenizer.encode(text[: count * length * TOKEN_CHARACTERS])
    if len(ids) < count * step:
        raise CookbookError(
            f"The text has {len(ids):,} tokens, and {count} passages of {length} need "
            f"{count * step:,}. Lower passages or passage_tokens, or give a longer text_file."
        )
    rows = [opening + ids[row * step : (row + 1) * step] for row in range(count)]
    return Passages([(row[:first], row[first:]) for row in rows], text_id(text))


def _from_chats(
    tokenizer: Tokenizer, chats: list[Chat], count: int, length: int, context: int
) -> Passages:
    """The first `count` answers whose prompts fit the context."""
    turns = ((chat, index) for chat in chats for index in range(1, len(chat.messages)))
    answered = ((chat, i) for chat, i in turns if chat.messages[i]["role"] == "assistant")
    found, longest = Passages([]), context * TOKEN_CHARACTERS
    for chat, index in islice(answered, 10 * count):
        prompt, whole = chat.prompt(tokenizer, index), chat.prompt(tokenizer, index + 1)
        if not whole.startswith(prompt):  # some templates rewrite the turns before the last
            whole = prompt + chat.messages[index]["content"] + tokenizer.turn_end
        ids = tokenizer.encode(prompt[:longest])
        if answer := tokenizer.encode(whole[:longest])[len(ids) : context][:length]:
            stop = next((i for i, t in enumerate(answer) if t in tokenizer.eos_ids), length)
            found.cases.append((ids, answer[: stop + 1]))
            found.turns.append((chat, index))
        if len(found.cases) == count:
            break
    if not found.cases:
        raise CookbookError(
            f"The first prompts in text_file all fill the context of {context:,} tokens. "
            "Export with a larger context_length, or give shorter chats."
        )
    return found


def score(workspace: Workspace, model: Model, program: Program, passages: Passages) -> pd.DataFrame:
    """A row for each scored token, from the logits of an XNNPACK file: see `divergence.score`."""
    if max(map(len, passages.tokens)) > program.context_length:
        raise CookbookError(f"passage_tokens must fit the context of {program.context_length}.")
    weights = program.artifact.facts.get("weights")
    if weights and workspace.open(weights).record["inputs"]["text"] == passages.text_id:
        raise CookbookError(
            "This program was calibrated on that text, so it would look better than it is. "
            "Measure on another text."
        )
    job, label = partial(_score, model, passages.cases, program.path), f"Scoring {program.recipe}"
    made = _measured(workspace, "quality", label, model, [program.sha256, passages.cases], job)
    return pd.DataFrame(made["tokens"])


def answers(
    workspace: Workspace, model: Model, program: Program, requests: Requests
) -> list[list[int]]:
    """An XNNPACK file's greedy answers, each with its stop token unless it was cut short."""
    job, label = partial(_answers, model, requests, program.path), f"Asking {program.recipe}"
    # A kind of its own, which no pack takes: these tell of the user's own chats.
    return _measured(workspace, "answers", label, model, [program.sha256, requests], job)["answers"]


def by_layer(workspace: Workspace, model: Model, program: Program, passages: Passages) -> pd.Series:
    """KL divergence when only one part of the model takes `program`'s weights, in PyTorch."""
    weights = workspace.open(program.artifact.facts["weights"])
    if weights.record["inputs"]["rounding"] != "nearest":
        raise CookbookError(
            "Calibrated layers only work together. Use lean's or tutorial's weights."
        )
    job = partial(_by_layer, model, passages.cases, weights.folder / WEIGHTS_FILE)
    about = weights.content_id, passages.cases
    made = _measured(workspace, "quality", "Scoring parts", model, about, job)
    return pd.Series(made["kl"], name="KL")


def summarize(tokens: pd.DataFrame) -> Json:
    """Means with 95% intervals, by a bootstrap over blocks of tokens."""
    size = max(1, min(BLOCK_TOKENS, len(tokens) // 4))
    blocks = tokens.groupby(np.arange(len(tokens)) // size)
    sums, sizes = blocks.sum(), blocks.size().to_numpy()
    draws = np.random.default_rng(0).integers(len(sums), size=(2000, len(sums)))
    figures = {"kl": "kl", "top_token": "agrees", "perplexity": "loss"}
    summary: Json = {"tokens": len(tokens)}
    for name, column in figures.items():
        means = sums[column].to_numpy()[draws].sum(1) / sizes[draws].sum(1)
        values = np.array([tokens[column].mean(), *np.quantile(means, [0.025, 0.975])])
        values = np.exp(values) if name == "perplexity" else values
        summary |= dict(zip((name, f"{name}_low", f"{name}_high"), values.tolist(), strict=True))
    return summary | {"float_perplexity": float(np.exp(tokens["float_loss"].mean()))}


def standard_kl(workspace: Workspace, program: Program) -> float | None:
    """The figure that benchmarks carry: the shipped text's, from the same weights on XNNPACK."""
    facts = program.artifact.facts
    # A 4w file rounds no inputs, so no XNNPACK file has its error.
    comparable = "source" in facts and facts["options"]["quantization"] != "4w"
    control = control_for(workspace, program) if comparable else None
    if control is None or control.context_length < PASSAGE_TOKENS:
        return None
    model = source_model(workspace, program)
    # Fewer passages for a tokenizer that makes fewer tokens of the text.
    available = len(model.tokenizer.encode(read_text(SHIPPED_TEXT))) // PASSAGE_TOKENS
    passages = read_passages(model, count=min(PASSAGES, available))
    return float(score(workspace, model, control, passages)["kl"].mean())


def _measured(
    workspace: Workspace, kind: str, label: str, model: Model, about: object, job: worker.Job
) -> Json:
    def build(_: Path) -> Json:
        with Host.busy():
            return workspace.in_worker(label, job)

    inputs = {"model": model.content, "about": digest(about), "tools": tool_versions(*TOOLS)}
    return workspace.make(kind, label.lower(), inputs, build).facts


def _score(model: Model, cases: Cases, program: Path) -> Json:
    from nbhelpers.quality import divergence

    return divergence.score(model, cases, program)


def _by_layer(model: Model, cases: Cases, weights: Path) -> Json:
    from nbhelpers.quality import divergence

    return divergence.by_layer(model, cases, weights)


def _answers(model: Model, requests: Requests, program: Path) -> Json:
    from nbhelpers.run.logits import Engine

    engine, found = Engine(str(program)), []
    for index, (prompt, limit) in enumerate(requests):
        worker.advance(index / len(requests), "the exported file")
        found.append(list(engine.generate(prompt, limit, 0, model.tokenizer.eos_ids)))
    return {"answers": found}
