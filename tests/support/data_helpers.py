"""Loading and partitioning as the trainer does, in one process or in several."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import torch

from distsgda._torch import pytree
from distsgda.config import Config
from distsgda.config.schema import DataConfig, ReplicatesConfig
from distsgda.data import Supplied, count_workers, load, make_shards
from distsgda.distributed.world import WorldGroup


def settings(data=None, datasets=1, **others):
    return Config(
        data=DataConfig(**data or {}),
        replicates=ReplicatesConfig(datasets=datasets),
        **{"dtype": "float64"} | others,
    )


def load_shards(config, supplied=None, held=None, gather=lambda value: [value]):
    supplied = supplied or Supplied()
    config.workers = config.workers or count_workers(config, supplied) or 2
    held = held or range(config.workers)
    source = load(config, supplied, held, gather)
    return source, make_shards(source, config, held)


def from_file(path, workers=None, **data):
    given = {"name": "file", "path": str(path)} | data
    return load_shards(settings(given, workers=workers, problem={"name": "auc"}))


def in_processes(config, layout, supplied=None):
    """A future for each range of workers, run side by side, and all the JSON that they sent."""
    barrier, slots, sent = threading.Barrier(len(layout), timeout=10), {}, []

    def process(rank):
        def gather(value):
            slots[rank] = json.dumps(value, ensure_ascii=False)
            sent.append(slots[rank])
            barrier.wait()
            values = [json.loads(slots[other]) for other in range(len(layout))]
            barrier.wait()
            return values

        world = WorldGroup(10, alone=True)  # It shares errors, over the threads' gather.
        world.rank, world.size, world._gather = rank, len(layout), gather
        world.hosts, world._nodes = [0] * world.size, world._nodes * world.size
        with world.sharing_errors():
            return load_shards(config, supplied, layout[rank], world.gather)

    with ThreadPoolExecutor(len(layout)) as pool:
        return [pool.submit(process, rank) for rank in range(len(layout))], sent


def content(shards, rows):
    """The rows as plain lists, whose equality is equality of every bit."""
    return [member.tolist() for member in pytree.tree_leaves(shards.table.take(torch.tensor(rows)))]


def by_worker(shards):
    """Everything that a worker's training depends on."""
    indices = (shards.rows, shards.replacement, shards.spares)
    return [
        (
            [content(shards, rows[worker]) for rows in indices],
            [shards.origin[rows[worker]].tolist() for rows in indices],
            [array[worker].tolist() for array in (shards.sizes, shards.position, shards.perturbed)],
        )
        for worker in range(len(shards.rows))
    ]


def weighted_rows(sample):
    rows = sample.rows[0]
    return list(zip(*content(sample, rows), sample.weights[0].tolist(), strict=True))
