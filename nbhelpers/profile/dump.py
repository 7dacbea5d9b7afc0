"""Get an ETDump: capture one, or take in one from elsewhere."""

import logging
import lzma
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from nbhelpers._core.console import shorten, size_text
from nbhelpers._core.errors import CookbookError
from nbhelpers.run.generate import Deployment
from nbhelpers.workspace import Json, Workspace, file_sha256, unique_name

SAMPLE = Path(__file__).parents[1] / "data" / "vulkan_lavapipe.etdump.xz"
SAMPLE_ORIGIN = {
    "model": "SmolLM2-135M-Instruct",
    "recipe": "Arm's options",
    "backend": "vulkan",
    "target": "a recording on lavapipe, a software driver (not a phone)",
}
MAX_DUMP_BYTES = 300_000_000  # the Inspector takes about 30 times a dump's size in memory
FILE_NAME = "run.etdump"


@dataclass(frozen=True)
class Dump:
    path: Path
    origin: Json
    prefill_calls: int = 1  # a prompt longer than the chunk takes several

    @property
    def label(self) -> str:
        names = ("model", "recipe", "backend", "target")
        return " · ".join(filter(None, map(self.origin.get, names))) or self.path.name


def capture(deployment: Deployment, prompt: str, tokens: int) -> Dump:
    """Trace one prefill and `tokens - 1` decode steps."""

    def build(folder: Path) -> None:
        # No warm-up: its events would be mixed into the dump.
        dump = folder / FILE_NAME
        deployment.generate(prompt, etdump=dump, show=True, max_new_tokens=tokens, ignore_eos=True)

    program, inputs = deployment.program, {**deployment.origin, "when": unique_name()}
    artifact = deployment.workspace.make("profiles", program.backend, inputs, build)
    calls = -(-program.count_prompt(prompt) // program.contents["tokens_per_call"])
    return Dump(artifact.folder / FILE_NAME, deployment.origin, calls)


def count_shaders(deployment: Deployment, prompt: str) -> int | None:
    """Shader events in a trace of two tokens; None if the runner cannot trace."""
    if not deployment.runner.can_trace:
        return None
    dump = capture(deployment, prompt, 2)
    count = shader_events(dump)
    shutil.rmtree(dump.path.parent)
    return count


def shader_events(dump: Dump) -> int:
    return dump.path.read_bytes().count(b'"kernel_name"')


def given(workspace: Workspace, path: str | Path) -> Dump:
    """A dump from elsewhere, which may be compressed as .xz."""
    path = Path(path).expanduser()

    def unpack(folder: Path) -> None:
        try:
            with lzma.open(path) as packed:
                (folder / FILE_NAME).write_bytes(packed.read(MAX_DUMP_BYTES + 1))
        except (lzma.LZMAError, EOFError) as error:
            raise CookbookError(f"{shorten(path)} is not a whole .xz file.") from error

    if not path.is_file():
        raise CookbookError(f"There is no ETDump at {shorten(path)}. Check the path.")
    sha256 = file_sha256(path)
    origin = SAMPLE_ORIGIN if sha256 == file_sha256(SAMPLE) else {"target": f"the dump {path.name}"}
    if path.suffix.lower() == ".xz":
        return Dump(
            workspace.make("profiles", "given", {"file": sha256}, unpack).folder / FILE_NAME, origin
        )
    return Dump(path, origin)


@contextmanager
def opening(dump: Dump) -> Iterator[None]:
    """Wrap the Inspector's import and call: they warn a lot, and fail obscurely on a bad file."""
    if dump.path.stat().st_size > MAX_DUMP_BYTES:
        raise CookbookError(f"The dump is over {size_text(MAX_DUMP_BYTES)}. Trace fewer tokens.")
    with dump.path.open("rb") as file:
        header = file.read(12)
    not_a_dump = CookbookError(f"{shorten(dump.path)} is not a whole ETDump. Capture it again.")
    if header[8:] != b"ED00" or int.from_bytes(header[:4], "little") > dump.path.stat().st_size:
        raise not_a_dump
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except (CookbookError, ImportError, MemoryError):
        raise
    except Exception as error:
        raise not_a_dump from error
    finally:
        logging.disable(logging.NOTSET)
