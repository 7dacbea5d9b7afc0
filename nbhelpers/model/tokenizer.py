"""One form of tokenizer for every model: `tokenizer.json`, a chat template and the special ids.

The stored tokenizer adds nothing to a prompt. A BOS is written into the text, where it can be
seen, because the runner's `--num_bos` does nothing with a `tokenizer.json`.
"""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import jinja2
import tokenizers

from nbhelpers._core.errors import CookbookError
from nbhelpers.workspace import Artifact

os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")

Messages = Sequence[Mapping[str, str]]


@dataclass(frozen=True)
class Tokenizer:
    artifact: Artifact

    @property
    def path(self) -> Path:
        return self.artifact.folder / "tokenizer.json"

    @property
    def runner_path(self) -> Path:
        """The copy that runners get: see `spelling`."""
        return self.artifact.folder / "runner_tokenizer.json"

    @property
    def is_byte_level(self) -> bool:
        return self.artifact.facts["is_byte_level"]

    @property
    def bos(self) -> str:
        """The text that opens every prompt; empty for a model that was trained without one."""
        return self.artifact.facts["bos"]

    @property
    def bos_id(self) -> int | None:
        return self.artifact.facts["bos_id"]

    @property
    def eos_ids(self) -> list[int]:
        return self.artifact.facts["eos_ids"]

    @property
    def has_chat_template(self) -> bool:
        return self.artifact.facts["has_chat_template"]

    @cached_property
    def backend(self) -> tokenizers.Tokenizer:
        return tokenizers.Tokenizer.from_file(str(self.path))

    @property
    def eos_texts(self) -> tuple[str, ...]:
        return tuple(self.decode([token]) for token in self.eos_ids)

    def encode(self, text: str) -> list[int]:
        return self.backend.encode(text).ids

    def decode(self, ids: Sequence[int]) -> str:
        return self.backend.decode(list(ids), skip_special_tokens=False)

    def plain_prompt(self, text: str) -> str:
        """`text` with exactly one BOS if the model wants one."""
        return self.bos + text.removeprefix(self.bos)

    def chat_prompt(self, conversation: str | Messages) -> str:
        """A question, or a list of messages, in the model's own chat format."""
        if isinstance(conversation, str):
            conversation = [{"role": "user", "content": conversation}]
        try:
            text = self._templated.apply_chat_template(
                list(conversation),
                tokenize=False,
                add_generation_prompt=True,
            )
        except jinja2.TemplateError as error:
            raise CookbookError(f"The chat template refused these messages: {error}") from error
        return self.plain_prompt(text)

    @cached_property
    def _templated(self) -> Any:
        from transformers import PreTrainedTokenizerFast

        template = (self.artifact.folder / "chat_template.jinja").read_text(encoding="utf-8")
        return PreTrainedTokenizerFast(
            tokenizer_object=self.backend,
            chat_template=template,
            **self.artifact.facts["named_tokens"],
        )
