"""Which directions of a layer's output the predictions depend on, from the loss's gradients."""

from functools import partial

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from nbhelpers._core import advance
from nbhelpers.model import Shape
from nbhelpers.model.transformer import Transformer, Weights
from nbhelpers.quantize.fit import symmetric_product

ROWS = 16
# The gate and up layers' outputs are too many to learn of from so little text.
DAMPING = {"wqkv": 0.1, "wo": 0.3, "w2": 0.3, "tok_embeddings": 0.1}


def sensitivities(shape: Shape, weights: Weights, tokens: Tensor) -> dict[str, Tensor]:
    """The second moments of the gradient at each of those layers' outputs, damped."""
    model = _Probed(shape, weights)
    for index, row in enumerate(rows := tokens[:ROWS]):  # one at a time, to spare memory
        advance(0.2 * index / len(rows), "finding what matters")
        with torch.enable_grad():
            (logits,) = model.all_logits(row[None, :-1])
            functional.cross_entropy(logits, row[1:]).backward()
    for name, moments in model.moments.items():
        moments.diagonal().add_(DAMPING[name.rpartition(".")[2]] * moments.diag().mean() + 1e-12)
    return model.moments


class _Probed(Transformer):
    def __init__(self, shape: Shape, weights: Weights) -> None:
        super().__init__(shape, weights)
        self.moments: dict[str, Tensor] = {}

    def embed(self, tokens: Tensor) -> Tensor:
        return self._watched("tok_embeddings", super().embed(tokens).requires_grad_())

    def linear(self, inputs: Tensor, name: str) -> Tensor:
        # Or the backward pass would keep every matrix in 32-bit floats.
        outputs = checkpoint(super().linear, inputs, name, use_reentrant=False)
        return self._watched(name, outputs) if name.endswith(tuple(DAMPING)) else outputs

    def _watched(self, name: str, outputs: Tensor) -> Tensor:
        outputs.register_hook(partial(self._add, name))
        return outputs

    def _add(self, name: str, gradient: Tensor) -> None:
        # Each token counts alike: a few have gradients thousands of times the others'.
        directions = functional.normalize(gradient.flatten(0, 1), dim=1)
        self.moments[name] = symmetric_product(directions, directions) + self.moments.get(name, 0)
