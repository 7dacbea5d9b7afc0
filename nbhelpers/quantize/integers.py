"""Quantized weights: how they are stored, and how the plain recipes round them.

Both back ends are exported from one file of these. It has the checkpoint's names; a quantized
tensor `NAME.weight` holds integers, with `NAME.scales` beside it. 4-bit integers are packed two
to a byte, as ExecuTorch's embedding kernel wants them.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from nbhelpers._core.worker import advance
from nbhelpers.model.convert import read_weights

ROWS_PER_SLAB = 256  # rounding iterates, and is several times faster while the rows stay in cache


@dataclass(frozen=True)
class Quantized:
    """A matrix as small integers, with one scale for each group of consecutive inputs."""

    integers: Tensor  # int8, [outputs, inputs]
    scales: Tensor  # [outputs, groups]
    bits: int = 4

    def dequantize(self) -> Tensor:
        groups = self.integers.unflatten(1, (self.scales.shape[1], -1))
        return (groups * self.scales.float()[..., None]).flatten(1)

    def stored(self, name: str) -> dict[str, Tensor]:
        integers = self.integers
        if self.bits == 4:
            nibbles = (integers + 8).to(torch.uint8)
            integers = nibbles[:, 0::2] << 4 | nibbles[:, 1::2]
        return {f"{name}.weight": integers.contiguous(), f"{name}.scales": self.scales.clone()}

    @classmethod
    def load(cls, tensors: Mapping[str, Tensor], name: str) -> "Quantized":
        stored, scales = tensors[f"{name}.weight"], tensors[f"{name}.scales"].float()
        if stored.dtype == torch.int8:
            return cls(stored, scales, bits=8)
        nibbles = torch.stack([stored >> 4, stored & 15], dim=-1).flatten(1)
        return cls(nibbles.view(torch.int8).sub_(8), scales)


def round_to_nearest(weight: Tensor, group_size: int, bits: int = 4) -> Quantized:
    """torchao's rounding, with the settings that upstream's exporter gives it."""
    from torchao.quantization import IntxUnpackedToInt8Tensor
    from torchao.quantization.quantize_.workflows import IntxChooseQParamsAlgorithm

    slabs = [
        IntxUnpackedToInt8Tensor.from_hp(
            rows,
            (1, group_size or weight.shape[1]),
            getattr(torch, f"int{bits}"),
            intx_choose_qparams_algorithm=IntxChooseQParamsAlgorithm.HQQ_SCALE_ONLY,
        )
        for rows in weight.split(ROWS_PER_SLAB)
    ]
    return Quantized(
        torch.cat([slab.qdata for slab in slabs]), torch.cat([slab.scale for slab in slabs]), bits
    )


def round_checkpoint(
    checkpoint: str, bits: int, group_size: int, embedding_group_size: int | None, path: str
) -> None:
    """Round every matrix of a checkpoint on its own. Runs in a worker."""
    weights = read_weights(Path(checkpoint))
    stored: dict[str, Tensor] = {}
    done, total = 0, sum(weight.numel() for weight in weights.values())
    for key, weight in weights.items():
        name = key.removesuffix(".weight")
        advance(done / total, name)
        if name == "tok_embeddings" and embedding_group_size:
            stored |= round_to_nearest(weight, embedding_group_size).stored(name)
        elif name != "tok_embeddings" and weight.dim() == 2:
            stored |= round_to_nearest(weight, group_size, bits).stored(name)
        else:
            stored[key] = weight.contiguous()
        done += weight.numel()
    save_file(stored, path)
