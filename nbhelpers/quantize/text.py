"""The rows of tokens that calibration reads: from our own text, or from the user's."""

import random
from itertools import chain, islice

import torch
from torch import Tensor

from nbhelpers._core import CookbookError
from nbhelpers.model import Tokenizer
from nbhelpers.model.chats import CALIBRATION_TEXT, Text

ROWS, ROW_TOKENS = 42, 256
FEWEST_ROWS, CHAT_OPENING, PIECE_CHARACTERS = 8, 3, 32 * ROW_TOKENS


def calibration_rows(tokenizer: Tokenizer, text: Text | None = None) -> Tensor:
    if text is not None:
        return _rows_from_text(tokenizer, text)

    def rendered(passage: str) -> str:
        if not passage.startswith("? "):
            return tokenizer.plain_prompt(passage)
        question, _, answer = passage.removeprefix("? ").partition("\n")
        return tokenizer.chat_prompt(question) + answer + tokenizer.turn_end

    passages = CALIBRATION_TEXT.read_text(encoding="utf-8").split("\n~~~\n")
    ids = [tokenizer.encode(rendered(passage)) for passage in passages]
    # A passage that is too short runs on into the next.
    return torch.tensor([[*islice(chain(*ids[row:], *ids), ROW_TOKENS)] for row in range(ROWS)])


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


def _rows_from_text(tokenizer: Tokenizer, text: Text) -> Tensor:
    """Up to `ROWS` rows, spread evenly over the user's own text."""
    if isinstance(text, str):
        opening, ids = tokenizer.encode(tokenizer.bos), tokenizer.encode(text)
    else:
        ids = [token for chat in text for token in chat.tokens(tokenizer, PIECE_CHARACTERS)]
        opening = ids[:CHAT_OPENING]  # a model treats its first tokens unlike any others
    step = ROW_TOKENS - len(opening)
    if len(ids) < FEWEST_ROWS * step:
        raise CookbookError(
            f"The calibration text has {len(ids):,} tokens. It needs {FEWEST_ROWS * step:,}, and "
            f"{ROWS * step:,} is best. Give more, or leave calibration_text empty."
        )
    starts = torch.linspace(0, len(ids) - step, min(ROWS, len(ids) // step)).long().tolist()
    return torch.tensor([opening + ids[start : start + step] for start in starts])
