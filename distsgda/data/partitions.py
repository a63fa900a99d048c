"""Partitioning the training rows among the workers, and picking their replacements for S′.

Nothing here depends on the process that asks. `sharding` applies the result.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from distsgda import randomness
from distsgda.config import Config
from distsgda.config.schema import FROM_PYTHON
from distsgda.data.rows import NO_ROWS, Indices
from distsgda.data.source import GivenPartition, TrainingRows
from distsgda.errors import InputError
from distsgda.randomness import Stream

SPARES = 32
"""The most rows a worker among which `perturb=extreme` searches for its replacement."""
BY_LABEL = ("dirichlet", "sorted")
_MOST_CLASSES = 1000


class Assignment(NamedTuple):
    """Each shard's rows and possible replacements, as [held workers, data constructions, …]."""

    rows: Indices
    sizes: Indices
    position: Indices
    candidates: Indices
    """Rows that may go at `position` in S′. The first is the replacement."""


def partition_rows(train: TrainingRows, config: Config, workers: int, held: range) -> Assignment:
    """Partition one table into equal shards, in the way that `data.partition` names."""
    size = shard_size(config, train.table.count, workers)
    classes = _classes(train.labels, config.data.partition)
    left = train.table.count - workers * size
    # Workers share candidates only if there are too few to go round.
    stride = workers if left >= SPARES * workers else 1
    places = (np.array(held)[:, None] + stride * np.arange(candidate_count(config, left))) % left

    rows = np.empty((len(held), config.replicates.datasets, size), np.int64)
    candidates = np.empty((*rows.shape[:2], places.shape[1]), np.int64)
    for dataset in range(config.replicates.datasets):
        rng = randomness.generator(config.seed, Stream.SHARDS, dataset)
        order = rng.permutation(train.table.count)
        shards, unheld = _split(order, workers, size, classes, config, rng)
        rows[:, dataset] = shards[held.start : held.stop]
        candidates[:, dataset] = unheld[places]

    sizes = np.full(rows.shape[:2], size)
    if config.data.partition == "contiguous":
        return Assignment(rows, sizes, _positions(config, held, sizes), candidates)
    # In a shuffled shard the first place is as random as any, and it exists for every n.
    return Assignment(rows, sizes, np.zeros_like(sizes), candidates)


def keep_given_partition(owners: GivenPartition, config: Config, held: range) -> Assignment:
    """Each worker's shard and replacement out of its own rows, which keep their order."""
    all_sizes = _owned_sizes(owners, config)
    datasets = np.arange(config.replicates.datasets)[:, None]
    sizes = np.repeat(all_sizes[held.start : held.stop, None], len(datasets), axis=1)
    position = _positions(config, held, sizes)
    rows = np.empty((*sizes.shape, all_sizes.max()), np.int64)
    count = candidate_count(config, max(1, (owners.sizes - all_sizes).max()))
    candidates = np.empty((*sizes.shape, count), np.int64)

    for local, worker in enumerate(held):
        own, size = owners.rows[worker], all_sizes[worker]
        keys = randomness.keys(config.seed, Stream.SHARDS, datasets, worker, np.arange(len(own)))
        shuffled = own[np.argsort(keys, axis=1)]
        rows[local, :, :size] = np.sort(shuffled[:, :size], axis=1)
        rows[local, :, size:] = rows[local, :, :1]
        if worker in owners.changes:
            position[local], candidates[local] = owners.changes[worker]
        elif size < len(own):
            candidates[local] = shuffled[:, -1 - np.arange(count) % (len(own) - size)]
        else:
            candidates[local] = own[position[local], None]
    return Assignment(rows, sizes, position, candidates)


def candidate_count(config: Config, available: int) -> int:
    """How many possible replacements each shard gets: one, or more for `perturb=extreme`."""
    return min(SPARES if config.perturb == "extreme" else 1, available)


def grid(config: Config, held: range) -> tuple[Indices, Indices]:
    """Data constructions and workers, as coordinates that broadcast to [workers, constructions]."""
    return np.arange(config.replicates.datasets), np.array(held)[:, None]


def shard_size(config: Config, count: int, workers: int) -> int:
    """n: `samples_per_worker`, or the most that leaves each worker a replacement."""
    most = count // workers - 1
    if most < 1:
        raise InputError(
            f"workers={workers} is too many for {count:,} training rows, since each needs a row "
            f"and a replacement. Use at most {count // 2:,}."
        )
    if (config.samples_per_worker or 0) > most:
        raise InputError(
            f"samples_per_worker={config.samples_per_worker} is more than the data has: "
            f"{count:,} training rows give {workers} workers at most {most:,} each, beside one "
            "replacement each. Lower samples_per_worker or workers."
        )
    return config.samples_per_worker or most


def _positions(config: Config, held: range, sizes: Indices) -> Indices:
    keys = randomness.keys(config.seed, Stream.REPLACEMENT, *grid(config, held))
    return randomness.integers(keys, sizes)


def _classes(labels: NDArray[Any] | None, partition: str) -> Indices:
    if partition not in BY_LABEL:
        return NO_ROWS
    if labels is None:
        raise InputError(
            f"data.partition={partition} needs labels: give the data as (features, labels)."
        )
    values, classes = np.unique(labels, return_inverse=True)
    if partition == "dirichlet" and len(values) > _MOST_CLASSES:
        raise InputError(
            f"data.partition=dirichlet needs classes, and the labels take {len(values):,} values. "
            "Use data.partition=sorted."
        )
    return classes


def _split(
    order: Indices,
    workers: int,
    size: int,
    classes: Indices,
    config: Config,
    rng: np.random.Generator,
) -> tuple[Indices, Indices]:
    """Every worker's shard, and the other rows, which start with each worker's replacement."""
    total = workers * size
    if config.data.partition == "iid":
        # Round-robin, with replacements from the end, so that a larger n only extends each shard.
        return order[:total].reshape(size, workers).T, order[total:][::-1]
    if config.data.partition == "contiguous":
        return np.arange(total).reshape(workers, size), order[order >= total]

    # Only the partition is skewed. All shards together stay a fair sample, like the test rows.
    used, others = np.split(order, [total + workers])
    used = used[np.argsort(classes[used], kind="stable")]
    if config.data.partition == "dirichlet":
        used = used[_skewed(np.bincount(classes[used]), workers, config.data.alpha, rng)]
    owned = rng.permuted(used.reshape(workers, size + 1), axis=1)
    return owned[:, :size], np.concatenate([owned[:, size], others])


def _skewed(counts: Indices, workers: int, alpha: float, rng: np.random.Generator) -> Indices:
    """An order of rows sorted by class, whose equal runs have Dirichlet class proportions."""
    counts = counts[counts > 0]
    total = int(counts.sum())
    wanted = rng.multinomial(total // workers, _class_mixes(counts / total, workers, alpha, rng))
    requested = np.repeat(np.tile(np.arange(len(counts)), workers), wanted.ravel())

    # Places get rows of their class in random order; when it runs out, they take what is left.
    places = rng.permutation(total)
    places = places[np.argsort(requested[places], kind="stable")]
    requested, demand = requested[places], wanted.sum(axis=0)
    rank = np.arange(total) - (np.cumsum(demand) - demand)[requested]
    available = rank < counts[requested]
    taken = ((np.cumsum(counts) - counts)[requested] + rank)[available]
    order = np.empty(total, np.int64)
    order[places[available]] = taken
    order[places[~available]] = rng.permutation(np.delete(np.arange(total), taken))
    return order


def _class_mixes(
    shares: NDArray[np.float64], workers: int, alpha: float, rng: np.random.Generator
) -> NDArray[np.float64]:
    """Dirichlet draws, with each class reweighted until the workers' mean mix is `shares`."""
    shape = (len(shares), workers)
    # The logarithm of Gamma(alpha) draws, which themselves underflow for a small alpha.
    logits = np.log(rng.gamma(alpha + 1, size=shape)) - rng.exponential(size=shape) / alpha
    # Sinkhorn scaling. Cooling from a smoothed problem keeps it quick when alpha is small.
    for temperature in np.geomspace(max(1, 1 / alpha), 1, 100):
        mix = np.exp((logits - logits.max(axis=0)) / temperature)
        mix /= mix.sum(axis=0)
        logits += temperature * np.log(shares / mix.mean(axis=1))[:, None]
    return mix.T


def _owned_sizes(owners: GivenPartition, config: Config) -> Indices:
    wanted, most = config.samples_per_worker, owners.sizes - owners.hold_back
    if most.min() < (wanted or 1):
        remedy = "Lower samples_per_worker" if most.min() > 0 else "Merge it with another"
        if most.min() == 0 and config.data.name == FROM_PYTHON:
            remedy += ", or set perturb=none to use the shards whole"
        spare = " and a replacement" if owners.hold_back else ""
        raise InputError(
            f"Worker {most.argmin()} has {owners.sizes.min():,} training rows, too few for a shard "
            f"of {wanted or 1:,}{spare}. {remedy}."
        )
    return most if wanted is None else np.full_like(most, wanted)
