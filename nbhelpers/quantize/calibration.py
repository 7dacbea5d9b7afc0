"""The recipe `calibrated`: choose 4-bit integers by their effect on real text.

The float model and the quantized one read the calibration text side by side, so each layer is
fitted to the inputs that the already quantized layers give it.
"""

from statistics import fmean

import torch
from torch import Tensor
from torch.nn import functional

from nbhelpers._core import advance
from nbhelpers.model import Shape
from nbhelpers.model.transformer import Position, Transformer, Weights, divergence, parts_of
from nbhelpers.quantize.fit import Fit
from nbhelpers.quantize.gptq import Rounder, representable
from nbhelpers.quantize.integers import FREQUENT, TO_EMBEDDING, Quantized, Rounded
from nbhelpers.quantize.rotate import random_rotation, rotate_block, rotate_moments
from nbhelpers.quantize.sensitivity import sensitivities

DOWN_BALANCE = 0.25  # the down projection's inputs are not rotated, so they keep their outliers
ONE_TABLE_SHARE, ONE_TABLE_NATS = 0.1, 0.002  # what sharing a table may add to the divergence
ROWS_FOR_EACH_UNSEEN = 21  # that is judged on rows that nothing was fitted to


def calibrate(
    shape: Shape, weights: Weights, tokens: Tensor, group_size: int, table_group_size: int
) -> dict[str, Tensor]:
    """The tensors of a file of quantized weights."""
    unseen = max(1, len(tokens) // ROWS_FOR_EACH_UNSEEN)
    tokens, sample = tokens[:-unseen], tokens[-unseen:]
    both = _SideBySide(shape, weights, group_size, table_group_size)
    stored = both.round_all(tokens)
    if not shape.tied:
        return stored
    advance(0.96, "one table for the embedding and the output layer")
    shared = stored | _fit_embedding(stored, weights["tok_embeddings.weight"], both.rotation)
    exact = Transformer(shape, weights)
    own, one = (_error(exact, Rounded(shape, s, False, True), sample) for s in (stored, shared))
    print(f"KL with two tables {own:.4f}, and with one {one:.4f}")  # for the log
    return shared if one - own <= ONE_TABLE_SHARE * own + ONE_TABLE_NATS else stored


class _SideBySide(Transformer):
    """The first half of a batch is the float model's, and the second half the quantized one's.

    Each layer is rounded at the moment that the text reaches it.
    """

    def __init__(self, shape: Shape, weights: Weights, group: int, table_group: int) -> None:
        super().__init__(shape, weights)
        self.unrotated, self.rotation = weights, random_rotation(shape.dim, seed=0)
        self.group_size, self.table_group_size = group, table_group
        self.stored: dict[str, Tensor] = {}

    def round_all(self, tokens: Tensor) -> dict[str, Tensor]:
        self.moments = sensitivities(self.shape, self.unrotated, tokens)
        self._round_output(self.hidden(tokens), tokens)
        return self.stored

    def embed(self, tokens: Tensor) -> Tensor:
        name = "tok_embeddings"
        table = self.unrotated[f"{name}.weight"].float() @ self.rotation
        self.stored |= Rounder(self._sensitivity(name), self.table_group_size)(table).stored(name)
        return torch.cat([table[tokens], Rounded(self.shape, self.stored).embed(tokens)])

    def attention(self, hidden: Tensor, layer: int, position: Position) -> Tensor:
        count = self.shape.n_layers
        advance(0.2 + 0.72 * layer / count, f"block {layer + 1} of {count}")
        self.weights = rotate_block(self.shape, self.unrotated, layer, self.rotation)
        self.stored |= {name: each for name, each in self.weights.items() if each.dim() == 1}
        return super().attention(hidden, layer, position)

    def read(self, hidden: Tensor, norm: str, *names: str) -> list[Tensor]:
        exact, inputs = self.norm(hidden, norm).chunk(2)
        fit = Fit(inputs, exact)
        weight = fit.corrected(torch.cat([*map(self.matrix, names)]))
        factors = self.stored[f"{norm}.weight"] = fit.column_factors(weight, 0)
        whole = self._round(names[0], fit, weight, factors)
        for part in (part for name in names for part in parts_of(name)):
            rows = len(self.weights[f"{part}.weight"])
            self.stored |= whole[:rows].stored(part)
            whole = whole[rows:]
        rounded, inputs = Rounded(self.shape, self.stored), inputs * factors
        return [torch.cat([self.linear(exact, n), rounded.linear(inputs, n)]) for n in names]

    def write(self, hidden: Tensor, inputs: Tensor, name: str) -> Tensor:
        (exact, hidden), (exact_inputs, inputs) = hidden.chunk(2), inputs.chunk(2)
        drift, exact = exact - hidden, super().write(exact, exact_inputs, name)
        # The next norm divides by a token's size, so errors on large tokens matter less.
        fit = Fit(inputs, exact_inputs, emphasis=1 / (exact.square().mean(-1, True) + 1e-12))
        weight = fit.corrected(self.matrix(name), drift)
        factors = torch.ones(weight.shape[1])
        if name.endswith("w2"):
            # The up projection's scales apply the factors that the down projection expects.
            factors, up = fit.column_factors(weight, DOWN_BALANCE), f"{name[:-2]}w3.scales"
            self.stored[up] = representable(self.stored[up] * factors[:, None])
        rounded = self._round(name, fit, weight, factors)
        self.stored |= rounded.stored(name)
        return torch.cat([exact, hidden + inputs @ (rounded.dequantize() * factors).T])

    def _round_output(self, hidden: Tensor, tokens: Tensor) -> None:
        advance(0.92, "the output layer")
        self.weights, floats = {"norm.weight": torch.ones(self.shape.dim)}, self.unrotated
        exact, inputs = self.norm(hidden, "norm").chunk(2)
        weight = floats["output.weight"].float() * floats["norm.weight"].float() @ self.rotation
        # Softmax ignores what all rows share, and that is much of their size.
        weight -= weight[tokens.flatten()].mean(0)
        weight = (fit := Fit(inputs, exact)).corrected(weight)
        factors = self.stored["norm.weight"] = fit.column_factors(weight, 0)
        rounder = fit.rounder(self.group_size, factors)
        rounded = rounder(weight.div_(factors))
        # Tokenizers number tokens from the commonest, and those carry most of a prediction.
        first = slice(self.shape.frequent_tokens)
        finer = rounder(weight[first] - rounded[first].dequantize())
        self.stored |= rounded.stored("output") | finer.stored(FREQUENT)

    def _round(self, name: str, fit: Fit, weight: Tensor, factors: Tensor) -> Quantized:
        rounder, weight = fit.rounder(self.group_size, factors), weight / factors
        if name in self.moments:
            return rounder.in_turns(weight, self._sensitivity(name))
        return rounder(weight)

    def _sensitivity(self, name: str) -> Tensor:
        return rotate_moments(self.shape, name, self.moments.pop(name), self.rotation)


def _fit_embedding(stored: dict[str, Tensor], table: Tensor, rotation: Tensor) -> dict[str, Tensor]:
    """Least squares from the output layer's rows to the embedding's.

    In a tied model they began as one table; the output layer's has since taken in the last norm,
    the centring and the column factors, all of which a linear layer can undo.
    """
    size = len(rotation) + 1
    normal, aim = torch.zeros(size, size), torch.zeros(size, size - 1)
    for rows in torch.arange(len(table)).split(8192):
        known = functional.pad(Quantized.load(stored, "output", rows).dequantize(), (0, 1), value=1)
        normal += known.T @ known
        aim += known.T @ table[rows].float()
    solved = torch.linalg.solve(normal + torch.diag(1e-5 * normal.diag()), aim) @ rotation
    weight, bias = solved[:-1].T.contiguous(), solved[-1].clone()
    return {f"{TO_EMBEDDING}.weight": weight, f"{TO_EMBEDDING}.bias": bias}


def _error(exact: Transformer, rounded: Transformer, tokens: Tensor) -> float:
    rows = zip(exact.hidden(tokens), rounded.hidden(tokens), strict=True)
    return fmean(float(divergence(exact.logits(a), rounded.logits(b)).mean()) for a, b in rows)
