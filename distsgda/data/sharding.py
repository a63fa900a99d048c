"""Making S and the neighbouring data S′, and keeping one process's part of them as tensors.

S′ is S with one row replaced in each shard that `perturb` selects. `partitions` picks the rows,
and `metrics.extreme` later searches the spare ones for `perturb=extreme`.
"""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from distsgda import randomness
from distsgda.config import Config
from distsgda.data import partitions, synthetic
from distsgda.data.checks import require_memory
from distsgda.data.partitions import Assignment
from distsgda.data.prefetching import LiveRows, Readers, StreamedRows
from distsgda.data.rows import Indices, Rows, Table, materialise
from distsgda.data.shards import Sample, Shards
from distsgda.data.source import Source, TestRows, TrainingRows
from distsgda.randomness import Stream

_LONG_ROW = 256
"""With a sparse row of more entries, only the batches of training are padded."""
_PADDED_ENTRY_BYTES = 40
_SHARD_BYTES = 256


def make_shards(source: Source, config: Config, held: range) -> Shards:
    """The shards of the workers in `held`, which are the same whoever else is in it."""
    workers = config.workers or len(held)
    train, test, validation = source.train, source.test, source.validation
    if not isinstance(train, TrainingRows):
        draw = train
        train, assignment = synthetic.draw_shards(draw, config, workers, held)
        test = synthetic.draw_test(draw, config, workers, held)
        if config.data.validation_fraction:
            validation = synthetic.draw_test(draw, config, workers, held, validation=True)
    elif train.owners:
        longest = int(train.owners.sizes.max())
        _check_size(config, longest, held, shuffled=longest)
        assignment = partitions.keep_given_partition(train.owners, config, held)
    else:
        _check_size(config, partitions.shard_size(config, train.table.count, workers), held)
        assignment = partitions.partition_rows(train, config, workers, held)

    rows, sizes, position, candidates = assignment
    replaced = np.take_along_axis(rows, position[..., None], axis=-1)[..., 0]
    perturbed = _perturbed_shards(config, workers, held) & (candidates[..., 0] != replaced)
    replacement = np.where(perturbed, candidates[..., 0], replaced)
    spares = candidates if config.perturb == "extreme" else candidates[..., :0]

    needed = np.zeros(train.table.count, bool)
    needed[rows] = needed[replacement] = needed[spares] = True
    kept, renumbered = np.flatnonzero(needed), np.cumsum(needed) - 1
    batch = rows.shape[-1] if config.batch_size == "full" else int(config.batch_size)
    own, readers = train.table.only(kept), Readers()
    table = _to_tensors(own, source, config, batch, readers)
    if train.is_live and not table.is_streamed:
        table = LiveRows(table.columns, table.count, source=own, readers=readers)
    _check_padding(table, train.origin[kept], config, len(held) * batch)
    rows = renumbered[rows]
    present = np.arange(rows.shape[-1]) < sizes[..., None]
    weights = np.repeat(1 / (workers * sizes[:, 0]), sizes[:, 0])
    by_dataset = [rows[:, d][present[:, d]] for d in range(rows.shape[1])]
    clusters = None if train.clusters is None else train.clusters[kept]
    held_out = [
        _test_sample(each, source, config, workers, held, readers) if each else None
        for each in (test, validation)
    ]
    return Shards(
        table=table,
        origin=train.origin[kept],
        rows=rows,
        sizes=sizes,
        position=position,
        replacement=renumbered[replacement],
        spares=renumbered[spares],
        train=Sample(table, by_dataset, [weights] * len(by_dataset), sizes[:, 0], clusters),
        test=held_out[0],
        perturbed=perturbed,
        positives=_positives(source, train, assignment, present),
        training_rows=int(train.owners.sizes.sum()) if train.owners else train.table.count,
        validation=held_out[1],
        readers=readers,
    )


def _to_tensors(table: Table, source: Source, config: Config, batch: int, readers: Readers) -> Rows:
    """The rows as tensors. Engines need one shape for all training batches, of `batch` rows."""
    if table.is_streamed:
        return StreamedRows.of(table, readers)
    require_memory(
        config.data,
        table.count * table.row_bytes(),
        f"Holding {table.count:,} rows",
        "Lower samples_per_worker or give fewer rows",
    )
    rows = materialise(table, source.slots)
    return replace(rows, most_padded=batch) if rows.slots > _LONG_ROW else rows


def _check_padding(table: Rows, origin: Indices, config: Config, rows: int) -> None:
    """Refuse training batches, of so many rows in all, that a long sparse row makes too large."""
    if table.most_padded is None:
        return
    column = table.sparse_columns[0]
    lengths = column.starts.diff()
    row = f"row {origin[int(lengths.argmax())]:,} (from 0)"
    row = row if lengths.max() == table.slots else "the longest row"
    require_memory(
        config.data,
        rows * table.slots * _PADDED_ENTRY_BYTES,
        f"Padding batches of {table.most_padded:,} rows to the {table.slots:,} values of {row}",
        "Lower batch_size or remove that row",
    )


def _check_size(config: Config, size: int, held: range, shuffled: int = 0) -> None:
    """Refuse index arrays too large for shards of `size` rows, picked among `shuffled`."""
    size = min(size, config.samples_per_worker or size)
    places = size + partitions.candidate_count(config, partitions.SPARES)
    require_memory(
        config.data,
        (len(held) * (3 * 8 * places + _SHARD_BYTES) + 4 * 8 * shuffled)
        * config.replicates.datasets,
        f"Partitioning {config.replicates.datasets:,} data constructions",
        "Lower replicates.datasets or samples_per_worker",
    )


def _perturbed_shards(config: Config, workers: int, held: range) -> NDArray[np.bool_]:
    """The shards that `perturb` asks to change."""
    datasets, worker = partitions.grid(config, held)
    if config.perturb == "single":
        keys = randomness.keys(config.seed, Stream.REPLACEMENT, datasets)
        return np.equal(worker, randomness.integers(keys, workers))
    return np.full((len(held), len(datasets)), config.perturb != "none")


def _positives(
    source: Source, train: TrainingRows, assignment: Assignment, present: NDArray[np.bool_]
) -> NDArray[np.int64] | None:
    if source.facts.positive_label is None or train.labels is None:
        return None
    positive = train.labels == source.facts.positive_label
    return np.sum(positive[assignment.rows] & present, axis=-1)


def _test_sample(
    test: TestRows, source: Source, config: Config, workers: int, held: range, readers: Readers
) -> Sample:
    if test.counts is None:
        edges = test.table.count * np.arange(held.start, held.stop + 1) // workers
    else:
        edges = np.cumsum([0, *test.counts])
    mine = np.arange(edges[0], edges[-1])
    table = _to_tensors(test.table.only(mine), source, config, 0, readers)
    clusters = None if test.clusters is None else test.clusters[mine]
    return Sample(table, [np.arange(len(mine))], [test.weights[mine]], np.diff(edges), clusters)
