"""The objective, AUC and a problem's own metrics at the worker average, on each part of the data.

Every process of the S side evaluates its own rows, in step with the others, and the results
are complete on rank 0.
"""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distsgda import randomness
from distsgda._torch import pytree
from distsgda.config import Config
from distsgda.data.shards import Indices, Shards
from distsgda.distributed.shadow_group import ProcessGroups
from distsgda.errors import InputError
from distsgda.metrics.auc import AucMeter
from distsgda.metrics.batch_values import BatchValues, Piece, check_name
from distsgda.metrics.intervals import GROUPS, Floats
from distsgda.metrics.risks import Measurements, has_closed_forms
from distsgda.problems.functional import FunctionalProblem
from distsgda.randomness import Stream
from distsgda.seeding import seed_globals

Figures = dict[str, Floats]
"""Metrics by name, with one value for each replicate."""

PARTS = ("train", "test", "validation")
"""Named as in `Shards`. A part's place here keys its noise."""
ROWS_AT_ONCE = 512
TOLERANCE = 1e-5
"""Relative. A metric may be computed in float32 whatever the run's dtype."""


class ObjectiveMeter:
    """Takes the objective, AUC and the problem's metrics on S, test and validation rows."""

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
        self.on_batches = BatchValues(functional, shards, config.replicates.count, stacked)
        self.samples = {part: sample for part in PARTS if (sample := getattr(shards, part))}
        self.whole_set, some = WholeSetMetrics(self, private), shards.rows[0, 0, :2]
        # A first call names the problem's metrics, and shows a fault in them before training.
        with functional.evaluating():
            batch, noise = self.on_batches.joined(shards.table, [(np.uint64(0), some)])
            seed_globals(0)
            self.means = [*self.on_batches.values(functional.start_model(), batch, noise, None)]
            self.ranking = functional.problem.scores and AucMeter(
                self.on_batches, groups, private, shards.table.take(torch.from_numpy(some))
            )
        self.needs_rows = len(self.means) > 1 or not has_closed_forms(config, functional)
        """Closed forms give the objective, so only a problem's own metrics need a pass then."""
        kinds = self.means + (["auc"] if functional.problem.scores else [])
        self.names = [f"{kind}/{part}" for kind in kinds for part in self.samples]
        if shards.test:
            self.names += [f"gap/{kind}" for kind in ("objective", "auc") if kind in kinds]

    def at(self, models: Tensor) -> Measurements:
        """The figures of `models`, which has a row for each replicate."""
        found = Measurements()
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
            check_name("picture", name)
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
            batch, noise = self.on_batches.joined(sample.table, [piece])
            yield (batch, *noise), weight

    def _means(self, models: Tensor, part: str) -> tuple[Figures, list[str]]:
        """The objective and the metrics, and which of the metrics turned out not to be means."""
        weighted = [self.batches(part, replicate) for replicate in range(len(models))]
        batches = [(index, piece) for index, own in enumerate(weighted) for piece, _ in own]
        table, stacked = self.samples[part].table, self.on_batches.stacked
        found = self.on_batches.means_of_each(models, table, batches, self.means, stacked)
        by_batch = np.split(found, np.cumsum([len(own) for own in weighted[:-1]], dtype=int))
        sums = np.zeros((len(self.means), len(models)))
        with np.errstate(all="ignore"):
            for replicate, (own, values) in enumerate(zip(weighted, by_batch, strict=True)):
                for (_, weight), means in zip(own, values, strict=True):
                    sums[:, replicate] += weight * means
        totals = self.groups.total(torch.from_numpy(sums)).numpy()
        figures = dict(zip(self.means, totals, strict=True))
        if not_means := self.whole_set.not_means(models, part, by_batch):
            figures |= self.whole_set.values(models, part, not_means)
        return figures, not_means

    def batches(self, part: str, replicate: int) -> list[tuple[Piece, float]]:
        """This process's batches, with their weights.

        A batch never spans two workers, so neither it nor its noise depends on the layout.
        """
        dataset = replicate // self.config.replicates.seeds
        shards = zip(self.groups.layout.held, self.samples[part].by_worker(dataset), strict=True)
        at_once, found = self.samples[part].table.at_once(ROWS_AT_ONCE), []
        for worker, (rows, weights) in shards:
            pieces = np.array_split(np.arange(len(rows)), -(-len(rows) // at_once) or 1)
            for place, piece in enumerate(pieces if len(rows) else ()):
                found.append((worker, place, rows[piece], float(weights[piece].sum())))
        workers, places = ([each[column] for each in found] for column in (0, 1))
        coordinates = PARTS.index(part), replicate, workers, places
        keys = randomness.keys(self.config.seed, Stream.EVALUATION, *coordinates)
        return [((key, rows), weight) for key, (*_, rows, weight) in zip(keys, found, strict=True)]


class WholeSetMetrics:
    """Finds the metrics that are not means, such as F1, and takes them over all rows at once."""

    def __init__(self, meter: ObjectiveMeter, private: bool) -> None:
        self.meter, self.groups = meter, meter.groups
        self.is_scattered = private and self.groups.side.size > 1
        """Whether the rows lie in several processes, which they may not leave."""

    def not_means(self, models: Tensor, part: str, by_batch: Sequence[Floats]) -> list[str]:
        """The metrics whose value on two batches together is not the mean of their values.

        `by_batch` has each replicate's [batches, objective and metrics] values. Every evaluation
        asks anew, since a model that has learnt nothing can make any metric look like a mean.
        """
        names = self.meter.means[1:]
        if not names:
            return []
        votes, tried = torch.zeros(len(names)), dict[tuple[int, int, int], Any]()
        for index in range(len(names) if len(by_batch[0]) else 0):
            values = np.array(by_batch)[..., 1 + index]
            # The batches that differ most show a departure best.
            with np.errstate(invalid="ignore"):
                replicate = int(np.ptp(values, axis=1).argmax())
            trial = replicate, int(values[replicate].argmin()), int(values[replicate].argmax())
            if trial not in tried:
                tried[trial] = self._departs(models[replicate], part, *trial)
            undefined = np.isnan(values).any() and bool(models.isfinite().all())
            votes[index] = float(undefined or tried[trial][index])
        return [name for name, vote in zip(names, self.groups.total(votes), strict=True) if vote]

    def values(self, models: Tensor, part: str, names: list[str]) -> Mapping[str, Floats]:
        """Each metric's value for each replicate."""
        found = np.full((len(names), len(models)), np.nan)
        if obstacle := self._obstacle(part):
            if self.groups.side.place == 0:
                warnings.warn(
                    f"The metric {', '.join(names)} is not a mean over the batch, so it needs all "
                    f"{obstacle}. It is logged as nan: return means, such as the shares of true "
                    "and false positives, and combine them afterwards"
                    f"{', or train in one process' * self.is_scattered}.",
                    stacklevel=1,
                )
        else:
            for replicate, model in enumerate(models):
                arguments, _ = self._gathered(part, replicate)
                if self.groups.side.place == 0:
                    found[:, replicate] = self._on(model, arguments, replicate, names)
        return dict(zip(names, found, strict=True))

    def contributions(
        self, models: Tensor, part: str, names: list[str], row_groups: Indices
    ) -> dict[str, Floats]:
        """[replicates, GROUPS] for each metric, by the jackknife that leaves out one group."""
        found = np.zeros((len(names), len(models), GROUPS))
        for replicate, model in enumerate([] if self._obstacle(part) else models):
            arguments, rows = self._gathered(part, replicate)
            own = self._joined(torch.from_numpy(row_groups[rows]).to(models.device))
            present = own.unique().tolist()
            if self.groups.side.place > 0 or len(present) < 2:
                continue
            rests = (pytree.tree_map(lambda t, kept=own != g: t[kept], arguments) for g in present)
            without = np.array([self._on(model, rest, replicate, names) for rest in rests])
            found[:, replicate, present] = (1 - 1 / len(present)) * (without.mean(0) - without).T
        return dict(zip(names, found, strict=True))

    def _obstacle(self, part: str) -> str | None:
        """Why the rows cannot make one batch, if they cannot."""
        if self.is_scattered:
            return "rows in one process, and with one file a worker they stay apart"
        is_streamed = self.meter.samples[part].table.is_streamed
        return f"{part} rows at once, and they are too many to hold" if is_streamed else None

    def _departs(self, model: Tensor, part: str, replicate: int, first: int, second: int) -> Any:
        meter = self.meter
        sample, names = meter.samples[part], meter.means[1:]
        batches = [piece for piece, _ in meter.batches(part, replicate)]
        pieces: list[Piece] = [batches[first], batches[second]]
        key, rows = pieces[0]
        if first == second and len(rows) >= 6:
            pieces = [(key, cut) for cut in np.split(rows, [len(rows) // 3])]

        def means(pieces: list[Piece], attempt: int = 0) -> Floats:
            return meter.on_batches.means(model, sample.table, pieces, names, attempt).cpu().numpy()

        together, apart = means(pieces), np.array([means([piece]) for piece in pieces])
        with np.errstate(invalid="ignore"):
            error = abs(together - np.average(apart, 0, [len(rows) for _, rows in pieces]))
            error -= TOLERANCE * abs(apart).max(0)
            if (error > 0).any():  # A mean of random draws departs too, but so does a repeat of it.
                error -= 10 * np.ptp([means(pieces, attempt) for attempt in range(6)], axis=0)
        return (error > 0) | (np.isfinite(together) & np.isnan(apart).any(0))

    def _gathered(self, part: str, replicate: int) -> tuple[Any, Indices]:
        """The batch and the noise of all processes' rows, and which rows this process gave."""
        meter = self.meter
        pieces = [piece for piece, _ in meter.batches(part, replicate)]
        pieces = pieces or [(np.uint64(0), np.empty(0, np.int64))]
        arguments = meter.on_batches.joined(meter.samples[part].table, pieces)
        own = np.concatenate([rows for _, rows in pieces])
        return pytree.tree_map(self._joined, arguments), own

    def _joined(self, rows: Tensor) -> Tensor:
        if self.groups.side.size == 1:
            return rows
        sent = rows.contiguous().view(-1).view(torch.uint8)
        joined = self.groups.side.join_on_first(self.groups.measuring, sent)
        return joined.view(rows.dtype).view(-1, *rows.shape[1:])

    def _on(self, model: Tensor, arguments: Any, replicate: int, names: list[str]) -> list[float]:
        seed = self.meter.config.seed
        seed_globals(int(randomness.keys(seed, Stream.EVALUATION, replicate)[0]))
        batch, noise = arguments
        values = self.meter.on_batches.values(model, batch, noise, names)
        return [value.double().mean().item() for value in values.values()]
