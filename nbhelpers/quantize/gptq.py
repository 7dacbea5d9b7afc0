"""GPTQ (Frantar et al., 2022): round a matrix so that its *outputs* change as little as possible.

torchao has a GPTQ, but it picks each group's scale from its extremes. This one rounds each group
with several scales, and keeps the one that did best.
"""

import torch
from torch import Tensor

from nbhelpers.quantize.integers import Quantized

LOWEST, HIGHEST = -8, 7
STRETCHES = (0.84, 0.88, 0.92, 0.96, 1.0, 1.04, 1.08, 1.12)  # below 1, an outlier is clipped
ROWS_PER_SLAB = 4096  # few enough that a group's trials stay in the cache
TURNS = 4


def representable(scales: Tensor) -> Tensor:
    """XNNPACK stores scales as bfloat16. Choosing among those keeps both files identical."""
    return scales.bfloat16().float()


class Rounder:
    """Rounds rows of weights for inputs whose second moments, damped, are `hessian`."""

    def __init__(self, hessian: Tensor, group_size: int) -> None:
        # The busiest groups go first, and in each the busiest columns: the rest absorb their error.
        energy = hessian.diag().view(-1, group_size)
        self.groups = energy.mean(1).argsort(descending=True, stable=True)
        within = energy[self.groups].argsort(dim=1, descending=True, stable=True)
        self.order, self.size = (within + self.groups[:, None] * group_size).flatten(), group_size
        # Factoring in reverse gives GPTQ's updates without inverting anything (as in LDLQ).
        backwards = self.order.flip(0)
        factor = torch.linalg.cholesky(hessian[backwards][:, backwards]).flip(0, 1)
        # Row i says how far column i should move to absorb each earlier column's error.
        self.spread, self.importance = (factor / factor.diag()).T.contiguous(), factor.diag() ** 2

    def __call__(self, weight: Tensor) -> Quantized:
        return Quantized.stacked([self._slab(rows) for rows in weight.split(ROWS_PER_SLAB)])

    def in_turns(self, weight: Tensor, sensitivity: Tensor) -> Quantized:
        """GPTQ across the rows too (as in YAQA): each turn's rows absorb the earlier ones' error.

        `sensitivity` is to a layer's outputs what the Hessian is to its inputs.
        """
        order = (torch.arange(len(weight)) % TURNS).argsort(stable=True)
        sensitivity, errors = sensitivity[order][:, order], weight[:0]
        parts = []
        for rows in weight[order].chunk(TURNS):
            earlier, rest = sensitivity[len(errors) :].tensor_split([len(errors)], dim=1)
            parts.append(self(rows + torch.linalg.solve(rest, earlier)[: len(rows)] @ errors))
            errors = torch.cat([errors, rows - parts[-1].dequantize()])
        return Quantized.stacked(parts)[order.argsort()]

    def _slab(self, weight: Tensor) -> Quantized:
        # Transposed, so that a column is contiguous. Once rounded, a column holds its error.
        columns = weight.T[self.order].contiguous()
        integers, scales = torch.empty_like(columns, dtype=torch.int8), []
        for start in range(0, len(columns), self.size):
            group = slice(start, start + self.size)
            absorbed = self.spread[group, :start] @ columns[:start]
            integers[group], scale = self._group(columns[group], absorbed, group)
            columns[group] -= integers[group] * scale
            scales.append(scale)
        found = integers[self.order.argsort()], torch.stack(scales)[self.groups.argsort()]
        return Quantized(found[0].T.contiguous(), found[1].T.contiguous())

    def _group(self, columns: Tensor, absorbed: Tensor, group: slice) -> tuple[Tensor, Tensor]:
        """One group's integers and scales. Every row's trials are rounded side by side."""
        spread, moved = self.spread[group, group], columns + absorbed
        fitting = torch.maximum(moved.amax(0) / HIGHEST, moved.amin(0) / LOWEST).clamp(min=1e-8)
        scales = representable(fitting * torch.tensor(STRETCHES)[:, None])
        wanted = (absorbed.addmm(spread, columns)[:, None] / scales).flatten(1)
        integers = torch.empty_like(wanted)
        for i, (aim, result) in enumerate(zip(wanted, integers, strict=True)):
            aim.addmv_(integers[:i].T, spread[i, :i], alpha=-1)
            torch.round(aim, out=result).clamp_(LOWEST, HIGHEST)
        loss = (self.importance[group] @ wanted.sub_(integers).square_()).view_as(scales)
        best = (loss * scales**2).min(0).indices, torch.arange(scales.shape[1])
        return integers.unflatten(1, scales.shape)[:, *best], scales[best]
