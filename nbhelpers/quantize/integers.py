"""Quantized weights: how they are stored, and the transformer that runs on them.

Both back ends are exported from one file of these. It has the checkpoint's names; a quantized
tensor `NAME.weight` holds integers, with `NAME.scales` beside it. 4-bit integers are packed two
to a byte, as ExecuTorch's embedding kernel wants them.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from nbhelpers.model.shape import Shape
from nbhelpers.model.transformer import Transformer, Weights, parts_of

# If the file has this float layer, it turns a row of the output layer into that token's embedding.
TO_EMBEDDING = "output_to_embedding"
# If it has this layer, that holds what rounding took from the output layer's first rows.
FREQUENT = "frequent_output"


@dataclass(frozen=True)
class Quantized:
    """A matrix as small integers, with one scale for each group of consecutive inputs."""

    integers: Tensor  # int8, [outputs, inputs]
    scales: Tensor  # [outputs, groups]
    bits: int = 4

    @property
    def group_size(self) -> int:
        return self.integers.shape[1] // self.scales.shape[1]

    def __getitem__(self, rows: Tensor | slice) -> "Quantized":
        return Quantized(self.integers[rows], self.scales[rows], self.bits)

    @classmethod
    def stacked(cls, parts: Sequence["Quantized"]) -> "Quantized":
        integers, scales = zip(*((part.integers, part.scales) for part in parts), strict=True)
        return cls(torch.cat(integers), torch.cat(scales), parts[0].bits)

    def dequantize(self) -> Tensor:
        groups = self.integers.unflatten(1, (self.scales.shape[1], -1))
        return groups.float().mul_(self.scales.float()[..., None]).flatten(1)

    def padded(self, multiple: int, at_least: int = 0) -> "Quantized":
        """With rows of zeros added, for a kernel that takes rows `multiple` at a time."""
        if not (missing := at_least + -(len(self.integers) + at_least) % multiple):
            return self
        rows = (0, 0, 0, missing)
        scales = functional.pad(self.scales, rows, value=1)
        return Quantized(functional.pad(self.integers, rows), scales, self.bits)

    def stored(self, name: str) -> dict[str, Tensor]:
        integers = self.integers
        if self.bits == 4:
            nibbles = (integers + 8).to(torch.uint8)
            integers = nibbles[:, 0::2] << 4 | nibbles[:, 1::2]
        return {f"{name}.weight": integers.contiguous(), f"{name}.scales": self.scales.clone()}

    @classmethod
    def load(cls, tensors: Weights, name: str, rows: Tensor | slice = slice(None)) -> "Quantized":
        stored, scales = (
            torch.cat([tensors[f"{part}.{kind}"][rows] for part in parts_of(name)])
            for kind in ("weight", "scales")
        )
        if stored.dtype == torch.int8:
            return cls(stored, scales.float(), bits=8)
        nibbles = torch.stack([stored >> 4, stored & 15], dim=-1).flatten(1)
        return cls(nibbles.view(torch.int8).sub_(8), scales.float())


class Rounded(Transformer):
    """The transformer on stored integers: what an exported file should compute.

    With `rounds_inputs`, a layer first rounds each token's inputs to 8 bits. With `one_table`,
    the embedding comes from the output layer if the integers allow, as in a tuned GPU file.
    """

    def __init__(
        self, shape: Shape, stored: Weights, rounds_inputs: bool = False, one_table: bool = False
    ) -> None:
        super().__init__(shape, stored)
        self.rounds_inputs = rounds_inputs
        self.one_table = one_table and f"{TO_EMBEDDING}.weight" in stored

    def logits(self, hidden: Tensor) -> Tensor:
        if f"{FREQUENT}.weight" not in self.weights:
            return super().logits(hidden)
        logits, finer = self.read(hidden, "norm", "output", FREQUENT)
        return logits + functional.pad(finer, (0, logits.shape[-1] - finer.shape[-1]))

    def matrix(self, name: str) -> Tensor:
        if f"{parts_of(name)[0]}.scales" not in self.weights:
            return super().matrix(name)
        return Quantized.load(self.weights, name).dequantize()

    def embed(self, tokens: Tensor) -> Tensor:
        table = "output" if self.one_table else "tok_embeddings"
        if f"{table}.scales" not in self.weights:
            return super().embed(tokens)
        rows = self.rows(table, tokens)
        if not self.one_table:
            return rows
        if (finer := self.weights.get(f"{FREQUENT}.weight")) is not None:
            rows += self.rows(FREQUENT, tokens % len(finer)) * (tokens < len(finer))[..., None]
        return super().linear(rows, TO_EMBEDDING)

    def rows(self, name: str, tokens: Tensor) -> Tensor:
        found = Quantized.load(self.weights, name, tokens.flatten())
        return found.dequantize().view(*tokens.shape, -1)

    def linear(self, inputs: Tensor, name: str) -> Tensor:
        return super().linear(to_8_bits(inputs) if self.rounds_inputs else inputs, name)


def to_8_bits(inputs: Tensor) -> Tensor:
    """Each token's values, rounded to 256 levels that span them and include zero."""
    low, high = inputs.amin(-1, True).clamp(max=0), inputs.amax(-1, True).clamp(min=0)
    scale = ((high - low) / 255).clamp(min=1e-30)
    lowest = (low / scale).round()
    return (inputs / scale).round_().clamp_(lowest, lowest + 255).mul_(scale)
