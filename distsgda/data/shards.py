"""`Shards`: what one process keeps of S, the neighbouring data S′ and the test rows."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray

from distsgda._torch import pytree
from distsgda.data.prefetching import LiveRows, Readers
from distsgda.data.rows import PADDED_ENTRIES, Batch, Indices, Rows, take


@dataclass(frozen=True)
class Sample:
    """This process's part of a weighted set of rows, such as S or the test set.

    Over all the processes of one side, the weights of each data construction sum to 1.
    """

    table: Rows
    rows: list[Indices]
    """For each data construction, rows of `table`. One entry serves all constructions."""
    weights: list[NDArray[np.float64]]
    counts: Indices
    """The rows come worker by worker, and each worker held has this many."""
    clusters: Indices | None = None
    """For each row of `table`, the code of its `data.group`, if rows come in groups."""

    def by_worker(self, dataset: int) -> Iterator[tuple[Indices, NDArray[np.float64]]]:
        """Each held worker's rows, with their weights."""
        dataset %= len(self.rows)
        cuts = np.cumsum(self.counts[:-1])
        rows, weights = np.split(self.rows[dataset], cuts), np.split(self.weights[dataset], cuts)
        return zip(rows, weights, strict=True)

    def batches(self, dataset: int, size: int = 4096) -> Iterator[tuple[Batch, float]]:
        """Batches with weights, such that Σ weight · (mean over the batch) is the weighted mean."""
        dataset %= len(self.rows)
        rows, weights = self.rows[dataset], self.weights[dataset]
        for weight in np.unique(weights):
            alike = torch.from_numpy(rows[weights == weight])
            for index in alike.split(self.table.at_once(size)):
                yield self.table.take(index), float(weight) * len(index)


@dataclass(frozen=True)
class Shards:
    """The shards of S and S′ that one process's workers hold, as indices into a table of rows.

    Index arrays have the shape [this process's workers, data constructions, …].
    """

    table: Rows
    """Only the rows that these workers hold or may get as a replacement."""
    origin: Indices
    """For each row of `table`, its row in the training data (or its worker's own), from 0."""
    rows: Indices
    """S: rows of `table`. A shard shorter than the longest of any process repeats its first row."""
    sizes: Indices
    position: Indices
    """The place in each shard at which S′ may differ."""
    replacement: Indices
    """The row of `table` that S′ has there: S's own row in a shard that is not perturbed."""
    spares: Indices
    """Rows of `table` that no shard holds, among which `perturb=extreme` searches."""
    train: Sample
    """S, with every worker weighing the same."""
    test: Sample | None
    perturbed: NDArray[np.bool_]
    """Whether S′ replaces a row of the shard."""
    positives: Indices | None
    """The positive rows in each shard of S, where the labels are binary."""
    training_rows: int = 0
    """How many training rows all the workers' shards were drawn from."""
    validation: Sample | None = None
    """Rows like the test rows, from `validation_data` or `data.validation_fraction`."""
    readers: Readers = field(default_factory=Readers)
    """The processes that read any live or streamed rows."""

    @property
    def is_live(self) -> bool:
        """Whether training reads its rows anew at each use."""
        return isinstance(self.table, LiveRows)

    def to(self, device: torch.device) -> "Shards":
        """The same shards, with their rows on a device."""
        table = self.table.to(device)
        test, validation = (
            sample and replace(sample, table=sample.table.to(device))
            for sample in (self.test, self.validation)
        )
        train = replace(self.train, table=table)
        return replace(self, table=table, train=train, test=test, validation=validation)

    @property
    def replaced(self) -> Indices:
        """The row of `table` that S has at `position`."""
        return np.take_along_axis(self.rows, self.position[..., None], axis=-1)[..., 0]

    @property
    def differs(self) -> NDArray[np.bool_]:
        """Whether the replacement's content differs from the row that it replaces: rows repeat."""
        pairs = torch.from_numpy(np.stack([self.replaced.ravel(), self.replacement.ravel()]))
        found, table = [], self.table
        padded = table.take if table.is_streamed else partial(take, table.columns)
        at_once = table.at_once(max(1, PADDED_ENTRIES // max(1024, table.slots)))
        for some in pairs.split(at_once, dim=1):
            old, new = (pytree.tree_leaves(padded(rows)) for rows in some)
            unequal = [(a != b).reshape(len(a), -1) for a, b in zip(old, new, strict=True)]
            found.append(torch.cat(unequal, dim=1).any(dim=1))
        return torch.cat(found).cpu().numpy().reshape(self.position.shape)
