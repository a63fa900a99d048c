"""Save all ranks' replicas as one checkpoint, and hand one back out in any layout.

Rank 0 writes the run folder. Where some host cannot see that folder, the first rank of one such
host keeps a copy of each checkpoint, so that the run outlives the loss of either.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from distsgda.comm.files import receive_files, send_files
from distsgda.comm.group import Traffic
from distsgda.comm.world import World
from distsgda.errors import StorageError
from distsgda.runs.checkpoints import Checkpoint, Checkpoints, Region
from distsgda.training.identity import require_same
from distsgda.training.placement import Home
from distsgda.training.probe import Probe
from distsgda.training.replicas import Replicas

Tensors = dict[str, Tensor]


class Recovery:
    """Every rank calls every method, and all of them raise if a disk fails one."""

    def __init__(self, world: World, home: Home, identity: dict[str, Any], probe: Probe) -> None:
        """Finds the newest whole checkpoint of any host, and writes nothing."""
        self.world, self.keepers, self.identity = world, home.keepers, identity
        self.probe = probe
        self.checkpoints = Checkpoints(home.folder.path)
        self.traffic = Traffic("saving or restoring a checkpoint")
        self._own = self.checkpoints.latest() if world.rank in (0, *home.apart) else None
        if self._own:
            require_same(self._own.path, self._own.manifest, identity)
        found = world.gather(self._own and self._own.manifest["progress"])
        self._rounds = [progress["round"] if progress else 0 for progress in found]
        self._saved = max(self._rounds)
        self._source = self._rounds.index(self._saved)
        self.progress: dict[str, Any] | None = found[self._source]
        damaged = world.gather([str(path) for path in self.checkpoints.damaged])
        self.damaged = [path for paths in damaged for path in paths]

    def restore(self, replicas: Replicas) -> Checkpoint | None:
        """Load the checkpoint that was found, and return it on rank 0."""
        for keeper in self.keepers:
            if self._rounds[keeper] < self._saved:
                self._copy(self._source, keeper)
        with self.world.sharing_errors():
            checkpoint = self._on_first_rank() if self.world.rank == 0 else None
        for rank, region, tensors in self._regions(replicas):
            if checkpoint:
                checkpoint.read_into(region, tensors)
            self._move(tensors, 0, rank)
        return checkpoint

    def save(
        self, replicas: Replicas, progress: Mapping[str, Any], logs: Mapping[str, Path]
    ) -> None:
        self.world.gather(None)  # If the logs could not be written, they must not be saved.
        if progress["round"] == self._saved:
            return
        self._saved = progress["round"]
        regions = self._collected(replicas)
        with self._taking_all(regions):
            if self.world.rank == 0:
                notes = {"identity": self.identity, "probe": self.probe, "progress": progress}
                self.checkpoints.write(self._saved, regions, logs, notes)
        for mirror in self.keepers[1:]:
            self._copy(0, mirror)

    def _on_first_rank(self) -> Checkpoint:
        checkpoint = self._own if self._source == 0 else self.checkpoints.latest()
        if checkpoint is None or checkpoint.manifest["progress"]["round"] != self._saved:
            raise StorageError(
                f"{self.checkpoints.path(self._saved)} arrived damaged from rank {self._source}: "
                "run the same command again."
            )
        return checkpoint

    def _collected(self, replicas: Replicas) -> Iterator[tuple[Region, Tensors]]:
        for rank, region, tensors in self._regions(replicas):
            self._move(tensors, rank, 0)
            yield region, tensors

    def _regions(self, replicas: Replicas) -> Iterator[tuple[int, Region, Tensors]]:
        """This rank's stacks, and on rank 0 also room for each other rank's, one at a time."""
        world = self.world
        for batch in replicas.turns():
            for rank in range(world.size) if world.rank == 0 else [world.rank]:
                layout = replicas.layout.at(rank)
                held = layout.held
                for side, stack in zip(layout.sides, replicas.stacks, strict=True):
                    region = Region(side, (batch.start, batch.stop), (held.start, held.stop))
                    own = rank == world.rank
                    yield rank, region, stack.stored if own else _room(stack.stored, len(held))

    def _move(self, tensors: Tensors, source: int, target: int) -> None:
        everyone = self.world.everyone
        if source != target == self.world.rank:
            everyone.exchange(self.traffic, receives=[(t, source) for t in tensors.values()])
        elif source != target:
            everyone.exchange(self.traffic, sends=[(t, target) for t in tensors.values()])

    def _copy(self, source: int, target: int) -> None:
        everyone, rank = self.world.everyone, self.world.rank
        pieces = receive_files(everyone, self.traffic, source) if rank == target else iter(())
        with self._taking_all(pieces):
            if rank == source:
                send_files(everyone, self.traffic, self.checkpoints.path(self._saved), target)
            elif rank == target:
                self.checkpoints.write_copy(self._saved, pieces)

    @contextmanager
    def _taking_all(self, transfers: Iterator[Any]) -> Iterator[None]:
        """See the transfers through even if a disk is full, so that the senders can be told."""
        with self.world.holding_errors():
            yield
        for _ in transfers:
            pass
        self.world.gather(None)


def _room(like: Tensors, workers: int) -> Tensors:
    return {
        name: torch.empty(len(tensor), workers, *tensor.shape[2:], dtype=tensor.dtype)
        for name, tensor in like.items()
    }
