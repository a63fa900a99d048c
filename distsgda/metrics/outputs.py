"""Stability in what the model does: how far the twins' losses and scores differ on test rows.

Every process of the S side takes its own test rows, and the results are complete on rank 0.
"""

import math
import warnings
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

from distsgda import randomness
from distsgda._torch import pytree
from distsgda.data.rows import Batch
from distsgda.errors import raise_if_out_of_memory
from distsgda.metrics.call_sizes import split
from distsgda.metrics.intervals import Floats
from distsgda.metrics.objectives import Figures, ObjectiveMeter
from distsgda.metrics.row_values import RowValues
from distsgda.seeding import global_state, seed_globals

LOSS, PREDICTION = "stability/loss", "stability/prediction"
OBJECTIVE = ["objective"]
TRIAL_ROWS = 64
"""So many of the first worker's test rows show whether the loss is a mean."""
LOOPED_ROWS = 256
"""A loss that reads values in Python takes a call for each row, so it gets only about so many."""

Losses = Callable[[Tensor, Batch, list[Tensor]], Tensor]
"""Gives [models, 1, rows] losses, from models, a batch and its noise."""


class OutputStability:
    """Takes `stability/loss` and `stability/prediction`. Twins get the same calls and noise."""

    def __init__(self, meter: ObjectiveMeter) -> None:
        self.meter, self.groups, self.seed = meter, meter.groups, meter.config.seed
        self.rows, self.test = RowValues(meter.on_batches, draws="same"), meter.samples["test"]
        self.names = [LOSS, PREDICTION] if meter.ranking else [LOSS]
        self.shards = [rows for rows, _ in self.test.by_worker(0)]
        self.keys = np.zeros(self.test.table.count, np.uint64)
        """Of each row's noise, by its worker and its place there, which no layout changes."""
        for worker, rows in zip(self.groups.layout.held, self.shards, strict=True):
            places = np.arange(len(rows))
            self.keys[rows] = randomness.keys(
                self.seed, randomness.Stream.EVALUATION, worker, places
            )

    def at(self, models: Tensor, twins: Tensor) -> Figures:
        """The figures of each replicate, from [replicates, columns] on S and on S′."""
        # A row on its own may set off warnings about shapes, and vmap has some about its speed.
        with self.meter.functional.evaluating(), warnings.catch_warnings(action="ignore"):
            figures = {LOSS: self._largest_loss_difference(models, twins)}
            if self.meter.ranking:
                figures[PREDICTION] = self._mean_score_difference(models, twins)
        return figures

    def _largest_loss_difference(self, models: Tensor, twins: Tensor) -> Floats:
        """By the first way of taking single rows that works on every process, or by batches."""
        if not self.meter.on_batches.stacked:  # The loss may read Python's values, which change.
            self.rows.traces.clear()
        ways: list[tuple[Losses, bool]] = [
            (partial(self.rows.each, names=OBJECTIVE, copies=copies, traced=traced), True)
            for traced in (False, True)
            # A loss may squeeze away a batch of one, and a repeated row has the same mean.
            for copies in (1, 2)
        ]
        ways.append((self._one_by_one, False))
        for losses, takes_all in ways:
            own = np.full(len(models), np.nan)
            try:
                if self._is_mean(losses, models[:1]):
                    own = self._by_rows(losses, takes_all, models, twins)
            except Exception as error:  # The loss has only promised to take batches.
                raise_if_out_of_memory(error)
            if np.isfinite(largest := self._largest(own)).all():
                return largest
        return self._largest(self._by_batches(models, twins))

    def _is_mean(self, losses: Losses, model: Tensor) -> bool:
        """Asked at every evaluation, since at some models any loss looks like a mean."""
        rows = self.shards[0][:TRIAL_ROWS]
        if self.meter.functional.problem.exact or self.groups.side.place > 0 or not len(rows):
            return True
        batch, noise = self.rows.take(self.test.table, self.keys, rows, range(1))
        seed_globals(self.seed)
        generators = global_state()
        each = losses(model, batch, noise)[0]
        # A loss that draws its own noise cannot be compared with itself.
        draws = global_state() != generators
        return draws or self.rows.are_means(each, model[0], batch, noise, OBJECTIVE)

    def _by_rows(self, losses: Losses, takes_all: bool, models: Tensor, twins: Tensor) -> Floats:
        largest = models.new_zeros(len(models))
        for replicates in split(range(len(models)), self.rows.sizes.models):
            span = slice(replicates.start, replicates.stop)
            for batch, noise in self._batches(replicates, takes_all):
                found = []
                for side in (models, twins):
                    seed_globals(self.seed)
                    found.append(losses(side[span], batch, [drawn.clone() for drawn in noise]))
                largest[span] = largest[span].maximum((found[0] - found[1]).abs().amax((1, 2)))
        return largest.double().cpu().numpy()

    def _batches(self, replicates: range, takes_all: bool) -> Iterator[tuple[Batch, list[Tensor]]]:
        """This process's test rows with their noise: all, or each worker's first ones."""
        if takes_all:
            yield from self.rows.blocks(self.test.table, self.keys, replicates)
            return
        most = math.ceil(LOOPED_ROWS / self.groups.layout.workers)
        for rows in (rows[:most] for rows in self.shards if len(rows)):
            yield self.rows.take(self.test.table, self.keys, rows, replicates)

    def _one_by_one(self, models: Tensor, batch: Batch, noise: list[Tensor]) -> Tensor:
        found = models.new_empty(len(models), 1, len(pytree.tree_leaves(batch)[0]))
        for row in range(found.shape[2]):
            twice = [row, row]
            own = pytree.tree_map(lambda member, twice=twice: member[twice], batch)
            for index, model in enumerate(models):
                seed_globals(self.seed)
                drawn = [part[index, twice] for part in noise]
                found[index, 0, row] = self.rows.values(model, own, drawn, OBJECTIVE)["objective"]
        return found

    def _by_batches(self, models: Tensor, twins: Tensor) -> Floats:
        """On the batches that `objective/test` is the mean of."""
        on_batches, largest = self.meter.on_batches, np.zeros(len(models))
        indices = range(len(models))
        batches = [(i, piece) for i in indices for piece, _ in self.meter.batches("test", i)]
        # The loop, which gives the twins the same calls whatever happens in them.
        ours, theirs = (
            on_batches.means_of_each(side, self.test.table, batches, OBJECTIVE, tries_vmap=False)
            for side in (models, twins)
        )
        with np.errstate(invalid="ignore"):
            for (index, _), difference in zip(batches, abs(ours - theirs)[:, 0], strict=True):
                largest[index] = np.maximum(largest[index], difference)
        return largest

    def _mean_score_difference(self, models: Tensor, twins: Tensor) -> Floats:
        ranking, table = self.meter.ranking, self.test.table
        assert ranking
        sums = models.new_zeros(2, len(models), dtype=torch.float64)

        def add(span: slice, batch: Batch, seed: int) -> None:
            scores = []
            for side in (models, twins):
                seed_globals(seed)
                scores.append(ranking.score_all(side[span], batch)[0].detach().to(models.dtype))
            differences = (scores[0] - scores[1]).abs_().flatten(1)
            sums[0, span] += differences.sum(1, dtype=torch.float64)
            sums[1, span] += differences.shape[1]

        if ranking.stacked:
            for replicates in split(range(len(models)), self.rows.sizes.models):
                for batch in self.rows.sizes.blocks(table):
                    add(slice(replicates.start, replicates.stop), batch, self.seed)
        else:  # These scores may draw noise, so their batches must not depend on the layout.
            for replicate in range(len(models)):
                for (key, rows), _ in self.meter.batches("test", replicate):
                    add(slice(replicate, replicate + 1), table.take(torch.tensor(rows)), int(key))
        total, count = self.groups.total(sums)
        return (total / count).cpu().numpy()

    def _largest(self, own: Floats) -> Floats:
        """The maximum over this side's processes, on all of them."""
        table = torch.zeros(self.groups.side.size, len(own), dtype=torch.float64)
        table[self.groups.side.place] = torch.from_numpy(own)
        return self.groups.total(table).amax(0).numpy()
