"""Mixing large models in shared memory, when all ranks are on one Linux host.

Each rank mixes and measures some columns of all the workers, as a single process would, so no
model is sent anywhere.
"""

import math
import os
import sys
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

from distsgda.distributed.chunks import Chunk, Chunks
from distsgda.distributed.layout import Layout
from distsgda.distributed.process_group import SMALL_BYTES
from distsgda.distributed.shadow_group import ProcessGroups
from distsgda.distributed.world import WorldGroup


class SharedModels:
    """All ranks' models, mapped into this process."""

    def __init__(self, layout: Layout, by_rank: Sequence[Sequence[Tensor]]) -> None:
        """Each rank has a tensor [replicates, workers, columns] for each side that it holds."""
        self.own = by_rank[layout.rank]
        self.sides: list[list[Tensor]] = [[] for _ in range(1 + layout.paired)]
        """Each side's tensors, in the order of their workers."""
        for rank, stacks in enumerate(by_rank):
            for side, stack in zip(layout.at(rank).sides, stacks, strict=True):
                self.sides[side].append(stack)


class SharedChunks(Chunks):
    """This rank's share of the columns of all the workers."""

    def __init__(
        self, models: SharedModels, equal: bool, world: WorldGroup, groups: ProcessGroups
    ) -> None:
        super().__init__(models.sides, groups.layout.workers, equal, share=(world.rank, world.size))
        self.world, self.groups, self._token = world, groups, torch.zeros(1)

    def __iter__(self) -> Iterator[Chunk]:
        """No rank mixes until all have stepped, or steps until all have mixed."""
        self.world.everyone.sum_on_all(self.groups.mixing, self._token)
        yield from self.chunks
        self.world.everyone.sum_on_all(self.groups.mixing, self._token)

    def add_other_shares(self, sums: Tensor) -> None:
        self.world.everyone.sum_on_first(self.groups.measuring, sums)


def share_models(
    world: WorldGroup, layout: Layout, replicates: int, row: Tensor, allowed: bool
) -> SharedModels | None:
    """Shared memory for each worker's `row`, or None where the models travel as messages."""
    suits = allowed and sys.platform == "linux" and 1 < world.size == len(world.local_ranks)
    # A small model is sent as quickly as the ranks could agree to look at it.
    if not all(world.gather(suits and row.is_cpu and row.nbytes > SMALL_BYTES)):
        return None
    shapes = [(replicates, len(layout.at(rank).held), len(row)) for rank in range(world.size)]
    # A mapping for each side, since twins must be aligned alike.
    by_side = [_shared_zeros(world, shapes, row.dtype) for _ in layout.sides]
    return SharedModels(layout, [*zip(*by_side, strict=True)]) if all(by_side) else None


def _shared_zeros(
    world: WorldGroup, shapes: Sequence[tuple[int, ...]], dtype: torch.dtype
) -> list[Tensor]:
    """A tensor for each rank, seen by all. If some rank cannot map them, no rank gets any.

    They are anonymous files, which need no room in /dev/shm and vanish with their last user.
    """
    name = f"distsgda-{uuid.uuid4().hex}"
    with os.fdopen(os.memfd_create(name), "rb") as file:
        os.ftruncate(file.fileno(), math.prod(shapes[world.rank]) * dtype.itemsize)
        files = world.gather([f"/proc/{os.getpid()}/fd/{file.fileno()}", name])
        try:
            tensors = [
                _mapped(path, its_name, shape, dtype)
                for (path, its_name), shape in zip(files, shapes, strict=True)
            ]
        except (OSError, RuntimeError):
            tensors = []
        return tensors if all(world.gather(bool(tensors))) else []


def _mapped(path: str, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    # Seen from another container, that number is another process.
    if name not in Path(path).readlink().name:
        raise FileNotFoundError(path)
    return torch.from_file(path, shared=True, size=math.prod(shape), dtype=dtype).view(shape)
