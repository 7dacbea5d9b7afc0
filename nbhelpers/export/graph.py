"""What both back ends' graphs share: the transformer, with a runner's two inputs."""

from collections.abc import Iterable
from typing import TypedDict, cast

import torch
from torch import Tensor, nn

from nbhelpers.export.options import Options
from nbhelpers.model.shape import Shape
from nbhelpers.model.transformer import Position, Transformer, Weights
from nbhelpers.quantize.precision import FINE, FREQUENT, TABLE, TO_EMBEDDING
from nbhelpers.quantize.weights import Quantized, quantized_logits

BLOCK_LINEARS = (
    "attention.wqkv",
    "attention.wo",
    "feed_forward.w1",
    "feed_forward.w3",
    "feed_forward.w2",
)


class Call(TypedDict):
    """A runner's second input, as upstream's Llama takes it."""

    input_pos: Tensor  # one number: the position of the call's first token


class Graph(Transformer):
    """A transformer on one file's weights, in the form that `torch.export` traces.

    `attentions` has a module for each block, which owns that block's KV cache. The tracer stores
    only registered tensors, so each constant is given to `keep` before tracing begins.
    """

    def __init__(
        self, shape: Shape, weights: Weights, options: Options, attentions: Iterable[nn.Module]
    ) -> None:
        super().__init__(shape, weights)
        self.options = options
        self.attentions = nn.ModuleList(attentions)
        self.linear_names = [
            f"layers.{layer}.{name}" for layer in range(shape.n_layers) for name in BLOCK_LINEARS
        ]
        self.linear_names.append("output")
        if f"{FREQUENT}.weight" in weights:
            self.linear_names.append(FREQUENT)
        # The layers whose rows the embedding adds up.
        self.shares_table = f"{TABLE}.weight" not in weights
        tables = ("output", FREQUENT) if self.shares_table else (TABLE, TABLE + FINE)
        self.table_names = [name for name in tables if f"{name}.weight" in weights]
        if self.shares_table:
            self.linear_names.append(TO_EMBEDDING)
        for name, tensor in weights.items():
            if "norm" in name:
                self.keep(name, tensor.float())

    def forward(self, tokens: Tensor, options: Call) -> Tensor:  # type: ignore[override]
        """The logits of the token after `tokens`, whose keys and values join the KV cache."""
        start = cast(int, options["input_pos"][0].item())
        torch._check(start >= 0)
        torch._check(start + tokens.shape[1] <= self.options.context_length)
        return super().forward(tokens, start)

    def keep(self, name: str, tensor: Tensor) -> None:
        """Register a constant of the graph."""
        # A copy, because a back end stores a view's whole storage.
        constant = tensor.clone(memory_format=torch.contiguous_format)
        self.register_parameter(_attribute(name), nn.Parameter(constant, requires_grad=False))

    def kept(self, name: str) -> Tensor:
        """The constant that was given to `keep` under this name."""
        return self.get_parameter(_attribute(name))

    def quantized(self, name: str) -> Quantized:
        """A layer's weights, to be kept."""
        weight = Quantized.load(self.weights, name)
        # Rarer tokens look up a last row of zeros among the frequent ones'.
        return weight.padded(1, at_least=1) if self._lacks_tokens(name) else weight

    def _lacks_tokens(self, name: str) -> bool:
        return name == FREQUENT and len(self.weights[f"{name}.weight"]) < self.shape.vocab_size

    def embed(self, tokens: Tensor) -> Tensor:
        """Each token's row of the table, or its row of the output layer, turned into that."""
        first, *finer = self.table_names
        rows = self.look_up(first, tokens)
        for name in finer:
            last_row = len(self.weights[f"{name}.weight"])
            indices = tokens.clamp(0, last_row) if self._lacks_tokens(name) else tokens
            rows = rows + self.look_up(name, indices)
        return self.linear(rows, TO_EMBEDDING) if self.shares_table else rows

    def look_up(self, name: str, indices: Tensor) -> Tensor:
        """Rows of one of the `table_names`, in floats."""
        raise NotImplementedError

    def logits(self, hidden: Tensor) -> Tensor:
        """The output layer's logits, with the commonest tokens' finer ones added."""
        return quantized_logits(self, hidden)

    def gain(self, name: str) -> Tensor:
        """A norm's weights, as a constant of the graph."""
        return self.kept(f"{name}.weight")

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, layer: int, position: Position
    ) -> Tensor:
        """Attention over this call's tokens and the earlier calls'."""
        return self.attentions[layer](query, key, value, position)


def _attribute(name: str) -> str:
    return name.replace(".", "_")
