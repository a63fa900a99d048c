"""Bounds as plain functions of a problem's `Constants` and a run's `Plan`.

`bounds` gives the proved ones, which are single functions in `proved`. The paper's own formulas
are in `printed`, and `as_printed` lists those that are stated for a run, each with its status.
"""

from distsgda.theory import printed
from distsgda.theory.advice import best_plan, rules_of_thumb
from distsgda.theory.constants import Constants
from distsgda.theory.plan import Plan
from distsgda.theory.printed import Statement, Status, as_printed
from distsgda.theory.proved import Bound, bounds

__all__ = [
    "Bound",
    "Constants",
    "Plan",
    "Statement",
    "Status",
    "as_printed",
    "best_plan",
    "bounds",
    "printed",
    "rules_of_thumb",
]
