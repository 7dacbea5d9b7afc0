"""Spare ExecuTorch's passes the work that they repeat. The file that they write stays the same.

Like `upstream.py`, this reaches into private names of the release that `pyproject.toml` pins.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from unittest import mock

import torch
import torch.fx.config
from executorch.backends.xnnpack._passes import ConvertToLinearPass
from executorch.exir.backend.canonical_partitioners.group_partitioner import GroupBasedPartitioner
from executorch.exir.dialects._ops import ops
from executorch.exir.dialects.edge._ops import EdgeOpOverload
from executorch.exir.pass_base import ExportPass, PassResult
from executorch.exir.passes import NormalizeTransposePass, ReplaceBrokenOpsWithFunctionalOpsPass
from torch._export.pass_base import _ExportPassBaseDeprecatedDoNotUse as TorchPass
from torch._subclasses import FakeTensor
from torch.fx import Graph, GraphModule, Interpreter
from torch.fx.graph import CodeGen

READ_NUMBER = torch.ops.aten._local_scalar_dense.default  # `.item()`
# A `bmm` would count only if it came from a linear layer, and we keep those whole.
PRODUCTS = (ops.edge.aten.mm.default, ops.edge.aten.addmm.default)
PLAIN_VALUES = (int, float, str, torch.dtype, torch.device, torch.layout, torch.memory_format)


@contextmanager
def without_repeated_work() -> Iterator[None]:
    """Trace, lower and write inside this. It patches classes, so keep to one thread."""
    with (
        _remembering_shapes(),
        _compiling_on_first_call(),
        _only_for(ConvertToLinearPass, lambda operator: operator in PRODUCTS),
        _only_for(NormalizeTransposePass, lambda operator: operator is torch.ops.aten.t.default),
        _only_for(ReplaceBrokenOpsWithFunctionalOpsPass, _is_view),
        _refusing_cycles_quickly(),
        mock.patch.object(torch.fx.config, "do_not_emit_stack_traces", True),  # a file has none
    ):
        yield


@contextmanager
def _remembering_shapes() -> Iterator[None]:
    """Let the passes share what they learn of each operator's result.

    Each pass runs the whole graph on fake tensors, which have a shape and no data. Most change
    nothing, and so call the same operators on the very same tensors as the pass before.
    """
    memory = _Memory()
    with (
        mock.patch.object(ExportPass, "_fx", memory.used_in(ExportPass._fx)),
        mock.patch.object(TorchPass, "_fx", memory.used_in(TorchPass._fx)),
    ):
        yield


class _Memory(Interpreter):
    """Runs operators for a pass, but each only once on the same arguments."""

    def __init__(self) -> None:
        super().__init__(GraphModule(torch.nn.Module(), Graph()))
        self.results: dict[Hashable, Any] = {}
        self.arguments: list[Any] = []  # kept alive, so that no other object gets one's `id`
        self.recorded: Any = None  # the result that the graph has for the present call

    def used_in(self, add_call: Callable[..., Any]) -> Callable[..., Any]:
        def with_memory(a_pass: Any, *call: Any) -> Any:
            *_, meta = call
            self.recorded = meta.data.get("val")
            a_pass.interpreter = self
            return add_call(a_pass, *call)

        return with_memory

    def call_function(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if _is_plain_partition(target, args) and self.recorded is not None:
            return self.recorded  # no pass changes a partition, so its operators need not run
        operator = target._op if isinstance(target, EdgeOpOverload) else target
        if operator is READ_NUMBER and isinstance(self.recorded, torch.SymInt):
            return self.recorded  # with a new symbol for it, every size after it would be new too
        key = (operator, _identity(args), _identity(list(kwargs.items())))
        if key not in self.results:
            result = super().call_function(target, args, kwargs)
            # With the old tensor in its place, the calls that follow are remembered ones again.
            self.results[key] = self.recorded if _are_alike(result, self.recorded) else result
            self.arguments.append((args, kwargs))
        return self.results[key]


def _is_plain_partition(target: Any, args: tuple[Any, ...]) -> bool:
    """One that changes buffers has them among its recorded results, until it is run again."""
    if target is not torch.ops.higher_order.executorch_call_delegate:
        return False
    return not args[0].original_module.graph_signature.buffers_to_mutate


def _are_alike(one: Any, other: Any) -> bool:
    """Whether two fake tensors can stand for each other. Integers may carry a size's symbol."""
    layouts = [
        str((each.dtype, each.shape, each.stride(), each.storage_offset()))
        for each in (one, other)
        if isinstance(each, FakeTensor) and each.is_floating_point() and each.constant is None
    ]
    return len(layouts) == 2 and layouts[0] == layouts[1]


def _identity(argument: Any) -> Hashable:
    if isinstance(argument, list | tuple):
        return tuple(_identity(item) for item in argument)
    if isinstance(argument, PLAIN_VALUES):
        return repr(argument)  # which tells 1 from 1.0 and True
    return id(argument)


@contextmanager
def _compiling_on_first_call() -> Iterator[None]:
    """Put off making Python code of a graph until it is called, which most of them never are."""
    compile_now = GraphModule.recompile

    def compile_and_call(module: GraphModule, *args: Any, **kwargs: Any) -> Any:
        compile_now(module)
        return module.forward(*args, **kwargs)

    def compile_later(module: GraphModule) -> None:
        if type(module.graph._codegen) is CodeGen:
            type(module).forward = compile_and_call  # each graph module has a class of its own
            module._code = ""  # upstream formats it for a debug log
        else:  # it takes nested arguments, and the tracer reads their names from its code
            compile_now(module)

    with mock.patch.object(GraphModule, "recompile", compile_later):
        yield


def _only_for(a_pass: Any, concerns: Callable[[Any], bool]) -> AbstractContextManager[Any]:
    """A pass runs the whole graph. Skip this one if the graph has no operator that concerns it."""
    run = a_pass.call

    def run_if_needed(instance: ExportPass, graph_module: GraphModule) -> PassResult:
        if any(concerns(node.target) for node in graph_module.graph.nodes):
            return run(instance, graph_module)
        return PassResult(graph_module, modified=False)

    return mock.patch.object(a_pass, "call", run_if_needed)


def _is_view(operator: Any) -> bool:
    return getattr(operator, "is_view", False)


def _refusing_cycles_quickly() -> AbstractContextManager[Any]:
    """The partitioner tries to merge each pair of partitions. For most, that makes a cycle."""
    can_merge = GroupBasedPartitioner._can_merge_partitions

    def can_merge_quickly(partitioner: Any, one: int, other: int, partitions: Any) -> bool:
        inside = {*partitions[one].nodes, *partitions[other].nodes}
        readers = {user for node in inside for user in node.users} - inside
        after = partitioner.dependency_viewer.downstreams_of
        if any(inside & after(reader) for reader in readers):
            return False
        return can_merge(partitioner, one, other, partitions)

    return mock.patch.object(GroupBasedPartitioner, "_can_merge_partitions", can_merge_quickly)
