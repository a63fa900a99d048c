"""Lets code that was written for a CPU run on a GPU, by moving the tensors that it brings along."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from distsgda import _torch
from distsgda._torch import pytree
from distsgda.errors import raise_if_out_of_memory
from distsgda.problems.precision import BACKWARD


class OnDevice(TorchFunctionMode):
    """Moves new tensors to `device`, and older ones when a call fails for their being on the CPU.

    `torch.set_default_device` would serve only the first kind, and would break a CPU's generator.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in BACKWARD:
            return _torch.call_within_mode(self, func, types, args, kwargs)
        if func in (Tensor.numpy, Tensor.__array__):
            return func(args[0].cpu(), *args[1:], **kwargs)
        if func in REPEATABLE and args and args[0].requires_grad and not args[0].is_cpu:
            return REPEATABLE[func](func, *args, **kwargs)
        try:
            result = func(*args, **kwargs)
        except RuntimeError as error:
            raise_if_out_of_memory(error)
            if {t.is_cpu for t in _tensors(args, kwargs)} != {True, False}:
                raise
            # A write to a copy would be lost, so the other operands come to its target.
            home = args[0].device if _writes_to_first(func, args) else self.device
            args, kwargs = pytree.tree_map_only(Tensor, lambda t: t.to(home), (args, kwargs))
            return func(*args, **kwargs)
        is_new = isinstance(result, Tensor) and result.is_cpu and not _tensors(args, kwargs)
        return result.to(self.device) if is_new and kwargs.get("device") is None else result


def _average_pool(
    axes: int, pool: Callable[..., Tensor], input: Tensor, output_size: Any
) -> Tensor:
    """Adaptive average pooling as one matrix product for each axis."""
    sizes = pool(input.detach(), output_size).shape[-axes:]
    if sizes.numel() == 1:  # torch takes a plain mean.
        return pool(input, output_size)
    for size in sizes:
        input = input.movedim(-axes, -1)
        identity = torch.eye(input.shape[-1], dtype=input.dtype, device=input.device)
        input = input @ functional.adaptive_avg_pool1d(identity, size)
    return input


def _max_pool(
    axes: int, pool: Callable[..., Any], input: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    """Max pooling as a lookup of the largest entries."""
    _, places = pool(input.detach(), *args, **kwargs | {"return_indices": True})
    return input.flatten(-axes).gather(-1, places.flatten(-axes)).view(places.shape)


REPEATABLE = {
    getattr(functional, f"adaptive_{name}_pool{axes}d"): partial(form, axes)
    for name, form in (("avg", _average_pool), ("max", _max_pool))
    for axes in (1, 2, 3)
} | {functional.max_pool3d: partial(_max_pool, 3)}
"""Other forms of layers whose own gradient a GPU sums in no fixed order, which would part twins."""


def keep_recurrent_layers_from_cudnn(players: nn.Module) -> None:
    """cuDNN would move a replica's weights to a buffer of its own, and draw dropout unkeyed."""
    for layer in players.modules():
        if isinstance(layer, nn.RNNBase):
            for name in ("forward", "flatten_parameters"):
                setattr(layer, name, _without_cudnn()(getattr(layer, name)))


@contextmanager
def _without_cudnn() -> Iterator[None]:
    enabled, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = enabled


def _tensors(*given: Any) -> list[Tensor]:
    return [value for value in pytree.tree_leaves(given) if isinstance(value, Tensor)]


def _writes_to_first(func: Callable[..., Any], args: Any) -> bool:
    name = getattr(func, "__name__", "")
    is_operator = name.startswith("__")
    writes = name.startswith(("__i", "__setitem")) if is_operator else name.endswith("_")
    return writes and isinstance(args[0], Tensor)
