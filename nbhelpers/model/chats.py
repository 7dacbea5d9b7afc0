"""The user's chats or text, from a file or a list, for calibration and for scoring."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from nbhelpers._core import CookbookError, Json, shorten
from nbhelpers.model import chat_formats, records
from nbhelpers.model.records import Record
from nbhelpers.model.tokenizer import Tokenizer

# Passages of many kinds. docs/credits.md has their form and their sources.
CALIBRATION_TEXT = Path(__file__).parents[1] / "data" / "calibration.txt"


class Chat(NamedTuple):
    """A chat that a model was trained on, or might have been.

    It is the user's own, and so trusted: a `<think>` or `<tool_call>` in it is that token.
    """

    place: str  # its file and line
    messages: list[Json]
    tools: list[Json] | None = None
    thinking: bool | None = None  # if the record says so itself
    saved_id: str = ""  # its `id` before it was given another system prompt

    @property
    def id(self) -> str:
        """A short hash of its messages, as the user saved them."""
        return self.saved_id or _hash(self.messages)[:16]

    def prompt(self, tokenizer: Tokenizer, count: int | None = None) -> str:
        """Its first `count` messages in the model's format, and the opening of an answer."""
        return self._rendered(tokenizer, self.messages[:count], add_generation_prompt=True)

    def tokens(self, tokenizer: Tokenizer, limit: int) -> list[int]:
        """The whole chat's ids. Of a long one, those of `limit` characters from either end."""
        text = self._rendered(tokenizer, self.messages, add_generation_prompt=False)
        return tokenizer.encode(text[:limit] + text[limit:][-limit:])

    def _rendered(
        self, tokenizer: Tokenizer, messages: list[Json], add_generation_prompt: bool
    ) -> str:
        thinking = self.thinking if tokenizer.can_think else None
        try:
            return tokenizer.trusted_chat(messages, self.tools, thinking, add_generation_prompt)
        except CookbookError as error:
            raise CookbookError(f"{self.place}: {error}") from error


Text = str | list[Chat]


def text_id(text: Text) -> str:
    """A hash of what the model would read, wherever and however it was saved."""
    if isinstance(text, str):
        return _hash(text)
    return _hash([(chat.messages, chat.tools, chat.thinking) for chat in text])


def read_text_or_chats(path: str | Path) -> Text:
    """A file's chats, or its prose, which may be in `text` records.

    Every record is checked, but none is rendered or tokenized, which is what takes time.
    """
    found = records.read(path, chat_formats.FIELDS)
    if isinstance(found, str):
        return found
    passages = [_passage(record) for record in found]
    if passages and None not in passages:
        return "\n\n".join(filter(None, passages)).strip()
    return _chats(found, shorten(Path(path)))


def from_list(chats: Iterable[Any]) -> list[Chat]:
    """Chats from records in any form that a file may hold, or from a `datasets` data set."""
    if isinstance(chats, str | dict):
        raise CookbookError(f"The chats are a {type(chats).__name__}. Give a list of them.")
    if records.is_one_chat(chats):
        chats = [chats]
    elif not isinstance(chats, list | tuple):
        chats = map(records.without_nulls, chats)
    numbered = [Record(f"chats[{index}]", value) for index, value in enumerate(chats)]
    return _chats(numbered, "The list")


def _passage(record: Record) -> str | None:
    with _naming(record.place):
        return chat_formats.prose_of(chat_formats.fields_of(record.value))


def _chats(found: list[Record], source: str) -> list[Chat]:
    chats = []
    for place, value in found:
        with _naming(place):
            fields = chat_formats.fields_of(value)
            if chat_formats.is_marked_bad(fields):
                continue
            messages = chat_formats.messages_of(fields)
            tools = chat_formats.tools_of(fields)
            chats.append(Chat(place, messages, tools, chat_formats.thinking_of(fields)))
    if not chats:
        raise CookbookError(f"{source} holds no chats. Give one record for each chat.")
    return chats


@contextmanager
def _naming(place: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, RecursionError) as error:
        raise CookbookError(f"{place}: {error}. Mend or delete that record.") from None


def _hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()
