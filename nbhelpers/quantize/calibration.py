"""The recipe `calibrated`: choose 4-bit integers by their effect on real text. Runs in a worker.

The float model and the quantized one read the calibration text side by side, a block at a time,
so each layer is fitted to the inputs that the already quantized layers give it.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import torch
from safetensors.torch import save_file
from torch import Tensor

from nbhelpers._core.worker import advance
from nbhelpers.model import Model, Shape, reference
from nbhelpers.model.convert import read_weights
from nbhelpers.model.reference import Block
from nbhelpers.quantize.fit import Fit
from nbhelpers.quantize.gptq import representable, round_with_search
from nbhelpers.quantize.integers import Quantized
from nbhelpers.quantize.rotate import READERS, random_rotation, rotate_block
from nbhelpers.quantize.text import rows_from_text, sample_rows

ROWS, ROW_TOKENS = 48, 256
DOWN_BALANCE = 0.25  # the down projection's inputs are not rotated, so they keep their outliers


def calibrate_checkpoint(
    llama: Model,
    text: str | None,
    group_size: int,
    embedding_group_size: int,
    path: str,
) -> None:
    torch.set_grad_enabled(False)
    shape, weights = llama.shape, read_weights(llama.weights_path)
    if text is None:
        tokens = sample_rows(shape, weights, llama.tokenizer, ROWS, ROW_TOKENS)
    else:
        tokens = rows_from_text(llama.tokenizer, text, ROWS, ROW_TOKENS)
    save_file(calibrate(shape, weights, tokens, group_size, embedding_group_size), path)


def calibrate(
    shape: Shape,
    weights: Mapping[str, Tensor],
    tokens: Tensor,
    group_size: int,
    embedding_group_size: int,
) -> dict[str, Tensor]:
    """The tensors of a file of quantized weights."""
    rotation = random_rotation(shape.dim, seed=0)
    table = weights["tok_embeddings.weight"].float() @ rotation
    embedding = round_with_search(table, embedding_group_size)
    looked_up = Quantized(embedding.integers[tokens.flatten()], embedding.scales[tokens.flatten()])
    streams = _Streams(
        shape, group_size, table[tokens], looked_up.dequantize().view(*tokens.shape, -1)
    )
    streams.stored |= embedding.stored("tok_embeddings")
    del table, embedding
    for layer in range(shape.n_layers):
        advance(0.3 + 0.62 * layer / shape.n_layers, f"block {layer + 1} of {shape.n_layers}")
        block = rotate_block(shape, reference.block_weights(weights, layer), rotation, layer + 1)
        streams.attention(f"layers.{layer}.", block)
        streams.feed_forward(f"layers.{layer}.", block)
    advance(0.92, "the output layer")
    output = weights["output.weight"].float() * weights["norm.weight"].float() @ rotation
    # Softmax ignores what all rows share, and that is much of their size.
    output -= output[tokens.flatten()].mean(0)
    _, _, rounded = streams.after_norm("", "norm", {"output": output})
    return streams.stored | rounded["output"].stored("output")


@dataclass
class _Streams:
    """The hidden states of both models, and the tensors that are finished."""

    shape: Shape
    group_size: int
    exact: Tensor
    hidden: Tensor
    stored: dict[str, Tensor] = field(default_factory=dict)

    def attention(self, prefix: str, block: Block) -> None:
        readers = {name: block[name] for name in READERS["attention_norm"]}
        exact, inputs, rounded = self.after_norm(prefix, "attention_norm", readers)
        exact = reference.attend(self.shape, block, exact)
        inputs = reference.attend(self.shape, _dequantized(rounded), inputs)
        rounded["attention.wo"], _ = self._add(block["attention.wo"], inputs, exact, None)
        self._keep(prefix, rounded)

    def feed_forward(self, prefix: str, block: Block) -> None:
        readers = {name: block[name] for name in READERS["ffn_norm"]}
        exact, inputs, rounded = self.after_norm(prefix, "ffn_norm", readers)
        exact, inputs = reference.gate(block, exact), reference.gate(_dequantized(rounded), inputs)
        down, factors = self._add(block["feed_forward.w2"], inputs, exact, DOWN_BALANCE)
        # The up projection's scales apply the factors that the down projection expects.
        up = rounded["feed_forward.w3"]
        up = replace(up, scales=representable(up.scales * factors[:, None]))
        self._keep(prefix, rounded | {"feed_forward.w3": up, "feed_forward.w2": down})

    def after_norm(
        self, prefix: str, norm: str, readers: Block
    ) -> tuple[Tensor, Tensor, dict[str, Quantized]]:
        """Round the layers that read one norm. Returns both models' inputs to them, and them."""
        ones = torch.ones(self.shape.dim)
        exact, inputs = (reference.rms_norm(self.shape, h, ones) for h in (self.exact, self.hidden))
        fit = Fit(inputs, exact)
        weight = fit.corrected(torch.cat(list(readers.values())))
        factors = self.stored[f"{prefix}{norm}.weight"] = fit.column_factors(weight, 0)
        whole, sizes = fit.round(weight, self.group_size, factors), [*map(len, readers.values())]
        parts = map(Quantized, whole.integers.split(sizes), whole.scales.split(sizes))
        return exact, inputs * factors, dict(zip(readers, parts, strict=True))

    def _add(
        self, weight: Tensor, inputs: Tensor, exact: Tensor, balance: float | None
    ) -> tuple[Quantized, Tensor]:
        """Round a layer that adds to the hidden state, and move both models past it."""
        drift = self.exact - self.hidden
        self.exact = self.exact + exact @ weight.T
        # The next norm divides by a token's size, so errors on large tokens matter less.
        fit = Fit(inputs, exact, emphasis=1 / (self.exact.square().mean(-1, keepdim=True) + 1e-12))
        weight = fit.corrected(weight, drift)
        factors = (
            torch.ones(weight.shape[1]) if balance is None else fit.column_factors(weight, balance)
        )
        rounded = fit.round(weight, self.group_size, factors)
        self.hidden = self.hidden + inputs @ (rounded.dequantize() * factors).T
        return rounded, factors

    def _keep(self, prefix: str, layers: dict[str, Quantized]) -> None:
        for name, layer in layers.items():
            self.stored |= layer.stored(prefix + name)


def _dequantized(layers: dict[str, Quantized]) -> Block:
    return {name: layer.dequantize() for name, layer in layers.items()}
