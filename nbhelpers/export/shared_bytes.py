"""Store once the bytes that both a delegate and one of the runtime's own kernels read.

A tied model's embedding table can be its output layer's weights. Upstream stores the first in the
constant segment, and the second as named data, in a segment of its own. But a segment is only an
offset and a size, and the runtime loads each by itself. So one may lie inside another.
"""

import mmap
import os
from pathlib import Path

from nbhelpers._core.upstream import Extent, SegmentTable

SEGMENT_ALIGNMENT = 128  # upstream's
TENSOR_ALIGNMENT = 16  # of each constant, and all that XNNPACK and Vulkan ask of named data
SMALLEST_SHARED = 1024  # a smaller blob saves nothing worth having


def store_equal_bytes_once(path: Path) -> None:
    """Point named data that equals a constant at that constant, and close the gap in the file."""
    with path.open("r+b") as file, mmap.mmap(file.fileno(), 0) as pte:
        table = SegmentTable(pte)
        twins = _equal_constants(pte, table)
        if not twins:
            return
        segments = table.segments()
        end = segments[0].start
        places = []
        for index, segment in enumerate(segments):
            if index in twins:
                places.append(twins[index])
                continue
            padding = -end % SEGMENT_ALIGNMENT
            place = Extent(end + padding, segment.size)
            pte[end : place.start] = bytes(padding)
            pte.move(place.start, segment.start, segment.size)
            places.append(place)
            end = place.end
        table.move(places)
    os.truncate(path, end)


def sizes_before_padding(constant: Extent) -> range:
    """The sizes that a tensor may have, if it fills this place in the constant segment."""
    return range(constant.size - TENSOR_ALIGNMENT + 1, constant.size + 1)


def _equal_constants(pte: mmap.mmap, table: SegmentTable) -> dict[int, Extent]:
    """Where a constant has the bytes of a segment of named data, by that segment's index."""
    segments = table.segments()
    named = sorted(table.named_data())
    twins = {}
    for constant in table.constants():
        if constant.size < SMALLEST_SHARED:
            continue
        sizes = sizes_before_padding(constant)
        for index in named:
            segment = segments[index]
            twin = Extent(constant.start, segment.size)
            if segment.size in sizes and _are_equal(pte, segment, twin):
                twins[index] = twin
                break  # XNNPACK's weight cache tells named data apart by its address
    return twins


def _are_equal(pte: mmap.mmap, one: Extent, other: Extent) -> bool:
    return pte[one.start : one.end] == pte[other.start : other.end]
