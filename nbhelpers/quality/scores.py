"""Score a program's predictions against the float model's, token by token."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, TypedDict

import numpy as np
import pandas as pd

from nbhelpers._core import CookbookError, Json, read_text
from nbhelpers.backends import XNNPACK
from nbhelpers.export import Program, control_for, source_model, with_recipe
from nbhelpers.export.artifacts import WEIGHTS_FILE
from nbhelpers.model import Model
from nbhelpers.quality.passages import (
    SHIPPED_TEXT,
    STANDARD_PASSAGES,
    STANDARD_TOKENS,
    Passages,
    read_passages,
)
from nbhelpers.run.verdicts import Computation
from nbhelpers.workspace import Workspace, digest

BLOCK_TOKENS = 32  # neighbouring tokens err together, so whole blocks are resampled
RESAMPLINGS = 2000
THE_FILE, ITS_WEIGHTS = "the file", "its weights in PyTorch"


class Files(NamedTuple):
    """The float model, and the XNNPACK files that are compared with it."""

    model: Model
    yours: Program  # the export, or its twin for the CPU
    programs: dict[str, Program]  # all of them, by recipe and variant


class Summary(TypedDict):
    """Means over the scored tokens. `_low` and `_high` are the ends of 95% intervals."""

    tokens: int
    kl: float
    kl_low: float
    kl_high: float
    top_token: float
    top_token_low: float
    top_token_high: float
    perplexity: float
    perplexity_low: float
    perplexity_high: float
    float_perplexity: float


def files_to_compare(
    workspace: Workspace, exported: Sequence[Program], recipes: Sequence[str]
) -> Files:
    """An XNNPACK file for each of `recipes` and for the export, made now if need be."""
    model = source_model(workspace, exported[0])
    on_cpu = [program for program in exported if program.backend == XNNPACK.name]
    yours = control_for(workspace, (on_cpu or exported)[0])
    assert yours is not None  # only a file from elsewhere has none, and that has no float model
    programs = {name: with_recipe(workspace, yours, name) for name in recipes}
    return Files(model, yours, programs | {yours.variant: yours})


def scored_on(program: Program) -> str:
    """Whose logits a file's KL divergence is taken from.

    Python cannot run a Vulkan file, and a mask leaves nothing of a file's logits on plain text.
    """
    is_runnable = program.backend == XNNPACK.name and not program.has_json_mask
    return THE_FILE if is_runnable else ITS_WEIGHTS


def score(workspace: Workspace, model: Model, program: Program, passages: Passages) -> pd.DataFrame:
    """A row for each scored token, from the logits that `scored_on` names."""
    cases, weights = passages.cases, program.weights
    if max(len(prompt + scored) for prompt, scored in cases) > program.context_length:
        raise CookbookError(f"passage_tokens must fit the context of {program.context_length}.")
    require_unseen(workspace, program, passages)

    def job(_: Path) -> Json:
        from nbhelpers.quality import divergence

        if scored_on(program) == THE_FILE:
            return {"tokens": divergence.score_file(model, cases, program.path)}
        path = workspace.open(weights).folder / WEIGHTS_FILE
        computation = Computation.of(program.options, program.backend)
        (tokens,) = divergence.score_weights(model, cases, path, [computation])
        return {"tokens": tokens}

    inputs = {"model": model.content, "about": digest([program.sha256, cases])}
    made = workspace.compute("quality", program.recipe, inputs, f"Scoring {program.recipe}", job)
    return pd.DataFrame(made.facts["tokens"])


def require_unseen(workspace: Workspace, program: Program, passages: Passages) -> None:
    """Refuse to score a program on the text that it was calibrated on."""
    place = program.weights
    if place and workspace.open(place).record["inputs"]["text"] == passages.text_id:
        raise CookbookError("It was calibrated on that text, which flatters it. Give another.")


def by_layer(workspace: Workspace, model: Model, program: Program, passages: Passages) -> pd.Series:
    """KL divergence when only one part of the model takes `program`'s weights, in PyTorch."""
    weights = workspace.open(program.weights)
    if program.options.rounding != "nearest":
        raise CookbookError(
            "Calibrated layers are rotated, so none fits the float model. Use lean's."
        )

    def job(_: Path) -> Json:
        from nbhelpers.quality import divergence

        return {"kl": divergence.by_layer(model, passages.cases, weights.folder / WEIGHTS_FILE)}

    inputs = {"model": model.content, "about": digest([weights.content_id, passages.cases])}
    made = workspace.compute("quality", "parts", inputs, "Scoring parts", job)
    return pd.Series(made.facts["kl"], name="KL")


def summarize(tokens: pd.DataFrame) -> Summary:
    """Means with 95% intervals, by a bootstrap over blocks of tokens."""
    size = max(1, min(BLOCK_TOKENS, len(tokens) // 4))
    blocks = tokens.groupby(np.arange(len(tokens)) // size)
    sums = blocks.sum()
    sizes = blocks.size().to_numpy()
    draws = np.random.default_rng(0).integers(len(sums), size=(RESAMPLINGS, len(sums)))

    def mean_low_high(column: str) -> np.ndarray:
        means = sums[column].to_numpy()[draws].sum(axis=1) / sizes[draws].sum(axis=1)
        return np.array([tokens[column].mean(), *np.quantile(means, [0.025, 0.975])])

    kl, kl_low, kl_high = mean_low_high("kl").tolist()
    top_token, top_token_low, top_token_high = mean_low_high("agrees").tolist()
    perplexity, perplexity_low, perplexity_high = np.exp(mean_low_high("loss")).tolist()
    return Summary(
        tokens=len(tokens),
        kl=kl,
        kl_low=kl_low,
        kl_high=kl_high,
        top_token=top_token,
        top_token_low=top_token_low,
        top_token_high=top_token_high,
        perplexity=perplexity,
        perplexity_low=perplexity_low,
        perplexity_high=perplexity_high,
        float_perplexity=float(np.exp(tokens["float_loss"].mean())),
    )


def standard_kl(workspace: Workspace, program: Program) -> float | None:
    """The figure that benchmarks carry: this very file's, on the shipped text."""
    if not program.weights or program.context_length < STANDARD_TOKENS:
        return None
    if program.options.fp16:  # only its own GPU rounds as it does
        return None
    model = source_model(workspace, program)
    # Fewer passages for a tokenizer that makes fewer tokens of the text.
    available = len(model.tokenizer.encode(read_text(SHIPPED_TEXT))) // STANDARD_TOKENS
    passages = read_passages(model, count=min(STANDARD_PASSAGES, available), length=STANDARD_TOKENS)
    return float(score(workspace, model, program, passages)["kl"].mean())
