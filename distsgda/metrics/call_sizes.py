"""How many rows and models share one call of a problem's function under vmap."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from distsgda.data.rows import Batch, Indices, Rows, blocks
from distsgda.data.shards import Sample
from distsgda.problems.functional import FunctionalProblem
from distsgda.products import QuickProducts

ROWS_AT_ONCE = {1: 2**13, 2: 2**11, 3: 2**9}
"""By the most axes that a model's tensor has: a linear model, dense layers, or convolutions."""
STACKED_MODELS = 32
VALUES_AT_ONCE = 2**22
"""Of all the models and rows whose results are held together."""


class CallSizes:
    """The sizes of calls. They affect rounding, so they follow from shapes alone."""

    def __init__(self, functional: FunctionalProblem, stacked: bool) -> None:
        """`stacked`: many models fit in one call, as they do in training."""
        frozen = (tensor.shape for tensor in functional.frozen.values())
        shapes = [*functional.trained.shapes.values(), *frozen]
        axes = min(max(1, *map(len, shapes)), 3) if stacked else 3
        self.rows, self.models = ROWS_AT_ONCE[axes], STACKED_MODELS if axes < 3 else 1
        self.is_linear = axes == 1
        self._has_quick_products = functional.start.is_cpu and functional.dtype == torch.float32

    def products(self) -> AbstractContextManager[Any]:
        """The context for a call under vmap."""
        return QuickProducts() if self._has_quick_products else nullcontext()

    def stacks(
        self, sample: Sample, count: int, seeds: int
    ) -> Iterator[tuple[range, Indices | None]]:
        """The replicates that share calls, and the rows that they need, or None for the table.

        The table holds the rows of all constructions. Linear models go through all of it together,
        which costs less than copying out the rows of each.
        """
        table, length = sample.table, len(sample.rows[0])
        if self.is_linear or table.slots or table.count <= 1.5 * length:
            size = min(self.models, max(1, VALUES_AT_ONCE // (table.count or 1)))
            yield from ((replicates, None) for replicates in split(range(count), size))
            return
        for dataset, alike in enumerate(split(range(count), seeds)):
            rows = sample.rows[dataset % len(sample.rows)]
            yield from ((replicates, rows) for replicates in split(alike, self.models))

    def blocks(self, table: Rows, rows: Indices | None = None) -> Iterator[Batch]:
        """These rows, or all of the table, in order and in batches of one call each."""
        if rows is None:
            return blocks(table, self.rows)
        parts = split(rows, table.at_once(self.rows))
        return (table.take(torch.tensor(part)) for part in parts)


def split(items: Any, size: int) -> list[Any]:
    """A range, a list or an array, in parts of at most this size."""
    return [items[first : first + size] for first in range(0, len(items), size)]
