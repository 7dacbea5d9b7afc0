"""The one transformer, in plain PyTorch.

Calibration, the checks and both back ends run this definition, each replacing some of the
operations at its end. Weights have Meta's names, and become 32-bit floats one matrix at a time,
so a model that is mapped from disk needs little memory.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from nbhelpers.model.shape import Shape, parts_of
from nbhelpers.model.tokenizer import Cases

TOKENS_AT_ONCE = 1024
Weights = Mapping[str, Tensor]


class Position(NamedTuple):
    """Where a call's tokens stand: the index of the first, and RoPE's turn for each."""

    start: int
    cos: Tensor
    sin: Tensor
    span: Any = None  # whatever a graph's own attention works out once for all blocks


class Transformer(nn.Module):
    """Llama and its near relatives, on `weights` under the names of `Shape.tensor_shapes`."""

    def __init__(self, shape: Shape, weights: Weights) -> None:
        super().__init__()
        self.shape = shape
        self.weights = weights

    def forward(self, tokens: Tensor, start: int = 0) -> Tensor:
        """The logits of the token that comes after each row of `tokens`."""
        return self.logits(self.hidden(tokens, start, last_only=True))

    def hidden(self, tokens: Tensor, start: int = 0, last_only: bool = False) -> Tensor:
        """The hidden state after the last block, for each token or only for each row's last."""
        position = self.position(start, tokens.shape[1])
        hidden = self.embed(tokens)
        for layer in range(self.shape.n_layers):
            hidden = self.attention(hidden, layer, position)
            if last_only and layer == self.shape.n_layers - 1:
                hidden = hidden[:, -1]  # the other tokens' keys and values are all made
            hidden = self.feed_forward(hidden, layer)
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        """The next token's logits, from the last block's hidden state."""
        (logits,) = self.norm_and_project(hidden, "norm", "output")
        return logits

    def all_logits(self, tokens: Tensor) -> Tensor:
        """The logits after every token, not only after the last."""
        return self.logits(self.hidden(tokens))

    def attention(self, hidden: Tensor, layer: int, position: Position) -> Tensor:
        """The hidden state after the first half of a block."""
        name = f"layers.{layer}.attention"
        (stacked,) = self.norm_and_project(hidden, f"{name}_norm", f"{name}.wqkv")
        return hidden + self.linear(self.mix(stacked, layer, position), f"{name}.wo")

    def mix(self, stacked: Tensor, layer: int, position: Position) -> Tensor:
        """From each token's queries, keys and values in one row, to its heads' mixed values."""
        batch = stacked.shape[0]
        head_count = stacked.shape[-1] // self.shape.head_dim
        heads = stacked.view(batch, -1, head_count, self.shape.head_dim)
        query, key, value = self.split(heads, layer, position)
        mixed = self.attend(query, key, value, layer, position)
        return mixed.reshape(batch, -1, self.shape.n_heads * self.shape.head_dim)

    def split(self, heads: Tensor, layer: int, position: Position) -> tuple[Tensor, ...]:
        """Queries, keys and values, each as [batch, token, head, channel]."""
        query, key, value = self.cut(heads, axis=2)
        if self.shape.qk_norm:
            query = self.norm(query, f"layers.{layer}.attention.q_norm_fn")
            key = self.norm(key, f"layers.{layer}.attention.k_norm_fn")
        if self.shape.has_rope(layer):
            query, key = self.rotate(query, key, position)
        return query, key, value

    def feed_forward(self, hidden: Tensor, layer: int) -> Tensor:
        """The hidden state after the second half of a block."""
        name = f"layers.{layer}.feed_forward"
        norm = f"layers.{layer}.ffn_norm"
        gate, up = self.norm_and_project(hidden, norm, f"{name}.w1", f"{name}.w3")
        return hidden + self.linear(gated(gate, up), f"{name}.w2")

    def norm_and_project(self, hidden: Tensor, norm: str, *names: str) -> list[Tensor]:
        """The outputs of the linear layers `names`, which read the hidden state through `norm`."""
        inputs = self.norm(hidden, norm)
        return [self.linear(inputs, name) for name in names]

    @property
    def head_counts(self) -> tuple[int, int, int]:
        """How many of the stacked heads are queries, keys and values."""
        return self.shape.n_heads, self.shape.n_kv_heads, self.shape.n_kv_heads

    def cut(self, heads: Tensor, axis: int) -> tuple[Tensor, Tensor, Tensor]:
        """Part the heads that are stacked along `axis` into queries, keys and values."""
        queries, keys, values = self.head_counts
        return (
            heads.narrow(axis, 0, queries),
            heads.narrow(axis, queries, keys),
            heads.narrow(axis, queries + keys, values),
        )

    # The operations.

    def matrix(self, name: str) -> Tensor:
        """A linear layer's weights, as [output, input]."""
        parts = [self.floats(part) for part in parts_of(name)]
        return torch.cat(parts) if len(parts) > 1 else parts[0]

    def floats(self, name: str, rows: Tensor | slice = slice(None)) -> Tensor:
        """One of the checkpoint's matrices, or some of its rows, in 32-bit floats."""
        return self.weights[f"{name}.weight"][rows].float()

    def bias(self, name: str) -> Tensor | None:
        """A linear layer's bias, if it has one."""
        biases = [self.weights.get(f"{part}.bias") for part in parts_of(name)]
        found = [bias for bias in biases if bias is not None]
        return torch.cat(found).float() if found else None

    def embed(self, tokens: Tensor) -> Tensor:
        """Each token's first hidden state."""
        return self.floats("tok_embeddings", tokens.flatten()).unflatten(0, tokens.shape)

    def linear(self, inputs: Tensor, name: str) -> Tensor:
        """A linear layer's outputs."""
        return functional.linear(inputs, self.matrix(name), self.bias(name))

    def norm(self, inputs: Tensor, name: str) -> Tensor:
        """RMSNorm: scale each token to a mean square of 1, then each channel by its gain."""
        mean_square = (inputs * inputs).mean(-1, keepdim=True)
        return inputs * (mean_square + self.shape.norm_eps).rsqrt() * self.gain(name)

    def gain(self, name: str) -> Tensor:
        """A norm's weights."""
        return self.weights[f"{name}.weight"].float()

    def position(self, start: int, length: int) -> Position:
        """RoPE's turns for `length` tokens, of which the first stands at `start`."""
        angles = rotary_angles(self.shape, start + length)[start:, None]
        return Position(start, angles.cos(), angles.sin())

    def rotate(self, query: Tensor, key: Tensor, position: Position) -> tuple[Tensor, Tensor]:
        """RoPE: turn each pair of neighbouring channels by an angle that grows with position."""
        cos, sin = position.cos, position.sin

        def turned(heads: Tensor) -> Tensor:
            even, odd = heads[..., 0::2], heads[..., 1::2]
            return torch.stack([even * cos - odd * sin, even * sin + odd * cos], -1).flatten(-2)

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


def gated(gate: Tensor, up: Tensor) -> Tensor:
    """SwiGLU, the feed-forward layers' activation."""
    return functional.silu(gate) * up


def rotary_angles(shape: Shape, length: int) -> Tensor:
    """The angle by which RoPE turns each pair of a head's channels, at each position."""
    exponents = torch.arange(0, shape.head_dim, 2).float() / shape.head_dim
    frequencies = 1.0 / shape.rope_theta**exponents
    scaling = shape.rope_scaling
    if scaling and scaling["rope_type"] == "linear":
        frequencies = frequencies / scaling["factor"]
    elif scaling:
        # Llama 3's rule slows the pairs that turn seldom in the original context, and only those.
        turns = scaling["original_max_position_embeddings"] / (2 * math.pi / frequencies)
        low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
        kept = ((turns - low) / (high - low)).clamp(0, 1)
        frequencies = (1 - kept) * frequencies / scaling["factor"] + kept * frequencies
    return torch.outer(torch.arange(length), frequencies)


def states(model: Transformer, cases: Cases) -> list[Tensor]:
    """For each case, the hidden states from which the tokens after its prompt are predicted."""
    rows = [torch.tensor(prompt + after) for prompt, after in cases]
    # Rows of like lengths go together, so that the weights are unpacked once for all of them.
    indices_by_size = defaultdict(list)
    for index, row in enumerate(rows):
        indices_by_size[len(row).bit_length()].append(index)

    found: dict[int, Tensor] = {}
    for indices in indices_by_size.values():
        padded = pad_sequence([rows[index] for index in indices], batch_first=True)
        batches = padded.split(max(1, TOKENS_AT_ONCE // padded.shape[1]))
        hidden_rows = chain.from_iterable(model.hidden(batch) for batch in batches)
        for index, hidden in zip(indices, hidden_rows, strict=True):
            prompt, after = cases[index]
            first = len(prompt) - 1
            found[index] = hidden[first : first + len(after)].clone()  # and let the rest go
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
