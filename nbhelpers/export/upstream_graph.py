"""Upstream's Llama around our integers: the Vulkan graph of the recipe `tutorial`."""

import torch
from executorch.examples.models.llama.llama_transformer import construct_transformer
from executorch.examples.models.llama.model_args import ModelArgs
from executorch.examples.models.llama.source_transformation import custom_kv_cache, sdpa
from torch import Tensor, nn

from nbhelpers.export.layers import QuantizedLinear
from nbhelpers.export.recipes import Options
from nbhelpers.model.shape import Shape
from nbhelpers.model.transformer import Weights, rotary_angles
from nbhelpers.quantize.integers import Quantized


def upstream_llama(shape: Shape, stored: Weights, options: Options) -> nn.Module:
    """Built here to keep clear of upstream's loader, which changes its behaviour with the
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
    llama.tok_embeddings = nn.Embedding.from_pretrained(stored["tok_embeddings.weight"].float())
    for name in (key.removesuffix(".weight") for key in stored if key.endswith(".weight")):
        if "norm" in name:
            gain = stored[f"{name}.weight"].float()
            llama.get_submodule(name).weight = nn.Parameter(gain, requires_grad=False)
        elif name != "tok_embeddings":
            weight, bias = Quantized.load(stored, name), stored.get(f"{name}.bias")
            layer = QuantizedLinear(weight.padded(4), bias, options.rounds_inputs)
            llama.set_submodule(name, layer)
    if shape.vocab_size % 4:  # its pass for quantized layers fails on any other count of rows
        llama.output.register_forward_hook(lambda _, __, logits: logits[:, : shape.vocab_size])
    for index in (index for index in range(shape.n_layers) if not shape.has_rope(index)):
        llama.layers[index].attention.rope = _NoRope()
    angles = rotary_angles(shape, options.context_length)
    llama.rope.freqs_cos, llama.rope.freqs_sin = angles.cos(), angles.sin()
    llama = sdpa.replace_sdpa_with_custom_op(llama)
    return custom_kv_cache.replace_kv_cache_with_custom_kv_cache(llama).eval()


class _NoRope(nn.Module):
    def forward(self, query: Tensor, key: Tensor, *_: Tensor) -> tuple[Tensor, Tensor]:
        return query, key
