"""Turn a model's hidden space (as in QuaRot), which changes no prediction.

A few channels hold values far larger than the rest. A random rotation spreads them over all
channels, so that neither 4-bit weights nor 8-bit inputs spend their range on them. RMSNorm does
not mind a rotation once its weights have been folded into the layers that follow it.
"""

import torch
from torch import Tensor

from nbhelpers.model import Shape
from nbhelpers.model.reference import Block

READERS = {
    "attention_norm": ("attention.wq", "attention.wk", "attention.wv"),
    "ffn_norm": ("feed_forward.w1", "feed_forward.w3"),
}
WRITERS = ("attention.wo", "feed_forward.w2")


def random_rotation(size: int, seed: int) -> Tensor:
    return torch.linalg.qr(torch.randn(size, size, generator=torch.Generator().manual_seed(seed))).Q


def rotate_block(shape: Shape, block: Block, rotation: Tensor, seed: int) -> Block:
    """The block that does to `hidden @ rotation` what `block` does to `hidden`."""
    turned = {name: rotation.T @ block[name] for name in WRITERS}
    for norm, readers in READERS.items():
        turned[norm] = torch.ones(shape.dim)
        turned |= {name: block[name] * block[norm] @ rotation for name in readers}
    # Attention only averages values, so each head's can be turned too, and turned back after.
    head = random_rotation(shape.head_dim, seed)
    values, output = turned["attention.wv"], turned["attention.wo"]
    turned["attention.wv"] = (head.T @ values.unflatten(0, (-1, shape.head_dim))).flatten(0, 1)
    turned["attention.wo"] = (output.unflatten(1, (-1, shape.head_dim)) @ head).flatten(1)
    return turned
