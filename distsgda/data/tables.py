"""Rows that are fetched on demand, so that a process converts and keeps only its own."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from distsgda._torch import pytree
from distsgda.data.rows import Rows, SparseColumn
from distsgda.data.shards import Indices

Matrix = Any
"""A NumPy array, or a SciPy matrix in compressed sparse row form."""

NO_ROWS = np.empty(0, np.int64)

_CHUNK_CELLS = 2**18
_SMALL_CELLS = 2**25


@dataclass(frozen=True)
class Table:
    count: int
    take: Callable[[Indices], Any]
    """A copy of the rows that an ascending index names, as a nest of matrices."""

    def chunks(self) -> Iterator[Any]:
        """All the rows, a few megabytes at a time. An empty table has one empty chunk."""
        first = pytree.tree_leaves(self.take(np.arange(min(self.count, 1))))
        step = max(1, _CHUNK_CELLS // max(64, sum(member.size for member in first)))
        for start in range(0, max(self.count, 1), step):
            yield self.take(np.arange(start, min(start + step, self.count)))

    def only(self, rows: Indices) -> "Table":
        return Table(len(rows), lambda index: self.take(rows[index]))

    def map(self, change: Callable[[Any], Any]) -> "Table":
        return Table(self.count, lambda index: change(self.take(index)))


def is_sparse(matrix: Any) -> bool:
    # Asking scipy.sparse would make every run import it.
    return hasattr(matrix, "tocsr")


def table_of(nest: Any) -> Table:
    count = pytree.tree_leaves(nest)[0].shape[0]
    return Table(count, lambda index: pytree.tree_map(lambda member: member[index], nest))


def concatenate(nests: Sequence[Any]) -> Any:
    def join(*members: Matrix) -> Matrix:
        if not is_sparse(members[0]):
            return np.concatenate(members)
        import scipy.sparse

        return scipy.sparse.vstack(members, format="csr")

    return nests[0] if len(nests) == 1 else pytree.tree_map(join, *nests)


def chain(tables: Sequence[Table]) -> Table:
    """The tables, one after another."""
    starts = np.cumsum([0, *(table.count for table in tables)])

    def take(index: Indices) -> Any:
        cuts = np.searchsorted(index, starts)
        touched = np.flatnonzero(np.diff(cuts)).tolist() or [0]
        return concatenate(
            [tables[i].take(index[cuts[i] : cuts[i + 1]] - starts[i]) for i in touched]
        )

    return Table(int(starts[-1]), take)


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
    """Dense rows are faster and suit every model, so only a large waste rules them out."""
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
