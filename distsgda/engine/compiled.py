"""The compiled engine's kernel: the vectorised graph, compiled to C++ by Inductor.

It uses Inductor's inner interface, because `torch.compile` wraps a kernel in guards and autograd
bookkeeping that take several times as long as a small step does. If the interface changes, the run
says so and uses the uncompiled kernel.
"""

import copy
import hashlib
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import cycle
from operator import attrgetter
from pathlib import Path
from types import FunctionType, MethodType
from typing import Any

import torch
from filelock import FileLock
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from distsgda import _torch
from distsgda.engine.kernel_cache import cache_folder, remove_damaged
from distsgda.engine.tracing import aten
from distsgda.engine.vectorised import Kernel
from distsgda.errors import raise_if_out_of_memory

OPTIONS = {
    # The engine builds every argument itself, and checks the kernel before it is used.
    "size_asserts": False,
    "alignment_asserts": False,
    # A pool of compiler processes takes longer to start than one kernel takes to build.
    "compile_threads": 1,
}
ANY_ROW_COUNT = 2**31
"""Tables are declared this long, so that other shards reuse the kernel. It only indexes them."""
WIDE_BROADCAST = 16
"""A value that is used this many times is worth storing."""


def has_compiler() -> bool:
    """Whether Inductor will find a C++ compiler."""
    usual = "clang++" if sys.platform == "darwin" else "g++"
    return shutil.which(os.environ.get("CXX", usual)) is not None


def compile_kernel(
    graph: GraphModule, arguments: list[Tensor], columns: range, threads: int
) -> Kernel:
    """Compile a kernel, and run it once on `arguments`, of which `columns` are the data's."""
    graph = GraphModule(graph, copy.deepcopy(graph.graph))
    constants = _constants_as_inputs(graph)
    arguments = [*arguments, *constants]
    inputs = graph.graph.find_nodes(op="placeholder")
    tables = [node for node in inputs[columns.start : columns.stop] if _is_only_indexed(node)]
    _add_hints(graph.graph, tables)
    graph = GraphModule(graph, graph.graph)  # It keeps only the attributes that the graph reads.
    with _torch.FakeTensorMode(shape_env=_torch.ShapeEnv(), allow_non_fake_inputs=True):
        examples = [_stand_in(t, node in tables) for t, node in zip(arguments, inputs, strict=True)]
    call = _build_in_cache(graph, examples, threads)
    kernel = _keeping_buffers(call, arguments)
    return (lambda given: kernel([*given, *constants])) if constants else kernel


def _constants_as_inputs(module: GraphModule) -> list[Tensor]:
    """Make the tensors that a loss closes over the graph's last inputs, and return them."""
    graph, constants = module.graph, []
    for node in graph.find_nodes(op="get_attr"):
        constants.append(attrgetter(node.target)(module).detach())
        with graph.inserting_after(graph.find_nodes(op="placeholder")[-1]):
            given = graph.placeholder(f"constant{len(constants)}")
        given.meta["val"] = constants[-1]
        node.replace_all_uses_with(given)
        graph.erase_node(node)
    return constants


def _build_in_cache(graph: GraphModule, examples: list[Tensor], threads: int) -> MethodType:
    form = f"{graph.code}{[example.shape for example in examples]}{threads}"
    name = f"distsgda-{hashlib.sha256(form.encode()).hexdigest()[:16]}"
    with cache_folder() as folder:
        remove_damaged(folder)
        was_built = (folder / name).exists()
        try:
            with _first_alone(folder / name):
                return _build(graph, examples, threads)
        except Exception as error:
            raise_if_out_of_memory(error)
            if not (was_built or isinstance(error, OSError)):
                raise
    with cache_folder(fresh=True):  # The fault lies in the cache, and not in the graph.
        _torch.clear_caches()
        return _build(graph, examples, threads)


def _build(graph: GraphModule, examples: list[Tensor], threads: int) -> MethodType:
    built: list[Any] = []

    def keep(*inputs: Any, **options: Any) -> Any:
        built.append(_torch.compile_fx_inner(*inputs, **options))
        return built[0]

    with torch.no_grad(), _torch.config.patch(enable_autograd_cache=False):
        _torch.compile_fx(graph, examples, keep, OPTIONS | {"cpp.threads": threads})
    return built[0].current_callable


def _keeping_buffers(call: MethodType, arguments: list[Tensor]) -> Kernel:
    """A copy of Inductor's wrapper that allocates on its first call alone. It has no branches."""
    buffers: list[Tensor] = []

    def allocate(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        buffers.append(torch.empty_strided(shape, strides, dtype=dtype))
        return buffers[-1]

    scope = call.__func__.__globals__ | {"empty_strided_cpu": allocate}
    kernel = MethodType(FunctionType(call.__code__, scope), call.__self__)
    kernel([*arguments])
    in_turn = cycle(buffers)
    scope["empty_strided_cpu"] = lambda shape, strides, dtype: next(in_turn)
    return kernel


@contextmanager
def _first_alone(marker: Path) -> Iterator[None]:
    """One process of a host builds a kernel. The others wait, then all read it from the cache."""
    with FileLock(marker.with_suffix(".lock")):
        if not marker.exists():
            yield
            marker.touch()
            return
    yield


def _is_only_indexed(node: Node) -> bool:
    return all(user.target is torch.ops.aten.index.Tensor for user in node.users)


def _stand_in(tensor: Tensor, any_length: bool) -> Tensor:
    shape = (ANY_ROW_COUNT, *tensor.shape[1:]) if any_length else tensor.shape
    return torch.empty_strided(shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)


def _add_hints(graph: Graph, tables: list[Node]) -> None:
    """Steer Inductor to quicker loops. `tables` are inputs that the rows drawn only index.

    Inductor vectorises along the last axis that is contiguous in every operand. In a gradient's
    sum over the batch, that would be the batch, gathered one number at a time. So the rows drawn
    and their factors are stored with the replicas innermost, which leaves the features.
    """
    for lookup in [user for table in tables for user in table.users]:
        lookup.target = _torch.UNSAFE_INDEX  # Our own rows need no range check.
        rows = lookup.all_input_nodes[-1]
        if lookup.meta["val"].ndim > rows.meta["val"].ndim and rows.meta["val"].shape[-1] > 1:
            _store(rows, lookup, reverse=True)
    for node in graph.nodes:
        if torch.Tag.pointwise not in getattr(node.target, "tags", ()):
            continue
        is_summed = [user.target for user in node.users] == [aten.sum.dim_IntList]
        for operand in node.all_input_nodes:
            value, result = operand.meta["val"], node.meta["val"]
            # A replica's factor would be worked out again for each weight that it scales.
            if value.ndim and 0 < value.numel() * WIDE_BROADCAST <= result.numel():
                _store(operand, node, reverse=is_summed and result.stride(-1) != 1)


def _store(operand: Node, user: Node, reverse: bool) -> None:
    """Have an operand written to memory, as it is laid out or with its axes in reverse."""
    value = operand.meta["val"]
    if 0 in value.stride() and not reverse:  # An expanded tensor cannot be written as it lies.
        return
    strides = torch.empty(value.shape[::-1], device="meta").stride()[::-1]
    with user.graph.inserting_before(user):
        stored = user.graph.call_function(
            _torch.force_stride_order, (operand, strides if reverse else value.stride())
        )
    user.replace_input_with(operand, stored)
