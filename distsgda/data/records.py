"""The content of one file, and the split of a file that has no test file beside it."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from distsgda import randomness
from distsgda.config.schema import DataConfig
from distsgda.data.labels import Categories
from distsgda.data.messages import quote
from distsgda.data.shards import Indices
from distsgda.data.tables import Matrix
from distsgda.errors import InputError
from distsgda.randomness import Stream


@dataclass(frozen=True)
class Records:
    name: str
    features: Matrix
    """Raw values. Sparse ones come from LIBSVM, and stand at the index that the file gives."""
    labels: Categories
    columns: list[str] | None = None
    groups: Categories | None = None
    sites: Categories | None = None
    image_shape: tuple[int, int] | None = None
    white: float | None = None
    """The value of the brightest pixel."""
    subset: Indices | None = None

    @property
    def rows(self) -> Indices:
        """The rows in use."""
        return np.arange(len(self.labels.codes)) if self.subset is None else self.subset


def hold_out(records: Records, data: DataConfig, part: int) -> tuple[Records, Records]:
    """Training and test rows with the same mix of labels and sites, and no group in both."""
    labels, one_site = records.labels.codes, np.zeros_like(records.labels.codes)
    sites = records.sites.codes if records.sites else one_site
    groups = records.groups.codes if records.groups else records.rows
    # A group with several labels counts towards its rarest, which most needs to be in both parts.
    by_rarity = np.argsort(np.bincount(labels)[labels], kind="stable")
    delegates = by_rarity[np.unique(groups[by_rarity], return_index=True)[1]]
    strata = (labels * (sites.max() + 1) + sites)[delegates]

    rng = randomness.generator(data.split_seed, Stream.HOLDOUT, part)
    order = rng.permutation(len(strata))
    order = order[np.argsort(strata[order], kind="stable")]
    # Evenly spaced picks along the sorted groups give each stratum its share, to within one.
    due = np.floor(np.arange(len(order) + 1) * data.test_fraction + rng.random())
    picked = np.empty(len(order), bool)
    picked[order] = np.diff(due) > 0
    owners = sites if data.partition == "column" else one_site
    picked[groups[_starved(owners, picked[groups])]] = False
    test = picked[groups]
    train_rows, test_rows = np.flatnonzero(~test), np.flatnonzero(test)
    return replace(records, subset=train_rows), replace(records, subset=test_rows)


def _starved(owners: Indices, test: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """The rows of owners whom the split would leave without a sample and a replacement."""
    return np.less(np.bincount(owners, weights=~test), 2)[owners]


def check_apart(pairs: Iterable[tuple[Records, Records]]) -> None:
    """Refuse a group that has rows in a training file and in its test file."""
    for train, test in pairs:
        if train.groups and test.groups and (both := test.groups.among(train.groups.values)).any():
            group = test.groups.values[test.groups.codes[both.argmax()]]
            raise InputError(
                f"The group {quote(group)} has rows in {train.name} and in {test.name}. Keep it "
                "in one, or name the column in data.drop instead of data.group."
            )
