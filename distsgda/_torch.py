"""Every use of torch's private names, so that a new release of torch is checked in one file.

If a name that a fast engine needs is gone, the run says so and uses a slower engine.
tests/test_private_names.py fails for each name that is gone.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pkgutil import resolve_name
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["DispatchMode", "pytree"]

LAZY = {
    "DataDependentOutputException": "torch._subclasses.fake_tensor",
    "DynamicOutputShapeException": "torch._subclasses.fake_tensor",
    "FakeTensorMode": "torch._subclasses.fake_tensor",
    "GuardOnDataDependentSymNode": "torch.fx.experimental.symbolic_shapes",
    "ShapeEnv": "torch.fx.experimental.symbolic_shapes",
    "make_fx": "torch.fx.experimental.proxy_tensor",
    "config": "torch._functorch",
    "clear_caches": "torch._inductor.utils",
    "compile_fx": "torch._inductor.compile_fx",
    "compile_fx_inner": "torch._inductor.compile_fx",
    "force_stride_order": "torch._inductor.inductor_prims",
}
"""Attributes of this module that are imported on first use, since Inductor takes seconds."""

UNSAFE_VIEW = torch.ops.aten._unsafe_view.default
UNSAFE_INDEX = torch.ops.aten._unsafe_index.Tensor
UNFUSED_ATTENTION = torch.ops.aten._scaled_dot_product_attention_math.default
WITHOUT_VALUES = {"tracing_mode": "fake", "_allow_non_fake_inputs": True}
"""Options of `make_fx` to trace on tensors that have only shapes."""
FLAT_WEIGHTS = "_flat_weights"
"""The attribute in which a recurrent layer lists its parameters again."""
HAS_ONEDNN_LINEAR = torch.backends.mkldnn.is_available() and hasattr(
    torch.ops.mkldnn, "_linear_pointwise"
)


def __getattr__(name: str) -> Any:
    if name not in LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        return resolve_name(f"{LAZY[name]}:{name}")
    except AttributeError:  # It is a module that has not been imported yet.
        return resolve_name(f"{LAZY[name]}.{name}")


class DispatchMode(TorchDispatchMode):
    """A mode that sees each operator that its own thread runs, without importing Dynamo."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def onednn_linear(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`torch.nn.functional.linear` by oneDNN, where `HAS_ONEDNN_LINEAR`."""
    return torch.ops.mkldnn._linear_pointwise.default(rows, weight, bias, "none", [], "")


def declared_arguments(operator: Any) -> list[Any]:
    """The arguments in an operator's schema. A Python function has none."""
    return getattr(getattr(operator, "_schema", None), "arguments", [])


def is_mutating(operator: Any) -> bool:
    """Whether an operator's schema says that it writes to an argument."""
    return any(argument.is_write for argument in declared_arguments(operator))


@functools.cache
def overload_with_generator(operator: Any) -> Any:
    """The form of a random operator that takes `generator=` too, or None."""

    def arguments(overload: Any) -> dict[str, str]:
        return {each.name: str(each.type) for each in declared_arguments(overload)}

    wanted, packet = (
        arguments(operator) | {"generator": "Optional[Generator]"},
        operator.overloadpacket,
    )
    overloads = [operator, *(getattr(packet, name) for name in packet.overloads())]
    return next((each for each in overloads if arguments(each) == wanted), None)


def call_in_parts(operator: Any, args: Any, kwargs: Any) -> Any:
    """Call an operator by the others that torch's C++ composes it of, or return NotImplemented."""
    composite = torch.DispatchKey.CompositeImplicitAutograd
    if torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), composite):
        return operator._op_dk(composite, *args, **kwargs)
    return NotImplemented


def call_within_mode(
    mode: Any, function: Callable[..., Any], types: Any, args: Any, kwargs: Any
) -> Any:
    """Call a function that a function mode has caught, so that the mode sees its inner calls too.

    Where torch cannot do that, the inner calls go unseen.
    """
    redispatch = getattr(torch.overrides, "redispatch_function", None)
    if redispatch is None:
        return function(*args, **kwargs)
    with mode:
        return redispatch(function, types, args, kwargs)


def storage_id(tensor: Tensor) -> int:
    """A number that is equal for views of one tensor, even of one without memory."""
    return tensor.untyped_storage()._cdata


def assumes_sizes(graph: Any) -> bool:
    """Whether a trace took something for granted about a size that depends on the data."""
    mode = graph.graph.find_nodes(op="placeholder")[0].meta["val"].fake_mode
    return any(mode.shape_env.deferred_runtime_asserts.values())


def tensor_stores(module: nn.Module) -> list[Any]:
    """The dicts in which a module keeps its own parameters and buffers."""
    return [module._parameters, module._buffers]


def forward_pre_hooks(module: nn.Module) -> list[Any]:
    """The hooks that run before a module's `forward`."""
    return [*module._forward_pre_hooks.values()]


def has_gradient_hook(tensor: Tensor) -> bool:
    """Whether `register_hook` was called on the tensor."""
    return bool(tensor._backward_hooks)


@contextmanager
def without_vmap_warnings() -> Iterator[None]:
    """Silence the warning that vmap has to loop over an operator."""
    enable = getattr(torch._C._functorch, "_set_vmap_fallback_warning_enabled", lambda _: None)
    enable(False)
    try:
        yield
    finally:
        enable(True)
