"""The area under the ROC curve, of each replicate's model on rows spread over processes."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from distsgda.data.rows import Batch
from distsgda.data.shards import Indices, Sample
from distsgda.distributed.shadow_group import ProcessGroups
from distsgda.errors import raise_if_out_of_memory
from distsgda.metrics.batch_values import BatchValues
from distsgda.metrics.intervals import GROUPS, Floats

BINS = 2**14


class AucMeter:
    """Takes the AUC of a problem's scores."""

    def __init__(
        self, on_batches: BatchValues, groups: ProcessGroups, private: bool, trial: Batch
    ) -> None:
        functional = on_batches.functional
        self.functional, self.groups = functional, groups
        self.area = binned_area if private else exact_area
        self.area_contributions = binned_contributions if private else exact_contributions
        self._score(functional.start_model(), trial)
        self.stacked, self.sizes = on_batches.stacked, on_batches.sizes
        try:
            self.score_all(functional.start_model()[None], trial)
        except RuntimeError as error:  # The loss runs under vmap, but the scores need not.
            raise_if_out_of_memory(error)
            self.stacked, self.sizes = False, self.sizes.unstacked()

    def areas(self, models: Tensor, sample: Sample, seeds: int) -> Floats:
        """The AUC of each row of `models`, which is right on rank 0."""
        scored = self._by_replicate(models, sample, seeds)
        return np.array([self.area(self.groups, scores, labels) for scores, labels, _ in scored])

    def contributions(
        self, models: Tensor, sample: Sample, seeds: int, row_groups: Indices
    ) -> Floats:
        """[replicates, groups]: what each group of the table's rows adds to each area."""
        of_rows = self._for_exchange(torch.from_numpy(row_groups))
        found = [
            self.area_contributions(self.groups, scores, labels, of_rows[own])
            for scores, labels, own in self._by_replicate(models, sample, seeds)
        ]
        return np.array(found)

    def _by_replicate(
        self, models: Tensor, sample: Sample, seeds: int
    ) -> Iterator[tuple[Tensor, Tensor, Any]]:
        """Each model's scores on its own rows, which are positive, and their index in the table."""
        for replicates, taken in self.sizes.stacks(sample, len(models), seeds):
            chosen = models[replicates.start : replicates.stop]
            scores, positive = self._over(chosen, self.sizes.blocks(sample.table, taken))
            for replicate, row in zip(replicates, scores, strict=True):
                rows = sample.rows[replicate // seeds % len(sample.rows)]
                if taken is not None:
                    yield row, positive, rows
                elif len(rows) == sample.table.count:
                    yield row, positive, slice(None)
                else:
                    own = self._for_exchange(torch.tensor(rows))
                    yield row.index_select(0, own), positive.index_select(0, own), own

    def _over(self, models: Tensor, batches: Iterator[Batch]) -> tuple[Tensor, Tensor]:
        """Each model's score for every row, and which rows are positive."""
        found, labels = [models.new_empty(len(models), 0)], [models.new_empty(0)]
        for batch in batches:
            scores, positive = self.score_all(models, batch)
            found.append(scores.detach().flatten(1))
            labels.append(positive[0].flatten().to(models.dtype))
        return self._for_exchange(torch.cat(found, 1)), self._for_exchange(torch.cat(labels) > 0)

    def _for_exchange(self, tensor: Tensor) -> Tensor:
        """Scores are ranked on the CPU, so they leave a GPU all at once, unless NCCL sends them."""
        return tensor.to(self.functional.device if self.groups.side.is_nccl else "cpu")

    def score_all(self, models: Tensor, batch: Batch) -> Any:
        """Each model's scores and labels for a batch, as [models, rows]."""
        if self.stacked:
            with self.sizes.products():
                return torch.vmap(self._score, (0, None))(models, batch)
        each = (self._score(model, batch) for model in models)
        return [torch.stack(parts) for parts in zip(*each, strict=True)]

    def _score(self, model: Tensor, batch: Batch) -> Any:
        scores = self.functional.problem.scores
        assert scores is not None
        return self.functional.call(lambda x, _: scores(x, batch), *self.functional.unpack(model))


def area(positives: NDArray[np.floating], negatives: NDArray[np.floating]) -> float:
    """The chance that a positive outscores a negative; a tie counts half.

    One plain sort is some fifty times quicker than scikit-learn's `roc_auc_score`.
    """
    if not len(positives) or not len(negatives):
        return np.nan
    negatives, positives = np.sort(negatives), np.sort(positives)
    beaten = sum(negatives.searchsorted(positives, side).sum() for side in ("left", "right"))
    return float(beaten / (2 * len(positives) * len(negatives)))


def exact_area(groups: ProcessGroups, scores: Tensor, positive: Tensor) -> float:
    """The exact AUC, on rank 0, which is sent every row's score."""
    values, flags = scores.cpu().numpy(), positive.cpu().numpy()
    classes = (torch.from_numpy(values[mask]).to(scores.device) for mask in (flags, ~flags))
    joined = (groups.side.join_on_first(groups.measuring, part) for part in classes)
    return area(*(part.cpu().numpy() for part in joined))


def binned_area(groups: ProcessGroups, scores: Tensor, positive: Tensor) -> float:
    """The AUC from histograms, for rows that may not leave their process. A bin is a tie."""
    bins = _bins(groups, scores)
    counts = torch.stack([bins[mask].bincount(minlength=BINS) for mask in (positive, ~positive)])
    positives, negatives = groups.total(counts).double()
    beaten = positives @ (negatives.cumsum(0) - negatives / 2)
    return float(beaten / (positives.sum() * negatives.sum()))


def exact_contributions(
    groups: ProcessGroups, scores: Tensor, positive: Tensor, row_groups: Tensor
) -> Floats:
    """What each group of rows adds to the area, from DeLong's placement values. On rank 0."""
    values, cells = (
        groups.side.join_on_first(groups.measuring, each).cpu().numpy()
        for each in (scores, 2 * row_groups + positive)
    )
    order = values.argsort()
    values, cells = values.take(order), cells.take(order)
    is_positive = (cells & 1).astype(bool)
    positives, negatives = values[is_positive], values[~is_positive]
    if not len(positives) or not len(negatives):
        return np.full(GROUPS, np.nan)
    # Each row's pairs in which the positive wins, counted twice so that a tie can count once.
    ends = np.stack([negatives.searchsorted(positives, side) for side in ("left", "right")])
    passed = np.bincount(ends.ravel(), minlength=len(negatives) + 1).cumsum()[:-1]
    of_positives, of_negatives = ends.sum(0), ends.size - passed
    sums = [
        np.bincount(cells[mask] >> 1, wins - wins.mean(), GROUPS)
        for mask, wins in ((is_positive, of_positives), (~is_positive, of_negatives))
    ]
    return (sums[0] + sums[1]) / (2 * len(positives) * len(negatives))


def binned_contributions(
    groups: ProcessGroups, scores: Tensor, positive: Tensor, row_groups: Tensor
) -> Floats:
    """The same from histograms, for rows that may not leave their process."""

    def total(sums: NDArray[np.generic]) -> Floats:
        return groups.total(torch.from_numpy(sums).double()).numpy()

    places = (_bins(groups, scores) + BINS * positive).cpu().numpy()
    counts = total(np.bincount(places, minlength=2 * BINS)).reshape(2, BINS)
    with np.errstate(invalid="ignore", divide="ignore"):
        sizes = counts.sum(1, keepdims=True)
        below = (counts.cumsum(1) - counts / 2) / sizes
        area = counts[1] @ below[0] / sizes[1]
        shares = (np.stack([1 - below[1], below[0]]) - area) / sizes
    return total(np.bincount(row_groups.cpu().numpy(), shares.ravel()[places], GROUPS))


def _bins(groups: ProcessGroups, scores: Tensor) -> Tensor:
    ends = scores.new_zeros(groups.side.size, 2)
    if len(scores):
        ends[groups.side.place] = torch.stack(scores.aminmax())
    ends = groups.total(ends)
    low, high = min(float(ends.min()), 0.0), max(float(ends.max()), 0.0)
    return ((scores - low) * (BINS / ((high - low) or 1))).long().clamp(0, BINS - 1)
