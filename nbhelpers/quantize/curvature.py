"""How much each error in a layer's weights would change the model's predictions.

The float model reads the calibration text once, forwards and backwards. Errors `E` in a layer then
cost about `trace(outputs @ E @ inputs @ E.T) / 2` nats of KL divergence, where `inputs` are the
second moments of what the layer reads, and `outputs` those of the loss's gradient at what it
writes. That is the Kronecker-factored Hessian, or K-FAC (Martens and Grosse, 2015).
"""

from collections import defaultdict
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from nbhelpers._core import advance
from nbhelpers.model.shape import Shape
from nbhelpers.model.transformer import Transformer, Weights
from nbhelpers.quantize.precision import TABLE

TOKENS_AT_ONCE = 512  # a backward pass keeps every block's activations
# Shares of each diagonal that are added to it. They are far above GPTQ's usual 0.01, because the
# calibration text is short and unlike users', and a closer fit to it does worse on theirs.
INPUT_DAMPING, OUTPUT_DAMPING = 0.15, 0.3
# These have too many outputs to learn from so little text how they go together.
WIDE_LAYERS = ("w1", "w3", "output")
STRIP = 256
QUANTILES = 256  # of a prediction, which stand in for the whole vocabulary


class Curvature(NamedTuple):
    """One layer's two factors."""

    inputs: Tensor
    outputs: Tensor  # for one of the `WIDE_LAYERS`, only the diagonal

    def cost(self, errors: Tensor) -> Tensor:
        """The nats of KL divergence that each row of `errors` is expected to add."""
        is_diagonal = self.outputs.dim() == 1
        weighed = self.outputs[:, None] * errors if is_diagonal else self.outputs @ errors
        return (weighed * (errors @ self.inputs)).sum(1) / 2


class Moments:
    """The weighted second moments of rows. They are symmetric, so only strips of half are kept."""

    def __init__(self) -> None:
        self.strips: dict[int, Tensor] = {}
        self.total_weight: Tensor | float = 0.0

    def add(self, rows: Tensor, weights: Tensor) -> None:
        """Add these rows, each with its weight."""
        self.total_weight = weights.sum() + self.total_weight
        rows = rows * weights.sqrt()[:, None]
        for start in range(0, rows.shape[1], STRIP):
            left, right = rows[:, start : start + STRIP].T, rows[:, start:]
            if start in self.strips:
                self.strips[start].addmm_(left, right)
            else:
                self.strips[start] = left @ right

    def damped(self, share: float) -> Tensor:
        """The whole matrix, with that share of its diagonal added.

        This must come before a rotation, which spreads a few huge channels over the diagonal.
        """
        size = self.strips[0].shape[1]
        matrix = self.strips[0].new_empty(size, size)
        for start, strip in self.strips.items():
            matrix[start:, start : start + STRIP] = strip.T
            matrix[start : start + STRIP, start:] = strip
        matrix /= self.total_weight
        diagonal = matrix.diagonal()
        never_zero = 1e-10 * diagonal.mean() + 1e-30
        diagonal += share * (diagonal + 0.1 * diagonal.median()) + never_zero
        return matrix


class Curvatures(Transformer):
    """The float model, which learns each layer's `Curvature` by reading the rows of `tokens`.

    A layer that follows a norm is taken to include that norm's gains.
    """

    def __init__(self, shape: Shape, weights: Weights, tokens: Tensor) -> None:
        super().__init__(shape, weights)
        self.token_count = tokens.numel()
        self.inputs: dict[str, Moments] = defaultdict(Moments)
        self.outputs: dict[str, Moments] = defaultdict(Moments)
        self.squared_gradients: dict[str, Tensor] = {}  # summed, for each output
        draws = torch.Generator().manual_seed(0)
        output = self.matrix("output")
        batches = tokens.split(max(1, TOKENS_AT_ONCE // tokens.shape[1]))
        for index, batch in enumerate(batches):
            advance(0.7 * index / len(batches), "reading the calibration text")
            self._read(batch, output, draws)

    def take(self, name: str) -> Curvature:
        """A layer's curvature. It is large, so it is given out once; `w1`'s before `w3`'s."""
        if name.endswith("w1"):
            inputs = self.inputs[name.removesuffix("w1") + "w3"].damped(INPUT_DAMPING)
        else:
            inputs = self.inputs.pop(name).damped(INPUT_DAMPING)
        squares = self.squared_gradients.pop(name) / self.token_count
        if name.endswith(WIDE_LAYERS):
            return Curvature(inputs, squares)
        outputs = self.outputs.pop(name).damped(OUTPUT_DAMPING)
        return Curvature(inputs, outputs / outputs.trace() * squares.sum().clamp(min=1e-20))

    def _read(self, tokens: Tensor, output: Tensor, draws: torch.Generator) -> None:
        with torch.enable_grad():
            units = self._without_gains(self.hidden(tokens))
        # A row at a time, since logits are large.
        gradients = [self._predict(row, output, draws) for row in units.detach()]
        units.backward(torch.stack(gradients))

    def _predict(self, units: Tensor, output: Tensor, draws: torch.Generator) -> Tensor:
        """Run the `output` layer on one row, and return the cross-entropy's gradient at `units`."""
        gains = self.gain("norm")
        probabilities = functional.linear(units * gains, output).softmax(-1)
        cumulative = probabilities.cumsum(-1)
        # The next tokens are drawn from the model's own predictions, since it is those that the
        # quantized model should keep. They are drawn on the CPU, alike for every device.
        chances = torch.rand(len(units), 1, generator=draws, device="cpu").to(units.device)
        drawn = _tokens_at(cumulative, chances)
        at_logits = probabilities.scatter_add_(1, drawn, -torch.ones_like(chances))
        self.learn("output", units[None], at_logits[None])

        # `at_logits @ output` is the expected row less the drawn one. The mean of the rows at
        # even quantiles gives the first for a small part of the work.
        quantiles = (torch.arange(QUANTILES) + 0.5) / QUANTILES
        likely = _tokens_at(cumulative, quantiles.repeat(len(units), 1))
        expected = functional.embedding_bag(likely, output, mode="sum") / QUANTILES
        return (expected - output[drawn[:, 0]]) * gains

    def _without_gains(self, hidden: Tensor) -> Tensor:
        return functional.rms_norm(hidden, [self.shape.dim], eps=self.shape.norm_eps)

    def embed(self, tokens: Tensor) -> Tensor:
        """The table's rows, watched as the outputs of a layer whose one input is 1."""
        rows = super().embed(tokens).requires_grad_()
        rows.register_hook(partial(self.learn, TABLE, torch.ones(*tokens.shape, 1)))
        return rows

    def norm_and_project(self, hidden: Tensor, norm: str, *names: str) -> list[Tensor]:
        """The layers' outputs, watched with the inputs as they are before the norm's gains."""
        unit = self._without_gains(hidden)
        inputs = unit * self.gain(norm)
        return [_WatchedLinear.apply(inputs, unit.detach(), self, name) for name in names]

    def linear(self, inputs: Tensor, name: str) -> Tensor:
        """A linear layer's outputs, watched."""
        return _WatchedLinear.apply(inputs, inputs.detach(), self, name)

    def learn(self, name: str, inputs: Tensor, gradient: Tensor) -> None:
        """Add a batch's inputs to a layer, and the gradient at its outputs, to its moments."""
        squares = gradient.square()
        # All tokens attend to a row's first, so its gradient would pass for everyone's.
        of_the_rest = squares[:, 1:].sum(1).sum(0)  # ten times as quick as both axes at once
        self.squared_gradients[name] = of_the_rest + self.squared_gradients.get(name, 0)
        # A token counts by its gradient's size. By the square, which is exact, a few tokens would
        # leave nothing to learn from the rest.
        sizes = squares.sum(-1).flatten().clamp(min=1e-30).sqrt()
        if not name.endswith("w1"):  # which reads what `w3` does
            self.inputs[name].add(inputs.flatten(0, 1), sizes)
        if not name.endswith(WIDE_LAYERS):
            self.outputs[name].add(gradient.flatten(0, 1), 1 / sizes)


def _tokens_at(cumulative: Tensor, shares: Tensor) -> Tensor:
    """The tokens at which each row's cumulative probability passes that row's `shares`."""
    return torch.searchsorted(cumulative, shares).clamp(max=cumulative.shape[1] - 1)


class _WatchedLinear(torch.autograd.Function):
    """A linear layer that shows `model` its gradient, and keeps no matrix in 32-bit floats."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, seen: Tensor, model: Curvatures, name: str) -> Tensor:
        context.save_for_backward(seen)
        context.model, context.layer = model, name
        return Transformer.linear(model, inputs, name)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        (seen,) = context.saved_tensors
        context.model.learn(context.layer, seen, gradient)
        return gradient @ context.model.matrix(context.layer), None, None, None
