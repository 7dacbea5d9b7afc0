"""From quantized weights to a `.pte`: trace, convert, delegate, write. Runs in a worker."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import executorch.extension.llm.custom_ops.custom_ops
import executorch.kernels.quantized  # noqa: F401  (the embedding's out variant)
import torch
from executorch.exir import ExecutorchBackendConfig, to_edge
from executorch.exir.backend.canonical_partitioners.all_node_partitioner import AllNodePartitioner
from executorch.exir.passes import MemoryPlanningPass
from executorch.exir.passes.sym_shape_eval_pass import ConstraintBasedSymShapeEvalPass
from executorch.extension.llm.export.export_passes import RemoveRedundantTransposes
from executorch.extension.llm.export.partitioner_lib import get_vulkan_partitioner
from safetensors.torch import load_file
from torch import nn

from nbhelpers._core import CookbookError, Json, advance, upstream
from nbhelpers.backends import VULKAN, XNNPACK
from nbhelpers.export.contents import read_contents
from nbhelpers.export.cpu_graph import ExactCpuGraph, TunedCpuGraph
from nbhelpers.export.layers import EDGE, linear_nodes, spelled_out
from nbhelpers.export.recipes import Options
from nbhelpers.export.traced import Traced
from nbhelpers.model.shape import Shape
from nbhelpers.model.transformer import Weights

# How a back end takes the model: what is traced, the opaque operator in that, what spells it out,
# and the partitioner that claims the result.
Route = tuple[nn.Module, Any, Callable[[Any], Any], Any]


def _for_vulkan(shape: Shape, stored: Weights, options: Options) -> Route:
    partitioner = get_vulkan_partitioner("fp32", enable_dynamic_shape=True, force_fp16=options.fp16)
    if options.gpu_graph == "upstream":
        from nbhelpers.export.upstream_graph import upstream_llama

        model = upstream_llama(shape, stored, options)
        return model, EDGE.nbhelpers.linear, partial(linear_nodes, flatten=True), partitioner
    from nbhelpers.export.gpu_graph import GpuGraph, input_scale_nodes

    # Its own partitioner takes the quantized operators only when it has matched them itself.
    whole = AllNodePartitioner(*partitioner.delegation_spec)
    return GpuGraph(shape, stored, options), EDGE.nbhelpers.input_scales, input_scale_nodes, whole


def _for_xnnpack(shape: Shape, stored: Weights, options: Options) -> Route:
    graph = TunedCpuGraph if options.cpu_graph == "tuned" else ExactCpuGraph
    partitioner = upstream.xnnpack_partitioner()
    return graph(shape, stored, options), EDGE.nbhelpers.linear, linear_nodes, partitioner


ROUTES = {VULKAN.name: _for_vulkan, XNNPACK.name: _for_xnnpack}


def write_pte(
    shape: Shape, options: Options, backend: str, weights: Path, token_metadata: Json, path: Path
) -> Json:
    advance(0.05, "tracing the model")
    route, chunk = ROUTES[backend](shape, load_file(weights), options), options.chunk(backend)
    _lower(route, chunk, _metadata(shape, options, chunk) | token_metadata, path)
    del route
    advance(0.97, "reading the file back")
    contents = read_contents(path)
    if stray := [n for n in contents["cpu_operators"] if "linear" in n or "quantize_" in n]:
        raise CookbookError(
            f"{backend} did not take {', '.join(stray)}, so this file would be slow or would not "
            "run. Try the default quantization and group size."
        )
    return contents


def _lower(route: Route, chunk: int, metadata: Json, path: Path) -> None:
    model, opaque, rewrite, partitioner = route
    example = (torch.tensor([[2, 3, 4]]), {"input_pos": torch.tensor([0])})
    variable = ({1: torch.export.Dim("token_dim", max=chunk)}, {"input_pos": None})
    with torch.no_grad():
        program = torch.export.export(model, example, dynamic_shapes=variable)
        RemoveRedundantTransposes()(program.graph_module)
        advance(0.15, "converting to the edge dialect")
        config = upstream.edge_config([torch.ops.aten.linear.default])
        edge = to_edge(program, constant_methods=metadata, compile_config=config)
        advance(0.35, "delegating")
        edge = edge.transform([lambda module: spelled_out(opaque, rewrite, module)])
        edge = edge.to_backend(partitioner)
    advance(0.8, "planning memory and writing")
    layout = ExecutorchBackendConfig(
        # This drops the attention masks that upstream's model has and never uses.
        do_quant_fusion_and_const_prop=not isinstance(model, Traced),
        memory_planning_pass=MemoryPlanningPass(alloc_graph_input=False),
        sym_shape_eval_pass=ConstraintBasedSymShapeEvalPass(),
    )
    with path.open("wb") as file:
        edge.to_executorch(layout).write_to_file(file)


def _metadata(shape: Shape, options: Options, chunk: int) -> Json:
    return {
        # Upstream declares one token more than its graph takes, so its long prompts fail.
        "get_max_seq_len": chunk,
        "get_max_context_len": options.context_length,
        "get_n_layers": shape.n_layers,
        "get_vocab_size": shape.vocab_size,
        "use_kv_cache": True,
        "use_sdpa_with_kv_cache": True,
        "enable_dynamic_shape": True,
        **({"fp16_is_safe": True} if options.fp16 else {}),  # for `adopt`: the weights are rotated
    }
