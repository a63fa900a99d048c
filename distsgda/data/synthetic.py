"""Synthetic data, which a problem draws from a generator keyed by data construction and worker."""

import math
from enum import IntEnum
from typing import Any

import numpy as np

from distsgda import randomness
from distsgda._torch import pytree
from distsgda.config import Config
from distsgda.data import python_objects
from distsgda.data.checks import require_memory
from distsgda.data.facts import DataFacts
from distsgda.data.partitions import SPARES, Assignment, candidate_count, grid
from distsgda.data.rows import concatenate, digest, table_of
from distsgda.data.source import Draw, Source, TestRows, TrainingRows
from distsgda.errors import InputError
from distsgda.randomness import Stream

_DEFAULT_SIZE = 100
_TEST_ROWS = 2048


def source_from_draw(draw: Draw, config: Config, workers: int) -> Source:
    """A source with no rows yet. A few of the first and last worker's make its fingerprint."""
    probe = [_call(draw, np.uint64(0), worker, 4) for worker in (0, workers - 1)]
    size = config.samples_per_worker or _DEFAULT_SIZE
    features, _ = python_objects.features_and_labels(probe[0])
    return Source(
        DataFacts(features=None if features is None else features.shape[1]),
        digest(pytree.tree_leaves(probe)),
        f"synthetic: {size:,} rows a worker",
        draw,
    )


def draw_shards(
    draw: Draw, config: Config, workers: int, held: range
) -> tuple[TrainingRows, Assignment]:
    """The rows of the held workers, and their assignment to shards and replacements."""
    size, datasets = config.samples_per_worker or _DEFAULT_SIZE, config.replicates.datasets
    extra, cells = candidate_count(config, SPARES) - 1, len(held) * datasets
    row_bytes = sum(
        member.size * 8 for member in pytree.tree_leaves(_call(draw, np.uint64(0), 0, 1))
    )
    require_memory(
        config.data,
        cells * (size + 1 + extra) * (3 * row_bytes + 48),
        f"Drawing {cells:,} shards of {size:,} rows",
        "Lower samples_per_worker or replicates.datasets",
    )

    # The replacement is drawn first, so that it stays the same when n grows.
    parts = [_draw_all(draw, config, held, _Purpose.SHARD, datasets, 1 + size)]
    if extra:
        parts.append(_draw_all(draw, config, held, _Purpose.SPARES, datasets, extra))
    table = table_of(concatenate(parts))
    drawn, spares = np.split(np.arange(table.count), [cells * (1 + size)])
    drawn = drawn.reshape(len(held), datasets, 1 + size)
    rows = drawn[..., 1:]
    candidates = np.concatenate([drawn[..., :1], spares.reshape(len(held), datasets, extra)], -1)

    # Numbered as if the shards stood one after another, followed by the rows that none holds.
    worker, origin = np.array(held)[:, None, None], np.empty(table.count, np.int64)
    origin[rows] = worker * size + np.arange(size)
    origin[candidates] = workers * (size + np.arange(1 + extra)) + worker
    sizes = np.full(rows.shape[:2], size)
    return TrainingRows(table, origin), Assignment(rows, sizes, np.zeros_like(sizes), candidates)


def draw_test(
    draw: Draw, config: Config, workers: int, held: range, validation: bool = False
) -> TestRows:
    """Test or validation rows: as many from every worker, shared by all data constructions."""
    each = math.ceil(_TEST_ROWS / workers)
    purpose = _Purpose.VALIDATION if validation else _Purpose.TEST
    table = table_of(_draw_all(draw, config, held, purpose, 1, each))
    return TestRows(table, np.full(table.count, 1 / (each * workers)), np.full(len(held), each))


class _Purpose(IntEnum):
    """What a stream of synthetic rows is for, as a part of its seed."""

    SHARD = 0
    SPARES = 1
    TEST = 2
    VALIDATION = 3


def _draw_all(
    draw: Draw, config: Config, held: range, purpose: _Purpose, datasets: int, count: int
) -> Any:
    keys = randomness.keys(config.seed, Stream.SYNTHETIC, purpose, *grid(config, held))
    rows = concatenate(
        [
            _call(draw, key, worker, count)
            for worker, own_keys in zip(held, keys[:, :datasets], strict=True)
            for key in own_keys
        ]
    )
    python_objects.check_finite(rows, "the problem's draw", config.dtype)
    return pytree.tree_map(lambda member: python_objects.cast(member, config.dtype), rows)


def _call(draw: Draw, key: np.uint64, worker: int, count: int) -> Any:
    rows = draw(np.random.default_rng(key), worker, count)
    rows, got = python_objects.as_matrices(rows, "the problem's draw")
    if got != count:
        raise InputError(f"The problem's draw gave {got} rows when it was asked for {count}.")
    return rows
