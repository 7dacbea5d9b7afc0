"""GPTQ (Frantar et al., 2022): round a matrix so that its *outputs* change as little as possible.

torchao has a GPTQ, but it picks each group's scale from its extremes and rounds columns in their
stored order. Searching for the scales and rounding the busiest inputs first are most of the gain.
"""

import torch
from torch import Tensor

from nbhelpers.quantize.integers import Quantized

LOWEST, HIGHEST = -8, 7
CLIPPINGS = (1.04, 1.0, 0.96, 0.92, 0.88, 0.84, 0.8, 0.74, 0.68)
COLUMNS_PER_BLOCK, ROWS_PER_REFIT = 64, 256
WEIGHTS_PER_SLAB = 2**17  # small enough to stay in the cache through a search


def representable(scales: Tensor) -> Tensor:
    """XNNPACK stores scales as bfloat16. Choosing among those keeps both files identical."""
    return scales.bfloat16().float()


def search_scales(weight: Tensor, group_size: int, importance: Tensor | float = 1.0) -> Tensor:
    """For each group, the positive scale that rounds it best. Clipping an outlier often pays."""
    importance = (torch.ones(weight.shape[1]) * importance).view(-1, group_size)
    found = []
    for rows in weight.split(max(1, WEIGHTS_PER_SLAB // weight.shape[1])):
        groups = rows.unflatten(1, (-1, group_size))
        full = torch.maximum(groups.amax(-1) / HIGHEST, groups.amin(-1) / LOWEST).clamp(min=1e-8)
        candidates = representable(full * torch.tensor(CLIPPINGS)[:, None, None])
        errors = [
            (_round(groups / scale).mul_(scale).sub_(groups).square_().mul_(importance)).sum(-1)
            for scale in candidates[..., None]
        ]
        found.append(candidates.gather(0, torch.stack(errors).min(0, keepdim=True).indices)[0])
    return torch.cat(found)


def round_with_search(weight: Tensor, group_size: int) -> Quantized:
    """For the embedding table, which has no inputs to compensate over."""
    scales = search_scales(weight, group_size)
    integers = _round(weight.unflatten(1, (-1, group_size)) / scales[..., None])
    return Quantized(integers.flatten(1).to(torch.int8), scales)


class Rounder:
    """Rounds rows of weights for inputs whose second moments, damped, are `hessian`."""

    def __init__(self, hessian: Tensor, group_size: int) -> None:
        self.hessian, self.group_size = hessian, group_size
        self.order = hessian.diag().argsort(descending=True, stable=True)
        # Factoring in reverse gives GPTQ's updates without inverting anything (as in LDLQ).
        backwards = self.order.flip(0)
        factor = torch.linalg.cholesky(hessian[backwards][:, backwards]).flip(0, 1)
        # Row i says how far column i should move to absorb each earlier column's error.
        self.spread = (factor / factor.diag()).T.contiguous()
        self.importance = (factor.diag() ** 2)[self.order.argsort()]

    def __call__(self, weight: Tensor) -> Quantized:
        scales = search_scales(weight, self.group_size, self.importance)
        integers = self._integers(weight, scales)
        slabs = (each.split(ROWS_PER_REFIT) for each in (weight, integers, scales))
        return Quantized(integers.to(torch.int8), torch.cat([*map(self._refitted, *slabs)]))

    def _integers(self, weight: Tensor, scales: Tensor) -> Tensor:
        # Transposed, so that a column is contiguous. Once rounded, a column holds its error.
        columns, group_scales = weight.T[self.order].contiguous(), scales.T.contiguous()
        integers, order = torch.empty_like(columns), self.order.tolist()
        for start in range(0, len(columns), COLUMNS_PER_BLOCK):
            end = min(start + COLUMNS_PER_BLOCK, len(columns))
            block = columns[start:end].addmm(self.spread[start:end, :start], columns[:start])
            for i in range(start, end):
                wanted = block[i - start].addmv_(columns[start:i].T, self.spread[i, start:i])
                scale = group_scales[order[i] // self.group_size]
                integers[order[i]] = rounded = _round(wanted.div_(scale))
                columns[i].addcmul_(rounded, scale, value=-1)
        return integers.T.contiguous()

    def _refitted(self, weight: Tensor, integers: Tensor, scales: Tensor) -> Tensor:
        """With the integers fixed, each row's best scales are a small least-squares problem."""
        size, (rows, count) = self.group_size, scales.shape
        normal = torch.empty(rows, count, count)
        for group in range(count):
            start, end = group * size, (group + 1) * size
            weighted = integers[:, start:end] @ self.hessian[start:end, start:]
            products = weighted.mul_(integers[:, start:]).view(rows, -1, size).sum(-1)
            normal[:, group, group:] = normal[:, group:, group] = products
        anchor = 1e-4 * normal.diagonal(dim1=1, dim2=2) + 1e-12  # for groups of zeros
        aim = (weight @ self.hessian).mul_(integers).view(rows, -1, size).sum(-1) + anchor * scales
        solved = torch.linalg.solve(normal + torch.diag_embed(anchor), aim)
        return representable(solved.clamp(scales / 2, scales * 2))


def _round(values: Tensor) -> Tensor:
    return values.round_().clamp_(LOWEST, HIGHEST)
