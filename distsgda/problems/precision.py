"""A default dtype for one thread. `torch.set_default_dtype` would change every thread's."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from distsgda import _torch
from distsgda._torch import pytree
from distsgda.per_thread import Overrides

_RANDOM = {torch.rand, torch.randn}
"""They get their dtype beforehand, since a second call would draw other numbers."""
_FROM_TENSORS = {torch.tensor, torch.full, torch.arange, torch.linspace, torch.logspace}
"""They take a `dtype`, and may be given tensors in place of numbers."""
_CASTS = {Tensor.float, Tensor.double, Tensor.type, Tensor.cfloat, Tensor.cdouble}  # type: ignore[attr-defined]
BACKWARD = {torch.autograd.grad, torch.autograd.backward, Tensor.backward}
"""They run users' code again, as for activation checkpointing."""


class DefaultDtype(TorchFunctionMode):
    """Gives `dtype` to new tensors, and to integers that become floats, by naming it in each call.

    A traced graph therefore records it, and needs no default when it runs.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = self._reported = dtype
        self._query = Overrides(torch, {"get_default_dtype": lambda: self._reported})

    @contextmanager
    def applied(self) -> Iterator[None]:
        """It does nothing if `dtype` is this thread's default already."""
        default = torch.get_default_dtype()
        if default == self.dtype:
            yield
            return
        self._unwanted = default, default.to_complex()
        with self._query.applied(), self:
            yield

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in BACKWARD:
            return _torch.call_within_mode(self, func, types, args, kwargs)
        # While tracing, torch works out a result's dtype in Python, and must find the true one.
        self._reported = self._unwanted[0]
        try:
            return self._call(func, args, kwargs)
        finally:
            self._reported = self.dtype

    def _call(self, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if func in _RANDOM or func is torch.normal:
            typed = _names_a_dtype(args, kwargs)
            return func(*args, **kwargs if typed else kwargs | {"dtype": self.dtype})
        result = func(*args, **kwargs)
        if not isinstance(result, Tensor) or result.dtype not in self._unwanted:
            return result
        if func in _CASTS or _names_a_dtype(args, kwargs):
            return result
        dtype = self.dtype.to_complex() if result.is_complex() else self.dtype
        if func in _FROM_TENSORS or not _has_tensor(args, kwargs):
            return func(*args, **kwargs | {"dtype": dtype})
        # The condition of `where` stays boolean, and its numbers decide the result's dtype.
        kind = float if func in (torch.where, Tensor.where) else Tensor

        def cast(value: Any) -> Any:
            return torch.as_tensor(value, dtype=self.dtype) if isinstance(value, kind) else value

        args, kwargs = pytree.tree_map(cast, (args, kwargs))
        return func(*args, **kwargs)


def _has_tensor(*given: Any) -> bool:
    return any(isinstance(value, Tensor) for value in pytree.tree_leaves(given))


def _names_a_dtype(*given: Any) -> bool:
    """Whether an argument decides the result's dtype, so that the default plays no part."""
    for value in pytree.tree_leaves(given):
        dtype = getattr(value, "dtype", value)
        if isinstance(dtype, torch.dtype) and (dtype.is_floating_point or dtype.is_complex):
            return True
        if (isinstance(dtype, np.dtype) and dtype.kind in "fc") or value is float:
            return True
    return False
