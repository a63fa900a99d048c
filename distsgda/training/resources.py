"""How a process spends its cores and its memory."""

import math
import os
import sys
from typing import NamedTuple

import psutil
import torch

from distsgda.engine.choice import LARGE_MODEL, SECONDS_THAT_REPAY_COMPILING
from distsgda.errors import InputError
from distsgda.training import costs
from distsgda.training.experiment import Experiment

LONG_RUN_STEPS = 10_000
ENTRIES_PER_THREAD = {True: 2**15, False: 2**17}
"""In a long run and in a short one. Only a compiled step gains from threads on a small stack."""
THREAD_EFFICIENCY = 0.7
"""Of threads that share each step, against processes that share the replicates."""


class Turns(NamedTuple):
    """Replicates pass through the stacks `at_once` at a time, in `lanes` forked processes."""

    at_once: int
    lanes: int = 1


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return cores or 1


def choose_threads(experiment: Experiment, neighbours: int) -> int:
    """How many cores to use, where `neighbours` processes share this host."""
    cores = max(1, usable_cores() // neighbours)
    return max(_threads_in_step(experiment, cores), _quickest(experiment, cores).lanes)


def choose_turns(experiment: Experiment, threads: int, neighbours: int) -> Turns:
    turns = _quickest(experiment, threads)
    return turns if turns.lanes > 1 else Turns(replicates_that_fit(experiment, neighbours))


def replicates_that_fit(experiment: Experiment, neighbours: int) -> int:
    """The largest equal share of the replicates that fits in memory."""
    needed, limit = costs.replicate_bytes(experiment), _memory_limit(experiment, neighbours)
    if needed > limit:
        raise InputError(
            f"One replicate needs about {needed / 1e9:.3g} GB in each process, and the limit is "
            f"{limit / 1e9:.3g} GB: {_remedy(experiment)}, or raise memory_gb."
        )
    _require_room_beside_stacks(experiment)
    return max(size for size in _equal_shares(experiment) if size * needed <= limit)


def _require_room_beside_stacks(experiment: Experiment) -> None:
    """What taking turns does not shrink, and `memory_gb` does not count, must fit the host."""
    config, has_bounds = experiment.config, experiment.game.problem.constants is not None
    kept = {
        "replicates.datasets or replicates.seeds": config.replicates.count
        * costs.waiting_bytes(experiment),
        "local_steps": has_bounds * config.local_steps * costs.BOUND_BYTES_PER_STEP,
    }
    if (needed := sum(kept.values())) > (memory := psutil.virtual_memory().total):
        raise InputError(
            f"The run needs about {needed / 1e9:.3g} GB even if its replicates take turns, and "
            f"this host has {memory / 1e9:.3g} GB: lower {max(kept, key=kept.__getitem__)}."
        )


def _remedy(experiment: Experiment) -> str:
    """Names the larger part of a replica, and the workers if a process holds several."""
    if costs.batch_bytes(experiment) > costs.model_bytes(experiment):
        remedy = f"lower batch_size={experiment.config.batch_size}"
    else:
        remedy = f"use a model of fewer than {experiment.game.trained.size:,} parameters"
    return remedy + ", use fewer workers or more hosts" * (costs.most_held(experiment) > 1)


def _threads_in_step(experiment: Experiment, cores: int) -> int:
    """A small stack is slower on many threads."""
    replicas = experiment.config.replicates.count * costs.most_held(experiment)
    entries = replicas * costs.multiplies(experiment) * math.ceil(costs.batch_size(experiment) / 4)
    is_long = experiment.config.rounds * experiment.config.local_steps >= LONG_RUN_STEPS
    return max(1, min(cores, entries // ENTRIES_PER_THREAD[is_long]))


def _quickest(experiment: Experiment, cores: int) -> Turns:
    """Either all replicates in one stack with threads, or equal shares of them in lanes."""
    config, count = experiment.config, experiment.config.replicates.count
    if cores == 1 or not _can_fork(experiment):
        return Turns(count)
    steps = config.rounds * config.local_steps * len(experiment.layout.sides)
    replicate = costs.most_held(experiment) * costs.step_seconds(experiment)
    call = costs.PER_COMPILED_CALL
    speed_up = max(1, THREAD_EFFICIENCY * _threads_in_step(experiment, cores))
    is_short = steps * costs.PER_CALL < SECONDS_THAT_REPAY_COMPILING
    if config.engine == "vectorised" or (config.engine == "auto" and is_short):
        call, replicate, speed_up = costs.PER_CALL, costs.UNCOMPILED * replicate, 1

    def seconds(turns: Turns) -> float:
        if turns.lanes == 1:
            return steps * (call + count * replicate / speed_up)
        in_a_row = math.ceil(count / turns.at_once / turns.lanes)
        step = in_a_row * (call + turns.at_once * replicate)
        return steps * step + turns.lanes * costs.PER_FORK

    options = (Turns(size, min(cores, count // size)) for size in _equal_shares(experiment))
    return min(options, key=seconds)


def _can_fork(experiment: Experiment) -> bool:
    """Lanes are for small models that fit in memory twice: parked, and in a lane's stacks."""
    everything = experiment.config.replicates.count * costs.replicate_bytes(experiment)
    return (
        sys.platform == "linux"
        and experiment.layout.processes == 1
        and experiment.game.device.type == "cpu"
        and experiment.game.trained.size <= LARGE_MODEL
        and 2 * everything <= _memory_limit(experiment, neighbours=1)
    )


def _equal_shares(experiment: Experiment) -> list[int]:
    count = experiment.config.replicates.count
    return [size for size in range(1, count + 1) if count % size == 0]


def _memory_limit(experiment: Experiment, neighbours: int) -> float:
    device, memory = experiment.game.device, psutil.virtual_memory().total
    if experiment.config.memory_gb:
        return experiment.config.memory_gb * 1e9
    if device.type == "cuda":  # Stacked steps also hold the gradients and the new values.
        memory = torch.cuda.get_device_properties(device).total_memory // 2
    return memory / 2 / neighbours
