"""Weak stability by the inner solver, for any problem.

The supremum over one test sample a worker runs over some rows of its shard, among them the two
in which S and S′ differ. The search alternates between those rows and the responses x′ and y′.
For a loss that needs a batch, the test sample is that row together with its `companions`.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distsgda.data.shards import Indices, Shards
from distsgda.measure.extreme import common_noise, companions, some_places
from distsgda.measure.risks import halves
from distsgda.measure.solver import SIGNS, Solver, Term
from distsgda.problems.exact import Floats

_ROWS, _PASSES = 7, 2


@dataclass(frozen=True)
class WeakSearch:
    solver: Solver
    shards: Shards
    workers: int

    def __call__(self, models: Tensor, twins: Tensor) -> tuple[Floats, float]:
        """From [datasets, seeds, columns]: loss differences for each pool, and the residual."""
        shards, pools = self.shards, halves(models.shape[1])
        candidates = np.dstack([shards.replacement, some_places(shards, _ROWS)[1]])
        others = companions(shards, self.solver.game, self.solver.seed)[:, :, None]
        # As [workers, datasets, candidates, rows of one test sample].
        candidates = np.concatenate([candidates[..., None], others.repeat(1 + _ROWS, 2)], -1)
        differences, residuals = np.empty((len(pools), *models.shape[:2])), []
        for index, dataset in np.ndindex(len(pools), len(models)):
            pairs = list(zip(models[dataset], twins[dataset], strict=True))
            found = self._worst(pairs, pools[index], candidates[:, dataset])
            differences[index, dataset] = found[0]
            residuals.append(found[1])
        return differences, max(residuals)

    def _worst(
        self, pairs: Sequence[tuple[Tensor, Tensor]], pool: Floats, candidates: Indices
    ) -> tuple[Floats, float]:
        solver = self.solver
        members = [(*pair, weight) for pair, weight in zip(pairs, pool, strict=True) if weight]
        rows = candidates[:, 0]
        for remaining in reversed(range(_PASSES)):
            terms = [term for member in members for term in self._terms(rows, *member)]
            responses = {player: solver.respond(terms, player) for player in SIGNS}
            points = {player: response.point for player, response in responses.items()}
            if limits := [abs(r.value) for r in responses.values() if not math.isfinite(r.value)]:
                return np.full(len(pairs), np.fmax.reduce(limits)), 0.0
            if remaining:
                scores = [[self._score(row, members, points) for row in own] for own in candidates]
                rows = candidates[np.arange(len(rows)), np.argmax(scores, 1)]
        differences = [
            sum(SIGNS[p] * solver.value(self._terms(rows, *pair, 1.0), p, points[p]) for p in SIGNS)
            for pair in pairs
        ]
        return np.array(differences), max(response.residual for response in responses.values())

    def _arguments(self, rows: Indices) -> tuple[Any, ...]:
        noise = common_noise(self.solver.game, self.solver.seed, len(rows))
        return self.shards.table.take(torch.tensor(rows)), *noise

    def _terms(self, rows: Indices, model: Tensor, twin: Tensor, weight: float) -> list[Term]:
        def batches() -> Iterator[tuple[tuple[Any, ...], float]]:
            # Single rows share one batch. A loss that needs a batch gets one for each worker.
            for batch in rows.T if rows.shape[1] == 1 else rows:
                yield self._arguments(batch), len(batch) / rows.shape[1] / self.workers

        return [Term(model, batches, float(weight)), Term(twin, batches, -float(weight))]

    def _score(
        self,
        row: Indices,
        members: Sequence[tuple[Tensor, Tensor, float]],
        points: dict[str, Tensor],
    ) -> float:
        """The pool's loss difference on one of this process's test samples."""
        solver, arguments = self.solver, self._arguments(row)

        def gap(model: Tensor) -> Tensor:
            moved = {p: solver.moved(model, solver.columns[p], points[p]) for p in SIGNS}
            return solver.loss(moved["y"], arguments) - solver.loss(moved["x"], arguments)

        return sum(weight * (gap(model) - gap(twin)).item() for model, twin, weight in members)
