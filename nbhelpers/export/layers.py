"""Quantized layers that are quick to trace.

An export retraces its graph some twenty times, and each time runs torchao's Python functions for
every quantized layer. So a layer is traced as one opaque operator, and is spelled out in
torchao's operators, which the back ends recognise, only just before partitioning.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.passes.infra.pass_base import PassResult

from nbhelpers._core import upstream
from nbhelpers.quantize.integers import Quantized

EDGE = upstream.edge_operators()
INT8 = torch.int8, -128, 127
torch.library.define(
    "nbhelpers::linear", "(Tensor x, Tensor[] w, Tensor? bias, int bits, bool dynamic) -> Tensor"
)
torch.library.register_fake(
    "nbhelpers::linear", lambda x, w, *_: x.new_empty((*x.shape[:-1], len(w[0])))
)


class QuantizedLinear(nn.Module):
    """`dynamic` also rounds each token's inputs to 8 bits at run time: the "8da" of 8da4w."""

    def __init__(self, weight: Quantized, bias: Tensor | None, dynamic: bool) -> None:
        super().__init__()
        self.bits, self.dynamic = weight.bits, dynamic
        parts = weight.integers, weight.scales, torch.zeros_like(weight.scales, dtype=torch.int8)
        self.weight = nn.ParameterList(nn.Parameter(part, requires_grad=False) for part in parts)
        self.bias = None if bias is None else nn.Parameter(bias.float(), requires_grad=False)

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.ops.nbhelpers.linear(
            inputs, [*self.weight], self.bias, self.bits, self.dynamic
        )


def spelled_out(opaque: Any, rewrite: Callable[[Any], Any], module: Any) -> PassResult:
    """A pass that replaces each use of an opaque operator with the nodes that `rewrite` adds."""
    for node in module.graph.find_nodes(op="call_function", target=opaque.default):
        with module.graph.inserting_before(node):
            node.replace_all_uses_with(rewrite(node))
        module.graph.erase_node(node)
    module.recompile()
    return PassResult(module, True)


def add_node(beside: Any, target: Any, value: Any, *arguments: Any) -> torch.fx.Node:
    added = beside.graph.call_function(target, arguments)
    added.meta = {**beside.meta, "val": value}
    return added


def scale_choice(inputs: Any) -> tuple[Any, ...]:
    """The arguments with which `choose_qparams_affine` measures each token of a node."""
    *tokens, width = inputs.meta["val"].shape
    return inputs, "ASYMMETRIC", [1] * len(tokens) + [width], *INT8, None, None, torch.int8


def linear_nodes(node: Any, flatten: bool = False) -> torch.fx.Node:
    """What upstream's exporter has in the place of our opaque `linear`."""
    add, torchao = partial(add_node, node), EDGE.torchao
    inputs, (integers, scales, zeros), bias, bits, dynamic = node.args
    if dynamic:
        floats, choice = inputs.meta["val"], scale_choice(inputs)
        per_token = floats.shape[:-1]
        values = floats.new_empty(per_token), floats.new_empty(per_token, dtype=torch.int8)
        chosen = add(torchao.choose_qparams_affine.default, values, *choice)
        how = (choice[2], *(add(operator.getitem, values[i], chosen, i) for i in (0, 1)), *INT8)
        as_int8 = floats.new_empty(floats.shape, dtype=torch.int8)
        inputs = add(torchao.quantize_affine.default, as_int8, inputs, *how)
        inputs = add(torchao.dequantize_affine.default, as_int8.float(), inputs, *how)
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
