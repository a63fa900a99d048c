"""How many rows and models share one call of a problem's function under vmap."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch

from distsgda._torch import DispatchMode, pytree
from distsgda.data.rows import Batch, Indices, Rows, blocks
from distsgda.data.shards import Sample
from distsgda.problems.functional import FunctionalProblem
from distsgda.products import QuickProducts

FEWEST_ROWS, MOST_ROWS, SPARSE_ROWS = 2**9, 2**16, 2**13
STACKED_MODELS, TRIAL_ROWS = 32, 64
ACTIVATIONS = {"cpu": 2**22, "cuda": 2**25}
"""The entries of the largest tensor that a call should make."""
VALUES_AT_ONCE = 2**22
"""Of all the models and rows whose results are held together."""


@dataclass(frozen=True)
class CallSizes:
    """The sizes of calls. They affect rounding, so they follow from shapes and never a clock."""

    has_quick_products: bool
    rows: int = FEWEST_ROWS
    models: int = 1
    is_linear: bool = False

    @classmethod
    def of(
        cls, functional: FunctionalProblem, table: Rows, count: int, trial: Callable[[], Any] | None
    ) -> "CallSizes":
        """For `count` models. `trial` runs the problem on `TRIAL_ROWS` rows, if they can stack."""
        sizes = cls(functional.start.is_cpu and functional.dtype == torch.float32)
        if trial is None:
            return sizes
        frozen = (tensor.shape for tensor in functional.frozen.values())
        axes = max(map(len, (*functional.trained.shapes.values(), *frozen)))
        # Stacked convolutions become grouped ones, which are slower than one after another.
        models = min(count, STACKED_MODELS) if axes < 3 else 1
        with _LargestResult() as largest:
            trial()
        rows = ACTIVATIONS[functional.device.type] * TRIAL_ROWS // (models * largest.entries)
        if table.slots and axes < 2:  # A few sparse rows say little about the lengths of others.
            rows = SPARSE_ROWS
        rows = min(max(FEWEST_ROWS, rows), SPARSE_ROWS if table.slots else MOST_ROWS)
        return replace(sizes, rows=rows, models=models, is_linear=axes < 2)

    def unstacked(self) -> "CallSizes":
        """The sizes for a function that takes one model at a time."""
        return CallSizes(self.has_quick_products)

    def products(self) -> AbstractContextManager[Any]:
        """The context for a call under vmap."""
        return QuickProducts() if self.has_quick_products else nullcontext()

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


class _LargestResult(DispatchMode):
    """A dispatch mode that notes the entries of the largest tensor that is made within it."""

    entries = 1

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        if not getattr(function, "is_view", False):
            made = (each for each in pytree.tree_leaves(result) if isinstance(each, torch.Tensor))
            self.entries = max([self.entries, *(each.numel() for each in made)])
        return result


def split(items: Any, size: int) -> list[Any]:
    """A range, a list or an array, in parts of at most this size."""
    return [items[first : first + size] for first in range(0, len(items), size)]
