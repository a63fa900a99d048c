"""What `quadratic` and `pl_quadratic` share: the loss, the workers' data and the closed forms.

    f(w, y; u, v, c) = c·(mu‖w‖²/2 + coupling·wᵀy − mu‖y‖²/2) + uᵀw − vᵀy

Here w = x + wiggle·sin x. The factor c is the same for all the samples of one worker.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from distsgda.data.shards import Sample
from distsgda.problems.exact import Floats, Objective, Points, Responses
from distsgda.problems.problem import require

LARGEST = 1e12
"""Keeps the constants, which multiply several options, far from overflow."""
MOST_ENTRIES = 5 * 10**7
"""Of workers × dim, since every process holds each worker's mean."""


@dataclass(frozen=True, kw_only=True)
class QuadraticGame:
    """The options of a quadratic problem, with its loss and each worker's distribution."""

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
        wanted = f"at most {most:,} with {self.workers:,} workers"
        require("dim", self.dim, self.dim <= most, wanted)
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


class QuadraticExact:
    """`Exact` for the quadratic problems. The moments are the means of (u, v, c).

    A vector is held as […, blocks, entries] and each block lies in a ball. So a ball is one block,
    and a box has a block for each entry.
    """

    def __init__(self, game: QuadraticGame) -> None:
        self.game = game
        self.size = 2 * game.dim + 1
        self.population = np.append(game.means.mean(0), game.factors.mean())

    def moments(self, sample: Sample) -> Floats:
        table = torch.column_stack(list(sample.table.columns)).double().numpy(force=True)
        parts = zip(sample.rows, sample.weights, strict=True)
        return np.stack([weights @ table[rows] for rows, weights in parts])

    def objective(self, moments: Floats, pools: Floats) -> Objective:
        mu, coupling, u, v = terms = self._terms(moments)
        minimum = least_primal_risk(mu, coupling, u, v, self.game.radius_x, self.game.radius_y)
        return partial(self._respond, terms, minimum, pools)

    def weak_differences(self, models: Points, twins: Points, pools: Floats) -> Floats:
        game = self.game
        mu, coupling, u, v = self._terms(self.population[None])
        (w, y), (twin_w, twin_y) = self._players(models), self._players(twins)
        moved_w, moved_y = w - twin_w, y - twin_y
        # In a box each entry of a sample's noise is free; on a sphere they share one length.
        moved = np.concatenate([moved_w, moved_y], -2 if game.boxed else -1)

        def worst(slope: Floats, radius: float) -> Floats:
            mean = np.einsum("ps,ds...->pd...", pools, slope)[:, :, None]
            return _gain(slope, 0.0, best_response(mean, 0.0, radius))

        common = _dot(moved_w, mu * (w + twin_w) / 2 + u) + _dot(moved_y, mu * (y + twin_y) / 2 + v)
        responses = worst(coupling * moved_w, game.radius_y)
        responses += worst(-coupling * moved_y, game.radius_x)
        return common + responses + worst(moved, game.noise)

    def _respond(
        self, terms: tuple[Floats, ...], minimum: Floats, pools: Floats, points: Points
    ) -> Responses:
        mu, coupling, u, v = terms
        w, y = self._players(points)
        own_w, own_y = _dot(w, mu * w / 2 + u), _dot(y, mu * y / 2 + v)

        def gains(slope: Floats, radius: float) -> tuple[Floats, Floats]:
            mean_slope, mean_mu = (
                np.tensordot(pools, np.broadcast_to(term, slope.shape[:2] + term.shape[2:]))
                for term in (slope, mu)
            )
            shared = best_response(mean_slope, mean_mu, radius)[:, None, None]
            return _gain(slope, mu, best_response(slope, mu, radius)), _gain(slope, mu, shared)

        dual, pooled_dual = gains(coupling * w - v, self.game.radius_y)
        primal, pooled_primal = gains(-coupling * y - u, self.game.radius_x)
        return Responses(
            value=own_w + _dot(coupling * w, y) - own_y,
            upper=own_w + dual,
            lower=-own_y - primal,
            minimum=minimum,
            pooled=own_w + own_y + pooled_dual + pooled_primal,
        )

    def _terms(self, moments: Floats) -> tuple[Floats, ...]:
        u, v, factor = np.split(moments[:, None], [self.game.dim, 2 * self.game.dim], -1)
        factor = factor[..., None]
        return factor * self.game.mu, factor * self.game.coupling, self._blocks(u), self._blocks(v)

    def _players(self, points: Points) -> tuple[Floats, Floats]:
        x = points.x["w"]
        return self._blocks(x + self.game.wiggle * np.sin(x)), self._blocks(points.y["w"])

    def _blocks(self, vectors: Floats) -> Floats:
        return vectors[..., None] if self.game.boxed else vectors[..., None, :]


def best_response(slope: Floats, mu: Floats | float, radius: float) -> Floats:
    """The z that maximises slopeᵀz − mu‖z‖²/2 in each block's ball; not finite if none does."""
    length = np.linalg.norm(slope, axis=-1, keepdims=True)
    with np.errstate(divide="ignore", invalid="ignore"):
        norm = np.where(mu > 0, np.minimum(length / mu, radius), radius)
        norm = np.where((length == 0) & (mu == 0), 0.0, norm)
        return norm * np.where(length == 0, slope.shape[-1] ** -0.5, slope / length)


def least_primal_risk(
    mu: Floats, coupling: Floats, u: Floats, v: Floats, radius_x: float, radius_y: float
) -> Floats:
    """min over w of mu‖w‖²/2 + uᵀw + max over y of ((coupling·w − v)ᵀy − mu‖y‖²/2).

    The inner maximum is the least ‖coupling·w − v‖²/(2τ) + (τ − mu)·radius_y²/2 over
    τ ≥ max(mu, 0). For a given τ the best w is explicit, which leaves a search over one number.
    """
    if math.isinf(radius_y):
        square = (mu * mu + coupling * coupling)[..., 0, 0]
        value = _dot(mu * (v - u) / 2, v + u) + _dot(coupling * u, v)
        bounded = (mu[..., 0, 0] >= 0) & (square > 0)
        return np.divide(value, square, out=np.full_like(value, -np.inf), where=bounded)
    # Only the plane of u and v matters.
    u, v = np.moveaxis(np.linalg.qr(np.stack([u, v], -1)).R, -1, 0)
    sizes = np.linalg.norm(v, axis=-1, keepdims=True) + (abs(coupling) + abs(mu)) * radius_x
    largest = sizes / radius_y + (sizes == 0)

    def risk(logarithm: Floats) -> Floats:
        tau = np.maximum(mu, 0) + largest * np.exp(logarithm)
        w = best_response(coupling * v / tau - u, mu + coupling**2 / tau, radius_x)
        entries = w * (mu * w / 2 + u) + (coupling * w - v) ** 2 / (2 * tau)
        return entries.sum(-1, keepdims=True) + (tau - mu) * radius_y**2 / 2

    best, span = np.full_like(largest, -20.0), 20.0
    # A negative mu can give several local minima, which takes a fine first grid.
    for count in (161 if (mu < 0).any() else 17, *[9] * 20):
        grid = best + np.linspace(-span, span, count).reshape(-1, 1, 1, 1, 1)
        best = np.take_along_axis(grid, risk(grid).argmin(0)[None], 0)[0]
        span *= 2 / (count - 1)
    return risk(best).sum((-2, -1))


def _gain(slope: Floats, mu: Floats | float, response: Floats) -> Floats:
    escapes = ~np.isfinite(response).all((-2, -1)) & np.isfinite(slope).all((-2, -1))
    return np.where(escapes, np.inf, _dot(response, slope - mu * response / 2))


def _dot(left: Floats, right: Floats) -> Floats:
    return (left * right).sum((-2, -1))
