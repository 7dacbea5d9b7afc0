"""GPTQ (Frantar et al., 2022): round a matrix so that its *outputs* change as little as possible.

torchao has a GPTQ, but it picks each group's scale from its extremes. This one rounds each group
with several scales, and keeps the one that did best.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from nbhelpers.quantize.weights import Quantized, fitting_scales, representable

STRETCHES = (0.84, 0.88, 0.92, 0.96, 1.0, 1.04, 1.08, 1.12)  # below 1, an outlier is clipped
ROWS_PER_SLAB = 4096  # few enough that a group's trials stay in the cache
TURNS = 4
# Of the columns that are done, and of those that are left: the most that `quickly` rounds at once.
SHARE_OF_DONE, SHARE_OF_LEFT = 1 / 8, 1 / 24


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
        return Quantized.stacked([self._search(rows) for rows in weight.split(ROWS_PER_SLAB)])

    def quickly(self, weight: Tensor, bits: int) -> Quantized:
        """For where errors are small: with no search for scales, and several columns at once.

        In 8 bits, a row has a single scale.
        """
        return Quantized.stacked([self._sweep(rows, bits) for rows in weight.split(ROWS_PER_SLAB)])

    def in_turns(self, weight: Tensor, sensitivity: Tensor) -> Quantized:
        """GPTQ across the rows too (as in YAQA): each turn's rows absorb the earlier ones' error.

        `sensitivity` is to a layer's outputs what the Hessian is to its inputs.
        """
        turn_of_row = torch.arange(len(weight), device=weight.device) % TURNS
        order = turn_of_row.argsort(stable=True)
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

    def _search(self, weight: Tensor) -> Quantized:
        columns = self._columns_of(weight)  # once rounded, a column holds its error
        integers = torch.empty_like(columns, dtype=torch.int8)
        stretches = weight.new_tensor(STRETCHES)[:, None]
        group_scales = []
        for start in range(0, len(columns), self.group_size):
            group = slice(start, start + self.group_size)
            absorbed = self._absorbed(columns, group)
            trials = representable(stretches * fitting_scales(columns[group] + absorbed, 0, 4))
            integers[group], scales = self._round_group(columns[group], absorbed, group, trials)
            columns[group] -= integers[group] * scales
            group_scales.append(scales)
        in_order = torch.stack(group_scales, 1)[:, self.group_order.argsort()]
        return Quantized(self._rows_of(integers), in_order)

    def _sweep(self, weight: Tensor, bits: int) -> Quantized:
        limit = 2 ** (bits - 1)
        group_size = weight.shape[1] if bits == 8 else self.group_size
        scales = representable(fitting_scales(weight.unflatten(1, (-1, group_size)), 2, bits))
        scales_by_group = scales.T.contiguous()
        group_of_column = self.column_order // group_size

        columns = self._columns_of(weight)  # once rounded, a column holds its error
        integers = torch.empty_like(columns, dtype=torch.int8)
        for span in _spans(len(columns)):
            steps = scales_by_group[group_of_column[span]]
            targets = columns[span] + self._absorbed(columns, span)
            chosen = (targets / steps).round_().clamp_(-limit, limit - 1)
            integers[span] = chosen
            columns[span] -= chosen * steps
        return Quantized(self._rows_of(integers), scales, bits)

    def _columns_of(self, weight: Tensor) -> Tensor:
        """A copy with each column contiguous, in the order of their rounding."""
        return weight.T[self.column_order].contiguous()

    def _rows_of(self, columns: Tensor) -> Tensor:
        return columns[self.column_order.argsort()].T.contiguous()

    def _absorbed(self, errors: Tensor, span: slice) -> Tensor:
        """How far the errors of all columns before `span` move those in it."""
        return self.spread[span, : span.start] @ errors[: span.start]

    def _round_group(
        self, columns: Tensor, absorbed: Tensor, group: slice, scales: Tensor
    ) -> tuple[Tensor, Tensor]:
        """One group's integers, and each row's scale for it.

        `scales` is [trial, row]: each row is rounded with all of its own, side by side, and keeps
        the best.
        """
        spread = self.spread[group, group]
        # A column absorbs each earlier one's weight less its integer. The weights' part is known
        # now, and the integers' part comes as they are chosen.
        targets = (absorbed.addmm(spread, columns)[:, None] / scales).flatten(1)
        integers = torch.empty_like(targets)  # [column, trial and row]
        for column, (target, chosen, shares) in enumerate(
            zip(targets, integers, spread, strict=True)
        ):
            target.addmv_(integers[:column].T, shares[:column], alpha=-1)
            torch.round(target, out=chosen).clamp_(-8, 7)

        squared_errors = targets.sub_(integers).square_()
        losses = (self.importance[group] @ squared_errors).view_as(scales) * scales**2
        best_trials = losses.min(0).indices
        rows = torch.arange(scales.shape[1], device=scales.device)
        return integers.unflatten(1, scales.shape)[:, best_trials, rows], scales[best_trials, rows]


def _spans(length: int) -> Iterator[slice]:
    """Short at first, where a few columns can be huge, and at last, with few left to absorb."""
    start = 0
    while start < length:
        size = min(SHARE_OF_DONE * start, SHARE_OF_LEFT * (length - start))
        stop = start + max(1, int(size))
        yield slice(start, stop)
        start = stop
