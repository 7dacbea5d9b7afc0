"""Quantized layers that are quick to trace.

An export retraces its graph some twenty times, and each time runs torchao's Python functions for
every quantized layer. So a layer is traced as one opaque operator, and is spelled out in
torchao's operators, which the back ends recognise, only just before partitioning.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Node
from torch.fx.passes.infra.pass_base import PassResult

from nbhelpers._core import upstream
from nbhelpers.quantize.weights import Quantized

EDGE = upstream.edge_operators()
INT8_RANGE = (torch.int8, -128, 127)

torch.library.define(
    "nbhelpers::linear",
    "(Tensor inputs, Tensor[] weight, Tensor? bias, int bits, bool rounds_inputs) -> Tensor",
)


@torch.library.register_fake("nbhelpers::linear")
def _linear_outputs(inputs: Tensor, weight: list[Tensor], *_: object) -> Tensor:
    integers = weight[0]
    return inputs.new_empty((*inputs.shape[:-1], len(integers)))


class QuantizedLinear(nn.Module):
    """A linear layer on quantized weights.

    With `rounds_inputs`, it rounds each token's inputs to 8 bits at run time: the "8da" of 8da4w.
    """

    def __init__(self, weight: Quantized, bias: Tensor | None, rounds_inputs: bool) -> None:
        super().__init__()
        self.bits = weight.bits
        self.rounds_inputs = rounds_inputs
        zero_points = torch.zeros_like(weight.scales, dtype=torch.int8)
        parts = (weight.integers, weight.scales, zero_points)
        self.weight = nn.ParameterList(nn.Parameter(part, requires_grad=False) for part in parts)
        self.bias = None if bias is None else nn.Parameter(bias.float(), requires_grad=False)

    def forward(self, inputs: Tensor) -> Tensor:
        """Record the opaque operator. It can be traced, but not run."""
        weight = list(self.weight)
        return torch.ops.nbhelpers.linear(inputs, weight, self.bias, self.bits, self.rounds_inputs)


def spell_out(module: GraphModule, opaque: Any, rewrite: Callable[[Node], Node]) -> PassResult:
    """A pass that replaces each use of an opaque operator with the nodes that `rewrite` adds."""
    for node in module.graph.find_nodes(op="call_function", target=opaque.default):
        with module.graph.inserting_before(node):
            node.replace_all_uses_with(rewrite(node))
        module.graph.erase_node(node)
    module.recompile()
    return PassResult(module, True)


def add_node(beside: Node, target: Any, arguments: tuple[Any, ...], result: Any) -> Node:
    """Add a call to the graph of `beside`. `result` is a fake tensor of the call's result."""
    added = beside.graph.call_function(target, arguments)
    added.meta = {**beside.meta, "val": result}
    return added


def add_input_scales(beside: Node, inputs: Node, result: Any, lowest: int = -128) -> Node:
    """Add the call that measures an 8-bit scale and a zero point for each token of `inputs`."""
    steps = (torch.int8, lowest, 127)
    arguments = (inputs, "ASYMMETRIC", _one_token(inputs), *steps, None, None, torch.int8)
    return add_node(beside, EDGE.torchao.choose_qparams_affine.default, arguments, result)


def spell_out_linear(node: Node, flatten: bool = False) -> Node:
    """Add what upstream's exporter has in the place of our opaque `linear`.

    Vulkan fuses the views on both sides of a linear into it, expecting a pair that flattens the
    batch and restores it. `flatten` adds that pair, or it would swallow the views of the heads.
    """
    arguments: Any = node.args
    inputs, parts, bias, bits, rounds_inputs = arguments
    if rounds_inputs:
        inputs = _add_rounding(node, inputs)
    weight = _add_dequantizing(node, parts, bits)
    weight_and_bias = (weight,) if bias is None else (weight, bias)
    result = node.meta["val"]
    linear, view = EDGE.aten.linear.default, EDGE.aten.view_copy.default
    is_beside_a_view = any(each.target == view for each in (inputs, *node.users))
    if not (flatten and is_beside_a_view):
        return add_node(node, linear, (inputs, *weight_and_bias), result)

    output_count, input_count = weight.meta["val"].shape
    rows = add_node(node, view, (inputs, [-1, input_count]), inputs.meta["val"][0])
    product = add_node(node, linear, (rows, *weight_and_bias), result[0])
    return add_node(node, view, (product, [1, -1, output_count]), result)


def _add_rounding(beside: Node, inputs: Node) -> Node:
    """Add the calls that round each token of `inputs` to 8 bits, and turn it back into floats."""
    floats = inputs.meta["val"]
    fake_scales = floats.new_empty(floats.shape[:-1])
    fake_zero_points = floats.new_empty(floats.shape[:-1], dtype=torch.int8)
    fake_integers = floats.new_empty(floats.shape, dtype=torch.int8)

    measured = add_input_scales(beside, inputs, (fake_scales, fake_zero_points))
    scales = add_node(beside, operator.getitem, (measured, 0), fake_scales)
    zero_points = add_node(beside, operator.getitem, (measured, 1), fake_zero_points)
    how = (_one_token(inputs), scales, zero_points, *INT8_RANGE)
    quantize = EDGE.torchao.quantize_affine.default
    dequantize = EDGE.torchao.dequantize_affine.default
    integers = add_node(beside, quantize, (inputs, *how), fake_integers)
    return add_node(beside, dequantize, (integers, *how), fake_integers.float())


def _add_dequantizing(beside: Node, parts: list[Node], bits: int) -> Node:
    """Add the call that turns a layer's quantized weights into floats."""
    integers, scales, zero_points = parts
    matrix = integers.meta["val"]
    one_group = [1, matrix.shape[1] // scales.meta["val"].shape[1]]
    limit = 2 ** (bits - 1)
    arguments = (integers, one_group, scales, zero_points, torch.int8, -limit, limit - 1)
    floats = matrix.new_empty(matrix.shape, dtype=torch.float32)
    return add_node(beside, EDGE.torchao.dequantize_affine.default, arguments, floats)


def _one_token(inputs: Node) -> list[int]:
    """The size of the block that shares a scale: one token's channels."""
    *tokens, width = inputs.meta["val"].shape
    return [1] * len(tokens) + [width]
