"""Compile a stack's kernel to C++ with Inductor.

This module and `hints` use Inductor's inner interface, because `torch.compile` wraps a kernel in
guards and autograd bookkeeping that take several times as long as a small step does. If the
interface changes, the run says so and uses the uncompiled kernel.
"""

import copy
import hashlib
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import cycle
from pathlib import Path
from types import FunctionType, MethodType
from typing import Any

import torch
from filelock import FileLock
from torch import Tensor
from torch.fx import GraphModule, Node

from distsgda.engine.stacked import Kernel

OPTIONS = {
    # The engine builds every argument itself, and checks the kernel before it is used.
    "size_asserts": False,
    "alignment_asserts": False,
    # A pool of compiler processes takes longer to start than one kernel takes to build.
    "compile_threads": 1,
}
ANY_ROW_COUNT = 2**31
"""Tables are declared this long, so that other shards reuse the kernel. It only indexes them."""
CACHED_BYTES = 2**23
"""A larger stack would come from memory again in a second pass."""


def has_compiler() -> bool:
    usual = "clang++" if sys.platform == "darwin" else "g++"
    return shutil.which(os.environ.get("CXX", usual)) is not None


def compile_kernel(
    graph: GraphModule, arguments: list[Tensor], columns: range, threads: int
) -> Kernel:
    """`columns` are the places of the table's tensors among the arguments. It runs once on them."""
    from torch._subclasses import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    from distsgda.engine.hints import add_hints  # Inductor takes seconds to import.

    graph = GraphModule(graph, copy.deepcopy(graph.graph))
    inputs = graph.graph.find_nodes(op="placeholder")
    tables = [node for node in inputs[columns.start : columns.stop] if _is_only_indexed(node)]
    add_hints(graph.graph, tables)
    graph.recompile()
    with FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True):
        examples = [_stand_in(t, node in tables) for t, node in zip(arguments, inputs, strict=True)]
    is_cached = sum(leaf.nbytes for leaf in arguments[: columns.start]) <= CACHED_BYTES
    return _keeping_buffers(_build(graph, examples, threads, is_cached), arguments)


def _build(graph: GraphModule, examples: list[Tensor], threads: int, is_cached: bool) -> MethodType:
    from torch._functorch import config as autograd_config
    from torch._inductor.choices import InductorChoices
    from torch._inductor.compile_fx import compile_fx, compile_fx_inner
    from torch._inductor.runtime.cache_dir_utils import cache_dir
    from torch._inductor.virtualized import V

    from distsgda.engine.hints import FetchingFirst

    built: list[Any] = []

    def keep(*inputs: Any, **options: Any) -> Any:
        built.append(compile_fx_inner(*inputs, **options))
        return built[0]

    form = f"{graph.code}{[example.shape for example in examples]}{threads}"
    name = hashlib.sha256(form.encode()).hexdigest()[:16]
    with (
        _first_alone(Path(cache_dir()) / f"distsgda-{name}"),
        torch.no_grad(),
        autograd_config.patch(enable_autograd_cache=False),
        V.set_choices_handler(FetchingFirst() if is_cached else InductorChoices()),
    ):
        compile_fx(graph, examples, keep, OPTIONS | {"cpp.threads": threads})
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
