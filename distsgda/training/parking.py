"""Where a batch of replicates waits while another one is in the stacks."""

import mmap
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import IO

import torch
from torch import Tensor

from distsgda.runs.files import writing


class OnDisk:
    """For replicates that do not fit in memory. `folder` is the run's, as /tmp may be memory."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._files: dict[range, IO[bytes]] = {}

    def __contains__(self, batch: range) -> bool:
        return batch in self._files

    def put(self, batch: range, tensors: Sequence[Tensor]) -> None:
        with writing(self.folder):
            if batch not in self._files:
                self.folder.mkdir(parents=True, exist_ok=True)
                self._files[batch] = tempfile.TemporaryFile(dir=self.folder)  # noqa: SIM115
            file = self._files[batch]
            file.seek(0)
            for tensor in tensors:
                file.write(tensor.cpu().numpy().data)
            file.flush()

    def fetch(self, batch: range, tensors: Sequence[Tensor]) -> None:
        file = self._files[batch]
        file.seek(0)
        for tensor in tensors:
            staged = tensor.cpu()
            file.readinto(staged.numpy().data)  # type: ignore[attr-defined]
            tensor.copy_(staged)

    def close(self) -> None:
        for file in self._files.values():
            file.close()


class InMemory:
    """Memory that forked processes share. Every batch begins as a copy of `start`."""

    def __init__(self, batches: Sequence[range], start: Sequence[Tensor]) -> None:
        stores = [_shared(len(batches), tensor) for tensor in start]
        self._places = dict(zip(batches, zip(*stores, strict=True), strict=True))

    def __contains__(self, batch: range) -> bool:
        return batch in self._places

    def put(self, batch: range, tensors: Sequence[Tensor]) -> None:
        for place, tensor in zip(self._places[batch], tensors, strict=True):
            place.copy_(tensor)

    def fetch(self, batch: range, tensors: Sequence[Tensor]) -> None:
        for place, tensor in zip(self._places[batch], tensors, strict=True):
            tensor.copy_(place)

    def close(self) -> None:
        self._places.clear()


def _shared(copies: int, tensor: Tensor) -> Tensor:
    """Not `share_memory_`, which needs room in /dev/shm: a container has only 64 MB there."""
    memory = mmap.mmap(-1, copies * tensor.nbytes)
    return torch.frombuffer(memory, dtype=tensor.dtype).view(copies, *tensor.shape).copy_(tensor)
