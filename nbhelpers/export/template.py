"""A traced file with its weights cut out, to be filled with another fine-tune's.

Which bytes are weights is found by their hashes, in the file that upstream wrote. If that file
holds any that the module's constants do not account for, it gives no template.
"""

import gzip
import hashlib
import json
import mmap
import re
import uuid
import zlib
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from nbhelpers._core.upstream import SegmentTable
from nbhelpers.export.constants import Constant, is_structural
from nbhelpers.export.pte_file import Contents
from nbhelpers.export.shared_bytes import sizes_before_padding

# Both back ends name their data by its hash, and XNNPACK's weight cache trusts that name across
# files. A flatbuffer ends a string with a zero.
SHA256 = re.compile(rb"[0-9a-f]{64}(?=\0)")


class Hole(NamedTuple):
    """A place where weights were cut out."""

    position: int  # in the template's `rest`
    sha256: str  # of what was there
    names: list[str]  # the constants that had those bytes. Upstream stores equal ones once


@dataclass(frozen=True)
class Template:
    """All of a file but its weights."""

    rest: bytes
    holes: list[Hole]  # in the file's order
    contents: Contents

    def fits(self, constants: Mapping[str, Constant]) -> bool:
        """Whether the same constants are equal to each other as in the file that was traced."""
        changes = {(hole.sha256, constants[n].sha256) for hole in self.holes for n in hole.names}
        before = {old for old, _ in changes}
        after = {new for _, new in changes}
        return len(before) == len(after) == len(changes)

    def fill(self, constants: Mapping[str, Constant], path: Path) -> None:
        """Write the file that tracing would give for these constants, which must fit."""
        fillings = [constants[hole.names[0]] for hole in self.holes]
        renamed = {
            hole.sha256.encode(): filling.sha256.encode()
            for hole, filling in zip(self.holes, fillings, strict=True)
        }
        rest = SHA256.sub(lambda found: renamed.get(found[0], found[0]), self.rest)
        with path.open("wb") as file:
            written = 0
            for hole, filling in zip(self.holes, fillings, strict=True):
                file.write(rest[written : hole.position])
                file.write(filling.data)
                written = hole.position
            file.write(rest[written:])

    def save(self, path: Path) -> None:
        """Store it whole or not at all, since another export may be reading or writing it."""
        head = json.dumps({"name": path.name, "holes": self.holes, "contents": self.contents})
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(f".{uuid.uuid4().hex}.partial")
        try:
            partial.write_bytes(gzip.compress(head.encode() + b"\n" + self.rest, compresslevel=1))
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def load(path: Path) -> Template | None:
    """The template that was saved at `path`. None if it is absent, or fails gzip's checksum."""
    try:
        line, rest = gzip.decompress(path.read_bytes()).split(b"\n", maxsplit=1)
        head = json.loads(line)
    except (OSError, EOFError, zlib.error, ValueError):
        return None
    if head["name"] != path.name:  # the name says what it is a template for
        return None
    return Template(rest, [Hole(*hole) for hole in head["holes"]], head["contents"])


def cut_out(path: Path, hashes: Mapping[str, str], contents: Contents) -> Template | None:
    """The template of a traced file. `hashes` has each constant's, by the constant's name."""
    names_by_hash = defaultdict(list)
    for name, sha256 in hashes.items():
        names_by_hash[sha256].append(name)
    rest, holes, copied = bytearray(), [], 0
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as pte:
        for start, sizes in sorted(_stored_tensors(SegmentTable(pte)).items()):
            file.seek(start)
            data = file.read(sizes[-1])  # through the mapping, all of the file would stay in memory
            if is_structural(data):
                continue
            known = [pair for pair in _hashes(data, sizes) if pair[1] in names_by_hash]
            if len(known) != 1:
                return None
            ((size, sha256),) = known
            rest += pte[copied:start]
            holes.append(Hole(len(rest), sha256, names_by_hash[sha256]))
            copied = start + size
        rest += pte[copied:]
    return Template(bytes(rest), holes, contents)


def _stored_tensors(table: SegmentTable) -> dict[int, range]:
    """The sizes that each tensor in a file may have, by where it starts."""
    tensors = {each.start: sizes_before_padding(each) for each in table.constants()}
    segments = table.segments()
    for index in table.named_data():
        named = segments[index]
        tensors[named.start] = range(named.size, named.size + 1)
    return tensors


def _hashes(data: bytes, sizes: range) -> list[tuple[int, str]]:
    """Each size, with the hash of that many of the first bytes."""
    running = hashlib.sha256(memoryview(data)[: sizes[0]])
    hashes = []
    for size in sizes:
        hashes.append((size, running.hexdigest()))
        running.update(data[size : size + 1])
    return hashes
