"""Take in a finished `.pte`, refusing those known to go silently wrong."""

import re
import shutil
from pathlib import Path

from nbhelpers._core import CookbookError, Json, shorten
from nbhelpers.backends import BACKENDS
from nbhelpers.export.program import FILE_NAME, Program
from nbhelpers.model import Tokenizer, import_tokenizer
from nbhelpers.model.tokenizer_import import require_fit
from nbhelpers.workspace import RECORD, Artifact, Workspace, file_sha256, require_disk


def adopt(workspace: Workspace, pte: str, tokenizer_file: str) -> Program:
    """Take in a `.pte` with its tokenizer. One that this workspace exported is known by content."""
    path = Path(pte).expanduser()
    if not path.is_file():
        raise CookbookError(f"There is no .pte at {pte}. Check the path.")
    content, home, recorded = file_sha256(path), path.resolve().parent, {}
    if home.parent.name == "programs" and (home / RECORD).is_file():  # in some workspace
        (artifact := Artifact(home)).verify()
        recorded = artifact.facts
    for own in workspace.artifacts("programs"):
        if own.facts["recipe"] != "imported" and own.sha256(FILE_NAME) == content:
            program = Program.open(workspace, own.place)
            given = Path(tokenizer_file or program.tokenizer.path).expanduser()
            if given.is_file() and file_sha256(given) == file_sha256(program.tokenizer.path):
                return program
    if not tokenizer_file:
        raise CookbookError("With `pte`, also set `tokenizer` to its tokenizer.json or .model.")
    tokenizer = import_tokenizer(workspace, Path(tokenizer_file).expanduser())
    facts = {"model": recorded.get("model", path.stem), "recipe": "imported"}
    facts["tokenizer"] = tokenizer.artifact.place

    def job(folder: Path) -> Json:
        from nbhelpers.export.contents import read_contents

        check_foreign(shorten(path), contents := read_contents(path), tokenizer)
        require_disk(folder, path.stat().st_size, "A copy of the file")
        shutil.copyfile(path, folder / FILE_NAME)
        backend = next(name for name in BACKENDS if name in contents["backends"])
        return {**facts, "backend": backend, "contents": contents}

    inputs = {**facts, "file": content}
    return Program(workspace.compute("programs", path.stem, inputs, "Reading", job), tokenizer)


def check_foreign(name: str, contents: Json, tokenizer: Tokenizer) -> None:
    metadata = contents["metadata"]
    if contents["forces_fp16"] and not metadata.get("fp16_is_safe"):
        raise CookbookError(f"{name} may give wrong text. Export it without --vulkan-force-fp16.")
    if not contents["backends"] or not set(contents["backends"]) <= set(BACKENDS):
        found = ", ".join(contents["backends"]) or "no back end"
        raise CookbookError(f"{name} is for {found}. Export it for Vulkan or XNNPACK.")
    if not metadata.get("use_kv_cache") or "get_max_seq_len" not in metadata:
        raise CookbookError(f"{name} has no KV cache. Export it with -kv.")
    require_fit(tokenizer, contents["vocab_size"])
    stops, added = metadata.get("get_eos_ids") or [], tokenizer.backend.get_added_tokens_decoder()
    endings = [i for i in added if re.search("end|eo[smt]|</s>", added[i].content)]
    if strays := sorted(set(stops) - {*tokenizer.eos_ids, *endings}):
        raise CookbookError(
            f"{name} stops at {strays}, which end nothing in this tokenizer. Another model's "
            "tokenizer gives garbage: use the one that the file was exported with."
        )
    if (turn_end := tokenizer.artifact.facts["turn_end_id"]) not in stops:
        raise CookbookError(
            f"{name} does not stop at {turn_end}, the token that ends a turn, and would run on. "
            f"""Export it with --metadata '{{"get_eos_ids": {tokenizer.eos_ids}}}'."""
        )
