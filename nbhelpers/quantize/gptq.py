"""GPTQ (Frantar et al., 2022): round a matrix so that its *outputs* change as little as possible.

torchao has a GPTQ, but it picks each group's scale from its extremes. This one rounds each group
with several scales, and keeps the one that did best.
"""

import torch
from torch import Tensor

from nbhelpers.quantize.weights import Quantized, fitting_scales, representable

STRETCHES = (0.84, 0.88, 0.92, 0.96, 1.0, 1.04, 1.08, 1.12)  # below 1, an outlier is clipped
ROWS_PER_SLAB = 4096  # few enough that a group's trials stay in the cache
TURNS = 4


class Rounder:
    """Rounds rows of weights for inputs whose second moments, damped, are `hessian`."""

    def __init__(self, hessian: Tensor, group_size: int) -> None:
        self.group_size = group_size
        # The busiest groups go first, and in each the busiest columns: the rest absorb their error.
        energy = hessian.diag().view(-1, group_size)
        self.group_order = energy.mean(1).argsort(descending=True, stable=True)
        within_group = energy[self.group_order].argsort(dim=1, descending=True, stable=True)
        self.column_order = (within_group + self.group_order[:, None] * group_size).flatten()
        # Factoring in reverse gives GPTQ's updates without inverting anything (as in LDLQ).
        backwards = self.column_order.flip(0)
        factor = torch.linalg.cholesky(hessian[backwards][:, backwards]).flip(0, 1)
        # Row i says how far column i should move to absorb each earlier column's error.
        self.spread = (factor / factor.diag()).T.contiguous()
        # What each column's own error costs, squared, once the later ones have absorbed their part.
        self.importance = factor.diag() ** 2

    def __call__(self, weight: Tensor) -> Quantized:
        """Round each row of `weight` on its own, to 4 bits."""
        return self._round(weight, STRETCHES, bits=4)

    def quickly(self, weight: Tensor, bits: int) -> Quantized:
        """With no search for scales, where errors are small. In 8 bits, a row has a single one."""
        return self._round(weight, (1.0,), bits)

    def in_turns(self, weight: Tensor, sensitivity: Tensor) -> Quantized:
        """GPTQ across the rows too (as in YAQA): each turn's rows absorb the earlier ones' error.

        `sensitivity` is to a layer's outputs what the Hessian is to its inputs.
        """
        order = (torch.arange(len(weight)) % TURNS).argsort(stable=True)  # every fourth row a turn
        sensitivity = sensitivity[order][:, order]
        errors = weight[:0]
        parts = []
        for rows in weight[order].chunk(TURNS):
            done = len(errors)
            with_earlier = sensitivity[done:, :done]
            among_the_rest = sensitivity[done:, done:]
            shares = torch.linalg.solve(among_the_rest, with_earlier)[: len(rows)]
            rounded = self(rows + shares @ errors)
            errors = torch.cat([errors, rows - rounded.dequantize()])
            parts.append(rounded)
        return Quantized.stacked(parts)[order.argsort()]

    def _round(self, weight: Tensor, stretches: tuple[float, ...], bits: int) -> Quantized:
        slabs = weight.split(ROWS_PER_SLAB)
        return Quantized.stacked([self._round_slab(rows, stretches, bits) for rows in slabs])

    def _round_slab(self, weight: Tensor, stretches: tuple[float, ...], bits: int) -> Quantized:
        # Transposed, so that a column is contiguous. Once rounded, a column holds its error.
        columns = weight.T[self.column_order].contiguous()
        integers = torch.empty_like(columns, dtype=torch.int8)
        trials = torch.tensor(stretches)[:, None]
        row_scales = fitting_scales(columns, 0, bits) if bits == 8 else None
        group_scales = []
        for start in range(0, len(columns), self.group_size):
            group = slice(start, start + self.group_size)
            earlier_errors = columns[:start]
            absorbed = self.spread[group, :start] @ earlier_errors  # this group's share of them
            if row_scales is None:
                scales = representable(trials * fitting_scales(columns[group] + absorbed, 0, bits))
            else:
                scales = row_scales[None]
            integers[group], scale = self._round_group(
                columns[group], absorbed, group, scales, bits
            )
            columns[group] -= integers[group] * scale
            group_scales.append(scale)
        # Back into the matrix's own order.
        integers = integers[self.column_order.argsort()].T.contiguous()
        if row_scales is not None:
            return Quantized(integers, row_scales[:, None], bits)
        return Quantized(integers, torch.stack(group_scales, 1)[:, self.group_order.argsort()])

    def _round_group(
        self, columns: Tensor, absorbed: Tensor, group: slice, scales: Tensor, bits: int
    ) -> tuple[Tensor, Tensor]:
        """One group's integers, and each row's scale for it.

        `absorbed` is how far the earlier groups' errors have moved its columns. `scales` is
        [trial, row]: each row is rounded with all of its own, side by side, and keeps the best.
        """
        spread = self.spread[group, group]
        limit = 2 ** (bits - 1)
        # A column absorbs each earlier one's weight less its integer. The weights' part is known
        # now, and the integers' part comes as they are chosen.
        targets = (absorbed.addmm(spread, columns)[:, None] / scales).flatten(1)
        integers = torch.empty_like(targets)  # [column, trial and row]
        for column, (target, chosen, shares) in enumerate(
            zip(targets, integers, spread, strict=True)
        ):
            target.addmv_(integers[:column].T, shares[:column], alpha=-1)
            torch.round(target, out=chosen).clamp_(-limit, limit - 1)
        if len(scales) == 1:
            return integers, scales[0]

        squared_errors = targets.sub_(integers).square_()
        losses = (self.importance[group] @ squared_errors).view_as(scales) * scales**2
        best_trials = losses.min(0).indices
        rows = torch.arange(scales.shape[1])
        return integers.unflatten(1, scales.shape)[:, best_trials, rows], scales[best_trials, rows]
