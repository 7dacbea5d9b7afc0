"""The module that a file is traced from, and the metadata beside it. Nothing here traces."""

from collections.abc import Mapping

from torch import nn

from nbhelpers.backends import VULKAN
from nbhelpers.export.graph import Graph
from nbhelpers.export.json_mask import JsonMask
from nbhelpers.export.options import Options
from nbhelpers.export.prompt_cache import PromptCache
from nbhelpers.model.answer_mask import MaskTable
from nbhelpers.model.shape import Shape
from nbhelpers.model.transformer import Weights
from nbhelpers.quantize.file_weights import file_weights

# What a file tells its runner, by the name of the method that returns it.
Metadata = Mapping[str, int | bool | list[int]]


def is_upstreams_llama(options: Options, backend: str) -> bool:
    """Whether the file is traced from ExecuTorch's own model, and not from a `Graph`."""
    return backend == VULKAN.name and options.gpu_graph == "upstream"


def graph_for(shape: Shape, weights: Weights, options: Options, backend: str) -> Graph:
    """The transformer on a file of quantized weights, in the form that this back end takes."""
    weights = file_weights(shape, weights, options.precision(backend))
    if backend == VULKAN.name:
        from nbhelpers.export.gpu_graph import GpuGraph

        return GpuGraph(shape, weights, options)
    from nbhelpers.export.cpu_graph import CpuGraph

    return CpuGraph(shape, weights, options)


def wrapped(model: nn.Module, options: Options, chunk: int, mask: MaskTable | None) -> nn.Module:
    """`model` inside the prompt cache and the JSON mask, if the file has those."""
    if options.prompt_cache:
        model = PromptCache(model, options.context_length, chunk)
    if mask is not None:  # outermost, since it must see the tokens that the prompt cache skips
        model = JsonMask(model, mask, options.context_length, chunk)
    return model


def metadata_for(shape: Shape, options: Options, backend: str, of_tokens: Metadata) -> Metadata:
    """All of a file's metadata. `of_tokens` is the tokenizer's part."""
    metadata = {
        # Upstream declares one token more than its graph takes, so its long prompts fail.
        "get_max_seq_len": options.chunk(backend),
        "get_max_context_len": options.context_length,
        "get_n_layers": shape.n_layers,
        "get_vocab_size": shape.vocab_size,
        "use_kv_cache": True,
        "use_sdpa_with_kv_cache": True,
        "enable_dynamic_shape": True,
    }
    # A runner ignores these. They are for whoever is later given the file alone.
    if options.fp16:
        metadata["fp16_is_safe"] = True
    if options.prompt_cache:
        metadata["prompt_cache"] = True
    if options.json_schema:
        metadata["json_mask"] = True
    return {**metadata, **of_tokens}
