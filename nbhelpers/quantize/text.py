"""Calibration text that needs no data set: the float model writes it."""

import random
from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional

from nbhelpers._core.errors import CookbookError
from nbhelpers._core.worker import advance
from nbhelpers.model import Shape, Tokenizer
from nbhelpers.model.chats import Text
from nbhelpers.model.transformer import Position, Transformer, parts_of

ROWS, ROW_TOKENS, WEIGHTS_PER_SLAB = 50, 256, 2**20
# Half of the rows answer a request and half continue a document, so both uses are calibrated.
REQUESTS = (
    "Explain how {} works.",
    "Write a short story about {}.",
    "Give me five facts about {}.",
    "Write a Python function that models {}.",
    "Set a maths problem about {}, and solve it.",
    "Réponds en français : que sais-tu sur {} ?",
)
TOPICS = ("the weather", "a bank", "music", "a volcano", "football", "the internet", "cooking")
OPENINGS = (
    *("The", "In", "A", "When", "After", "This", "It", "We", "She", "He", "On", "During"),
    *("Chapter 1\n", "Abstract\n", "History\n", '"', "# ", "def", "Dear", "Q:", "1.", "Der", "El"),
)
FEWEST_ROWS, CHAT_OPENING, PIECE_CHARACTERS = 8, 3, 32 * ROW_TOKENS


def calibration_rows(
    shape: Shape, weights: Mapping[str, Tensor], tokenizer: Tokenizer, text: Text | None
) -> Tensor:
    if text is None:
        return sample_rows(shape, weights, tokenizer, ROWS, ROW_TOKENS)
    return rows_from_text(tokenizer, text, ROWS, ROW_TOKENS)


def sample_rows(
    shape: Shape, weights: Mapping[str, Tensor], tokenizer: Tokenizer, rows: int, length: int
) -> Tensor:
    """`rows` rows of `length` tokens, the same on every run."""
    prompts = [tokenizer.encode(_prompt(tokenizer, row))[:length] for row in range(rows)]
    tokens = torch.tensor([prompt + [-1] * (length - len(prompt)) for prompt in prompts])
    writer, generator = _Writer(shape, weights, rows, length), torch.Generator().manual_seed(0)
    for position in range(length - 1):
        logits = writer(tokens[:, position, None], position)
        logits[::2, tokenizer.eos_ids] = -torch.inf  # or a document soon turns into a chat
        cumulative = logits.softmax(-1).cumsum(-1)
        draws = torch.rand(rows, 1, generator=generator, device="cpu").to(logits.device)
        drawn = torch.searchsorted(cumulative, draws * cumulative[:, -1:])[:, 0]
        given = tokens[:, position + 1]
        tokens[:, position + 1] = torch.where(given < 0, drawn, given)
        advance(0.25 * position / length, "writing the calibration text")
    return tokens


class _Writer(Transformer):
    """The float model with a KV cache, for one token of each row at a time."""

    def __init__(self, shape: Shape, weights: Mapping[str, Tensor], rows: int, length: int) -> None:
        super().__init__(shape, weights)
        self.cache = torch.zeros(shape.n_layers, 2, rows, shape.n_kv_heads, length, shape.head_dim)

    def linear(self, inputs: Tensor, name: str) -> Tensor:
        # Each slab is used while its floats are in the cache. For so few tokens, BLAS shares the
        # work between cores only in this order.
        rows, columns = WEIGHTS_PER_SLAB // inputs.shape[-1], inputs.flatten(1).T
        slabs = (s for p in parts_of(name) for s in self.weights[f"{p}.weight"].split(rows))
        outputs = torch.cat([slab.float() @ columns for slab in slabs]).T.contiguous()
        outputs = outputs.view(*inputs.shape[:-1], -1)
        return outputs if (bias := self.bias(name)) is None else outputs + bias

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, layer: int, position: Position
    ) -> Tensor:
        self.cache[layer, :, :, :, position.start] = torch.stack([key[:, 0], value[:, 0]])
        keys, values = self.cache[layer, :, :, :, : position.start + 1]
        # The heads that share a key attend together, so the cache is read once.
        grouped = query.reshape(len(query), self.shape.n_kv_heads, -1, self.shape.head_dim)
        return functional.scaled_dot_product_attention(grouped, keys, values)


def excerpt(tokenizer: Tokenizer, text: Text) -> Text:
    """Enough for the rows, from all over the user's file. The rest is never tokenized."""
    if isinstance(text, str):
        starts = range(0, len(text), max(len(text) // ROWS, PIECE_CHARACTERS))
        return "".join(text[start : start + PIECE_CHARACTERS] for start in starts)
    chosen, tokens = random.Random(0).sample(text, len(text)), 0
    for count, chat in enumerate(chosen, 1):
        if (tokens := tokens + len(chat.tokens(tokenizer, PIECE_CHARACTERS))) >= ROWS * ROW_TOKENS:
            return chosen[:count]
    return chosen


def rows_from_text(tokenizer: Tokenizer, text: Text, rows: int, length: int) -> Tensor:
    """Up to `rows` rows, spread evenly over the user's own text."""
    if isinstance(text, str):
        opening, ids = tokenizer.encode(tokenizer.bos), tokenizer.encode(text)
    else:
        ids = [token for chat in text for token in chat.tokens(tokenizer, PIECE_CHARACTERS)]
        opening = ids[:CHAT_OPENING]  # a model treats its first tokens unlike any others
    step = length - len(opening)
    if len(ids) < FEWEST_ROWS * step:
        raise CookbookError(
            f"The calibration text has {len(ids):,} tokens. It needs {FEWEST_ROWS * step:,}, and "
            f"{rows * step:,} is best. Give more, or leave calibration_text empty."
        )
    starts = torch.linspace(0, len(ids) - step, min(rows, len(ids) // step)).long().tolist()
    return torch.tensor([opening + ids[start : start + step] for start in starts])


def _prompt(tokenizer: Tokenizer, row: int) -> str:
    turn, is_request = divmod(row, 2)
    if is_request:
        request = REQUESTS[turn % len(REQUESTS)].format(TOPICS[turn % len(TOPICS)])
        return tokenizer.chat_prompt(request)
    return tokenizer.plain_prompt(OPENINGS[turn % len(OPENINGS)])
