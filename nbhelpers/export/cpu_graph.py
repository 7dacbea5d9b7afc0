"""The transformer's operations as XNNPACK takes them.

Upstream's slices, stacks and symbolic views stay outside the delegate, and cut each block into
eleven partitions. The `exact` graph has three, and upstream's logits bit for bit. The `tuned` one
also delegates attention and the norms' means, so its sums are in another order.
"""

from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional

from nbhelpers.export.attention import Int8Attention, KernelAttention, MatmulAttention, Spans
from nbhelpers.export.graph import Graph
from nbhelpers.export.layers import QuantizedLinear
from nbhelpers.export.options import Options
from nbhelpers.model.shape import Shape, parts_of
from nbhelpers.model.transformer import Position, Weights, rotary_angles
from nbhelpers.quantize.precision import TO_EMBEDDING
from nbhelpers.quantize.weights import Quantized, packed


class CpuGraph(Graph):
    """The `exact` or the `tuned` graph, as `options.cpu_graph` says.

    A block's queries, keys and values stay in one tensor for as long as they can, because cutting
    it ends a partition. So each operation on heads has constants that leave the other heads alone.
    """

    def __init__(self, shape: Shape, weights: Weights, options: Options) -> None:
        attentions = [_attention(shape, options) for _ in range(shape.n_layers)]
        super().__init__(shape, weights, options, attentions)
        self.is_tuned = options.cpu_graph == "tuned"
        self.multiplies = isinstance(attentions[0], MatmulAttention)
        self.linear_names = [each for name in self.linear_names for each in self._pieces(name)]
        self.linears = nn.ModuleList(
            QuantizedLinear(self.quantized(name), self.bias(name), rounds_inputs=True)
            for name in self.linear_names
        )
        for name in self.table_names:
            self._keep_table(name)
        self._keep_rope()
        if self.is_tuned:
            self._keep_norms()
        if self.multiplies:
            self.spans = Spans(shape, options.context_length)

    def _pieces(self, name: str) -> list[str]:
        """The layers that one of ours runs as: two, if only its values have 8 bits."""
        types = {self.weights[f"{part}.weight"].dtype for part in parts_of(name)}
        if len(types) == 1:
            return [name]
        return [name.removesuffix("v"), name.removesuffix("qkv") + "v"]

    def quantized(self, name: str) -> Quantized:
        """A layer's weights, to be kept."""
        weight = super().quantized(name)
        if name != TO_EMBEDDING:
            return weight
        # The embedding's kernel reads the halves of XNNPACK's bytes in the other order.
        swapped = weight.integers.unflatten(1, (-1, 2)).flip(2).flatten(1)
        return replace(weight, integers=swapped)

    def _keep_table(self, name: str) -> None:
        if self.shares_table:
            # These are the linear layer's own bytes, so the file stores them once.
            weight = self.quantized(name)
            self.keep(f"{name}.rows", packed(weight.integers))
            self.keep(f"{name}.row_scales", weight.scales.half().squeeze(-1))
        elif f"{name}.scales" in self.weights:
            self.keep(f"{name}.rows", self.weights[f"{name}.weight"])
            self.keep(f"{name}.row_scales", self.weights[f"{name}.scales"].float().squeeze(-1))
        else:
            self.keep(f"{name}.rows", self.weights[f"{name}.weight"].float())

    def _keep_rope(self) -> None:
        angles = rotary_angles(self.shape, self.options.context_length)
        angles = angles.repeat_interleave(2, -1)[:, None]
        self.cos = nn.Buffer(angles.cos())
        self.sin = nn.Buffer(angles.sin())
        # Multiplying by this turns each pair (a, b) into (-b, a), exactly.
        quarter_turn = torch.tensor([[0.0, -1.0], [1.0, 0.0]])
        self.keep("turn", torch.block_diag(*[quarter_turn] * (self.shape.head_dim // 2)))
        query_scale = self.shape.head_dim**-0.5 if self.multiplies else 1.0
        self.turned = nn.Buffer(self._for_each_head(query_scale, 1.0, 0.0))
        self.unturned = nn.Buffer(self._for_each_head(0.0, 0.0, 1.0))
        self.keep("without_rope", self.turned + self.unturned)

    def _keep_norms(self) -> None:
        self.keep("epsilon", torch.tensor([self.shape.norm_eps]))
        for width in {self.shape.dim, self.shape.head_dim}:
            self.keep(f"average_{width}", torch.full((1, width), 1 / width))
        if not self.shape.qk_norm:
            return
        is_query = self._for_each_head(1.0, 0.0, 0.0)
        is_key = self._for_each_head(0.0, 1.0, 0.0)
        self.keep("is_value", self._for_each_head(0.0, 0.0, 1.0))
        for layer in range(self.shape.n_layers):
            query_gain = self.gain(f"layers.{layer}.attention.q_norm_fn")
            key_gain = self.gain(f"layers.{layer}.attention.k_norm_fn")
            self.keep(f"layers.{layer}.head_gains", is_query * query_gain + is_key * key_gain)

    def _for_each_head(self, query: float, key: float, value: float) -> Tensor:
        """A column with one of three numbers for each of the stacked heads."""
        counts = torch.tensor(self.head_counts)
        return torch.tensor([query, key, value]).repeat_interleave(counts)[:, None].clone()

    def look_up(self, name: str, indices: Tensor) -> Tensor:
        """Rows of a table, which is in floats or in 4 bits."""
        rows = self.kept(f"{name}.rows")
        if rows.is_floating_point():
            return functional.embedding(indices, rows)
        scales = self.kept(f"{name}.row_scales")
        kernel = torch.ops.quantized_decomposed.embedding_4bit.dtype
        return kernel(rows, scales, None, -8, 7, indices, dtype=torch.float32)

    def linear(self, inputs: Tensor, name: str) -> Tensor:
        """A quantized layer's outputs."""
        layers = [self.linears[self.linear_names.index(piece)] for piece in self._pieces(name)]
        outputs = [layer(inputs) for layer in layers]
        return torch.cat(outputs, -1) if len(outputs) > 1 else outputs[0]

    def norm(self, inputs: Tensor, name: str) -> Tensor:
        """RMSNorm."""
        if not self.is_tuned:
            return super().norm(inputs, name)
        return inputs * self._inverse_rms(inputs) * self.gain(name)

    def _inverse_rms(self, inputs: Tensor) -> Tensor:
        """With the mean as a linear layer. XNNPACK takes no other mean of this shape."""
        average = self.kept(f"average_{inputs.shape[-1]}")
        return functional.linear(inputs * inputs, average, self.kept("epsilon")).rsqrt()

    @property
    def stacks_heads(self) -> bool:
        """Whether the heads stay in one tensor through their norms and RoPE."""
        return self.is_tuned or not (self.shape.qk_norm or self.shape.no_rope_interval)

    def position(self, start: int, length: int) -> Position:
        """RoPE's turns for this call's tokens and, for `MatmulAttention`, their span."""
        cos = self.cos.narrow(0, start, length)
        sin = self.sin.narrow(0, start, length)
        if self.stacks_heads:
            cos = cos * self.turned + self.unturned
            sin = sin * self.turned
        span = self.spans(start, length) if self.multiplies else None
        return Position(start, cos, sin, span)

    def split(self, heads: Tensor, layer: int, position: Position) -> tuple[Tensor, ...]:
        """Queries, keys and values, in the layout that the block's attention takes."""
        if not self.stacks_heads:
            return super().split(heads, layer, position)
        if self.shape.qk_norm:
            gains = self.kept(f"layers.{layer}.head_gains")
            heads = heads * (self._inverse_rms(heads) * gains + self.kept("is_value"))
        if self.shape.has_rope(layer):
            heads = self._turn(heads, position)
        else:
            heads = heads * self.kept("without_rope")
        if self.multiplies:
            return self.cut(heads.permute(2, 1, 0, 3).contiguous(), axis=0)
        return self.cut(heads, axis=2)

    def rotate(self, query: Tensor, key: Tensor, position: Position) -> tuple[Tensor, Tensor]:
        """RoPE, for heads that are not stacked."""
        return self._turn(query, position), self._turn(key, position)

    def _turn(self, heads: Tensor, position: Position) -> Tensor:
        return heads * position.cos + functional.linear(heads, self.kept("turn")) * position.sin


def _attention(shape: Shape, options: Options) -> nn.Module:
    if options.kv_cache == "int8":
        return Int8Attention(shape, options.context_length)
    if options.cpu_graph == "exact":
        return KernelAttention(shape, options.context_length)
    return MatmulAttention(shape, options.context_length)
