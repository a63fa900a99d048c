"""Rules that differ in where they evaluate the field H = (∇ₓf, −∇ᵧf)."""

from dataclasses import dataclass

import torch

from distsgda.algorithms.algorithm import Algorithm, State, Step
from distsgda.algorithms.point import Point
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
