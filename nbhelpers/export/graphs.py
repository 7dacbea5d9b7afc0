"""The PyTorch modules that are traced: upstream's Llama for the GPU, a leaner one for the CPU."""

from collections.abc import Mapping
from typing import Any, cast

import torch
from executorch.examples.models.llama.llama_transformer import construct_transformer
from executorch.examples.models.llama.model_args import ModelArgs
from executorch.examples.models.llama.source_transformation.custom_kv_cache import (
    replace_kv_cache_with_custom_kv_cache,
)
from executorch.examples.models.llama.source_transformation.sdpa import replace_sdpa_with_custom_op
from torch import Tensor, nn
from torch.nn import functional

from nbhelpers.export.layers import QuantizedEmbedding, QuantizedLinear
from nbhelpers.export.quantized import Quantized
from nbhelpers.model.reference import rotary_angles
from nbhelpers.model.shape import Shape


def upstream_llama(
    shape: Shape, tensors: Mapping[str, Tensor], context_length: int, dynamic: bool
) -> nn.Module:
    """Upstream's model around our weights. The Vulkan back end matches its exact patterns.

    Building it here keeps clear of upstream's loader, which changes its behaviour with the
    checkpoint's path and overrides the RoPE scale by the model's name.
    """
    arguments = ModelArgs(
        max_seq_len=context_length,
        max_context_len=context_length,
        max_batch_size=1,
        use_kv_cache=True,
        use_sdpa_with_kv_cache_op=True,
        enable_dynamic_shape=True,
        **shape.upstream_params(),
    )
    with torch.device("meta"):
        llama = construct_transformer(arguments)
    for name in (name.removesuffix(".weight") for name in shape.tensor_shapes):
        weight, scales = tensors[f"{name}.weight"], tensors.get(f"{name}.scales")
        if scales is None:
            llama.get_submodule(name).weight = nn.Parameter(weight.float(), requires_grad=False)
        elif name == "tok_embeddings":
            llama.set_submodule(name, QuantizedEmbedding(weight, scales))
        else:
            llama.set_submodule(name, QuantizedLinear(Quantized.load(tensors, name), dynamic))
    angles = rotary_angles(shape, context_length)
    llama.rope.freqs_cos, llama.rope.freqs_sin = angles.cos(), angles.sin()
    return replace_kv_cache_with_custom_kv_cache(replace_sdpa_with_custom_op(llama)).eval()


class CpuLlama(nn.Module):
    """`llama`'s arithmetic, bit for bit, with RoPE in operators that XNNPACK takes.

    Upstream's slices, stacks and symbolic views stay outside the delegate and cut each block into
    eleven partitions. Here a block has three, split only by its two means and its attention.
    """

    def __init__(self, shape: Shape, llama: Any) -> None:
        super().__init__()
        self.embedding, self.norm, self.output = llama.tok_embeddings, llama.norm, llama.output
        self.blocks = nn.ModuleList(_CpuBlock(shape, layer) for layer in llama.layers)
        self.cos = nn.Buffer(llama.rope.freqs_cos.repeat_interleave(2, -1)[:, None])
        self.sin = nn.Buffer(llama.rope.freqs_sin.repeat_interleave(2, -1)[:, None])

    def forward(self, tokens: Tensor, options: dict[str, Tensor]) -> Tensor:
        length, start = tokens.shape[1], cast(int, options["input_pos"][0].item())
        torch._check(start >= 0)
        torch._check(start + length <= self.cos.shape[0])
        cos, sin = self.cos.narrow(0, start, length), self.sin.narrow(0, start, length)
        hidden = self.embedding(tokens)
        for block in self.blocks:
            hidden = block(hidden, cos, sin, start)
        return self.output(self.norm(hidden[:, -1]))


class _CpuBlock(nn.Module):
    def __init__(self, shape: Shape, layer: Any) -> None:
        super().__init__()
        self.head_dim, attention = shape.head_dim, layer.attention
        self.wq, self.wk, self.wv, self.wo = attention.wq, attention.wk, attention.wv, attention.wo
        self.attention_norm, self.cache = layer.attention_norm, attention.kv_cache
        self.ffn_norm, self.feed_forward = layer.ffn_norm, layer.feed_forward
        # Multiplying by these turns each pair (a, b) into (-b, a), exactly. A delegate owns its
        # weights, so each use has its own.
        pairs = [torch.tensor([[0.0, -1.0], [1.0, 0.0]])] * (shape.head_dim // 2)
        self.query_turn = nn.Parameter(torch.block_diag(*pairs), requires_grad=False)
        self.key_turn = nn.Parameter(torch.block_diag(*pairs), requires_grad=False)

    def forward(self, hidden: Tensor, cos: Tensor, sin: Tensor, start: int) -> Tensor:
        inputs = self.attention_norm(hidden)
        query, key, value = (self._heads(linear(inputs)) for linear in (self.wq, self.wk, self.wv))
        query = query * cos + functional.linear(query, self.query_turn) * sin
        key = key * cos + functional.linear(key, self.key_turn) * sin
        keys, values = self.cache.k_cache, self.cache.v_cache
        torch.ops.llama.update_cache(key, keys, start)
        torch.ops.llama.update_cache(value, values, start)
        mixed = torch.ops.llama.custom_sdpa(query, keys, values, start, None, 0, True)
        hidden = hidden + self.wo(mixed.view(1, -1, mixed.shape[2] * self.head_dim))
        return hidden + self.feed_forward(self.ffn_norm(hidden))

    def _heads(self, values: Tensor) -> Tensor:
        return values.view(1, -1, values.shape[-1] // self.head_dim, self.head_dim)
