"""What quantization costs: how far a program's predictions are from the float model's."""

from pathlib import Path

import numpy as np
import pandas as pd

from nbhelpers._core import CookbookError, Json, read_text
from nbhelpers.export import Program, control_for, source_model
from nbhelpers.export.artifacts import WEIGHTS_FILE
from nbhelpers.model import Model
from nbhelpers.quality.passages import (
    SHIPPED_TEXT,
    STANDARD_PASSAGES,
    STANDARD_TOKENS,
    Passages,
    read_passages,
)
from nbhelpers.workspace import Workspace, digest

BLOCK_TOKENS = 32  # neighbouring tokens err together, so whole blocks are resampled


def score(workspace: Workspace, model: Model, program: Program, passages: Passages) -> pd.DataFrame:
    """A row for each scored token, from the logits of an XNNPACK file: see `divergence.score`."""
    cases, weights = passages.cases, program.weights
    if max(len(prompt + scored) for prompt, scored in cases) > program.context_length:
        raise CookbookError(f"passage_tokens must fit the context of {program.context_length}.")
    if weights and workspace.open(weights).record["inputs"]["text"] == passages.text_id:
        raise CookbookError("It was calibrated on that text, which flatters it. Give another.")

    def job(_: Path) -> Json:
        from nbhelpers.quality import divergence

        return {"tokens": divergence.score(model, cases, program.path)}

    inputs = {"model": model.content, "about": digest([program.sha256, cases])}
    made = workspace.compute("quality", program.recipe, inputs, f"Scoring {program.recipe}", job)
    return pd.DataFrame(made.facts["tokens"])


def by_layer(workspace: Workspace, model: Model, program: Program, passages: Passages) -> pd.Series:
    """KL divergence when only one part of the model takes `program`'s weights, in PyTorch."""
    weights = workspace.open(program.weights)
    if program.options.rounding != "nearest":
        raise CookbookError("Calibrated layers only work together. Use lean's or tutorial's.")

    def job(_: Path) -> Json:
        from nbhelpers.quality import divergence

        return {"kl": divergence.by_layer(model, passages.cases, weights.folder / WEIGHTS_FILE)}

    inputs = {"model": model.content, "about": digest([weights.content_id, passages.cases])}
    made = workspace.compute("quality", "parts", inputs, "Scoring parts", job)
    return pd.Series(made.facts["kl"], name="KL")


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
    # A 4w file rounds no inputs, so no XNNPACK file has its error.
    comparable = program.weights and program.options.rounds_inputs
    control = control_for(workspace, program) if comparable else None
    if control is None or control.context_length < STANDARD_TOKENS:
        return None
    model = source_model(workspace, program)
    # Fewer passages for a tokenizer that makes fewer tokens of the text.
    available = len(model.tokenizer.encode(read_text(SHIPPED_TEXT))) // STANDARD_TOKENS
    passages = read_passages(model, count=min(STANDARD_PASSAGES, available), length=STANDARD_TOKENS)
    return float(score(workspace, model, control, passages)["kl"].mean())
