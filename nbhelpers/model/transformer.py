"""The one transformer, in plain PyTorch.

Calibration, the checks and both back ends run this definition, each replacing some of the
operations at its end. Weights have Meta's names, and become 32-bit floats one matrix at a time,
so a model that is mapped from disk needs little memory.
"""

import math
from collections.abc import Mapping
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from nbhelpers.model.shape import Shape
from nbhelpers.model.tokenizer import Cases

TOKENS_AT_ONCE = 1024
Weights = Mapping[str, Tensor]


class Position(NamedTuple):
    """Where a call's tokens stand: the index of the first, and RoPE's turn for each."""

    start: int
    cos: Tensor
    sin: Tensor
    mask: Tensor | None = None  # for attention that is not causal by itself


class Transformer(nn.Module):
    def __init__(self, shape: Shape, weights: Weights) -> None:
        super().__init__()
        self.shape, self.weights = shape, weights

    def forward(self, tokens: Tensor, start: int = 0) -> Tensor:
        """The logits of the token that comes after each row of `tokens`."""
        return self.logits(self.hidden(tokens, start, last_only=True))

    def hidden(self, tokens: Tensor, start: int = 0, last_only: bool = False) -> Tensor:
        position, hidden = self.position(start, tokens.shape[1]), self.embed(tokens)
        for layer in range(self.shape.n_layers):
            hidden = self.attention(hidden, layer, position)
            if last_only and layer == self.shape.n_layers - 1:
                hidden = hidden[:, -1]  # the other tokens' keys and values are all made
            hidden = self.feed_forward(hidden, layer)
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        (logits,) = self.read(hidden, "norm", "output")
        return logits

    def all_logits(self, tokens: Tensor) -> Tensor:
        return self.logits(self.hidden(tokens))

    def attention(self, hidden: Tensor, layer: int, position: Position) -> Tensor:
        name, batch = f"layers.{layer}.attention", hidden.shape[0]
        (stacked,) = self.read(hidden, f"{name}_norm", f"{name}.wqkv")
        heads = stacked.view(batch, -1, sum(self.head_counts), self.shape.head_dim)
        query, key, value = self.split(heads, layer, position)
        mixed = self.attend(query, key, value, layer, position)
        mixed = mixed.reshape(batch, -1, self.shape.n_heads * self.shape.head_dim)
        return self.write(hidden, mixed, f"{name}.wo")

    def split(self, heads: Tensor, layer: int, position: Position) -> tuple[Tensor, ...]:
        """Queries, keys and values, each as [batch, token, head, channel]."""
        query, key, value = self.cut(heads, 2)
        if self.shape.qk_norm:
            query = self.norm(query, f"layers.{layer}.attention.q_norm_fn")
            key = self.norm(key, f"layers.{layer}.attention.k_norm_fn")
        if self.shape.has_rope(layer):
            query, key = self.rotate(query, key, position)
        return query, key, value

    def feed_forward(self, hidden: Tensor, layer: int) -> Tensor:
        name = f"layers.{layer}.feed_forward"
        gate, up = self.read(hidden, f"layers.{layer}.ffn_norm", f"{name}.w1", f"{name}.w3")
        return self.write(hidden, functional.silu(gate) * up, f"{name}.w2")

    def read(self, hidden: Tensor, norm: str, *names: str) -> list[Tensor]:
        """The outputs of layers that read the hidden state, through a norm."""
        inputs = self.norm(hidden, norm)
        return [self.linear(inputs, name) for name in names]

    def write(self, hidden: Tensor, inputs: Tensor, name: str) -> Tensor:
        """The hidden state, with a layer's output added."""
        return hidden + self.linear(inputs, name)

    @property
    def head_counts(self) -> tuple[int, int, int]:
        return self.shape.n_heads, self.shape.n_kv_heads, self.shape.n_kv_heads

    def cut(self, heads: Tensor, axis: int) -> tuple[Tensor, ...]:
        counts = self.head_counts
        return tuple(heads.narrow(axis, sum(counts[:i]), count) for i, count in enumerate(counts))

    # The operations.

    def matrix(self, name: str) -> Tensor:
        return torch.cat([self.weights[f"{part}.weight"] for part in parts_of(name)]).float()

    def bias(self, name: str) -> Tensor | None:
        biases = [self.weights.get(f"{part}.bias") for part in parts_of(name)]
        found = [bias for bias in biases if bias is not None]
        return torch.cat(found).float() if found else None

    def embed(self, tokens: Tensor) -> Tensor:
        return self.weights["tok_embeddings.weight"][tokens].float()

    def linear(self, inputs: Tensor, name: str) -> Tensor:
        return functional.linear(inputs, self.matrix(name), self.bias(name))

    def norm(self, inputs: Tensor, name: str) -> Tensor:
        mean_square = (inputs * inputs).mean(-1, keepdim=True)
        return inputs * (mean_square + self.shape.norm_eps).rsqrt() * self.gain(name)

    def gain(self, name: str) -> Tensor:
        return self.weights[f"{name}.weight"].float()

    def position(self, start: int, length: int) -> Position:
        angles = rotary_angles(self.shape, start + length)[start:, None]
        return Position(start, angles.cos(), angles.sin())

    def rotate(self, query: Tensor, key: Tensor, position: Position) -> tuple[Tensor, Tensor]:
        """RoPE: turn each pair of neighbouring channels by an angle that grows with position."""

        def turned(heads: Tensor) -> Tensor:
            a, b, cos, sin = heads[..., 0::2], heads[..., 1::2], position.cos, position.sin
            return torch.stack([a * cos - b * sin, a * sin + b * cos], -1).flatten(-2)

        return turned(query), turned(key)

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, layer: int, position: Position
    ) -> Tensor:
        """Causal attention over this call's tokens. A KV cache would add the earlier calls'."""
        query, key, value = (each.transpose(1, 2) for each in (query, key, value))
        mixed = functional.scaled_dot_product_attention(
            query, key, value, is_causal=True, enable_gqa=True
        )
        return mixed.transpose(1, 2)


def parts_of(name: str) -> list[str]:
    """The checkpoint's layers that one of ours stacks: `wqkv` is `wq`, `wk` and `wv`."""
    if name.endswith("wqkv"):
        return [name.removesuffix("qkv") + letter for letter in "qkv"]
    return [name]


def rotary_angles(shape: Shape, length: int) -> Tensor:
    """The angle by which RoPE turns each pair of a head's channels, at each position."""
    exponents = torch.arange(0, shape.head_dim, 2).float() / shape.head_dim
    frequencies = 1.0 / shape.rope_theta**exponents
    scaling = shape.rope_scaling
    if scaling and scaling["rope_type"] == "linear":
        frequencies = frequencies / scaling["factor"]
    elif scaling:
        turns = scaling["original_max_position_embeddings"] / (2 * math.pi / frequencies)
        low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
        kept = ((turns - low) / (high - low)).clamp(0, 1)
        frequencies = (1 - kept) * frequencies / scaling["factor"] + kept * frequencies
    return torch.outer(torch.arange(length), frequencies)


def states(model: Transformer, cases: Cases) -> list[Tensor]:
    """For each case, the hidden states from which the tokens after its prompt are predicted."""
    rows, found = [torch.tensor(prompt + after) for prompt, after in cases], dict[int, Tensor]()
    # Rows of like lengths go together, so that the weights are unpacked once for all of them.
    for size in {len(row).bit_length() for row in rows}:
        alike = [index for index, row in enumerate(rows) if len(row).bit_length() == size]
        padded = pad_sequence([rows[index] for index in alike], batch_first=True)
        batches = padded.split(max(1, TOKENS_AT_ONCE // padded.shape[1]))
        for index, row in zip(alike, chain.from_iterable(map(model.hidden, batches)), strict=True):
            prompt, after = cases[index]
            found[index] = row[len(prompt) - 1 :][: len(after)].clone()  # and let the rest go
    return [found[index] for index in range(len(cases))]


def divergence(float_logits: Tensor, logits: Tensor) -> Tensor:
    """KL divergence in nats, for each token."""
    expected = float_logits.log_softmax(-1)
    return (expected.exp() * (expected - logits.log_softmax(-1))).sum(-1)


def fastest_device(needed_bytes: float) -> torch.device:
    """CUDA or Apple's GPU, if there is one with room for the work."""
    if torch.cuda.is_available() and torch.cuda.mem_get_info()[0] > needed_bytes:
        return torch.device("cuda")
    if torch.backends.mps.is_available() and torch.mps.recommended_max_memory() > needed_bytes:
        return torch.device("mps")
    return torch.device("cpu")
