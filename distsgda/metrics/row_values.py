"""The loss and the metrics of single rows, many rows at a time under vmap."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from distsgda import randomness
from distsgda._torch import pytree
from distsgda.data.rows import Batch, Indices, Rows, blocks
from distsgda.metrics.objectives import ObjectiveMeter

STACKED_MODELS = 32
ROWS_AT_ONCE = {1: 2**13, 2: 2**11, 3: 2**9}
"""By the most axes that a model's tensor has: a linear model, dense layers, or convolutions."""
TOLERANCE = 1e-3


class RowValues:
    """Gives each row to the problem's functions as a batch of its own."""

    def __init__(
        self, meter: ObjectiveMeter, stacked: bool, draws: Literal["error", "same"] = "error"
    ) -> None:
        """`stacked`: the model is small. `draws` is vmap's `randomness`."""
        self.meter, self.draws = meter, draws
        functional = meter.functional
        shapes = [
            *functional.trained.shapes.values(),
            *(t.shape for t in functional.frozen.values()),
        ]
        axes = min(max(1, *map(len, shapes)), 3) if stacked else 3
        self.rows_at_once, self.models_at_once = (
            ROWS_AT_ONCE[axes],
            STACKED_MODELS if axes < 3 else 1,
        )

    def blocks(
        self, table: Rows, keys: randomness.Keys, replicates: range
    ) -> Iterator[tuple[Batch, list[Tensor]]]:
        """The table's rows in batches, each with its `noise`. `keys` has an entry a row."""
        first = 0
        for batch in blocks(_padded(table), self.rows_at_once):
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
        if self.meter.functional.problem.noise is None:
            return []
        return self.meter.functional.noise(randomness.fold(keys, np.array(replicates)[:, None]))

    def each(
        self, models: Tensor, batch: Batch, noise: list[Tensor], names: list[str], copies: int = 1
    ) -> Tensor:
        """[models, names, rows]. A row's batch holds so many `copies` of it."""
        members, form = pytree.tree_flatten(batch)

        def of_row(model: Tensor, *row: Tensor) -> Tensor:
            own = [part[None] if copies == 1 else torch.stack(copies * [part]) for part in row]
            batch = pytree.tree_unflatten(own[: len(members)], form)
            values = self.meter.values(model, batch, own[len(members) :], names)
            return torch.stack([_mean(value.to(model.dtype)) for value in values.values()])

        def of_model(model: Tensor, *noise: Tensor) -> Any:
            by_row = torch.vmap(lambda *row: of_row(model, *row), 0, 1, self.draws)
            return by_row(*members, *noise)

        if len(models) == 1:
            return of_model(models[0], *(drawn[0] for drawn in noise))[None].detach()
        return torch.vmap(of_model, randomness=self.draws)(models, *noise).detach()

    def are_means(
        self, each: Tensor, model: Tensor, batch: Batch, noise: list[Tensor], names: list[str]
    ) -> bool:
        """Whether one model's [names, rows] values have the means that their batch gives."""
        values = self.meter.values(model, batch, [drawn[0] for drawn in noise], names)
        whole = torch.stack([value.to(each).mean() for value in values.values()])
        return bool(((each.mean(1) - whole).abs() <= TOLERANCE * each.abs().mean(1)).all())


def _padded(table: Rows) -> Rows:
    """A batch of sparse rows splits into rows only if they have one length."""
    return table if table.most_padded is None else replace(table, most_padded=None)


def _mean(value: Tensor) -> Tensor:
    return value.mean() if value.ndim else value
