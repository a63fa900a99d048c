"""First-order searches that need no tuning, for problems without closed forms.

Processes run them in lockstep, so each pass of a loop asks for the same number of gradients, and
`agree` makes them stop together.
"""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

Oracle = Callable[[Tensor], tuple[float, Tensor]]
"""The value at a point, and the direction in which to move."""
Slope = Callable[[Tensor], tuple[Tensor, float]]
"""The gradient at a point, and a bound on the norm of its rounding error."""

_ESCAPE = 1e12
"""A value that has grown by this factor is taken to have no limit."""
_DISTANCES = [8.0**power for power in range(17)]
"""At which a ray is probed, in units of 1 + ‖start‖. The last lies beyond any radius."""


class Solution(NamedTuple):
    point: Tensor
    value: float
    residual: float
    """‖z − Π(z + gradient)‖, which is 0 where no small move gains."""


@dataclass(frozen=True)
class Search:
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
