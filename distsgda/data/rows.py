"""Tables of rows: `Rows` holds them as tensors, and `Table` reads them on demand before that.

Both keep the user's own form, which is a matrix, or a tuple or dict of matrices (a nest).
"""

import hashlib
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from distsgda._torch import pytree

Batch = Any
"""Some rows, in the form that the data was given in."""
Matrix = Any
"""A NumPy array, or a SciPy matrix in compressed sparse row form."""
Indices = NDArray[np.int64]

PADDED_ENTRIES = 2**20
"""The most entries of padded sparse rows that a pass over a table holds at once."""
NO_ROWS = np.empty(0, np.int64)
_CHUNK_CELLS = 2**18
_SMALL_CELLS = 2**25


@dataclass(frozen=True)
class Rows:
    """A table of `count` rows, as a nest of tensors and sparse columns with one entry a row."""

    columns: Any
    count: int
    most_padded: int | None = None
    """Batches of more sparse rows than this come without padding. None pads them all."""
    is_streamed: ClassVar[bool] = False
    """Whether the rows are too many to hold, and only `take` gives them."""

    @property
    def sparse_columns(self) -> list["SparseColumn"]:
        """The members of `columns` that are sparse."""
        columns = pytree.tree_leaves(
            self.columns, is_leaf=lambda node: isinstance(node, SparseColumn)
        )
        return [column for column in columns if isinstance(column, SparseColumn)]

    @property
    def slots(self) -> int:
        """The length to which sparse rows are padded, or 0 if there are none."""
        return max((len(column.slots) for column in self.sparse_columns), default=0)

    def take(self, index: Tensor) -> Batch:
        """The rows that `index` names."""
        is_large = self.most_padded is not None and index.numel() > self.most_padded
        return take(self.columns, index, ragged=is_large and index.ndim == 1)

    def at_once(self, wanted: int) -> int:
        """How many rows to take for a batch of evaluation: fewer, if they are large and read."""
        return wanted

    def to(self, device: torch.device) -> "Rows":
        """The same rows on a device."""
        columns = pytree.tree_map(lambda column: column.to(device), self.columns)
        return replace(self, columns=columns)


def take(columns: Any, index: Tensor, ragged: bool = False) -> Batch:
    """The rows that `index` names. A free function, so that the engine can trace it."""

    def pick(column: Tensor | SparseColumn) -> Tensor | SparseBatch | RaggedBatch:
        if isinstance(column, SparseColumn):
            return column.take_ragged(index) if ragged else column.take(index)
        # index_select copies whole rows, several times quicker, but takes only a flat index.
        return column.index_select(0, index.to(column.device)) if index.ndim == 1 else column[index]

    return pytree.tree_map(pick, columns, is_leaf=lambda node: isinstance(node, SparseColumn))


def blocks(table: Rows, size: int) -> Iterator[Batch]:
    """All of a table's rows in order, in batches of at most `size`.

    Dense pieces are views, since copying a large test set would cost more than scoring it.
    """
    if table.is_streamed:
        batches = torch.arange(table.count).split(table.at_once(size))
        yield from map(table.take, batches if table.count else ())
        return
    is_sparse, ragged = table.slots > 0, table.most_padded is not None
    if is_sparse and not ragged:
        size = min(size, max(1, PADDED_ENTRIES // table.slots))
    for first in range(0, table.count, size):
        span = slice(first, min(first + size, table.count))
        if is_sparse:
            yield take(table.columns, torch.arange(span.start, span.stop), ragged)
        else:
            yield pytree.tree_map(lambda column, span=span: column[span], table.columns)


class SparseBatch(NamedTuple):
    """Sparse feature rows, padded with zeros to a common length. Supports `rows @ weights`."""

    indices: Tensor
    values: Tensor

    def __matmul__(self, weights: Tensor) -> Tensor:
        if weights.ndim == 1:
            return (self.values * weights[self.indices]).sum(-1)
        return (self.values.unsqueeze(-1) * weights[self.indices]).sum(-2)


class RaggedBatch(NamedTuple):
    """Sparse feature rows without padding, one after another. Supports `rows @ weights`."""

    indices: Tensor
    values: Tensor
    lengths: Tensor

    def __matmul__(self, weights: Tensor) -> Tensor:
        terms = self.values.reshape(-1, *[1] * (weights.ndim - 1)) * weights[self.indices]
        # The terms are added one by one, which over a long row loses digits in float32.
        sums = terms.new_zeros((len(self.lengths), *terms.shape[1:]), dtype=torch.float64)
        row_of_term = torch.repeat_interleave(self.lengths)
        return sums.index_add(0, row_of_term, terms.double()).to(terms.dtype)


class SparseColumn(NamedTuple):
    """A feature matrix in compressed sparse row form."""

    starts: Tensor
    indices: Tensor
    values: Tensor
    slots: Tensor
    """0, 1, 2, … up to the length of the longest row."""

    def take(self, index: Tensor) -> SparseBatch:
        """The rows that `index` names, padded to one length."""
        wanted = self.starts[index].unsqueeze(-1) + self.slots
        present = wanted < self.starts[index + 1].unsqueeze(-1)
        wanted = wanted * present
        return SparseBatch(self.indices[wanted], self.values[wanted] * present)

    def take_ragged(self, index: Tensor) -> RaggedBatch:
        """The rows that a flat index names, in memory that follows their stored values."""
        starts = self.starts[index]
        lengths = self.starts[index + 1] - starts
        shifts = (starts + lengths - lengths.cumsum(0)).repeat_interleave(lengths)
        wanted = shifts + torch.arange(len(shifts), device=shifts.device)
        return RaggedBatch(self.indices[wanted], self.values[wanted], lengths)


@dataclass(frozen=True)
class Table:
    """NumPy or SciPy rows read on demand, so that a process converts and keeps only its own."""

    count: int
    take: Callable[[Indices], Any]
    """A copy of the rows that an ascending index names, as a nest of matrices."""
    take_anew: Callable[[Indices, Indices], Any] | None = None
    """The same with a seed for each row, where rows may come from a Dataset."""
    is_streamed: bool = False
    """Whether the rows are too many to hold, or to read through before training."""

    def read(self, index: Indices, seeds: Indices) -> Any:
        """The rows that an ascending index names, with random transforms under these seeds."""
        return self.take_anew(index, seeds) if self.take_anew else self.take(index)

    def row_bytes(self) -> int:
        """The size of one row's dense members."""
        blank = pytree.tree_leaves(self.take(NO_ROWS))
        return sum(m.itemsize * math.prod(m.shape[1:]) for m in blank if not is_sparse(m))

    def chunks(self) -> Iterator[Any]:
        """All the rows, a few megabytes at a time. An empty table has one empty chunk."""
        first = pytree.tree_leaves(self.take(np.arange(min(self.count, 1))))
        step = max(1, _CHUNK_CELLS // max(64, sum(member.size for member in first)))
        for start in range(0, max(self.count, 1), step):
            yield self.take(np.arange(start, min(start + step, self.count)))

    def only(self, rows: Indices) -> "Table":
        """The table of these rows alone."""
        return Table(
            len(rows),
            lambda index: self.take(rows[index]),
            lambda index, seeds: self.read(rows[index], seeds),
            self.is_streamed,
        )

    def map(self, change: Callable[[Any], Any]) -> "Table":
        """The table with `change` applied to rows as they are read."""
        return Table(
            self.count,
            lambda index: change(self.take(index)),
            lambda index, seeds: change(self.read(index, seeds)),
            self.is_streamed,
        )


def is_sparse(matrix: Any) -> bool:
    """Whether this is a SciPy sparse matrix, found without the slow import of SciPy."""
    return hasattr(matrix, "tocsr")


def table_of(nest: Any) -> Table:
    """A nest of matrices in memory, as a `Table`."""
    count = pytree.tree_leaves(nest)[0].shape[0]
    return Table(count, lambda index: pytree.tree_map(lambda member: member[index], nest))


def concatenate(nests: Sequence[Any]) -> Any:
    """The rows of several nests of one form, one after another."""

    def join(*members: Matrix) -> Matrix:
        if not is_sparse(members[0]):
            return np.concatenate(members)
        import scipy.sparse

        return scipy.sparse.vstack(members, format="csr")

    return nests[0] if len(nests) == 1 else pytree.tree_map(join, *nests)


def chain(tables: Sequence[Table]) -> Table:
    """The tables, one after another."""
    starts = np.cumsum([0, *(table.count for table in tables)])

    def take(index: Indices, seeds: Indices | None = None) -> Any:
        cuts, parts = np.searchsorted(index, starts), []
        for i in np.flatnonzero(np.diff(cuts)).tolist() or [0]:
            span = slice(cuts[i], cuts[i + 1])
            own = index[span] - starts[i]
            parts.append(tables[i].take(own) if seeds is None else tables[i].read(own, seeds[span]))
        return concatenate(parts)

    return Table(int(starts[-1]), take, take, any(table.is_streamed for table in tables))


def digest(members: Iterable[Matrix], *notes: Any) -> str:
    """A hash of the matrices' content, and of the notes."""
    state = hashlib.sha256(repr(notes).encode())
    for member in members:
        arrays = [member]
        if is_sparse(member):
            arrays = [member.indptr.astype(np.int64), member.indices.astype(np.int64), member.data]
        state.update(f"{member.dtype}{member.shape}".encode())
        for array in arrays:
            state.update(np.ascontiguousarray(array).data)
    return state.hexdigest()


def stays_sparse(setting: bool | None, cells: int, entries: int) -> bool:
    """Whether features are stored sparse. Dense ones are faster, so only a large waste says yes."""
    return cells > max(_SMALL_CELLS, 4 * entries) if setting is None else setting


def longest_row(matrix: Matrix) -> int:
    """The most entries that a row takes in sparse form."""
    return int(np.diff(matrix.indptr).max(initial=0)) if is_sparse(matrix) else matrix.shape[-1]


def materialise(table: Table, slots: int) -> Rows:
    """The table as tensors, with sparse rows padded to `slots` entries when they are taken."""
    blank, structure = pytree.tree_flatten(table.take(NO_ROWS))
    # Dense chunks go straight into place, so that the table never stands in memory twice.
    filled: list[Any] = [
        [] if is_sparse(member) else np.empty((table.count, *member.shape[1:]), member.dtype)
        for member in blank
    ]
    start = 0
    for chunk in table.chunks():
        for whole, member in zip(filled, pytree.tree_leaves(chunk), strict=True):
            if is_sparse(member):
                whole.append(member)
            else:
                whole[start : start + len(member)] = member
        start += member.shape[0]
    columns = [
        _sparse_column(concatenate(whole), slots)
        if isinstance(whole, list)
        else torch.from_numpy(whole)
        for whole in filled
    ]
    return Rows(pytree.tree_unflatten(columns, structure), table.count)


def _sparse_column(matrix: Matrix, slots: int) -> SparseColumn:
    # Padding reads entry 0, so one must exist even if every row is empty.
    return SparseColumn(
        torch.from_numpy(matrix.indptr.astype(np.int64)),
        torch.from_numpy(np.append(matrix.indices, np.zeros(1, np.int64))),
        torch.from_numpy(np.append(matrix.data, np.zeros(1, matrix.dtype))),
        torch.arange(max(1, slots)),
    )
