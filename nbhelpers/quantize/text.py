"""Calibration text that needs no data set: the float model writes it."""

from collections.abc import Mapping

import torch
from torch import Tensor

from nbhelpers._core.errors import CookbookError
from nbhelpers._core.worker import advance
from nbhelpers.model import Shape, Tokenizer, reference
from nbhelpers.model.shape import RESIDENT_FLOAT_BYTES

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
FEWEST_ROWS = 8


def sample_rows(
    shape: Shape,
    weights: Mapping[str, Tensor],
    tokenizer: Tokenizer,
    rows: int,
    length: int,
) -> Tensor:
    """`rows` rows of `length` tokens, the same on every run."""
    prompts = [tokenizer.encode(_prompt(tokenizer, row))[:length] for row in range(rows)]
    tokens = torch.tensor([prompt + [-1] * (length - len(prompt)) for prompt in prompts])
    resident = shape.linear_weights * 4 < RESIDENT_FLOAT_BYTES
    blocks = [reference.block_weights(weights, i) for i in range(shape.n_layers) if resident]
    output = weights["output.weight"].float()
    cache = torch.zeros(shape.n_layers, 2, rows, shape.n_kv_heads, length, shape.head_dim)
    generator = torch.Generator().manual_seed(0)
    for position in range(length - 1):
        hidden = weights["tok_embeddings.weight"][tokens[:, position, None]].float()
        for layer in range(shape.n_layers):
            block = blocks[layer] if resident else reference.block_weights(weights, layer)
            hidden = reference.run_block(shape, block, hidden, cache[layer], position)
        normed = reference.rms_norm(shape, hidden, weights["norm.weight"])
        logits = reference.project(normed, output)[:, 0]
        logits[::2, tokenizer.eos_ids] = -torch.inf  # or a document soon turns into a chat
        cumulative = logits.softmax(-1).cumsum(-1)
        draws = torch.rand(rows, 1, generator=generator) * cumulative[:, -1:]
        drawn = torch.searchsorted(cumulative, draws)[:, 0]
        given = tokens[:, position + 1]
        tokens[:, position + 1] = torch.where(given < 0, drawn, given)
        advance(0.3 * position / length, "writing the calibration text")
    return tokens


def rows_from_text(tokenizer: Tokenizer, text: str, rows: int, length: int) -> Tensor:
    """Up to `rows` rows, spread evenly over the user's own text."""
    opening, ids = tokenizer.encode(tokenizer.bos), tokenizer.encode(text)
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
