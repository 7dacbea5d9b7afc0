"""Run the Vulkan graph inside a `.pte` in PyTorch, through upstream's reference operators."""

import operator
from functools import reduce

import executorch.backends.vulkan.custom_ops_lib
import executorch.extension.llm.custom_ops.custom_ops  # noqa: F401
import torch
import torchao.quantization  # noqa: F401
from executorch.backends.vulkan.custom_ops_lib import unpack_4bit_weight_tensor

from nbhelpers._core import upstream
from nbhelpers.export import contents

TYPES = {"UINT8": torch.uint8, "INT8": torch.int8, "INT32": torch.int32}
TYPES |= {"FLOAT16": torch.float16, "FLOAT32": torch.float32}


def integer_linear(inputs, input_scales, zero_points, weights, sums, scales, group_size, bias):
    """Upstream's reference ignores the 8-bit inputs and the sums. Its prefill shader does not."""
    if inputs.shape[-2] == 1:
        return torch.ops.et_vk.linear_q4gsw(inputs, weights, scales, group_size, bias)
    step, zero = (each[0, : inputs.shape[-2], None].float() for each in (input_scales, zero_points))
    rounded = ((inputs / step).round() + zero).clamp(-128, 127)
    integers = unpack_4bit_weight_tensor(weights, inputs)
    products = torch.ops.et_vk.linear_q4gsw(rounded, weights, scales, group_size)
    outputs = (products - zero * (sums[:, : len(integers)] * scales).sum(0)) * step
    return outputs if bias is None else outputs + bias


def choose_qparams(inputs, mapping, block, _dtype, lowest, highest, *_):
    if not inputs.numel():
        return None, None
    arguments = (torch.int8, lowest, highest, None, None, torch.int8)
    return torch.ops.torchao.choose_qparams_affine(inputs, mapping, block, *arguments)


def attention(query, key, value, keys, values, start, _, *options):
    torch.ops.llama.update_cache(key.contiguous(), keys, start)
    torch.ops.llama.update_cache(value.contiguous(), values, start)
    return torch.ops.llama.custom_sdpa(query.contiguous(), keys, values, start, *options)


OWN = {
    "et_vk.linear_dq8ca_q4gsw.default": integer_linear,
    "et_vk.select_as_symint.default": lambda tensor, dim, index: int(tensor.select(dim, index)),
    "torchao.choose_qparams_affine.default": choose_qparams,
    "sdpa_with_kv_cache.default": attention,
    "sym_size.int": lambda tensor, dim: tensor.shape[dim],
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "floordiv")},
}


class VulkanProgram:
    """Has `feed` and `follow`, like `Engine`. `busy` lists the last call's operators on tensors."""

    def __init__(self, path):
        pte = upstream.read_pte(path)
        (self.graph,) = contents.vulkan_graphs(pte, pte.program.execution_plan[0])
        self.values = {}
        for index, value in enumerate(each.value for each in self.graph.values):
            if getattr(value, "constant_id", -1) >= 0:
                data = bytearray(pte.named_data[self.graph.constants[value.constant_id].named_key])
                tensor = torch.frombuffer(data, dtype=TYPES[value.datatype.name]).view(value.dims)
                self.values[index] = tensor.float() if tensor.is_floating_point() else tensor
        sizes = {len(self.graph.values[i].value.dims): i for i in self.graph.input_ids}
        self.tokens_id, self.position_id = sizes[2], sizes[1]
        self.chunk = self.graph.values[self.tokens_id].value.dims[1]

    def feed(self, tokens, position):
        for start in range(0, len(tokens), self.chunk):
            self.values[self.tokens_id] = torch.tensor([tokens[start : start + self.chunk]])
            self.values[self.position_id] = torch.tensor([position + start])
            self.busy = [call.name for call in self.graph.chain if self._call(call)]
        return self.values[self.graph.output_ids[-1]][0]

    def follow(self, prompt, continuation):
        yield self.feed(prompt, 0)
        for position, token in enumerate(continuation[:-1], len(prompt)):
            yield self.feed([token], position)

    def _call(self, call):
        *arguments, output = call.args
        if "dq8ca" in call.name:  # the runtime crashes if only one of the two is a constant
            scales, zero_points = (self.graph.values[i].value.constant_id for i in arguments[1:3])
            assert (scales >= 0) == (zero_points >= 0)
        arguments = [*map(self._value, arguments)]
        if call.name in OWN:
            result = OWN[call.name](*arguments)
        else:
            function = reduce(getattr, call.name.split("."), torch.ops)
            named = dict(zip((a.name for a in function._schema.arguments), arguments, strict=True))
            result = function(**named)
        outputs = getattr(self.graph.values[output].value, "items", [output])
        results = result if isinstance(result, tuple) else [result]
        self.values |= dict(zip(outputs, results, strict=True))
        made_something = isinstance(results[0], torch.Tensor) and results[0].numel()
        return made_something and "prepack" not in call.name

    def _value(self, index):
        value = self.graph.values[index].value
        kind = type(value).__name__
        if kind in ("VkTensor", "SymInt"):
            return self.values[index]
        if kind == "ValueList":
            return [*map(self._value, value.items)]
        return next(iter(vars(value).values()), None)
