"""The workspace: a folder of finished artifacts, each with a record of what it was made from."""

import hashlib
import json
import os
import re
import shutil
import uuid
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from datetime import datetime
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from nbhelpers._core import worker
from nbhelpers._core.console import shorten, size_text
from nbhelpers._core.errors import CookbookError
from nbhelpers._core.locks import locked

FORMAT = 1
RECORD = "record.json"
Json = dict[str, Any]


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def remembered_sha256(path: Path) -> str:
    """`file_sha256`, read again only when the file has changed."""
    return _sha256_as_of(path, path.stat().st_ctime_ns)


@cache
def _sha256_as_of(path: Path, _changed_at: int) -> str:
    return file_sha256(path)


def digest(value: object) -> str:
    """A hash of anything that JSON can hold, whatever the order of its keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def tool_versions(*packages: str) -> dict[str, str]:
    """Releases without build tags: torch 2.14.1+cpu makes the same files as torch 2.14.1."""
    return {package: version(package).partition("+")[0] for package in packages}


def safe_name(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9._-]+", "-", text).strip("-.")[:60] or "unnamed"


def unique_name() -> str:
    """A name that sorts by time and that no other process picks."""
    return f"{datetime.now():%Y%m%d-%H%M%S}-{uuid.uuid4().hex[:6]}"


def write_atomically(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    partial.write_text(text, encoding="utf-8")
    partial.replace(path)


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    write_atomically(path, json.dumps({"format": FORMAT, **content}, indent=1) + "\n")


def read_json(path: Path) -> Json:
    try:
        content: Json = json.loads(path.read_bytes())
    except ValueError as error:
        raise CookbookError(f"{shorten(path)} is damaged. Delete it and run again.") from error
    if content.get("format") != FORMAT:
        raise CookbookError(
            f"{shorten(path)} has format {content.get('format')}, and this release reads "
            f"format {FORMAT}. Upgrade nbhelpers, or use another workspace."
        )
    return content


def require_disk(folder: Path, needed_bytes: float, purpose: str) -> None:
    free = shutil.disk_usage(folder).free
    if free < needed_bytes:
        raise CookbookError(
            f"{purpose} needs {size_text(needed_bytes)} of disk, and {shorten(folder)} has "
            f"{size_text(free)} free. Free some, or put the workspace on another disk."
        )


@dataclass(frozen=True)
class Artifact:
    """A finished folder. Its record holds `inputs`, `facts`, and each file's size and hash."""

    folder: Path
    record: Json
    reused: bool = True

    @property
    def facts(self) -> Json:
        return self.record["facts"]

    @property
    def content_id(self) -> str:
        """What an artifact made from this one lists among its inputs."""
        return digest(self.record["files"])

    def sha256(self, name: str) -> str:
        return self.record["files"][name]["sha256"]

    def damaged_files(self, by_content: bool = True) -> list[str]:
        """Files that differ from their record. If not `by_content`, only touched ones are read."""
        recorded_at = -1 if by_content else (self.folder / RECORD).stat().st_mtime_ns
        return [
            name
            for name, recorded in self.record["files"].items()
            if not (path := self.folder / name).is_file()
            or (status := path.stat()).st_size != recorded["bytes"]
            or (status.st_mtime_ns > recorded_at and remembered_sha256(path) != recorded["sha256"])
        ]

    def verify(self) -> None:
        """Call this before a file is run, trusted or handed on. Damage can keep a time stamp."""
        if damaged := self.damaged_files():
            raise CookbookError(
                f"{shorten(self.folder / damaged[0])} is damaged: its content is not what was "
                "written. Run the notebooks again from 01_setup, and it will be made anew."
            )


class Workspace:
    def __init__(self, root: str | Path) -> None:
        self.root = Path(root).expanduser().resolve()
        try:
            self.root.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise CookbookError(
                f"Cannot use {root} as the workspace: {error.strerror}. Choose a folder that "
                "you can write to."
            ) from error

    def relative(self, path: Path) -> str:
        return path.relative_to(self.root).as_posix()

    def lock(self, name: str) -> AbstractContextManager[None]:
        return locked(self.root / ".locks" / f"{name}.lock", name)

    def new_log(self, label: str) -> Path:
        (self.root / "logs").mkdir(exist_ok=True)
        return self.root / "logs" / f"{unique_name()}-{safe_name(label)}.log"

    def in_worker(self, label: str, job: worker.Job, **options: Any) -> Json:
        """`worker.call`, with its log in this workspace."""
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
        found = (self._whole(folder) for folder in sorted((self.root / kind).glob("[!.]*")))
        return [artifact for artifact in found if artifact]

    def make(
        self, kind: str, label: str, inputs: Json, build: Callable[[Path], Json | None]
    ) -> Artifact:
        """The artifact made from `inputs`, built now unless it is already whole.

        `inputs` holds content hashes, options and tool versions, never paths. `build` fills
        an empty folder and may return facts to keep in the record.
        """
        folder = self.root / kind / f"{safe_name(label)}-{digest(inputs)[:12]}"
        with self.lock(f"{kind}-{folder.name}"):
            if (artifact := self._whole(folder)) and not artifact.damaged_files():
                return artifact
            partial = folder.with_name(f".{folder.name}.partial")
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir(parents=True)
            try:
                facts = build(partial) or {}
                files = _describe_files(partial)
                write_json(partial / RECORD, {"inputs": inputs, "facts": facts, "files": files})
                shutil.rmtree(folder, ignore_errors=True)
                partial.rename(folder)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
            return Artifact(folder, read_json(folder / RECORD), reused=False)

    @staticmethod
    def _whole(folder: Path) -> Artifact | None:
        if not (folder / RECORD).is_file():
            return None
        artifact = Artifact(folder, read_json(folder / RECORD))
        return None if artifact.damaged_files(by_content=False) else artifact


def _describe_files(folder: Path) -> Json:
    files = {}
    for path in sorted(path for path in folder.rglob("*") if path.is_file()):
        with path.open("rb") as file:
            os.fsync(file.fileno())  # or a power cut could leave the rename without the data
        name = path.relative_to(folder).as_posix()
        files[name] = {"bytes": path.stat().st_size, "sha256": file_sha256(path)}
    return files
