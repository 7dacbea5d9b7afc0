"""Upstream's Llama around our quantized weights: the Vulkan graph of the recipe `tutorial`."""

from typing import Any

import torch
from executorch.examples.models.llama.llama_transformer import construct_transformer
from executorch.examples.models.llama.model_args import ModelArgs
from executorch.examples.models.llama.source_transformation import custom_kv_cache, sdpa
from torch import Tensor, nn

from nbhelpers.export.layers import QuantizedLinear
from nbhelpers.export.options import Options
from nbhelpers.model.shape import Shape
from nbhelpers.model.transformer import Weights, rotary_angles
from nbhelpers.quantize.weights import Quantized

ROWS_AT_ONCE = 4  # its pass for quantized layers fails on any other count of rows


def upstream_llama(shape: Shape, weights: Weights, options: Options) -> nn.Module:
    """ExecuTorch's own Llama, ready to trace.

    It is built here to keep clear of upstream's loader, which changes its behaviour with the
    checkpoint's path and overrides the RoPE scale by the model's name.
    """
    arguments = ModelArgs(
        max_seq_len=options.context_length,
        max_context_len=options.context_length,
        max_batch_size=1,
        use_kv_cache=True,
        use_sdpa_with_kv_cache_op=True,
        enable_dynamic_shape=True,
        **shape.upstream_params(),
    )
    with torch.device("meta"):
        llama = construct_transformer(arguments)
    _put_weights(llama, weights, options.rounds_inputs)
    if shape.vocab_size % ROWS_AT_ONCE:
        llama.output.register_forward_hook(lambda _, __, logits: logits[:, : shape.vocab_size])
    for layer in range(shape.n_layers):
        if not shape.has_rope(layer):
            llama.layers[layer].attention.rope = _NoRope()
    angles = rotary_angles(shape, options.context_length)
    llama.rope.freqs_cos = angles.cos()
    llama.rope.freqs_sin = angles.sin()
    llama = sdpa.replace_sdpa_with_custom_op(llama)
    return custom_kv_cache.replace_kv_cache_with_custom_kv_cache(llama).eval()


def _put_weights(llama: Any, weights: Weights, rounds_inputs: bool) -> None:
    names = [key.removesuffix(".weight") for key in weights if key.endswith(".weight")]
    for name in names:
        weight = weights[f"{name}.weight"]
        if name == "tok_embeddings":
            llama.tok_embeddings = nn.Embedding.from_pretrained(weight.float())
        elif "norm" in name:
            llama.get_submodule(name).weight = nn.Parameter(weight.float(), requires_grad=False)
        else:
            quantized = Quantized.load(weights, name).padded(ROWS_AT_ONCE)
            bias = weights.get(f"{name}.bias")
            llama.set_submodule(name, QuantizedLinear(quantized, bias, rounds_inputs))


class _NoRope(nn.Module):
    def forward(self, query: Tensor, key: Tensor, *_: Tensor) -> tuple[Tensor, Tensor]:
        return query, key
