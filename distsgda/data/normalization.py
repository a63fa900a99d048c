"""Feature normalisation (`data.normalize`): choosing, fitting and applying it, and row norms.

The norms of the normalised rows give the bounds their constants, and problems their default rates.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields, replace
from os import PathLike
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from distsgda.data.checks import first_unusable
from distsgda.data.encoding import Column, Encoding
from distsgda.data.facts import DataFacts
from distsgda.data.python_objects import column_names, in_order
from distsgda.data.rows import NO_ROWS, Matrix, Table, is_sparse
from distsgda.errors import InputError

MapTables = Callable[[Callable[[Table], Any]], Iterable[Any]]
"""Gives a function's value for each table of features, in the same order on every process."""

_UNIT_LENGTH = ("l2", "scaled_l2")
_CLIP = 5.0
_WIDE_RATIO = 5
_EXTREME_RATIO = 40
_LARGEST_SCALED = 2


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


@dataclass(frozen=True)
class Scaling:
    """A normalisation: (row − shift) / scale, then clipped or to unit length by `normalize`."""

    width: int
    dtype: str
    sparse: bool = False
    normalize: str = "none"
    shift: Any = None
    scale: Any = None

    def __call__(self, raw: Matrix) -> Matrix:
        if not self.sparse and not (is_sparse(raw) and self.shift is None):
            return self._dense(raw).astype(self.dtype, copy=False)
        rows = self._sparse(raw).astype(self.dtype, copy=False)
        return rows if self.sparse else rows.toarray()

    def _dense(self, raw: Matrix) -> Matrix:
        rows = np.array(raw.toarray() if is_sparse(raw) else raw, np.float64, order="C")
        if self.shift is not None:
            rows -= self.shift
        if self.scale is not None:
            rows /= self.scale
        if self.normalize == "clipped":
            rows.clip(-_CLIP, _CLIP, out=rows)
        if self.normalize in _UNIT_LENGTH:
            rows /= _lengths(rows)[:, None]
        return rows

    def _sparse(self, raw: Matrix) -> Matrix:
        import scipy.sparse

        rows = scipy.sparse.csr_array(raw, dtype=np.float64, copy=True)
        if self.scale is not None:
            rows.data /= np.broadcast_to(self.scale, self.width)[rows.indices]
        if self.normalize == "clipped":
            rows.data.clip(-_CLIP, _CLIP, out=rows.data)
        if self.normalize in _UNIT_LENGTH:
            rows.data /= np.repeat(_lengths(rows), np.diff(rows.indptr))
        return rows

    def fitted(self, count: int, map_tables: MapTables) -> "Scaling":
        """This scaling, fitted on `count` training rows. Centring would fill sparse rows."""
        if self.normalize == "scaled_l2":
            sizes, scale = ColumnSizes.measure(map_tables), np.zeros(self.width)
            scale[sizes.columns] = sizes.typical
            return replace(self, scale=_or_one(scale))
        if self.normalize not in ("standard", "clipped"):
            return self

        def mean_of(power: int, shift: Any) -> NDArray[np.float64]:
            centred = Scaling(self.width, "float64", self.sparse, shift=shift)

            def total(table: Table) -> list[float]:
                sums: Any = sum((centred(rows) ** power).sum(axis=0) for rows in table.chunks())
                return list(sums.tolist())

            return np.sum(list(map_tables(total)), axis=0) / count

        shift = None if self.sparse else mean_of(1, None)
        scale = np.sqrt(mean_of(2, shift))
        if shift is not None:
            # The spread of a constant column is the rounding error of its mean.
            scale[scale <= 1e-12 * np.abs(shift)] = 0
        return replace(self, shift=shift, scale=_or_one(scale))

    def norms(self, map_tables: MapTables) -> SquareNorms:
        """The lengths of the tables' rows once they are scaled."""
        if self.normalize in _UNIT_LENGTH:
            return UNIT_NORMS

        def measure(table: Table) -> SquareNorms:
            meter = NormMeter(self.width)
            for rows in table.map(self).chunks():
                meter.add(rows)
            return meter.result()

        return SquareNorms.joined(map_tables(measure))

    def to_json(self) -> dict[str, Any]:
        return {name: np.asarray(value).tolist() for name, value in vars(self).items()}


def prepare(preprocessing: dict[str, Any], raw: Any) -> torch.Tensor:
    """Raw rows (an array, a sparse matrix or a DataFrame) as the features that the model saw.

    The result is a sparse tensor if training was sparse; `result @ weights` works either way.
    """
    if "width" not in preprocessing:
        raise InputError("This run's data was no table of features: pass rows to the model as is.")
    scaling = Scaling(**{field.name: preprocessing[field.name] for field in fields(Scaling)})
    raw = _with_names(raw)
    if "encoding" in preprocessing:
        raw = encoded(preprocessing["encoding"], raw, "the DataFrame")
    rows = _raw_matrix(raw, preprocessing.get("features"), scaling.width)
    if cell := first_unusable(rows, scaling.dtype):
        raise InputError(f"Row {cell[0]} has a missing or infinite value: fill it or leave it out.")
    rows = scaling(rows)
    if not scaling.sparse:
        return torch.from_numpy(rows)
    entries = rows.tocoo()
    places = torch.from_numpy(np.stack(entries.coords))
    return torch.sparse_coo_tensor(places, entries.data, entries.shape, check_invariants=True)


def _with_names(raw: Any) -> Any:
    """Rows that name their cells, as dicts and a DataFrame's row do, as a DataFrame."""
    import pandas as pd

    if isinstance(raw, str | PathLike):
        raise InputError("prepare takes rows, and not a path: read it first, as by pd.read_csv.")
    if isinstance(raw, pd.Series) and all(isinstance(name, str) for name in raw.index):
        raw = raw.to_dict()
    if isinstance(raw, Mapping):
        return pd.DataFrame({name: pd.Series(cells).to_numpy() for name, cells in raw.items()})
    is_records = isinstance(raw, list | tuple) and raw and isinstance(raw[0], Mapping)
    return pd.DataFrame(raw) if is_records else raw


def encoded(stored: dict[str, Any], raw: Any, name: str) -> Matrix:
    """Raw rows as features before scaling, under the `encoding` of a run's `preprocessing`."""
    encoding = Encoding.from_json(stored)
    names = encoding.columns
    if column_names(raw):
        raw = in_order(raw, names, name)
    else:
        raw = raw.toarray() if is_sparse(raw) else raw
        # NumPy would turn the numbers of a list with text into text.
        raw = np.atleast_2d(np.asarray(raw, object if isinstance(raw, list | tuple) else None))
        raw = raw.reshape(len(raw), np.prod(raw.shape[1:]))
    if raw.shape[1] != len(names):
        raise InputError(f"The rows have {raw.shape[1]} columns, and the run read {len(names)}.")
    if isinstance(raw, np.ndarray) and raw.dtype.kind in "biuf" and not stored["missing"]:
        table = {key: Column(raw[:, place].astype(float)) for place, key in enumerate(names)}
    else:
        from distsgda.data.cells import parse_again

        table = parse_again(raw, names, stored)
    return encoding.expanded(encoding.coded(table, len(raw), name))


class ColumnSizes(NamedTuple):
    """The columns that have a non-zero value, how many each has, and the sum of their squares."""

    columns: NDArray[np.int64]
    counts: NDArray[Any]
    squares: NDArray[Any]

    @classmethod
    def measure(cls, map_tables: MapTables) -> "ColumnSizes":
        """The sizes over all the training rows."""
        columns, counts, squares = map(np.concatenate, zip(*map_tables(_sums), strict=True))
        used, places = np.unique(columns.astype(np.int64), return_inverse=True)
        return cls(used, np.bincount(places, counts), np.bincount(places, squares))

    @property
    def typical(self) -> NDArray[Any]:
        """The root mean square of each column's non-zero values."""
        return np.asarray(np.sqrt(self.squares / self.counts))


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


def choose_normalization(sizes: ColumnSizes, rows: int) -> str:
    """The default for sparse files: `l2`, unless that would hide most of what the columns say.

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


UNIT_NORMS = SquareNorms(1, 1.0, 1.0, 1.0, 1.0)


def _lengths(rows: Matrix) -> NDArray[np.float64]:
    return _or_one(np.sqrt(square_norms(rows)))


def _or_one(divisors: NDArray[np.float64]) -> NDArray[np.float64]:
    return np.where(divisors > 0, divisors, 1.0)


def _raw_matrix(raw: Any, names: list[str] | None, width: int) -> Matrix:
    raw = in_order(raw, names, "the DataFrame")
    if is_sparse(raw):
        rows = raw.tocsr(copy=True)
        rows.sum_duplicates()
        # A LIBSVM file ends at the last feature that it uses.
        rows.resize(rows.shape[0], max(rows.shape[1], width))
    else:
        try:
            rows = np.atleast_2d(np.asarray(raw, np.float64))
        except (TypeError, ValueError) as error:
            raise InputError(f"The rows must hold numbers only: {error}.") from None
        rows = rows.reshape(len(rows), np.prod(rows.shape[1:]))
    if rows.shape[1] != width:
        raise InputError(f"The rows have {rows.shape[1]} features, and the model reads {width}.")
    return rows


def _sums(table: Table) -> list[Any]:
    import scipy.sparse

    counts, squares = np.zeros((2, table.take(NO_ROWS).shape[1]))
    for chunk in table.chunks():
        rows = scipy.sparse.csr_array(chunk, dtype=np.float64)
        np.add.at(counts, rows.indices, (rows.data != 0).astype(float))
        np.add.at(squares, rows.indices, rows.data**2)
    used = np.flatnonzero(counts)
    return [used.tolist(), counts[used].tolist(), squares[used].tolist()]
