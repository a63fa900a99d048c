"""The built-in update rules. H = (∇ₓf, −∇ᵧf) is the field, and each worker keeps its own state."""

from dataclasses import dataclass

import torch

from distsgda.algorithms.algorithm import Algorithm, Point, State, Step, Tensors
from distsgda.algorithms.elementwise import elementwise_step
from distsgda.errors import InputError

MOST_DUAL_STEPS = 100
"""All of them lie in one traced graph."""


@dataclass(frozen=True)
class SGDA(Algorithm):
    """z ← z − ηH(z): both gradients at the old point."""

    moves_by_field = True

    def step(self, z: Point, state: State, step: Step) -> tuple[Point, State]:
        return step.move(z, step.field(z)), state


@dataclass(frozen=True)
class Alternating(Algorithm):
    """x steps first, then y steps with its gradient at the new x.

    y takes `dual_steps` steps, each on a batch of its own. The first shares x's batch.
    """

    dual_steps: int = 1

    def __post_init__(self) -> None:
        if not 1 <= self.dual_steps <= MOST_DUAL_STEPS:
            raise InputError(
                f"algorithm.dual_steps={self.dual_steps} is not allowed: "
                f"use 1 to {MOST_DUAL_STEPS}."
            )

    @property
    def gradients_per_step(self) -> int:  # type: ignore[override]
        return 1 + self.dual_steps

    @property
    def batches_per_step(self) -> int:  # type: ignore[override]
        return self.dual_steps

    @property
    def moves_by_field(self) -> bool:  # type: ignore[override]
        return self.dual_steps == 1

    def step(self, z: Point, state: State, step: Step) -> tuple[Point, State]:
        z = step.move(z, step.field(z), only="x")
        for batch in range(self.dual_steps):
            # A hook that wraps `field` may take only the point, if there is one batch.
            z = step.move(z, step.field(z, batch=batch) if batch else step.field(z), only="y")
        return z, state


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
    """`sgda` with `torch.optim.Adam`, and with the β₁ that is usual for GANs."""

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
        options = {"betas": (self.beta1, self.beta2), "eps": self.eps}
        moments = {"exp_avg": _joined(state["mean"]), "exp_avg_sq": _joined(state["square"])}
        lr, at, field = map(_joined, (step.lr, z, step.field(z)))
        count = {"step": step.index.double()}
        at, moments, _ = elementwise_step(torch.optim.Adam, options, lr, at, field, moments, count)
        mean, square = map(_split, moments.values())
        return step.project(_split(at)), {"mean": mean, "square": square}


def _joined(z: Point) -> Tensors:
    """Both players' tensors in one dict, each with its player's letter before its name."""
    return {player + name: t for player in "xy" for name, t in getattr(z, player).items()}


def _split(tensors: Tensors) -> Point:
    return Point(*({k[1:]: t for k, t in tensors.items() if k[0] == player} for player in "xy"))
