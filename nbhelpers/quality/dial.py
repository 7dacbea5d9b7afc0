"""Error against size, along the whole range of `max_megabytes`, with nothing exported."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import pandas as pd

from nbhelpers._core import Json
from nbhelpers.export import Program
from nbhelpers.export.artifacts import WEIGHTS_FILE
from nbhelpers.export.dial import megabytes_for, read_dial
from nbhelpers.model import Model
from nbhelpers.quality.passages import Passages
from nbhelpers.quality.scores import require_unseen, summarize
from nbhelpers.run.verdicts import Computation
from nbhelpers.workspace import Workspace, digest

# Shares of the way from the smallest file to the largest. The first bytes buy most.
STOPS = (0, 0.15, 0.45, 1)


def by_size(
    workspace: Workspace, model: Model, programs: Sequence[Program], passages: Passages
) -> pd.DataFrame:
    """A row for each calibrated program's back end at each of a few sizes, scored in PyTorch.

    `megabytes` is what to give as `max_megabytes`. Other programs have no rows.
    """
    rows: list[Json] = []
    for program in programs:
        if program.weights and program.options.is_calibrated:
            rows += _along_the_dial(workspace, model, program, passages)
    return pd.DataFrame(rows)


def _along_the_dial(
    workspace: Workspace, model: Model, program: Program, passages: Passages
) -> list[Json]:
    require_unseen(workspace, program, passages)
    weights = workspace.open(program.weights)
    path = weights.folder / WEIGHTS_FILE
    dial = read_dial(model.shape, program.options, program.backend, path)
    if not dial.costs:  # weights that an earlier release calibrated
        return []
    choices = [dial.best(dial.smallest + stop * (dial.largest - dial.smallest)) for stop in STOPS]
    computations = [
        Computation.of(replace(program.options, upgrades=each, json_schema=""), program.backend)
        for each in choices
    ]

    def job(_: Path) -> Json:
        from nbhelpers.quality import divergence

        return {"sizes": divergence.score_weights(model, passages.cases, path, computations)}

    about = digest([weights.content_id, passages.cases, computations])
    inputs = {"model": model.content, "about": about}
    label = f"Scoring {program.backend}'s sizes"
    scores = workspace.compute("quality", "sizes", inputs, label, job).facts["sizes"]
    return [
        {
            "backend": program.backend,
            "megabytes": megabytes_for(dial.size(upgrades)),
            "layers in 8 bits": len(upgrades),
            **summarize(pd.DataFrame(tokens)),
        }
        for upgrades, tokens in zip(choices, scores, strict=True)
    ]
