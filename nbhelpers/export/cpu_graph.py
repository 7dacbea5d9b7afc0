"""The transformer's operations as XNNPACK takes them.

Upstream's slices, stacks and symbolic views stay outside the delegate, and cut each block into
eleven partitions. The `exact` graph has three, and upstream's logits bit for bit. The `tuned` one
also delegates attention and the norms' means: one partition, and sums in another order.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from nbhelpers.export.layers import QuantizedLinear
from nbhelpers.export.recipes import Options
from nbhelpers.export.traced import Traced
from nbhelpers.model.shape import Shape
from nbhelpers.model.transformer import Position, Weights, rotary_angles
from nbhelpers.quantize.integers import Quantized


class ExactCpuGraph(Traced):
    query_scale, head_axis, key_block = 1.0, 2, 1

    def __init__(self, shape: Shape, stored: Weights, options: Options) -> None:
        super().__init__(shape, stored, options)
        table, scales = stored["tok_embeddings.weight"], stored.get("tok_embeddings.scales")
        self.table = nn.Buffer(table.float() if scales is None else table)
        self.table_scales = None if scales is None else nn.Buffer(scales.float().squeeze(-1))
        self.linears = nn.ModuleList(
            QuantizedLinear(Quantized.load(stored, name), self.bias(name), dynamic=True)
            for name in self.linear_names
        )
        size = [1, self.whole_blocks(options.context_length), 1, shape.head_dim]
        size[self.head_axis] = shape.n_kv_heads
        self.keep_caches(*size)
        angles = rotary_angles(shape, options.context_length).repeat_interleave(2, -1)[:, None]
        self.cos, self.sin = nn.Buffer(angles.cos()), nn.Buffer(angles.sin())
        # Multiplying by this turns each pair (a, b) into (-b, a), exactly.
        pairs = [torch.tensor([[0.0, -1.0], [1.0, 0.0]])] * (shape.head_dim // 2)
        self.keep("turn", torch.block_diag(*pairs))
        # One RoPE can serve all heads: it leaves the values alone, and scales the queries.
        self.stacks_rope = not shape.qk_norm and not shape.no_rope_interval
        counts = torch.tensor(self.head_counts)
        turned = torch.tensor([self.query_scale, 1, 0]).repeat_interleave(counts)
        self.turned = nn.Buffer(turned[:, None].clone())
        self.unturned = nn.Buffer((self.turned == 0).float())

    def whole_blocks(self, keys: int) -> int:
        return (keys + self.key_block - 1) // self.key_block * self.key_block

    def embed(self, tokens: Tensor) -> Tensor:
        if self.table_scales is None:
            return functional.embedding(tokens, self.table)
        look_up = torch.ops.quantized_decomposed.embedding_4bit.dtype
        return look_up(self.table, self.table_scales, None, -8, 7, tokens, dtype=torch.float32)

    def linear(self, inputs: Tensor, name: str) -> Tensor:
        return self.linears[self.linear_names.index(name)](inputs)

    def position(self, start: int, length: int) -> Position:
        cos, sin = self.cos.narrow(0, start, length), self.sin.narrow(0, start, length)
        if self.stacks_rope:
            cos, sin = cos * self.turned + self.unturned, sin * self.turned
        return Position(start, cos, sin)

    def split(self, heads: Tensor, layer: int, position: Position) -> tuple[Tensor, ...]:
        if not self.stacks_rope:
            return super().split(heads, layer, position)
        return self.cut(self._turned(heads, position), 2)

    def rotate(self, query: Tensor, key: Tensor, position: Position) -> tuple[Tensor, Tensor]:
        return self._turned(query, position), self._turned(key, position)

    def _turned(self, heads: Tensor, position: Position) -> Tensor:
        return heads * position.cos + functional.linear(heads, self.kept("turn")) * position.sin


class TunedCpuGraph(ExactCpuGraph):
    head_axis = 0  # each head is a batch of its own, so that its keys lie together
    # Softmax sums a row's ragged end in another order. With no such end, a token's logits are
    # the same to the bit, however the text before it was cut into calls.
    key_block = 64

    def __init__(self, shape: Shape, stored: Weights, options: Options) -> None:
        self.query_scale = shape.head_dim**-0.5
        super().__init__(shape, stored, options)
        self.positions = nn.Buffer(torch.arange(self.whole_blocks(options.context_length)).float())
        self.keep("epsilon", torch.tensor([shape.norm_eps]))
        for width in {shape.dim, shape.head_dim}:
            self.keep(f"average_{width}", torch.full((1, width), 1 / width))

    def norm(self, inputs: Tensor, name: str) -> Tensor:
        """With the mean as a linear layer. XNNPACK takes no other mean of this shape."""
        average = self.kept(f"average_{inputs.shape[-1]}")
        mean_square = functional.linear(inputs * inputs, average, self.kept("epsilon"))
        return inputs * mean_square.rsqrt() * self.gain(name)

    def position(self, start: int, length: int) -> Position:
        # A row for each query of the heads that share a key, and a column for each key.
        queries = self.positions.narrow(0, start, length).view(-1, 1)
        keys = self.whole_blocks(start + length)
        torch._check(keys >= self.key_block)
        torch._check(keys <= len(self.positions))
        ahead = (self.positions.narrow(0, 0, keys) - queries).relu()
        mask = (ahead * -1e9).repeat(self.shape.n_heads // self.shape.n_kv_heads, 1)
        return super().position(start, length)._replace(mask=mask)

    def split(self, heads: Tensor, layer: int, position: Position) -> tuple[Tensor, ...]:
        if self.stacks_rope:
            return self.cut(_by_head(self._turned(heads, position)), 0)
        query, key, value = super().split(heads, layer, position)
        return _by_head(query * self.query_scale), _by_head(key), _by_head(value)

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, layer: int, position: Position
    ) -> Tensor:
        """Two matrix products. The heads that share a key are rows of one matrix."""
        grouped, mask = (self.shape.n_kv_heads, -1, self.shape.head_dim), position.mask
        assert mask is not None
        caches = self.remember(key, value, layer, position.start)
        keys, values = (cache.narrow(1, 0, mask.shape[1]).view(grouped) for cache in caches)
        weights = (torch.bmm(query.view(grouped), keys.permute(0, 2, 1)) + mask).softmax(-1)
        # With a plain view, torch 2.13 cannot prove that the strides suit every length.
        by_head = (self.shape.n_heads, -1, self.shape.head_dim)
        return torch.view_copy(torch.bmm(weights, values), by_head).permute(1, 0, 2).contiguous()


def _by_head(heads: Tensor) -> Tensor:
    return heads.permute(2, 1, 0, 3).contiguous()
