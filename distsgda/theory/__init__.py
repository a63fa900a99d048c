"""Bounds as plain functions of a problem's `Constants` and a run's `Plan`.

The names here are proved. The paper's own formulas are in `printed`, and `as_printed` lists those
that are stated for a run, each with its status.
"""

from distsgda.theory import printed
from distsgda.theory.advice import best_plan, rules_of_thumb
from distsgda.theory.constants import Constants
from distsgda.theory.plan import Plan
from distsgda.theory.proved import (
    Bound,
    argument_stability,
    bounds,
    consensus,
    excess_population_risk,
    excess_primal_gap,
    primal_stability,
    strong_gap,
    weak_empirical_risk,
    weak_gap,
    weak_population_risk,
    weak_stability,
)
from distsgda.theory.recursions import contraction_limit, expansion
from distsgda.theory.statements import STATEMENTS, Statement, Status, as_printed

__all__ = [
    "STATEMENTS",
    "Bound",
    "Constants",
    "Plan",
    "Statement",
    "Status",
    "argument_stability",
    "as_printed",
    "best_plan",
    "bounds",
    "consensus",
    "contraction_limit",
    "excess_population_risk",
    "excess_primal_gap",
    "expansion",
    "primal_stability",
    "printed",
    "rules_of_thumb",
    "strong_gap",
    "weak_empirical_risk",
    "weak_gap",
    "weak_population_risk",
    "weak_stability",
]
