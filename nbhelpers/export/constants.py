"""A module's constants, as the bytes that a traced file would hold for them."""

import hashlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from nbhelpers.backends import VULKAN
from nbhelpers.export.graph import Graph
from nbhelpers.export.layers import QuantizedLinear
from nbhelpers.quantize.weights import packed

LARGEST_SCALAR = 16  # in bytes


class Constant(NamedTuple):
    """One of a module's parameters or buffers."""

    dtype: str
    shape: list[int]
    data: memoryview  # as its back end stores it
    sha256: str  # of `data`, and empty if that `is_structural`


def is_structural(data: memoryview | bytes) -> bool:
    """Whether these bytes count as part of the graph, and not as weights that can be replaced.

    The exporter may act on the value of a scalar or of zeros. It also makes such tensors itself,
    and stores them as one with any equal tensor of ours.
    """
    return len(data) <= LARGEST_SCALAR or not np.frombuffer(data, np.uint8).any()


def constants_of(model: nn.Module, graph: Graph, backend: str) -> dict[str, Constant]:
    """Each constant of `model`, by its name. `model` is `graph`, or wraps it."""
    on_the_gpu = set(graph.modules()) if backend == VULKAN.name else set()
    constants = {}
    for path, module in model.named_modules():
        for name, tensor in _own_tensors(module):
            if module in on_the_gpu:
                stored = _as_vulkan_stores(tensor, graph.options.fp16)
            elif isinstance(module, QuantizedLinear):
                stored = _as_xnnpack_stores(tensor, name, module.bits)
            else:
                stored = tensor
            constants[f"{path}.{name}"] = _constant(tensor, stored)
    return constants


def _own_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """A layer's list of parameters counts as the layer's own."""
    if not isinstance(module, nn.ParameterList):
        recurse = isinstance(module, QuantizedLinear)
        yield from module.named_parameters(recurse=recurse, remove_duplicate=False)
        yield from module.named_buffers(recurse=recurse, remove_duplicate=False)


def _constant(tensor: Tensor, stored: Tensor) -> Constant:
    data = stored.detach().reshape(-1).view(torch.uint8).numpy().data
    sha256 = "" if is_structural(data) else hashlib.sha256(data).hexdigest()
    return Constant(str(tensor.dtype), list(tensor.shape), data, sha256)


def _as_vulkan_stores(tensor: Tensor, fp16: bool) -> Tensor:
    """As upstream's `VkGraphBuilder` does, for the types that our graph has."""
    if fp16 and tensor.dtype == torch.float32:
        largest = torch.finfo(torch.float16).max
        return tensor.clamp(-largest, largest).half()
    return tensor


def _as_xnnpack_stores(tensor: Tensor, name: str, bits: int) -> Tensor:
    """As upstream's `NodeVisitor` does, for one of a quantized layer's tensors."""
    is_integers, is_scales = name == "weight.0", name == "weight.1"
    if bits == 4 and is_scales:
        return tensor.bfloat16()
    if bits == 4 and is_integers:
        return packed(tensor)
    return tensor
