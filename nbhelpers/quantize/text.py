"""The rows of tokens that calibration reads: from our own text, or from the user's."""

import random
from itertools import accumulate

import torch
from torch import Tensor

from nbhelpers._core import CookbookError
from nbhelpers.model.chats import CALIBRATION_TEXT, Text
from nbhelpers.model.tokenizer import Tokenizer

# Many short rows do better than a few long ones: a row's first token is unlike the rest.
ROW_TOKENS = 128
CPU_ROWS, GPU_ROWS = 84, 336
FEWEST_ROWS = 16
CHAT_OPENING = 3  # tokens, which each row of the user's chats begins with
PIECE_CHARACTERS = 8192  # the most that is read of one chat
PLACE_CHARACTERS = 32 * ROW_TOKENS  # and at one place of a text


def calibration_rows(
    tokenizer: Tokenizer, text: Text | None = None, count: int = CPU_ROWS
) -> Tensor:
    """Up to `count` rows of `ROW_TOKENS` tokens, from `text` or else from the one that we ship."""
    if text is not None:
        return _rows_from_text(tokenizer, text, count)
    passages = CALIBRATION_TEXT.read_text(encoding="utf-8").split("\n~~~\n")
    ids = [tokenizer.encode(_as_prompt(tokenizer, passage)) for passage in passages]
    opening = tokenizer.encode(tokenizer.bos)
    twice_over = [token for passage in ids + ids for token in passage]  # a row may pass the end
    passage_starts = [0, *accumulate(len(passage) for passage in ids)]
    rows = []
    for row in range(count):
        # Each passage's start gives a row, and then each one's next tokens do.
        lap, passage = divmod(row, len(ids))
        start = passage_starts[passage] + lap * ROW_TOKENS
        tokens = twice_over[start : start + ROW_TOKENS]
        if lap:  # a passage's start has the opening already
            tokens = opening + tokens
        rows.append(tokens[:ROW_TOKENS])
    return torch.tensor(rows)


def _as_prompt(tokenizer: Tokenizer, passage: str) -> str:
    """A passage of our own text as the model reads it. A first line with "? " makes it a chat."""
    if not passage.startswith("? "):
        return tokenizer.plain_prompt(passage)
    question, _, answer = passage.removeprefix("? ").partition("\n")
    return tokenizer.chat_prompt(question) + answer + tokenizer.turn_end


def excerpt(tokenizer: Tokenizer, text: Text, count: int = CPU_ROWS) -> Text:
    """Enough for `count` rows, from all over the user's file. The rest is never tokenized."""
    if isinstance(text, str):
        starts = range(0, len(text), max(len(text) // count, PLACE_CHARACTERS))
        return "".join(text[start : start + PLACE_CHARACTERS] for start in starts)
    chosen = []
    token_count = 0
    for chat in random.Random(0).sample(text, len(text)):
        chosen.append(chat)
        token_count += len(chat.tokens(tokenizer, PIECE_CHARACTERS))
        if token_count >= count * ROW_TOKENS:
            break
    return chosen


def _rows_from_text(tokenizer: Tokenizer, text: Text, count: int) -> Tensor:
    """Up to `count` rows, spread evenly over the user's own text, each with the same opening."""
    if isinstance(text, str):
        ids = tokenizer.encode(text)
        opening = tokenizer.encode(tokenizer.bos)
    else:
        ids = [token for chat in text for token in chat.tokens(tokenizer, PIECE_CHARACTERS)]
        opening = ids[:CHAT_OPENING]
    length = ROW_TOKENS - len(opening)
    if len(ids) < FEWEST_ROWS * length:
        raise CookbookError(
            f"The calibration text has {len(ids):,} tokens. It needs {FEWEST_ROWS * length:,}, and "
            f"{count * length:,} is best. Give more, or leave calibration_text empty."
        )
    row_count = min(count, len(ids) // length)
    starts = torch.linspace(0, len(ids) - length, row_count).long().tolist()
    return torch.tensor([opening + ids[start : start + length] for start in starts])
