"""Bounds that are proved for Algorithm 1 with a projection after every step.

All of them bound expectations: over the sampling for stability, consensus and empirical risks,
and over the data too for gaps and population risks. `docs/theory.md` gives the arguments.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from distsgda.errors import InputError
from distsgda.theory.constants import Constants
from distsgda.theory.plan import Floats, Plan
from distsgda.theory.recursions import Distance, Drift, Restart

EACH_ROUND = ("stability/argument", "stability/squared", "consensus")


@dataclass(frozen=True)
class Bound:
    """A proved upper bound on the expectation of one metric."""

    metric: str
    """The measurement whose expectation is at most `value`."""
    value: float
    ceiling: float
    """What the size of the domain alone gives."""

    @property
    def name(self) -> str:
        return bound_name(self.metric)

    @property
    def says_nothing(self) -> bool:
        return says_nothing(self.value, self.ceiling)


def says_nothing(value: float, most: float) -> bool:
    """Whether a bound is no better than `most`, which holds for any algorithm."""
    return value >= most * (1 - 1e-12)  # A recursion that is capped meets the ceiling to rounding.


def bound_name(metric: str) -> str:
    """The name under which a metric's bound is logged."""
    return "bound/" + metric.replace("stability/", "")


class Bounds:
    """Every proved bound of a run, as the run goes on."""

    def __init__(self, constants: Constants, plan: Plan) -> None:
        self.constants, self.plan = constants, plan
        self._distance = Distance(constants, plan)
        self._restart = Restart(constants, plan)
        self._drift, self._consensus = Drift(constants, plan), Drift(constants, plan)

    def each_round(self, rounds: range) -> dict[str, Floats]:
        """By metric, the bounds on what is measured in every round. It goes before `after`."""
        mean, square = self._distance.trace(rounds).T
        unmixed = self._consensus.trace(rounds)
        return dict(zip(EACH_ROUND, (mean, square, unmixed), strict=True))

    def after(self, rounds: int) -> list[Bound]:
        """The bounds after that many rounds, which must not fall from one call to the next."""
        constants = self.constants
        distance, drift = self._distance.advance(rounds), self._drift.peek(rounds)
        weak = min(weak_gap(constants, distance.mean), self._restart.peek(rounds).weak)
        values = dict(self._from_distance(distance.mean, weak))
        averaged = dict(self._from_distance(distance.averaged, math.inf))
        if constants.mu >= 0:
            for kind, risk in (("weak_pd", drift.weak_risk), ("strong_pd", drift.strong_risk)):
                averaged[f"risk/{kind}/empirical"] = risk
                if f"gap/{kind}" in averaged:
                    averaged[f"risk/{kind}/population"] = risk + averaged[f"gap/{kind}"]
        values |= {"stability/squared": distance.square, "consensus": drift.unmixed}
        values |= {f"average/{metric}": value for metric, value in averaged.items()}
        return [Bound(name, value, ceiling(constants, name)) for name, value in values.items()]

    def _from_distance(self, distance: float, weak: float) -> Iterator[tuple[str, float]]:
        constants = self.constants
        weak = min(weak, weak_gap(constants, distance))
        yield "stability/argument", distance
        yield "stability/weak", weak
        yield "gap/weak_pd", weak
        if constants.mu > 0:
            yield "gap/strong_pd", strong_gap(constants, distance)
        if constants.mu_y > 0:
            yield "gap/excess_primal", excess_primal_gap(constants, self.plan, distance)


def ceiling(constants: Constants, metric: str) -> float:
    """The most that a metric can be for any models in the domain."""
    diameter = 2 * constants.R
    risk = min(2 * constants.M, constants.G * diameter)
    weak = min(4 * constants.M, weak_gap(constants, diameter))
    others = {
        "stability/argument": diameter,
        "stability/primal": 2 * constants.Bx,
        "stability/squared": diameter**2,
        "stability/weak": weak,
        "gap/weak_pd": weak,
        "consensus": constants.R,
    }
    return others.get(metric.removeprefix("average/"), risk)


def bounds(constants: Constants, plan: Plan) -> dict[str, Bound]:
    """Every proved bound at the end of a run.

    Args:
        constants: The problem's constants.
        plan: The run's sizes, rates and graph.

    Returns:
        The bounds, by the name of the metric that each one bounds.

    Example:
        >>> from distsgda.theory import Plan, bounds
        >>> constants = distsgda.Constants(G=1.0, L=1.0, Bx=1.0, By=1.0, mu=0.5)
        >>> bounds(constants, Plan(rounds=100, lr=0.01))["stability/argument"].value < 0.02
        True
    """
    return {bound.metric: bound for bound in Bounds(constants, plan).after(plan.rounds)}


def argument_stability(constants: Constants, plan: Plan, *, averaged: bool = False) -> float:
    """The bound on E‖z − z′‖, for the last iterate or the running average."""
    distance = Distance(constants, plan).advance()
    return distance.averaged if averaged else distance.mean


def weak_empirical_risk(constants: Constants, plan: Plan, *, weighted: bool = False) -> float:
    """The bound on the weak PD empirical risk of the running average, uniform or by the rates."""
    if constants.mu < 0:
        raise InputError("The empirical risk is bounded for convex-concave problems: use mu >= 0.")
    drift = Drift(constants, plan).advance()
    return drift.weighted_weak_risk if weighted else drift.weak_risk


def weak_population_risk(constants: Constants, plan: Plan) -> float:
    """The bound on the running average's weak PD population risk (for Theorem 4, Corollary 5)."""
    gap = weak_gap(constants, argument_stability(constants, plan, averaged=True))
    return weak_empirical_risk(constants, plan) + gap


def weak_gap(constants: Constants, stability: float) -> float:
    """The weak PD gap that follows from argument stability: Theorem 1(i)."""
    return math.sqrt(2) * constants.G * stability


def excess_primal_gap(constants: Constants, plan: Plan, stability: float) -> float:
    """The excess primal gap that follows from primal stability: Theorem 1(ii)."""
    stretch = _stretch(constants, constants.mu_y)
    samples = plan.workers * plan.samples_per_worker
    return constants.G * stretch * stability + 4 * constants.G**2 / (constants.mu_y * samples)


def strong_gap(constants: Constants, stability: float) -> float:
    """The strong PD gap that follows from argument stability: Theorem 1(iii)."""
    return weak_gap(constants, stability) * _stretch(constants, constants.mu)


def primal_stability(constants: Constants, plan: Plan, excess: Floats, other: Floats) -> Floats:
    """Primal stability from the measured excess risks on S and S′, in place of Theorem 6."""
    if constants.rho <= 0:
        raise InputError("This bound needs quadratic growth of the primal risk: use rho > 0.")
    shift = constants.Gamma * _stretch(constants, constants.mu_y) / plan.samples_per_worker
    return shift / constants.rho + math.sqrt(2 / constants.rho) * (np.sqrt(excess) + np.sqrt(other))


def excess_population_risk(constants: Constants, plan: Plan, excess: Floats) -> Floats:
    """The excess population risk from the measured empirical one, in place of Theorem 7."""
    stability = primal_stability(constants, plan, excess, excess)
    slope = constants.G * _stretch(constants, constants.mu_y)
    return excess + excess_primal_gap(constants, plan, 0.0) + slope * stability


def _stretch(constants: Constants, concavity: float) -> float:
    """sqrt(1 + κ²): the Lipschitz constant of x ↦ (x, the best response to x)."""
    if concavity <= 0:
        raise InputError("This bound needs strong concavity: use a positive mu.")
    return math.hypot(1, constants.L / concavity)
