"""Which layers of a file have 8 bits, and the names that this gives its weights. It needs no torch.

Calibrated weights hold each layer in 4 bits, and beside that what each back end needs for 8. An
*upgrade* gives some rows 8 bits. It is named as its layer is, with two exceptions: queries and keys
go together, as `wqk`, and the output layer goes in sixths, as `output.2` to `output.6`.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from nbhelpers.model.shape import Shape

FINE = ".fine"  # after a layer's name: what rounding took from it, in 4 more bits
WHOLE = ".int8"  # after a layer's name: all of it in 8 bits, with one scale for each row
ERROR = ".error"  # after a layer's name: the nats of KL divergence that 4 bits should cost
# The output layer's finer half. Tokenizers number tokens from the commonest, which carry most of
# a prediction, so every calibrated file has the first sixth of its rows.
FREQUENT = "frequent_output"
# If the weights have this layer, it turns a row of the output layer into an embedding.
TO_EMBEDDING = "output_to_embedding"
TABLE = "tok_embeddings"
OUTPUT_PARTS = 6


class Precision(NamedTuple):
    """What decides the weights that one file takes from the quantized ones."""

    on_gpu: bool = False  # Vulkan has no fast 8-bit layer, so it adds up two 4-bit ones
    upgrades: tuple[str, ...] = ()


def output_rows(shape: Shape) -> dict[str, slice]:
    """The rows of each of the output layer's upgrades, in order."""
    starts = [part * shape.frequent_tokens for part in range(1, OUTPUT_PARTS)]
    stops = [*starts[1:], shape.vocab_size]
    spans = [slice(start, stop) for start, stop in zip(starts, stops, strict=True)]
    return {f"output.{part}": span for part, span in enumerate(spans, start=2)}


def frequent_rows(shape: Shape, upgrades: tuple[str, ...]) -> int:
    """How many of the output layer's first rows have 8 bits."""
    stops = [rows.stop for name, rows in output_rows(shape).items() if name in upgrades]
    return max(stops, default=shape.frequent_tokens)


def upgrade_sizes(shape: Shape) -> dict[str, tuple[int, int]]:
    """The (rows, inputs) of every upgrade."""
    in_a_block = dict(shape.block_linears)
    (queries, width), (keys, _) = in_a_block.pop("attention.wq"), in_a_block.pop("attention.wk")
    in_a_block["attention.wqk"] = (queries + keys, width)
    sizes = {
        f"layers.{layer}.{name}": size
        for layer in range(shape.n_layers)
        for name, size in in_a_block.items()
    }
    for name, rows in output_rows(shape).items():
        sizes[name] = (rows.stop - rows.start, shape.dim)
    return sizes | {TABLE: (shape.vocab_size, shape.dim)}


def share_in_8_bits(shape: Shape, upgrades: Sequence[str]) -> float:
    """The share of the linear layers' weights that have 8 bits in a calibrated file."""
    sizes = upgrade_sizes(shape)
    upgraded = sum(math.prod(sizes[name]) for name in upgrades if name != TABLE)
    return (shape.frequent_tokens * shape.dim + upgraded) / shape.linear_weights


def needed_first(shape: Shape, upgrade: str) -> str | None:
    """The upgrade without which a graph cannot have this one."""
    if upgrade.endswith(".wqk"):
        return upgrade.removesuffix("qk") + "v"
    return {later: earlier for earlier, later in pairwise(output_rows(shape))}.get(upgrade)


def usual_upgrades(shape: Shape, on_gpu: bool) -> list[str]:
    """What a file has unless a size is asked for: the layers that lose most in most models.

    They depend on the shape alone, so that two fine-tunes have one graph.
    """
    count = round(shape.n_layers / 16)
    outer_blocks = [*range(count), *range(shape.n_layers - count, shape.n_layers)]
    upgrades = [f"layers.{n}.feed_forward.{name}" for n in outer_blocks for name in ("w3", "w2")]
    if on_gpu:  # where each upgrade costs two dispatches, however small it is
        return upgrades
    return upgrades + [f"layers.{layer}.attention.wv" for layer in range(1, shape.n_layers)]
