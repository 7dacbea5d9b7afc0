"""Turn a model's hidden space (as in QuaRot), which changes no prediction.

A few channels hold values far larger than the rest. A random rotation spreads them over all
channels, so that neither 4-bit weights nor 8-bit inputs spend their range on them. RMSNorm does
not mind a rotation once its weights have been folded into the layers that follow it.
"""

import torch
from torch import Tensor

from nbhelpers.model.shape import Shape
from nbhelpers.model.transformer import Weights
from nbhelpers.quantize.curvature import Curvature

READERS = {
    "attention_norm": ("attention.wq", "attention.wk", "attention.wv"),
    "ffn_norm": ("feed_forward.w1", "feed_forward.w3"),
}
WRITERS = ("attention.wo", "feed_forward.w2")


def random_rotation(size: int, seed: int) -> Tensor:
    """An orthogonal matrix, drawn on the CPU so that every device gets the same one."""
    draws = torch.randn(size, size, generator=torch.Generator().manual_seed(seed))
    return torch.linalg.qr(draws).Q


def rotate_curvature(shape: Shape, name: str, curvature: Curvature, rotation: Tensor) -> Curvature:
    """A layer's curvature, as it is after `rotate_block`."""
    inputs, outputs = curvature
    if name.endswith(("wqkv", "w1", "w3", "output")):
        inputs = _turned(inputs, rotation)
    else:
        outputs = _turned(outputs, rotation)

    if name.endswith(("wqkv", "wo")):
        head = _head_rotation(shape, layer=int(name.split(".")[1])).to(rotation.device)
        if name.endswith("wo"):
            inputs = _turned(inputs, torch.block_diag(*[head] * shape.n_heads))
        else:  # of its outputs, only the values are turned
            queries_and_keys = (shape.n_heads + shape.n_kv_heads) * shape.head_dim
            unturned = torch.eye(queries_and_keys, device=head.device)
            outputs = _turned(outputs, torch.block_diag(unturned, *[head] * shape.n_kv_heads))
    return Curvature(inputs, outputs)


def _turned(moments: Tensor, rotation: Tensor) -> Tensor:
    return rotation.T @ moments @ rotation


def _head_rotation(shape: Shape, layer: int) -> Tensor:
    return random_rotation(shape.head_dim, layer + 1)


def rotate_block(shape: Shape, weights: Weights, layer: int, rotation: Tensor) -> dict[str, Tensor]:
    """The weights of a block that does to `hidden @ rotation` what `layer` does to `hidden`."""
    prefix = f"layers.{layer}."
    block = {
        name.removeprefix(prefix): weight.float()
        for name, weight in weights.items()
        if name.startswith(prefix)
    }
    for name in WRITERS:
        block[f"{name}.weight"] = rotation.T @ block[f"{name}.weight"]
    for norm, readers in READERS.items():
        for name in readers:
            block[f"{name}.weight"] = block[f"{name}.weight"] * block[f"{norm}.weight"] @ rotation
        block[f"{norm}.weight"] = rotation.new_ones(shape.dim)
    # Attention only averages values, so each head's can be turned too, and turned back after.
    head = _head_rotation(shape, layer).to(rotation.device)
    by_head = (-1, shape.head_dim)
    for name in block.keys() & {"attention.wv.weight", "attention.wv.bias"}:
        turned = torch.einsum("hc...,cd->hd...", block[name].unflatten(0, by_head), head)
        block[name] = turned.flatten(0, 1)
    output = block["attention.wo.weight"]
    block["attention.wo.weight"] = (output.unflatten(1, by_head) @ head).flatten(1)
    return {prefix + name: tensor for name, tensor in block.items()}
