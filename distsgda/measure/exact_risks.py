"""The objective, risks and weak stability of a run, by its problem's closed forms."""

import numpy as np
import torch
from torch import Tensor

from distsgda.comm.team import Team
from distsgda.config import Config
from distsgda.data.shards import Sample, Shards
from distsgda.measure.risks import (
    Risks,
    halves,
    replicate_pools,
    risk_names,
    risks,
    weak_names,
    weak_stability,
)
from distsgda.problems.exact import Floats, Points
from distsgda.problems.game import Game

MOST_MOMENTS = 2**25
"""Over all data constructions. Their factorisations take about as much memory again."""
_PARTS = {"empirical": "train", "population": "test"}


def has_closed_forms(config: Config, game: Game) -> bool:
    exact = game.problem.exact
    fits = exact is not None and exact.size * config.replicates.datasets <= MOST_MOMENTS
    return fits and config.risks != "off"


class ExactRisks:
    """All the processes of the S side build it together. After that, rank 0 works alone."""

    def __init__(
        self, config: Config, game: Game, shards: Shards, team: Team, fresh_samples: bool
    ) -> None:
        exact = game.problem.exact
        assert exact is not None
        self.game, self.replicates = game, config.replicates
        self.pools = replicate_pools(config.replicates)

        def summed(sample: Sample) -> Floats:
            return team.total(torch.from_numpy(exact.moments(sample))).numpy()

        moments = {"empirical": summed(shards.train)}
        self.knows_population = fresh_samples and exact.population is not None
        if fresh_samples and exact.population is not None:
            moments["population"] = exact.population[None]
        elif shards.test:
            moments["population"] = summed(shards.test)
        # The supremum over test samples is over those that the problem itself can draw.
        self.differences = exact.weak_differences if fresh_samples else None
        has_twins = team.layout.paired and self.differences is not None
        self.names = risk_names("population" in moments)
        self.across = weak_names("population" in moments, self.replicates, has_twins)
        own = moments if team.layout.rank == 0 else {}
        self.objectives = {where: exact.objective(m, self.pools) for where, m in own.items()}

    def at(self, sides: list[Tensor]) -> Risks:
        """From [replicates, columns] on S and, if there is a shadow, on S′."""
        if not self.objectives:
            return Risks()
        points = [self._points(models) for models in sides]
        with np.errstate(all="ignore"):
            responses = {where: each(points[0]) for where, each in self.objectives.items()}
            figures = risks(responses, self.pools)
            if self.differences and "stability/weak" in self.across:
                pools = halves(self.replicates.seeds)
                figures.add(weak_stability(self.differences(points[0], points[1], pools)))
            for where, found in responses.items():
                figures.each[f"objective/{_PARTS[where]}"] = found.value.ravel()
            if "population" in responses:
                seen, unseen = (found.value.ravel() for found in responses.values())
                figures.each["gap/objective"] = unseen - seen
        return figures

    def _points(self, models: Tensor) -> Points:
        rows = models.cpu().double().unflatten(0, (self.replicates.datasets, -1))
        z = self.game.point(list(self.game.trained.views(rows).values()))
        return Points(*({k: v.numpy() for k, v in player.items()} for player in (z.x, z.y)))
