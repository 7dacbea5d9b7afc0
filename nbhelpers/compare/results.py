"""Results: every raw sample with its origin, one JSON object a line, only ever appended to.

`pandas.read_json(path, lines=True, dtype=False)` reads the file. Each line has `format`.
"""

import json
import os
import uuid
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from datetime import UTC, datetime
from pathlib import Path

import pandas as pd

from nbhelpers._core.console import shorten
from nbhelpers._core.errors import CookbookError
from nbhelpers._core.locks import locked
from nbhelpers._core.textfile import read_text
from nbhelpers.workspace import Json, Workspace

FORMAT = 1
FILE_NAME = "results.jsonl"
MAX_FILE_BYTES = 10**9


def path_in(workspace: Workspace) -> Path:
    return workspace.root / FILE_NAME


def new_sample(**fields: object) -> Json:
    now = datetime.now(UTC).isoformat(timespec="seconds")
    return {"format": FORMAT, "id": uuid.uuid4().hex, "time": now, **fields}


def _writing(path: Path) -> AbstractContextManager[object]:
    return locked(path.parent / ".locks" / f"{path.name}.lock", path.name)


def append(path: Path, samples: Iterable[Json]) -> None:
    """When this returns, the samples are on the disk."""
    lines = "".join(json.dumps(sample, allow_nan=False) + "\n" for sample in samples).encode()
    with _writing(path), path.open("a+b") as file:
        file.seek(max(file.tell() - 1, 0))
        if file.read(1) not in (b"", b"\n"):
            file.seek(0)
            last_line = file.read().rpartition(b"\n")[2]
            if _parse(last_line.decode("utf-8-sig", "replace")) is None:
                file.truncate(file.tell() - len(last_line))  # a killed writer's half line
            else:
                file.write(b"\n")  # an editor's
        file.write(lines)
        file.flush()
        os.fsync(file.fileno())


def read(path: Path) -> list[Json]:
    """The samples in a results file, or in a workspace's."""
    path = path / FILE_NAME if path.is_dir() else path
    lines, samples = read_text(path, limit_bytes=MAX_FILE_BYTES).split("\n"), []
    for number, line in enumerate(lines, 1):
        sample = _parse(line)
        if sample and sample["format"] != FORMAT:
            raise CookbookError(
                f"{shorten(path)} has samples of format {sample['format']}, and this release "
                f"reads format {FORMAT}. Upgrade nbhelpers."
            )
        if sample:
            samples.append(sample)
        # The last line may be one that a killed writer did not finish.
        elif line.strip() and not (number == len(lines) and _could_be_cut(line)):
            raise CookbookError(
                f"Line {number} of {shorten(path)} is not a sample. Give a {FILE_NAME} as "
                "07_compare wrote it, or delete that line."
            )
    return samples


def load(*paths: Path) -> pd.DataFrame:
    """The samples of any number of files, each once."""
    samples = {sample["id"]: sample for path in paths for sample in read(path)}
    if not samples:
        raise CookbookError("There are no samples yet. Run 07_compare or a sweep first.")
    return pd.DataFrame(samples.values())


def merge(sources: Sequence[Path], destination: Path) -> int:
    """Add to `destination` the samples that it lacks, and return how many that was."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    offered = {sample["id"]: sample for source in sources for sample in read(source)}
    with _writing(destination):
        known = {sample["id"] for sample in read(destination)} if destination.exists() else set()
        new = [sample for name, sample in offered.items() if name not in known]
        append(destination, new)
    return len(new)


def to_csv(table: pd.DataFrame) -> str:
    """A spreadsheet would run a cell that starts like a formula, so such text gets a quote."""

    def as_text(value: object) -> object:
        risky = isinstance(value, str) and value.lstrip(" ").startswith(tuple("=+-@\t\r\n"))
        return f"'{value}" if risky else value

    return table.map(as_text).rename(columns=as_text).to_csv(index=False)


def to_markdown(table: pd.DataFrame) -> str:
    def as_text(value: object) -> str:
        if not isinstance(value, str):
            return (
                "" if pd.isna(value) else f"{value:.4g}" if isinstance(value, float) else str(value)
            )
        return "".join(f"\\{c}" if c in "\\`*_[]<>|&!$~" else c for c in " ".join(value.split()))

    return table.astype(object).map(as_text).to_markdown(index=False, disable_numparse=True) + "\n"


def _parse(line: str) -> Json | None:
    try:
        sample = json.loads(line)
    except (ValueError, RecursionError):
        return None
    whole = isinstance(sample, dict) and "format" in sample and isinstance(sample.get("id"), str)
    return sample if whole else None


def _could_be_cut(line: str) -> bool:
    start = '{"format": '
    return line.startswith(start) or start.startswith(line)
