"""Compare logits with the float model's, a few tokens at a time. Runs in a worker.

Logits for a whole text would take half a megabyte for each token with Llama 3's vocabulary, so
the float model's hidden states are kept instead, and turned into logits as they are needed.
"""

import itertools
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from nbhelpers._core import Json, advance
from nbhelpers.model import Model, Shape
from nbhelpers.model.convert import read_weights
from nbhelpers.model.tokenizer import Cases
from nbhelpers.model.transformer import Transformer, Weights, divergence, fastest_device, states
from nbhelpers.quantize.integers import Quantized

LOGITS_AT_ONCE = 64
PARTS = {
    "embedding": ("tok_embeddings",),
    "attention: queries, keys": ("attention.wq", "attention.wk"),
    "attention: values, output": ("attention.wv", "attention.wo"),
    "feed-forward: gate, up": ("w1", "w3"),
    "feed-forward: down": ("w2",),
    "output layer": ("output",),
}


def score(model: Model, cases: Cases, program: Path) -> Json:
    """For each scored token: `kl`, whether the top token `agrees`, `loss` and `float_loss`."""
    advance(0, "the float model")
    weights = read_weights(model.weights_path)
    hidden, output = _scored_hidden(model.shape, weights, cases), weights["output.weight"].float()
    from nbhelpers.run.logits import Engine  # only now: it leaves torch one thread

    steps = itertools.chain.from_iterable(itertools.starmap(Engine(str(program)).follow, cases))
    true_tokens = torch.tensor([token for _, scored in cases for token in scored])
    columns: dict[str, list[float]] = {"kl": [], "agrees": [], "loss": [], "float_loss": []}
    for block, truth in zip(hidden, true_tokens.split(LOGITS_AT_ONCE), strict=True):
        advance(0.3 + 0.7 * len(columns["kl"]) / len(true_tokens), "the exported file")
        expected, logits = block @ output.T, torch.stack([*itertools.islice(steps, len(block))])
        columns["kl"] += divergence(expected, logits).tolist()
        columns["agrees"] += (expected.argmax(-1) == logits.argmax(-1)).tolist()
        for name, values in (("loss", logits), ("float_loss", expected)):
            columns[name] += functional.cross_entropy(values, truth, reduction="none").tolist()
    return columns


def by_layer(model: Model, cases: Cases, quantized: Path) -> Json:
    weights, rounded = read_weights(model.weights_path), read_weights(quantized)
    names = [name.removesuffix(".scales") for name in rounded if name.endswith(".scales")]
    expected = _scored_hidden(model.shape, weights, cases)
    float_output, results = weights["output.weight"].float(), {}
    for index, (part, endings) in enumerate(PARTS.items()):
        advance(index / len(PARTS), part)
        chosen = [name for name in names if name.endswith(endings)]
        mixed = weights | {f"{n}.weight": Quantized.load(rounded, n).dequantize() for n in chosen}
        hidden, output = expected, mixed["output.weight"]
        if chosen != ["output"]:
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
