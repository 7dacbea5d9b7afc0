"""Upstream's Llama around our quantized weights. Vulkan's file is traced from it."""

from collections.abc import Mapping

import torch
from executorch.examples.models.llama.llama_transformer import construct_transformer
from executorch.examples.models.llama.model_args import ModelArgs
from executorch.examples.models.llama.source_transformation.custom_kv_cache import (
    replace_kv_cache_with_custom_kv_cache,
)
from executorch.examples.models.llama.source_transformation.sdpa import replace_sdpa_with_custom_op
from torch import Tensor, nn

from nbhelpers.export.layers import QuantizedEmbedding, QuantizedLinear
from nbhelpers.model.reference import rotary_angles
from nbhelpers.model.shape import Shape
from nbhelpers.quantize.integers import Quantized


def upstream_llama(
    shape: Shape, tensors: Mapping[str, Tensor], context_length: int, dynamic: bool
) -> nn.Module:
    """The Vulkan back end matches this model's exact patterns.

    Building it here keeps clear of upstream's loader, which changes its behaviour with the
    checkpoint's path and overrides the RoPE scale by the model's name.
    """
    arguments = ModelArgs(
        max_seq_len=context_length,
        max_context_len=context_length,
        max_batch_size=1,
        use_kv_cache=True,
        use_sdpa_with_kv_cache_op=True,
        enable_dynamic_shape=True,
        **shape.upstream_params(),
    )
    with torch.device("meta"):
        llama = construct_transformer(arguments)
    for name in (name.removesuffix(".weight") for name in shape.tensor_shapes):
        weight, scales = tensors[f"{name}.weight"], tensors.get(f"{name}.scales")
        if scales is None:
            llama.get_submodule(name).weight = nn.Parameter(weight.float(), requires_grad=False)
        elif name == "tok_embeddings":
            llama.set_submodule(name, QuantizedEmbedding(weight, scales))
        else:
            llama.set_submodule(name, QuantizedLinear(Quantized.load(tensors, name), dynamic))
    angles = rotary_angles(shape, context_length)
    llama.rope.freqs_cos, llama.rope.freqs_sin = angles.cos(), angles.sin()
    return replace_kv_cache_with_custom_kv_cache(replace_sdpa_with_custom_op(llama)).eval()
