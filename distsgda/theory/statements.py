"""For each formula of the paper: what it claims to bound, for which runs, and whether it does."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import StrEnum

from distsgda.errors import InputError
from distsgda.theory import printed
from distsgda.theory.constants import Constants
from distsgda.theory.plan import Plan

Formula = Callable[[Constants, Plan], float]
Premise = Callable[[Constants, Plan], bool]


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
    premises: tuple[Premise, ...]


def _sc_sc(constants: Constants, plan: Plan) -> bool:
    return constants.mu > 0


def _c_c(constants: Constants, plan: Plan) -> bool:
    return constants.mu == 0


def _pl_sc(constants: Constants, plan: Plan) -> bool:
    return constants.rho > 0 and constants.mu_y > 0


def _complete(constants: Constants, plan: Plan) -> bool:
    return plan.spectral < 1e-12 and constants.mu >= 0


def _fixed(constants: Constants, plan: Plan) -> bool:
    return plan.is_fixed and plan.lr > 0


def _within_lemma_2(constants: Constants, plan: Plan) -> bool:
    return plan.lr * (constants.L + constants.mu) <= 2


def _unit_rate(constants: Constants, plan: Plan) -> bool:
    return plan.lr == 1 and plan.beta > 0


def _decaying(constants: Constants, plan: Plan) -> bool:
    return plan.beta == 1 and 0.5 < plan.alpha < 1


def _pl_rate(constants: Constants, plan: Plan) -> bool:
    return math.isclose(plan.lr * constants.mu_y, 4, rel_tol=1e-3)


def _harmonic(constants: Constants, plan: Plan) -> bool:
    return plan.alpha == plan.beta == 1 and math.isclose(plan.lr * constants.L, 1, rel_tol=1e-3)


def _before_mixing(lemma: Callable[[Constants, Plan, int], float]) -> Formula:
    return lambda constants, plan: lemma(constants, plan, plan.local_steps)


def _at_the_optimum(constants: Constants, plan: Plan) -> float:
    return printed.theorem_6(constants, plan, 0.0)


_ARGUMENT, _WEAK = "stability/argument", "stability/weak"
_EMPIRICAL, _POPULATION = "average/risk/weak_pd/empirical", "average/risk/weak_pd/population"
_HOLDS, _SMALL, _FALSE, _ORDER, _EMPTY = Status
_SC_FIXED, _SC_DECAYING = (_sc_sc, _fixed), (_sc_sc, _decaying, _unit_rate)
_PL_DECAYING = (_pl_sc, _decaying, _pl_rate)

STATEMENTS = tuple(
    Statement(*row)
    for row in (
        ("Lemma 5", "consensus", _SMALL, _before_mixing(printed.lemma_5), (_complete,)),
        ("Lemma 6(i)", "consensus", _HOLDS, _before_mixing(printed.lemma_6_fixed), (_fixed,)),
        (
            "Lemma 6(ii)",
            "consensus",
            _FALSE,
            _before_mixing(printed.lemma_6_decaying),
            (_unit_rate,),
        ),
        ("Theorem 2", _ARGUMENT, _SMALL, printed.theorem_2, (_sc_sc, _within_lemma_2)),
        ("Theorem 2(i)", _ARGUMENT, _HOLDS, printed.theorem_2_fixed, _SC_FIXED),
        ("Theorem 2(ii)", _ARGUMENT, _FALSE, printed.theorem_2_decaying, _SC_DECAYING),
        ("Corollary 3", _ARGUMENT, _FALSE, printed.corollary_3, (_c_c,)),
        ("Theorem 4(i)", _POPULATION, _FALSE, printed.theorem_4_fixed, _SC_FIXED),
        ("Theorem 4(ii)", _POPULATION, _FALSE, printed.theorem_4_decaying, _SC_DECAYING),
        ("Corollary 5", _POPULATION, _ORDER, printed.corollary_5, (_c_c, _fixed)),
        ("Theorem 6, Δ=0", "stability/primal", _FALSE, _at_the_optimum, (_pl_sc,)),
        ("Theorem 7", "risk/excess_primal/population", _FALSE, printed.theorem_7, _PL_DECAYING),
        ("Theorem 8(i)", _WEAK, _FALSE, printed.theorem_8_fixed, (_fixed,)),
        ("Theorem 8(ii)", _WEAK, _FALSE, printed.theorem_8_decaying, (_harmonic,)),
        ("Theorem 9(i)", _EMPIRICAL, _FALSE, printed.theorem_9_fixed, _SC_FIXED),
        ("Theorem 9(ii)", _EMPIRICAL, _FALSE, printed.theorem_9_decaying, _SC_DECAYING),
        ("Theorem 10", "risk/excess_primal/empirical", _EMPTY, printed.theorem_10, _PL_DECAYING),
    )
)


def as_printed(constants: Constants, plan: Plan) -> Iterator[tuple[Statement, float]]:
    """The statements that are made for this regime and schedule, with their values."""
    for statement in STATEMENTS:
        if plan.spectral < 1 and all(premise(constants, plan) for premise in statement.premises):
            try:
                yield statement, statement.formula(constants, plan)
            except (InputError, ArithmeticError):
                continue  # The formula has no value here, as when Theorem 2(ii) has Q <= 0.
