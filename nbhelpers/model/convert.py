"""Load a checkpoint with `transformers`, put it in Meta's layout, and check that the two agree."""

import pickle
import re
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from torch.nn.utils import parametrize

from nbhelpers._core import CookbookError, advance
from nbhelpers.model.shape import HF_KEYS, SHORTEST_CONTEXT, Shape
from nbhelpers.model.source import META_WEIGHTS, Checkpoint, not_whole
from nbhelpers.model.staging import staged
from nbhelpers.model.transformer import Transformer
from nbhelpers.workspace import Json, require_disk

Weights = dict[str, torch.Tensor]

HF_NAMES = {
    "tok_embeddings": "model.embed_tokens",
    "norm": "model.norm",
    "output": "lm_head",
    "attention.wq": "self_attn.q_proj",
    "attention.wk": "self_attn.k_proj",
    "attention.wv": "self_attn.v_proj",
    "attention.wo": "self_attn.o_proj",
    "attention.q_norm_fn": "self_attn.q_norm",
    "attention.k_norm_fn": "self_attn.k_norm",
    "feed_forward.w1": "mlp.gate_proj",
    "feed_forward.w2": "mlp.down_proj",
    "feed_forward.w3": "mlp.up_proj",
    "attention_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
}
TOLERANCE = 1e-3  # of the largest logit


def read_weights(path: Path) -> Weights:
    """Map a file of tensors into memory, without running any code that it holds."""
    try:
        return torch.load(path, map_location="cpu", mmap=True, weights_only=True)
    except (RuntimeError, OSError, pickle.UnpicklingError) as error:
        raise not_whole(path) from error


@torch.no_grad()
def convert(checkpoint: Checkpoint, shape: Shape, path: Path) -> Json:
    advance(0.1, "loading")
    theirs = merge_adapter(_load(checkpoint, shape), checkpoint)
    state, half = theirs.state_dict(), shape.head_dim // 2
    weights = {n: _reorder(n, state[_hf_name(n)], 2, half) for n in shape.tensor_shapes}
    for name in (name for name in weights if not weights[name].isfinite().all()):
        raise CookbookError(
            f"{_hf_name(name)} holds NaN or infinity, as when training diverges or overflows "
            "16-bit floats. Use an earlier checkpoint, or save it again in bfloat16."
        )
    if tied := torch.equal(weights["output.weight"], weights["tok_embeddings.weight"]):
        weights["output.weight"] = weights["tok_embeddings.weight"]
    advance(0.4, "checking the logits")
    check = check_logits(theirs, shape, weights)
    advance(0.8, "saving")
    size = sum(tensor.nbytes for tensor in set(weights.values()))
    require_disk(path.parent, size * 1.05, "The converted checkpoint")
    torch.save(weights, path)
    return {"shape": asdict(replace(shape, tied=tied)), "check": check}


def check_logits(theirs: Any, shape: Shape, weights: Weights) -> Json:
    """Compare the two in 32-bit floats, to which each turns one matrix at a time."""
    for module in list(theirs.modules()):
        for name, _ in list(module.named_parameters(recurse=False)):
            parametrize.register_parametrization(module, name, _AsFloat(), unsafe=True)
    draw = torch.Generator().manual_seed(0)
    tokens = torch.randint(shape.vocab_size, (1, SHORTEST_CONTEXT), generator=draw)
    expected = theirs(tokens, use_cache=False).logits
    ours = Transformer(shape, weights).all_logits(tokens)
    difference, largest = float((ours - expected).abs().max()), float(expected.abs().max())
    if not difference <= TOLERANCE * largest:
        raise CookbookError(
            "The first link broke, from transformers to our float transformer: their logits "
            f"differ by {difference:.3g}, where the largest is {largest:.3g}. config.json asks for "
            "something that we do not compute. Export this model elsewhere, and give it as `pte`."
        )
    return {"tokens": tokens.numel(), "largest_difference": difference, "largest_logit": largest}


class _AsFloat(torch.nn.Module):
    def forward(self, weight: torch.Tensor) -> torch.Tensor:
        return weight.float()


def merge_adapter(net: Any, checkpoint: Checkpoint) -> Any:
    """A `transformers` model with the checkpoint's adapter, if any, added into its weights."""
    if not checkpoint.adapter:
        return net
    from peft import PeftConfig, PeftModel

    net.resize_token_embeddings(checkpoint.shape().vocab_size, mean_resizing=False)
    # Or a change to one of two tied tables would be merged into both.
    net.lm_head.weight = torch.nn.Parameter(net.lm_head.weight.clone())
    with staged(checkpoint.adapter_files(), checkpoint.adapter) as folder:
        adapted = PeftModel(net, PeftConfig.from_pretrained(str(folder)))
        loaded = adapted.load_adapter(str(folder), "default", torch_device="cpu")
        _require_all(loaded.missing_keys, loaded.unexpected_keys)
        return adapted.merge_and_unload().eval()


def _load(checkpoint: Checkpoint, shape: Shape) -> Any:
    from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

    options: Json = {"output_loading_info": True, "ignore_mismatched_sizes": True}
    with checkpoint.opened() as folder:
        if checkpoint.is_meta:
            config = LlamaConfig(
                **{key: getattr(shape, name) for name, key in HF_KEYS.items()},
                head_dim=shape.head_dim,
                max_position_embeddings=shape.max_context or 8192,
                rope_parameters={"rope_theta": shape.rope_theta, **(shape.rope_scaling or {})},
            )
            state = {
                _hf_name(name): _reorder(name, tensor, shape.head_dim // 2, 2)
                for name, tensor in read_weights(checkpoint.folder / META_WEIGHTS).items()
                if name != "rope.freqs"
            }
            options |= {"config": config, "state_dict": state}
            net, info = LlamaForCausalLM.from_pretrained(None, **options)
        else:
            load = AutoModelForCausalLM.from_pretrained
            net, info = load(folder, trust_remote_code=False, **options)
    _require_all(info["missing_keys"], info["unexpected_keys"], info["mismatched_keys"])
    return net


def _require_all(missing: Any, unexpected: Any, mismatched: Any = ()) -> None:
    """Both libraries would only warn, and go on with random weights."""
    problems = [f"{name} is missing" for name in missing]
    problems += [f"{name} has no place" for name in unexpected]
    problems += [f"{name} is {[*found]}, not {[*wanted]}" for name, found, wanted in mismatched]
    if problems:
        raise CookbookError(
            f"The weights do not fit the configuration: {min(problems)}. "
            "Take both from the same model, unquantized."
        )


def _hf_name(name: str) -> str:
    block, part, kind = re.findall(r"^(layers\.\d+\.)?(.*?)(\.weight|\.bias|)$", name)[0]
    return f"{block and 'model.' + block}{HF_NAMES.get(part, part)}{kind}"


def _reorder(name: str, tensor: torch.Tensor, *grid: int) -> torch.Tensor:
    """Hugging Face rotates row i of a head with row i + half; Meta, row 2i with row 2i + 1."""
    if not re.search(r"\.(w[qk]|[qk]_norm_fn)\.", name):
        return tensor
    return tensor.unflatten(0, (-1, *grid)).transpose(1, 2).reshape(tensor.shape)
