"""The effect of a change of setting on a metric's mean, from paired replicates."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from distsgda.metrics.intervals import Contributions, Floats, margin_on_new_data
from distsgda.metrics.intervals import quantile as student_quantile

RISES, FALLS, UNCLEAR = "rises", "falls", "no clear effect"
SIDES = np.array([-1.0, 1.0])
RESOLUTION = 1e-4
"""Relative. Rounding can repeat across replicates, so no interval is narrower than this."""


class Effect(NamedTuple):
    estimate: float
    low: float
    high: float
    is_ratio: bool
    verdict: str

    @classmethod
    def unknown(cls, reason: str) -> "Effect":
        return cls(math.nan, math.nan, math.nan, False, reason)

    @property
    def size(self) -> str:
        return self._text(self.estimate)

    @property
    def interval(self) -> str:
        return "" if math.isnan(self.low) else f"{self._text(self.low)} to {self._text(self.high)}"

    def _text(self, value: float) -> str:
        if math.isnan(value):
            return ""
        if self.is_ratio and 0 < abs(value - 1) < 0.005:
            return f"×{value:.4f}"
        if self.is_ratio:
            return f"×{value:,.0f}" if 100 <= value < 1e6 else f"×{value:#.3g}"
        return f"{float(f'{value:.2g}'):+g}".replace("-", "−")


def paired_effect(before: Floats, after: Floats, as_ratio: bool, comparisons: int = 1) -> Effect:
    """The difference or the ratio of two means over the same independent units.

    The confidence holds for `comparisons` such intervals together (Bonferroni).
    """
    units, count = np.stack([before, after]), len(before)
    if not np.isfinite(units).all():
        return Effect.unknown("not finite")
    is_ratio = as_ratio and bool((units > 0).all())
    estimate = float(after.mean() / before.mean() if is_ratio else (after - before).mean())
    if count == 1:
        return Effect(estimate, math.nan, math.nan, is_ratio, "one draw")
    quantile = student_quantile(count - 1, comparisons)
    if is_ratio:
        (low, high), size = _ratio_interval(units, quantile), estimate
    else:
        (low, high), size = _student(after - before, quantile), np.abs(units).mean()
    return _judged(estimate, low, high, is_ratio, size)


def effect_on_new_data(
    paired: Effect,
    before: Floats,
    after: Floats,
    seeds: int,
    contributions: Sequence[Contributions | None],
    comparisons: int = 1,
) -> Effect:
    """A `paired_effect` whose interval also counts the chance in the test rows and the file.

    The values are by replicate, and `contributions` has those of `before` and of `after`.
    """
    first, second = contributions
    if math.isnan(paired.low):
        return paired
    # The logarithm of a ratio of means is, to first order, a difference of scaled values.
    a, b = (1 / values.mean() if paired.is_ratio else 1.0 for values in (before, after))
    margin = math.nan
    if first and second:
        shared = Contributions.combined([(-a, first), (b, second)])
        margin = margin_on_new_data(b * after - a * before, seeds, shared, comparisons)
    if math.isnan(margin):
        return Effect(paired.estimate, math.nan, math.nan, paired.is_ratio, "no interval")
    estimate = paired.estimate
    if not paired.is_ratio:
        return _judged(estimate, estimate - margin, estimate + margin, False, abs(before).mean())
    with np.errstate(over="ignore"):
        low, high = estimate * np.exp(SIDES * margin)
    return _judged(estimate, min(low, paired.low), max(high, paired.high), True, estimate)


def _judged(estimate: float, low: float, high: float, is_ratio: bool, size: float) -> Effect:
    low, high = min(low, estimate - RESOLUTION * size), max(high, estimate + RESOLUTION * size)
    unchanged = 1 if is_ratio else 0
    verdict = RISES if low > unchanged else FALLS if high < unchanged else UNCLEAR
    return Effect(estimate, float(low), float(high), is_ratio, verdict)


def _student(values: Floats, quantile: float) -> Floats:
    return values.mean() + SIDES * quantile * values.std(ddof=1) / math.sqrt(len(values))


def _ratio_interval(units: Floats, quantile: float) -> tuple[float, float]:
    """The jackknife's, which heavy tails make too narrow, widened until a Student interval agrees.

    That of the units' own ratios is sharp when they all move alike. That of their differences
    serves when the typical unit moves against the mean.
    """
    (before, after), count = units, units.shape[1]
    left_out = np.diff(np.log(units @ (1 - np.eye(count))), axis=0)
    margin = quantile * math.sqrt(count - 1) * left_out.std()
    with np.errstate(over="ignore"):
        low, high = after.mean() / before.mean() * np.exp(SIDES * margin)
        by_ratios = np.exp(_student(np.log(after / before), quantile))
    by_differences = 1 + _student(after - before, quantile) / before.mean()
    lows, highs = zip(by_ratios, by_differences, strict=True)
    return min(low, max(lows)), max(high, min(highs))
