"""Chats as people keep them: OpenAI's `messages`, ShareGPT or Alpaca, as JSONL or a JSON list."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from nbhelpers._core import CookbookError, read_text, shorten
from nbhelpers.model.tokenizer import ROLES, Tokenizer
from nbhelpers.workspace import Json, digest

# Passages of many kinds, by a language model. One that opens with `? ` and a question is a chat.
CALIBRATION_TEXT = Path(__file__).parents[1] / "data" / "calibration.txt"
MAX_FILE_BYTES = 2 * 10**7
SPEAKERS = {role: role for role in ROLES} | {"human": "user", "developer": "system"}
SPEAKERS |= dict.fromkeys(("gpt", "chatgpt", "bot", "model"), "assistant")
_OPENS_AS_CHATS = re.compile(r'(?is)[\s\[]*\{.{0,200}"(messages|conversations|instruction)"\s*:')
_GAP = re.compile(r"[\s,\ufeff]*")  # files that were joined keep their BOMs


class Chat(NamedTuple):
    place: str  # its file and line
    messages: list[Json]
    tools: list[Json] | None = None

    @property
    def id(self) -> str:
        return digest(self.messages)[:16]

    def prompt(self, tokenizer: Tokenizer, count: int | None = None) -> str:
        """Its first `count` messages, in the model's format."""
        try:
            return tokenizer.chat_prompt(self.messages[:count], self.tools)
        except CookbookError as error:
            raise CookbookError(f"{self.place}: {error}") from error

    def tokens(self, tokenizer: Tokenizer, limit: int) -> list[int]:
        """Up to the end of its last turn. Of a long one, `limit` characters from either end."""
        turns, end, rest = self.prompt(tokenizer).rpartition(tokenizer.turn_end)
        text = turns + end or rest
        return tokenizer.encode(text[:limit] + text[limit:][-limit:])


Text = str | list[Chat]


def text_id(text: Text) -> str:
    return digest(text if isinstance(text, str) else [(c.messages, c.tools) for c in text])


def read_text_or_chats(path: str | Path) -> Text:
    """Every record is checked, but none is rendered or tokenized, which is what takes time."""
    text, name = read_text(path, limit_bytes=MAX_FILE_BYTES), shorten(Path(path))
    if Path(path).suffix.lower() not in (".json", ".jsonl") and not _OPENS_AS_CHATS.match(text):
        return text.strip()
    chats, line, counted = [], 1, 0
    try:
        for start, record in _records(text, 0, len(text)):
            line, counted = line + text.count("\n", counted, start), start
            chats.append(_chat(f"{name}, line {line}", record))
    except json.JSONDecodeError as error:
        raise CookbookError(f"{name}, line {error.lineno}: bad JSON. {error.msg}.") from None
    except (ValueError, TypeError, RecursionError) as error:
        raise CookbookError(f"{name}, line {line}: {error}. Mend or delete that record.") from None
    if not chats:
        raise CookbookError(f"{name} holds no chats. Put one JSON record on each line.")
    return chats


def _records(text: str, start: int, end: int) -> Iterator[tuple[int, Any]]:
    """Each record, and where it starts."""
    while (gap := _GAP.match(text, start)) and (start := gap.end()) < end:
        try:
            value, after = json.JSONDecoder().raw_decode(text, start)
        except json.JSONDecodeError as error:  # a line that is cut short only fails on the next
            if text[start] == "[":
                list(_records(text, start + 1, error.pos))  # the record at fault raises
            where = start if text[start] == "{" else error.pos
            raise json.JSONDecodeError(error.msg, text, where) from None
        match value:
            case [dict(first), *_] if {"role", "from"} & set(_lower_keys(first)):
                yield start, {"messages": value}
            case list():
                yield from _records(text, start + 1, after - 1)
            case _:
                yield start, value
        start = after


def _chat(place: str, record: Any) -> Chat:
    match record := _lower_keys(record):
        case {"messages": list(turns)} | {"conversations": list(turns)}:
            messages = [_message(turn) for turn in turns]
        case {"instruction": asked, "output": answer} | {"instruction": asked, "response": answer}:
            parts = asked, record.get("input") or record.get("context") or ""
            question = "\n\n".join(filter(None, map(_text, parts)))
            pairs = [*(record.get("history") or []), (question, answer)]
            turns = [turn for q, a in pairs for turn in (("user", q), ("assistant", a))]
            messages = [{"role": role, "content": _text(text)} for role, text in turns]
        case _:
            raise ValueError('it needs "messages", "conversations", or "instruction" and "output"')
    if all(message["role"] != "assistant" for message in messages[1:]):
        raise ValueError("it has no question with the assistant's answer")
    if record.get("system") and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": _text(record["system"])})
    return Chat(place, messages, tools if isinstance(tools := record.get("tools"), list) else None)


def _message(turn: Any) -> Json:
    match turn := _lower_keys(turn):
        case {"role": str(who), "tool_calls": [_, *_]}:
            message = turn | {"content": _text(turn.get("content") or "")}
        case {"role": str(who), "content": content} | {"from": str(who), "value": content}:
            message = {"content": _text(content)}
        case _:
            raise ValueError('a message needs "role" and "content", or "from" and "value"')
    if not (role := SPEAKERS.get(who.strip().lower())):
        raise ValueError(f"the role {who[:40]!r} is none of {', '.join(SPEAKERS)}")
    return message | {"role": role}


def _lower_keys(value: Any) -> Any:
    return {key.lower(): item for key, item in value.items()} if isinstance(value, dict) else value


def _text(content: Any) -> str:
    match content:
        case str():
            return content.encode().decode()  # refuses half of a surrogate pair
        case list() if all(isinstance(part, dict) and "text" in part for part in content):
            return "".join(_text(part["text"]) for part in content)
    raise ValueError(f"a message must be text, not {json.dumps(content)[:40]}")
