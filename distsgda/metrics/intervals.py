"""95% confidence intervals for means over replicates.

Replicates that share a test set or a training file are correlated. With U independent units, a
variance B between them and a covariance C of any two, their mean has the variance B/U + C. The
spread of the replicates gives B, and `Contributions` give C.
"""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]

CONFIDENCE = 0.95
GROUPS = 32
"""How many groups the test rows are cut into, and the training rows too."""

_PREFIXES = "(average/)?(estimate/)?"
_NONNEGATIVE = (
    "stability/(?!weak).+|risk/(strong_pd|excess_primal)/.+|risk/weak_pd/population|residual/.+"
    "|bound/.+|consensus|distance_from_start|bytes_sent"
)


class Estimate(NamedTuple):
    """A figure over the replicates, with its 95% interval: NaN where there is none."""

    mean: float
    low: float
    high: float


class Variance(NamedTuple):
    """An estimated variance, with its degrees of freedom."""

    value: float = 0.0
    degrees: float = math.inf

    @classmethod
    def of_sum(cls, *parts: "Variance") -> "Variance":
        """The sum of independent estimates, with Satterthwaite's degrees of freedom."""
        total = sum(part.value for part in parts)
        if not 0 < total < math.inf:
            return cls(total)
        return cls(total, 1 / (sum((p.value / total) ** 2 / p.degrees for p in parts) or 1e-9))

    def margin(self, comparisons: int = 1) -> float:
        """Half the width of a Student interval that holds together with `comparisons` − 1 more."""
        return float(quantile(self.degrees, comparisons) * math.sqrt(self.value))


@dataclass(frozen=True)
class Contributions:
    """What the rows that all replicates share add to each replicate's value of one figure.

    They are linear in the figure: those of a difference between settings are the difference of
    theirs, in which the chance that both settings share cancels.
    """

    test: Floats
    """[replicates, GROUPS]: what each group of held-out rows adds, beyond average rows."""
    train: Floats
    """The same for the groups of the training file, with the model held fixed."""
    twin: Floats
    """[replicates]: the change from the model to its twin, scaled up to a whole new file."""
    share: float
    """The share of the training file that S takes."""

    @classmethod
    def combined(cls, terms: Sequence[tuple[float, "Contributions"]]) -> "Contributions":
        """Those of a weighted sum of figures."""
        total = np.sum([weight * each.packed() for weight, each in terms], 0)
        total[:, -1] = max(each.share for _, each in terms)
        return cls.unpacked(total)

    @classmethod
    def unpacked(cls, table: Floats) -> "Contributions":
        """The inverse of `packed`."""
        test, train = np.split(table[:, :-2], 2, 1)
        return cls(test, train, table[:, -2], float(table[0, -1]))

    def packed(self) -> Floats:
        """One table, with a row for each replicate."""
        shares = np.full_like(self.twin, self.share)
        return np.column_stack([self.test, self.train, self.twin, shares])

    def covariance(self, values: Floats, seeds: int) -> Variance:
        """The covariance of two independent units of the figure, which has these values."""
        by_rows = (independent_units(rows.T, seeds) for rows in (self.test, self.train))
        return Variance.of_sum(*map(_through_rows, by_rows), self._through_model(values, seeds))

    def _through_model(self, values: Floats, seeds: int) -> Variance:
        """The Efron–Stein estimate of what the file does to the figure by changing the model."""
        if not self.twin.any():
            return Variance()
        between = float(independent_units(values, seeds).var(ddof=1))
        changes = self.twin.reshape(-1, seeds)
        changes = (changes - changes.mean()) * math.sqrt(len(changes) / (len(changes) - 1))
        whole = float(np.square(changes.mean(1)).mean())
        if seeds > 1:  # What the seeds of a construction agree on is due to its rows.
            found = float(_cross_products(changes).mean())
        else:  # The twins count the chance that the constructions show, and up to twice over.
            found = min(whole, whole / self.share - 2 * between)
        # An estimate below its own standard error does not show that the file has no effect.
        found = max(found, whole / math.sqrt(len(changes)))
        # Constructions that leave out a part of the file differ by that part's effect at least.
        most = between * self.share / (1 - self.share)
        return Variance(min(found, most), len(changes) - 1)


def independent_units(values: Floats, seeds: int) -> Floats:
    """The data constructions' means along the last axis, or the seeds if there is only one."""
    count = values.shape[-1]
    if count <= seeds:
        return values
    return values.reshape(*values.shape[:-1], count // seeds, seeds).mean(-1)


def mean_interval(values: ArrayLike, seeds: int) -> tuple[Floats, Floats, Floats]:
    """The mean over the last axis, and the ends of its 95% Student interval.

    Replicate r has the data construction r // seeds. Replicates that share one are not
    independent, so the interval is over the constructions' means. With a single construction it
    is over the seeds, and holds for that data alone. One replicate has no interval: NaN.
    """
    draws = np.asarray(values, np.float64)
    with np.errstate(invalid="ignore", over="ignore"):
        mean = draws.mean(-1)
        if draws.shape[-1] == 1:
            return mean, np.full_like(mean, np.nan), np.full_like(mean, np.nan)
        draws = independent_units(draws, seeds)
        count = draws.shape[-1]
        margin = quantile(count - 1) * draws.std(-1, ddof=1) / np.sqrt(count)
        margin = np.where(np.isinf(mean), 0.0, margin)
        return mean, mean - margin, mean + margin


def margin_on_new_data(
    values: Floats, seeds: int, contributions: Contributions, comparisons: int = 1
) -> float:
    """Half the width of the interval for a mean over replicates, new files and new test rows."""
    units = independent_units(values, seeds)
    with np.errstate(invalid="ignore", over="ignore"):
        between = Variance(float(units.var(ddof=1)) / len(units), len(units) - 1)
        return Variance.of_sum(between, contributions.covariance(values, seeds)).margin(comparisons)


def interval_on_new_data(
    values: Floats, seeds: int, contributions: Contributions | None
) -> tuple[float, float, float]:
    """The mean of a figure that involves test rows, and its interval: NaN without contributions."""
    mean, low, high = map(float, mean_interval(values, seeds))
    if not math.isfinite(mean):
        return mean, low, high
    margin = margin_on_new_data(values, seeds, contributions) if contributions else math.nan
    return mean, mean - margin, mean + margin


def within_range(metric: str, mean: Any, low: Any, high: Any) -> tuple[Any, Any, Any]:
    """A mean and its interval, cut to the values that the metric can take."""
    if re.fullmatch(f"{_PREFIXES}auc/(train|test|validation)", metric):
        return mean, np.maximum(low, 0.0), np.minimum(high, 1.0)
    if re.fullmatch(f"{_PREFIXES}({_NONNEGATIVE})", metric):
        return mean, np.maximum(low, 0.0), high
    return mean, low, high


def involves_test_rows(metric: str) -> bool:
    """Whether a metric is a test or validation figure, a population risk or a gap."""
    kinds = "gap/.+|[^/]+/(test|validation)|risk/.+/population"
    return bool(re.fullmatch(f"{_PREFIXES}({kinds})", metric))


def stored_interval(summary: Mapping[str, Any], metric: str) -> tuple[float, float, float]:
    """A metric's mean and interval in `summary.json`, without an interval that does not hold."""
    holds = summary.get("intervals_since") or not involves_test_rows(metric)
    ends = summary["intervals"].get(metric) if holds else None
    stored = summary["metrics"].get(metric, math.nan), *(ends or (math.nan, math.nan))
    return within_range(metric, *map(float, stored))


def quantile(degrees: float, comparisons: int = 1) -> float:
    """Student's two-sided 95% quantile, with Bonferroni's correction."""
    from scipy.special import stdtrit

    return float(stdtrit(degrees, 1 - (1 - CONFIDENCE) / 2 / comparisons))


def estimates(
    each: Mapping[str, Floats],
    across: Mapping[str, Estimate],
    seeds: int,
    on_test_rows: Collection[str],
    contributions: Mapping[str, Contributions],
) -> dict[str, Estimate]:
    """Means and intervals of the figures of `each` replicate, and of those `across` them.

    A figure `on_test_rows` has an interval only if its contributions were measured.
    """
    plain = np.transpose(mean_interval(np.array([*each.values()]), seeds)).tolist()
    found: dict[str, Any] = dict(zip(each, plain, strict=True)) | dict(across)
    for name in found.keys() & on_test_rows:
        if name in each:
            found[name] = interval_on_new_data(each[name], seeds, contributions.get(name))
            continue
        # A weak risk sums nearly the same losses over the rows as the strong one does.
        mean, low, high = found[name]
        strong = name.replace("weak_pd", "strong_pd")
        margin = math.nan
        if strong in contributions:
            with np.errstate(all="ignore"):
                margin = contributions[strong].covariance(each[strong], seeds).margin()
        if math.isfinite(mean):
            low = mean - math.hypot(mean - low, margin)
            high = mean + math.hypot(high - mean, margin)
        found[name] = mean, low, high
    cut = {name: within_range(name, *ends) for name, ends in found.items()}
    return {name: Estimate(*map(float, ends)) for name, ends in cut.items()}


def _through_rows(contributions: Floats) -> Variance:
    """From [groups, units]. A unit's product with itself is left out, since B counts it."""
    products = _cross_products(contributions[contributions.any(1)])
    count, total = len(products), float(products.sum())
    if count < 2 or total <= 0:
        return Variance()
    # A few groups that carry most of the variance, as with rare positives, say little about it.
    degrees = 2 / (count * float((products / total).var(ddof=1)) or 1e-9)
    return Variance(total * count / (count - 1), min(max(degrees, 2), count - 1))


def _cross_products(table: Floats) -> Floats:
    """For each row, the mean product of two of its entries."""
    count = table.shape[1]
    return (table.sum(1) ** 2 - np.square(table).sum(1)) / (count * (count - 1))
