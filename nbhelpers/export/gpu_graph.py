"""The transformer's operations as the Vulkan back end's own operators.

A GPU pays for each dispatch, and upstream's graph has 31 in each block's decode step. This has
23. Most of the saving is in the 8-bit scales of a layer's inputs, which only prefill reads:

- After a rotation, what leaves a norm is of a known size, so its scale is a constant.
- Other scales are measured on a copy of the inputs that is empty in decode, and the runtime
  skips a dispatch that has nothing to do.
"""

from typing import Any

import torch
from executorch.backends.vulkan.patterns.quantized_linear import compute_per_group_sums
from executorch.backends.vulkan.patterns.weight_packing_utils import pack_4bit_weight_tensor
from torch import Tensor
from torch.nn import functional

from nbhelpers._core import upstream
from nbhelpers.export.layers import EDGE, add_node, scale_choice
from nbhelpers.export.recipes import Options
from nbhelpers.export.traced import Traced
from nbhelpers.model.shape import Shape
from nbhelpers.model.transformer import Position, Weights, rotary_angles
from nbhelpers.quantize.integers import FREQUENT, TO_EMBEDDING, Quantized

VULKAN = upstream.vulkan_operators()
ROWS_PER_TILE = 8
# A rotated, normed channel is as good as a standard normal draw: 1 in 150,000 lies beyond this.
NORMED_LIMIT = 4.5
# Each of the first `tokens` tokens' scale and zero point. It is opaque at first, because the
# exporter assumes two tokens or more, and would drop the slice as one that does nothing.
torch.library.define("nbhelpers::input_scales", "(Tensor x, SymInt tokens) -> (Tensor, Tensor)")
torch.library.register_fake(
    "nbhelpers::input_scales",
    lambda x, _: (x.new_empty(x.shape[:2]), x.new_empty(x.shape[:2], dtype=torch.int8)),
)


class GpuGraph(Traced):
    def __init__(self, shape: Shape, stored: Weights, options: Options) -> None:
        super().__init__(shape, stored, options)
        self.chunk, self.rotated = options.gpu_prefill_chunk, options.rounding == "gptq"
        self.keep_caches(1, options.context_length, shape.n_kv_heads, shape.head_dim)
        angles = rotary_angles(shape, options.context_length)
        self.keep("cos", angles.cos())
        self.keep("sin", angles.sin())
        self.table = "output" if f"{TO_EMBEDDING}.weight" in stored else "tok_embeddings"
        for name in dict.fromkeys([*self.linear_names, self.table]):
            # Rarer tokens look up a last row of zeros among the frequent ones'.
            weight = Quantized.load(stored, name).padded(ROWS_PER_TILE, at_least=name == FREQUENT)
            self.keep(f"{name}.weight", pack_4bit_weight_tensor(weight.integers))
            if name in self.linear_names:
                self._keep_linear(name, weight)
            if name in (self.table, FREQUENT):
                self.keep(f"{name}.row_scales", weight.scales)
        for name in (name for name in stored if name.startswith(TO_EMBEDDING)):
            self.keep(name, stored[name])
        self.keep("zeros", torch.zeros(1, self.chunk))
        for name in (name for name in stored if name.endswith("norm.weight")):
            scale = NORMED_LIMIT * float(stored[name].max()) / 127
            self.keep(f"{name}.scales", torch.full((1, self.chunk), scale))

    def _keep_linear(self, name: str, weight: Quantized) -> None:
        self.keep(f"{name}.scales", weight.scales.T)
        if (bias := self.bias(name)) is not None:
            self.keep(f"{name}.bias", bias)
        # A group's sum corrects for the inputs' zero point. Where that is 0, any sums will do, and
        # equal ones are stored once. The output layer sees one token, so its are never read.
        if name.endswith("output"):
            sums = torch.zeros(1, ROWS_PER_TILE, dtype=torch.int32)
        elif self.rotated and not name.endswith(("wo", "w2")):
            sums = torch.zeros(weight.scales.T.shape, dtype=torch.int32)
        else:
            sums = compute_per_group_sums(weight.integers, weight.group_size)
        self.keep(f"{name}.sums", sums)

    def embed(self, tokens: Tensor) -> Tensor:
        rows = self.rows(self.table, tokens)
        if self.table != "output":
            return rows
        if FREQUENT in self.linear_names:
            rows = rows + self.rows(FREQUENT, tokens.clamp(0, self.shape.frequent_tokens))
        weight, bias = (self.kept(f"{TO_EMBEDDING}.{kind}") for kind in ("weight", "bias"))
        return functional.linear(rows, weight, bias)

    def rows(self, name: str, tokens: Tensor) -> Tensor:
        table, scales = self.kept(f"{name}.weight"), self.kept(f"{name}.row_scales")
        group = self.shape.dim // scales.shape[1]
        return VULKAN.embedding_q4gsw(table, scales, group, tokens, True)

    def logits(self, hidden: Tensor) -> Tensor:
        logits, count = super().logits(hidden), self.shape.vocab_size
        return logits[:, :count] if count % ROWS_PER_TILE else logits

    def read(self, hidden: Tensor, norm: str, *names: str) -> list[Tensor]:
        inputs = self.norm(hidden, norm)
        constant = self.kept(f"{norm}.weight.scales"), self.kept("zeros")
        scales = constant if self.rotated else self._measure(inputs)
        return [self._multiply(inputs, name, scales) for name in names]

    def linear(self, inputs: Tensor, name: str) -> Tensor:
        return self._multiply(inputs, name, self._measure(inputs))

    def _measure(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        if inputs.dim() == 2 or not self.options.rounds_inputs:  # nothing will read them
            return self.kept("zeros"), self.kept("zeros")
        is_prefill = (inputs.shape[1] + self.chunk - 2) // self.chunk  # 0 for one token, else 1
        return torch.ops.nbhelpers.input_scales(inputs, inputs.shape[1] * is_prefill)

    def _multiply(self, inputs: Tensor, name: str, input_scales: tuple[Tensor, Tensor]) -> Tensor:
        weight, sums, scales, bias = (
            self.kept(f"{name}.{kind}") for kind in ("weight", "sums", "scales", "bias")
        )
        rest = scales, inputs.shape[-1] // len(scales), bias
        if self.options.rounds_inputs:
            return VULKAN.linear_dq8ca_q4gsw(inputs, *input_scales, weight, sums, *rest)
        return VULKAN.linear_q4gsw(inputs, weight, *rest)

    def norm(self, inputs: Tensor, name: str) -> Tensor:
        return VULKAN.rms_norm(inputs, self.gain(name), self.shape.norm_eps)

    def position(self, start: int, length: int) -> Position:
        return Position(start, *(self.kept(n).narrow(0, start, length) for n in ("cos", "sin")))

    def rotate(self, query: Tensor, key: Tensor, position: Position) -> tuple[Tensor, Tensor]:
        return VULKAN.apply_rotary_emb(query, key, position.cos, position.sin)


def input_scale_nodes(node: Any) -> torch.fx.Node:
    inputs, tokens = node.args
    first = add_node(node, EDGE.aten.slice_copy.Tensor, inputs.meta["val"], inputs, 1, 0, tokens)
    choose = EDGE.torchao.choose_qparams_affine.default
    return add_node(node, choose, node.meta["val"], *scale_choice(first))
