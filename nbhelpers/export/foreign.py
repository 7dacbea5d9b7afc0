"""Take in a `.pte` that was exported elsewhere, refusing those known to go silently wrong."""

import shutil
from functools import partial
from pathlib import Path

from nbhelpers._core.console import shorten
from nbhelpers._core.errors import CookbookError
from nbhelpers.export import recipes
from nbhelpers.export.program import FILE_NAME, Program
from nbhelpers.model import import_tokenizer
from nbhelpers.workspace import Json, Workspace, file_sha256, require_disk, tool_versions


def adopt(workspace: Workspace, pte: str, tokenizer_file: str) -> Program:
    """Take in a `.pte` that was exported elsewhere, with its tokenizer."""
    path = Path(pte).expanduser()
    if not path.is_file():
        raise CookbookError(f"There is no .pte at {pte}. Check the path.")
    if not tokenizer_file:
        raise CookbookError("With `pte`, also set `tokenizer` to its tokenizer.json or .model.")
    tokenizer = import_tokenizer(workspace, Path(tokenizer_file).expanduser())
    facts = {
        "model": path.stem,
        "recipe": "imported",
        "tokenizer": workspace.relative(tokenizer.artifact.folder),
    }

    def build(folder: Path) -> Json:
        contents = workspace.in_worker("Reading", partial(_read, path.resolve()))["contents"]
        _check_foreign(
            shorten(path), contents, tokenizer.backend.get_vocab_size(), tokenizer.eos_ids
        )
        require_disk(folder, path.stat().st_size, "A copy of the file")
        shutil.copyfile(path, folder / FILE_NAME)
        backend = "vulkan" if "vulkan" in contents["backends"] else "xnnpack"
        return {**facts, "backend": backend, "contents": contents}

    inputs = {**facts, "file": file_sha256(path), "tools": tool_versions("nbhelpers")}
    return Program(workspace.make("programs", path.stem, inputs, build), tokenizer)


def _read(path: Path) -> Json:
    from nbhelpers.export.contents import read_contents

    return read_contents(str(path))


def _check_foreign(name: str, contents: Json, tokens: int, eos_ids: list[int]) -> None:
    metadata = contents["metadata"]
    if not contents["backends"] or not set(contents["backends"]) <= set(recipes.BACKENDS):
        found = ", ".join(contents["backends"]) or "no back end"
        raise CookbookError(f"{name} is for {found}. Export it for Vulkan or XNNPACK.")
    if not metadata.get("use_kv_cache") or "get_max_seq_len" not in metadata:
        raise CookbookError(f"{name} has no KV cache. Export it with -kv.")
    if contents["forces_fp16"]:
        raise CookbookError(
            f"{name} was exported with --vulkan-force-fp16, which can give wrong text with no "
            "error. Export it without that flag."
        )
    # Tables are often padded a little, but another model's vocabulary differs by far more.
    declared_eos = metadata.get("get_eos_ids") or eos_ids
    if not 0 <= contents["vocab_size"] - tokens <= 1024 or not set(declared_eos) & set(eos_ids):
        raise CookbookError(
            f"{name} has {contents['vocab_size']:,} tokens and stops at {declared_eos}; the "
            f"tokenizer has {tokens:,} and stops at {eos_ids}. Another model's tokenizer gives "
            "garbage: use the one that the file was exported with."
        )
