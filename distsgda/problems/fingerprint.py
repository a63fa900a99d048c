"""Digests of users' code, with the helpers, closures, globals and attributes that it uses."""

import dis
import functools
import gc
import hashlib
import io
import itertools
import numbers
import re
import sys
import warnings
from collections import OrderedDict, deque
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import MISSING, fields, is_dataclass
from datetime import date, timedelta
from enum import Enum
from importlib import import_module
from pathlib import Path, PurePath
from types import (
    BuiltinMethodType,
    CodeType,
    FrameType,
    FunctionType,
    GeneratorType,
    MappingProxyType,
    MethodType,
    MethodWrapperType,
    ModuleType,
)
from typing import Any

import numpy as np
import torch
from omegaconf import Container, OmegaConf
from torch import Tensor, nn

from distsgda import _torch
from distsgda._torch import pytree
from distsgda.algorithms import Algorithm
from distsgda.algorithms.hooks import RoundHook
from distsgda.data.facts import DataFacts
from distsgda.errors import raise_if_out_of_memory
from distsgda.problems.players import tensors_of
from distsgda.problems.problem import Noise, Problem
from distsgda.problems.projections import Ball, Box, Simplex
from distsgda.seeding import Generator

_LIBRARIES = {"distsgda", "numpy", "scipy", "pandas", "sklearn", "torch", *sys.stdlib_module_names}
_PLAIN = (
    *(str, bytes, bytearray, numbers.Number, np.generic, type(None), type(...), Enum, range, slice),
    *(PurePath, date, timedelta, re.Pattern, itertools.count, torch.dtype, torch.device, np.dtype),
)
"""Their repr says all."""
_CHOICES = (Algorithm, RoundHook, Noise, Ball, Box, Simplex)
"""Of distsgda's own classes, only these and their subclasses are chosen by name."""
_SEEN_WHOLE = (Tensor, np.ndarray, Generator, CodeType, ModuleType, Container, type)
_WITHOUT_VALUES = ("_abc", "_thread", "typing", "torch", "numpy", "pandas")
"""Packages whose objects, if they cannot be read, are locks, caches and constants."""


def fingerprint(value: Any, weights: bool = True) -> str:
    """The digest that a run's folder keeps of its code, its start point or its graph.

    Without `weights`, the players' own tensors count by their shape alone.
    """
    problems = [] if weights else [p for p in pytree.tree_leaves(value) if isinstance(p, Problem)]
    own = [tensors_of("x", problem.x) | tensors_of("y", problem.y) for problem in problems]
    return Fingerprint(value, {id(tensor) for tensor in pytree.tree_leaves(own)}).digest


class Fingerprint:
    """A hash of all the code and values that `root` refers to, directly or through others.

    `digest` changes when any of them does, and `objects` holds them by id. The tensors whose ids
    are `ignored` count by their shape alone. Libraries count by name. Of distsgda only the user's
    choices and options count, so that a folder outlasts a release: the probe guards the rest.
    """

    def __init__(self, root: Any, ignored: Collection[int] = ()) -> None:
        self.objects: dict[int, Any] = {}
        self._ignored, self._hash = ignored, hashlib.sha256()
        places: dict[int, int] = {}
        waiting = [root]
        while waiting:
            value = waiting.pop()
            if isinstance(value, _PLAIN):
                self._note(repr(value))
            elif id(value) in places:
                self._note(f"again {places[id(value)]}")
            else:
                # Whether equal constants are one object depends on how their code was loaded.
                if not isinstance(value, tuple | frozenset | CodeType):
                    places[id(value)], self.objects[id(value)] = len(places), value
                members = self._members(value)
                kind = type(value)
                name = _chosen_name(kind) if _is_ours(kind.__module__) else kind.__qualname__
                self._note(f"{name} of {len(members)}")
                waiting += members
        self.digest = self._hash.hexdigest()[:16]

    def _note(self, text: str) -> None:
        self._hash.update(f"{text}\n".encode(errors="backslashreplace"))

    def _members(self, value: Any) -> list[Any]:
        if isinstance(value, Tensor):
            form = [str(value.shape), value.dtype, value.requires_grad]
            return form if id(value) in self._ignored else [*form, _content(value)]
        if isinstance(value, np.ndarray):
            content = value.tolist() if value.dtype.hasobject else _digest(value)
            return [value.shape, value.dtype, content]
        if isinstance(value, Generator | DataFacts):
            return []  # A run reseeds the one, and the data has a digest of its own.
        if isinstance(value, CodeType | FunctionType | MethodType | type | ModuleType):
            return _code_members(value)
        return _object_members(value)


class PythonState(Fingerprint):
    """A `Fingerprint` that also looks into iterators and the standard library's objects.

    Its digest compares two moments of one process, and so cannot be stored.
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
            return [*members, *_attributes(value)]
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


def _content(tensor: Tensor) -> Any:
    if tensor.layout != torch.strided:
        entries = tensor.to_sparse_coo().coalesce()
        return [entries.indices(), entries.values()]
    return _digest((tensor.float() if tensor.itemsize < 4 else tensor).numpy(force=True))


def _digest(array: np.ndarray) -> str:
    return hashlib.sha256(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data).hexdigest()


def _object_members(value: Any) -> list[Any]:
    package = str(type(value).__module__).partition(".")[0]
    if isinstance(value, Container):
        return [OmegaConf.to_container(value, resolve=True)]
    if package == "pandas" and hasattr(value, "to_numpy"):
        return [value.to_numpy(), *(axis.to_numpy() for axis in getattr(value, "axes", ()))]
    if isinstance(value, dict):
        # A subclass's own methods may load or compute what it does not hold yet.
        plain: Any = OrderedDict if isinstance(value, OrderedDict) else dict
        return [type(value), *plain.keys(value), *plain.values(value)]
    if isinstance(value, list | tuple | deque):
        return [type(value), *value]
    if isinstance(value, set | frozenset):
        return sorted(repr(entry) for entry in value if isinstance(entry, _PLAIN))
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, property | functools.cached_property):
        return [value.fget if isinstance(value, property) else value.func]
    if isinstance(value, BuiltinMethodType | np.ufunc):
        return [value.__name__, getattr(value, "__self__", None)]
    if package in sys.stdlib_module_names - {"argparse", "types"}:
        # A logger or an open file leads to state that changes from run to run.
        return [type(value), getattr(value, "__wrapped__", None)]
    return [type(value), *_attributes(value)]


def _attributes(value: Any) -> Iterator[Any]:
    """The names and values of an object's attributes, except derived ones and our defaults."""
    state: Any = object.__getstate__(value)  # None, the __dict__, or that and the slots.
    for part in state if isinstance(state, tuple) else [state]:
        for name, member in sorted((part or {}).items()):
            if isinstance(getattr(type(value), name, None), functools.cached_property):
                continue
            if _is_left_out(value, name, member):
                continue
            if isinstance(value, nn.Module):
                if "_hooks" in name and isinstance(member, dict):
                    member = [*member.values()]  # The keys count all hooks of the process.
                elif _is_recomputed(value, name):
                    continue
            yield from (name, member)


def _is_left_out(value: Any, name: str, member: Any) -> bool:
    """Whether this is a field of one of our dataclasses that has its default, or `compare=False`.

    A release can therefore add a field. One that our own builders fill in needs `compare=False`.
    """
    ours = (kind for kind in type(value).__mro__ if _is_ours(kind.__module__))
    for field in (field for kind in ours if is_dataclass(kind) for field in fields(kind)):
        if field.name == name:
            default = field.default if field.default_factory is MISSING else field.default_factory()
            return not field.compare or (type(member) is type(default) and member == default)
    return False


def _is_recomputed(module: nn.Module, name: str) -> bool:
    """Whether torch derives this attribute from the parameters, anew in every call."""
    hooks = _torch.forward_pre_hooks(module)
    return name == _torch.FLAT_WEIGHTS or any(getattr(hook, "name", None) == name for hook in hooks)


def _code_members(value: CodeType | FunctionType | MethodType | type | ModuleType) -> list[Any]:
    if isinstance(value, CodeType):
        return [value.co_code, value.co_consts, value.co_names]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, FunctionType):
        return _function_members(value)
    module = value.__module__ if isinstance(value, type) else value.__name__
    if _is_ours(module):
        return [_chosen_name(value)]
    own = {name: v for name, v in vars(value).items() if callable(v) or not name.startswith("__")}
    return [value.__name__, _stamp(module) or own, getattr(value, "__bases__", None)]


def _function_members(function: FunctionType) -> list[Any]:
    used = []
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # A variable that was never assigned.
            used.append(cell.cell_contents)
    code, names = function.__code__, set()
    if _is_ours(module := function.__globals__.get("__name__")):
        owner, _, method = code.co_qualname.partition(".")
        is_public = method.isidentifier() and not re.match("_[^_]", method)
        chosen = _chosen_name(function.__globals__.get(owner))
        return [f"{chosen}.{method}" if chosen and is_public else "", used]
    if stamp := _stamp(module):
        return [code.co_qualname, stamp, used]
    for instruction in _instructions(code):
        name = instruction.argval
        if instruction.opcode in dis.hasname:
            names.add(name)
        if instruction.opname in ("LOAD_GLOBAL", "STORE_GLOBAL", "LOAD_NAME"):
            used.append(function.__globals__.get(name))
        elif instruction.opname == "IMPORT_NAME" and not _is_library(name):
            with suppress(ImportError, ValueError):  # It is relative or optional.
                used.append(import_module(name))
    used = [part for value in used for part in _named_parts(value, names)]
    return [code, function.__defaults__, function.__kwdefaults__, vars(function), used]


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _named_parts(value: Any, names: set[str]) -> Iterator[Any]:
    """Of one of the user's modules, only what a function names: the rest may be anything."""
    if not isinstance(value, ModuleType) or _stamp(value.__name__):
        yield value
        return
    for name in sorted(names & vars(value).keys()):
        yield from _named_parts(vars(value)[name], names - {name})


def _is_ours(module: Any) -> bool:
    return str(module).partition(".")[0] == "distsgda"


def _chosen_name(value: Any) -> str:
    """What stands for one of our classes or modules: nothing, unless users choose it by name."""
    is_choice = isinstance(value, type) and issubclass(value, _CHOICES)
    return value.__name__ if is_choice and not value.__name__.startswith("_") else ""


def _is_library(module: str) -> bool:
    return module.partition(".")[0] in _LIBRARIES


def _stamp(module: str | None) -> str | None:
    """What stands for the code of a library or an installed package, which is not followed."""
    if module is None or _is_library(module):
        return module
    package = sys.modules.get(module.partition(".")[0])
    file = Path(getattr(package, "__file__", None) or "")
    if module == "__main__" or not {"site-packages", "dist-packages"} & set(file.parts):
        return None
    return module + _source_digest(file)


@functools.cache
def _source_digest(file: Path) -> str:
    files = sorted(file.parent.rglob("*.py")) if file.stem == "__init__" else [file]
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()
