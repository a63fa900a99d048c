"""From a source to what one process keeps: its workers' part of S, S′ and the test rows."""

import numpy as np
from numpy.typing import NDArray

from distsgda import randomness
from distsgda.config import Config
from distsgda.data import partitions, synthetic
from distsgda.data.limits import require_memory
from distsgda.data.partitions import Assignment
from distsgda.data.shards import Sample, Shards
from distsgda.data.source import Source, Testing, Training
from distsgda.data.tables import materialise
from distsgda.randomness import Stream


def deal(source: Source, config: Config, held: range) -> Shards:
    """The shards of the workers in `held`, which are the same whoever else is in it."""
    workers = config.workers or len(held)
    train, test = source.train, source.test
    if not isinstance(train, Training):
        test = synthetic.draw_test(train, config, workers, held)
        train, assignment = synthetic.draw_shards(train, config, workers, held)
    elif train.owners:
        _check_size(config, len(held) * int(train.owners.sizes.max()), held)
        assignment = partitions.from_owners(train.owners, config, held)
    else:
        _check_size(config, len(held) * train.table.count // workers, held)
        assignment = partitions.from_pool(train, config, workers, held)

    rows, sizes, position, candidates = assignment
    replaced = np.take_along_axis(rows, position[..., None], axis=-1)[..., 0]
    perturbed = _chosen(config, workers, held) & (candidates[..., 0] != replaced)
    replacement = np.where(perturbed, candidates[..., 0], replaced)
    spares = candidates if config.perturb == "extreme" else candidates[..., :0]

    needed = np.zeros(train.table.count, bool)
    needed[rows] = needed[replacement] = needed[spares] = True
    kept, renumbered = np.flatnonzero(needed), np.cumsum(needed) - 1
    table = materialise(train.table.only(kept), source.slots)
    rows = renumbered[rows]
    present = np.arange(rows.shape[-1]) < sizes[..., None]
    weights = np.repeat(1 / (workers * sizes[:, 0]), sizes[:, 0])
    by_dataset = [rows[:, d][present[:, d]] for d in range(rows.shape[1])]
    clusters = None if train.clusters is None else train.clusters[kept]
    return Shards(
        table=table,
        origin=train.origin[kept],
        rows=rows,
        sizes=sizes,
        position=position,
        replacement=renumbered[replacement],
        spares=renumbered[spares],
        train=Sample(table, by_dataset, [weights] * len(by_dataset), sizes[:, 0], clusters),
        test=_test_sample(test, source.slots, workers, held) if test else None,
        perturbed=perturbed,
        positives=_positives(source, train, assignment, present),
        pool=int(train.owners.sizes.sum()) if train.owners else train.table.count,
    )


def _check_size(config: Config, places: int, held: range) -> None:
    if config.samples_per_worker:
        places = min(places, len(held) * config.samples_per_worker)
    require_memory(
        config.data,
        3 * 8 * places * config.replicates.datasets,
        f"Dealing {config.replicates.datasets:,} data constructions",
        "Lower replicates.datasets or samples_per_worker",
    )


def _chosen(config: Config, workers: int, held: range) -> NDArray[np.bool_]:
    """The shards that `perturb` asks to change."""
    datasets, worker = partitions.grid(config, held)
    if config.perturb == "single":
        keys = randomness.keys(config.seed, Stream.REPLACEMENT, datasets)
        return np.equal(worker, randomness.integers(keys, workers))
    return np.full((len(held), len(datasets)), config.perturb != "none")


def _positives(
    source: Source, train: Training, assignment: Assignment, present: NDArray[np.bool_]
) -> NDArray[np.int64] | None:
    if source.facts.positive_label is None or train.labels is None:
        return None
    positive = train.labels == source.facts.positive_label
    return np.sum(positive[assignment.rows] & present, axis=-1)


def _test_sample(test: Testing, slots: int, workers: int, held: range) -> Sample:
    if test.counts is None:
        edges = test.table.count * np.arange(held.start, held.stop + 1) // workers
    else:
        edges = np.cumsum([0, *test.counts])
    mine = np.arange(edges[0], edges[-1])
    table = materialise(test.table.only(mine), slots)
    clusters = None if test.clusters is None else test.clusters[mine]
    return Sample(table, [np.arange(len(mine))], [test.weights[mine]], np.diff(edges), clusters)
