"""Matrix products by the quickest library at hand."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from distsgda import _torch

# oneDNN's float32 product is twice as fast as MKL's on AMD processors, but costs more to call.
SMALLEST_SIDE = 16
SMALLEST_VOLUME = 2**20
_ONEDNN = _torch.HAS_ONEDNN_LINEAR


def _suits_onednn(left: Tensor, right: Tensor) -> bool:
    return (
        _ONEDNN
        and left.is_cpu
        and left.dtype == torch.float32
        and min(*left.shape, right.shape[1]) >= SMALLEST_SIDE
        and left.numel() * right.shape[1] >= SMALLEST_VOLUME
        and (right.is_contiguous() or right.stride() == (1, right.shape[0]))
    )


def _by_onednn(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    return _torch.onednn_linear(left, right.t(), bias)


def product(left: Tensor, right: Tensor) -> Tensor:
    """left @ right."""
    return _by_onednn(left, right) if _suits_onednn(left, right) else torch.mm(left, right)


def affine(bias: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """bias + left @ right."""
    if _suits_onednn(left, right) and bias.shape == right.shape[1:] and bias.is_contiguous():
        return _by_onednn(left, right, bias)
    if _suits_onednn(left, right):
        return _by_onednn(left, right).add_(bias)
    return torch.addmm(bias, left, right)


def add_product(target: Tensor, left: Tensor, right: Tensor, factor: float) -> None:
    """target += factor · left @ right, in one pass over the target where the product is thin."""
    if _suits_onednn(left, right):
        target.add_(_by_onednn(left, right), alpha=factor)
    else:
        target.addmm_(left, right, alpha=factor)


class QuickLayers(TorchFunctionMode):
    """A torch function mode in which linear layers that need no gradient use `affine`."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is torch.nn.functional.linear and len(args) == 3 and all(map(_is_plain, args)):
            rows, weight, bias = args
            if rows.ndim == weight.ndim == 2 and rows.dtype == weight.dtype == bias.dtype:
                return affine(bias, rows, weight.t())
        return func(*args, **(kwargs or {}))


class QuickProducts(_torch.DispatchMode):
    """A dispatch mode in which matrix products use `product` and `affine`, under vmap too."""

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function not in _QUICK or kwargs or not all(type(each) is Tensor for each in args):
            return function(*args, **(kwargs or {}))
        *others, left, right = args
        if not (left.layout == right.layout == torch.strided and left.dtype == right.dtype):
            return function(*args)
        # The weights of several models are views with gaps, and are cheap to copy.
        if right.numel() < left.numel() and not right.t().is_contiguous():
            right = right.contiguous()
        return _QUICK[function](*others, left, right)


_QUICK: dict[Any, Callable[..., Tensor]] = {
    torch.ops.aten.mm.default: product,
    torch.ops.aten.addmm.default: affine,
}


def _is_plain(tensor: object) -> bool:
    return type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.requires_grad
