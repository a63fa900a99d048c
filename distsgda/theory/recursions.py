"""The recursions behind the proved bounds; `docs/theory.md` gives their arguments.

Each takes the rates of whole rounds, as [rounds, local_steps], in as many pieces as suits the
caller, and keeps a state of constant size.
"""

import copy
import math
from itertools import islice
from typing import Any, Self

import numpy as np

from distsgda.theory.constants import Constants
from distsgda.theory.plan import Floats, Plan

# Restarts of the weak bound that are tried: every early step, then steps about 2% apart.
_RESTARTS = np.unique(np.concatenate([np.arange(64), np.geomspace(64, 2**40, 1200).astype(int)]))


def expansion(constants: Constants, rates: Floats | float) -> Floats:
    """q(η): the Lipschitz constant of one step, when both models see the same sample."""
    mu, smoothness = constants.mu, constants.L
    return np.hypot(1 - rates * mu, rates * math.sqrt(max(smoothness**2 - mu**2, 0)))


class Recursion:
    """A bound that is advanced round by round. Subclasses define `_extend`."""

    def __init__(self, constants: Constants, plan: Plan) -> None:
        self.constants, self.plan = constants, plan
        self.rounds = 0

    @property
    def steps(self) -> int:
        return self.rounds * self.plan.local_steps

    def advance(self, until: int | None = None) -> Self:
        """Go on to the end of round `until`, by default the plan's last."""
        for rates in self.plan.rates(self.rounds, until):
            self._take(rates)
        return self

    def trace(self, rounds: range) -> Floats:
        """Go through these rounds, and give what is bounded at the end of each: [rounds, …]."""
        self.advance(rounds.start - 1)
        return np.concatenate([*map(self._take, self.plan.rates(self.rounds, rounds[-1]))])

    def peek(self, until: int) -> Self:
        """A copy at that round, rounded alike whichever rounds were looked at before."""
        self.advance(until - until % self.plan.rounds_at_once)
        return copy.copy(self).advance(until)

    def _take(self, rates: Floats) -> list[Any]:
        with np.errstate(over="ignore", divide="ignore", invalid="ignore"):
            ends = self._extend(rates)
        self.rounds += len(rates)
        return ends

    def _extend(self, rates: Floats) -> list[Any]:
        raise NotImplementedError


class Distance(Recursion):
    """Bounds on the workers' mean E‖z − z′‖ (`mean`) and E‖z − z′‖² (`square`)."""

    mean = square = _total = 0.0

    @property
    def averaged(self) -> float:
        """The bound for the running average of iterates, which counts each step's start."""
        return self._total / self.steps

    def _extend(self, rates: Floats) -> list[Any]:
        constants = self.constants
        terms = (
            expansion(constants, rates),
            rates * constants.Gamma / self.plan.samples_per_worker,
            np.maximum(1 - 2 * rates * constants.mu, 0),
            (2 * rates * constants.G) ** 2,
        )
        mean, square, total, cap = self.mean, self.square, self._total, 4 * constants.R**2
        steps, ends = zip(*(term.ravel().tolist() for term in terms), strict=True), []
        for _ in range(len(rates)):
            for growth, push, shrink, spread in islice(steps, self.plan.local_steps):
                total += mean
                square = shrink * square + 2 * push * mean + spread
                if square > cap:
                    square = cap
                mean = growth * mean + push
                if mean * mean > square:
                    mean = math.sqrt(square)
            ends.append((mean, square))
        self.mean, self.square, self._total = mean, square, total
        return ends


class Restart(Recursion):
    """Weak stability, given up to the chance that a differing sample comes before some step."""

    def __init__(self, constants: Constants, plan: Plan) -> None:
        super().__init__(constants, plan)
        self._tails = np.zeros(0)
        """For each restart so far, the bound on the distance if the twins were equal until then."""

    @property
    def weak(self) -> float:
        constants, plan = self.constants, self.plan
        restarts = np.append(_RESTARTS[1 : len(self._tails)], self.steps)
        missed = (1 - 1 / plan.samples_per_worker) ** (plan.workers * plan.batch_size * restarts)
        # With one sample a shard, or the whole shard a step, the differing one is never missed.
        chances = 1 - missed if plan.batch_size < math.inf else np.ones(len(restarts))
        penalties = np.append(0.0, 4 * constants.M * chances)
        return float(np.min(penalties + math.sqrt(2) * constants.G * np.append(self._tails, 0.0)))

    def _extend(self, rates: Floats) -> list[Any]:
        backwards = rates.ravel()[::-1]
        growth = np.cumprod(expansion(self.constants, backwards))
        pushes = backwards * self.constants.Gamma / self.plan.samples_per_worker
        tails = np.cumsum(pushes * np.append(1.0, growth[:-1]))[::-1]
        fresh = _RESTARTS[len(self._tails) : np.searchsorted(_RESTARTS, self.steps + len(tails))]
        merged = np.append(growth[-1] * self._tails + tails[0], tails[fresh - self.steps])
        self._tails = np.where(np.isnan(merged), np.inf, merged)  # An overflow times zero.
        return []


class Drift(Recursion):
    """How far workers stray from their mean, and the empirical risk that follows if convex."""

    unmixed = 0.0
    """The bound on consensus at the end of the round, before mixing."""
    _errors = _weighted_errors = _rates = _jumps = 0.0
    _inverse: float | None = None

    @property
    def weak_risk(self) -> float:
        """Opt: the bound on the weak empirical risk of the running average."""
        if self.plan.lr == 0:
            return math.inf
        first = self._start_distance**2 / 2 * max(0.0, 1 / self.plan.lr - self.constants.mu)
        return (first + 2 * self.constants.R**2 * self._jumps + self._errors) / self.steps

    @property
    def strong_risk(self) -> float:
        draws = self.plan.workers * self.steps
        return self.weak_risk + self.constants.R * self.constants.G / math.sqrt(draws)

    @property
    def weighted_weak_risk(self) -> float:
        """The same as `weak_risk`, for the average that weighs each iterate by its rate."""
        if self.plan.lr == 0:
            return math.inf
        return (self._start_distance**2 / 2 + self._weighted_errors) / self._rates

    @property
    def _start_distance(self) -> float:
        return self.constants.R + self.plan.start

    def _extend(self, rates: Floats) -> list[Any]:
        gradient, spectral = self.constants.G, self.plan.spectral
        moved = gradient * np.cumsum(rates, 1)
        ends = [self.unmixed]
        for distance in moved[:, -1].tolist():
            ends.append(spectral * ends[-1] + distance)
        before = spectral * np.array(ends[:-1])[:, None] + moved - gradient * rates
        self.unmixed = ends[-1]

        errors = rates * gradient**2 / 2 + math.sqrt(2) * gradient * before
        self._errors += float(errors.sum())
        self._weighted_errors += float((rates * errors).sum())
        self._rates += float(rates.sum())
        inverses = 1 / rates.ravel()
        jumps = np.diff(inverses, prepend=self._inverse or np.inf) - self.constants.mu
        self._jumps += float(np.fmax(jumps, 0).sum())  # Rates that underflow give ∞ − ∞.
        self._inverse = float(inverses[-1])
        return ends[1:]
