"""How a run spends its cores, its memory and its time, all from one cost model.

These choices affect rounding, so they follow from the settings and never from a clock.
"""

import math
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import psutil
import torch

from distsgda._torch import pytree
from distsgda.config import Config
from distsgda.data import Shards
from distsgda.distributed.layout import Layout
from distsgda.engine.selection import LARGE_MODEL
from distsgda.engine.step import LocalStep
from distsgda.errors import InputError, gigabytes
from distsgda.metrics.risks import has_closed_forms

# Seconds on one core.
PER_MULTIPLY, PER_BYTE, PER_SORTED_ROW = 2e-11, 1e-10, 1e-8
PER_REPLICA_STEP, PER_CALL, PER_COMPILED_CALL, PER_OPERATION = 6e-8, 2e-4, 2e-6, 2e-6
PER_CACHED_ENTRY, PER_ENTRY, CACHED_ENTRIES = 1e-10, 6e-10, 2**18
PER_MESSAGE, PER_FORK, COMPILING = 5e-4, 0.05, 5.0
PER_DATASET_ITEM = 2e-4
SMALL_KERNEL = 300
"""Operations, beyond which the time to compile grows in proportion."""
UNCOMPILED = 6
"""How many times longer a replica's step takes in a stack that is not compiled."""
THREAD_EFFICIENCY = 0.7
"""Of threads that share each step, against lanes that share the replicates."""
LONG_RUN_STEPS = 10_000
ENTRIES_PER_THREAD = {True: 2**15, False: 2**17}
"""In a long run and in a short one. Only a compiled step gains from threads on a small stack."""
BOUND_BYTES_PER_STEP = 200
"""The proved bounds work on all the steps of a round at once."""

BLOCK_SECONDS, LONGEST_BLOCK = 0.25, 1000
OFFLOADED_STEPS = 200
"""Replicates take at least this many steps before the next ones are read from disk."""
EVALUATION_SHARE, MOST_EVALUATIONS = 0.07, 100
POINTS_OF_CURVE = 10
"""The fewest evaluations of a user's own problem, or of a run that watches validation figures."""
EVALUATIONS_PER_INTERVAL = 10
"""Intervals on new data cost about this many evaluations. The last round always has them."""
MOST_PICTURES, STEPS_PER_PICTURE = 20, 100


class ReplicateSplit(NamedTuple):
    """The replicates pass through the stacks `at_once` at a time, in `lanes` processes."""

    at_once: int
    lanes: int = 1


@dataclass(frozen=True)
class Intervals:
    """The rounds between the ends of blocks, evaluations, pictures and checkpoints."""

    rounds: int
    block: int
    eval_every: int
    picture_every: int | None
    checkpoint_every: int | None

    def block_after(self, done: int) -> range:
        """The next rounds to train without a pause."""
        periods = self.block, self.eval_every, self.picture_every, self.checkpoint_every
        last = min(self.rounds, *((done // period + 1) * period for period in periods if period))
        return range(done + 1, last + 1)

    def evaluates(self, round: int) -> bool:
        return self._is_due(round, self.eval_every)

    def has_all_intervals(self, round: int) -> bool:
        """Whether this evaluation also takes the confidence intervals on new data."""
        return self._is_due(round, EVALUATIONS_PER_INTERVAL * self.eval_every)

    def draws_pictures(self, round: int) -> bool:
        """More often than a network is evaluated, since pictures need no pass over the data."""
        return self.picture_every is not None and self._is_due(round, self.picture_every)

    def _is_due(self, round: int, every: int) -> bool:
        return round % every == 0 or round == self.rounds


class CostModel:
    """The rough seconds and bytes that a run takes, and the choices that follow from them."""

    def __init__(
        self,
        config: Config,
        layout: Layout,
        step: LocalStep,
        shards: Shards,
        on_host: int,
        on_gpu: int,
    ) -> None:
        """`on_host` processes share this host, and `on_gpu` this GPU if there is one."""
        self.config, self.layout, self.on_host, self.on_gpu = config, layout, on_host, on_gpu
        self.is_live, self.is_streamed = shards.is_live, shards.table.is_streamed
        self.needs_curves = "_target_" in str(config.problem) or shards.validation is not None
        functional = self.functional = step.functional
        row, noise = (
            pytree.tree_leaves(shards.table.take(torch.tensor([0]))),
            functional.problem.noise,
        )
        full = config.batch_size == "full"
        self.batch_size = shards.rows.shape[-1] if full else int(config.batch_size)
        self.batch_size *= step.batches
        # For one sample. A weight with more than two axes is a kernel, used all over the image.
        entries, buffers = (
            sum(leaf.numel() for leaf in row),
            dict(functional.players.named_buffers()),
        )
        shapes = [tensor.shape for name, tensor in functional.frozen.items() if name not in buffers]
        shapes += functional.trained.shapes.values()
        self.multiplies = sum(s.numel() * (entries if len(s) > 2 else 1) for s in shapes)
        self.step_seconds = PER_REPLICA_STEP + 3 * PER_MULTIPLY * self.multiplies * self.batch_size
        """Of one replica."""

        columns = sum(slot.packing.width * (2 if slot.dtype else 1) for slot in step.slots.values())
        # A hook that mixes the models itself makes several copies of them.
        columns += 4 * step.message_width * sum(not hook.sends_models for hook in step.hooks)
        self.model_bytes = columns * functional.dtype.itemsize
        noise_bytes = math.prod(noise.shape) * functional.dtype.itemsize if noise else 0
        self.batch_bytes = 3 * (sum(leaf.nbytes for leaf in row) + noise_bytes) * self.batch_size
        self.replicate_bytes = (self.model_bytes + self.batch_bytes) * layout.most_replicas
        """Of one replicate in a process, while it steps."""

    def training_seconds(self) -> float:
        """Of all local steps, on one core."""
        config = self.config
        steps = 2 * config.rounds * config.local_steps
        replicas = config.replicates.count * self.layout.workers
        return steps * replicas * self.step_seconds + min(steps * PER_CALL, 2)

    def threads(self) -> int:
        """How many cores this process uses, as threads or as lanes."""
        cores = max(1, usable_cores() // self.on_host)
        return max(self._threads_in_step(cores), self._quickest(cores).lanes)

    def split(self, threads: int) -> ReplicateSplit:
        """Lanes if they are quicker, and otherwise as many replicates at once as fit in memory."""
        split = self._quickest(threads)
        return split if split.lanes > 1 else ReplicateSplit(self.replicates_that_fit())

    def repays_compiling(self, operations: int, sizes: Sequence[int], in_a_row: int) -> bool:
        """For a kernel with so many operations and results of these sizes."""
        call = operations * PER_OPERATION
        call += sum(n * (PER_CACHED_ENTRY if n <= CACHED_ENTRIES else PER_ENTRY) for n in sizes)
        return call * self._calls() * in_a_row > COMPILING * max(1, operations / SMALL_KERNEL)

    def replicates_that_fit(self) -> int:
        """The largest equal share of the replicates that fits in memory, or a refusal."""
        config, layout, functional = self.config, self.layout, self.functional
        needed, limit = self.replicate_bytes, self._memory_limit()
        if needed > limit:
            remedy = f"use a model of fewer than {functional.trained.size:,} parameters"
            if self.batch_bytes > self.model_bytes:
                remedy = f"lower batch_size={config.batch_size}"
            remedy += ", use fewer workers or more hosts" * (layout.most_held > 1)
            raise InputError(
                f"One replicate needs about {gigabytes(needed)} in each process, and the limit "
                f"is {gigabytes(limit)}: {remedy}, or raise memory_gb."
            )
        # Offloading does not shrink the worker averages and keys, which memory_gb leaves out.
        waiting = 2 * len(layout.sides) * functional.start.nbytes + 64 * layout.most_held
        has_bounds = functional.problem.constants is not None
        kept = {
            "replicates.datasets or replicates.seeds": config.replicates.count * waiting,
            "local_steps": has_bounds * config.local_steps * BOUND_BYTES_PER_STEP,
        }
        if (total := sum(kept.values())) > (memory := psutil.virtual_memory().total):
            raise InputError(
                f"The run needs about {gigabytes(total)} even if its replicates take turns, and "
                f"this host has {gigabytes(memory)}: lower {max(kept, key=kept.__getitem__)}."
            )
        return max(size for size in self._equal_shares() if size * needed <= limit)

    def intervals(self, engine: str, lanes: int, offloads: bool, rows: int) -> Intervals:
        """`rows` counts S and the test set, over all processes."""
        config, layout = self.config, self.layout
        replicas = config.replicates.count * layout.most_held / lanes
        calls = {"compiled": PER_COMPILED_CALL, "vectorised": PER_CALL}
        step = calls.get(engine, 2 * replicas * PER_CALL) + replicas * self.step_seconds
        step += self.is_live * replicas * self.batch_size * PER_DATASET_ITEM
        round = len(layout.sides) * config.local_steps * step
        round += PER_MESSAGE * (layout.processes - 1) ** 0.5
        block = max(BLOCK_SECONDS / round, offloads * OFFLOADED_STEPS / config.local_steps)
        spacing = max(config.rounds / MOST_PICTURES, STEPS_PER_PICTURE / config.local_steps)
        return Intervals(
            config.rounds,
            min(_round_up(block), LONGEST_BLOCK),
            config.eval_every or self._eval_every(rows),
            _round_up(spacing) if self.functional.problem.pictures else None,
            config.checkpoint_every,
        )

    def _eval_every(self, rows: int) -> int:
        """As often as a curve needs or a small share of the time allows, alike in every layout."""
        config = self.config
        if config.risks == "estimate":  # One evaluation solves several problems to the end.
            return config.rounds
        models = config.replicates.count * (2 if config.average else 1)
        evaluation = 0.002 + rows * self.multiplies * (4 * PER_BYTE + models * PER_MULTIPLY)
        if self.functional.problem.scores:
            evaluation += models * rows * PER_SORTED_ROW
        if not has_closed_forms(config, self.functional):
            evaluation += models * 2 * self.layout.workers * PER_CALL
        count = min(MOST_EVALUATIONS, EVALUATION_SHARE * self.training_seconds() / evaluation)
        every = _round_up(config.rounds / max(count, 1))
        if self.needs_curves:
            every = min(every, _round_down(config.rounds / POINTS_OF_CURVE))
        if self.is_streamed:  # Evaluations then read no more items than training does.
            drawn = config.local_steps * self.layout.workers * self.batch_size
            every = max(every, min(config.rounds, _round_up(rows / drawn)))
        return every

    def _calls(self) -> int:
        """Of a kernel that steps all the replicates at once."""
        return self.config.rounds * self.config.local_steps * len(self.layout.sides)

    def _threads_in_step(self, cores: int) -> int:
        """A small stack is slower on many threads."""
        config = self.config
        replicas = config.replicates.count * self.layout.most_held
        entries = replicas * self.multiplies * math.ceil(self.batch_size / 4)
        is_long = config.rounds * config.local_steps >= LONG_RUN_STEPS
        return max(1, min(cores, entries // ENTRIES_PER_THREAD[is_long]))

    def _quickest(self, cores: int) -> ReplicateSplit:
        """Either all replicates in one stack with threads, or equal shares of them in lanes."""
        engine, count, calls = self.config.engine, self.config.replicates.count, self._calls()
        if cores == 1 or not self._can_fork():
            return ReplicateSplit(count)
        call, replicate = PER_COMPILED_CALL, self.layout.most_held * self.step_seconds
        speed_up = max(1, THREAD_EFFICIENCY * self._threads_in_step(cores))
        if engine == "vectorised" or (engine == "auto" and calls * PER_CALL < COMPILING):
            call, replicate, speed_up = PER_CALL, UNCOMPILED * replicate, 1

        def seconds(split: ReplicateSplit) -> float:
            if split.lanes == 1:
                return calls * (call + count * replicate / speed_up)
            in_a_row = math.ceil(count / split.at_once / split.lanes)
            return calls * in_a_row * (call + split.at_once * replicate) + split.lanes * PER_FORK

        splits = (ReplicateSplit(n, min(cores, count // n)) for n in self._equal_shares())
        return min(splits, key=seconds)

    def _can_fork(self) -> bool:
        """Lanes are for small models that fit in memory twice: offloaded, and in the stacks."""
        return (
            sys.platform == "linux"
            and self.layout.processes == 1
            and not self.is_live  # Its readers take the other cores, and fill one table.
            and self.functional.device.type == "cpu"
            and self.functional.trained.size <= LARGE_MODEL
            and 2 * self.config.replicates.count * self.replicate_bytes <= self._memory_limit()
        )

    def _equal_shares(self) -> list[int]:
        count = self.config.replicates.count
        return [size for size in range(1, count + 1) if count % size == 0]

    def _memory_limit(self) -> float:
        device, memory = self.functional.device, psutil.virtual_memory().total
        if self.config.memory_gb:
            return self.config.memory_gb * 1e9
        if device.type == "cuda":  # Stacked steps also hold the gradients and the new values.
            return torch.cuda.get_device_properties(device).total_memory / 4 / self.on_gpu
        return memory / 2 / self.on_host


def usable_cores() -> int:
    """The cores that this process may run on."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return cores or 1


def _round_up(number: float) -> int:
    """The next of 1, 2, 5, 10, 20, …"""
    decade = 10 ** max(0, math.floor(math.log10(number)))
    return next(factor * decade for factor in (1, 2, 5, 10) if factor * decade >= number)


def _round_down(number: float) -> int:
    """The last of 1, 2, 5, 10, 20, … that is not above the number, or else 1."""
    decade = 10 ** max(0, math.floor(math.log10(number)))
    return next((factor * decade for factor in (5, 2) if factor * decade <= number), decade)
