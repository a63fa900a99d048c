"""Score every row with every replicate's model, and take each one's AUC."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from distsgda.comm.team import Team
from distsgda.data.blocks import blocks
from distsgda.data.rows import Batch, Rows
from distsgda.data.shards import Indices, Sample
from distsgda.measure.roc import area_contributions, binned_area, pooled_area
from distsgda.out_of_memory import raise_if_out_of_memory
from distsgda.problems.game import Game

SCORES_AT_ONCE = 2**22
ROWS_AT_ONCE = {True: 2**13, False: 2**9}
"""For a small model, which is stacked, and for a large one."""


class Ranking:
    """Takes the AUC of a problem's scores."""

    def __init__(self, game: Game, team: Team, private: bool, stacked: bool, trial: Batch) -> None:
        self.game, self.team, self.private = game, team, private
        self.area = binned_area if private else pooled_area
        self._score(game.start_model(), trial)
        self.stacked = stacked
        try:
            self._score_all(game.start_model()[None], trial)
        except RuntimeError as error:  # The loss runs under vmap, but the scores need not.
            raise_if_out_of_memory(error)
            self.stacked = False

    def areas(self, models: Tensor, sample: Sample, seeds: int) -> NDArray[np.float64]:
        """One for each row of `models`. They are right on rank 0."""
        scored = self._by_replicate(models, sample, seeds)
        return np.array([self.area(self.team, scores, labels) for scores, labels, _ in scored])

    def contributions(
        self, models: Tensor, sample: Sample, seeds: int, groups: Indices
    ) -> NDArray[np.float64]:
        """[replicates, groups]: what each group of the table's rows adds to each area."""
        of_rows = torch.from_numpy(groups).to(models.device)
        return np.array(
            [
                area_contributions(self.team, scores, labels, of_rows[own], self.private)
                for scores, labels, own in self._by_replicate(models, sample, seeds)
            ]
        )

    def _by_replicate(
        self, models: Tensor, sample: Sample, seeds: int
    ) -> Iterator[tuple[Tensor, Tensor, Any]]:
        """Each model's scores on its own rows, which are positive, and their index in the table."""
        replicate = 0
        for group in models.split(max(1, SCORES_AT_ONCE // (sample.table.count or 1))):
            scores, positive = self._over_table(group, sample.table)
            for row in scores:
                rows = sample.rows[replicate // seeds % len(sample.rows)]
                own = slice(None) if len(rows) == sample.table.count else rows
                yield row[own], positive[own], own
                replicate += 1

    def _over_table(self, models: Tensor, table: Rows) -> tuple[Tensor, Tensor]:
        """Each model's score for every row, and which rows are positive."""
        found, labels = [models.new_empty(len(models), 0)], [models.new_empty(0)]
        for batch in blocks(table, ROWS_AT_ONCE[self.stacked]):
            scores, positive = self._score_all(models, batch)
            found.append(scores.detach().flatten(1))
            labels.append(positive[0].flatten().to(models.dtype))
        return torch.cat(found, 1), torch.cat(labels) > 0

    def _score_all(self, models: Tensor, batch: Batch) -> Any:
        if self.stacked:
            return torch.vmap(self._score, (0, None))(models, batch)
        each = (self._score(model, batch) for model in models)
        return [torch.stack(parts) for parts in zip(*each, strict=True)]

    def _score(self, model: Tensor, batch: Batch) -> Any:
        scores = self.game.problem.scores
        assert scores is not None
        return self.game.call(lambda x, _: scores(x, batch), *self.game.unpack(model))
