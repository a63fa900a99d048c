"""Rows of data in the user's own form: a tensor, or a tuple or dict of tensors."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from distsgda._torch import pytree

Batch = Any
"""Some rows, in the form that the data was given in."""

PADDED_ENTRIES = 2**20
"""The most entries of padded sparse rows that a pass over a table holds at once."""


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
        return sums.index_add(0, torch.repeat_interleave(self.lengths), terms.double()).to(
            terms.dtype
        )


class SparseColumn(NamedTuple):
    """A feature matrix in compressed sparse row form."""

    starts: Tensor
    indices: Tensor
    values: Tensor
    slots: Tensor
    """0, 1, 2, … up to the length of the longest row."""

    def take(self, index: Tensor) -> SparseBatch:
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


def take(columns: Any, index: Tensor, ragged: bool = False) -> Batch:
    """The rows that `index` names. A free function, so that the engine can trace it."""

    def pick(column: Tensor | SparseColumn) -> Tensor | SparseBatch | RaggedBatch:
        if isinstance(column, SparseColumn):
            return column.take_ragged(index) if ragged else column.take(index)
        # index_select copies whole rows, several times quicker, but takes only a flat index.
        return column.index_select(0, index.to(column.device)) if index.ndim == 1 else column[index]

    return pytree.tree_map(pick, columns, is_leaf=lambda node: isinstance(node, SparseColumn))


@dataclass(frozen=True)
class Rows:
    """`count` rows. `columns` is a nest of tensors and sparse columns, one entry a row each."""

    columns: Any
    count: int
    most_padded: int | None = None
    """Batches of more sparse rows than this come without padding. None pads them all."""

    @property
    def sparse_columns(self) -> list[SparseColumn]:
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

    def to(self, device: torch.device) -> "Rows":
        return replace(
            self, columns=pytree.tree_map(lambda column: column.to(device), self.columns)
        )


def blocks(table: Rows, size: int) -> Iterator[Batch]:
    """Dense pieces are views, since copying a large test set would cost more than scoring it."""
    is_sparse, ragged = table.slots > 0, table.most_padded is not None
    if is_sparse and not ragged:
        size = min(size, max(1, PADDED_ENTRIES // table.slots))
    for first in range(0, table.count, size):
        span = slice(first, min(first + size, table.count))
        if is_sparse:
            yield take(table.columns, torch.arange(span.start, span.stop), ragged)
        else:
            yield pytree.tree_map(lambda column, span=span: column[span], table.columns)
