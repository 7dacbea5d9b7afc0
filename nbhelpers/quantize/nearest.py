"""The plain recipes: round every matrix on its own, as upstream's exporter does."""

import torch
from torch import Tensor

from nbhelpers._core import advance
from nbhelpers.model.transformer import Weights
from nbhelpers.quantize.weights import Quantized, fitting_scales, representable

ROWS_PER_SLAB = 256  # rounding iterates, and is several times faster while the rows stay in cache


def round_to_nearest(weight: Tensor, group_size: int, bits: int = 4) -> Quantized:
    """torchao's rounding, with upstream's settings. A `group_size` of 0 is a whole row."""
    from torchao.quantization import IntxUnpackedToInt8Tensor
    from torchao.quantization.quantize_.workflows import IntxChooseQParamsAlgorithm

    slabs = []
    for rows in weight.split(ROWS_PER_SLAB):
        rounded = IntxUnpackedToInt8Tensor.from_hp(
            rows,
            block_size=(1, group_size or weight.shape[1]),
            target_dtype=getattr(torch, f"int{bits}"),
            intx_choose_qparams_algorithm=IntxChooseQParamsAlgorithm.HQQ_SCALE_ONLY,
        )
        slabs.append(Quantized(rounded.qdata, rounded.scale, bits))
    return Quantized.stacked(slabs)


def round_to_extremes(weight: Tensor, group_size: int, bits: int = 4) -> Quantized:
    """The quickest rounding, for where errors are small: each group's scale just fits it."""
    limit = 2 ** (bits - 1)
    groups = weight.unflatten(1, (-1, group_size))
    scales = representable(fitting_scales(groups, -1, bits))
    integers = (groups / scales[..., None]).round_().clamp_(-limit, limit - 1)
    return Quantized(integers.flatten(1).to(torch.int8), scales, bits)


def coarse_and_fine(weight: Tensor, group_size: int) -> tuple[Quantized, Quantized]:
    """Two 4-bit matrices whose sum is `weight` to about 8 bits."""
    coarse = round_to_extremes(weight, group_size)
    return coarse, round_to_extremes(weight - coarse.dequantize(), group_size)


def round_each(
    weights: Weights, bits: int, group_size: int, embedding_group_size: int | None
) -> dict[str, Tensor]:
    """The tensors of a file of quantized weights. With no group size, the table stays in floats."""
    stored: dict[str, Tensor] = {}
    total = sum(weight.numel() for weight in weights.values())
    done = 0
    for key, weight in weights.items():
        name = key.removesuffix(".weight")
        advance(0.95 * done / total, name)
        if name == "tok_embeddings" and embedding_group_size:
            stored |= round_to_nearest(weight, embedding_group_size).stored(name)
        elif name != "tok_embeddings" and weight.dim() == 2:
            stored |= round_to_nearest(weight, group_size, bits).stored(name)
        else:
            stored[key] = weight.contiguous()
        done += weight.numel()
    return stored
