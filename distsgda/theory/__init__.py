"""Bounds as plain functions of a problem's `Constants` and a run's `Plan`.

`bounds` gives the proved ones, and `advice` the settings that minimise them. The paper's own
formulas are in `printed`, which also lists those that are stated for a run, each with its status.
"""

from distsgda.theory import printed
from distsgda.theory.constants import Constants
from distsgda.theory.plan import Plan
from distsgda.theory.proved import bounds

__all__ = ["Constants", "Plan", "bounds", "printed"]
