"""From quantized weights to a `.pte`: trace, convert, delegate, write. Runs in a worker."""

from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import executorch.extension.llm.custom_ops.custom_ops
import executorch.kernels.quantized  # noqa: F401  (the embedding's out variant)
import torch
from executorch.backends.xnnpack.partition.config import xnnpack_config
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import EdgeProgramManager, ExecutorchBackendConfig, to_edge
from executorch.exir.backend.canonical_partitioners.all_node_partitioner import AllNodePartitioner
from executorch.exir.backend.compile_spec_schema import CompileSpec
from executorch.exir.lowered_backend_module import (
    LoweredBackendModule,
    get_lowered_backend_modules,
)
from executorch.exir.passes import MemoryPlanningPass
from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass
from executorch.exir.passes.sym_shape_eval_pass import ConstraintBasedSymShapeEvalPass
from executorch.extension.llm.export.export_passes import RemoveRedundantTransposes
from executorch.extension.llm.export.partitioner_lib import get_vulkan_partitioner
from safetensors.torch import load_file
from torch import Tensor, nn

from nbhelpers._core import CookbookError, advance, upstream
from nbhelpers._core.quick_passes import without_repeated_work
from nbhelpers.backends import VULKAN, XNNPACK
from nbhelpers.export import json_mask, prompt_cache
from nbhelpers.export.contents import read_contents
from nbhelpers.export.graph import Call, Graph
from nbhelpers.export.layers import EDGE, spell_out, spell_out_linear
from nbhelpers.export.modules import Metadata, graph_for, is_upstreams_llama, metadata_for, wrapped
from nbhelpers.export.options import Options
from nbhelpers.export.pte_file import Contents
from nbhelpers.export.recipes import require_supported
from nbhelpers.export.shared_bytes import store_equal_bytes_once
from nbhelpers.model.answer_mask import MaskTable
from nbhelpers.model.shape import Shape
from nbhelpers.model.transformer import Weights


@torch.no_grad()
def write_pte(
    shape: Shape,
    options: Options,
    backend: str,
    weights_path: Path,
    token_metadata: Metadata,
    path: Path,
    mask: MaskTable | None = None,
) -> Contents:
    """Write one back end's file to `path`, and return what it is then found to hold.

    `mask` is the table of the options' `json_schema`.
    """
    require_supported(options, backend)
    assert (mask is not None) == bool(options.json_schema)
    advance(0.05, "tracing the model")
    metadata = metadata_for(shape, options, backend, token_metadata)
    with without_repeated_work():
        edge = _lower(shape, load_file(weights_path), options, backend, metadata, mask)
        # Folding drops the attention masks that upstream's model has and never uses.
        save(edge, path, folds_constants=is_upstreams_llama(options, backend))
        del edge

    advance(0.97, "reading the file back")
    contents = read_contents(path)
    _require_delegated_linears(contents, backend)
    return contents


def _lower(
    shape: Shape,
    weights: Weights,
    options: Options,
    backend: str,
    metadata: Metadata,
    mask: MaskTable | None,
) -> EdgeProgramManager:
    if is_upstreams_llama(options, backend):
        return _lower_upstreams_llama(shape, weights, options, metadata)
    return LOWERINGS[backend](graph_for(shape, weights, options, backend), metadata, mask)


def _vulkan_partitioner(options: Options) -> Any:
    return get_vulkan_partitioner("fp32", enable_dynamic_shape=True, force_fp16=options.fp16)


def _lower_upstreams_llama(
    shape: Shape, weights: Weights, options: Options, metadata: Metadata
) -> EdgeProgramManager:
    from nbhelpers.export.upstream_graph import upstream_llama

    partitioner = _vulkan_partitioner(options)
    edge = trace(upstream_llama(shape, weights, options), options.chunk(VULKAN.name), metadata)
    rewrite = partial(spell_out_linear, flatten=True)
    return _spell_out(edge, EDGE.nbhelpers.linear, rewrite).to_backend(partitioner)


def _lower_for_vulkan(
    graph: Graph, metadata: Metadata, mask: MaskTable | None
) -> EdgeProgramManager:
    from nbhelpers.export.gpu_graph import spell_out_input_scales

    options = graph.options
    chunk = options.chunk(VULKAN.name)
    partitioner = _vulkan_partitioner(options)
    upstream.load_vulkan_operators()  # now, and not while the tracer makes every tensor fake
    edge = trace(graph, chunk, metadata)
    edge = _spell_out(edge, EDGE.nbhelpers.input_scales, spell_out_input_scales)
    # Its own partitioner takes the quantized operators only when it has matched them itself.
    edge = edge.to_backend(AllNodePartitioner(*partitioner.delegation_spec))
    if not options.prompt_cache and mask is None:
        return edge
    # The GPU has one partition for the whole model, and the CPU runs the rest around it.
    delegated = _Delegated(edge, graph.shape.vocab_size, chunk)
    return trace(wrapped(delegated, options, chunk, mask), chunk, metadata)


class _Delegated(nn.Module):
    """A model that one partition holds whole, to be called from another graph."""

    def __init__(self, edge: EdgeProgramManager, vocab_size: int, chunk: int) -> None:
        super().__init__()
        (lowered,) = get_lowered_backend_modules(edge.exported_program().graph_module)
        # Each trace runs a partition's graph to learn the size of its result. Ours is slow to
        # trace, and needs a count of tokens that is known. So the tracer gets an outline of it.
        example = (torch.tensor([[2, 3, 4]]), torch.tensor([0]))
        variable = ({1: torch.export.Dim("token_dim", max=chunk)}, None)
        outline = torch.export.export(_Outline(vocab_size), example, dynamic_shapes=variable)
        self.partition = LoweredBackendModule(
            outline,
            lowered.backend_id,
            lowered.processed_bytes,
            lowered.compile_specs,
            lowered.named_data_store_output,
        )

    def forward(self, tokens: Tensor, options: Call) -> Tensor:
        (logits,) = self.partition(tokens, options["input_pos"])
        return logits


class _Outline(nn.Module):
    def __init__(self, vocab_size: int) -> None:
        super().__init__()
        self.vocab_size = vocab_size

    def forward(self, tokens: Tensor, position: Tensor) -> tuple[Tensor]:
        return (torch.zeros(1, self.vocab_size),)


def _lower_for_xnnpack(
    graph: Graph, metadata: Metadata, mask: MaskTable | None
) -> EdgeProgramManager:
    chunk = graph.options.chunk(XNNPACK.name)
    model = wrapped(graph, graph.options, chunk, mask)
    return delegate_to_xnnpack(trace(model, chunk, metadata))


def delegate_to_xnnpack(edge: EdgeProgramManager) -> EdgeProgramManager:
    """Give XNNPACK every part of a traced graph that it takes."""
    edge = _spell_out(edge, EDGE.nbhelpers.linear, spell_out_linear)
    partitioner = XnnpackPartitioner()
    # With this, it runs one of its 17 passes on each partition. Llama needs none of the others.
    only_linears = [CompileSpec("dqlinear_partitioner", b"")]
    partitioner.delegation_spec = partitioner.delegation_spec._replace(compile_specs=only_linears)
    # It refuses a tensor whose size depends on an input's value, in case that is empty. But a
    # call always has a token to read, and a key to attend to.
    with mock.patch.object(xnnpack_config, "has_free_unbacked_symbols", lambda _: False):
        return edge.to_backend(partitioner)


LOWERINGS = {VULKAN.name: _lower_for_vulkan, XNNPACK.name: _lower_for_xnnpack}


def trace(model: nn.Module, chunk: int, metadata: Metadata) -> EdgeProgramManager:
    """The model's graph in ExecuTorch's edge dialect, for calls of up to `chunk` tokens."""
    upstream.load_edge_operators()  # a model may call the quantized ones
    example = (torch.tensor([[2, 3, 4]]), {"input_pos": torch.tensor([0])})
    variable = ({1: torch.export.Dim("token_dim", max=chunk)}, {"input_pos": None})
    program = torch.export.export(model, example, dynamic_shapes=variable)
    RemoveRedundantTransposes()(program.graph_module)
    config = upstream.edge_config([torch.ops.aten.linear.default])
    return to_edge(program, constant_methods=dict(metadata), compile_config=config)


def save(edge: EdgeProgramManager, path: Path, folds_constants: bool = False) -> None:
    """Give each tensor that no back end took its place in memory, and write the file."""
    advance(0.8, "planning memory and writing")
    layout = ExecutorchBackendConfig(
        passes=[InitializedMutableBufferPass([prompt_cache.RECORD, json_mask.STATES])],
        do_quant_fusion_and_const_prop=folds_constants,
        memory_planning_pass=MemoryPlanningPass(alloc_graph_input=False),
        sym_shape_eval_pass=ConstraintBasedSymShapeEvalPass(),
    )
    with path.open("wb") as file:
        edge.to_executorch(layout).write_to_file(file)
    store_equal_bytes_once(path)


def _spell_out(edge: EdgeProgramManager, opaque: Any, rewrite: Any) -> EdgeProgramManager:
    advance(0.35, "delegating")
    return edge.transform([partial(spell_out, opaque=opaque, rewrite=rewrite)])


def _require_delegated_linears(contents: Contents, backend: str) -> None:
    operators = contents["cpu_operators"]
    of_linears = [name for name in operators if "linear" in name or "quantize_" in name]
    # An 8-bit KV cache rounds its keys and values outside the delegate, as upstream's does.
    stray = [name for name in of_linears if "quantize_per_token" not in name]
    if stray:
        raise CookbookError(
            f"{backend} did not take {', '.join(stray)}, so this file would be slow or would not "
            "run. Try the default quantization and group size."
        )
