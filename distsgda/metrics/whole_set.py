"""Metrics that are not means over a batch, such as F1: how they are told, and their values.

Every process of the S side makes the same calls, and the results are complete on rank 0.
"""

import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from distsgda import randomness
from distsgda._torch import pytree
from distsgda.data.shards import Indices
from distsgda.metrics.intervals import GROUPS, Floats
from distsgda.seeding import seed_globals

if TYPE_CHECKING:
    from distsgda.metrics.objectives import ObjectiveMeter, Piece

TOLERANCE = 1e-5
"""Relative. A metric may be computed in float32 whatever the run's dtype."""


class WholeSet:
    """Takes a problem's metrics over all the rows of S, or of the test set, as one batch."""

    def __init__(self, evaluation: "ObjectiveMeter", private: bool) -> None:
        self.evaluation, self.groups = evaluation, evaluation.groups
        self.is_scattered = private and self.groups.side.size > 1
        """Whether the rows lie in several processes, which they may not leave."""

    def not_means(self, models: Tensor, part: str, by_batch: Sequence[Floats]) -> list[str]:
        """The metrics whose value on two batches together is not the mean of their values.

        `by_batch` has each replicate's [batches, objective and metrics] values. Every evaluation
        asks anew, since a model that has learnt nothing can make any metric look like a mean.
        """
        names = self.evaluation.means[1:]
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
        if self.is_scattered:
            if self.groups.side.place == 0:
                warnings.warn(
                    f"The metric {', '.join(names)} is not a mean over the batch, so it needs all "
                    "rows in one process, and with one file a worker they stay apart. It is logged "
                    "as nan: return means, such as the shares of true and false positives, and "
                    "combine them afterwards, or train in one process.",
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
        for replicate, model in enumerate([] if self.is_scattered else models):
            arguments, rows = self._gathered(part, replicate)
            own = self._joined(torch.from_numpy(row_groups[rows]).to(models.device))
            present = own.unique().tolist()
            if self.groups.side.place > 0 or len(present) < 2:
                continue
            rests = (pytree.tree_map(lambda t, kept=own != g: t[kept], arguments) for g in present)
            without = np.array([self._on(model, rest, replicate, names) for rest in rests])
            found[:, replicate, present] = (1 - 1 / len(present)) * (without.mean(0) - without).T
        return dict(zip(names, found, strict=True))

    def _departs(self, model: Tensor, part: str, replicate: int, first: int, second: int) -> Any:
        evaluation = self.evaluation
        sample, names = evaluation.samples[part], evaluation.means[1:]
        batches = [piece for piece, _ in evaluation.batches(part, replicate)]
        pieces: list[Piece] = [batches[first], batches[second]]
        key, rows = pieces[0]
        if first == second and len(rows) >= 6:
            pieces = [(key, cut) for cut in np.split(rows, [len(rows) // 3])]

        def means(pieces: list["Piece"], attempt: int = 0) -> Floats:
            found = evaluation.batch_means(model, sample, pieces, names, attempt)
            return np.array([*found.values()])

        together, apart = means(pieces), np.array([means([piece]) for piece in pieces])
        with np.errstate(invalid="ignore"):
            error = abs(together - np.average(apart, 0, [len(rows) for _, rows in pieces]))
            error -= TOLERANCE * abs(apart).max(0)
            if (error > 0).any():  # A mean of random draws departs too, but so does a repeat of it.
                error -= 10 * np.ptp([means(pieces, attempt) for attempt in range(6)], axis=0)
        return (error > 0) | (np.isfinite(together) & np.isnan(apart).any(0))

    def _gathered(self, part: str, replicate: int) -> tuple[Any, Indices]:
        """The batch and the noise of all processes' rows, and which rows this process gave."""
        evaluation = self.evaluation
        pieces = [piece for piece, _ in evaluation.batches(part, replicate)]
        pieces = pieces or [(np.uint64(0), np.empty(0, np.int64))]
        arguments = evaluation.joined(evaluation.samples[part], pieces)
        return pytree.tree_map(self._joined, arguments), np.concatenate(
            [rows for _, rows in pieces]
        )

    def _joined(self, rows: Tensor) -> Tensor:
        if self.groups.side.size == 1:
            return rows
        sent = rows.contiguous().view(-1).view(torch.uint8)
        joined = self.groups.side.join_on_first(self.groups.measuring, sent)
        return joined.view(rows.dtype).view(-1, *rows.shape[1:])

    def _on(self, model: Tensor, arguments: Any, replicate: int, names: list[str]) -> list[float]:
        seed = self.evaluation.config.seed
        seed_globals(int(randomness.keys(seed, randomness.Stream.EVALUATION, replicate)[0]))
        batch, noise = arguments
        values = self.evaluation.values(model, batch, noise, names)
        return [value.double().mean().item() for value in values.values()]
