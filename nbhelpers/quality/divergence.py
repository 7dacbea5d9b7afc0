"""Compare logits with the float model's, a few tokens at a time. Runs in a worker.

Logits for a whole text would take half a megabyte for each token with Llama 3's vocabulary, so
the float model's hidden states are kept instead, and turned into logits as they are needed.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from nbhelpers._core import Json, advance
from nbhelpers.model import Model, Shape
from nbhelpers.model.convert import read_weights
from nbhelpers.model.tokenizer import Cases
from nbhelpers.model.transformer import Transformer, Weights, divergence, fastest_device, states
from nbhelpers.quantize.weights import Quantized
from nbhelpers.run.regret import ReferenceModel
from nbhelpers.run.verdicts import Computation

LOGITS_AT_ONCE = 64
PARTS = {
    "embedding": ("tok_embeddings",),
    "attention: queries, keys": ("attention.wq", "attention.wk"),
    "attention: values, output": ("attention.wv", "attention.wo"),
    "feed-forward: gate, up": ("w1", "w3"),
    "feed-forward: down": ("w2",),
    "output layer": ("output",),
}


def score_file(model: Model, cases: Cases, program: Path) -> Json:
    """For each scored token: `kl`, whether the top token `agrees`, `loss` and `float_loss`."""

    def blocks() -> Iterator[Tensor]:
        from nbhelpers.run.logits import Engine  # only now: it leaves torch one thread

        engine = Engine(str(program))
        steps = (logits for prompt, scored in cases for logits in engine.follow(prompt, scored))
        while block := list(itertools.islice(steps, LOGITS_AT_ONCE)):
            yield torch.stack(block)

    return FloatPredictions(model, cases).score(blocks())


def score_weights(
    model: Model, cases: Cases, quantized: Path, computations: Sequence[Computation]
) -> list[Json]:
    """The same for some files' reference models: their weights in PyTorch, with no mask."""
    expected = FloatPredictions(model, cases)
    scores = []
    for each in computations:
        reference = ReferenceModel(model.shape, quantized, each.precision, each.rounds_inputs)
        scores.append(expected.score_model(reference))
    return scores


class FloatPredictions:
    """What the float model predicts for the scored tokens of `cases`."""

    def __init__(self, model: Model, cases: Cases) -> None:
        advance(0, "the float model")
        weights = read_weights(model.weights_path)
        self.cases = cases
        self.hidden = _scored_hidden(model.shape, weights, cases)
        self.output = weights["output.weight"].float()
        self.true_tokens = torch.tensor([token for _, scored in cases for token in scored])

    def score_model(self, other: Transformer) -> Json:
        """`score` the logits of a model in PyTorch."""
        hidden = torch.cat(states(other, self.cases)).split(LOGITS_AT_ONCE)
        return self.score(map(other.logits, hidden))

    def score(self, blocks: Iterable[Tensor]) -> Json:
        """Each token's measures, given another model's logits in blocks of `LOGITS_AT_ONCE`."""
        columns: dict[str, list[float]] = {"kl": [], "agrees": [], "loss": [], "float_loss": []}
        truths = self.true_tokens.split(LOGITS_AT_ONCE)
        for block, logits, truth in zip(self.hidden, blocks, truths, strict=True):
            advance(0.3 + 0.7 * len(columns["kl"]) / len(self.true_tokens), "the quantized model")
            expected = block @ self.output.T
            columns["kl"] += divergence(expected, logits).tolist()
            columns["agrees"] += (expected.argmax(-1) == logits.argmax(-1)).tolist()
            columns["loss"] += _losses(logits, truth)
            columns["float_loss"] += _losses(expected, truth)
        return columns


def _losses(logits: Tensor, true_tokens: Tensor) -> list[float]:
    return functional.cross_entropy(logits, true_tokens, reduction="none").tolist()


def by_layer(model: Model, cases: Cases, quantized: Path) -> Json:
    """The mean KL divergence when each part alone takes the quantized weights."""
    weights, rounded = read_weights(model.weights_path), read_weights(quantized)
    names = [name.removesuffix(".scales") for name in rounded if name.endswith(".scales")]
    expected = _scored_hidden(model.shape, weights, cases)
    float_output = weights["output.weight"].float()
    results = {}
    for index, (part, endings) in enumerate(PARTS.items()):
        advance(index / len(PARTS), part)
        chosen = [name for name in names if name.endswith(endings)]
        mixed = weights | {f"{n}.weight": Quantized.load(rounded, n).dequantize() for n in chosen}
        if chosen == ["output"]:  # the blocks are unchanged, so they need not run again
            hidden, output = expected, mixed["output.weight"]
        else:
            hidden, output = _scored_hidden(model.shape, mixed, cases), float_output
        blocks = zip(expected, hidden, strict=True)
        kl = torch.cat([divergence(a @ float_output.T, b @ output.T) for a, b in blocks])
        results[part] = float(kl.mean())
    return results


def _scored_hidden(shape: Shape, weights: Weights, cases: Cases) -> tuple[Tensor, ...]:
    """The output layer's inputs for each scored token, in blocks."""
    with fastest_device(shape.calibration_bytes) as device:
        net = Transformer(shape, {name: tensor.to(device) for name, tensor in weights.items()})
        return net.norm(torch.cat(states(net, cases)), "norm").cpu().split(LOGITS_AT_ONCE)
