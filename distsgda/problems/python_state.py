"""The values that users' code keeps in Python, to tell whether a call changes them."""

import gc
import io
import sys
import warnings
from collections import deque
from collections.abc import Collection, Iterator
from types import (
    CodeType,
    FrameType,
    GeneratorType,
    MappingProxyType,
    MethodWrapperType,
    ModuleType,
)
from typing import Any

import numpy as np
from omegaconf import Container
from torch import Tensor

from distsgda.out_of_memory import raise_if_out_of_memory
from distsgda.problems.generators import Generator
from distsgda.problems.reach import Reach, attributes

_SEEN_WHOLE = (Tensor, np.ndarray, Generator, CodeType, ModuleType, Container, type)
_WITHOUT_VALUES = ("_abc", "_thread", "typing", "torch", "numpy", "pandas")
"""Packages whose objects, if they cannot be read, are locks, caches and constants."""


class PythonState(Reach):
    """A `Reach` that also looks into iterators and the standard library's objects.

    Its digest compares two moments of one process, and so cannot serve as a fingerprint.
    """

    def __init__(self, root: Any, ignored: Collection[int] = ()) -> None:
        self.is_hidden = False
        """Whether some object's state cannot be read, so that it may change unseen."""
        super().__init__(root, ignored)

    def may_differ_from(self, earlier: "PythonState") -> bool:
        """Whether a value has changed, or could have."""
        return self.is_hidden or self.digest != earlier.digest

    def _members(self, value: Any) -> list[Any]:
        members = super()._members(value)
        if isinstance(value, _SEEN_WHOLE) or type(value) in (dict, list, tuple):
            return members
        if isinstance(value, MethodWrapperType):  # Such as `iterator.__next__`.
            return [value.__self__]
        if isinstance(value, GeneratorType):
            # Its referents are its variables, and the iterators of the loops that it is in.
            held = [part for part in gc.get_referents(value) if not isinstance(part, FrameType)]
            return [value.gi_frame and value.gi_frame.f_lasti, *held]
        if isinstance(value, set | frozenset | MappingProxyType):
            return [*members, len(value)]
        if isinstance(value, dict | list | tuple | deque):
            return [*members, *attributes(value)]
        package = str(type(value).__module__).partition(".")[0]
        is_read = package not in sys.stdlib_module_names and hasattr(value, "__dict__")
        if is_read or callable(value) or hasattr(value, "__get__"):
            return members
        return [*members, *self._as_pickled(value, package)]

    def _as_pickled(self, value: Any, package: str) -> list[Any]:
        try:
            with warnings.catch_warnings(action="ignore"):
                return [value.__reduce_ex__(4)[1:3]]
        except Exception as error:  # Each type refuses in its own way.
            raise_if_out_of_memory(error)
        if isinstance(value, io.IOBase):
            self.is_hidden |= not (value.closed or value.writable())
        else:
            self.is_hidden |= isinstance(value, Iterator) or package not in _WITHOUT_VALUES
        return []
