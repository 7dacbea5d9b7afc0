"""The workspace: a folder of finished artifacts, each with a record of what it was made from."""

import hashlib
import json
import os
import re
import shutil
import uuid
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypedDict, cast

from nbhelpers import older_formats
from nbhelpers._core import CookbookError, Json, host_cores, locked, shorten, size_text, worker

FORMAT = 1
RECORD = "record.json"
TOOLS = ("nbhelpers", "executorch", "torch", "torchao")
Build = Callable[[Path], Json | None]
_known_hashes: dict[tuple[Path, int], str] = {}  # by a file's path, and the time of its last change


class FileEntry(TypedDict):
    """A file, as a record or a manifest lists it."""

    bytes: int
    sha256: str


class Record(TypedDict):
    """An artifact's `record.json`."""

    inputs: Json  # what it was made from: content hashes, options and tool versions
    facts: Json  # what was learnt in making it
    files: dict[str, FileEntry]  # by their paths within the artifact


def file_sha256(path: Path) -> str:
    """Read again only when the file has changed."""
    state = _state_of(path)
    if state not in _known_hashes:
        with path.open("rb") as file:
            _known_hashes[state] = hashlib.file_digest(file, "sha256").hexdigest()
    return _known_hashes[state]


def _state_of(path: Path) -> tuple[Path, int]:
    return path.resolve(), path.stat().st_ctime_ns


def _remember_hashes(folder: Path, files: Mapping[str, FileEntry]) -> None:
    """Files that were hashed just now, before their folder was renamed, need not be read again."""
    for name, entry in files.items():
        # A small one could be made and changed within one tick of the file system's clock.
        if entry["bytes"] > 50_000_000:
            _known_hashes[_state_of(folder / name)] = entry["sha256"]


def digest(value: object) -> str:
    """A hash of anything that JSON can hold, whatever the order of its keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def tool_versions(*packages: str) -> dict[str, str]:
    """Releases without build tags: torch 2.14.1+cpu makes the same files as torch 2.14.1."""
    return {package: version(package).partition("+")[0] for package in packages}


def safe_name(text: str) -> str:
    """`text`, cut down to what any file system and shell takes as a file's name."""
    return re.sub(r"[^A-Za-z0-9._-]+", "-", text).strip("-.")[:60] or "unnamed"


def now() -> str:
    """The time in UTC, as records have it."""
    return datetime.now(UTC).isoformat(timespec="seconds")


def unique_name() -> str:
    """A name that sorts by time and that no other process picks."""
    return f"{datetime.now():%Y%m%d-%H%M%S}-{uuid.uuid4().hex[:6]}"


def write_atomically(path: Path, text: str) -> None:
    """A reader finds the old text or the new, and never a part of one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    try:
        partial.write_text(text, encoding="utf-8")
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def json_text(content: Mapping[str, Any]) -> str:
    """`content` as it is stored: JSON, with the number of its format."""
    return json.dumps({"format": FORMAT, **content}, indent=1) + "\n"


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    """Store a record, a note or a manifest."""
    write_atomically(path, json_text(content))


def read_json(path: Path) -> Json:
    """What `write_json` stored, if this release can read its format."""
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise CookbookError(f"{shorten(path)} is damaged. Delete it and run again.") from error
    if not isinstance(content, dict) or "format" not in content:
        raise CookbookError(
            f"{shorten(path)} was not written by nbhelpers, and is in its way. Move it, or give "
            "the workspace a folder of its own."
        )
    if content["format"] != FORMAT:
        raise CookbookError(
            f"{shorten(path)} has format {content['format']}, and this release reads "
            f"format {FORMAT}. Upgrade nbhelpers, or use another workspace."
        )
    return content


def require_disk(folder: Path, needed_bytes: float, purpose: str) -> None:
    """Raise if the disk of `folder` has too little room for `purpose`."""
    free = shutil.disk_usage(folder).free
    if free < needed_bytes:
        raise CookbookError(
            f"{purpose} needs {size_text(needed_bytes)} of disk, and {shorten(folder)} has "
            f"{size_text(free)} free. Free some, or put the workspace on another disk."
        )


class Artifact:
    """A finished folder. Its record holds `inputs`, `facts`, and each file's size and hash."""

    def __init__(self, folder: Path, reused: bool = True) -> None:
        self.folder, self.reused = folder, reused
        kind = folder.parent.name
        self.place = f"{kind}/{folder.name}"  # how notes and other records name it
        self.record = cast(Record, older_formats.record(kind, read_json(folder / RECORD)))
        self.facts: Json = self.record["facts"]
        self.content_id = digest(self.record["files"])  # for the inputs of what is made from it

    def sha256(self, name: str) -> str:
        """The recorded hash of one of its files."""
        return self.record["files"][name]["sha256"]

    def damaged_files(self, by_content: bool = True) -> list[str]:
        """Files that differ from their record. If not `by_content`, only touched ones are read."""
        recorded_at = (self.folder / RECORD).stat().st_mtime_ns
        damaged = []
        for name, recorded in self.record["files"].items():
            path = self.folder / name
            if not path.is_file() or path.stat().st_size != recorded["bytes"]:
                damaged.append(name)
                continue
            must_read = by_content or path.stat().st_mtime_ns > recorded_at
            if must_read and file_sha256(path) != recorded["sha256"]:
                damaged.append(name)
        return damaged

    def verify(self) -> None:
        """Call this before a file is run, trusted or handed on. Damage can keep a time stamp."""
        if damaged := self.damaged_files():
            raise CookbookError(
                f"{shorten(self.folder / damaged[0])} is damaged: its content is not what was "
                "written. Run the notebooks again from 01_setup, and it will be made anew."
            )


class Workspace:
    """A folder that notebooks share: artifacts, notes, logs and results. Made if it is absent."""

    def __init__(self, root: str | Path) -> None:
        self.root = Path(root).expanduser().resolve()
        try:
            self.root.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            problem = f"Cannot use {root} as the workspace: {error.strerror}."
            raise CookbookError(f"{problem} Choose a folder that you can write to.") from error

    def relative(self, path: Path) -> str:
        """How a note names `path`, so that the workspace can be moved."""
        return path.relative_to(self.root).as_posix()

    def lock(self, name: str) -> AbstractContextManager[None]:
        """Keep other processes from the work called `name`, and wait for any that is at it."""
        return locked(self.root / ".locks" / f"{name}.lock", name)

    def new_log(self, label: str) -> Path:
        """A path under `logs/` that is not in use."""
        (self.root / "logs").mkdir(exist_ok=True)
        return self.root / "logs" / f"{unique_name()}-{safe_name(label)}.log"

    def in_worker(self, label: str, job: Callable[[], Json | None], **options: Any) -> Json:
        """Run `job` in a process of its own, under a progress bar, and return its result."""
        return worker.call(label, job, self.new_log(label), **options)

    def open(self, relative_folder: str) -> Artifact:
        """The artifact that a step's note points to."""
        if artifact := self._whole(self.root / relative_folder):
            return artifact
        raise CookbookError(
            f"{relative_folder} is missing from the workspace or damaged. "
            "Run the notebooks again from 01_setup: whatever is whole will be reused."
        )

    def artifacts(self, kind: str) -> list[Artifact]:
        """The whole ones, oldest first."""
        folders = sorted((self.root / kind).glob("[!.]*"), key=os.path.getmtime)
        return [artifact for folder in folders if (artifact := self._whole(folder))]

    def make(self, kind: str, name: str, inputs: Json, build: Build) -> Artifact:
        """The artifact made from `inputs`, built now unless it is already whole.

        `inputs` holds content hashes, options and tool versions, never paths. `build` fills
        an empty folder and may return facts to keep in the record.
        """
        folder = self.root / kind / f"{safe_name(name)}-{digest(inputs)[:12]}"
        with self.lock(f"{kind}-{folder.name}"):
            artifact = self._whole(folder)
            if artifact and not artifact.damaged_files():
                return artifact
            partial = folder.with_name(f".{folder.name}.partial")
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir(parents=True)
            try:
                facts = build(partial) or {}
                paths = sorted(path for path in partial.rglob("*") if path.is_file())
                for path in paths:
                    with path.open("rb") as file:
                        os.fsync(file)  # or a power cut could leave the rename without the data
                files = {path.relative_to(partial).as_posix(): describe(path) for path in paths}
                write_json(partial / RECORD, Record(inputs=inputs, facts=facts, files=files))
                shutil.rmtree(folder, ignore_errors=True)
                partial.rename(folder)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
            _remember_hashes(folder, files)
            return Artifact(folder, reused=False)

    def compute(
        self, kind: str, name: str, inputs: Json, label: str, job: Build, **options: Any
    ) -> Artifact:
        """`make` for heavy work: in a worker, and never while this computer is being timed."""

        def build(folder: Path) -> Json:
            with host_cores(shared=True):
                return self.in_worker(label, lambda: job(folder), **options)

        return self.make(kind, name, {"tools": tool_versions(*TOOLS), **inputs}, build)

    @staticmethod
    def _whole(folder: Path) -> Artifact | None:
        artifact = Artifact(folder) if (folder / RECORD).is_file() else None
        return artifact if artifact and not artifact.damaged_files(by_content=False) else None


def describe(path: Path) -> FileEntry:
    """A file's entry in a record or a manifest."""
    return FileEntry(bytes=path.stat().st_size, sha256=file_sha256(path))
