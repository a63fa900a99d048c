"""The loss and the metrics of single rows, many rows at a time under vmap."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import starmap
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from distsgda import _torch, randomness
from distsgda._torch import pytree
from distsgda.data.rows import Batch, Indices, Rows
from distsgda.errors import raise_if_out_of_memory
from distsgda.metrics.batch_values import BatchValues

TOLERANCE = 1e-3


class RowValues:
    """Gives each row to the problem's functions as a batch of its own."""

    def __init__(self, on_batches: BatchValues, draws: Literal["error", "same"] = "error") -> None:
        """`draws` is vmap's `randomness`."""
        self.functional, self.values = on_batches.functional, on_batches.values
        self.sizes, self.draws = on_batches.sizes, draws
        self.traces: dict[tuple[Any, ...], Callable[..., Tensor]] = {}

    def blocks(
        self, table: Rows, keys: randomness.Keys, replicates: range, rows: Indices | None = None
    ) -> Iterator[tuple[Batch, list[Tensor]]]:
        """These rows, or all, in batches with their `noise`. `keys` has an entry a table's row."""
        first, keys = 0, keys if rows is None else keys[rows]
        for batch in self.sizes.blocks(_padded(table), rows):
            count = len(pytree.tree_leaves(batch)[0])
            yield batch, self.noise(keys[first : first + count], replicates)
            first += count

    def take(
        self, table: Rows, keys: randomness.Keys, rows: Indices, replicates: range
    ) -> tuple[Batch, list[Tensor]]:
        """Some of the table's rows as one batch, and its `noise`."""
        return _padded(table).take(torch.from_numpy(rows)), self.noise(keys[rows], replicates)

    def noise(self, keys: randomness.Keys, replicates: range) -> list[Tensor]:
        """The problem's noise, if it has any, as [replicates, rows, …]."""
        if self.functional.problem.noise is None:
            return []
        return self.functional.noise(randomness.fold(keys, np.array(replicates)[:, None]))

    def each(
        self,
        models: Tensor,
        batch: Batch,
        noise: list[Tensor],
        names: list[str],
        copies: int = 1,
        traced: bool = False,
    ) -> Tensor:
        """[models, names, rows]. A row's batch holds so many `copies` of it.

        `traced` is for a function that calls autograd, as a gradient penalty does. vmap refuses
        that, but takes the operations that it has run.
        """
        members, form = pytree.tree_flatten(batch)

        def as_written(model: Tensor, *row: Tensor) -> Tensor:
            own = [part[None] if copies == 1 else torch.stack(copies * [part]) for part in row]
            batch = pytree.tree_unflatten(own[: len(members)], form)
            values = self.values(model, batch, own[len(members) :], names)
            means = [_mean(value.to(model.device, model.dtype)) for value in values.values()]
            return torch.stack(means) if len(means) > 1 else means[0][None]

        key = copies, *names
        if traced and key not in self.traces:
            row = [member[0] for member in members] + [drawn[0, 0] for drawn in noise]
            self.traces[key] = _traced(as_written, models[0], *row)
        of_row = self.traces[key] if traced else as_written

        def of_model(model: Tensor, *noise: Tensor) -> Any:
            return torch.vmap(partial(of_row, model), 0, 1, self.draws)(*members, *noise)

        with self.sizes.products():
            if len(models) > 1:
                try:
                    return torch.vmap(of_model, randomness=self.draws)(models, *noise).detach()
                except RuntimeError as error:  # Stacked models have no `.data`, for one.
                    raise_if_out_of_memory(error)
            return torch.stack([*starmap(of_model, zip(models, *noise, strict=True))]).detach()

    def are_means(
        self, each: Tensor, model: Tensor, batch: Batch, noise: list[Tensor], names: list[str]
    ) -> bool:
        """Whether one model's [names, rows] values have the means that their batch gives."""
        values = self.values(model, batch, [drawn[0] for drawn in noise], names)
        whole = torch.stack([value.to(each).mean() for value in values.values()])
        return bool(((each.mean(1) - whole).abs() <= TOLERANCE * each.abs().mean(1)).all())


def _traced(function: Callable[..., Tensor], *arguments: Tensor) -> Callable[..., Tensor]:
    """The function's operations, recorded on tensors without values, so that none is baked in."""
    previous = logging.root.manager.disable
    logging.disable(logging.CRITICAL)  # torch logs a failed trace with a stack dump.
    try:
        examples = (each.clone() for each in arguments)  # A view's offset would be recorded too.
        return _torch.make_fx(lambda *given: function(*given), **_torch.WITHOUT_VALUES)(*examples)
    finally:
        logging.disable(previous)


def _padded(table: Rows) -> Rows:
    """A batch of sparse rows splits into rows only if they have one length."""
    return table if table.most_padded is None else replace(table, most_padded=None)


def _mean(value: Tensor) -> Tensor:
    return value.mean() if value.ndim else value
