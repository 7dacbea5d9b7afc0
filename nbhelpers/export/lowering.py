"""From quantized weights to a `.pte`: trace, convert, delegate, write. Runs in a worker."""

import gc
from pathlib import Path
from typing import Any

import executorch.kernels.quantized  # noqa: F401  (the embedding's out variant)
import torch
from executorch.exir import ExecutorchBackendConfig, to_edge
from executorch.exir.passes import MemoryPlanningPass
from executorch.exir.passes.sym_shape_eval_pass import ConstraintBasedSymShapeEvalPass
from executorch.extension.llm.export.export_passes import RemoveRedundantTransposes
from safetensors.torch import load_file

from nbhelpers._core import upstream
from nbhelpers._core.errors import CookbookError
from nbhelpers._core.worker import advance
from nbhelpers.export.contents import read_contents
from nbhelpers.export.cpu_graph import CpuLlama
from nbhelpers.export.layers import SpellOutQuantizedLinears
from nbhelpers.export.recipes import Options
from nbhelpers.export.upstream_graph import upstream_llama
from nbhelpers.model.shape import Shape
from nbhelpers.workspace import Json


def lower(
    shape: Json, options: Json, backend: str, weights: str, token_metadata: Json, path: str
) -> Json:
    gc.set_threshold(200_000, 50, 100)  # graphs are millions of small objects that stay alive
    _write_pte(Shape(**shape), Options(**options), backend, weights, token_metadata, Path(path))
    advance(0.97, "reading the file back")
    contents = read_contents(path)["contents"]
    if stray := [
        name for name in contents["cpu_operators"] if "linear" in name or "quantize_" in name
    ]:
        raise CookbookError(
            f"{backend} did not take {', '.join(stray)}, so this file would be slow or would not "
            "run. Try the default quantization and group size."
        )
    return {"contents": contents}


def _write_pte(
    shape: Shape, options: Options, backend: str, weights: str, token_metadata: Json, path: Path
) -> None:
    advance(0.05, "tracing the model")
    llama = upstream_llama(
        shape, load_file(weights), options.context_length, options.mode.rounds_inputs
    )
    with torch.no_grad():
        program = torch.export.export(
            llama if backend == "vulkan" else CpuLlama(shape, llama, options.cpu_graph == "tuned"),
            (torch.tensor([[2, 3, 4]]), {"input_pos": torch.tensor([0])}),
            dynamic_shapes=(
                {1: torch.export.Dim("token_dim", max=options.prefill_chunk)},
                {"input_pos": None},
            ),
        )
        RemoveRedundantTransposes()(program.graph_module)
        advance(0.15, "converting to the edge dialect")
        config = upstream.edge_config([torch.ops.aten.linear.default])
        metadata = _metadata(shape, options) | token_metadata
        edge = to_edge(program, constant_methods=metadata, compile_config=config)
        advance(0.35, f"delegating to {backend}")
        edge = edge.transform([SpellOutQuantizedLinears(backend)])
        edge = edge.to_backend(_partitioner(backend))
    advance(0.8, "planning memory and writing")
    finished = edge.to_executorch(
        ExecutorchBackendConfig(
            extract_delegate_segments=True,
            do_quant_fusion_and_const_prop=backend == "vulkan",  # drops the unused attention masks
            memory_planning_pass=MemoryPlanningPass(alloc_graph_input=False),
            sym_shape_eval_pass=ConstraintBasedSymShapeEvalPass(),
        )
    )
    with path.open("wb") as file:
        finished.write_to_file(file)


def _metadata(shape: Shape, options: Options) -> Json:
    return {
        # Upstream declares one token more than its graph takes, so its long prompts fail.
        "get_max_seq_len": options.prefill_chunk,
        "get_max_context_len": options.context_length,
        "get_n_layers": shape.n_layers,
        "get_vocab_size": shape.vocab_size,
        "use_kv_cache": True,
        "use_sdpa_with_kv_cache": True,
        "enable_dynamic_shape": True,
    }


def _partitioner(backend: str) -> Any:
    if backend == "vulkan":
        from executorch.extension.llm.export.partitioner_lib import get_vulkan_partitioner

        return get_vulkan_partitioner("fp32", enable_dynamic_shape=True, force_fp16=False)
    return upstream.xnnpack_partitioner()
