"""Error against size, along the whole range of `max_megabytes`, with nothing exported."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from nbhelpers._core import Json
from nbhelpers.export import Program
from nbhelpers.export.artifacts import WEIGHTS_FILE
from nbhelpers.export.dial import megabytes_for, read_dial
from nbhelpers.model import Model
from nbhelpers.model.answer_mask import mask_table
from nbhelpers.quality.passages import Passages
from nbhelpers.quality.scores import require_unseen, summarize
from nbhelpers.quantize.precision import share_in_8_bits
from nbhelpers.run.verdicts import Computation
from nbhelpers.workspace import Artifact, Workspace, digest

# Shares of the way from the smallest file to the largest. The first bytes buy most.
STOPS = (0, 0.15, 0.45, 1)


class _Point(NamedTuple):
    """One size of one back end's file."""

    backend: str
    bytes: int
    upgrades: list[str]
    computation: Computation


def by_size(
    workspace: Workspace, model: Model, programs: Sequence[Program], passages: Passages
) -> pd.DataFrame:
    """A row for each calibrated program's back end at each of a few sizes, scored in PyTorch.

    `megabytes` is what to give as `max_megabytes`. Other programs have no rows.
    """
    points_by_weights: defaultdict[str, list[_Point]] = defaultdict(list)
    for program in programs:
        if program.weights and program.options.is_calibrated:
            require_unseen(workspace, program, passages)
            for point in _along_the_dial(workspace, model, program):
                points_by_weights[program.weights].append(point)

    rows: list[Json] = []
    for place, points in points_by_weights.items():
        rows += _scored(workspace, model, workspace.open(place), points, passages)
    return pd.DataFrame(rows)


def _along_the_dial(workspace: Workspace, model: Model, program: Program) -> Iterator[_Point]:
    path = workspace.open(program.weights).folder / WEIGHTS_FILE
    mask = mask_table(program.options.json_schema, model.tokenizer, model.shape.vocab_size)
    dial = read_dial(model.shape, program.options, program.backend, path, mask)
    if not dial.costs:  # weights that an earlier release calibrated
        return
    for stop in STOPS:
        upgrades = dial.best(dial.smallest + stop * (dial.largest - dial.smallest))
        unmasked = replace(program.options, upgrades=upgrades, json_schema="")
        computation = Computation.of(unmasked, program.backend)
        yield _Point(program.backend, dial.size(upgrades), upgrades, computation)


def _scored(
    workspace: Workspace, model: Model, weights: Artifact, points: list[_Point], passages: Passages
) -> list[Json]:
    computations = [point.computation for point in points]

    def job(_: Path) -> Json:
        from nbhelpers.quality import divergence

        path = weights.folder / WEIGHTS_FILE
        return {"sizes": divergence.score_weights(model, passages.cases, path, computations)}

    about = digest([weights.content_id, passages.cases, computations])
    inputs = {"model": model.content, "about": about}
    scores = workspace.compute("quality", "sizes", inputs, "Scoring the sizes", job).facts["sizes"]
    return [
        {
            "backend": point.backend,
            "megabytes": megabytes_for(point.bytes),
            "share in 8 bits": share_in_8_bits(model.shape, point.upgrades),
            **summarize(pd.DataFrame(tokens)),
        }
        for point, tokens in zip(points, scores, strict=True)
    ]
