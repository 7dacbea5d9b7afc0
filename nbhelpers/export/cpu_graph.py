"""Llama as it is traced for XNNPACK: the same weights, in operators that the back end takes.

Upstream's slices, stacks and symbolic views stay outside the delegate, and cut each block into
eleven partitions. The `exact` graph has three, and upstream's logits bit for bit. The `tuned` one
also delegates attention and the norms' means: one partition, and sums in another order.
"""

from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from nbhelpers.export.layers import QuantizedLinear
from nbhelpers.model.shape import Shape
from nbhelpers.quantize.integers import Quantized


class CpuLlama(nn.Module):
    def __init__(self, shape: Shape, llama: Any, tuned: bool) -> None:
        super().__init__()
        self.shape, self.tuned = shape, tuned
        self.embedding, self.output = llama.tok_embeddings, llama.output
        self.norm = _DelegatedNorm(shape, llama.norm) if tuned else llama.norm
        self.blocks = nn.ModuleList(_Block(shape, layer, tuned) for layer in llama.layers)
        self.cos = nn.Buffer(llama.rope.freqs_cos.repeat_interleave(2, -1)[:, None])
        self.sin = nn.Buffer(llama.rope.freqs_sin.repeat_interleave(2, -1)[:, None])
        self.positions = nn.Buffer(torch.arange(len(self.cos)).float())
        # One RoPE serves all heads: it leaves the values alone, and may scale the queries.
        query = shape.head_dim**-0.5 if tuned else 1.0
        turned = [[query]] * shape.n_heads + [[1.0]] * shape.n_kv_heads + [[0.0]] * shape.n_kv_heads
        self.turned = nn.Buffer(torch.tensor(turned))
        self.kept = nn.Buffer((self.turned == 0).float())

    def forward(self, tokens: Tensor, options: dict[str, Tensor]) -> Tensor:
        length, start = tokens.shape[1], cast(int, options["input_pos"][0].item())
        torch._check(start >= 0)
        torch._check(start + length <= self.cos.shape[0])
        cos = self.cos.narrow(0, start, length) * self.turned + self.kept
        sin = self.sin.narrow(0, start, length) * self.turned
        mask = self._causal_mask(start, length) if self.tuned else None
        hidden = self.embedding(tokens)
        for block in self.blocks:
            hidden = block(hidden, cos, sin, start, mask)
        return self.output(self.norm(hidden[:, -1]))

    def _causal_mask(self, start: int, length: int) -> Tensor:
        """A row for each query of the heads that share a key, and a column for each key."""
        queries = self.positions.narrow(0, start, length).view(-1, 1)
        ahead = (self.positions.narrow(0, 0, start + length) - queries).relu()
        return (ahead * -1e9).repeat(self.shape.n_heads // self.shape.n_kv_heads, 1)


class _Block(nn.Module):
    def __init__(self, shape: Shape, layer: Any, tuned: bool) -> None:
        super().__init__()
        self.shape, attention = shape, layer.attention
        self.attention_norm, self.ffn_norm = (
            _DelegatedNorm(shape, norm) if tuned else norm
            for norm in (layer.attention_norm, layer.ffn_norm)
        )
        self.wqkv = _stacked(attention.wq, attention.wk, attention.wv)
        self.wo, self.feed_forward = attention.wo, layer.feed_forward
        # Multiplying by this turns each pair (a, b) into (-b, a), exactly.
        pairs = [torch.tensor([[0.0, -1.0], [1.0, 0.0]])] * (shape.head_dim // 2)
        self.turn = nn.Parameter(torch.block_diag(*pairs), requires_grad=False)
        # The tuned graph stores each head as a batch of its own, so that its keys lie together.
        empty = attention.kv_cache.k_cache.transpose(0, 2 if tuned else 0)
        self.keys, self.values = (nn.Buffer(torch.zeros(empty.shape)) for _ in range(2))

    def forward(
        self, hidden: Tensor, cos: Tensor, sin: Tensor, start: int, mask: Tensor | None
    ) -> Tensor:
        heads = self.wqkv(self.attention_norm(hidden)).view(1, -1, *cos.shape[1:])
        heads = heads * cos + functional.linear(heads, self.turn) * sin
        mixed = self._flash(heads, start) if mask is None else self._products(heads, start, mask)
        hidden = hidden + self.wo(mixed.view(1, -1, self.shape.n_heads * self.shape.head_dim))
        return hidden + self.feed_forward(self.ffn_norm(hidden))

    def _flash(self, heads: Tensor, start: int) -> Tensor:
        query = self._remember(heads, 2, start)
        return torch.ops.llama.custom_sdpa(query, self.keys, self.values, start, None, 0, True)

    def _products(self, heads: Tensor, start: int, mask: Tensor) -> Tensor:
        """Attention as two matrix products. The heads that share a key are rows of one matrix."""
        grouped = (self.shape.n_kv_heads, -1, self.shape.head_dim)
        query = self._remember(heads.permute(2, 1, 0, 3).contiguous(), 0, start).view(grouped)
        keys, values = (
            cache.narrow(1, 0, mask.shape[1]).view(grouped) for cache in (self.keys, self.values)
        )
        weights = (torch.bmm(query, keys.permute(0, 2, 1)) + mask).softmax(-1)
        # With a plain view, torch 2.13 cannot prove that the strides suit every length.
        by_head = (self.shape.n_heads, -1, self.shape.head_dim)
        return torch.view_copy(torch.bmm(weights, values), by_head).permute(1, 0, 2).contiguous()

    def _remember(self, heads: Tensor, axis: int, start: int) -> Tensor:
        """Put the keys and values in the cache, and return the queries."""
        first, count = self.shape.n_heads, self.shape.n_kv_heads
        torch.ops.llama.update_cache(heads.narrow(axis, first, count), self.keys, start)
        torch.ops.llama.update_cache(heads.narrow(axis, first + count, count), self.values, start)
        return heads.narrow(axis, 0, first)


class _DelegatedNorm(nn.Module):
    """RMSNorm with its mean as a linear layer. XNNPACK takes no other mean of this shape."""

    def __init__(self, shape: Shape, norm: Any) -> None:
        super().__init__()
        self.weight = norm.weight
        self.average = nn.Parameter(torch.full((1, shape.dim), 1 / shape.dim), requires_grad=False)
        self.epsilon = nn.Parameter(torch.tensor([shape.norm_eps]), requires_grad=False)

    def forward(self, hidden: Tensor) -> Tensor:
        mean_square = functional.linear(hidden * hidden, self.average, self.epsilon)
        return hidden * mean_square.rsqrt() * self.weight


def _stacked(*layers: Any) -> QuantizedLinear:
    """Layers that read one input, as one layer. The input is then rounded once."""
    integers = torch.cat([layer.integers for layer in layers])
    scales = torch.cat([layer.scales for layer in layers])
    return QuantizedLinear(Quantized(integers, scales, layers[0].bits), layers[0].dynamic)
