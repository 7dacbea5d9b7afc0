"""Turn any Llama checkpoint into Meta's layout, which is the one that ExecuTorch reads."""

import pickle
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from nbhelpers._core.console import shorten
from nbhelpers._core.errors import CookbookError
from nbhelpers._core.textfile import read_json_object
from nbhelpers.model.shape import Shape
from nbhelpers.model.source import Checkpoint

Weights = dict[str, torch.Tensor]

HF_TO_META = {
    "model.embed_tokens": "tok_embeddings",
    "model.": "",
    "lm_head": "output",
    "self_attn.q_proj": "attention.wq",
    "self_attn.k_proj": "attention.wk",
    "self_attn.v_proj": "attention.wv",
    "self_attn.o_proj": "attention.wo",
    "mlp.gate_proj": "feed_forward.w1",
    "mlp.down_proj": "feed_forward.w2",
    "mlp.up_proj": "feed_forward.w3",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
}
DERIVED_TENSORS = ("rotary_emb.inv_freq", "rope.freqs")


def read_weights(path: Path) -> Weights:
    """Map a file of tensors into memory, without running any code that it holds."""
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        return torch.load(path, map_location="cpu", mmap=True, weights_only=True)
    except (SafetensorError, RuntimeError, OSError, pickle.UnpicklingError) as error:
        raise CookbookError(
            f"{shorten(path)} is not a whole file of weights. Download it again "
            "(after `git clone`, run `git lfs pull`)."
        ) from error


def to_meta_layout(checkpoint: Checkpoint, shape: Shape) -> Weights:
    weights = {
        name if checkpoint.is_meta else _meta_name(name): tensor
        for path in checkpoint.weight_files()
        for name, tensor in read_weights(path).items()
        if not name.endswith(DERIVED_TENSORS)
    }
    config = {} if checkpoint.is_meta else read_json_object(checkpoint.folder / "config.json")
    if config.get("tie_word_embeddings"):
        # Either name may hold the one table.
        for name, twin in (("output", "tok_embeddings"), ("tok_embeddings", "output")):
            if f"{twin}.weight" in weights:
                weights.setdefault(f"{name}.weight", weights[f"{twin}.weight"])
    _check_against(shape, weights)
    if not checkpoint.is_meta:
        for name in weights:
            if name.endswith(("wq.weight", "wk.weight")):
                weights[name] = _interleave_rotary_pairs(weights[name], shape.head_dim)
    return {name: weights[name] for name in shape.tensor_shapes}


def _meta_name(name: str) -> str:
    for hf_part, meta_part in HF_TO_META.items():
        name = name.replace(hf_part, meta_part)
    return name


def _interleave_rotary_pairs(weight: torch.Tensor, head_dim: int) -> torch.Tensor:
    """Hugging Face rotates row i of a head with row i + half; Meta, row 2i with row 2i + 1."""
    return weight.unflatten(0, (-1, 2, head_dim // 2)).transpose(1, 2).reshape(weight.shape)


def _check_against(shape: Shape, weights: Weights) -> None:
    expected = shape.tensor_shapes
    for name in sorted(expected.keys() | weights.keys()):
        found = tuple(weights[name].shape) if name in weights else None
        if found != expected.get(name):
            raise CookbookError(
                f"The weights do not fit the configuration: {name} is {found or 'missing'}, and "
                f"should be {expected.get(name, 'absent')}. Take both from the same model, with "
                "any adapter merged."
            )
        if not weights[name].is_floating_point():
            raise CookbookError(f"{name} is already quantized. Use the float checkpoint.")
