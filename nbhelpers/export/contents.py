"""What a `.pte` holds, read from the file itself. Runs in a worker."""

from collections import Counter
from pathlib import Path
from typing import Any

from executorch.backends.vulkan.serialization.vulkan_graph_serialize import (
    extract_vk_flatbuffer,
    flatbuffer_to_vk_graph,
)

from nbhelpers._core import CookbookError, Json, shorten, upstream
from nbhelpers.backends import BACKENDS, VULKAN
from nbhelpers.export.recipes import LINEARS, REST, TABLE

BACKEND_BY_ID = {backend.delegate_id: name for name, backend in BACKENDS.items()}


def read_contents(path: str | Path) -> Json:
    try:
        pte = upstream.read_pte(Path(path))
        plans = {plan.name: plan for plan in pte.program.execution_plan}
        forward = plans.pop("forward")
    except Exception as error:  # flatbuffers fail in many ways on bytes that are not theirs
        raise CookbookError(
            f"{shorten(path)} is not a whole .pte of a language model. Copy or export it again."
        ) from error
    calls = [instruction.instr_args for instruction in forward.chains[0].instructions]
    kernels = [(forward.operators[c.op_index], c.args) for c in calls if hasattr(c, "op_index")]
    graphs = vulkan_graphs(pte, forward)
    tokens, logits = (forward.values[i].val for i in (forward.inputs[0], forward.outputs[0]))
    sizes = _bytes_by_part(pte, forward, kernels, graphs)
    linears = [(g, call) for g in graphs for call in g.chain if "dq8ca" in call.name]
    widths = [graph.values[call.args[0]].value.dims[-1] for graph, call in linears]
    specs = [spec for delegate in forward.delegates for spec in delegate.compile_specs]
    return {
        "backends": sorted({BACKEND_BY_ID.get(d.id, d.id) for d in forward.delegates}),
        "metadata": {name: _constant(plan) for name, plan in plans.items()},
        "tokens_per_call": tokens.sizes[-1],
        "vocab_size": logits.sizes[-1],
        "partitions": len(forward.delegates),
        "gpu_operators": Counter(call.name for graph in graphs for call in graph.chain),
        "cpu_operators": Counter(f"{op.name}.{op.overload}".rstrip(".") for op, _ in kernels),
        "narrowest_gpu_layer": min(widths, default=None),
        "forces_fp16": any(spec.key == "force_fp16" and any(spec.value) for spec in specs),
        "bytes": {**sizes, REST: Path(path).stat().st_size - sum(sizes.values())},
    }


def vulkan_graphs(pte: Any, plan: Any) -> list[Any]:
    blobs = pte.program.backend_delegate_data
    return [
        flatbuffer_to_vk_graph(extract_vk_flatbuffer(bytes(blobs[delegate.processed.index].data)))
        for delegate in plan.delegates
        if delegate.id == VULKAN.delegate_id
    ]


def _constant(plan: Any) -> Any:
    """The value that a metadata method returns; None for anything but numbers."""
    returned = [plan.values[index].val for index in plan.outputs]
    values = [getattr(value, "int_val", getattr(value, "bool_val", None)) for value in returned]
    return values if plan.name == "get_eos_ids" or len(values) != 1 else values[0]


def _bytes_by_part(pte: Any, plan: Any, kernels: list[Any], graphs: list[Any]) -> dict[str, int]:
    sizes = {TABLE: 0, LINEARS: 0}
    for operator, arguments in kernels:
        if "embedding" in operator.name:
            buffers = {getattr(plan.values[i].val, "data_buffer_idx", 0) for i in arguments} - {0}
            sizes[TABLE] += sum(len(pte.program.constant_buffer[i].storage) for i in buffers)
    part_by_key = {}
    for graph in graphs:
        for call in graph.chain:
            part = TABLE if "embedding" in call.name else LINEARS if "linear" in call.name else REST
            for index in call.args:
                if (constant := getattr(graph.values[index].value, "constant_id", -1)) >= 0:
                    part_by_key[graph.constants[constant].named_key] = part
    # XNNPACK's data is all linear layers, but for a few kilobytes in each block.
    once = {id(data): (key, data) for key, data in pte.named_data.items()}
    for key, data in once.values():
        if (part := part_by_key.get(key, LINEARS)) in sizes:
            sizes[part] += len(data)
    return sizes
