"""Everything random in a local step, drawn by key for many steps at once."""

import math
from collections.abc import Iterable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from distsgda import randomness
from distsgda.config import Config
from distsgda.data.shards import Shards
from distsgda.distributed.layout import SHADOW, Layout
from distsgda.engine.step import LocalStep, StepInputs
from distsgda.problems.problem import Normal
from distsgda.randomness import Stream

ENTRIES_AT_ONCE = 2**15
"""Enough to hide NumPy's call overhead, and few enough to stay in the cache."""

STREAMS = Stream.SAMPLES, Stream.EPOCHS, Stream.NOISE, Stream.RULE_NOISE, Stream.LOSS, Stream.TORCH


class Draw(NamedTuple):
    """One step's inputs for a stack."""

    rows: tuple[Tensor, ...]
    """For each side held, rows of the table as [replicas, batches per step × batch size]."""
    given: StepInputs

    def tensors(self) -> tuple[Tensor, ...]:
        return *self.rows, *self.given.tensors()


class Draws:
    """Draws the batches and noise of some replicates on this process's workers, in stack order."""

    def __init__(
        self, config: Config, step: LocalStep, shards: Shards, layout: Layout, replicates: range
    ) -> None:
        self.config, self.step, self.sides = config, step, layout.sides
        replicate, worker = np.array(replicates)[:, None], np.array(layout.held)
        self.keys = {
            stream: randomness.keys(config.seed, stream, replicate, worker).reshape(-1, 1)
            for stream in STREAMS
        }
        datasets, longest = shards.rows.shape[1:]
        shard = (worker - worker[0]) * datasets + replicate // config.replicates.seeds
        shard = shard.reshape(-1, 1)
        self.rows, self.offsets = shards.rows.ravel(), shard * longest
        self.sizes = shards.sizes.ravel()[shard]
        self.position = shards.position.ravel()[shard]
        self.replacement = shards.replacement.ravel()[shard]
        full = config.batch_size == "full"
        self.width = step.batches * (longest if full else int(config.batch_size))
        """The rows drawn for a replica in one step, whose batches lie end to end."""
        counts = step.batches * self.sizes.ravel() if full else np.full(len(shard), self.width)
        self.row_counts: list[int] = counts.tolist()
        """How many of them each replica uses: fewer if the full batch is a shorter shard."""
        noise = step.functional.problem.noise
        entries = self.width * (1 + (math.prod(noise.shape) if noise else 0))
        entries += step.functional.trained.size * step.rule.needs_noise
        self.steps_at_once = max(1, ENTRIES_AT_ONCE // (len(shard) * entries))
        if step.functional.device.type == "cuda":  # Each copy to the card waits for it.
            self.steps_at_once = max(self.steps_at_once, config.local_steps)

    def between(self, first: int, stop: int, hits: Tensor | None = None) -> Iterator[Draw]:
        """The draws of these steps. `hits` counts each replica's draws of its replaced sample."""
        for start in range(first, stop, self.steps_at_once):
            yield from _by_step(self._draw(start, min(start + self.steps_at_once, stop), hits))

    def by_round(self, rounds: range, hits: Tensor) -> Iterator[Iterable[Draw]]:
        """Each round's draws, which last until the next round's are asked for.

        The same tensors are filled again and again, since making views costs as much as drawing.
        """
        k = self.config.local_steps
        starts = range((rounds.start - 1) * k, rounds[-1] * k, k)
        if self.steps_at_once < k:
            yield from (self.between(start, start + k, hits) for start in starts)
            return
        span = self.steps_at_once // k * k
        views: list[Draw] = []
        for start in range(starts.start, starts.stop, span):
            count = min(span, starts.stop - start)
            drawn = self._draw(start, start + count, hits)
            if not views:
                kept, views = drawn, [*_by_step(drawn)]
            for old, new in zip(kept.tensors(), drawn.tensors(), strict=True):
                old[:count] = new
            yield from (views[first : first + k] for first in range(0, count, k))

    def loss_seeds(self, round: int) -> list[int]:
        """Each replica's seed for a loss that draws its own random numbers."""
        return randomness.fold(self.keys[Stream.LOSS][:, 0], round).tolist()

    def _draw(self, first: int, stop: int, hits: Tensor | None) -> Draw:
        """With the steps along a first axis."""
        steps, functional = np.arange(first, stop), self.step.functional
        samples = steps[:, None, None] * self.width + np.arange(self.width)
        on_device = partial(torch.as_tensor, device=functional.device)
        given = StepInputs(
            on_device(self.step.rates(steps), dtype=functional.dtype),
            on_device(steps),
            tuple(map(on_device, self._noise(samples))),
            tuple(map(on_device, self._rule_noise(steps))),
            tuple(map(on_device, self._step_keys(steps))),
        )
        return Draw(tuple(map(on_device, self._rows(samples, hits))), given)

    def _rows(self, samples: NDArray[np.int64], hits: Tensor | None) -> list[NDArray[np.int64]]:
        places = self._places(samples)
        replaced = np.flatnonzero(places == self.position)
        replicas = replaced // self.width % len(self.sizes)
        if hits is not None:
            np.add.at(hits.numpy().ravel(), replicas, 1)
        own = self.rows.take(places + self.offsets)
        other = own.copy()
        other.put(replaced, self.replacement[replicas])
        return [other if side == SHADOW else own for side in self.sides]

    def _places(self, samples: NDArray[np.int64]) -> NDArray[np.int64]:
        if self.config.batch_size == "full":
            columns = np.arange(self.width)
            # What a shorter shard leaves unused points at its padding, and so is never a hit.
            is_used = columns < self.step.batches * self.sizes
            places = np.where(is_used, columns % self.sizes, self.sizes)
            return np.broadcast_to(places, (len(samples), *places.shape))
        if self.config.sampling == "epochs":
            passes, places = np.divmod(samples, self.sizes)
            orders = randomness.fold(self.keys[Stream.EPOCHS], passes)
            return randomness.shuffled(orders, places, self.sizes)
        return randomness.integers(randomness.fold(self.keys[Stream.SAMPLES], samples), self.sizes)

    def _noise(self, samples: NDArray[np.int64]) -> list[Tensor]:
        functional = self.step.functional
        if functional.problem.noise is None:
            return []
        keys = randomness.fold(self.keys[Stream.NOISE], samples)
        batches = np.split(keys, self.step.batches, axis=-1)
        return [noise for each in batches for noise in functional.noise(each)]

    def _rule_noise(self, steps: NDArray[np.int64]) -> list[Tensor]:
        functional = self.step.functional
        if not self.step.rule.needs_noise:
            return []
        keys = randomness.fold(self.keys[Stream.RULE_NOISE][:, 0], steps[:, None])
        noise = Normal(functional.trained.size).draw(keys, functional.dtype, functional.device)
        return [*functional.trained.views(noise).values()]

    def _step_keys(self, steps: NDArray[np.int64]) -> list[NDArray[np.int64]]:
        if not self.step.is_keyed:
            return []
        return [randomness.fold(self.keys[Stream.TORCH][:, 0], steps[:, None]).view(np.int64)]


def _by_step(drawn: Draw) -> Iterator[Draw]:
    sides, noises = len(drawn.rows), len(drawn.given.noise)
    keys = noises + len(drawn.given.rule_noise)
    for views in zip(*map(Tensor.unbind, drawn.tensors()), strict=True):
        rates, earlier_steps, own = views[sides], views[sides + 1], views[sides + 2 :]
        given = StepInputs(rates, earlier_steps, own[:noises], own[noises:keys], own[keys:])
        yield Draw(views[:sides], given)
