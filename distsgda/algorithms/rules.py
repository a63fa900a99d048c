"""The built-in update rules. H = (∇ₓf, −∇ᵧf) is the field, and each worker keeps its own state."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from distsgda.algorithms.algorithm import Algorithm, Point, State, Step
from distsgda.errors import InputError


@dataclass(frozen=True)
class SGDA(Algorithm):
    """z ← z − ηH(z): both gradients at the old point."""

    moves_by_field = True

    def step(self, z: Point, state: State, step: Step) -> tuple[Point, State]:
        return step.move(z, step.field(z)), state


@dataclass(frozen=True)
class Alternating(Algorithm):
    """x steps first, then y steps with its gradient at the new x."""

    gradients_per_step = 2
    moves_by_field = True

    def step(self, z: Point, state: State, step: Step) -> tuple[Point, State]:
        halfway = Point(step.move(z, step.field(z)).x, z.y)
        return Point(halfway.x, step.move(z, step.field(halfway)).y), state


@dataclass(frozen=True)
class Extragradient(Algorithm):
    """z ← z − ηH(z − ηH(z)), on the same batch twice."""

    gradients_per_step = 2
    moves_by_field = True

    def step(self, z: Point, state: State, step: Step) -> tuple[Point, State]:
        ahead = step.move(z, step.field(z))
        return step.move(z, step.field(ahead)), state


@dataclass(frozen=True)
class Optimistic(Algorithm):
    """z ← z − η(2Hₜ − Hₜ₋₁). The first step, which has no past, is a plain one."""

    def init(self, z: Point) -> State:
        return {"previous": z.map(torch.zeros_like)}

    def step(self, z: Point, state: State, step: Step) -> tuple[Point, State]:
        field = step.field(z)
        weight = 1 + (step.index > 0)
        return step.move(z, field * weight - state["previous"]), {"previous": field}


@dataclass(frozen=True)
class SGDAPlus(Algorithm):
    """Local SGDA+: y's gradient is taken at a snapshot of x, renewed every `period` rounds."""

    period: int = 5
    gradients_per_step = 2
    moves_by_field = True

    def __post_init__(self) -> None:
        if self.period < 1:
            raise InputError(f"algorithm.period={self.period} is not allowed: use at least 1.")

    def init(self, z: Point) -> State:
        return {"snapshot": z}

    def step(self, z: Point, state: State, step: Step) -> tuple[Point, State]:
        stale = Point(state["snapshot"].x, z.y)
        return step.move(z, Point(step.field(z).x, step.field(stale).y)), state

    def end_round(self, z: Point, state: State, round: int) -> tuple[Point, State]:
        return z, {"snapshot": z} if round % self.period == 0 else state


@dataclass(frozen=True)
class Momentum(Algorithm):
    """v ← βv + (1 − β)H(z), then z ← z − ηv. A negative β damps rotation."""

    beta: float = 0.5

    def __post_init__(self) -> None:
        if not -1 < self.beta < 1:
            raise InputError(f"algorithm.beta={self.beta} is not allowed: stay between -1 and 1.")

    def init(self, z: Point) -> State:
        return {"velocity": z.map(torch.zeros_like)}

    def step(self, z: Point, state: State, step: Step) -> tuple[Point, State]:
        velocity = self.beta * state["velocity"] + (1 - self.beta) * step.field(z)
        return step.move(z, velocity), {"velocity": velocity}


@dataclass(frozen=True)
class Adam(Algorithm):
    """z ← z − η·m̂ / (√v̂ + ε), with bias-corrected moving averages m̂ of H and v̂ of H²."""

    beta1: float = 0.5
    beta2: float = 0.999
    eps: float = 1e-8
    allows_tracking = False

    def __post_init__(self) -> None:
        if not (0 <= self.beta1 < 1 and 0 <= self.beta2 < 1 and self.eps > 0):
            raise InputError("Adam needs algorithm.beta1 and beta2 in [0, 1), and eps above 0.")

    def init(self, z: Point) -> State:
        return {"mean": z.map(torch.zeros_like), "square": z.map(torch.zeros_like)}

    def step(self, z: Point, state: State, step: Step) -> tuple[Point, State]:
        field = step.field(z)
        mean = self.beta1 * state["mean"] + (1 - self.beta1) * field
        square = self.beta2 * state["square"] + (1 - self.beta2) * (field * field)
        # Both corrections are folded into scalars, which saves two passes over the model.
        count, dtype = (step.index + 1).double(), z.tensors()[0].dtype
        root = (1 - _power(self.beta2, count)).sqrt()
        scale = root / (1 - _power(self.beta1, count))
        direction = mean / (square.map(torch.sqrt) + (self.eps * root).to(dtype)) * scale.to(dtype)
        return step.move(z, direction), {"mean": mean, "square": square}


def _power(base: float, exponent: Tensor) -> Tensor:
    """By exp, which Inductor computes once. It would repeat a `**` for every entry of the model."""
    return (exponent * (math.log(base) if base else -math.inf)).exp()
