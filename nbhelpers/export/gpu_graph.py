"""The transformer's operations as the Vulkan back end's own operators.

A GPU pays for each dispatch, and upstream's graph has 31 in each block's decode step. This has
23. Most of the saving is in the 8-bit scales of a layer's inputs, which only prefill reads:

- After a rotation, what leaves a norm is of a known size, so its scale is a constant.
- Other scales are measured on a copy of the inputs that is empty in decode, and the runtime
  skips a dispatch that has nothing to do.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn import functional

from nbhelpers._core import upstream
from nbhelpers.export.attention import KernelAttention
from nbhelpers.export.graph import Graph
from nbhelpers.export.layers import EDGE, add_input_scales, add_node
from nbhelpers.export.options import Options
from nbhelpers.model.shape import Shape, parts_of
from nbhelpers.model.transformer import Position, Weights, rotary_angles
from nbhelpers.quantize.precision import FINE, FREQUENT
from nbhelpers.quantize.weights import Quantized, packed

VULKAN = upstream.vulkan_operators()
ROWS_PER_TILE = 8
# A rotated, normed channel is as good as a standard normal draw: 1 in 150,000 lies beyond this.
NORMED_LIMIT = 4.5

# Each of the first `tokens` tokens' scale and zero point. It is opaque at first, because the
# exporter assumes two tokens or more, and would drop the slice as one that does nothing.
torch.library.define(
    "nbhelpers::input_scales", "(Tensor x, SymInt tokens, bool symmetric) -> (Tensor, Tensor)"
)


@torch.library.register_fake("nbhelpers::input_scales")
def _input_scales_outputs(inputs: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    size = inputs.shape[:2]
    return inputs.new_empty(size), inputs.new_empty(size, dtype=torch.int8)


def spell_out_input_scales(node: Node) -> Node:
    """Add the slice and the measuring that our opaque `input_scales` stands for."""
    arguments: Any = node.args
    inputs, tokens, is_symmetric = arguments
    first = add_node(node, EDGE.aten.slice_copy.Tensor, (inputs, 1, 0, tokens), inputs.meta["val"])
    if not is_symmetric:
        return add_input_scales(node, first, node.meta["val"])
    # The back end only measures a range. That of the sizes, over the steps from 0 to 127, has a
    # zero point of 0 and a scale that suits both signs.
    sizes = add_node(node, EDGE.aten.abs.default, (first,), inputs.meta["val"])
    return add_input_scales(node, sizes, node.meta["val"], lowest=0)


def _as_fp16(number: float) -> float:
    return torch.tensor(number).half().item()


def _group_sums(weight: Quantized) -> Tensor:
    """The sum of each group's integers, as [group, output]."""
    groups = weight.integers.unflatten(1, (-1, weight.group_size))
    return groups.sum(-1, dtype=torch.int32).T


class InputScales(NamedTuple):
    """How a prefill rounds each token of a layer's inputs to 8 bits."""

    scales: Tensor
    zero_points: Tensor


class GpuGraph(Graph):
    """The tuned Vulkan graph."""

    def __init__(self, shape: Shape, weights: Weights, options: Options) -> None:
        attentions = (KernelAttention(shape, options.context_length) for _ in range(shape.n_layers))
        super().__init__(shape, weights, options, attentions)
        self.chunk = options.gpu_prefill_chunk
        self.multiplied: set[str] = set()
        self.biased: set[str] = set()
        angles = rotary_angles(shape, options.context_length)
        self.keep("cos", angles.cos())
        self.keep("sin", angles.sin())
        self.keep("zeros", torch.zeros(1, self.chunk))
        for name in self.linear_names:
            self._keep_layer(name)
        for name in self.table_names:
            self._keep_table(name)
        self._keep_normed_scales()

    def _keep_normed_scales(self) -> None:
        # Equal constants are stored once. In 16 bits some of these would be equal by chance, and
        # other ones in each fine-tune, which would then fit no earlier template.
        taken = set()
        for name, gain in sorted(self.weights.items()):
            if name.endswith("norm.weight"):
                scale = NORMED_LIMIT * float(gain.max()) / 127
                while self.options.fp16 and 0 < scale < 1 and _as_fp16(scale) in taken:
                    scale *= 1.0005
                taken.add(_as_fp16(scale))
                self.keep(f"{name}.scales", torch.full((1, self.chunk), scale))

    def _keep_layer(self, name: str) -> None:
        """Keep a layer and its finer half, which is a second layer or, for values, more rows."""
        weight = self.quantized(name)
        finer = [
            Quantized.load(self.weights, part + FINE)
            for part in parts_of(name)
            if f"{part}{FINE}.weight" in self.weights
        ]
        if len(finer) == len(parts_of(name)):
            self._keep_linear(name + FINE, Quantized.stacked(finer), bias=None)
        elif finer:
            weight = Quantized.stacked([weight, *finer])
        self._keep_linear(name, weight, self.bias(name))

    def _keep_linear(self, name: str, weight: Quantized, bias: Tensor | None) -> None:
        weight = weight.padded(ROWS_PER_TILE)
        self.multiplied.add(name)
        self.keep(f"{name}.weight", packed(weight.integers))
        self.keep(f"{name}.scales", weight.scales.T)
        if bias is not None:
            self.keep(f"{name}.bias", functional.pad(bias, (0, len(weight.integers) - len(bias))))
            self.biased.add(name)

        # A group's sum corrects for the inputs' zero point. Where that is 0, any sums will do, and
        # equal ones are stored once. The output layer sees one token, so its are never read.
        if name in ("output", FREQUENT):
            sums = torch.zeros(1, ROWS_PER_TILE, dtype=torch.int32)
        elif self.options.is_calibrated:
            sums = torch.zeros(weight.scales.T.shape, dtype=torch.int32)
        else:
            sums = _group_sums(weight)
        self.keep(f"{name}.sums", sums)

    def _keep_table(self, name: str) -> None:
        table = self.quantized(name).padded(ROWS_PER_TILE)
        if not self.shares_table:
            self.keep(f"{name}.weight", packed(table.integers))
        # Calibration's scales have only 8 significant bits.
        scales = table.scales.half() if self.options.is_calibrated else table.scales
        self.keep(f"{name}.row_scales", scales)

    def look_up(self, name: str, indices: Tensor) -> Tensor:
        """Rows of a 4-bit table."""
        scales = self.kept(f"{name}.row_scales")
        group_size = self.shape.dim // scales.shape[1]
        rows = self.kept(f"{name}.weight")
        return VULKAN.embedding_q4gsw(rows, scales, group_size, indices, True)

    def cut(self, heads: Tensor, axis: int) -> tuple[Tensor, Tensor, Tensor]:
        """Queries, keys and values. Any heads after those are the values' finer halves."""
        query, key, value = super().cut(heads, axis)
        usual_count = sum(self.head_counts)
        if heads.shape[axis] > usual_count:
            value = value + heads.narrow(axis, usual_count, self.shape.n_kv_heads)
        return query, key, value

    def logits(self, hidden: Tensor) -> Tensor:
        """The logits, without those of the rows that fill the last tile."""
        logits = super().logits(hidden)
        if self.shape.vocab_size % ROWS_PER_TILE:
            return logits[:, : self.shape.vocab_size]
        return logits

    def norm_and_project(self, hidden: Tensor, norm: str, *names: str) -> list[Tensor]:
        """The outputs of layers that share a norm, and so their inputs' scales."""
        inputs = self.norm(hidden, norm)
        if self.options.is_calibrated:
            scales = InputScales(self.kept(f"{norm}.weight.scales"), self.kept("zeros"))
        else:
            scales = self._measure(inputs)
        return [self._multiply(inputs, name, scales) for name in names]

    def linear(self, inputs: Tensor, name: str) -> Tensor:
        """A quantized layer's outputs."""
        return self._multiply(inputs, name, self._measure(inputs))

    def _measure(self, inputs: Tensor) -> InputScales:
        is_last_token_only = inputs.dim() == 2
        if is_last_token_only or not self.options.rounds_inputs:  # nothing will read them
            return InputScales(self.kept("zeros"), self.kept("zeros"))
        # The count of tokens, or 0 if that is 1, in the arithmetic that the back end has.
        count = inputs.shape[1]
        measured = count * ((count + self.chunk - 2) // self.chunk)
        is_symmetric = self.options.is_calibrated  # which spares the file the groups' sums
        return InputScales(*torch.ops.nbhelpers.input_scales(inputs, measured, is_symmetric))

    def _multiply(self, inputs: Tensor, name: str, input_scales: InputScales) -> Tensor:
        outputs = self._in_4_bits(inputs, name, input_scales)
        if name + FINE in self.multiplied:
            return outputs + self._in_4_bits(inputs, name + FINE, input_scales)
        return outputs

    def _in_4_bits(self, inputs: Tensor, name: str, input_scales: InputScales) -> Tensor:
        weight = self.kept(f"{name}.weight")
        scales = self.kept(f"{name}.scales")
        bias = self.kept(f"{name}.bias") if name in self.biased else None
        group_size = inputs.shape[-1] // len(scales)
        if not self.options.rounds_inputs:
            return VULKAN.linear_q4gsw(inputs, weight, scales, group_size, bias)
        sums = self.kept(f"{name}.sums")
        return VULKAN.linear_dq8ca_q4gsw(
            inputs, *input_scales, weight, sums, scales, group_size, bias
        )

    def norm(self, inputs: Tensor, name: str) -> Tensor:
        """RMSNorm, in one dispatch."""
        return VULKAN.rms_norm(inputs, self.gain(name), self.shape.norm_eps)

    def position(self, start: int, length: int) -> Position:
        """RoPE's turns for this call's tokens."""
        cos = self.kept("cos").narrow(0, start, length)
        sin = self.kept("sin").narrow(0, start, length)
        return Position(start, cos, sin)

    def rotate(self, query: Tensor, key: Tensor, position: Position) -> tuple[Tensor, Tensor]:
        """RoPE, in one dispatch."""
        return VULKAN.apply_rotary_emb(query, key, position.cos, position.sin)
