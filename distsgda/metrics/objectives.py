"""The objective, AUC and a problem's own metrics, at the worker average, on S and on test rows.

Every process of the S side evaluates its own rows, in step with the others.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from distsgda import randomness
from distsgda.config import Config
from distsgda.data.rows import Batch
from distsgda.data.shards import Indices, Sample, Shards
from distsgda.distributed.shadow_group import ProcessGroups
from distsgda.errors import InputError
from distsgda.metrics.auc import Ranking
from distsgda.metrics.risks import Risks, has_closed_forms
from distsgda.metrics.whole_set import WholeSet
from distsgda.problems.functional import FunctionalProblem
from distsgda.products import QuickLayers
from distsgda.randomness import Stream
from distsgda.seeding import seed_globals

Figures = dict[str, NDArray[np.float64]]
"""Metrics by name, with one value for each replicate."""
Piece = tuple[np.uint64, Indices]
"""Some rows of a sample's table, after the key of their noise."""

ROWS_AT_ONCE = 512


class ObjectiveMeter:
    """Takes the objective, AUC and the problem's metrics on S and on the test rows."""

    def __init__(
        self,
        config: Config,
        functional: FunctionalProblem,
        shards: Shards,
        groups: ProcessGroups,
        private: bool,
        stacked: bool,
    ) -> None:
        """`stacked`: the problem is known to run under vmap."""
        self.config, self.functional, self.groups = config, functional, groups
        self._products = nullcontext if stacked else QuickLayers
        self.samples = {"train": shards.train} | ({"test": shards.test} if shards.test else {})
        self.whole_set, some = WholeSet(self, private), shards.rows[0, 0, :2]
        # A first call names the problem's metrics, and shows a fault in them before training.
        with functional.evaluating():
            batch, start = shards.table.take(torch.from_numpy(some)), functional.start_model()
            self.means = [*self.batch_means(start, shards.train, [(np.uint64(0), some)])]
            self.ranking = functional.problem.scores and Ranking(
                functional, groups, private, stacked, batch
            )
        self.needs_rows = len(self.means) > 1 or not has_closed_forms(config, functional)
        """Closed forms give the objective, so only a problem's own metrics need a pass then."""
        kinds = self.means + (["auc"] if functional.problem.scores else [])
        self.names = [f"{kind}/{part}" for kind in kinds for part in self.samples]
        if shards.test:
            self.names += [f"gap/{kind}" for kind in ("objective", "auc") if kind in kinds]

    def at(self, models: Tensor) -> Risks:
        """`models` has a row for each replicate. The figures are complete on rank 0."""
        found = Risks()
        figures = found.each
        with self.functional.evaluating():
            for part, sample in self.samples.items():
                if self.needs_rows:
                    means, found.not_means[part] = self._means(models, part)
                    figures |= {f"{name}/{part}": values for name, values in means.items()}
                if self.ranking:
                    seeds = self.config.replicates.seeds
                    figures[f"auc/{part}"] = self.ranking.areas(models, sample, seeds)
        if "objective/test" in figures:
            figures["gap/objective"] = figures["objective/test"] - figures["objective/train"]
        if "gap/auc" in self.names:
            figures["gap/auc"] = figures["auc/train"] - figures["auc/test"]
        return found

    def pictures(self, model: Tensor) -> dict[str, Tensor]:
        draw = self.functional.problem.pictures
        if draw is None:
            return {}
        seed_globals(self.config.seed)
        with self.functional.evaluating():
            pictures = dict(self.functional.call(draw, *self.functional.unpack(model)))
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
        if self.functional.problem.noise is None:
            yield from (((batch,), weight) for batch, weight in sample.batches(dataset))
            return
        replicate = dataset * self.config.replicates.seeds
        for piece, weight in self.batches(part, replicate):
            batch, noise = self.joined(sample, [piece])
            yield (batch, *noise), weight

    def _noise(self, key: np.uint64, size: int) -> list[Tensor]:
        functional, noise = self.functional, self.functional.problem.noise
        if noise is None:
            return []
        keys = randomness.fold(np.array([key]), np.arange(size))
        return [noise.draw(keys, functional.dtype).to(functional.device)]

    def _means(self, models: Tensor, part: str) -> tuple[Figures, list[str]]:
        """The objective and the metrics, and which of the metrics turned out not to be means."""
        sums, by_batch = np.zeros((len(self.means), len(models))), []
        for replicate, model in enumerate(models):
            found = []
            for piece, weight in self.batches(part, replicate):
                found.append(
                    [*self.batch_means(model, self.samples[part], [piece], self.means).values()]
                )
                with np.errstate(all="ignore"):
                    sums[:, replicate] += weight * np.array(found[-1])
            by_batch.append(np.array(found))
        totals = self.groups.total(torch.from_numpy(sums)).numpy()
        figures = dict(zip(self.means, totals, strict=True))
        if not_means := self.whole_set.not_means(models, part, by_batch):
            figures |= self.whole_set.values(models, part, not_means)
        return figures, not_means

    def batches(self, part: str, replicate: int) -> Iterator[tuple[Piece, float]]:
        """This process's batches, with their weights.

        A batch never spans two workers, so neither it nor its noise depends on the layout.
        """
        dataset = replicate // self.config.replicates.seeds
        shards = zip(self.groups.layout.held, self.samples[part].by_worker(dataset), strict=True)
        for worker, (rows, weights) in shards:
            pieces = np.array_split(np.arange(len(rows)), -(-len(rows) // ROWS_AT_ONCE) or 1)
            coordinates = part == "test", replicate, worker, np.arange(len(pieces))
            keys = randomness.keys(self.config.seed, Stream.EVALUATION, *coordinates)
            for key, piece in zip(keys, pieces, strict=True):
                if len(piece):
                    yield (key, rows[piece]), float(weights[piece].sum())

    def joined(self, sample: Sample, pieces: Sequence[Piece]) -> tuple[Batch, list[Tensor]]:
        """The pieces as one batch, and a list that holds its noise if the problem has any."""
        batch = sample.table.take(torch.from_numpy(np.concatenate([rows for _, rows in pieces])))
        noises = zip(*(self._noise(key, len(rows)) for key, rows in pieces), strict=True)
        return batch, [torch.cat(noise) for noise in noises]

    def batch_means(
        self,
        model: Tensor,
        sample: Sample,
        pieces: Sequence[Piece],
        names: Sequence[str] | None = None,
        attempt: int = 0,
    ) -> dict[str, float]:
        """`values` on the pieces as one batch. Each `attempt` seeds the generators differently."""
        arguments = self.joined(sample, pieces)
        seed_globals(int(pieces[0][0]) ^ attempt)
        with self._products():
            values = self.values(model, *arguments, names)
        return {name: value.double().mean().item() for name, value in values.items()}

    def values(
        self, model: Tensor, batch: Batch, noise: list[Tensor], names: Sequence[str] | None
    ) -> dict[str, Tensor]:
        """The objective and the problem's metrics on a batch: all of them, or those named."""
        functional, problem = self.functional, self.functional.problem
        arguments: tuple[Any, ...] = (*functional.unpack(model), batch, *noise)
        found = {}
        if problem.metrics and names != ["objective"]:
            found = dict(functional.call(problem.metrics, *arguments))
        for name in found:
            _check_name("metric", name)
        if names is None or "objective" in names:
            found = {"objective": functional.call(problem.loss, *arguments), **found}
        return {name: torch.as_tensor(found[name]).detach() for name in names or found}


def _check_name(kind: str, name: str) -> None:
    if not re.fullmatch(r"\w[\w.-]*", name) or name in ("objective", "auc"):
        raise InputError(
            f"A {kind} cannot be named {name!r}: use letters, digits and _. "
            "The names objective and auc are taken."
        )
