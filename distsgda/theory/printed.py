"""The paper's formulas as printed, with the symbols and the constants of its appendix.

These are not bounds: several are false, and `STATEMENTS`, at the end, says which. Each function
evaluates its formula whatever the plan's schedule is. Theorem 1 holds, so it is in `proved`.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import partial
from typing import NamedTuple

import numpy as np

from distsgda.errors import InputError
from distsgda.theory.constants import Constants
from distsgda.theory.plan import Plan

Formula = Callable[[Constants, Plan], float]


class Graph(NamedTuple):
    """The factors through which λ enters."""

    s1: float
    s2: float
    C: float


def c_lambda(spectral: float, alpha: float) -> float:
    """The paper's constant C_λ, for steps that decay with exponent `alpha`."""
    log = -math.log(spectral)
    return ((alpha / math.e / log) ** alpha + (2 / math.e + 2**alpha) / log) / spectral


def graph(plan: Plan) -> Graph:
    """The terms by which the plan's graph enters the formulas."""
    lam = plan.spectral
    if lam >= 1:
        raise InputError("The paper's formulas need λ < 1: use a fixed, connected graph.")
    if lam < 1e-12:  # C diverges as λ falls to 0, yet the paper takes it as 0 there.
        return Graph(1.0, 0.0, 0.0)
    return Graph(
        s1=(1 - lam) ** -0.5,
        s2=math.sqrt(2 * lam / ((1 - lam) * (1 - lam**2))),
        C=c_lambda(lam**2, plan.alpha) + c_lambda(lam, plan.alpha) / (1 - lam),
    )


def lemma_5(constants: Constants, plan: Plan, k: int) -> float:
    """Consensus before step k of the last round, at λ = 0."""
    total, c = 0.0, _c(constants)
    for rate in next(plan.rates(plan.rounds - 1))[0, :k].tolist():
        total = (1 - rate * c) * total + 2 * constants.G * rate
    return total


def lemma_6_fixed(constants: Constants, plan: Plan, k: int) -> float:
    """Lemma 6 with a fixed step: the consensus error after k local steps."""
    s1, s2, _ = graph(plan)
    return plan.lr * constants.G * math.hypot(s1 * k, s2 * plan.local_steps)


def lemma_6_decaying(constants: Constants, plan: Plan, k: int) -> float:
    """Lemma 6 with decaying steps: the consensus error after k local steps."""
    s1, _, C = graph(plan)

    def spread(steps: int) -> float:
        return steps * (1 + math.log(max(steps, 1)) if plan.alpha == 0.5 else _A(plan))

    inside = s1**2 * spread(k) + C * spread(plan.local_steps)
    return constants.G * math.sqrt(inside) / plan.rounds**plan.beta


def theorem_2(constants: Constants, plan: Plan) -> float:
    """The general form, with the proved bound in place of the consensus term."""
    G, L, c = constants.G, constants.L, _c(constants)
    epsilon = drift = 0.0
    for piece in plan.rates():
        for rates in piece.tolist():
            for rate in rates:
                epsilon += rate * (2 * (L * drift + G / plan.samples_per_worker) - c * epsilon)
                drift += rate * G
            drift *= plan.spectral
    return epsilon


def theorem_2_fixed(constants: Constants, plan: Plan) -> float:
    """Theorem 2(i): argument stability with a fixed step."""
    (s1, s2, _), K = graph(plan), plan.local_steps
    inside = plan.lr * constants.L * K**2 * (s1 / 2 + s2) + K / plan.samples_per_worker
    return 2 * constants.G / _c(constants) * inside


def theorem_2_decaying(constants: Constants, plan: Plan) -> float:
    """Theorem 2(ii): argument stability with decaying steps."""
    G, L, c, K, alpha = constants.G, constants.L, _c(constants), plan.local_steps, plan.alpha
    Q = c * (K ** (1 - alpha) + 1 - alpha) + alpha - 1
    if not (Q > 0 and alpha < 1):
        raise InputError(f"Theorem 2(ii) needs alpha < 1 and Q > 0, not {alpha} and {Q:.3g}.")
    scale = 2 * G * L * math.sqrt(_A(plan)) / ((plan.rounds + 1) * Q)
    return scale * _summed_drift(plan, 1.5 - alpha) + G / (c * plan.samples_per_worker)


def corollary_3(constants: Constants, plan: Plan) -> float:
    """Corollary 3: Theorem 2 with μ = 0."""
    return theorem_2(replace(constants, mu=0.0), plan)


def theorem_4_fixed(constants: Constants, plan: Plan) -> float:
    """Theorem 4 with a fixed step: the weak primal-dual population risk."""
    gap = math.sqrt(2) * constants.G * theorem_2_fixed(constants, plan)
    return theorem_9_fixed(constants, plan) + gap


def theorem_4_decaying(constants: Constants, plan: Plan) -> float:
    """Theorem 4 with decaying steps: the weak primal-dual population risk."""
    gap = math.sqrt(2) * constants.G * theorem_2_decaying(constants, plan)
    return theorem_9_decaying(constants, plan) + gap


def corollary_5(constants: Constants, plan: Plan) -> float:
    """Corollary 5 inside its O(·): an order, and not a number to compare with."""
    (s1, s2, _), eta, N = graph(plan), plan.lr, plan.steps
    stability = (s1 + s2) * eta**2 * N * plan.local_steps + eta * N / plan.samples_per_worker
    return stability + constants.R**2 / (eta * N) + (constants.Bx + constants.By) / math.sqrt(N)


def theorem_6(constants: Constants, plan: Plan, excess: float) -> float:
    """Theorem 6, where `excess` is the largest excess empirical risk over datasets."""
    rho = constants.rho
    shift = 2 * constants.G * math.sqrt(1 / (4 * rho) + 1 / constants.mu_y)
    return shift / plan.samples_per_worker + 2 * math.sqrt(2 * excess / rho)


def theorem_7(constants: Constants, plan: Plan) -> float:
    """Theorem 7: the excess primal population risk."""
    G, mu, rho, K, alpha = constants.G, constants.mu_y, constants.rho, plan.local_steps, plan.alpha
    s1, _, C = graph(plan)
    s, kappa = s1 + math.sqrt(C), constants.L / mu
    stability = G * math.hypot(1, kappa) * theorem_6(constants, plan, 0.0)
    dual = 4 * G**2 / (mu * plan.workers * plan.samples_per_worker)
    optimisation = (
        8 * math.sqrt(constants.By * kappa**3 * s) * K**0.25 / mu
        + s * math.sqrt(128 * kappa**2 / mu**3) * K ** ((1 + alpha) / 2)
        + math.sqrt(32 * rho) * kappa / mu * K ** ((alpha - 1) / 2)
    )
    return (
        stability + dual + G**2 * math.sqrt(8 * (1 / rho + kappa**2) / plan.rounds) * optimisation
    )


def theorem_8_fixed(constants: Constants, plan: Plan) -> float:
    """Theorem 8 with a fixed step: weak stability without convexity."""
    (s1, s2, _), eta, K = graph(plan), plan.lr, plan.local_steps
    inside = eta * K * constants.L * math.hypot(s1, s2) + 1 / plan.samples_per_worker
    return math.sqrt(8) * eta * constants.G**2 * inside * K * (plan.rounds + 1)


def theorem_8_decaying(constants: Constants, plan: Plan) -> float:
    """Theorem 8 with decaying steps: weak stability without convexity."""
    (s1, _, C), K, n = graph(replace(plan, alpha=1.0)), plan.local_steps, plan.samples_per_worker
    power = 1 + math.log(K)
    inside = K / (n * power) + math.sqrt(2) * (2 * K * s1 + K**1.5 * math.sqrt(C)) / (1 + power)
    root = (2 * constants.G / constants.L * inside) ** 0.2 * plan.rounds ** (power / 5)
    return 2 * root * (2 * constants.M * plan.workers / n) ** 0.8 * K**0.4


def theorem_9_fixed(constants: Constants, plan: Plan) -> float:
    """Theorem 9 with a fixed step: the weak primal-dual empirical risk."""
    (s1, s2, _), eta, N = graph(plan), plan.lr, plan.steps
    G, B = constants.G, constants.Bx + constants.By
    drift = eta * G * plan.local_steps * B * (1 + constants.L / 2) * (s1 / 2 + s2)
    return (1 - eta) * constants.R**2 / (2 * eta * N) + eta * G**2 + 2 * G * B / N**0.5 + drift


def theorem_9_decaying(constants: Constants, plan: Plan) -> float:
    """Theorem 9(ii), at beta = 1."""
    (s1, _, C), T, K, alpha = graph(plan), plan.rounds, plan.local_steps, plan.alpha
    G, B = constants.G, constants.Bx + constants.By
    if alpha >= 1:
        raise InputError(f"Theorem 9(ii) divides by 1 − alpha: use alpha < 1, not {alpha}.")
    drift = B * G * (constants.L + 2) * math.sqrt(_A(plan) * K) * (s1 + math.sqrt(C)) / 2
    inside = G**2 / ((1 - alpha) * K**alpha) + drift
    return (1 + math.log(T)) / T * inside + 2 * G * B / math.sqrt(plan.steps)


def theorem_10(constants: Constants, plan: Plan) -> float:
    """Theorem 10 with its misprints, so it is infinite at μL = 1 and may be negative."""
    G, L, mu, K, alpha = constants.G, constants.L, constants.mu_y, plan.local_steps, plan.alpha
    (s1, _, C), A = graph(plan), _A(plan)
    with np.errstate(divide="ignore", invalid="ignore"):
        b, pole = 2 * mu**3 * L**2 / np.float64(mu**4 - 32 * L**2), 1 / np.float64(1 - mu * L)
        first = 16 * G * math.sqrt(A) / mu**2 * (4 * constants.By * b * L * pole + 2 * G)
        second = 64 * G**2 * b * K**2 * (s1**2 + C) / mu**4
        third = 16 * G**2 / mu**2 * (constants.rho * pole + 2 * (L + L**2 / mu))
        inside = first * _summed_drift(plan, 1.5) + (1 - alpha) * A * (second + third)
    return float(K ** (alpha - 1) / plan.rounds * inside)


def _c(constants: Constants) -> float:
    mu = max(constants.mu, 0.0)
    return mu and constants.L * mu / (constants.L + mu)


def _A(plan: Plan) -> float:
    if plan.alpha <= 0.5:
        raise InputError(f"This formula needs alpha > 1/2, not {plan.alpha}.")
    return 2 * plan.alpha / (2 * plan.alpha - 1)


def _summed_drift(plan: Plan, exponent: float) -> float:
    (s1, _, C), K, alpha = graph(plan), plan.local_steps, plan.alpha
    within = s1 * (K**exponent + 1.5 - alpha) * (1 - alpha) / (1.5 - alpha)
    return within + (K ** (1 - alpha) + 1 - alpha) * math.sqrt(K * C)


class Status(StrEnum):
    """Whether a printed statement is true."""

    HOLDS = "holds"
    SMALL_RATES = "holds at small lr"
    FALSE = "can fail"
    ORDER = "an order only"
    EMPTY = "never applies"


@dataclass(frozen=True)
class Statement:
    """A lemma or theorem of the paper, with the premises under which it is stated."""

    name: str
    metric: str
    status: Status
    formula: Formula
    premises: tuple[str, ...]


_PREMISES: dict[str, Callable[[Constants, Plan], bool]] = {
    "SC-SC": lambda c, p: c.mu > 0,
    "C-C": lambda c, p: c.mu == 0,
    "PL-SC": lambda c, p: c.rho > 0 and c.mu_y > 0,
    "complete": lambda c, p: p.spectral < 1e-12 and c.mu >= 0,
    "fixed": lambda c, p: p.is_fixed and p.lr > 0,
    "Lemma 2": lambda c, p: p.lr * (c.L + c.mu) <= 2,
    "unit lr": lambda c, p: p.lr == 1 and p.beta > 0,
    "decaying": lambda c, p: p.beta == 1 and 0.5 < p.alpha < 1,
    "lr 4/mu": lambda c, p: math.isclose(p.lr * c.mu_y, 4, rel_tol=1e-3),
    "harmonic": lambda c, p: p.alpha == p.beta == 1 and math.isclose(p.lr * c.L, 1, rel_tol=1e-3),
}


def _before_mixing(lemma: Callable[[Constants, Plan, int], float]) -> Formula:
    return lambda constants, plan: lemma(constants, plan, plan.local_steps)


_ARGUMENT, _WEAK = "stability/argument", "stability/weak"
_EMPIRICAL, _POPULATION = "average/risk/weak_pd/empirical", "average/risk/weak_pd/population"
_HOLDS, _SMALL, _FALSE, _ORDER, _EMPTY = Status
_SC_FIXED, _SC_DECAYING = ("SC-SC", "fixed"), ("SC-SC", "decaying", "unit lr")
_PL_DECAYING = ("PL-SC", "decaying", "lr 4/mu")

STATEMENTS = tuple(
    Statement(*row)
    for row in (
        ("Lemma 5", "consensus", _SMALL, _before_mixing(lemma_5), ("complete",)),
        ("Lemma 6(i)", "consensus", _HOLDS, _before_mixing(lemma_6_fixed), ("fixed",)),
        ("Lemma 6(ii)", "consensus", _FALSE, _before_mixing(lemma_6_decaying), ("unit lr",)),
        ("Theorem 2", _ARGUMENT, _SMALL, theorem_2, ("SC-SC", "Lemma 2")),
        ("Theorem 2(i)", _ARGUMENT, _HOLDS, theorem_2_fixed, _SC_FIXED),
        ("Theorem 2(ii)", _ARGUMENT, _FALSE, theorem_2_decaying, _SC_DECAYING),
        ("Corollary 3", _ARGUMENT, _FALSE, corollary_3, ("C-C",)),
        ("Theorem 4(i)", _POPULATION, _FALSE, theorem_4_fixed, _SC_FIXED),
        ("Theorem 4(ii)", _POPULATION, _FALSE, theorem_4_decaying, _SC_DECAYING),
        ("Corollary 5", _POPULATION, _ORDER, corollary_5, ("C-C", "fixed")),
        ("Theorem 6, Δ=0", "stability/primal", _FALSE, partial(theorem_6, excess=0.0), ("PL-SC",)),
        ("Theorem 7", "risk/excess_primal/population", _FALSE, theorem_7, _PL_DECAYING),
        ("Theorem 8(i)", _WEAK, _FALSE, theorem_8_fixed, ("fixed",)),
        ("Theorem 8(ii)", _WEAK, _FALSE, theorem_8_decaying, ("harmonic",)),
        ("Theorem 9(i)", _EMPIRICAL, _FALSE, theorem_9_fixed, _SC_FIXED),
        ("Theorem 9(ii)", _EMPIRICAL, _FALSE, theorem_9_decaying, _SC_DECAYING),
        ("Theorem 10", "risk/excess_primal/empirical", _EMPTY, theorem_10, _PL_DECAYING),
    )
)


def as_printed(constants: Constants, plan: Plan) -> Iterator[tuple[Statement, float]]:
    """The statements that are made for this regime and schedule, with their values."""
    for statement in STATEMENTS:
        if plan.spectral < 1 and all(_PREMISES[p](constants, plan) for p in statement.premises):
            try:
                yield statement, statement.formula(constants, plan)
            except (InputError, ArithmeticError):
                continue  # The formula has no value here, as when Theorem 2(ii) has Q <= 0.
