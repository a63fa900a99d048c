"""The lengths of feature rows, as aggregates from which bounds and default rates follow."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from distsgda.data.facts import DataFacts
from distsgda.data.tables import Matrix, is_sparse


class SquareNorms(NamedTuple):
    """Aggregates of q = ‖row‖² over some rows: their number, Σq, Σq² and the largest q."""

    rows: int = 0
    total: float = 0.0
    total_square: float = 0.0
    largest: float = 0.0
    by_column: float = 0.0
    """The largest, over the columns, of the mean of q weighted by the column's squares."""

    @classmethod
    def joined(cls, parts: Iterable["SquareNorms"]) -> "SquareNorms":
        """The aggregates of several tables. One from another process comes as a plain list."""
        rows, totals, squares, largest, by_column = zip(cls(), *parts, strict=True)
        return cls(sum(rows), sum(totals), sum(squares), max(largest), max(by_column))


UNIT_NORMS = SquareNorms(1, 1.0, 1.0, 1.0, 1.0)


class NormMeter:
    """Accumulates the `SquareNorms` of one table, a chunk of rows at a time."""

    def __init__(self, width: int) -> None:
        self.norms = SquareNorms()
        self.squares, self.weighted = np.zeros((2, width))

    @np.errstate(over="ignore", invalid="ignore")
    def add(self, rows: Matrix) -> None:
        """Count these rows in."""
        squares = rows.astype(np.float64, copy=False) ** 2
        q = squares.sum(axis=1)
        if is_sparse(squares):
            weights = np.repeat(q, np.diff(squares.indptr))
            np.add.at(self.squares, squares.indices, squares.data)
            np.add.at(self.weighted, squares.indices, squares.data * weights)
        else:
            self.squares += squares.sum(axis=0)
            self.weighted += np.einsum("i,ij->j", q, squares)
        new = SquareNorms(len(q), float(q.sum()), float((q * q).sum()), float(q.max(initial=0)))
        self.norms = SquareNorms.joined([self.norms, new])

    def result(self) -> SquareNorms:
        """The aggregates of all the rows added."""
        used = self.squares > 0
        means = self.weighted[used] / self.squares[used]
        # A mean exceeds the largest value only where its sum has overflowed.
        return self.norms._replace(by_column=min(self.norms.largest, float(means.max(initial=0))))


def square_norms(rows: Matrix) -> NDArray[np.float64]:
    """‖row‖² for each row of a dense or sparse matrix."""
    return np.asarray((rows.astype(np.float64, copy=False) ** 2).sum(axis=1))


def with_norms(facts: DataFacts, train: SquareNorms, test: SquareNorms) -> DataFacts:
    """The facts with the rows' lengths filled in. Test rows have no say in the learning rate."""
    return replace(
        facts,
        largest_row_norm=math.sqrt(max(train.largest, test.largest)),
        mean_square_norm=train.total / train.rows,
        rms_square_norm=min(train.largest, math.sqrt(train.total_square / train.rows)),
        column_square_norm=train.by_column,
    )
