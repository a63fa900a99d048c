"""The replicas of one process, and where they wait when they are not all in its stacks."""

import mmap
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO

import torch
from torch import Tensor

from distsgda.algorithms.hooks import RunningAverage
from distsgda.distributed.shadow_group import ProcessGroups
from distsgda.engine.draws import Draws
from distsgda.engine.stack import Stack
from distsgda.metrics.evaluator import AVERAGE
from distsgda.runs.files import writing
from distsgda.training.plan import ReplicateSplit


class Replicas:
    """A stack for each side held. Ranges of replicates are loaded into the stacks in turn."""

    def __init__(
        self,
        stacks: list[Stack],
        count: int,
        split: ReplicateSplit,
        draws: Callable[[range], Draws],
        groups: ProcessGroups,
        folder: Path,
    ) -> None:
        """Replicates that do not fit in memory wait in `folder`, since /tmp may be memory too."""
        self.stacks, self.groups, self.at_once = stacks, groups, split.at_once
        self.ranges = [range(r, r + self.at_once) for r in range(0, count, self.at_once)]
        self.draws = {replicates: draws(replicates) for replicates in self.ranges}
        self._tensors = [tensor for stack in stacks for tensor in stack.stored.values()]
        forks = split.lanes > 1
        self._store = MemoryOffload(self.ranges, self._tensors) if forks else DiskOffload(folder)
        self.uses_disk = not forks and len(self.ranges) > 1
        self._loaded: range | None = self.ranges[0]

    def load_each(self, ranges: Iterable[range] | None = None) -> Iterator[range]:
        """Each range of replicates, while the stacks hold it."""
        for replicates in self.ranges if ranges is None else ranges:
            if replicates != self._loaded:
                self.offload()
                if replicates in self._store:
                    self._store.load(replicates, self._tensors)
                else:
                    for stack in self.stacks:
                        stack.reset()
                self._loaded = replicates
            yield replicates

    def offload(self) -> None:
        """Put away the replicates that are in the stacks, where any lane can load them."""
        if self._loaded is not None:
            self._store.save(self._loaded, self._tensors)
        self._loaded = None

    def worker_averages(self, steps: int) -> dict[str, list[Tensor]]:
        """z̄ and its running average, as [replicates, columns] for each side, by metric prefix.

        `steps` have been taken. Only the processes of the S side get both sides.
        """
        parts: dict[str, list[list[Tensor]]] = {}
        for _ in self.load_each():
            parts.setdefault("", []).append([stack.models.sum(1) for stack in self.stacks])
            if RunningAverage.is_kept(self.stacks[0].rows):
                sums = [RunningAverage.iterate_sum(stack.rows).sum(1) for stack in self.stacks]
                parts.setdefault(AVERAGE, []).append([total / steps for total in sums])
        averages, groups = {}, self.groups
        for prefix, ranges in parts.items():
            totals = map(torch.cat, zip(*ranges, strict=True)) if ranges[1:] else ranges[0]
            means = [groups.total(total).div_(groups.layout.workers) for total in totals]
            averages[prefix] = groups.both_sides(means)
        return averages

    def held_sum(self, replicate: int, side: int, workers: range) -> Tensor:
        """The sum of those of these workers' models that this process holds, on the CPU."""
        layout, models = self.groups.layout, self.stacks[0].models
        if side not in layout.sides:
            return torch.zeros(models.shape[-1], dtype=models.dtype)
        loaded = next(self.load_each([self.ranges[replicate // self.at_once]]))
        first, stop = (max(end - layout.held.start, 0) for end in (workers.start, workers.stop))
        models = self.stacks[layout.sides.index(side)].models
        return models[replicate - loaded.start, first:stop].sum(0).cpu()

    def close(self) -> None:
        self._store.close()


class DiskOffload:
    """Offloads replicates to disk when they do not all fit in memory."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._files: dict[range, IO[bytes]] = {}

    def __contains__(self, replicates: range) -> bool:
        return replicates in self._files

    def save(self, replicates: range, tensors: Sequence[Tensor]) -> None:
        with writing(self.folder):
            if replicates not in self._files:
                self.folder.mkdir(parents=True, exist_ok=True)
                self._files[replicates] = tempfile.TemporaryFile(dir=self.folder)  # noqa: SIM115
            file = self._files[replicates]
            file.seek(0)
            for tensor in tensors:
                file.write(tensor.cpu().numpy().data)
            file.flush()

    def load(self, replicates: range, tensors: Sequence[Tensor]) -> None:
        file = self._files[replicates]
        file.seek(0)
        for tensor in tensors:
            staged = tensor.cpu()
            file.readinto(staged.numpy().data)  # type: ignore[attr-defined]
            tensor.copy_(staged)

    def close(self) -> None:
        for file in self._files.values():
            file.close()


class MemoryOffload:
    """Offloads replicates to memory that forked lanes share. All begin as copies of `start`."""

    def __init__(self, ranges: Sequence[range], start: Sequence[Tensor]) -> None:
        stores = [_shared(len(ranges), tensor) for tensor in start]
        self._places = dict(zip(ranges, zip(*stores, strict=True), strict=True))

    def __contains__(self, replicates: range) -> bool:
        return replicates in self._places

    def save(self, replicates: range, tensors: Sequence[Tensor]) -> None:
        for place, tensor in zip(self._places[replicates], tensors, strict=True):
            place.copy_(tensor)

    def load(self, replicates: range, tensors: Sequence[Tensor]) -> None:
        for place, tensor in zip(self._places[replicates], tensors, strict=True):
            tensor.copy_(place)

    def close(self) -> None:
        self._places.clear()


def _shared(copies: int, tensor: Tensor) -> Tensor:
    """Not `share_memory_`, which needs room in /dev/shm: a container has only 64 MB there."""
    memory = mmap.mmap(-1, copies * tensor.nbytes)
    return torch.frombuffer(memory, dtype=tensor.dtype).view(copies, *tensor.shape).copy_(tensor)
