"""The tensors of a problem's two players, by kind, and the copies of them that a run uses."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from distsgda import _torch
from distsgda.algorithms import Point
from distsgda.errors import InputError
from distsgda.problems.problem import Player, Problem
from distsgda.problems.projections import Tensors

EXACT_INTEGERS = 2**24
"""float32 holds every integer up to here."""


class Place(NamedTuple):
    """Where a module keeps the tensor called `name`: at `store[key]`."""

    store: dict[str, Tensor]
    key: str
    name: str


class Players(nn.Module):
    """One copy of the modules, into which each replica's tensors are put in turn."""

    def __init__(self, problem: Problem, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__()
        given = {"x": problem.x, "y": problem.y}
        self.x, self.y = copies([p if isinstance(p, nn.Module) else None for p in given.values()])
        cast = self.double if dtype == torch.float64 else self.float  # `to` spoils complex buffers.
        self.to(device)
        cast().requires_grad_(False)
        for part in self.modules():
            if isinstance(part, nn.DataParallel):
                part.device_ids = []  # A replica lives on one device.
        self.fixed = {
            name: {
                key: tensor.detach().to(device, dtype, copy=True)
                for key, tensor in player.items()
                if _is_frozen(tensor)
            }
            for name, player in given.items()
            if isinstance(player, Mapping)
        }
        """For a player that is a dict, its frozen entries."""

    def forward(self, function: Callable[..., Any], z: Point, *arguments: Any) -> Any:
        x = z.x | self.fixed["x"] if self.x is None else self.x
        y = z.y | self.fixed["y"] if self.y is None else self.y
        return function(x, y, *arguments)

    def places(self, names: Mapping[int, str]) -> list[Place]:
        """Wherever the tensors with these ids are registered."""
        stores = [store for part in self.modules() for store in _torch.tensor_stores(part)]
        return [
            Place(store, key, names[id(tensor)])
            for store in stores
            for key, tensor in store.items()
            if id(tensor) in names
        ]


@contextmanager
def holding(places: list[Place], tensors: Tensors) -> Iterator[None]:
    """Put the tensors in their places. One that a module replaces is replaced in `tensors` too.

    `torch.func.functional_call` does not restore a module that goes by two names.
    """
    swaps = [(place, place.store[place.key], tensors[place.name]) for place in places]
    for (store, key, _), _, given in swaps:
        store[key] = given
    try:
        yield
    finally:
        for (store, key, name), earlier, given in swaps:
            if store[key] is not given:
                tensors[name] = store[key]
            store[key] = earlier


def copies(modules: list[Any]) -> list[Any]:
    """Deep copies. Spectral norm leaves a derived weight on its module, which deepcopy refuses."""
    derived = {
        id(value): value.detach().clone()
        for module in modules
        for part in (module.modules() if module is not None else ())
        for value in vars(part).values()
        if isinstance(value, Tensor) and not value.is_leaf
    }
    return copy.deepcopy(modules, derived)


def can_be_mixed(buffer: Tensor) -> bool:
    """Whether a buffer can be averaged: −∞ would turn to NaN, and a large integer lose digits."""
    if buffer.is_complex():
        return False
    limit = torch.finfo(torch.float32).max / 2 if buffer.is_floating_point() else EXACT_INTEGERS
    return bool((buffer.double().abs() < limit).all())


def tensors_of(name: str, player: Player) -> Tensors:
    """All of a player's tensors, buffers included, as `NAME.key`."""
    if isinstance(player, nn.Module):
        return dict(player.named_parameters(name)) | dict(player.named_buffers(name))
    if not isinstance(player, Mapping) or not all(
        isinstance(key, str) and isinstance(value, Tensor) for key, value in player.items()
    ):
        raise InputError(f"{name} must be an nn.Module or a dict of tensors, such as {{'w': w}}.")
    return {f"{name}.{key}": value for key, value in player.items()}


def trained_tensors(problem: Problem) -> Tensors:
    """The tensors that training moves, x's first. Refuses players that cannot be trained."""
    trained: Tensors = {}
    for name, player in (("x", problem.x), ("y", problem.y)):
        tensors = tensors_of(name, player)
        for key, tensor in tensors.items():
            if nn.parameter.is_lazy(tensor):
                raise InputError(f"{key} has no shape yet: call its module once before training.")
            if tensor.layout != torch.strided:
                raise InputError(f"{key} is sparse: make it dense, or a plain attribute.")
        if isinstance(player, nn.Module):
            if any(isinstance(part, torch.jit.ScriptModule) for part in player.modules()):
                raise InputError(f"{name} holds a TorchScript module: give the plain one.")
            tensors = dict(player.named_parameters(name))
        trained |= {key: tensor for key, tensor in tensors.items() if not _is_frozen(tensor)}
    _check(problem, trained)
    return trained


def _is_frozen(tensor: Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) and not tensor.requires_grad


def _check(problem: Problem, trained: Tensors) -> None:
    if not trained:
        raise InputError("Neither x nor y has a tensor to train.")
    owners: dict[int, str] = {}
    for name, tensor in trained.items():
        if not tensor.is_floating_point():
            raise InputError(f"{name} has the type {tensor.dtype}: only floats can be trained.")
        if _torch.has_gradient_hook(tensor):
            raise InputError(f"{name} has a gradient hook, which a run drops: set it in the loss.")
        if isinstance(tensor, nn.Parameter) and tensor.numel():
            owner = owners.setdefault(tensor.data_ptr(), name)
            if owner[0] != name[0]:
                raise InputError(f"{owner} and {name} are one parameter: give it to one player.")
            if owner != name:
                raise InputError(
                    f"{owner} and {name} share memory: to tie them, use one Parameter in a module."
                )
    for player, domain in (("x", problem.project_x), ("y", problem.project_y)):
        for key in domain if isinstance(domain, Mapping) else ():
            if f"{player}.{key}" not in trained:
                raise InputError(f"project_{player} names {key}, which {player} does not train.")
