"""The sizes of the feature columns, and the normalisation that suits them by default."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from distsgda.data.norms import SquareNorms
from distsgda.data.tables import NO_ROWS, Table

Survey = Callable[[Callable[[Table], Any]], Iterable[Any]]
"""Gives a function's value for each table of features, in the same order on every process."""

_WIDE_RATIO = 5
_EXTREME_RATIO = 40
_LARGEST_SCALED = 2


class ColumnSizes(NamedTuple):
    """The columns that have a non-zero value, how many each has, and the sum of their squares."""

    columns: NDArray[np.int64]
    counts: NDArray[Any]
    squares: NDArray[Any]

    @classmethod
    def measure(cls, survey: Survey) -> "ColumnSizes":
        """The sizes over all the training rows."""
        columns, counts, squares = map(np.concatenate, zip(*survey(_sums), strict=True))
        used, places = np.unique(columns.astype(np.int64), return_inverse=True)
        return cls(used, np.bincount(places, counts), np.bincount(places, squares))

    @property
    def typical(self) -> NDArray[Any]:
        """The root mean square of each column's non-zero values."""
        return np.asarray(np.sqrt(self.squares / self.counts))


def _sums(table: Table) -> list[Any]:
    import scipy.sparse

    counts, squares = np.zeros((2, table.take(NO_ROWS).shape[1]))
    for chunk in table.chunks():
        rows = scipy.sparse.csr_array(chunk, dtype=np.float64)
        np.add.at(counts, rows.indices, (rows.data != 0).astype(float))
        np.add.at(squares, rows.indices, rows.data**2)
    used = np.flatnonzero(counts)
    return [used.tolist(), counts[used].tolist(), squares[used].tolist()]


def choose_normalization(sizes: ColumnSizes, rows: int) -> str:
    """`l2`, unless scaling each row as a whole would hide most of what the columns say.

    That happens when one column makes up most of each row's length, and in a table of raw
    measurements, where the length itself is informative.
    """
    if not len(sizes.columns):
        return "l2"
    largest = np.sqrt(sizes.squares.max() / rows)
    is_uneven = largest > _WIDE_RATIO * np.quantile(sizes.typical, 0.25)
    is_table = sizes.counts.mean() >= rows / 2
    if is_table and (is_uneven or largest > _LARGEST_SCALED):
        return "clipped"
    return "scaled_l2" if is_uneven else "l2"


def needs_clipping(standardised: SquareNorms) -> bool:
    """Whether a few extreme values would force a rate so low that the other rows teach nothing.

    Standardising gives the only 1 in a column of n rows the value √n.
    """
    return standardised.by_column > _EXTREME_RATIO * standardised.total / standardised.rows
