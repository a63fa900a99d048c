"""The problems `quadratic` and `pl_quadratic`, which have exact risks and known constants."""

import itertools
import math
from dataclasses import replace

import numpy as np

from distsgda.problems.problem import Problem, require
from distsgda.problems.projections import Ball, Box, Domain
from distsgda.problems.quadratic_game import LARGEST, QuadraticExact, QuadraticGame
from distsgda.theory.constants import Constants

_GRID = 20_001


def quadratic(
    *,
    workers: int,
    dim: int = 4,
    mu: float = 1.0,
    coupling: float = 0.5,
    radius: float | None = 1.0,
    offset: float = 0.5,
    noise: float = 1.0,
    heterogeneity: float = 0.5,
    curvature: float = 0.0,
) -> Problem:
    """f = c·(mu‖x‖²/2 + coupling·xᵀy − mu‖y‖²/2) + uᵀx − vᵀy, with ‖x‖, ‖y‖ ≤ radius.

    It is SC-SC for a positive `mu`, C-C at 0 and NC-NC below. A sample (u, v) lies at the distance
    `noise` from its worker's mean, which lies at `heterogeneity` from a centre of length `offset`.
    The factor c runs from 1 at the first worker to 1 + `curvature` at the last.
    """
    if radius is not None:
        require("radius", radius, 0 < radius <= LARGEST, "a positive number up to 1e12, or null")
    game = QuadraticGame(
        workers=workers,
        dim=dim,
        mu=mu,
        coupling=coupling,
        offset=offset,
        noise=noise,
        heterogeneity=heterogeneity,
        curvature=curvature,
        wiggle=0.0,
        radius_x=radius or math.inf,
        radius_y=radius or math.inf,
        boxed=False,
    )
    domain = Ball(radius) if radius else None
    return _problem(game, domain, domain, _constants(game, radius) if radius else None)


def pl_quadratic(
    *,
    workers: int,
    dim: int = 4,
    mu: float = 1.0,
    coupling: float = 0.5,
    wiggle: float = 0.5,
    radius: float = 1.0,
    offset: float = 0.25,
    noise: float = 0.5,
    heterogeneity: float = 0.25,
    curvature: float = 0.0,
) -> Problem:
    """The loss of `quadratic`, with x + wiggle·sin x in place of x.

    The domain is a box: each entry has |x| ≤ π and |y| ≤ radius. Likewise `offset`, `noise` and
    `heterogeneity` are sizes for each entry of a sample, and the noise is uniform.
    """
    require("mu", mu, mu > 0, "a positive number")
    require("wiggle", wiggle, 0 <= wiggle < 1, "at least 0 and below 1")
    require("radius", radius, 0 < radius <= LARGEST, "a positive number up to 1e12")
    game = QuadraticGame(
        workers=workers,
        dim=dim,
        mu=mu,
        coupling=coupling,
        offset=offset,
        noise=noise,
        heterogeneity=heterogeneity,
        curvature=curvature,
        wiggle=wiggle,
        radius_x=math.pi,
        radius_y=radius,
        boxed=True,
    )
    return _problem(game, Box(-math.pi, math.pi), Box(-radius, radius), _pl_constants(game))


def _problem(game: QuadraticGame, x: Domain, y: Domain, constants: Constants | None) -> Problem:
    problem = Problem(game.start(), game.start(), game.loss, project_x=x, project_y=y)
    return replace(problem, constants=constants, exact=QuadraticExact(game), draw=game.draw)


def _constants(game: QuadraticGame, radius: float) -> Constants:
    # The linear part of H is a multiple of a rotation, so L is exact.
    steepest = float(game.factors.max())
    smoothness = steepest * math.hypot(game.mu, game.coupling)
    sample = float(np.linalg.norm(game.means, axis=(1, 2)).max()) + game.noise
    largest_norm = math.sqrt(2) * radius
    return Constants(
        G=smoothness * largest_norm + sample,
        L=smoothness,
        Bx=radius,
        By=radius,
        mu=min(game.mu, steepest * game.mu),
        Gamma=2 * game.noise,
        M=smoothness * radius**2 + sample * largest_norm,
    )


def _pl_constants(game: QuadraticGame) -> Constants:
    steepest, stretch = float(game.factors.max()), 1 + game.wiggle
    sample = float(abs(game.means).max()) + game.noise
    gradient, smoothness, convexity = _extremes(game, sample)
    saddle = math.hypot(game.mu, game.coupling) * (math.pi**2 + game.radius_y**2) / 2
    root = math.sqrt(game.dim)
    return Constants(
        G=root * gradient,
        L=smoothness,
        Bx=root * math.pi,
        By=root * game.radius_y,
        mu=min(convexity, game.mu),
        mu_y=game.mu,
        Gamma=root * 2 * game.noise * math.hypot(stretch, 1),
        M=game.dim * (steepest * saddle + sample * (math.pi + game.radius_y)),
        rho=game.mu * (1 - game.wiggle) ** 2,
    )


def _extremes(game: QuadraticGame, sample: float) -> tuple[float, float, float]:
    """For one entry: the most ‖∇f‖ and ‖∇²f‖, and the least ∂²f/∂x².

    Each is extreme at a corner of (c, y, u, v). By symmetry x ≥ 0 suffices, which a grid covers;
    a margin for the most that they can change between its points keeps the results true bounds.
    """
    x, spacing = np.linspace(0, math.pi, _GRID, retstep=True)
    w = x + game.wiggle * np.sin(x)
    slope, bend = 1 + game.wiggle * np.cos(x), -game.wiggle * np.sin(x)
    gradient, smoothness, convexity = 0.0, 0.0, math.inf
    corners = {1.0, game.factors.max()}, (-game.radius_y, game.radius_y), (-sample, sample)
    for factor, y, u in itertools.product(*corners):
        mu, coupling = factor * game.mu, factor * game.coupling
        pull = mu * w + coupling * y + u
        second = mu * slope**2 + bend * pull
        norm = abs(second - mu) / 2 + np.hypot((second + mu) / 2, coupling * slope)
        third = game.wiggle * (3 * mu * (1 + game.wiggle) + abs(pull).max() + abs(coupling))
        smoothness = max(smoothness, norm.max() + third * spacing / 2)
        convexity = min(convexity, second.min() - third * spacing / 2)
        length = np.hypot(slope * pull, abs(coupling * w - mu * y) + sample)
        gradient = max(gradient, length.max())
    return float(gradient + smoothness * spacing / 2), float(smoothness), float(convexity)
