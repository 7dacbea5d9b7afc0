"""Quantized weights: how they are stored, and the transformer that runs on them.

A file of quantized weights has the checkpoint's names. A quantized matrix is `NAME.weight`, its
integers, with `NAME.scales` beside it. 4-bit integers are packed two to a byte, as ExecuTorch's
embedding kernel wants them.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from nbhelpers.model.shape import Shape, parts_of
from nbhelpers.model.transformer import Transformer, Weights
from nbhelpers.quantize.precision import FINE, FREQUENT, TABLE, TO_EMBEDDING


def representable(scales: Tensor) -> Tensor:
    """XNNPACK stores scales as bfloat16. Choosing among those keeps both files identical."""
    return scales.bfloat16().float()


def fitting_scales(values: Tensor, axis: int, bits: int) -> Tensor:
    """The smallest scales with which no value along `axis` is clipped."""
    limit = 2 ** (bits - 1)
    return torch.maximum(values.amax(axis) / (limit - 1), values.amin(axis) / -limit).clamp(
        min=1e-8
    )


def packed(integers: Tensor) -> Tensor:
    """4-bit integers as both back ends' linear layers take them, with an even column low."""
    nibbles = (integers + 8).view(torch.uint8)
    return torch.add(nibbles[:, 0::2], nibbles[:, 1::2], alpha=16)


@dataclass(frozen=True)
class Quantized:
    """A matrix as small integers, with one scale for each group of consecutive inputs."""

    integers: Tensor  # int8, [outputs, inputs]
    scales: Tensor  # [outputs, groups]
    bits: int = 4

    @property
    def group_size(self) -> int:
        """How many inputs share a scale."""
        return self.integers.shape[1] // self.scales.shape[1]

    def __getitem__(self, rows: Tensor | slice) -> "Quantized":
        return Quantized(self.integers[rows], self.scales[rows], self.bits)

    @classmethod
    def stacked(cls, parts: Sequence["Quantized"]) -> "Quantized":
        """One matrix with the rows of all the parts."""
        integers = torch.cat([part.integers for part in parts])
        scales = torch.cat([part.scales for part in parts])
        return cls(integers, scales, parts[0].bits)

    def dequantize(self) -> Tensor:
        """The 32-bit floats that it stands for."""
        groups = self.integers.unflatten(1, (self.scales.shape[1], -1))
        return groups.float().mul_(self.scales.float()[..., None]).flatten(1)

    def padded(self, multiple: int, at_least: int = 0) -> "Quantized":
        """With `at_least` rows of zeros added, for a kernel that takes `multiple` at a time."""
        rows = len(self.integers)
        missing = math.ceil((rows + at_least) / multiple) * multiple - rows
        if not missing:
            return self
        at_the_end = (0, 0, 0, missing)
        integers = functional.pad(self.integers, at_the_end)
        return Quantized(integers, functional.pad(self.scales, at_the_end, value=1), self.bits)

    def stored(self, name: str) -> dict[str, Tensor]:
        """Its two tensors in a file of quantized weights."""
        integers = self.integers
        if self.bits == 4:
            nibbles = (integers + 8).to(torch.uint8)
            integers = nibbles[:, 0::2] << 4 | nibbles[:, 1::2]
        return {f"{name}.weight": integers.contiguous(), f"{name}.scales": self.scales.clone()}

    @classmethod
    def load(cls, tensors: Weights, name: str, rows: Tensor | slice = slice(None)) -> "Quantized":
        """A layer, or some of its rows, from a file's tensors."""
        parts = parts_of(name)
        stored = torch.cat([tensors[f"{part}.weight"][rows] for part in parts])
        scales = torch.cat([tensors[f"{part}.scales"][rows] for part in parts]).float()
        if stored.dtype == torch.int8:
            return cls(stored, scales, bits=8)
        nibbles = torch.stack([stored >> 4, stored & 15], dim=-1).flatten(1)
        return cls(nibbles.view(torch.int8).sub_(8), scales)


class QuantizedTransformer(Transformer):
    """The transformer on one file's weights, as `file_weights` gives them: its reference model.

    With `rounds_inputs`, a layer first rounds each token's inputs to 8 bits.
    """

    def __init__(self, shape: Shape, weights: Weights, rounds_inputs: bool = False) -> None:
        super().__init__(shape, weights)
        self.rounds_inputs = rounds_inputs

    def logits(self, hidden: Tensor) -> Tensor:
        """The output layer's logits, with the commonest tokens' finer ones added."""
        return quantized_logits(self, hidden)

    def embed(self, tokens: Tensor) -> Tensor:
        """Each token's row of the table, or its row of the output layer, turned into that."""
        if f"{TABLE}.weight" in self.weights:
            return super().embed(tokens)
        rows = self.output_rows(tokens.flatten())
        return self.linear(rows.unflatten(0, tokens.shape), TO_EMBEDDING)

    def output_rows(self, ids: Tensor) -> Tensor:
        """Those tokens' rows of the output layer, with their finer halves if they have them."""
        rows = self.floats("output", ids)
        if f"{FREQUENT}.weight" in self.weights:
            is_frequent = ids < len(self.weights[f"{FREQUENT}.weight"])
            rows[is_frequent] += self.floats(FREQUENT, ids[is_frequent])
        return rows

    def floats(self, name: str, rows: Tensor | slice = slice(None)) -> Tensor:
        """A matrix turned back into floats, with its finer half if it has one."""
        if f"{name}.scales" not in self.weights:
            return super().floats(name, rows)
        floats = Quantized.load(self.weights, name, rows).dequantize()
        if f"{name}{FINE}.weight" in self.weights:
            floats += Quantized.load(self.weights, name + FINE, rows).dequantize()
        return floats

    def linear(self, inputs: Tensor, name: str) -> Tensor:
        """A linear layer's outputs."""
        if self.rounds_inputs:
            inputs = to_8_bits(inputs)
        return super().linear(inputs, name)


def quantized_logits(model: Transformer, hidden: Tensor) -> Tensor:
    """The logits of a model on quantized weights, which may have a `FREQUENT` layer."""
    if f"{FREQUENT}.weight" not in model.weights:
        (logits,) = model.norm_and_project(hidden, "norm", "output")
        return logits
    logits, finer = model.norm_and_project(hidden, "norm", "output", FREQUENT)
    if rare_tokens := logits.shape[-1] - finer.shape[-1]:
        finer = functional.pad(finer, (0, rare_tokens))
    return logits + finer


def to_8_bits(inputs: Tensor) -> Tensor:
    """Each token's values, rounded to 256 levels that span them and include zero."""
    low = inputs.amin(-1, keepdim=True).clamp(max=0)
    high = inputs.amax(-1, keepdim=True).clamp(min=0)
    scale = ((high - low) / 255).clamp(min=1e-30)
    lowest = (low / scale).round()
    return (inputs / scale).round_().clamp_(lowest, lowest + 255).mul_(scale)
