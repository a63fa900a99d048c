"""Best responses by first-order searches that need no tuning, for problems without closed forms.

A search can stop short of a supremum, or at a local one, so each reports its residual. Processes
search in lockstep: each pass asks for the same number of gradients, and `agree` stops them all.
"""

import math
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from distsgda.problems.exact import Floats, Responses
from distsgda.problems.functional import FunctionalProblem
from distsgda.seeding import seed_globals

Oracle = Callable[[Tensor], tuple[float, Tensor]]
"""The value at a point, and the direction in which to move."""
Slope = Callable[[Tensor], tuple[Tensor, float]]
"""The gradient at a point, and a bound on the norm of its rounding error."""

_ESCAPE = 1e12
"""A value that has grown by this factor is taken to have no limit."""
_DISTANCES = [8.0**power for power in range(17)]
"""At which a ray is probed, in units of 1 + ‖start‖. The last lies beyond any radius."""
Batches = Callable[[], Iterable[tuple[tuple[Any, ...], float]]]
"""Gives, for each batch, the loss's arguments after x and y, and its weight."""
SIGNS = {"x": -1.0, "y": 1.0}
_FOLLOWING_STEPS = 10
_ROUNDINGS = 4
"""A gradient's relative error, in units of the dtype's precision."""


class Solution(NamedTuple):
    """The best point that a search found, and the value there."""

    point: Tensor
    value: float
    residual: float
    """‖z − Π(z + gradient)‖, which is 0 where no small move gains."""


@dataclass(frozen=True)
class Search:
    """Projected searches for a maximum or a saddle point, of at most `steps` steps."""

    project: Callable[[Tensor], Tensor]
    steps: int
    agree: Callable[[bool], bool]

    def maximum(self, oracle: Oracle, start: Tensor) -> Solution:
        """Projected ascent with Barzilai–Borwein rates, which may dip for a few steps."""
        point, (value, gradient) = start, oracle(start)
        best = Solution(point, value, self._residual(point, gradient))
        enough, escape = _tolerance(gradient), _ESCAPE * (1 + abs(value))
        recent, rate = deque([value], maxlen=10), 1 / (1 + _norm(gradient))
        for _ in range(self.steps):
            if self.agree(not best.residual > enough or best.value > escape or rate < 1e-20):
                break
            trial = self.project(point + rate * gradient)
            value, ahead = oracle(trial)
            if not value >= min(recent):
                rate /= 4
                continue
            move = trial - point
            bend = float(move @ (gradient - ahead))
            rate = min(_norm(move) ** 2 / bend, 1e3 * rate) if bend > 0 else min(4 * rate, 1e16)
            point, gradient = trial, ahead
            recent.append(value)
            # Near the top, values agree to rounding while the gradient still falls.
            if value >= best.value - 8 * torch.finfo(point.dtype).eps * abs(value):
                best = Solution(point, value, self._residual(point, gradient))
        return best._replace(value=math.inf, residual=0.0) if best.value > escape else best

    def limit_along_gradient(self, slope: Slope, start: Tensor) -> float | None:
        """Infinity if the value rises without end along its first gradient, and None if not.

        Far out, rounding hides the value of a difference of losses, so `maximum` would stall.
        This asks only that the slope never falls by more than rounding explains. It gives NaN if
        rounding hides the slope too close to the start to tell.
        """
        first, error = slope(start)
        if not _norm(first) > error:
            return None
        unit, seen = first * ((1 + _norm(start)) / _norm(first)), 0.0
        for distance in _DISTANCES:
            move = self.project(start + distance * unit) - start
            if not _norm(move) > distance / 100:  # The domain ends here.
                return None
            gradient, error = slope(start + move)
            initial, rise = (float(each @ (move / _norm(move))) for each in (first, gradient))
            if not (math.isfinite(error) and rise >= initial / 2 - error):
                return None
            seen = distance if rise > error else seen
        return math.inf if seen >= _DISTANCES[1] else math.nan

    def saddle(self, oracle: Oracle, start: Tensor) -> Solution:
        """Extragradient steps, at a rate that follows the smoothness seen along them."""
        point, (value, direction) = start, oracle(start)
        best = Solution(point, value, self._residual(point, direction))
        enough, rate = _tolerance(direction), 1 / (1 + _norm(direction))
        for _ in range(self.steps):
            if self.agree(not best.residual > enough):
                break
            trial = self.project(point + rate * direction)
            _, ahead = oracle(trial)
            change = _norm(ahead - direction)
            limit = _norm(trial - point) / change if change > 0 else math.inf
            if rate <= 0.9 * limit:
                point = self.project(point + rate * ahead)
            rate = min(2 * rate, 0.7 * limit, 1e16)
            value, direction = oracle(point)
            if (residual := self._residual(point, direction)) < best.residual:
                best = Solution(point, value, residual)
        return best

    def _residual(self, point: Tensor, direction: Tensor) -> float:
        return _norm(self.project(point + direction) - point)


def _tolerance(gradient: Tensor) -> float:
    return torch.finfo(gradient.dtype).eps ** 0.6 * (1 + _norm(gradient))


def _norm(vector: Tensor) -> float:
    return float(torch.linalg.vector_norm(vector))


class Term(NamedTuple):
    """`weight` times the objective on `batches`, at `model`: a row of tensors and buffers."""

    model: Tensor
    batches: Batches
    weight: float = 1.0


class Solver:
    """Finds a player's best response. The S side's processes call it in step, on their own rows."""

    def __init__(
        self,
        functional: FunctionalProblem,
        total: Callable[[Tensor], Tensor],
        steps: int,
        seed: int,
    ) -> None:
        self.functional, self.total, self.steps, self.seed = functional, total, steps, seed
        split = functional.primal_size
        self.columns = {"x": slice(0, split), "y": slice(split, functional.trained.size)}

    def loss(self, model: Tensor, arguments: tuple[Any, ...]) -> Tensor:
        seed_globals(self.seed)  # A search needs the same function at every call.
        z, buffers = self.functional.unpack(model)
        fixed = {name: buffer.detach() for name, buffer in buffers.items()}
        return self.functional.call(self.functional.problem.loss, z, fixed, *arguments)

    def moved(self, model: Tensor, columns: slice, point: Tensor) -> Tensor:
        return torch.cat([model[: columns.start], point, model[columns.stop :]])

    def value(self, terms: Iterable[Term], player: str, point: Tensor) -> float:
        """The sum of the terms, with the player at `point`."""
        return self._slope(terms, self.columns[player], point)[0]

    def respond(self, terms: Sequence[Term], player: str, steps: int | None = None) -> Solution:
        """The player's best point against the sum of the terms, and that sum there."""
        sign, columns = SIGNS[player], self.columns[player]

        def oracle(point: Tensor) -> tuple[float, Tensor]:
            value, gradient = self._slope(terms, columns, point)
            return sign * value, sign * gradient

        def slope(point: Tensor) -> tuple[Tensor, float]:
            total, size = torch.zeros_like(point, dtype=torch.float64), 0.0
            for term in terms:
                part = self._slope([term], columns, point)[1].double()
                total, size = total + part, size + float(part.norm())
            return sign * total.to(point.dtype), _ROUNDINGS * torch.finfo(point.dtype).eps * size

        search, start = self._search(columns, steps), terms[0].model[columns].clone()
        if steps is None and (limit := search.limit_along_gradient(slope, start)) is not None:
            return Solution(start, sign * limit, 0.0)
        found = search.maximum(oracle, start)
        return found._replace(value=sign * found.value)

    def least_primal_risk(self, batches: Batches) -> Solution:
        """The primal risk at the best x found from the run's start, with the whole model there.

        Extragradient copes with a primal risk that has kinks. Descent from there is much quicker
        on one that is smooth and badly conditioned.
        """
        functional = self.functional
        start, columns = functional.start_model(), slice(0, functional.trained.size)

        def oracle(point: Tensor) -> tuple[float, Tensor]:
            value, gradient = self._slope([Term(start, batches)], columns, point)
            gradient[self.columns["x"]].neg_()
            return value, gradient

        saddle = self._search(columns).saddle(oracle, start[columns])
        model = self.moved(start, columns, saddle.point)
        found = self._primal_risk(model, batches, saddle.residual)
        if not math.isfinite(found.value):
            return found
        return min(found, self._descend(model, batches), key=lambda solution: solution.value)

    def _descend(self, model: Tensor, batches: Batches) -> Solution:
        """The primal risk has the objective's gradient at the best y, which is followed along."""
        x, y = self.columns.values()

        def oracle(point: Tensor) -> tuple[float, Tensor]:
            nonlocal model
            term = Term(self.moved(model, x, point), batches)
            response = self.respond([term], "y", min(self.steps, _FOLLOWING_STEPS))
            model = self.moved(term.model, y, response.point)
            return -response.value, -self._slope([Term(model, batches)], x, point)[1]

        best = self._search(x).maximum(oracle, model[x])
        return self._primal_risk(self.moved(model, x, best.point), batches, best.residual)

    def _primal_risk(self, model: Tensor, batches: Batches, residual: float) -> Solution:
        found = self.respond([Term(model, batches)], "y")
        whole = self.moved(model, self.columns["y"], found.point)
        return found._replace(point=whole, residual=max(found.residual, residual))

    def _slope(self, terms: Iterable[Term], columns: slice, point: Tensor) -> tuple[float, Tensor]:
        sums = point.new_zeros(1 + len(point), dtype=torch.float64)
        point = point.detach().requires_grad_()
        for model, batches, weight in terms:
            for arguments, share in batches():
                with torch.enable_grad():
                    loss = self.loss(self.moved(model, columns, point), arguments).reshape(())
                sums[0].add_(loss.detach(), alpha=weight * share)
                if loss.requires_grad:
                    sums[1:].add_(torch.autograd.grad(loss, point)[0], alpha=weight * share)
        sums = self.total(sums)
        return float(sums[0]), sums[1:].to(point.dtype)

    def _search(self, columns: slice, steps: int | None = None) -> Search:
        def project(point: Tensor) -> Tensor:
            row = self.moved(self.functional.start, columns, point)
            return self.functional.project_row(row)[columns]

        def agree(stop: bool) -> bool:
            return bool(self.total(torch.tensor([float(stop)])) > 0)

        return Search(project, steps or self.steps, agree)


class Residuals(NamedTuple):
    """The largest residual behind each kind of risk, as [datasets, seeds]."""

    strong_pd: Floats
    excess_primal: Floats
    weak_pd: Floats


class SolvedObjective:
    """The solver's counterpart of closed forms. `samples` has one entry, or one a dataset."""

    def __init__(self, solver: Solver, samples: Sequence[Batches], pools: Floats) -> None:
        self.solver, self.samples, self.pools = solver, samples, pools

    @cached_property
    def minima(self) -> list[Solution]:
        return [self.solver.least_primal_risk(batches) for batches in self.samples]

    def __call__(self, models: Tensor) -> tuple[Responses, Residuals]:
        """`models` is [datasets, seeds, columns]."""
        solver, shape = self.solver, tuple(models.shape[:2])
        terms = [
            Term(model, self.samples[dataset % len(self.samples)])
            for dataset, seeds in enumerate(models)
            for model in seeds
        ]

        def table(solutions: Iterable[Solution]) -> Floats:
            return np.array([solution[1:] for solution in solutions]).T.reshape(2, -1, shape[1])

        best = {player: [solver.respond([term], player) for term in terms] for player in "yx"}

        def replies() -> dict[str, Tensor]:
            found = {}
            for name, player in (("upper", "y"), ("lower", "x")):
                found[name] = models.flatten(0, 1).clone()
                points = torch.stack([each.point for each in best[player]])
                found[name][:, solver.columns[player]] = points
            minima = torch.stack([each.point for each in self.minima])
            return found | {"minimum": minima.repeat_interleave(len(terms) // len(minima), 0)}

        upper, upper_residual = table(best["y"])
        lower, lower_residual = table(best["x"])
        minimum, minimum_residual = table(each for each in self.minima for _ in range(shape[1]))
        value = [solver.value([term], "y", term.model[solver.columns["y"]]) for term in terms]
        pooled = [self._pooled(terms, pool.ravel()) for pool in self.pools]
        responses = Responses(
            value=np.reshape(value, shape),
            upper=upper,
            lower=lower,
            minimum=minimum,
            pooled=np.reshape([values for values, _ in pooled], self.pools.shape),
            replies=replies,
        )
        return responses, Residuals(
            np.maximum(upper_residual, lower_residual),
            np.maximum(upper_residual, minimum_residual),
            np.full(shape, max((residual for _, residual in pooled), default=0.0)),
        )

    def _pooled(self, terms: Sequence[Term], pool: Floats) -> tuple[Floats, float]:
        members = [t._replace(weight=w) for t, w in zip(terms, pool.tolist(), strict=True) if w]
        gaps, residual = np.zeros(len(terms)), 0.0
        for player, sign in SIGNS.items():
            point, value, left = self.solver.respond(members, player)
            values = [sign * self.solver.value([term], player, point) for term in terms]
            gaps += np.array(values) if math.isfinite(value) else abs(value)
            residual = max(residual, left)
        return gaps, residual
