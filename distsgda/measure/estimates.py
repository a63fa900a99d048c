"""Every figure's mean over replicates at one evaluation, with its 95% interval."""

import math
from collections.abc import Collection, Mapping

import numpy as np

from distsgda.measure.intervals import (
    Contributions,
    Floats,
    interval_on_new_data,
    mean_interval,
    within_range,
)

Interval = tuple[float, float, float]
"""A mean, and the ends of its interval."""


def estimates(
    each: Mapping[str, Floats],
    across: Mapping[str, Interval],
    seeds: int,
    on_test_rows: Collection[str],
    contributions: Mapping[str, Contributions],
) -> dict[str, Interval]:
    """From figures with a value for `each` replicate, and those that exist only `across` them.

    A figure `on_test_rows` has an interval only if its contributions were measured.
    """
    plain = np.transpose(mean_interval(np.array([*each.values()]), seeds)).tolist()
    found = dict(zip(each, map(tuple, plain), strict=True)) | dict(across)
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
            low, high = (
                mean - math.hypot(mean - low, margin),
                mean + math.hypot(high - mean, margin),
            )
        found[name] = mean, low, high
    cut = {name: within_range(name, *ends) for name, ends in found.items()}
    return {name: (mean, float(low), float(high)) for name, (mean, low, high) in cut.items()}
