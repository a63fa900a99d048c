"""The settings with the least proved population risk, beside the paper's rules of thumb."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from operator import attrgetter
from typing import NamedTuple

from distsgda.theory import proved
from distsgda.theory.constants import Constants
from distsgda.theory.plan import Plan

# (alpha, beta): a fixed rate, two that fall by round, and the paper's own.
_SCHEDULES = ((0.0, 0.0), (0.0, 0.5), (0.0, 1.0), (0.75, 1.0))


class Choice(NamedTuple):
    """A plan, with its proved risk."""

    risk: float
    """The proved bound on the weak PD population risk of the running average."""
    plan: Plan


def best_plan(constants: Constants, plan: Plan) -> Choice:
    """The best that a search finds with the plan's rounds, and at most its local steps.

    For the same steps, fewer rounds only add drift, so the rounds stay. The search covers lr, four
    schedules and the halvings of K. It never returns more risk than `plan` or a rule of thumb has.
    """
    known = [plan, *(rule for _, rule in rules_of_thumb(constants, plan))]
    choices = (Choice(proved.weak_population_risk(constants, each), each) for each in known)
    best = min(choices, key=attrgetter("risk"))
    halvings = {max(plan.local_steps >> power, 1) for power in range(plan.local_steps.bit_length())}
    for local_steps in sorted(halvings):
        for alpha, beta in _SCHEDULES:
            shape = replace(plan, local_steps=local_steps, alpha=alpha, beta=beta)
            # The empirical part is cheap, and the gap only adds to it.
            cheapest = _tune(constants, shape, proved.weak_empirical_risk)
            if cheapest.risk < best.risk:
                best = min(best, best_lr(constants, shape), key=attrgetter("risk"))
    return best


def best_lr(constants: Constants, plan: Plan) -> Choice:
    """The best that a search finds if only the rate may change."""
    return _tune(constants, plan, proved.weak_population_risk)


def rules_of_thumb(constants: Constants, plan: Plan) -> Iterator[tuple[str, Plan]]:
    """What Remarks 6 to 12 suggest in this regime. They give orders, taken with a factor of 1."""
    T, K = plan.rounds, plan.local_steps
    fixed = replace(plan, alpha=0.0, beta=0.0)
    decaying = replace(plan, lr=1.0, alpha=0.75, beta=1.0)
    remark = 6 if constants.mu > 0 else 7 if constants.mu == 0 else 12
    yield f"Remark {remark}, for stability: lr ~ 1/(TK)", replace(fixed, lr=1 / (T * K))
    if constants.mu > 0:
        yield "Remark 8: lr ~ 1/(√T·K)", replace(fixed, lr=1 / (math.sqrt(T) * K))
        yield "Remark 8: decay, K up to √T", replace(decaying, local_steps=min(math.isqrt(T), K))
    elif constants.mu == 0:
        yield "Remark 9: lr ~ 1/(T√K)", replace(fixed, lr=1 / (T * math.sqrt(K)))
    elif constants.rho > 0 and constants.mu_y > 0:
        yield "Remark 11: decay from 4/μ", replace(decaying, lr=4 / constants.mu_y)


def _tune(constants: Constants, plan: Plan, bound: Callable[[Constants, Plan], float]) -> Choice:
    from scipy.optimize import minimize_scalar

    def at(logarithm: float) -> Plan:
        return replace(plan, lr=float(f"{math.exp(logarithm):.3g}"))

    # Below this range the run cannot cross the domain; above it, one step leaps over it.
    crossing = math.log((constants.R or 1) / (constants.G or 1))
    found = minimize_scalar(
        lambda logarithm: math.log1p(bound(constants, at(logarithm))),
        bounds=(crossing - math.log(plan.steps) - 2, crossing + 4),
        method="bounded",
        options={"xatol": 0.02},
    )
    return Choice(math.expm1(found.fun), at(found.x))
