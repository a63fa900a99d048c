"""Rows of data in the user's own form: a tensor, or a tuple or dict of tensors."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from distsgda import trees

Batch = Any
"""Some rows, in the form that the data was given in."""


class SparseBatch(NamedTuple):
    """Sparse feature rows, padded with zeros to a common length. Supports `rows @ weights`."""

    indices: Tensor
    values: Tensor

    def __matmul__(self, weights: Tensor) -> Tensor:
        if weights.ndim == 1:
            return (self.values * weights[self.indices]).sum(-1)
        return (self.values.unsqueeze(-1) * weights[self.indices]).sum(-2)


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


def take(columns: Any, index: Tensor) -> Batch:
    """The rows that `index` names. A free function, so that the engine can trace it."""

    def pick(column: Tensor | SparseColumn) -> Tensor | SparseBatch:
        if isinstance(column, SparseColumn):
            return column.take(index)
        # index_select copies whole rows, several times quicker, but takes only a flat index.
        return column.index_select(0, index.to(column.device)) if index.ndim == 1 else column[index]

    return trees.map(pick, columns, is_leaf=lambda node: isinstance(node, SparseColumn))


@dataclass(frozen=True)
class Rows:
    """`count` rows. `columns` is a nest of tensors and sparse columns, one entry a row each."""

    columns: Any
    count: int

    def take(self, index: Tensor) -> Batch:
        return take(self.columns, index)

    def to(self, device: torch.device) -> "Rows":
        return Rows(trees.map(lambda column: column.to(device), self.columns), self.count)
