"""All that reaches into ExecuTorch's private modules. `pyproject.toml` pins its release."""

import ctypes
import importlib.util
import mmap
import struct
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple


@cache
def runtime() -> Any:
    """ExecuTorch's Python runtime, with Llama's kernels registered.

    It needs only torch's C++ libraries. The public wrappers also import torch and the compiler,
    which takes several times as long as a short answer.
    """
    ctypes.CDLL(_library("torch", "lib/libtorch_global_deps.*"), ctypes.RTLD_GLOBAL)
    ctypes.CDLL(_library("torch", "lib/libtorch_python.*"))
    from executorch.extension.pybindings import _C

    for kernels in ("kernels.quantized", "extension.llm.custom_ops"):
        ctypes.CDLL(_library(f"executorch.{kernels}", "*_aot_lib.*"))
    return _C


def llm_runner() -> Any:
    """The module of `TextLLMRunner`, without its package, which imports torch."""
    runtime()
    path = _library("executorch.extension.llm.runner", "_llm_runner.*.so")
    spec: Any = importlib.util.spec_from_file_location("_llm_runner", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _library(package: str, pattern: str) -> str:
    spec: Any = importlib.util.find_spec(package)
    (path,) = Path(spec.submodule_search_locations[0]).glob(pattern)
    return str(path)


def load_module(path: str, trace: bool) -> Any:
    """A loaded program, whose methods can be called. With `trace`, it records an ETDump."""
    return runtime()._load_for_executorch(path, enable_etdump=trace)


def use_threads(count: int) -> None:
    """Below 1 keeps the runtime's own choice."""
    if count > 0:
        runtime()._unsafe_reset_threadpool(count)


class _Operators:
    """A namespace of operators that is loaded when one is first asked for.

    Loading imports the compiler, which takes seconds. A graph that is never traced needs none.
    """

    def __init__(self, load: Callable[[], Any]) -> None:
        self._load = load

    def __getattr__(self, name: str) -> Any:
        return getattr(self._load(), name)


def edge_operators() -> Any:
    """The edge dialect's namespace, for a module to name without importing the compiler."""
    return _Operators(load_edge_operators)


def vulkan_operators() -> Any:
    """The Vulkan back end's own operators, for a module to name without importing the compiler."""
    return _Operators(load_vulkan_operators)


@cache
def load_edge_operators() -> Any:
    """The edge dialect's namespace, with the quantized operators registered in it."""
    import executorch.exir.passes._quant_patterns_and_replacements  # noqa: F401
    import torchao.quantization  # noqa: F401
    from executorch.exir.dialects._ops import ops

    return ops.edge


@cache
def load_vulkan_operators() -> Any:
    """The Vulkan back end's own operators, made quick to trace.

    To learn a result's shape, each of an export's twenty traces would otherwise run the whole
    reference implementation.
    """
    import executorch.backends.vulkan.custom_ops_lib  # noqa: F401
    import torch

    def linear(inputs: Any, weight: Any) -> Any:
        return inputs.new_empty(*inputs.shape[:-1], weight.shape[0])

    shapes = {
        "linear_q4gsw": lambda *given: linear(given[0], given[1]),
        "linear_dq8ca_q4gsw": lambda *given: linear(given[0], given[3]),
        "rms_norm": lambda *given: given[0].new_empty(given[0].shape),
        "apply_rotary_emb": lambda *given: tuple(t.new_empty(t.shape) for t in given[:2]),
    }
    for name, shape in shapes.items():
        torch.library.register_fake(f"et_vk::{name}", shape)
    return torch.ops.et_vk


def edge_config(preserved: list[Any]) -> Any:
    """As upstream's Llama exporter has it: quantized operators do not pass the verifier."""
    from executorch.exir import EdgeCompileConfig

    return EdgeCompileConfig(_check_ir_validity=False, _skip_dim_order=True, preserve_ops=preserved)


class Pte(NamedTuple):
    """A `.pte` file, as `read_pte` gives it."""

    program: Any  # upstream's dataclasses
    named_data: dict[str, memoryview]  # the delegates' weights; equal ones are one object
    shared_constants: set[int]  # the constant buffers whose bytes are also named data


def read_pte(path: Path) -> Pte:
    """Upstream's `deserialize_pte_binary`, except that the weights stay on disk."""
    from executorch.exir._serialize import _program

    with path.open("rb") as file:
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    header = _program._get_extended_header(mapped[:64])
    program = _program._flatbuffer_to_program(mapped[: header.program_size])
    data = memoryview(mapped)[header.segment_base_offset :]
    segments = [data[each.offset : each.offset + each.size] for each in program.segments]
    named_data = {entry.key: segments[entry.segment_index] for entry in program.named_data or []}
    shared = _shared_constants(program)
    program.named_data = []
    return Pte(_program._restore_segments(program, data).program, named_data, shared)


def _shared_constants(program: Any) -> set[int]:
    constants = program.constant_segment
    if not (constants and constants.offsets and program.named_data):
        return set()
    start = program.segments[constants.segment_index].offset
    size = program.segments[constants.segment_index].size
    named = {program.segments[entry.segment_index].offset for entry in program.named_data}
    offsets = enumerate(constants.offsets)
    return {index for index, offset in offsets if offset < size and start + offset in named}


class Extent(NamedTuple):
    """Where some bytes lie in a file."""

    start: int
    size: int

    @property
    def end(self) -> int:
        """The place after its last byte."""
        return self.start + self.size


class SegmentTable:
    """The list of a `.pte`'s segments, read and changed where it lies in the file's bytes.

    Upstream's readers and writers convert the whole program, which takes seconds.
    """

    def __init__(self, pte: mmap.mmap) -> None:
        from executorch.exir._serialize import _flatbuffer_program, _program
        from executorch.exir._serialize.generated.executorch_flatbuffer.Program import Program

        _flatbuffer_program._patch_generated_flatbuffer_aliases()
        self._pte = pte
        self._header = _program._get_extended_header(pte[:64])  # None if there are no segments
        self._program = program = Program.GetRootAs(pte)
        self._segments = [program.Segments(i) for i in range(program.SegmentsLength())]
        self._named = [program.NamedData(i) for i in range(program.NamedDataLength())]

    def segments(self) -> list[Extent]:
        """Each segment, by its index."""
        return [
            Extent(self._header.segment_base_offset + segment.Offset(), segment.Size())
            for segment in self._segments
        ]

    def named_data(self) -> set[int]:
        """The indices of the segments that hold the delegates' weights."""
        return {entry.SegmentIndex() for entry in self._named}

    def constants(self) -> list[Extent]:
        """Each tensor in the constant segment, with the padding that follows it."""
        if not self._segments:
            return []
        table = self._program.ConstantSegment()
        whole = self.segments()[table.SegmentIndex()]
        starts = [whole.start + table.Offsets(i) for i in range(table.OffsetsLength())]
        ends = [*starts[1:], whole.end]
        extents = [Extent(start, end - start) for start, end in zip(starts, ends, strict=True)]
        return [extent for extent in extents if extent.size]

    def move(self, places: list[Extent]) -> None:
        """Record a new place for each segment. The format wants them listed by their offsets."""
        base = self._header.segment_base_offset
        order = sorted(range(len(places)), key=lambda index: places[index].start)
        for segment, index in zip(self._segments, order, strict=True):
            self._set(segment, 0, "<Q", places[index].start - base)
            self._set(segment, 1, "<Q", places[index].size)

        new_index = {old: new for new, old in enumerate(order)}
        for entry in self._named:
            self._set(entry, 1, "<I", new_index[entry.SegmentIndex()])
        for number in range(self._program.MutableDataSegmentsLength()):
            mutable = self._program.MutableDataSegments(number)
            self._set(mutable, 0, "<I", new_index[mutable.SegmentIndex()])
        for blob in self._delegate_blobs():
            self._set(blob, 1, "<I", new_index[blob.Index()])

        self._header.segment_data_size = max(place.end for place in places) - base
        header = self._header.to_bytes()
        self._pte[8 : 8 + len(header)] = header

    def _delegate_blobs(self) -> list[Any]:
        from executorch.exir.schema import DataLocation

        program = self._program
        plans = [program.ExecutionPlan(i) for i in range(program.ExecutionPlanLength())]
        blobs = [p.Delegates(i).Processed() for p in plans for i in range(p.DelegatesLength())]
        return [blob for blob in blobs if blob.Location() == DataLocation.SEGMENT]

    def _set(self, record: Any, field: int, layout: str, value: int) -> None:
        """Overwrite a number in a flatbuffer's table. `field` is its position in the schema."""
        offset = record._tab.Offset(4 + 2 * field)
        if offset:
            struct.pack_into(layout, self._pte, record._tab.Pos + offset, value)
        else:
            assert value == 0, "A field that was 0 is not stored, and so cannot change."
