"""The interface of an update rule."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from distsgda.algorithms.point import Point

State = dict[str, Point]
"""What a rule remembers between steps. Every entry has the shape of z."""


@dataclass(frozen=True)
class Step:
    """What a rule may use in one local step."""

    field: Callable[[Point], Point]
    """H(z) = (∇ₓf, −∇ᵧf) on this step's batch, with the drift correction if that is on."""
    project: Callable[[Point], Point]
    lr: Point
    """This step's rate for each tensor: `lr` for x and `lr_dual` for y, after the schedule."""
    index: Tensor
    """How many local steps came before this one, over all rounds."""
    noise: Point | None = None
    """Standard normal, shared by twins and independent between workers. See `needs_noise`."""

    def move(self, z: Point, direction: Point) -> Point:
        """The projection of z − lr · direction."""
        return self.project(z - self.lr * direction)


class Algorithm:
    """An update rule, written for one worker. The engine runs it on all of them at once.

    The methods return new values, and change neither their arguments nor `self`.
    """

    mixed: ClassVar[tuple[str, ...]] = ()
    """The entries of the state that are averaged with the neighbours, as z is."""
    needs_noise: ClassVar[bool] = False
    gradients_per_step: ClassVar[int] = 1
    """How often `step` evaluates the field, so that rules can be compared at equal cost."""
    allows_tracking: ClassVar[bool] = True
    """False to refuse tracking, as for a rule whose step is not proportional to the field."""
    moves_by_field: ClassVar[bool] = False
    """True if each step is `step.move(z, H)`, with every entry of H from this step's `field`.

    Tracking then reads its direction off the distance moved. Otherwise it averages the fields,
    since a rule that magnifies changes in the field would magnify the correction in every round.
    """

    def init(self, z: Point) -> State:
        """The state at the start point."""
        return {}

    def step(self, z: Point, state: State, step: Step) -> tuple[Point, State]:
        raise NotImplementedError

    def end_round(self, z: Point, state: State, round: int) -> tuple[Point, State]:
        """Act just after the mixing of a round. Rounds count from 1."""
        return z, state

    @property
    def acts_at_round_end(self) -> bool:
        return type(self).end_round is not Algorithm.end_round
