"""Round hooks: what a method does besides its update rule and the plain mixing of the models."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from distsgda.algorithms.algorithm import Algorithm, Point, Step
from distsgda.errors import InputError

PHASES = ("before_steps", "before_mixing", "after_mixing")
STEPS_PER_TRANSFER = 200
"""How many iterates are summed in the run's own precision before they move to float64."""


@dataclass(frozen=True)
class HookState:
    """The declaration of a tensor that a round hook keeps for each worker.

    Checkpoints, messages and byte counts follow from it.

    Args:
        shape: `"z"` for the trained tensors of both players, `"message"` for everything that a
            worker sends, or a number of columns.
        start: The first value of every entry, or `"model"` for the start of z or of the message.
        sent: Whether it travels with the model, and so is mixed by W.
        in_steps: Whether `RoundHook.local_step` gets it.
        dtype: By default the run's. State of another dtype is neither sent nor in the steps.

    Example:
        >>> anchor = HookState(start="model", in_steps=True)
    """

    shape: Literal["z", "message"] | int = "z"
    start: float | Literal["model"] = 0.0
    sent: bool = False
    in_steps: bool = False
    dtype: torch.dtype | None = None


@dataclass
class Round:
    """What a round hook may use, for the replicas of one side, S or S′, in one process.

    Tensors have the shape [replicates, workers held, columns].
    """

    number: int
    """From 1."""
    state: dict[str, Tensor]
    """The hooks' state by name, with `"z"` and the whole `"message"`. An assignment copies."""
    workers: Tensor
    """The indices of the workers that this process holds."""
    worker_count: int
    is_dual: Tensor
    """Which columns of z belong to y."""
    rates: Callable[[], NDArray[np.float64]]
    """`rates()`: the learning rates of x and y in this round, as [local steps, 2]."""
    uniform: Callable[..., Tensor]
    """`uniform(count)`: this round's [replicates, count] draws, alike for all workers and twins.

    With `per_worker=True` each worker has its own, as [replicates, workers held, count].
    """
    mix: Callable[..., Tensor]
    """`mix(tensor)`: W times a tensor, by one more exchange, which counts in `bytes_sent`."""
    mean: Callable[[Tensor], Tensor]
    """`mean(tensor)`: the mean over all workers, by one more all-reduce, which counts too."""
    update: Callable[[Callable[..., Any]], None]
    """`update(function)`: replace each worker's z and rule state by `function(z, state)`."""


class RoundHook:
    """Code that acts around the local steps and the mixing of every round.

    One hook serves all workers, twins and replicates, so it keeps its values in `state`, and
    nothing in `self`. `Algorithm.hooks` adds it to a run.

    Example:
        >>> class ServerStep(RoundHook):
        ...     state = {"before": HookState()}
        ...
        ...     def before_steps(self, round):
        ...         round.state["before"].copy_(round.state["z"])
        ...
        ...     def after_mixing(self, round):
        ...         round.state["z"].lerp_(round.state["before"], -1.0)  # Twice as far.
    """

    state: Mapping[str, HookState] = {}
    sends_models: ClassVar[bool] = True
    """False if the hook mixes the models itself, in `after_mixing`, in place of the plain way."""
    changes_models: ClassVar[bool] = True
    """False if `after_mixing` leaves z alone. Large models are then mixed chunk by chunk."""
    needs_loop: str | None = None
    """Why `local_step` cannot be traced, if that is known. It completes "…, because"."""

    def __init_subclass__(cls) -> None:
        for name in vars(cls).keys() - PHASES:
            if name.startswith(("before_", "after_")) and callable(getattr(cls, name)):
                raise InputError(
                    f"{cls.__name__}.{name} would never be called: a round hook's methods are "
                    f"{', '.join(PHASES)} and local_step. Start a helper's name with _."
                )

    def __str__(self) -> str:
        return type(self).__name__

    def before_steps(self, round: Round) -> None:
        """Act at the start of a round."""

    def local_step(
        self, z: Point, state: dict[str, Any], step: Step, take: Callable[[Step], Point]
    ) -> tuple[Point, dict[str, Any]]:
        """Wrap one worker's local step, as `Algorithm.step` is written: it returns new values.

        Args:
            z: The point before the step.
            state: The entries that are `in_steps`: a `Point` for the shape z, or else a tensor.
            step: What the update rule would get.
            take: Takes the rule's step with the `Step` given, and returns the new point.

        Returns:
            The new point, and the entries of the state that have changed.
        """
        return take(step), {}

    def before_mixing(self, round: Round) -> None:
        """Act after the local steps."""

    def after_mixing(self, round: Round) -> None:
        """Act after the mixing, and before stability is measured."""


def overrides(hook: RoundHook, method: str) -> bool:
    """Whether a hook does anything in this method."""
    return getattr(type(hook), method) is not getattr(RoundHook, method)


def has_user_code(hook: RoundHook) -> bool:
    """Whether a hook, or the rule that it calls, is defined outside this package."""
    code = hook.rule if isinstance(hook, EndRound) else hook
    return not type(code).__module__.startswith("distsgda.")


class RunningAverage(RoundHook):
    """Sums the iterates before every step, for the `average/` metrics."""

    def __init__(self, local_steps: int) -> None:
        self.rounds_per_transfer = max(1, STEPS_PER_TRANSFER // local_steps)
        # A long sum in float32 would lose digits, and one in float64 would slow the step.
        self.state = {
            "recent_sum": HookState(in_steps=True),
            "total": HookState(dtype=torch.float64),
        }

    def before_steps(self, round: Round) -> None:
        if (round.number - 1) % self.rounds_per_transfer == 0:
            round.state["total"].add_(round.state["recent_sum"])
            round.state["recent_sum"].zero_()

    def local_step(
        self, z: Point, state: dict[str, Any], step: Step, take: Callable[[Step], Point]
    ) -> tuple[Point, dict[str, Any]]:
        summed = state["recent_sum"] + z
        return take(step), {"recent_sum": summed}

    @staticmethod
    def is_kept(state: Mapping[str, Tensor]) -> bool:
        return "recent_sum" in state

    @staticmethod
    def iterate_sum(state: Mapping[str, Tensor]) -> Tensor:
        """Each replica's sum so far, in float64."""
        return state["total"] + state["recent_sum"]


class Tracking(RoundHook):
    """Gradient tracking: steps follow H + c, and c ← c + Wu − u for a round's mean direction u."""

    changes_models = False

    def __init__(self, from_distance: bool) -> None:
        """`from_distance` reads u off the distance moved, in place of summing the fields."""
        self.from_distance = from_distance
        self.state = {
            "correction": HookState(in_steps=True),
            "direction": HookState(sent=True, in_steps=True),
        }

    def before_steps(self, round: Round) -> None:
        direction = round.state["direction"]
        direction.copy_(round.state["z"]) if self.from_distance else direction.zero_()

    def local_step(
        self, z: Point, state: dict[str, Any], step: Step, take: Callable[[Step], Point]
    ) -> tuple[Point, dict[str, Any]]:
        fields: list[Point] = []

        def corrected(at: Point, **which: int) -> Point:
            field = step.field(at, **which)
            if not self.from_distance:  # Its own copy, which the rule cannot change.
                fields.append(field + state["correction"])
            return field + state["correction"]

        z, direction = take(replace(step, field=corrected)), state["direction"]
        for field in fields:
            direction += step.lr / len(fields) * field
        return z, {"direction": direction}

    def before_mixing(self, round: Round) -> None:
        z, direction, totals = round.state["z"], round.state["direction"], round.rates().sum(0)
        inverses = torch.from_numpy(np.divide(1, totals, out=np.zeros(2), where=totals > 0)).to(z)
        if self.from_distance:
            direction.sub_(z)
        round.state["correction"].sub_(direction.mul_(inverses[round.is_dual.long()]))

    def after_mixing(self, round: Round) -> None:
        round.state["correction"].add_(round.state["direction"])


class EndRound(RoundHook):
    """Calls an update rule's `end_round` on every worker."""

    def __init__(self, rule: Algorithm) -> None:
        self.rule = rule

    def __str__(self) -> str:
        return f"{type(self.rule).__name__}.end_round"

    def after_mixing(self, round: Round) -> None:
        round.update(lambda z, state: self.rule.end_round(z, state, round.number))
