"""Splitting test or validation rows off the training rows, by label, site and group."""

import numpy as np
from numpy.typing import NDArray

from distsgda import randomness
from distsgda.config.schema import DataConfig
from distsgda.data.rows import Indices
from distsgda.errors import InputError
from distsgda.randomness import Stream


def held_out(
    data: DataConfig,
    purpose: str,
    part: int,
    labels: Indices,
    sites: Indices | None = None,
    groups: Indices | None = None,
) -> NDArray[np.bool_]:
    """Which rows become `test` or `validation` rows: a fair mix of labels and sites, whole groups.

    `part` tells the files or shards of a run apart. The arrays hold a code for each row.
    """
    one_site, is_test = np.zeros_like(labels), purpose == "test"
    sites = one_site if sites is None else sites
    groups = np.arange(len(labels)) if groups is None else np.unique(groups, return_inverse=True)[1]
    # A group with several labels counts towards its rarest, which most needs to be in both parts.
    by_rarity = np.argsort(np.bincount(labels)[labels], kind="stable")
    rarest_rows = by_rarity[np.unique(groups[by_rarity], return_index=True)[1]]
    strata = (labels * (sites.max() + 1) + sites)[rarest_rows]

    rng = randomness.generator(data.split_seed, Stream.HOLDOUT, part, *([] if is_test else [1]))
    order = rng.permutation(len(strata))
    order = order[np.argsort(strata[order], kind="stable")]
    # Evenly spaced picks along the sorted groups give each stratum its share, to within one.
    fraction = data.test_fraction if is_test else data.validation_fraction
    due = np.floor(np.arange(len(order) + 1) * fraction + rng.random())
    picked = np.empty(len(order), bool)
    picked[order] = np.diff(due) > 0
    owners = sites if data.partition == "column" else one_site
    picked[groups[_left_too_few(owners, picked[groups])]] = False
    return picked[groups]


def require_validation_rows(data: DataConfig, count: int) -> None:
    """Refuse a `data.validation_fraction` that has set no row aside."""
    if data.validation_fraction and not count:
        raise InputError(
            f"data.validation_fraction={data.validation_fraction} sets no row aside. "
            "Raise it, or add rows."
        )


def _left_too_few(owners: Indices, picked: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """The rows of owners whom the split would leave without a sample and a replacement."""
    return np.less(np.bincount(owners, weights=~picked), 2)[owners]
