"""The built-in problems, by the names that `problem=` takes, and their default learning rates."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from distsgda.config import Config
from distsgda.data.facts import DataFacts
from distsgda.problems.auc import auc
from distsgda.problems.gan import gan, wgan_gp
from distsgda.problems.problem import Problem
from distsgda.problems.quadratic import pl_quadratic, quadratic
from distsgda.problems.robust_logistic import robust_logistic

BUILT_IN: dict[str, Callable[..., Problem]] = {
    "auc": auc,
    "gan": gan,
    "quadratic": quadratic,
    "pl_quadratic": pl_quadratic,
    "robust_logistic": robust_logistic,
    "wgan_gp": wgan_gp,
}
GENERAL_RATE = 0.01

Options = Mapping[str, Any]


def default_lr(config: Config, facts: DataFacts) -> float:
    """The learning rate that a run takes when `lr` is unset, to two significant digits.

    It depends on the problem and the training rows alone, so that a study which varies the workers,
    the topology, the batch size or the number of steps compares its settings at one rate.
    """
    rule = _RULES.get(config.problem["name"])
    return float(f"{rule(config.problem, facts):.2g}") if rule else GENERAL_RATE


def _auc(options: Options, facts: DataFacts) -> float:
    """A square loss has a curvature of about ‖row‖², and a step that overshoots it grows w.

    The first limit keeps the steps' noise small. The second is for a column that only long rows
    use, where no other row undoes their overshoot. a, b and α share the rate and do not scale
    with the rows, so short rows do not raise it.
    """
    return min(0.1, 0.35 / (facts.rms_square_norm or 1), 2 / (facts.column_square_norm or 1))


def _robust_logistic(options: Options, facts: DataFacts) -> float:
    """The logistic loss has a bounded slope, so a few long rows cannot make its steps grow."""
    return min(1.0, 3 / (facts.mean_square_norm or 1))


def _quadratic(options: Options, facts: DataFacts) -> float:
    """Simultaneous steps contract fastest at mu/L², and not at all from twice that.

    Where mu is too small for that rate to move, 0.01/L gives the steps that 0.01 gives at L = 1.
    """
    steepest = (1 + options.get("curvature", 0.0)) * (1 + options.get("wiggle", 0.0)) ** 2
    mu = options.get("mu", 1.0)
    size = math.hypot(mu, options.get("coupling", 0.5))
    if size * steepest <= 1:
        return GENERAL_RATE
    return min(GENERAL_RATE, max(mu / size, GENERAL_RATE) / (size * steepest))


_RULES: dict[str, Callable[[Options, DataFacts], float]] = {
    "auc": _auc,
    "robust_logistic": _robust_logistic,
    "quadratic": _quadratic,
    "pl_quadratic": _quadratic,
}
