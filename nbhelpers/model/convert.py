"""Put a model in Meta's layout, and check our transformer on it against the reference model."""

import copy
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nbhelpers._core import CookbookError, advance
from nbhelpers.model import card, files, layout, reference, source
from nbhelpers.model.reference import read_weights as read_weights
from nbhelpers.model.shape import SHORTEST_CONTEXT, Shape, from_hf_config
from nbhelpers.model.source import Checkpoint
from nbhelpers.model.transformer import Transformer

TOLERANCE = 1e-3  # of the largest logit
ROUNDING = 5e-3  # of a matrix's norm: more than storing it in 16 bits changes it by


class LogitCheck(NamedTuple):
    """How far our transformer's logits were from the reference model's."""

    tokens: int
    largest_difference: float
    largest_logit: float


class FloatModel(NamedTuple):
    """A model in Meta's layout, on the CPU, with any adapter merged in."""

    name: str
    shape: Shape
    weights: dict[str, Tensor]
    check: LogitCheck
    base_model: str | None  # a Hub id
    licence: str | None
    stop_ids: list[int]  # at which its own `generate` stops


def from_checkpoint(checkpoint: Checkpoint) -> FloatModel:
    """Load a saved model, and convert it."""
    advance(0.1, "loading")
    shape = checkpoint.shape()
    theirs = reference.load(checkpoint, shape)
    _require_no_other_weights(checkpoint, theirs, shape)
    return _convert(theirs, shape, checkpoint.name, checkpoint.origin(), checkpoint.stop_ids())


def from_memory(model: Any) -> FloatModel:
    """Convert a copy of a `transformers` or `peft` model. The model itself is only read."""
    advance(0.1, "copying")
    model = reference.unwrapped(model)
    net = reference.causal_lm(model)
    with tempfile.TemporaryDirectory() as folder:
        net.config.to_json_file(Path(folder, files.CONFIG), use_diff=False)
        shape = from_hf_config(Path(folder))
    theirs = reference.copy_of(model)
    loaded_as = net.name_or_path
    origin = card.origin_by_name(loaded_as)
    name = loaded_as if loaded_as == origin.base_model else Path(loaded_as).name
    stop_ids = files.as_ids(net.generation_config.eos_token_id)
    return _convert(theirs, shape, name or net.config.model_type, origin, stop_ids)


@torch.no_grad()
def _convert(
    theirs: Any, shape: Shape, name: str, origin: card.Origin, stop_ids: list[int]
) -> FloatModel:
    merged = _MergedWeights(reference.causal_lm(theirs), shape)
    weights = {tensor_name: merged.in_own_precision(tensor_name) for tensor_name in merged}
    for tensor_name, tensor in weights.items():
        extremes = torch.stack(tensor.aminmax())  # a NaN anywhere is in both
        if not extremes.isfinite().all():
            raise CookbookError(
                f"{layout.hf_name(tensor_name)} holds NaN or infinity, as when training diverges "
                "or overflows 16-bit floats. Use an earlier checkpoint, or save it again in "
                "bfloat16."
            )
    advance(0.4, "checking the logits")
    check = _check_logits(theirs, shape, merged)
    tied = torch.equal(weights["output.weight"], weights["tok_embeddings.weight"])
    if tied:
        weights["output.weight"] = weights["tok_embeddings.weight"]
    shape = replace(shape, tied=tied)
    return FloatModel(name, shape, weights, check, origin.base_model, origin.licence, stop_ids)


class _MergedWeights(Mapping[str, Tensor]):
    """A `transformers` model's tensors in Meta's layout, each made when it is asked for.

    A layer's adapter is merged into a copy of that layer, in 32-bit floats.
    """

    def __init__(self, net: Any, shape: Shape) -> None:
        self.net = net
        self.head_dim = shape.head_dim
        self.names = shape.tensor_shapes.keys()

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)

    def __contains__(self, name: object) -> bool:
        return name in self.names

    def __getitem__(self, name: str) -> Tensor:
        if name not in self.names:
            raise KeyError(name)
        kind = name.rpartition(".")[2]
        tensor = getattr(_merged(self.layer(name)), kind).detach()
        return layout.to_meta_order(name, tensor, self.head_dim)

    def layer(self, name: str) -> Any:
        """The module that holds this tensor, with any adapter."""
        return self.net.get_submodule(layout.hf_name(name).rpartition(".")[0])

    def in_own_precision(self, name: str) -> Tensor:
        """The tensor, as precise as the base model's."""
        return self[name].to(self.layer(name).weight.dtype)


def _merged(layer: Any) -> Any:
    """The plain module that computes what `layer` does. These are `merge_and_unload`'s calls."""
    if hasattr(layer, "unload_and_optionally_merge_module"):  # a saved module, or trained rows
        unload = copy.deepcopy(layer).float().unload_and_optionally_merge_module
        return _merged(unload(merge=True, safe_merge=False, adapter_names=None))
    if hasattr(layer, "base_layer"):
        layer = copy.deepcopy(layer).float()
        layer.merge()
        return layer.get_base_layer()
    return layer


def _check_logits(theirs: Any, shape: Shape, weights: Mapping[str, Tensor]) -> LogitCheck:
    draw = torch.Generator().manual_seed(0)
    tokens = torch.randint(shape.vocab_size, (1, SHORTEST_CONTEXT), generator=draw)
    expected = reference.float_logits(theirs, tokens)
    ours = Transformer(shape, weights).all_logits(tokens)
    difference = float((ours - expected).abs().max())
    largest = float(expected.abs().max())
    if not difference <= TOLERANCE * largest:
        raise CookbookError(
            "The conversion from transformers to our float transformer changed the model: their "
            f"logits differ by {difference:.3g}, where the largest is {largest:.3g}. config.json, "
            "or the adapter, asks for something that we do not compute. Export this model "
            "elsewhere, and give it as `pte`."
        )
    return LogitCheck(tokens.numel(), difference, largest)


@torch.no_grad()
def _require_no_other_weights(checkpoint: Checkpoint, theirs: Any, shape: Shape) -> None:
    """Weights beside an adapter may be left unused only if they are its base, or the two merged."""
    if not checkpoint.adapter or checkpoint.adapter == checkpoint.folder:
        return
    beside = Checkpoint(checkpoint.name, checkpoint.adapter)
    if not beside.weight_files():
        return
    found = reference.load(beside, beside.shape()).state_dict()
    merged = _MergedWeights(reference.causal_lm(theirs), shape)

    def is_found(name: str, tensor: Tensor) -> bool:
        other = found.get(layout.hf_name(name))
        if other is None or other.shape != tensor.shape:
            return False
        return bool((other.float() - tensor).norm() <= ROUNDING * tensor.float().norm())

    in_blocks = [name for name in merged if name.startswith("layers.") and name.endswith("weight")]
    is_base = all(is_found(name, merged.layer(name).weight) for name in in_blocks)
    is_merged = all(
        is_found(name, layout.to_hf_order(name, merged[name], shape.head_dim)) for name in in_blocks
    )
    if not is_base and not is_merged:
        raise CookbookError(
            f"{checkpoint.name} holds an adapter, and weights that are neither its base's nor the "
            f"two merged. {source.ambiguous_weights(checkpoint.adapter)}"
        )
