"""`manifest.json`: a bundle's facts, for programs to read. Format 1 only ever gains keys."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from nbhelpers import older_formats
from nbhelpers._core import CookbookError, Json, read_json_object, read_text
from nbhelpers.ship.chat_format import ChatFormat
from nbhelpers.ship.contents import CheckResult, Contents, FasterFile, ProgramFile
from nbhelpers.ship.tokenizer_files import TokenizerProof
from nbhelpers.workspace import describe, digest, file_sha256

NAME, KIND, FORMAT = "manifest.json", "executorch-llm-bundle", 1


@dataclass(frozen=True)
class ProgramEntry:
    """One `.pte`. Lengths are in tokens."""

    backend: str
    recipe: str
    bytes: int
    least_memory_bytes: int
    context_length: int
    prefill_chunk: int
    max_prompt_tokens: int
    max_prompt_tokens_before_1_5: int
    vocab_size: int
    prompt_cache: bool
    layers_in_8_bits: list[str]
    check: str
    checks: list[CheckResult]
    quality: Json | None


@dataclass(frozen=True)
class TokenizerEntry:
    """What an app must know to write a prompt and to read an answer."""

    stop_ids: list[int]
    stop_tokens: list[str]
    bos_id: int | None
    has_chat_template: bool
    thinking: bool
    stock_runner_reads_it: bool
    control_tokens: list[str]
    normalization: str  # the Unicode form to give a prompt first, or ""
    prefix: str  # goes before a prompt that starts with neither a space nor a control token
    strips_space: bool  # whether an answer's first space is dropped
    byte_level: bool  # how the vocabulary spells bytes: as GPT-2's does, or else SentencePiece's
    chat_format: ChatFormat | None


@dataclass(frozen=True)
class Runtime:
    """The oldest runtime that the files are meant for. A file from elsewhere names no release."""

    name: str
    release: str | None


@dataclass(frozen=True)
class Manifest:
    """The whole of `manifest.json` but its `files` and `checksum`, which `write` adds."""

    format: int = field(default=FORMAT, init=False)
    kind: str = field(default=KIND, init=False)
    model: str
    base_model: str | None
    licence: str | None
    system_prompt: str
    json_schema: Json | None
    runtime: Runtime
    versions: dict[str, str]
    programs: dict[str, ProgramEntry]
    faster: list[FasterFile]
    tokenizer: TokenizerEntry

    def write(self, folder: Path) -> None:
        """Write it into `folder`, with the size and hash of every other file there."""
        others = [path for path in sorted(folder.iterdir()) if path.name != NAME]
        content = asdict(self) | {"files": {path.name: describe(path) for path in others}}
        content["checksum"] = digest(content)
        (folder / NAME).write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")


def manifest_of(
    contents: Contents, proof: TokenizerProof, chat_format: ChatFormat | None
) -> Manifest:
    """The manifest of a bundle with these contents."""
    tokenizer = contents.tokenizer
    return Manifest(
        model=contents.name,
        base_model=contents.base_model,
        licence=contents.licence,
        system_prompt=contents.system_prompt,
        json_schema=contents.json_schema,
        runtime=Runtime("ExecuTorch", contents.versions.get("executorch")),
        versions=dict(contents.versions),
        programs={program.name: _entry(program) for program in contents.programs},
        faster=list(contents.faster),
        tokenizer=TokenizerEntry(
            stop_ids=tokenizer.eos_ids,
            stop_tokens=list(tokenizer.eos_texts),
            bos_id=tokenizer.bos_id,
            has_chat_template=tokenizer.has_chat_template,
            thinking=tokenizer.thinking,
            stock_runner_reads_it=not proof.problem,
            control_tokens=tokenizer.control_tokens,
            normalization=tokenizer.app.normalization,
            prefix=tokenizer.app.prefix,
            strips_space=tokenizer.app.strips_space,
            byte_level=tokenizer.is_byte_level,
            chat_format=chat_format,
        ),
    )


def written_hashes(folder: Path) -> dict[str, str]:
    """The SHA-256 of each file that we wrote there. Empty if its manifest is not as we left it."""
    try:
        content = read_json_object(folder / NAME)
        if not _is_unedited(content, folder):
            return {}
        hashes = {name: entry["sha256"] for name, entry in content["files"].items()}
    except (CookbookError, LookupError, TypeError, AttributeError):  # another program's manifest
        return {}
    return hashes | {NAME: file_sha256(folder / NAME)}


def _is_unedited(content: Json, folder: Path) -> bool:
    if content["kind"] != KIND:
        return False
    if "checksum" in content:
        rest = {key: value for key, value in content.items() if key != "checksum"}
        return content["checksum"] == digest(rest)
    readme = folder / "README.md"
    return readme.is_file() and older_formats.manifest_is_unedited(content, read_text(readme))


def _entry(program: ProgramFile) -> ProgramEntry:
    return ProgramEntry(
        backend=program.backend,
        recipe=program.recipe,
        bytes=program.path.stat().st_size,
        least_memory_bytes=program.least_memory_bytes,
        context_length=program.context_length,
        prefill_chunk=program.prefill_chunk,
        max_prompt_tokens=program.max_prompt_tokens,
        max_prompt_tokens_before_1_5=program.max_prompt_tokens_before_1_5,
        vocab_size=program.vocab_size,
        prompt_cache=program.prompt_cache,
        layers_in_8_bits=list(program.layers_in_8_bits),
        check=program.check,
        checks=list(dict.fromkeys(program.checks)),
        quality=program.quality,
    )
