"""The plain recipes: round every matrix on its own, as upstream's exporter does."""

import torch
from torch import Tensor

from nbhelpers._core import advance
from nbhelpers.model.transformer import Weights
from nbhelpers.quantize.integers import Quantized

ROWS_PER_SLAB = 256  # rounding iterates, and is several times faster while the rows stay in cache


def round_to_nearest(weight: Tensor, group_size: int, bits: int = 4) -> Quantized:
    """torchao's rounding, with the settings that upstream's exporter gives it."""
    from torchao.quantization import IntxUnpackedToInt8Tensor
    from torchao.quantization.quantize_.workflows import IntxChooseQParamsAlgorithm

    group, kind = (1, group_size or weight.shape[1]), getattr(torch, f"int{bits}")
    how = {"intx_choose_qparams_algorithm": IntxChooseQParamsAlgorithm.HQQ_SCALE_ONLY}
    parts = weight.split(ROWS_PER_SLAB)
    slabs = [IntxUnpackedToInt8Tensor.from_hp(rows, group, kind, **how) for rows in parts]
    return Quantized.stacked([Quantized(slab.qdata, slab.scale, bits) for slab in slabs])


def round_each(
    weights: Weights, bits: int, group_size: int, embedding_group_size: int | None
) -> dict[str, Tensor]:
    """The tensors of a file of quantized weights."""
    stored: dict[str, Tensor] = {}
    done, total = 0, sum(weight.numel() for weight in weights.values())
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
