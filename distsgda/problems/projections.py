"""Euclidean projections, applied to a player after every local step."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from distsgda.errors import InputError

Tensors = dict[str, Tensor]
Projection = Callable[[Tensors], Tensors]
"""Maps some of a player's tensors, by name, to the nearest allowed ones."""
Domain = Projection | Mapping[str, Projection] | None
"""One projection for all of a player's tensors together, or one for each tensor named."""


@dataclass(frozen=True)
class Ball:
    """The projection onto a Euclidean ball around 0, of a player's tensors taken together.

    Args:
        radius: The largest norm allowed.

    Example:
        >>> distsgda.Ball(1.0)({"w": torch.tensor([3.0, 4.0])})
        {'w': tensor([0.6000, 0.8000])}
    """

    radius: float

    def __post_init__(self) -> None:
        if not self.radius > 0:
            raise InputError(f"A ball needs a positive radius, not {self.radius}.")

    def __call__(self, tensors: Tensors) -> Tensors:
        squares = torch.stack([tensor.square().sum() for tensor in tensors.values()])
        excess = (squares.sum().sqrt() / self.radius).clamp(min=1)
        return {name: tensor / excess for name, tensor in tensors.items()}


@dataclass(frozen=True)
class Box:
    """The projection that clamps every entry.

    Args:
        low: The least value allowed.
        high: The largest value allowed.

    Example:
        >>> distsgda.Box(0, 1)({"w": torch.tensor([-2.0, 0.5])})
        {'w': tensor([0.0000, 0.5000])}
    """

    low: float
    high: float

    def __post_init__(self) -> None:
        if not self.low <= self.high:
            raise InputError(f"A box needs low <= high, not {self.low} and {self.high}.")

    def __call__(self, tensors: Tensors) -> Tensors:
        return {name: tensor.clamp(self.low, self.high) for name, tensor in tensors.items()}


@dataclass(frozen=True)
class Simplex:
    """The projection after which each tensor's entries are nonnegative and sum to 1.

    Example:
        >>> distsgda.Simplex()({"w": torch.tensor([1.0, 1.0])})
        {'w': tensor([0.5000, 0.5000])}
    """

    def __call__(self, tensors: Tensors) -> Tensors:
        return {name: (value - self._level(value)).clamp(min=0) for name, value in tensors.items()}

    @staticmethod
    def _level(tensor: Tensor) -> Tensor:
        descending = tensor.reshape(-1).sort(descending=True).values
        counts = torch.arange(1, tensor.numel() + 1, device=tensor.device)
        return ((descending.cumsum(0) - 1) / counts).amax()


def project(domain: Domain, tensors: Tensors) -> Tensors:
    """Project one player's tensors onto its domain."""
    if domain is None or not tensors:
        return tensors
    if not isinstance(domain, Mapping):
        return domain(tensors)
    return {
        name: domain[name]({name: tensor})[name] if name in domain else tensor
        for name, tensor in tensors.items()
    }
