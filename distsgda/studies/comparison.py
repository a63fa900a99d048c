"""Compare a factor's levels: their means, and paired effects with intervals and verdicts."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from distsgda.errors import InputError
from distsgda.metrics.intervals import (
    Contributions,
    Estimate,
    Floats,
    independent_units,
    interval_on_new_data,
    margin_on_new_data,
    mean_interval,
    within_range,
)
from distsgda.metrics.intervals import quantile as student_quantile
from distsgda.studies.manifest import Section, Sweep
from distsgda.studies.record import Record

RISES, FALLS, UNCLEAR = "rises", "falls", "no clear effect"
SIDES = np.array([-1.0, 1.0])
RESOLUTION = 1e-4
"""Relative. Rounding can repeat across replicates, so no interval is narrower than this."""
USUAL_METRICS = (
    "stability/argument",
    "gap/objective",
    "gap/auc",
    "auc/test",
    "distance_from_start",
)


class Effect(NamedTuple):
    """The change in a metric's mean, as a difference or a ratio, with its interval and verdict."""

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


def is_magnitude(metric: str) -> bool:
    """Whether a metric is a size, which is compared by ratios and suits a logarithmic axis."""
    return bool(
        re.match(r"(average/)?(stability|risk|bound|consensus|distance_from|bytes)", metric)
    )


@dataclass(frozen=True)
class Level:
    """One value of a factor, with the runs that are averaged for it."""

    label: str
    records: list[Record]
    """One for each combination of a grid's other factors. None, if `status` says why."""
    status: str
    tuned: list[str]
    """The candidate that was chosen for each record."""

    def has(self, metric: str) -> bool:
        return bool(self.records) and all(metric in record.names for record in self.records)

    def values(self, metric: str) -> Floats | None:
        """Each replicate's final value, if the metric has one."""
        if not self.has(metric) or metric not in self.records[0].table:
            return None
        return np.mean([record.final(metric) for record in self.records], 0)

    def units(self, metric: str) -> Floats | None:
        """The independent final values, if the metric has a value for each replicate."""
        values = self.values(metric)
        return None if values is None else independent_units(values, self.records[0].seeds)

    def is_on_test_rows(self, metric: str) -> bool:
        """Whether the metric's interval needs contributions."""
        return any(record.is_on_test_rows(metric) for record in self.records)

    def mark(self, metric: str) -> str:
        """The rounding warning that any of the runs puts on the metric."""
        return max((record.mark(metric) for record in self.records), default="")

    def contributions(self, metric: str) -> Contributions | None:
        """The mean of the runs' `Contributions` to a metric, if every run has stored its own."""
        found = [each for record in self.records if (each := record.contributions(metric))]
        if len(found) < len(self.records):
            return None
        return Contributions.combined([(1 / len(found), each) for each in found])

    def estimate(self, metric: str) -> Estimate:
        """The metric's final mean, with its interval."""
        if (values := self.values(metric)) is not None:
            seeds = self.records[0].seeds
            ends = (
                interval_on_new_data(values, seeds, self.contributions(metric))
                if self.is_on_test_rows(metric)
                else mean_interval(values, seeds)
            )
            return Estimate(*map(float, within_range(metric, *ends)))
        if self.has(metric) and len(self.records) == 1:
            return self.records[0].estimate(metric)
        return Estimate(math.nan, math.nan, math.nan)


@dataclass(frozen=True)
class Comparison:
    """The effects, by metric, of going from a factor's reference level to another."""

    factor: str
    reference: str
    level: str
    effects: dict[str, Effect]


class PartAnalysis:
    """The levels and comparisons of one part of a study, computed from its runs."""

    def __init__(self, section: Section, records: Mapping[str, Record]) -> None:
        self.section, self._records = section, records
        self.notes: list[str] = []
        """Whatever the means leave out."""
        self.sweeps = [(sweep, self._levels(sweep)) for sweep in section.sweeps]
        self.records = list(
            dict.fromkeys(r for _, levels in self.sweeps for each in levels for r in each.records)
        )
        measured = {name for record in self.records for name in record.names}
        self.metrics = [name for name in section.metrics or USUAL_METRICS if name in measured]
        if self.records and (missing := [m for m in section.metrics if m not in measured]):
            self.notes.append(f"No run measured {', '.join(missing)}.")
        self.paired = [m for m in self.metrics if any(m in r.table for r in self.records)]
        """The metrics with a value for each replicate, which weak risks do not have."""
        self.notes += {record.advice for record in self.records} - {""}
        if lacking := [m for m in self.paired if any(_lacks_interval(r, m) for r in self.records)]:
            self.notes.append(
                "Some runs did not store what the chance in their test rows does to "
                f"{', '.join(lacking)}, so there is no interval. A run in a new folder will."
            )
        count = sum(len(sweep.labels) - 1 for sweep in section.sweeps)
        self.comparisons = [
            Comparison(
                sweep.factor,
                reference.label,
                level.label,
                {metric: effect_between(reference, level, metric, count) for metric in self.paired},
            )
            for sweep, levels in self.sweeps
            for reference in [next((each for each in levels if each.records), levels[0])]
            for level in levels
            if level is not reference
        ]

    def _levels(self, sweep: Sweep) -> list[Level]:
        """Levels are averaged over the same combinations of the other factors, or not at all."""
        best = np.array([[self._best(cell) for cell in line] for line in sweep.cells])
        names = np.take_along_axis(np.array(sweep.cells), best[..., None], -1)[..., 0]
        statuses = np.array([[self._records[name].status for name in line] for line in names])
        finished = statuses == "finished"
        usable = finished.any(0)
        lines = finished[:, usable].all(1)
        if not lines.all():
            self.notes.append(
                f"The means for {sweep.factor} are over {lines.sum()} of the {len(lines)} "
                "combinations of the other factors: in the rest, some setting did not finish."
            )
        levels = []
        for index, label in enumerate(sweep.labels):
            kept = lines & usable[index]
            failures = statuses[:, index][~finished[:, index]]
            status = "finished" if kept.any() else str(next(iter(failures), "not compared"))
            tuned = [self.section.candidates[i] for i in best[kept, index] if self.section.tuned]
            records = [self._records[name] for name in names[kept, index]]
            levels.append(Level(label, records, status, tuned))
            if not records:
                self.notes.append(f"{sweep.factor} = {label} has no mean: {status}.")
        self._note_edges(levels)
        return levels

    def _best(self, candidates: list[str]) -> int:
        metric = self.section.minimise
        scores = np.full(len(candidates), np.inf)
        for index, record in enumerate(self._records[name] for name in candidates):
            if metric and record.status == "finished":
                if metric not in record.summary["metrics"]:
                    raise InputError(
                        f"minimise={metric} is not a metric of these runs: choose one from "
                        f"{record.folder / 'summary.json'}. They will not be trained again."
                    )
                scores[index] = np.fmin(record.estimate(metric).mean, np.finfo(float).max)
        return int(scores.argmin())

    def _note_edges(self, levels: list[Level]) -> None:
        ends = {*self.section.candidates[:1], *self.section.candidates[-1:]}
        if at_edge := [level.label for level in levels if ends & set(level.tuned)]:
            self.notes.append(
                f"The best {self.section.tuned} of {', '.join(at_edge)} lies at an end of those "
                "tried, so a better one may lie beyond."
            )


def effect_between(reference: Level, level: Level, metric: str, comparisons: int) -> Effect:
    """The effect on a metric of going from the reference to the level."""
    if not level.records:
        return Effect.unknown(level.status)
    before, after = reference.values(metric), level.values(metric)
    if before is None or after is None:
        return Effect.unknown("not measured")
    seeds, both = level.records[0].seeds, (reference, level)
    units = (independent_units(values, seeds) for values in (before, after))
    effect = paired_effect(next(units), next(units), is_magnitude(metric), comparisons)
    if any(each.is_on_test_rows(metric) for each in both):
        shared = [each.contributions(metric) for each in both]
        effect = effect_on_new_data(effect, before, after, seeds, shared, comparisons)
    if mark := reference.mark(metric) or level.mark(metric):
        return effect._replace(low=math.nan, high=math.nan, verdict=mark)
    return effect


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


def _lacks_interval(record: Record, metric: str) -> bool:
    needs = record.replicates > 1 and metric in record.names and record.is_on_test_rows(metric)
    is_logged = metric in record.summary.get("logged", ())  # A callback's figure never has one.
    return needs and not is_logged and not record.contributions(metric)
