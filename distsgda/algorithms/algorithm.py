"""The interface of an update rule: `Algorithm`, and the `Point` and `Step` that it works with."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal

from torch import Tensor


@dataclass(frozen=True)
class Point:
    """A pair z = (x, y): one worker's tensors by name. Arithmetic acts on each tensor.

    Example:
        >>> z = Point({"w": torch.ones(2)}, {})
        >>> (2 * z - z.map(torch.sign)).x["w"]
        tensor([1., 1.])
    """

    x: dict[str, Tensor]
    y: dict[str, Tensor]

    def map(self, function: Callable[..., Tensor], *others: "Point") -> "Point":
        """Apply `function` to each tensor, together with its counterparts in `others`."""
        return Point(
            {name: function(own, *(z.x[name] for z in others)) for name, own in self.x.items()},
            {name: function(own, *(z.y[name] for z in others)) for name, own in self.y.items()},
        )

    def tensors(self) -> list[Tensor]:
        return [*self.x.values(), *self.y.values()]

    def _combine(self, operation: Callable[..., Tensor], other: "Operand") -> "Point":
        if isinstance(other, Point):
            return self.map(operation, other)
        return self.map(lambda own: operation(own, other))

    def __add__(self, other: "Operand") -> "Point":
        return self._combine(operator.add, other)

    def __sub__(self, other: "Operand") -> "Point":
        return self._combine(operator.sub, other)

    def __mul__(self, other: "Operand") -> "Point":
        return self._combine(operator.mul, other)

    def __truediv__(self, other: "Operand") -> "Point":
        return self._combine(operator.truediv, other)

    def __rsub__(self, other: "Operand") -> "Point":
        return -self + other

    def __pow__(self, exponent: float) -> "Point":
        return self._combine(operator.pow, exponent)

    def __neg__(self) -> "Point":
        return self.map(operator.neg)

    __radd__ = __add__
    __rmul__ = __mul__


Operand = Point | Tensor | float


State = dict[str, Point]
"""What a rule remembers between steps. Every entry has the shape of z."""


Tensors = dict[str, Tensor]
"""One player's tensors by name."""


def _plain_descent(player: str, at: Tensors, direction: Tensors, lr: Tensors) -> Tensors:
    return {name: tensor - lr[name] * direction[name] for name, tensor in at.items()}


@dataclass(frozen=True)
class Step:
    """What a rule may use in one local step."""

    field: Callable[..., Point]
    """H(z) = (∇ₓf, −∇ᵧf) on this step's batch, with the drift correction if that is on."""
    project: Callable[[Point], Point]
    lr: Point
    """This step's rate for each tensor: `lr` for x and `lr_dual` for y, after the schedule."""
    index: Tensor
    """How many local steps came before this one, over all rounds."""
    noise: Point | None = None
    """Standard normal, shared by twins and independent between workers. See `needs_noise`."""
    descend: Callable[[str, Tensors, Tensors, Tensors], Tensors] = _plain_descent
    """`descend(player, tensors, direction, lr)`: one player's part of `move`, by its optimizer."""

    def move(self, z: Point, direction: Point, only: Literal["x", "y"] | None = None) -> Point:
        """The projection of z − lr · direction or, with an `optimizer`, of one step of that.

        With `only`, the other player and its optimizer's state stay as they are.
        """
        if not isinstance(direction, Point):
            direction = z.map(lambda _: direction)
        moved = {
            player: self.descend(player, *(getattr(p, player) for p in (z, direction, self.lr)))
            for player in only or "xy"
        }
        projected = self.project(replace(z, **moved))
        return replace(z, **{only: getattr(projected, only)}) if only else projected


class Algorithm:
    """An update rule, written for one worker. The engine runs it on all of them at once.

    The methods return new values, and change neither their arguments nor `self`.

    Example:
        >>> class Sign(Algorithm):
        ...     def step(self, z, state, step):
        ...         return step.move(z, step.field(z).map(torch.sign)), state
        >>> result = distsgda.train("quadratic", algorithm=Sign(), rounds=2, progress=False)
    """

    mixed: ClassVar[tuple[str, ...]] = ()
    """The entries of the state that are averaged with the neighbours, as z is."""
    needs_noise: ClassVar[bool] = False
    gradients_per_step: int = 1
    """How often `step` evaluates the field, so that rules can be compared at equal cost."""
    batches_per_step: int = 1
    """How many fresh batches a step may use, as `step.field(z, batch=i)`."""
    allows_tracking: ClassVar[bool] = True
    """False to refuse tracking, as for a rule whose step is not proportional to the field."""
    moves_by_field: bool = False
    """True if each step is `step.move(z, H)`, with every entry of H from this step's `field`.

    Tracking then reads its direction off the distance moved. Otherwise it averages the fields,
    since a rule that magnifies changes in the field would magnify the correction in every round.
    """

    def init(self, z: Point) -> State:
        """The state at the start point."""
        return {}

    def step(self, z: Point, state: State, step: Step) -> tuple[Point, State]:
        """Take one local step from z, and return the new z and the new state."""
        raise NotImplementedError

    def end_round(self, z: Point, state: State, round: int) -> tuple[Point, State]:
        """Act just after the mixing of a round. Rounds count from 1."""
        return z, state

    def hooks(self) -> Sequence[Any]:
        """The `RoundHook`s that make a federated method of this rule, in their order."""
        return []
