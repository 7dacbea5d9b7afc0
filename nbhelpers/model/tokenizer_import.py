"""Bring Meta's `tokenizer.model` or a Hugging Face `tokenizer.json` into the workspace."""

import base64
import json
import re
import sys
from datetime import date
from pathlib import Path
from typing import Any

import tokenizers

from nbhelpers._core import process
from nbhelpers._core.console import shorten
from nbhelpers._core.errors import CookbookError
from nbhelpers._core.textfile import read_json_object, read_text
from nbhelpers.model import spelling
from nbhelpers.model.source import HF_TOKENIZER_FILES
from nbhelpers.model.tokenizer import Tokenizer
from nbhelpers.workspace import Json, Workspace, file_sha256, tool_versions

LLAMA3_SPLIT_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
LLAMA3_NAMED_TOKENS = (
    *("begin_of_text", "end_of_text", "reserved_special_token_0", "reserved_special_token_1"),
    *("finetune_right_pad_id", "step_id", "start_header_id", "end_header_id"),
    *("eom_id", "eot_id", "python_tag", "image"),
)
LLAMA3_SPECIAL_TOKENS = [
    f"<|{name}|>"
    for name in (*LLAMA3_NAMED_TOKENS, *(f"reserved_special_token_{i}" for i in range(2, 246)))
]
LLAMA3_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "{{ '<|start_header_id|>' + message.role + '<|end_header_id|>\\n\\n' }}"
    "{{ message.content + '<|eot_id|>' }}{% endfor %}"
    "{% if add_generation_prompt %}"
    "{{ '<|start_header_id|>assistant<|end_header_id|>\\n\\n' }}{% endif %}"
)
# A base model has no chat format: it continues whatever text it is given.
PLAIN_TEMPLATE = "{{ messages | map(attribute='content') | join('\\n') }}"
TEMPLATE_DATE = date(2024, 7, 26)  # the one that Llama 3.2's template falls back on
PROBE_TEXT = "It's 2024:\n\n  naïve café, 你好 🙂\tend."


def import_tokenizer(workspace: Workspace, path: Path) -> Tokenizer:
    if not path.is_file():
        raise CookbookError(f"There is no tokenizer at {shorten(path)}. Check the path.")
    is_json = path.suffix.lower() == ".json"
    companions = [path.parent / name for name in HF_TOKENIZER_FILES[1:]] if is_json else []
    inputs = {
        "files": [file_sha256(file) for file in (path, *companions) if file.is_file()],
        "tools": tool_versions("nbhelpers"),
    }

    def build(folder: Path) -> Json:
        backend, template, named, eos_ids = (_from_hf if is_json else _from_tiktoken)(path)
        bos_id = backend.token_to_id(named.get("bos_token", ""))
        wants_bos = not is_json or backend.encode("a").ids[0] == bos_id
        stored = json.loads(backend.to_str())
        stored |= {"post_processor": None, "truncation": None, "padding": None}
        is_byte_level = (stored["decoder"] or {}).get("type") == "ByteLevel"
        for_runner = stored | {"decoder": spelling.DECODER} if is_byte_level else stored
        for name, content in (("tokenizer.json", stored), ("runner_tokenizer.json", for_runner)):
            (folder / name).write_text(json.dumps(content, ensure_ascii=False), "utf-8")
        (folder / "chat_template.jinja").write_text(_undated(template or PLAIN_TEMPLATE), "utf-8")
        _check_runner_agrees(folder / "runner_tokenizer.json", named.get("eos_token", ""))
        return {
            "bos": named["bos_token"] if wants_bos else "",
            "bos_id": bos_id,
            "eos_ids": eos_ids,
            "named_tokens": named,
            "has_chat_template": bool(template),
            "is_byte_level": is_byte_level,
        }

    return Tokenizer(workspace.make("tokenizers", "tokenizer", inputs, build))


def _undated(template: str) -> str:
    """A template that writes today's date would give another prompt, and answer, each day."""
    call = r"""strftime_now\(\s*(["'])(.*?)\1\s*\)"""
    return re.sub(call, lambda match: json.dumps(TEMPLATE_DATE.strftime(match[2])), template)


Imported = tuple[tokenizers.Tokenizer, str | None, dict[str, str], list[int]]


def _from_tiktoken(path: Path) -> Imported:
    from transformers.convert_slow_tokenizer import TikTokenConverter

    try:
        pairs = (line.split() for line in path.read_bytes().splitlines() if line.strip())
        ranks = {base64.b64decode(token, validate=True): int(rank) for token, rank in pairs}
    except ValueError:
        ranks = {}
    if not ranks:
        raise CookbookError(
            f"{shorten(path)} is not a Llama 3 tokenizer.model. For any other model, "
            "use its Hugging Face files, with tokenizer.json."
        )

    class Converter(TikTokenConverter):
        # tiktoken's loader caches by file name, so it would return a replaced file's old content.
        @staticmethod
        def load_tiktoken_bpe(_url: str) -> dict[bytes, int]:
            return ranks

    backend = Converter(vocab_file=str(path), pattern=LLAMA3_SPLIT_PATTERN).converted()
    backend.add_special_tokens(LLAMA3_SPECIAL_TOKENS)
    eos_ids = [backend.token_to_id(token) for token in ("<|eot_id|>", "<|end_of_text|>")]
    named = {"bos_token": "<|begin_of_text|>", "eos_token": "<|eot_id|>"}
    return backend, LLAMA3_TEMPLATE, named, eos_ids


def _from_hf(path: Path) -> Imported:
    def companion(name: str) -> dict[str, Any]:
        return read_json_object(path.parent / name) if (path.parent / name).is_file() else {}

    text = read_text(path, limit_bytes=10**8)
    try:
        backend = tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # the Rust library raises nothing narrower
        raise CookbookError(f"{shorten(path)} is not a tokenizer.json: {error}") from error
    settings = companion("special_tokens_map.json") | companion("tokenizer_config.json")
    named = {
        name: token["content"] if isinstance(token, dict) else token
        for name in ("bos_token", "eos_token", "pad_token", "unk_token")
        if (token := settings.get(name))
    }
    if settings.get("add_bos_token") and "bos_token" in named:
        bos = named["bos_token"]
        backend.post_processor = tokenizers.processors.TemplateProcessing(
            single=[bos, "$A"], special_tokens=[(bos, backend.token_to_id(bos))]
        )
    template = settings.get("chat_template")
    if (template_file := path.parent / "chat_template.jinja").is_file():
        template = read_text(template_file)
    elif isinstance(template, list):
        template = {entry["name"]: entry["template"] for entry in template}.get("default")
    declared = (companion("config.json") | companion("generation_config.json")).get("eos_token_id")
    candidates = [backend.token_to_id(named.get("eos_token", ""))]
    candidates += declared if isinstance(declared, list) else [declared]
    eos_ids = list(dict.fromkeys(token for token in candidates if token is not None))
    if not eos_ids:
        raise CookbookError(
            f"Nothing beside {shorten(path)} names the end-of-text token. "
            "Put the model's tokenizer_config.json in the same folder."
        )
    return backend, template, named, eos_ids


_ENCODE_AS_THE_RUNNER = """
import sys
from pytorch_tokenizers import CppHFTokenizer
tokenizer = CppHFTokenizer()
tokenizer.load(sys.argv[1])
print(tokenizer.encode(sys.argv[2], 0, 0))
"""


def _check_runner_agrees(path: Path, special_token: str) -> None:
    """The runner has its own C++ tokenizer. If that reads the file differently, text is wrong."""
    probe = PROBE_TEXT + special_token + "\nThe end"
    expected = tokenizers.Tokenizer.from_file(str(path)).encode(probe).ids
    # In a process of its own, because it logs from C++ and aborts on what it cannot parse.
    result = process.run([sys.executable, "-c", _ENCODE_AS_THE_RUNNER, path, probe], show=False)
    if result.text.strip() != str(expected):
        raise CookbookError(
            "ExecuTorch's runner would split text differently from this model's tokenizer, and "
            "give wrong answers without an error. Use a model with a byte-level BPE tokenizer, "
            "as Llama 3 and SmolLM2 have."
        )
