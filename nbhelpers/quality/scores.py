"""What quantization costs: how far a program's predictions are from the float model's."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from nbhelpers._core import worker
from nbhelpers._core.errors import CookbookError
from nbhelpers._core.textfile import read_text
from nbhelpers.export import Program, control_for, source_model
from nbhelpers.export.artifacts import TOOLS
from nbhelpers.model import Model
from nbhelpers.target import Host
from nbhelpers.workspace import Artifact, Json, Workspace, digest, tool_versions

SHIPPED_TEXT = Path(__file__).parents[1] / "data" / "evaluation.txt"
PASSAGES, PASSAGE_TOKENS = 8, 256
BLOCK_TOKENS = 32  # neighbouring tokens err together, so whole blocks are resampled


@dataclass(frozen=True)
class Passages:
    """Rows of tokens. As in llama.cpp, only the second half of each is scored."""

    tokens: list[list[int]]
    text_id: str


def read_passages(
    model: Model, path: str | Path = "", count: int = PASSAGES, length: int = PASSAGE_TOKENS
) -> Passages:
    """The start of a text file; with no path, of the shipped text."""
    text, tokenizer = read_text(path or SHIPPED_TEXT), model.tokenizer
    opening = tokenizer.encode(tokenizer.bos)
    step = length - len(opening)
    ids = tokenizer.encode(text[: count * length * 32])
    if len(ids) < count * step:
        raise CookbookError(
            f"The text has {len(ids):,} tokens, and {count} passages of {length} need "
            f"{count * step:,}. Lower passages or passage_tokens, or give a longer text_file."
        )
    rows = [opening + ids[row * step : (row + 1) * step] for row in range(count)]
    return Passages(rows, digest(text.strip()))


def score(workspace: Workspace, model: Model, program: Program, passages: Passages) -> pd.DataFrame:
    """A row for each scored token, from the logits of an XNNPACK file: see `measure.score`."""
    if len(passages.tokens[0]) > program.context_length:
        raise CookbookError(f"passage_tokens must fit the context of {program.context_length}.")
    weights = program.artifact.facts.get("weights")
    if weights and workspace.open(weights).record["inputs"]["text"] == passages.text_id:
        raise CookbookError(
            "This program was calibrated on that text, so it would look better than it is. "
            "Measure on another text."
        )
    job = partial(_score, model, passages, program.path)
    label = f"Scoring {program.recipe}"
    made = _measured(workspace, label, "score", model, passages, program.sha256, job)
    return pd.DataFrame(made.facts["tokens"])


def by_layer(workspace: Workspace, model: Model, program: Program, passages: Passages) -> pd.Series:
    """KL divergence when only one part of the model takes `program`'s weights, in PyTorch."""
    weights = workspace.open(program.artifact.facts["weights"])
    if weights.record["inputs"]["rounding"] != "nearest":
        raise CookbookError(
            "Calibrated layers only work together. Use lean's or tutorial's weights."
        )
    job = partial(_by_layer, model, passages, next(weights.folder.glob("*.safetensors")))
    made = _measured(
        workspace, "Scoring parts", "by_layer", model, passages, weights.content_id, job
    )
    return pd.Series(made.facts["kl"], name="KL")


def summarize(tokens: pd.DataFrame) -> Json:
    """Means with 95% intervals, by a bootstrap over blocks of tokens."""
    blocks = tokens.groupby(np.arange(len(tokens)) // min(BLOCK_TOKENS, len(tokens) // 4))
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
    workspace: Workspace,
    label: str,
    function: str,
    model: Model,
    passages: Passages,
    subject: str,
    job: worker.Job,
) -> Artifact:
    def build(_: Path) -> Json:
        with Host.busy():
            return workspace.in_worker(label, job)

    inputs = {"model": model.content, "subject": subject, "text": digest(passages.tokens)}
    return workspace.make("quality", function, inputs | {"tools": tool_versions(*TOOLS)}, build)


def _score(model: Model, passages: Passages, path: Path) -> Json:
    from nbhelpers.quality import divergence

    shape = model.artifact.facts["shape"]
    return divergence.score(shape, str(model.weights_path), passages.tokens, str(path))


def _by_layer(model: Model, passages: Passages, path: Path) -> Json:
    from nbhelpers.quality import divergence

    shape = model.artifact.facts["shape"]
    return divergence.by_layer(shape, str(model.weights_path), passages.tokens, str(path))
