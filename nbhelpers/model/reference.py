"""Llama's forward pass in plain PyTorch, one block at a time.

Calibration and the quality measures need the inputs of every linear layer, and must not hold
a whole model in 32-bit floats. The tests compare this with `transformers`.
"""

import math
from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional

from nbhelpers.model.shape import Shape

Block = dict[str, Tensor]


def rotary_angles(shape: Shape, length: int) -> Tensor:
    """The angle by which RoPE turns each pair of a head's channels, at each position."""
    exponents = torch.arange(0, shape.head_dim, 2).float() / shape.head_dim
    frequencies = 1.0 / shape.rope_theta**exponents
    scaling = shape.rope_scaling
    if scaling and scaling["rope_type"] == "linear":
        frequencies = frequencies / scaling["factor"]
    elif scaling:
        turns = scaling["original_max_position_embeddings"] / (2 * math.pi / frequencies)
        low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
        kept = ((turns - low) / (high - low)).clamp(0, 1)
        frequencies = (1 - kept) * frequencies / scaling["factor"] + kept * frequencies
    return torch.outer(torch.arange(length), frequencies)


def block_weights(weights: Mapping[str, Tensor], layer: int) -> Block:
    """One block's tensors as 32-bit floats, under names such as `attention.wq`."""
    prefix = f"layers.{layer}."
    return {
        name.removeprefix(prefix).removesuffix(".weight"): tensor.float()
        for name, tensor in weights.items()
        if name.startswith(prefix)
    }


def project(inputs: Tensor, weight: Tensor) -> Tensor:
    if inputs.shape[1] > 1:
        return inputs @ weight.T
    # For one token of each row, BLAS shares the work between cores only in this order.
    return (weight @ inputs[:, 0].T).T.contiguous()[:, None]


def rms_norm(shape: Shape, hidden: Tensor, weight: Tensor) -> Tensor:
    return functional.rms_norm(hidden, (shape.dim,), weight.float(), shape.norm_eps)


def attend(
    shape: Shape, block: Block, inputs: Tensor, cache: Tensor | None = None, start: int = 0
) -> Tensor:
    """Attention up to its output projection. With a cache, `inputs` is one token at `start`."""
    batch, length, _ = inputs.shape
    angles = rotary_angles(shape, start + length)[start:, None]
    turn = torch.polar(torch.ones_like(angles), angles)

    def heads(name: str, rotate: bool) -> Tensor:
        values = project(inputs, block[name]).view(batch, length, -1, shape.head_dim)
        if rotate:
            pairs = torch.view_as_complex(values.unflatten(-1, (-1, 2)))
            values = torch.view_as_real(pairs * turn).flatten(-2)
        return values.transpose(1, 2)

    query, key = heads("attention.wq", True), heads("attention.wk", True)
    value = heads("attention.wv", False)
    if cache is None:
        mixed = functional.scaled_dot_product_attention(
            query, key, value, is_causal=True, enable_gqa=True
        )
        return mixed.transpose(1, 2).flatten(2)
    cache[0, :, :, start], cache[1, :, :, start] = key[:, :, 0], value[:, :, 0]
    # The heads that share a key attend together, so the cache is read once.
    query = query.reshape(batch, shape.n_kv_heads, -1, shape.head_dim)
    keys, values = cache[:, :, :, : start + 1]
    return functional.scaled_dot_product_attention(query, keys, values).reshape(batch, 1, -1)


def gate(block: Block, inputs: Tensor) -> Tensor:
    """The feed-forward network up to its output projection."""
    gates = functional.silu(project(inputs, block["feed_forward.w1"]), inplace=True)
    return gates.mul_(project(inputs, block["feed_forward.w3"]))


def run_block(
    shape: Shape, block: Block, hidden: Tensor, cache: Tensor | None = None, start: int = 0
) -> Tensor:
    mixed = attend(shape, block, rms_norm(shape, hidden, block["attention_norm"]), cache, start)
    hidden = hidden + project(mixed, block["attention.wo"])
    gated = gate(block, rms_norm(shape, hidden, block["ffn_norm"]))
    return hidden + project(gated, block["feed_forward.w2"])


def final_hidden(shape: Shape, weights: Mapping[str, Tensor], tokens: Tensor) -> Tensor:
    """The output layer's input, for a batch of token rows."""
    hidden = weights["tok_embeddings.weight"][tokens].float()
    for layer in range(shape.n_layers):
        hidden = run_block(shape, block_weights(weights, layer), hidden)
    return rms_norm(shape, hidden, weights["norm.weight"])
