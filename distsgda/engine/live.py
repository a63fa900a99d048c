"""Training on a live Dataset: the items of the next steps are read into a table for the engine."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from distsgda import randomness
from distsgda._torch import pytree
from distsgda.data.datasets import UNREPEATABLE
from distsgda.data.prefetching import LiveRows, Prefetcher, Request
from distsgda.data.rows import Indices, Rows
from distsgda.data.shards import Shards
from distsgda.distributed.world import WorldGroup
from distsgda.engine.draws import Draw, Draws
from distsgda.engine.loop import Engine
from distsgda.errors import InputError
from distsgda.randomness import Stream

MOST_READERS = 8
ITEMS_AT_ONCE, BYTES_AT_ONCE = 512, 2**24
"""Small steps are read several at a time, to hide the cost of asking the readers."""


class _Reading(NamedTuple):
    """Some steps whose items are read together."""

    draws: Draws
    steps: range
    places: Indices
    """[steps, sides, replicas, rows]: where the items go in the table."""
    in_common: NDArray[np.bool_]
    """Of that shape: the items that the twin has too."""


class LiveTable:
    """A table whose one half holds the items of the present steps, while the other is filled."""

    def __init__(self, live: LiveRows, example: Draw, draws: Draws, world: WorldGroup) -> None:
        """`example` is a draw of `live`'s rows. `self.example` has them from this table."""
        index = torch.stack(example.rows)
        items = index[0].numel()
        fitting = BYTES_AT_ONCE // max(1, items * live.source.row_bytes())
        self.steps_at_once = max(1, min(ITEMS_AT_ONCE // items, fitting))
        self.half = self.steps_at_once * index.numel()
        self.prefetcher = Prefetcher(live.source, 2 * self.half, live.readers)
        self.world, self.twins_apart = world, len({*map(tuple, world.gather(draws.sides))}) > 1
        self.checksum = 0
        """Of the items so far that the twins have too, if those lie in another process."""

        # On a CPU the table is the very memory that the readers write.
        self._read = [*map(torch.from_numpy, self.prefetcher.buffers)]
        self._columns = [column.to(index.device) for column in self._read]
        structure = pytree.tree_structure(live.columns)
        self.rows = Rows(pytree.tree_unflatten(self._columns, structure), 2 * self.half)
        used, places = index.unique(return_inverse=True)
        for column, member in zip(self._columns, pytree.tree_leaves(live.take(used)), strict=True):
            column[: len(used)] = member
        self.example = example._replace(rows=places.unbind())
        self._present: _Reading | None = None
        self._next: _Reading | None = None
        self._start = 0

    def rows_of(self, draws: Draws, step: int) -> tuple[Tensor, ...]:
        """Each side's rows of this table for a step. They last until the next step's are asked."""
        present = self._present
        if present is None or present.draws is not draws or step not in present.steps:
            present = self._present = self._receive(draws, step)
        places = present.places[step - present.steps.start]
        if self.twins_apart:
            in_common = present.in_common[step - present.steps.start]
            self.checksum += int(self.prefetcher.checksums[places[in_common]].sum())
        device = self._columns[0].device
        return torch.as_tensor(places, device=device).unbind()

    def require_agreement(self, draws: Draws) -> None:
        """Refuse a transform that is seldom out of the seeds' reach, and so passed at the start."""
        if self.twins_apart and sum(self.world.gather(self.checksum * (-1) ** draws.sides[0])):
            error = InputError(
                "Twins have read one item of the data under one seed and got two results, "
                + UNREPEATABLE
            )
            error.on_every_rank = True
            raise error

    def _receive(self, draws: Draws, step: int) -> _Reading:
        """Wait for the items from this step on, and ask for those that follow."""
        asked = self._next
        if asked is None or asked.draws is not draws or asked.steps.start != step:
            asked = self._request(draws, step)
        self.prefetcher.wait()
        filled = slice(self._start, int(asked.places.max()) + 1)
        for column, read in zip(self._columns, self._read, strict=True):
            if column is not read:
                column[filled].copy_(read[filled])
        is_last = asked.steps.stop >= _step_count(draws)
        self._next = None if is_last else self._request(draws, asked.steps.stop)
        return asked

    def _request(self, draws: Draws, first: int) -> _Reading:
        steps = range(first, min(first + self.steps_at_once, _step_count(draws)))
        drawn = [torch.stack(draw.rows) for draw in draws.between(steps.start, steps.stop)]
        rows = torch.stack(drawn).numpy(force=True)
        samples = np.array(steps)[:, None, None, None] * draws.width + np.arange(draws.width)
        keys = randomness.fold(draws.keys[Stream.SAMPLES], samples, 0)  # From that of the row.
        seeds = np.broadcast_to(randomness.integers(keys, 2**52), rows.shape)
        # Twins have the same seeds, so a second side reads only where it has another row.
        is_read = rows != rows[:, :1]
        is_read[:, 0] = True
        order = np.argsort(rows[is_read], kind="stable")
        self._start = self.half - self._start
        filled, places = self._start + np.arange(len(order)), np.zeros_like(rows)
        places[is_read] = filled[np.argsort(order)]
        self.prefetcher.request(
            Request(rows[is_read][order], filled, seeds[is_read][order], self.twins_apart)
        )
        replaced = draws.rows[draws.offsets + draws.position]
        is_changed = (rows == replaced) != (rows == draws.replacement)
        return _Reading(draws, steps, np.where(is_read, places, places[:, :1]), ~is_changed)


class LiveEngine(Engine):
    """Hands another engine one step at a time, once that step's items are in its table."""

    def __init__(self, engine: Engine, table: LiveTable) -> None:
        """`engine` was built on `table.rows`."""
        self.engine, self.name, self.reason = engine, engine.name, engine.reason
        self.table = table

    def local_steps(self, steps: Iterable[Draw], draws: Draws, round: int) -> None:
        for step, draw in enumerate(steps, (round - 1) * draws.config.local_steps):
            rows = self.table.rows_of(draws, step)
            # The loop keys the loss's own draws by the round, which here is one step long.
            self.engine.local_steps([draw._replace(rows=rows)], draws, step + 1)
        self.table.require_agreement(draws)


def reading_ahead(shards: Shards, world: WorldGroup, cores: int) -> AbstractContextManager[None]:
    """The context of a run, within which its Datasets are read on this rank's cores."""
    # A rank that cannot read an item stays in step, until all hear of it at the next `gather`.
    on_error = world.holding_errors if world.size > 1 else nullcontext
    return shards.readers.running(min(max(1, cores), MOST_READERS), on_error)


def _step_count(draws: Draws) -> int:
    return draws.config.rounds * draws.config.local_steps
