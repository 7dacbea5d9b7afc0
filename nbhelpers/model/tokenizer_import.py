"""Bring a tokenizer into the workspace, as `transformers` reads it."""

import json
import shutil
import sys
from functools import partial
from pathlib import Path
from typing import Any

import tokenizers

from nbhelpers._core import CookbookError, process, read_json_object, shorten
from nbhelpers.model import control, spelling
from nbhelpers.model.staging import staged
from nbhelpers.model.tokenizer import HOST_FILE, RUNNER_FILE, Tokenizer
from nbhelpers.workspace import Artifact, Json, Workspace, file_sha256, tool_versions

ORDINARY_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json")
VOCABULARY_FILES = ("tokenizer.model", "vocab.json", "merges.txt", "added_tokens.json")
SETTINGS_FILES = ("chat_template.jinja", "generation_config.json", "config.json")
TOKENIZER_FILES = ORDINARY_FILES + VOCABULARY_FILES + SETTINGS_FILES
LLAMA3_NAMED_TOKENS = (
    *("begin_of_text", "end_of_text", "reserved_special_token_0", "reserved_special_token_1"),
    *("finetune_right_pad_id", "step_id", "start_header_id", "end_header_id"),
    *("eom_id", "eot_id", "python_tag", "image"),
    *(f"reserved_special_token_{i}" for i in range(2, 246)),
)
LLAMA3_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "{{ '<|start_header_id|>' + message.role + '<|end_header_id|>\\n\\n' }}"
    "{{ message.content + '<|eot_id|>' }}{% endfor %}"
    "{% if add_generation_prompt %}"
    "{{ '<|start_header_id|>assistant<|end_header_id|>\\n\\n' }}{% endif %}"
)
PROBE = "It's 2024:\n\n  naïve café, 你好 🙂 नमस्ते\tend."
_ENCODE_AS_THE_RUNNER = """
import sys
from pytorch_tokenizers import CppHFTokenizer
tokenizer = CppHFTokenizer()
tokenizer.load(sys.argv[1])
print(tokenizer.encode(sys.argv[2], 0, 0))
"""


def import_tokenizer(
    workspace: Workspace, path: Path, thinking: bool = False, rows: int | None = None
) -> Tokenizer:
    """`path` is one of the tokenizer's files. Added tokens beyond the weights' `rows` are text."""
    if not path.is_file():
        raise CookbookError(f"There is no tokenizer at {shorten(path)}. Check the path.")
    beside = {name: file for name in TOKENIZER_FILES if (file := path.with_name(name)).is_file()}
    is_json = path.suffix.lower() == ".json"
    is_meta = not is_json and "tokenizer_config.json" not in beside
    files = {"tokenizer.model": path} if is_meta else beside
    files |= {"tokenizer.json": path} if is_json and path.name not in beside else {}

    def build(folder: Path) -> Json:
        from transformers import AutoTokenizer

        with staged(files, path) as source:
            load = partial(AutoTokenizer.from_pretrained, trust_remote_code=False)
            theirs = _from_tiktoken(source / "tokenizer.model") if is_meta else load(source)
            theirs.save_pretrained(folder)
            for name in files.keys() & ORDINARY_FILES:
                shutil.copyfile(files[name], folder / name)
            facts = _facts(theirs, [theirs.pad_token_id] if is_meta else _declared_eos(source))
            return _write_ours(folder, theirs, facts | {"thinking": thinking}, rows)

    inputs = {
        "files": {name: file_sha256(file) for name, file in files.items()},
        "options": {"thinking": thinking, "rows": rows},
        "tools": tool_versions("nbhelpers"),
    }
    return Tokenizer(workspace.make("tokenizers", "tokenizer", inputs, build))


def require_fit(tokenizer: Tokenizer, rows: int) -> None:
    """Tables are often padded a little, and a [PAD] may be added without a row of its own."""
    added = tokenizer.backend.get_added_tokens_decoder()
    rowless = [i for i in range(rows, tokenizer.size) if i not in added or not added[i].special]
    if rowless or rows - tokenizer.size > max(64, rows // 32):
        raise CookbookError(
            f"The tokenizer has {tokenizer.size:,} tokens and the weights have {rows:,}. "
            "Another model's tokenizer gives garbage: take both from the same download."
        )


def _from_tiktoken(staged_path: Path) -> Any:
    """tiktoken caches a file by its name, so only a new name is sure to be read."""
    from transformers import PreTrainedTokenizerFast
    from transformers.convert_slow_tokenizer import TikTokenConverter

    special = [f"<|{name}|>" for name in LLAMA3_NAMED_TOKENS]
    try:  # its default pattern is Llama 3's
        backend = TikTokenConverter(str(staged_path), extra_special_tokens=special).converted()
    except ValueError:
        raise CookbookError(
            "That is not a Llama 3 tokenizer.model. For any other model, use its Hugging Face "
            "files, with tokenizer_config.json."
        ) from None
    named: Json = {"bos_token": "<|begin_of_text|>", "add_bos_token": True}
    named |= {"eos_token": "<|eot_id|>", "pad_token": "<|end_of_text|>"}
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=LLAMA3_TEMPLATE, **named)


def _declared_eos(folder: Path) -> list[int | None]:
    declared = None
    for path in filter(Path.is_file, (folder / "config.json", folder / "generation_config.json")):
        declared = read_json_object(path).get("eos_token_id", declared)
    return declared if isinstance(declared, list) else [declared]


def _facts(theirs: Any, declared_eos: list[int | None]) -> Json:
    turn_end = None
    if theirs.chat_template:
        turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": PROBE}]
        after = theirs.apply_chat_template(turns, tokenize=False).rpartition("end.")[2].lstrip()
        ends = [token for token in theirs.get_added_vocab() if after.startswith(token)]
        turn_end = theirs.get_added_vocab().get(max(ends, key=len, default=""))
    candidates = (theirs.eos_token_id, *declared_eos, turn_end)
    if not (eos_ids := [i for i in dict.fromkeys(candidates) if i in range(len(theirs))]):
        raise CookbookError(
            "Nothing beside the tokenizer names the end-of-text token. "
            "Put the model's tokenizer_config.json in the same folder."
        )
    return {
        "bos": theirs.bos_token if theirs.encode("a")[0] == theirs.bos_token_id else "",
        "bos_id": theirs.bos_token_id,
        "eos_ids": eos_ids,
        "turn_end_id": eos_ids[0] if turn_end is None else turn_end,
        "named_tokens": theirs.special_tokens_map,
        "has_chat_template": bool(theirs.chat_template),
    }


def _write_ours(folder: Path, theirs: Any, facts: Json, rows: int | None) -> Json:
    """Write the host's and the runner's tokenizers, and check them against `transformers`'."""
    stored = json.loads(theirs.backend_tokenizer.to_str())
    added = [token for token in stored["added_tokens"] if not rows or token["id"] < rows]
    stored["added_tokens"] = [token | {"normalized": False} for token in added]  # see `control`
    stored |= {"post_processor": None, "truncation": None, "padding": None}
    backend = tokenizers.Tokenizer.from_str(json.dumps(stored))
    steps = filter(None, [tokenizers.normalizers.Replace(control.BREAK, ""), backend.normalizer])
    backend.normalizer = tokenizers.normalizers.Sequence(list(steps))
    backend.save(str(folder / HOST_FILE), pretty=False)
    facts["is_byte_level"] = isinstance(backend.decoder, tokenizers.decoders.ByteLevel)
    ours = Tokenizer(Artifact(folder, {"facts": facts, "files": {}}))
    if facts["thinking"] and "enable_thinking" not in ours.template:
        raise CookbookError("This model's chat template has no switch for `thinking`. Turn it off.")
    prompt = ours.chat_prompt(PROBE)
    ids = theirs.encode(prompt, add_special_tokens=False)
    if ours.encode(prompt) != ids or max(ours.eos_ids) >= ours.size:
        raise CookbookError(
            "The chat template or the stop ids use an added token that the weights have no row "
            "for, or that is matched only after normalizing. Save the model and its tokenizer "
            "again with transformers, after resize_token_embeddings."
        )

    backend.decoder = spelling.DECODER
    backend.save(str(folder / RUNNER_FILE), pretty=False)
    strips = any(token[flag] for token in added for flag in ("lstrip", "rstrip", "single_word"))
    # In a process of its own, because it logs from C++ and aborts on what it cannot parse.
    argv = [sys.executable, "-P", "-c", _ENCODE_AS_THE_RUNNER, str(folder / RUNNER_FILE), prompt]
    is_plain = facts["is_byte_level"] and not stored["normalizer"] and not strips
    if is_plain and process.run(argv).stdout.strip() == str(ids):
        return facts
    spelling.ids_tokenizer(max(ours.size, rows or 0)).save(str(folder / RUNNER_FILE), pretty=False)
    return facts | {"runner_reads_ids": True}
