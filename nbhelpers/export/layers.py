"""Quantized layers that are quick to trace.

An export retraces its graph some twenty times, and each time runs torchao's Python functions for
every quantized layer. So a layer is traced as one opaque operator, and is spelled out in
torchao's operators, which the back ends recognise, only just before partitioning.
"""

import operator
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.passes.infra.pass_base import PassBase, PassResult

from nbhelpers._core import upstream
from nbhelpers.quantize.integers import Quantized

EDGE = upstream.edge_operators()


@torch.library.custom_op("nbhelpers::quantized_linear", mutates_args=())
def quantized_linear(
    inputs: Tensor,
    integers: Tensor,
    scales: Tensor,
    zeros: Tensor,
    bias: Tensor | None,
    bits: int,
    dynamic: bool,
) -> Tensor:
    raise NotImplementedError("This operator only stands in while a graph is traced.")


@quantized_linear.register_fake
def _result_shape(inputs: Tensor, integers: Tensor, *_: Any) -> Tensor:
    return inputs.new_empty((*inputs.shape[:-1], integers.shape[0]))


class QuantizedLinear(nn.Module):
    """`dynamic` also rounds each token's inputs to 8 bits at run time: the "8da" of 8da4w."""

    def __init__(self, weight: Quantized, bias: Tensor | None, dynamic: bool) -> None:
        super().__init__()
        self.bits, self.dynamic = weight.bits, dynamic
        self.integers = nn.Parameter(weight.integers, requires_grad=False)
        self.scales = nn.Parameter(weight.scales, requires_grad=False)
        zeros = torch.zeros_like(weight.scales, dtype=torch.int8)
        self.zeros = nn.Parameter(zeros, requires_grad=False)
        self.bias = None if bias is None else nn.Parameter(bias.float(), requires_grad=False)

    def forward(self, inputs: Tensor) -> Tensor:
        return quantized_linear(
            inputs, self.integers, self.scales, self.zeros, self.bias, self.bits, self.dynamic
        )


def embedding_layer(stored: Mapping[str, Tensor]) -> nn.Module:
    table, scales = stored["tok_embeddings.weight"], stored.get("tok_embeddings.scales")
    if scales is None:
        return nn.Embedding.from_pretrained(table.float())
    return QuantizedEmbedding(table, scales)


class QuantizedEmbedding(nn.Module):
    def __init__(self, packed: Tensor, scales: Tensor) -> None:
        super().__init__()
        self.register_buffer("weight", packed)
        self.register_buffer("scales", scales.float().squeeze(-1))

    def forward(self, tokens: Tensor) -> Tensor:
        return torch.ops.quantized_decomposed.embedding_4bit.dtype(
            self.weight, self.scales, None, -8, 7, tokens, dtype=torch.float32
        )


class SpellOutQuantizedLinears(PassBase):
    """Replace each opaque operator with the nodes that upstream's exporter has in its place."""

    def __init__(self, flatten: bool) -> None:
        self.flatten = flatten

    def call(self, graph_module: torch.fx.GraphModule) -> PassResult:
        graph = graph_module.graph
        for node in list(graph.nodes):
            if node.target == EDGE.nbhelpers.quantized_linear.default:
                with graph.inserting_before(node):
                    node.replace_all_uses_with(_spelled_out(node, self.flatten))
                graph.erase_node(node)
        graph_module.recompile()
        return PassResult(graph_module, True)


def add_node(beside: Any, target: Any, value: Any, *arguments: Any) -> torch.fx.Node:
    added = beside.graph.call_function(target, arguments)
    added.meta = {**beside.meta, "val": value}
    return added


def _spelled_out(node: Any, flatten: bool) -> torch.fx.Node:
    add, torchao = partial(add_node, node), EDGE.torchao
    inputs, integers, scales, zeros, bias, bits, dynamic = node.args
    if dynamic:
        floats = inputs.meta["val"]
        token, int8 = [1] * (floats.dim() - 1) + [floats.shape[-1]], (torch.int8, -128, 127)
        per_token = floats.shape[:-1]
        values = floats.new_empty(per_token), floats.new_empty(per_token, dtype=torch.int8)
        chosen = add(
            torchao.choose_qparams_affine.default,
            values,
            *(inputs, "ASYMMETRIC", token, *int8, None, None, torch.int8),
        )
        how = (token, *(add(operator.getitem, values[i], chosen, i) for i in (0, 1)), *int8)
        as_int8 = floats.new_empty(floats.shape, dtype=torch.int8)
        inputs = add(torchao.quantize_affine.default, as_int8, inputs, *how)
        inputs = add(
            torchao.dequantize_affine.default, floats.new_empty(floats.shape), inputs, *how
        )
    stored = integers.meta["val"]
    group, limit = [1, stored.shape[1] // scales.meta["val"].shape[1]], 2 ** (bits - 1)
    weight = add(
        torchao.dequantize_affine.default,
        stored.new_empty(stored.shape, dtype=torch.float32),
        *(integers, group, scales, zeros, torch.int8, -limit, limit - 1),
    )
    result, aten, biases = node.meta["val"], EDGE.aten, [bias] if bias else []
    beside_a_view = any(each.target == aten.view_copy.default for each in (inputs, *node.users))
    if not flatten or not beside_a_view:
        return add(aten.linear.default, result, inputs, weight, *biases)
    # Vulkan fuses the views on both sides of a linear into it, expecting the pair that flattens
    # the batch and restores it. Without that pair it would swallow the views to and from heads.
    rows = add(aten.view_copy.default, inputs.meta["val"][0], inputs, [-1, stored.shape[1]])
    product = add(aten.linear.default, result[0], rows, weight, *biases)
    return add(aten.view_copy.default, result, product, [1, -1, stored.shape[0]])
