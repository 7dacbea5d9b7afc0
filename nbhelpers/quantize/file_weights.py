"""The weights that one file holds: the 4-bit ones, with 8 bits where its `Precision` says."""

from torch import Tensor

from nbhelpers.model.shape import Shape, parts_of
from nbhelpers.model.transformer import Weights
from nbhelpers.quantize.nearest import coarse_and_fine, round_to_extremes
from nbhelpers.quantize.precision import (
    ERROR,
    FINE,
    FREQUENT,
    TABLE,
    TO_EMBEDDING,
    WHOLE,
    Precision,
    frequent_rows,
    output_rows,
)


def file_weights(shape: Shape, stored: Weights, precision: Precision) -> dict[str, Tensor]:
    """What a graph, and its reference model, take from a file of quantized weights."""
    spare = (FINE, WHOLE, ERROR)
    weights = {key: each for key, each in stored.items() if not any(word in key for word in spare)}
    if f"{FREQUENT}.weight" in stored:
        rows = frequent_rows(shape, precision.upgrades)
        weights |= {key: stored[key][:rows] for key in _keys(FREQUENT)}

    layers = [name for name in precision.upgrades if name not in output_rows(shape)]
    for part in (part for name in layers for part in parts_of(name)):
        if precision.on_gpu or part == TABLE:
            weights |= {key: stored[key] for key in _keys(part + FINE)}
        else:
            weights |= {key: stored[key.replace(part, part + WHOLE)] for key in _keys(part)}

    if f"{TO_EMBEDDING}.weight" in stored:
        _settle_the_embedding(weights, precision.on_gpu)
    return weights


def _settle_the_embedding(weights: dict[str, Tensor], on_gpu: bool) -> None:
    """Keep either the table or the layer that stands in for it. That layer gets 8 bits."""
    matrix = weights.pop(f"{TO_EMBEDDING}.weight")
    if on_gpu:
        for key in _keys(TABLE):
            weights.pop(key, None)
        group_size = matrix.shape[1] // weights["output.scales"].shape[1]
        # Some Adreno drivers get a float linear layer wrong.
        coarse, fine = coarse_and_fine(matrix, group_size)
        weights |= coarse.stored(TO_EMBEDDING) | fine.stored(TO_EMBEDDING + FINE)
    elif f"{TABLE}.weight" in weights:  # weights that were calibrated with a table for the CPU
        del weights[f"{TO_EMBEDDING}.bias"]
    else:
        weights |= round_to_extremes(matrix, matrix.shape[1], bits=8).stored(TO_EMBEDDING)


def _keys(name: str) -> list[str]:
    return [f"{name}.weight", f"{name}.scales"]
