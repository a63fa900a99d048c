"""What `quadratic` and `pl_quadratic` share: the loss, the workers' data and the options' ranges.

    f(w, y; u, v, c) = c·(mu‖w‖²/2 + coupling·wᵀy − mu‖y‖²/2) + uᵀw − vᵀy

Here w = x + wiggle·sin x. The factor c is the same for all the samples of one worker.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from distsgda.errors import InputError
from distsgda.problems.exact import Floats

LARGEST = 1e12
"""Keeps the constants, which multiply several options, far from overflow."""
MOST_ENTRIES = 5 * 10**7
"""Of workers × dim, since every process holds each worker's mean."""


@dataclass(frozen=True, kw_only=True)
class QuadraticGame:
    workers: int
    dim: int
    mu: float
    coupling: float
    offset: float
    noise: float
    heterogeneity: float
    curvature: float
    wiggle: float
    radius_x: float
    radius_y: float
    boxed: bool
    """Whether the radii and the sizes of the samples are for each entry, or Euclidean."""

    def __post_init__(self) -> None:
        require("dim", self.dim, 1 <= self.dim <= 10_000, "1 to 10,000")
        most = MOST_ENTRIES // self.workers
        require(
            "dim", self.dim, self.dim <= most, f"at most {most:,} with {self.workers:,} workers"
        )
        for name in ("mu", "coupling", "offset"):
            value = getattr(self, name)
            require(name, value, abs(value) <= LARGEST, "a number from -1e12 to 1e12")
        for name in ("noise", "heterogeneity", "curvature"):
            value = getattr(self, name)
            require(name, value, 0 <= value <= LARGEST, "a number from 0 to 1e12")

    @cached_property
    def means(self) -> Floats:
        """Each worker's mean (u, v), as [workers, 2, dim]: points on a circle around the offset."""
        angles = 2 * np.pi * np.arange(self.workers) / self.workers
        circle = np.stack([np.cos(angles), np.sin(angles)], -1)
        if self.boxed:
            entries = self.offset + self.heterogeneity * circle
        else:
            entries = (self.offset / math.sqrt(2) + self.heterogeneity * circle) / self.dim**0.5
        return entries[..., None].repeat(self.dim, -1)

    @cached_property
    def factors(self) -> Floats:
        """Each worker's c."""
        return np.linspace(1, 1 + self.curvature, self.workers)

    def start(self) -> dict[str, Tensor]:
        return {"w": torch.zeros(self.dim, dtype=torch.float64)}

    def draw(self, rng: np.random.Generator, worker: int, count: int) -> tuple[Tensor, ...]:
        """Rows (u, v, c), uniform in a box or on a sphere around the worker's mean."""
        if self.boxed:
            spread = rng.uniform(-1, 1, (count, 2, self.dim))
        else:
            spread = rng.standard_normal((count, 2, self.dim))
            spread /= np.linalg.norm(spread, axis=(1, 2), keepdims=True)
        u, v = np.moveaxis(self.means[worker] + self.noise * spread, 1, 0).copy()
        return tuple(map(torch.from_numpy, (u, v, np.full(count, self.factors[worker]))))

    def loss(
        self, x: Mapping[str, Tensor], y: Mapping[str, Tensor], batch: tuple[Tensor, ...]
    ) -> Tensor:
        u, v, factor = (column.mean(0) for column in batch)
        primal, dual = x["w"], y["w"]
        if self.wiggle:
            primal = primal + self.wiggle * primal.sin()
        saddle = self.mu / 2 * (primal * primal - dual * dual) + self.coupling * primal * dual
        return (factor * saddle + u * primal - v * dual).sum()


def require(option: str, value: float, holds: bool, wanted: str) -> None:
    if not holds:
        raise InputError(f"problem.{option}={value} is not allowed: use {wanted}.")
