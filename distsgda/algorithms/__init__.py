"""Update rules, which take one local step, and round hooks, which act between the steps."""

from collections.abc import Callable

from distsgda.algorithms.algorithm import Algorithm, Point, State, Step
from distsgda.algorithms.rules import (
    SGDA,
    Adam,
    Alternating,
    Extragradient,
    Momentum,
    Optimistic,
    SGDAPlus,
)

BUILT_IN: dict[str, Callable[..., Algorithm]] = {
    "sgda": SGDA,
    "alternating": Alternating,
    "extragradient": Extragradient,
    "optimistic": Optimistic,
    "momentum": Momentum,
    "adam": Adam,
    "sgda_plus": SGDAPlus,
}

__all__ = ["BUILT_IN", "Algorithm", "Point", "State", "Step"]
