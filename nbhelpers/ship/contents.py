"""What goes into a bundle, as plain records that know no workspace."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from nbhelpers._core import Json
from nbhelpers.export.pte_file import PteFile
from nbhelpers.model import Tokenizer
from nbhelpers.model.chats import Chat
from nbhelpers.workspace import file_sha256

CPU_FILE, GPU_FILE = "xnnpack.pte", "vulkan.pte"


@dataclass(frozen=True)
class CheckResult:
    """The verdict on one file's answers, on one device."""

    check: str  # "passed", "failed" or "unchecked"
    on: str  # "host" or a phone's model. A manifest travels, so never a serial
    runner: str | None
    by: str  # the notebook or function that checked


@dataclass(frozen=True)
class ProgramFile:
    """A `.pte`, with its limits in tokens and what is known of its answers."""

    path: Path
    sha256: str
    backend: str
    recipe: str
    least_memory_bytes: int
    context_length: int
    prefill_chunk: int
    max_prompt_tokens: int
    max_prompt_tokens_before_1_5: int
    vocab_size: int
    prompt_cache: bool = False
    layers_in_8_bits: Sequence[str] = ()  # those that calibration chose
    checks: Sequence[CheckResult] = ()
    quality: Json | None = None  # 06's figures, if they are of this very file

    @classmethod
    def of(cls, file: PteFile, backend: str, recipe: str, memory_bytes: int) -> "ProgramFile":
        """A file with the limits that were read from it, and no checks yet."""
        return cls(
            path=file.path,
            sha256=file_sha256(file.path),
            backend=backend,
            recipe=recipe,
            least_memory_bytes=memory_bytes,
            context_length=file.context_length,
            prefill_chunk=file.prefill_chunk,
            max_prompt_tokens=file.max_prompt_tokens,
            max_prompt_tokens_before_1_5=file.max_prompt_tokens_before_1_5,
            vocab_size=file.contents["vocab_size"],
            prompt_cache=file.has_prompt_cache,
        )

    @property
    def name(self) -> str:
        """Its name in the bundle."""
        return f"{self.backend}.pte"

    @property
    def check(self) -> str:
        """Its verdict: any failure outweighs all passes, and with neither it is "unchecked"."""
        verdicts = {result.check for result in self.checks}
        if "failed" in verdicts:
            return "failed"
        return "passed" if "passed" in verdicts else "unchecked"


@dataclass(frozen=True)
class FasterFile:
    """Which of the bundle's files was measured as the faster on one device."""

    on: str
    file: str | None  # None if the measurement could not tell
    reason: str


@dataclass(frozen=True)
class Contents:
    """All that a bundle is made from."""

    name: str
    tokenizer: Tokenizer
    programs: Sequence[ProgramFile]
    base_model: str | None = None  # its id on the Hub
    licence: str | None = None
    versions: Mapping[str, str] = field(default_factory=dict)  # of the tools that made the files
    system_prompt: str = ""
    json_schema: Json | None = None  # the files' own mask holds every answer to it
    chats: Sequence[Chat] = ()  # the tokenizer is checked on these. They are not shipped
    faster: Sequence[FasterFile] = ()
