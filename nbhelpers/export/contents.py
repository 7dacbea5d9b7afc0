"""What a `.pte` holds, read from the file itself. Runs in a worker."""

from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

from executorch.backends.vulkan.serialization.vulkan_graph_serialize import (
    extract_vk_flatbuffer,
    flatbuffer_to_vk_graph,
)

from nbhelpers._core import CookbookError, shorten, upstream
from nbhelpers.backends import BACKENDS, VULKAN
from nbhelpers.export.pte_file import Contents
from nbhelpers.export.sizes import LINEARS, REST, TABLE

BACKEND_BY_ID = {backend.delegate_id: name for name, backend in BACKENDS.items()}


class Kernel(NamedTuple):
    """One call of an operator that no back end took."""

    name: str
    arguments: list[int]  # indices into the method's values


class GpuLinear(NamedTuple):
    """A Vulkan layer that rounds its inputs to 8 bits in a prefill."""

    inputs: int
    outputs: int
    group_size: int
    sees_one_token: bool


def read_contents(path: str | Path) -> Contents:
    """Describe the language model in a `.pte`, whoever exported it."""
    try:
        pte = upstream.read_pte(Path(path))
        methods = {plan.name: plan for plan in pte.program.execution_plan}
        forward = methods.pop("forward")
    except Exception as error:  # flatbuffers fail in many ways on bytes that are not theirs
        raise CookbookError(
            f"{shorten(path)} is not a whole .pte of a language model. Copy or export it again."
        ) from error
    tokens = forward.values[forward.inputs[0]].val
    logits = forward.values[forward.outputs[0]].val
    kernels = _kernels(forward)
    graphs = vulkan_graphs(pte, forward)
    linears = _gpu_linears(graphs)
    in_prefill = [linear for linear in linears if not linear.sees_one_token]
    specs = [spec for delegate in forward.delegates for spec in delegate.compile_specs]
    sizes = _bytes_by_part(pte, forward, kernels, graphs)
    sizes[REST] = Path(path).stat().st_size - sum(sizes.values())
    return Contents(
        backends=sorted({BACKEND_BY_ID.get(each.id, each.id) for each in forward.delegates}),
        metadata={name: _returned_value(method) for name, method in methods.items()},
        tokens_per_call=tokens.sizes[-1],
        vocab_size=logits.sizes[-1],
        partitions=len(forward.delegates),
        gpu_operators=Counter(call.name for graph in graphs for call in graph.chain),
        cpu_operators=Counter(kernel.name for kernel in kernels),
        narrowest_gpu_layer=min((linear.inputs for linear in linears), default=None),
        widest_gpu_layer=max((linear.outputs for linear in in_prefill), default=None),
        gpu_group_sizes=sorted({linear.group_size for linear in linears}),
        forces_fp16=any(spec.key == "force_fp16" and any(spec.value) for spec in specs),
        bytes=sizes,
    )


def vulkan_graphs(pte: upstream.Pte, method: Any) -> list[Any]:
    """The graph of each of a method's Vulkan partitions, as upstream's dataclasses."""
    graphs = []
    for delegate in method.delegates:
        if delegate.id == VULKAN.delegate_id:
            blob = pte.program.backend_delegate_data[delegate.processed.index].data
            graphs.append(flatbuffer_to_vk_graph(extract_vk_flatbuffer(bytes(blob))))
    return graphs


def _kernels(method: Any) -> list[Kernel]:
    kernels = []
    for instruction in method.chains[0].instructions:
        call = instruction.instr_args
        if hasattr(call, "op_index"):
            operator = method.operators[call.op_index]
            kernels.append(Kernel(f"{operator.name}.{operator.overload}".rstrip("."), call.args))
    return kernels


def _gpu_linears(graphs: list[Any]) -> list[GpuLinear]:
    linears = []
    for graph in graphs:
        for call in graph.chain:
            if "dq8ca" in call.name:
                inputs, *_, group_size, _bias, outputs = (graph.values[i].value for i in call.args)
                linear = GpuLinear(
                    inputs=inputs.dims[-1],
                    outputs=outputs.dims[-1],
                    group_size=group_size.int_val,
                    sees_one_token=inputs.dims[-2] == 1,
                )
                linears.append(linear)
    return linears


def _returned_value(method: Any) -> Any:
    """What a metadata method returns: a number or a list of them, with None for anything else."""
    returned = [method.values[index].val for index in method.outputs]
    values = [getattr(value, "int_val", getattr(value, "bool_val", None)) for value in returned]
    is_list = method.name == "get_eos_ids" or len(values) != 1
    return values if is_list else values[0]


def _bytes_by_part(
    pte: upstream.Pte, method: Any, kernels: list[Kernel], graphs: list[Any]
) -> dict[str, int]:
    sizes = {TABLE: 0, LINEARS: 0}
    for kernel in kernels:
        if "embedding" in kernel.name:
            values = [method.values[index].val for index in kernel.arguments]
            buffers = {getattr(value, "data_buffer_idx", 0) for value in values} - {0}
            buffers -= pte.shared_constants  # which count below, with the layer that shares them
            sizes[TABLE] += sum(len(pte.program.constant_buffer[i].storage) for i in buffers)

    part_by_key = _parts_of_gpu_constants(graphs)
    stored_once = {id(data): (key, data) for key, data in pte.named_data.items()}
    for key, data in stored_once.values():
        # XNNPACK's data is all linear layers, but for a few kilobytes in each block.
        part = part_by_key.get(key, LINEARS)
        if part != REST:
            sizes[part] += len(data)
    return sizes


def _parts_of_gpu_constants(graphs: list[Any]) -> dict[str, str]:
    """The part of the model that each constant belongs to, by the last operator that reads it."""
    part_by_key = {}
    for graph in graphs:
        for call in graph.chain:
            for index in call.args:
                constant = getattr(graph.values[index].value, "constant_id", -1)
                if constant >= 0:
                    part_by_key[graph.constants[constant].named_key] = _part_of(call.name)
    return part_by_key


def _part_of(operator: str) -> str:
    if "embedding" in operator:
        return TABLE
    return LINEARS if "linear" in operator else REST
