"""Statistics and curves of a run's metrics, on top of what `RunFolder` reads."""

import math
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from distsgda.metrics import rounding
from distsgda.metrics.intervals import (
    Contributions,
    Estimate,
    Floats,
    involves_test_rows,
    mean_interval,
    stored_interval,
    within_range,
)
from distsgda.runs.folder import RunFolder, parse_table
from distsgda.runs.tables import AGGREGATE, METRICS

if TYPE_CHECKING:
    import pandas as pd

CURVE_POINTS = 400
TIME_UNITS = ("round", "local step", "gradient evaluation")


class Curve(NamedTuple):
    """A mean over time, with its 95% interval."""

    times: Floats
    mean: Floats
    low: Floats
    high: Floats


class Record:
    """One run's metrics as series, final values and intervals, for studies and reports."""

    def __init__(self, folder: Path, gradients_per_round: int = 1) -> None:
        self.folder, self.gradients_per_round = folder, gradients_per_round
        self.files = RunFolder(folder)
        self.summary: dict[str, Any] = self.files.summary() or {}
        self.status: str = self.summary.get("status", "waiting")

    @cached_property
    def config(self) -> dict[str, Any]:
        return self.files.config()

    @property
    def seeds(self) -> int:
        return self.config["replicates.seeds"]

    @property
    def replicates(self) -> int:
        return self.summary["layout"]["replicates"]

    @cached_property
    def table(self) -> "pd.DataFrame":
        """The whole rounds of `metrics.csv`, thinned to the evaluated ones and enough to draw."""
        table = self._read(METRICS)
        rounds = table["round"]
        stride = math.ceil(max(len(table) / self.replicates, 1) / CURVE_POINTS)
        wanted = rounds.isin([1, self.summary["round"], *self.aggregate["round"]])
        whole = rounds.map(rounds.value_counts()) == self.replicates
        return table[whole & (wanted | (rounds % stride == 0))]

    @cached_property
    def aggregate(self) -> "pd.DataFrame":
        return self._read(AGGREGATE)

    @cached_property
    def names(self) -> list[str]:
        return list(dict.fromkeys([*self.table.columns[2:], *self.aggregate["metric"]]))

    def per_round(self, unit: str) -> int:
        """How many of one of the `TIME_UNITS` a round has."""
        counts = 1, self.config["local_steps"], self.gradients_per_round
        return counts[TIME_UNITS.index(unit)]

    def series(self, metric: str, unit: str) -> tuple[Floats, Floats]:
        """The times at which a metric was measured, and its [times, replicates] values."""
        rounds, values = (
            self.table[name].to_numpy(float).reshape(-1, self.replicates)
            for name in ("round", metric)
        )
        measured = ~np.isnan(values).all(1)
        return rounds[measured, 0] * self.per_round(unit), values[measured]

    def final(self, metric: str) -> Floats:
        """Each replicate's value in the last round."""
        return self.table[metric].to_numpy(float)[-self.replicates :]

    def estimate(self, metric: str) -> Estimate:
        """The mean and the interval of the last evaluation."""
        return Estimate(*map(float, stored_interval(self.summary, metric)))

    def is_on_test_rows(self, metric: str) -> bool:
        """Whether the spread of the replicates leaves out a part of a metric's chance."""
        if self.summary.get("intervals_since"):
            return metric in self.summary["on_test_rows"]
        return involves_test_rows(metric)

    def mark(self, metric: str) -> str:
        """The words that go beside a stability figure that is mostly rounding error."""
        return rounding.MARK * (metric in self.summary.get("mostly_rounding", ()))

    @property
    def advice(self) -> str:
        """What to do about the marked figures, if there are any."""
        return rounding.ADVICE * bool(self.summary.get("mostly_rounding"))

    def contributions(self, metric: str) -> Contributions | None:
        """A metric's `Contributions` in the last round, if the run finished and stored them."""
        table = self._contributions.get(metric) if self.status == "finished" else None
        return None if table is None else Contributions.unpacked(table)

    @cached_property
    def _contributions(self) -> dict[str, Floats]:
        return self.files.contributions()

    def _read(self, name: str) -> "pd.DataFrame":
        finished_at = self.summary["round"] if self.status == "finished" else None
        return parse_table(self.files.table(name, finished_at), self.folder / name)


def curve_of(
    records: Sequence[Record], metric: str, power: int = 1, unit: str = "round"
) -> Curve | None:
    """A metric's mean over replicates and over these runs, at the times that all of them have."""
    if not records or any(metric not in record.names for record in records):
        return None
    first = records[0]
    on_test_rows = any(record.is_on_test_rows(metric) for record in records)
    if len(records) == 1 and (on_test_rows or metric not in first.table):
        rows = first.aggregate[first.aggregate["metric"] == metric]
        rounds, mean, *ends = rows[["round", "mean", "low", "high"]].to_numpy(float).T
        since = first.summary.get("intervals_since") or math.inf
        low, high = np.where(involves_test_rows(metric) & (rounds < since), np.nan, ends)
        return Curve(rounds * first.per_round(unit), *within_range(metric, mean, low, high))
    if metric not in first.table:  # It exists only across one run's replicates.
        return None
    series = [record.series(metric, unit) for record in records]
    times = np.array(sorted(set.intersection(*(set(own) for own, _ in series))))
    if not len(times):
        return None
    with np.errstate(over="ignore", invalid="ignore"):
        values = np.mean([found[np.isin(own, times)] ** power for own, found in series], 0)
    mean, low, high = mean_interval(values, first.seeds)
    if on_test_rows:  # Contributions are stored for the last round alone.
        low = high = np.full_like(mean, np.nan)
    return Curve(times, *within_range(metric, mean, low, high))
