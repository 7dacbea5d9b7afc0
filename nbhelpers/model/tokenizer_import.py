"""Make a `Tokenizer`'s folder from a model's files, or from a `transformers` tokenizer.

The model's own `tokenizer.json` says how text is split. `AutoTokenizer` rebuilds some tokenizers
without all of their steps, so we take from it only the added tokens, the settings and templates.
"""

import json
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
import tokenizers

from nbhelpers._core import CookbookError, Json, read_json_object, read_text, report_status, shorten
from nbhelpers.model import app_tokenizer, control, files, hub, source, spelling
from nbhelpers.model.staging import staged
from nbhelpers.model.tiktoken_import import from_tiktoken
from nbhelpers.model.tokenizer import APP_FILE, HOST_FILE, RUNNER_FILE, Tokenizer, TokenizerFacts

PROBE = "It's 2024:\n\n  naïve café, 你好 🙂 नमस्ते\tend."
MAX_TOKENIZER_BYTES = 10**8


class TokenizerOptions(NamedTuple):
    """What a tokenizer's own files do not say."""

    thinking: bool = False
    rows: int | None = None  # of the embedding table: an added token without one stays text
    chat_template: str = ""  # a template's text, in place of the model's
    stop_ids: tuple[int, ...] = ()  # more tokens that end an answer, such as an adapter's base's


def load_tokenizer(
    tokenizer: Any,
    folder: str | Path,
    *,
    rows: int | None = None,
    thinking: bool = False,
    chat_template: str | Path = "",
    stop_ids: Sequence[int] = (),
    base_model: str = "",
) -> Tokenizer:
    """Write a `Tokenizer` into an empty folder, and open it.

    `tokenizer` is a `transformers` one, which is not changed, or a model's Hub id or folder, or
    a tokenizer's file. `chat_template` is a file. With `rows`, it must fit a table of that many.
    """
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    if any(folder.iterdir()):
        raise CookbookError(f"{shorten(folder)} is not empty. Give a new folder for the tokenizer.")
    with tempfile.TemporaryDirectory() as temporary:
        if not isinstance(tokenizer, str | Path):
            path = _save(tokenizer, Path(temporary))
        elif Path(tokenizer).expanduser().is_file():
            path = Path(tokenizer).expanduser()
        else:
            checkpoint = source.find(str(tokenizer), weights=False, base_model=base_model)
            path = checkpoint.tokenizer_file()
            chat_template = chat_template or checkpoint.template_file()
            stop_ids = (*stop_ids, *checkpoint.stop_ids())
        options = TokenizerOptions(thinking, rows, read_template(chat_template), tuple(stop_ids))
        write_tokenizer(path, folder, options)
    loaded = Tokenizer(folder)
    if rows:
        require_fit(loaded, rows)
    say_if_no_template(loaded)
    return loaded


def read_template(path: str | Path) -> str:
    """The text of the file that `chat_template` names, or nothing if it names none."""
    if not path:
        return ""
    text = read_text(path)
    if "messages" not in text or text.lstrip().startswith(('{"', "{\n")):
        raise CookbookError(
            f"{shorten(path)} is not a chat template. Give a file of Jinja that writes out "
            "`messages`, such as a model's chat_template.jinja."
        )
    return text


def say_if_no_template(tokenizer: Tokenizer) -> None:
    """Nothing in a folder tells a base model from a fine-tune whose template was not saved."""
    if not tokenizer.has_chat_template:
        message = (
            "This model has no chat template, so it gets each message as plain text. If it was "
            "tuned on a prompt format, give that format's Jinja file as `chat_template`."
        )
        print(message)
        report_status(message)


def require_fit(tokenizer: Tokenizer, rows: int) -> None:
    """Tables are often padded a little, and a [PAD] may be added without a row of its own."""
    added = tokenizer.backend.get_added_tokens_decoder()
    rowless = [i for i in range(rows, tokenizer.size) if i not in added or not added[i].special]
    if rowless or rows - tokenizer.size > max(64, rows // 32):
        raise CookbookError(
            f"The tokenizer has {tokenizer.size:,} tokens and the weights have {rows:,}. "
            "Another model's tokenizer gives garbage: take both from the same download."
        )


def tokenizer_files(path: Path) -> dict[str, Path]:
    """All the files of the tokenizer that `path` is one of, by their usual names."""
    if not path.is_file():
        raise CookbookError(f"There is no tokenizer at {shorten(path)}. Check the path.")
    beside = files.present(path.parent, *files.TOKENIZER)
    if path.suffix.lower() == ".json":
        return beside if path.name in beside else beside | {"tokenizer.json": path}
    return beside if "tokenizer_config.json" in beside else {"tokenizer.model": path}


def write_tokenizer(path: Path, folder: Path, options: TokenizerOptions) -> TokenizerFacts:
    """Fill `folder` from the tokenizer that `path` is a file of."""
    from transformers import AutoTokenizer

    own_files = tokenizer_files(path)
    with staged(own_files, path) as copies:
        if own_files.keys() == {"tokenizer.model"}:
            theirs = from_tiktoken(copies / "tokenizer.model")
            declared_stops = [theirs.pad_token_id]
        else:
            theirs = AutoTokenizer.from_pretrained(copies, trust_remote_code=False)
            declared_stops = files.declared_stop_ids(copies)
        if options.chat_template:
            theirs.chat_template = options.chat_template
        _keep_own_files(theirs, own_files, folder, options.chat_template)
        description = _description(folder / "tokenizer.json", theirs)
        host = _host_tokenizer(description, options.rows)
        host.save(str(folder / HOST_FILE), pretty=False)
        facts = _facts(theirs, host, [*declared_stops, *options.stop_ids], options.thinking)

    ours = Tokenizer(folder, facts)
    prompt = ours.chat_prompt(PROBE)
    ids_with_every_token = _host_tokenizer(description, rows=None).encode(prompt).ids
    if ours.encode(prompt) != ids_with_every_token or max(ours.eos_ids) >= ours.size:
        raise CookbookError(
            "The chat template or the stop ids use an added token that the weights have no row "
            "for. Save the model and its tokenizer again with transformers, after "
            "resize_token_embeddings."
        )
    rows = max(ours.size, options.rows or 0)
    facts.app = app_tokenizer.write(host, folder / APP_FILE, [prompt], rows)
    runner_reads_text = facts.is_byte_level and facts.app.reads_text and not facts.app.normalization
    facts.runner_reads_ids = not runner_reads_text
    if runner_reads_text:
        runner = tokenizers.Tokenizer.from_file(str(folder / APP_FILE))
        runner.decoder = spelling.DECODER
    else:
        runner = spelling.ids_tokenizer(rows)
    runner.save(str(folder / RUNNER_FILE), pretty=False)
    facts.save(folder)
    return facts


def _save(theirs: Any, folder: Path) -> Path:
    """Save a tokenizer that is in memory, with the steps of the file that it was rebuilt from."""
    from transformers import PreTrainedTokenizerFast

    if not isinstance(theirs, PreTrainedTokenizerFast):
        raise CookbookError(
            f"The tokenizer is a {type(theirs).__name__}. Give one from "
            "AutoTokenizer.from_pretrained, or the model's Hub id or folder."
        )
    theirs.save_pretrained(folder)
    path = folder / "tokenizer.json"
    may_be_rebuilt = type(theirs) is not PreTrainedTokenizerFast
    own_file = _file_it_came_from(theirs.name_or_path) if may_be_rebuilt else None
    if own_file:
        description = _description(own_file, theirs)
        if description["model"]["vocab"] == theirs.backend_tokenizer.get_vocab(False):
            path.write_text(json.dumps(description, ensure_ascii=False), encoding="utf-8")
    return path


def _file_it_came_from(name_or_path: str) -> Path | None:
    if hub.is_hub_id(name_or_path):
        cached = huggingface_hub.try_to_load_from_cache(name_or_path, "tokenizer.json")
        return Path(cached) if isinstance(cached, str) else None
    path = Path(name_or_path, "tokenizer.json")
    return path if name_or_path and path.is_file() else None


def _keep_own_files(theirs: Any, own_files: dict[str, Path], folder: Path, template: str) -> None:
    """The model's own files as they are, and `transformers`' for any that it lacks."""
    theirs.save_pretrained(folder)
    for name in own_files.keys() & files.ORDINARY_TOKENIZER:
        shutil.copyfile(own_files[name], folder / name)
    settings_path = folder / "tokenizer_config.json"
    settings = read_json_object(settings_path)
    if template and "chat_template" in settings:
        settings_path.write_text(json.dumps(settings | {"chat_template": template}, indent=1))


def _description(own_file: Path, theirs: Any) -> Json:
    """The content of the model's own file, with any tokens that were added elsewhere."""
    own = json.loads(read_text(own_file, limit_bytes=MAX_TOKENIZER_BYTES))
    rebuilt = json.loads(theirs.backend_tokenizer.to_str())
    added = {token["id"]: token for token in own.get("added_tokens", []) + rebuilt["added_tokens"]}
    own["added_tokens"] = [added[token_id] for token_id in sorted(added)]
    own["post_processor"] = rebuilt["post_processor"]
    return own


def _host_tokenizer(description: Json, rows: int | None) -> tokenizers.Tokenizer:
    """It adds nothing to a text, cuts nothing, and deletes `control.BREAK`."""
    # Added tokens are found before the text is normalized, which deletes the BREAK in them.
    added = [
        token | {"normalized": False}
        for token in description["added_tokens"]
        if not rows or token["id"] < rows
    ]
    changes = {"added_tokens": added, "post_processor": None, "truncation": None, "padding": None}
    host = tokenizers.Tokenizer.from_str(json.dumps(description | changes))
    steps: list[tokenizers.normalizers.Normalizer]
    steps = [tokenizers.normalizers.Replace(control.BREAK, "")]
    if isinstance(host.decoder, tokenizers.decoders.ByteLevel):
        steps += spelling.steps_that_drop_unknown_bytes(host)
    if host.normalizer is not None:
        steps.append(host.normalizer)
    host.normalizer = tokenizers.normalizers.Sequence(steps)
    return host


def _facts(
    theirs: Any, host: tokenizers.Tokenizer, stop_ids: list[int], thinking: bool
) -> TokenizerFacts:
    turn_end_id = _turn_end_id(theirs) if theirs.chat_template else None
    candidates = dict.fromkeys((theirs.eos_token_id, *stop_ids, turn_end_id))
    eos_ids = [token for token in candidates if token is not None and 0 <= token < len(theirs)]
    if not eos_ids:
        raise CookbookError(
            "Nothing beside the tokenizer names the end-of-text token. "
            "Put the model's tokenizer_config.json in the same folder."
        )
    adds_bos = theirs.encode("a")[0] == theirs.bos_token_id
    return TokenizerFacts(
        bos=theirs.bos_token if adds_bos else "",
        bos_id=theirs.bos_token_id,
        eos_ids=eos_ids,
        turn_end_id=eos_ids[0] if turn_end_id is None else turn_end_id,
        named_tokens=theirs.special_tokens_map,
        has_chat_template=bool(theirs.chat_template),
        is_byte_level=isinstance(host.decoder, tokenizers.decoders.ByteLevel),
        thinking=thinking,
    )


def _turn_end_id(theirs: Any) -> int | None:
    """The added token, if any, that the template writes straight after an answer."""
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": PROBE}]
    rendered = theirs.apply_chat_template(turns, tokenize=False)
    after_answer = rendered.rpartition("end.")[2].lstrip()
    added = theirs.get_added_vocab()
    matches = [token for token in added if after_answer.startswith(token)]
    return added[max(matches, key=len)] if matches else None
