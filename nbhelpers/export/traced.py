"""What both back ends' graphs share: the transformer with a runner's interface."""

from typing import cast

import torch
from torch import Tensor, nn

from nbhelpers.export.recipes import Options
from nbhelpers.model.shape import Shape
from nbhelpers.model.transformer import Position, Weights
from nbhelpers.quantize.integers import FREQUENT, Rounded

STACKED = ("attention.wqkv", "attention.wo", *(f"feed_forward.w{i}" for i in (1, 3, 2)))


class Traced(Rounded):
    """`torch.export` stores only registered tensors, so each is `keep`t before tracing begins."""

    def __init__(self, shape: Shape, stored: Weights, options: Options) -> None:
        super().__init__(shape, stored)
        self.options = options
        self.linear_names = [f"layers.{i}.{n}" for i in range(shape.n_layers) for n in STACKED]
        self.linear_names += [name for name in ("output", FREQUENT) if f"{name}.weight" in stored]
        for name, tensor in stored.items():
            if "norm" in name:
                self.keep(name, tensor.float())

    def forward(self, tokens: Tensor, options: dict[str, Tensor]) -> Tensor:  # type: ignore[override]
        start = cast(int, options["input_pos"][0].item())
        torch._check(start >= 0)
        torch._check(start + tokens.shape[1] <= self.options.context_length)
        return super().forward(tokens, start)

    def keep(self, name: str, tensor: Tensor) -> None:
        # A copy, because a back end stores a view's whole storage.
        constant = tensor.clone(memory_format=torch.contiguous_format)
        self.register_parameter(_key(name), nn.Parameter(constant, requires_grad=False))

    def keep_caches(self, *size: int) -> None:
        for layer in range(self.shape.n_layers):
            for kind in ("keys", "values"):
                self.register_buffer(f"{kind}_{layer}", torch.zeros(size))

    def kept(self, name: str) -> Tensor:
        return getattr(self, _key(name), None)  # type: ignore[return-value]

    def gain(self, name: str) -> Tensor:
        return self.kept(f"{name}.weight")

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, layer: int, position: Position
    ) -> Tensor:
        keys, values = self.remember(key, value, layer, position.start)
        return torch.ops.llama.custom_sdpa(query, keys, values, position.start, None, 0, True)

    def remember(self, key: Tensor, value: Tensor, layer: int, start: int) -> tuple[Tensor, Tensor]:
        """Put new keys and values in the KV cache, and return the whole of it."""
        keys, values = self.kept(f"keys_{layer}"), self.kept(f"values_{layer}")
        torch.ops.llama.update_cache(key, keys, start)
        torch.ops.llama.update_cache(value, values, start)
        return keys, values


def _key(name: str) -> str:
    return name.replace(".", "_")
