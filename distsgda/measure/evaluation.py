"""The objective, AUC and a problem's own metrics, at the worker average, on S and on test rows.

Every process of the S side evaluates its own rows, in step with the others.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from distsgda import randomness
from distsgda.comm.team import Team
from distsgda.config import Config
from distsgda.data.rows import Batch
from distsgda.data.shards import Sample, Shards
from distsgda.errors import InputError
from distsgda.measure.exact_risks import has_closed_forms
from distsgda.measure.ranking import Ranking
from distsgda.problems.game import Game
from distsgda.products import QuickLayers
from distsgda.randomness import Stream
from distsgda.seeding import seed_globals

Figures = dict[str, NDArray[np.float64]]
"""Metrics by name, with one value for each replicate."""

ROWS_AT_ONCE = 512


class Evaluation:
    def __init__(
        self, config: Config, game: Game, shards: Shards, team: Team, private: bool, stacked: bool
    ) -> None:
        """`stacked`: the problem is known to run under vmap."""
        self.config, self.game, self.team = config, game, team
        self._products = nullcontext if stacked else QuickLayers
        self.samples = {"train": shards.train} | ({"test": shards.test} if shards.test else {})
        some = torch.from_numpy(shards.rows[0, 0, :2])
        # A first call names the problem's metrics, and shows a fault in them before training.
        with game.evaluating():
            batch, start = shards.table.take(some), game.start_model()
            self.means = [*self._batch_means(start, batch, np.uint64(0), len(some))]
            self.ranking = game.problem.scores and Ranking(game, team, private, stacked, batch)
        self.needs_rows = len(self.means) > 1 or not has_closed_forms(config, game)
        """Closed forms give the objective, so only a problem's own metrics need a pass then."""
        kinds = self.means + (["auc"] if game.problem.scores else [])
        self.names = [f"{kind}/{part}" for kind in kinds for part in self.samples]
        if shards.test:
            self.names += [f"gap/{kind}" for kind in ("objective", "auc") if kind in kinds]

    def at(self, models: Tensor) -> Figures:
        """`models` has a row for each replicate. The figures are complete on rank 0."""
        figures: Figures = {}
        with self.game.evaluating():
            for part, sample in self.samples.items():
                means = self._means(models, part, sample) if self.needs_rows else {}
                figures |= {f"{name}/{part}": values for name, values in means.items()}
                if self.ranking:
                    seeds = self.config.replicates.seeds
                    figures[f"auc/{part}"] = self.ranking.areas(models, sample, seeds)
        if "objective/test" in figures:
            figures["gap/objective"] = figures["objective/test"] - figures["objective/train"]
        if "gap/auc" in self.names:
            figures["gap/auc"] = figures["auc/train"] - figures["auc/test"]
        return figures

    def pictures(self, model: Tensor) -> dict[str, Tensor]:
        draw = self.game.problem.pictures
        if draw is None:
            return {}
        seed_globals(self.config.seed)
        with self.game.evaluating():
            pictures = dict(self.game.call(draw, *self.game.unpack(model)))
        for name, images in pictures.items():
            _check_name("picture", name)
            if images.ndim != 4 or images.shape[1] not in (1, 3):
                raise InputError(
                    f"The picture {name} has the shape {list(images.shape)}: "
                    "return [count, 1 or 3 channels, height, width]."
                )
        return pictures

    def arguments(self, part: str, dataset: int) -> Iterator[tuple[tuple[Any, ...], float]]:
        """The loss's arguments after x and y, batch by batch, with the batch's weight."""
        sample = self.samples[part]
        if self.game.problem.noise is None:
            yield from (((batch,), weight) for batch, weight in sample.batches(dataset))
            return
        replicate = dataset * self.config.replicates.seeds
        for key, rows, weight in self._batches(sample, part, replicate):
            yield (sample.table.take(rows), *self._noise(key, len(rows))), weight

    def _noise(self, key: np.uint64, size: int) -> list[Tensor]:
        game, noise = self.game, self.game.problem.noise
        if noise is None:
            return []
        keys = randomness.fold(np.array([key]), np.arange(size))
        return [noise.draw(keys, game.dtype).to(game.device)]

    def _means(self, models: Tensor, part: str, sample: Sample) -> Figures:
        sums: dict[str, NDArray[np.float64]] = defaultdict(lambda: np.zeros(len(models)))
        for replicate, model in enumerate(models):
            for key, rows, weight in self._batches(sample, part, replicate):
                with self._products():
                    means = self._batch_means(model, sample.table.take(rows), key, len(rows))
                for name, mean in means.items():
                    sums[name][replicate] += weight * mean
        totals = self.team.total(torch.from_numpy(np.stack([sums[name] for name in self.means])))
        return dict(zip(self.means, totals.numpy(), strict=True))

    def _batches(
        self, sample: Sample, part: str, replicate: int
    ) -> Iterator[tuple[np.uint64, Tensor, float]]:
        """A batch never spans two workers, so neither it nor its noise depends on the layout."""
        dataset = replicate // self.config.replicates.seeds
        shards = zip(self.team.layout.held, sample.by_worker(dataset), strict=True)
        for worker, (rows, weights) in shards:
            pieces = np.array_split(np.arange(len(rows)), -(-len(rows) // ROWS_AT_ONCE) or 1)
            coordinates = part == "test", replicate, worker, np.arange(len(pieces))
            keys = randomness.keys(self.config.seed, Stream.EVALUATION, *coordinates)
            for key, piece in zip(keys, pieces, strict=True):
                if len(piece):
                    yield key, torch.from_numpy(rows[piece]), float(weights[piece].sum())

    def _batch_means(
        self, model: Tensor, batch: Batch, key: np.uint64, size: int
    ) -> dict[str, float]:
        game, problem = self.game, self.game.problem
        arguments: tuple[Any, ...] = (*game.unpack(model), batch, *self._noise(key, size))
        seed_globals(int(key))
        own = game.call(problem.metrics, *arguments) if problem.metrics else {}
        for name in own:
            _check_name("metric", name)
        means = {"objective": game.call(problem.loss, *arguments), **own}
        return {k: torch.as_tensor(v).detach().double().mean().item() for k, v in means.items()}


def _check_name(kind: str, name: str) -> None:
    if not re.fullmatch(r"\w[\w.-]*", name) or name in ("objective", "auc"):
        raise InputError(
            f"A {kind} cannot be named {name!r}: use letters, digits and _. "
            "The names objective and auc are taken."
        )
