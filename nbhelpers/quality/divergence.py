"""Compare logits with the float model's, a few tokens at a time. Runs in a worker.

Logits for a whole text would take half a megabyte for each token with Llama 3's vocabulary, so
the float model's hidden states are kept instead, and turned into logits as they are needed.
"""

import itertools
from collections.abc import Mapping
from pathlib import Path

import psutil
import torch
from torch import Tensor

from nbhelpers._core.worker import advance
from nbhelpers.model import Shape
from nbhelpers.model.convert import read_weights
from nbhelpers.model.transformer import final_hidden
from nbhelpers.quantize.fidelity import divergence
from nbhelpers.quantize.integers import Quantized
from nbhelpers.workspace import Json

TOKENS_AT_ONCE = 64
PARTS = {
    "embedding": ("tok_embeddings",),
    "attention: queries, keys": ("attention.wq", "attention.wk"),
    "attention: values, output": ("attention.wv", "attention.wo"),
    "feed-forward: gate, up": ("w1", "w3"),
    "feed-forward: down": ("w2",),
    "output layer": ("output",),
}


def score(shape: Json, checkpoint: str, passages: list[list[int]], program: str) -> Json:
    """For each scored token: `kl`, whether the top token `agrees`, `loss` and `float_loss`."""
    from nbhelpers.run.logits import Engine

    weights, engine = read_weights(Path(checkpoint)), Engine(program)
    output = weights["output.weight"].float()
    columns: dict[str, list[float]] = {"kl": [], "agrees": [], "loss": [], "float_loss": []}
    advance(0, "the float model")
    torch.set_num_threads(psutil.cpu_count(logical=False) or 1)
    hidden = _scored_hidden(Shape(**shape), weights, passages)
    torch.set_num_threads(1)
    for index, (tokens, states) in enumerate(zip(passages, hidden, strict=True)):
        advance(0.3 + 0.7 * index / len(passages), "the exported file")
        first = len(tokens) // 2 + 1
        steps = engine.follow(tokens[:first], tokens[first:])
        true_tokens = torch.tensor(tokens[first:]).split(TOKENS_AT_ONCE)
        for block, truth in zip(states.split(TOKENS_AT_ONCE), true_tokens, strict=True):
            expected, logits = block @ output.T, torch.stack([*itertools.islice(steps, len(block))])
            columns["kl"] += divergence(expected, logits).tolist()
            columns["agrees"] += (expected.argmax(-1) == logits.argmax(-1)).tolist()
            for name, values in (("loss", logits), ("float_loss", expected)):
                losses = torch.nn.functional.cross_entropy(values, truth, reduction="none")
                columns[name] += losses.tolist()
    return {"tokens": columns}


def by_layer(shape: Json, checkpoint: str, passages: list[list[int]], quantized: str) -> Json:
    dimensions = Shape(**shape)
    weights, rounded = read_weights(Path(checkpoint)), read_weights(Path(quantized))
    names = [name.removesuffix(".scales") for name in rounded if name.endswith(".scales")]
    expected = _scored_hidden(dimensions, weights, passages).flatten(0, 1)
    float_output, results = weights["output.weight"].float(), {}
    for index, (part, endings) in enumerate(PARTS.items()):
        advance(index / len(PARTS), part)
        chosen = [name for name in names if name.endswith(endings)]
        mixed = weights | {f"{n}.weight": Quantized.load(rounded, n).dequantize() for n in chosen}
        hidden = expected
        if chosen != ["output"]:
            hidden = _scored_hidden(dimensions, mixed, passages).flatten(0, 1)
        output = mixed["output.weight"] if chosen == ["output"] else float_output
        blocks = zip(expected.split(TOKENS_AT_ONCE), hidden.split(TOKENS_AT_ONCE), strict=True)
        kl = torch.cat([divergence(a @ float_output.T, b @ output.T) for a, b in blocks])
        results[part] = float(kl.mean())
    return {"kl": results}


def _scored_hidden(
    shape: Shape, weights: Mapping[str, Tensor], passages: list[list[int]]
) -> Tensor:
    tokens = torch.tensor(passages)
    batches = tokens.split(max(1, 2048 // tokens.shape[1]))
    half = tokens.shape[1] // 2
    return torch.cat([final_hidden(shape, weights, rows)[:, half:-1] for rows in batches])
