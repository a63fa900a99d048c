"""The risks and weak stability of a run, by the inner solver: `risks=estimate`."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distsgda.data.shards import Indices, Shards
from distsgda.metrics import risks
from distsgda.metrics.extreme import common_noise, companions, some_places
from distsgda.metrics.objectives import ObjectiveMeter
from distsgda.metrics.risks import KINDS, RISK_OF, Measurements
from distsgda.metrics.solver import SIGNS, SolvedObjective, Solver, Term
from distsgda.problems.exact import Floats

ESTIMATE = "estimate/"
_ROWS, _PASSES = 7, 2


class EstimatedRisks:
    """Takes the `estimate/` figures by the solver, in step on all processes of the S side."""

    def __init__(self, meter: ObjectiveMeter, shards: Shards) -> None:
        config, groups = meter.config, meter.groups
        self.functional, self.replicates = meter.functional, config.replicates
        self.pools = risks.replicate_pools(config.replicates)
        solver = Solver(self.functional, groups.total, config.solver.steps, config.seed)
        self.objectives = {
            RISK_OF[part]: SolvedObjective(
                solver,
                [partial(meter.arguments, part, index) for index in range(len(sample.rows))],
                self.pools,
            )
            for part, sample in meter.samples.items()
            if part in RISK_OF
        }
        self.weak_search = WeakSearch(solver, shards, groups.layout.workers)
        has_test = shards.test is not None
        names = risks.risk_names(has_test) + [f"residual/{kind}" for kind in KINDS]
        self.names = [ESTIMATE + name for name in names]
        across = risks.weak_names(has_test, self.replicates, groups.layout.paired)
        self.across = [ESTIMATE + name for name in across]

    def at(self, sides: list[Tensor]) -> Measurements:
        """From [replicates, columns] on S and, if there is a shadow, on S′."""
        models, *twins = (side.unflatten(0, (self.replicates.datasets, -1)) for side in sides)
        with self.functional.evaluating(), np.errstate(all="ignore"):
            solved = {where: objective(models) for where, objective in self.objectives.items()}
            responses = {where: found for where, (found, _) in solved.items()}
            figures = risks.risks(responses, self.pools)
            *own, pooled = np.max([residuals for _, residuals in solved.values()], 0)
            for kind, residual in zip(KINDS, own, strict=True):
                figures.each[f"residual/{kind}"] = residual.ravel()
            if len(self.pools):
                figures.across["residual/weak_pd"] = float(pooled.max()), np.nan, np.nan
            if twins and self.replicates.seeds > 1:
                differences, residual = self.weak_search(models, twins[0])
                figures.add(risks.weak_stability(differences))
                figures.across["residual/weak"] = residual, np.nan, np.nan
        return Measurements().add(figures, ESTIMATE)


@dataclass(frozen=True)
class WeakSearch:
    """The search for the test samples and responses x′ and y′ at which weak stability is worst.

    It alternates between the two. A worker's test sample runs over some rows of its shard, among
    them the two in which S and S′ differ. For a loss that needs a batch, `companions` join the row.
    """

    solver: Solver
    shards: Shards
    workers: int

    def __call__(self, models: Tensor, twins: Tensor) -> tuple[Floats, float]:
        """From [datasets, seeds, columns]: loss differences for each pool, and the residual."""
        shards, pools = self.shards, risks.halves(models.shape[1])
        candidates = np.dstack([shards.replacement, some_places(shards, _ROWS)[1]])
        others = companions(shards, self.solver.functional, self.solver.seed)[:, :, None]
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
        noise = common_noise(self.solver.functional, self.solver.seed, len(rows))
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
