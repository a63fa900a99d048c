"""Memory that the ranks of one host can all map. It needs Linux."""

import math
import os
import uuid
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from distsgda.comm.world import World


def shared_zeros(
    world: World, shapes: Sequence[tuple[int, ...]], dtype: torch.dtype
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
