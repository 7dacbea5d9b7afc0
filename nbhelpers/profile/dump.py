"""Get an ETDump: capture one, or take in one from elsewhere."""

import logging
import lzma
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from json import JSONDecodeError
from pathlib import Path
from subprocess import CalledProcessError
from typing import NamedTuple

from nbhelpers._core import CookbookError, read_json_object, shorten, size_text
from nbhelpers.run.generate import Deployment
from nbhelpers.target import DUMP_FILE, public_name
from nbhelpers.workspace import Artifact, Json, Workspace, digest, file_sha256, now, unique_name

DATA = Path(__file__).parents[1] / "data"
# Dumps from a real GPU, by recipe: a prefill of 256 tokens, then eight decode steps.
RECORDINGS = {recipe: DATA / f"gpu_{recipe}.etdump.xz" for recipe in ("calibrated", "tutorial")}
RECORDINGS_ORIGINS = DATA / "gpu_recordings.json"
MAX_DUMP_BYTES = 300_000_000  # the Inspector takes about 30 times a dump's size in memory


class Dump(NamedTuple):
    """An ETDump's file, and what is known of the run that wrote it."""

    path: Path
    origin: Json  # those of model, recipe, backend, target and runner that are known
    prefill_calls: int = 1  # a prompt longer than the chunk takes several
    captured_at: str | None = None  # in UTC; unknown for a dump from elsewhere
    reused: bool = False  # whether it is an earlier run's

    @property
    def label(self) -> str:
        """What was run and where, for a title."""
        parts = [self.origin.get(name, "") for name in ("model", "recipe", "backend", "target")]
        if "runner" in self.origin:  # it was captured here, so its target may be a serial
            parts[-1] = public_name(parts[-1])
        if self.reused:
            parts.append(f"stored trace of {self.captured_at}")
        return " · ".join(part for part in parts if part)


def capture(deployment: Deployment, prompt: str, tokens: int, reuse: bool = False) -> Dump:
    """Trace one prefill and `tokens - 1` decode steps.

    With `reuse`, take the workspace's last trace of the same file, runner, device, prompt and
    settings, if it has one. That dump's `reused` is then true, and its label gives its time.
    """

    def build(folder: Path) -> Json:
        # No warm-up: its events would be mixed into the dump.
        dump = folder / DUMP_FILE
        with deployment.target.awake():
            deployment.generate(
                prompt, etdump=dump, show=True, max_new_tokens=tokens, ignore_eos=True
            )
        return {"time": now()}

    workspace, program = deployment.workspace, deployment.program
    inputs = {**deployment.origin, "run": _identity_of_run(deployment, prompt, tokens)}
    artifact = _last_trace(workspace, inputs) if reuse else None
    if not artifact:
        inputs["when"] = unique_name()
        artifact = workspace.make("profiles", program.backend, inputs, build)
    return Dump(
        path=artifact.folder / DUMP_FILE,
        origin=dict(deployment.origin),
        prefill_calls=math.ceil(program.count_prompt(prompt) / program.contents["tokens_per_call"]),
        captured_at=artifact.facts["time"],
        reused=artifact.reused,
    )


def _identity_of_run(deployment: Deployment, prompt: str, tokens: int) -> str:
    """A hash of what a trace depends on, beyond the deployment's `origin`."""
    described = deployment.target.describe()
    device = {name: value for name, value in described.items() if not name.startswith("free_")}
    return digest([deployment.program.sha256, device, deployment.cpu_threads, prompt, tokens])


def _last_trace(workspace: Workspace, inputs: Json) -> Artifact | None:
    for artifact in reversed(workspace.artifacts("profiles")):
        if inputs.items() <= artifact.record["inputs"].items() and not artifact.damaged_files():
            return artifact
    return None


def given(workspace: Workspace, path: str | Path) -> Dump:
    """A dump from elsewhere, which may be compressed as .xz."""
    path = Path(path).expanduser()

    def unpack(folder: Path) -> None:
        try:
            with lzma.open(path) as packed:
                (folder / DUMP_FILE).write_bytes(packed.read(MAX_DUMP_BYTES + 1))
        except (lzma.LZMAError, EOFError) as error:
            raise CookbookError(f"{shorten(path)} is not a whole .xz file.") from error

    if not path.is_file():
        raise CookbookError(f"There is no ETDump at {shorten(path)}. Check the path.")
    sha256 = file_sha256(path)
    recorded = {file_sha256(file): file.name for file in RECORDINGS.values()}
    if sha256 in recorded:
        origin = read_json_object(RECORDINGS_ORIGINS)[recorded[sha256]]
    else:
        origin = {"target": f"the dump {path.name}"}
    if path.suffix.lower() == ".xz":
        path = workspace.make("profiles", "given", {"file": sha256}, unpack).folder / DUMP_FILE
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
    except (CalledProcessError, JSONDecodeError, UnicodeDecodeError) as error:
        # The Inspector has flatc turn the dump into JSON. Other failures are not the file's.
        raise not_a_dump from error
    finally:
        logging.disable(logging.NOTSET)
