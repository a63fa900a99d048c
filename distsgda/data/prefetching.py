"""Reading a Dataset's rows ahead of their use, in forked processes as a `DataLoader` does.

A thread could not do it, since a transform draws from generators that the whole process shares.
"""

import fcntl
import gc
import mmap
import os
import stat
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil
import torch
from torch import Tensor

from distsgda import forking, seeding
from distsgda._torch import pytree
from distsgda.data.datasets import checksum
from distsgda.data.rows import NO_ROWS, Batch, Indices, Matrix, Rows, Table

STALL_SECONDS = 5.0
_PIECE_BYTES = 2**22
_BATCH_BYTES, _FEWEST_ROWS, _MOST_ROWS = 2**26, 6, 4096
"""Of a batch of streamed rows. In fewer rows, a metric that is not a mean would pass for one."""


class Readers:
    """The reading processes of one run. Outside `running`, the run's own process reads."""

    def __init__(self) -> None:
        self.count = 0
        """For each table that is read."""
        self.started: list[Prefetcher] = []
        self.on_error: Callable[[], AbstractContextManager[None]] = nullcontext
        """The context in which a Dataset's error is raised."""

    @contextmanager
    def running(
        self, count: int, on_error: Callable[[], AbstractContextManager[None]] = nullcontext
    ) -> Iterator[None]:
        """Within it, a table gets `count` processes when it is first read."""
        self.count, self.on_error = count, on_error
        try:
            yield
        finally:
            self.count, self.on_error = 0, nullcontext
            while self.started:
                self.started.pop().close()


class Request(NamedTuple):
    """Ascending rows of a table, which are to be read into consecutive places of the buffers."""

    rows: Indices
    places: Indices
    seeds: Indices | None = None
    """For random transforms. None gives each row its fixed draw."""
    wants_checksums: bool = False

    def split(self, count: int) -> list["Request"]:
        """At most so many parts of about one size."""
        parts = filter(len, np.array_split(np.arange(len(self.rows)), count))
        return [pytree.tree_map_only(np.ndarray, itemgetter(part), self) for part in parts]


class Prefetcher:
    """Reads rows into shared memory while the caller works. They never depend on who reads them."""

    def __init__(self, table: Table, capacity: int, readers: Readers) -> None:
        self.table, self.capacity, self.readers = table, capacity, readers
        blank = pytree.tree_leaves(table.take(NO_ROWS))
        self.buffers = [_shared((capacity, *m.shape[1:]), m.dtype) for m in blank]
        """One for each member of a row."""
        self.checksums = _shared((capacity,), np.dtype(np.int64))
        self._row_bytes = table.row_bytes()
        self._forks: list[forking.Fork] = []
        self._parts: list[Request] = []

    def request(self, request: Request) -> None:
        """Begin to read, once the earlier request is done."""
        self.wait()
        if self.readers.count and self not in self.readers.started and forking.is_safe():
            self.readers.started.append(self)
            serve = partial(self._serve, _file_positions())
            self._forks.extend(forking.Fork(serve) for _ in range(self.readers.count))
        self._parts = request.split(len(self._forks) or 1)
        with suppress(ConnectionError):
            for fork, part in zip(self._forks, self._parts, strict=False):
                fork.pipe.send(part)

    def wait(self) -> None:
        """Return when the buffers hold the rows requested."""
        parts, self._parts = self._parts, []
        if self._forks and all(map(_has_answered, self._forks[: len(parts)])):
            return
        has_failed = bool(self._forks)
        self.close()
        with self.readers.on_error():
            for part in parts:  # If an item made a reader fail, this raises the Dataset's error.
                self._read(part)
            if has_failed:
                warnings.warn(
                    "A process that read the Dataset has ended or stalled, so the run reads it "
                    "alone, more slowly and with the same result. If the Dataset keeps a "
                    "connection or threads, let it open them anew when os.getpid() changes.",
                    stacklevel=1,
                )

    def close(self) -> None:
        """End the reading processes."""
        while self._forks:
            self._forks.pop().close()

    def _read(self, request: Request) -> None:
        pieces = 1 + len(request.rows) * self._row_bytes // _PIECE_BYTES
        for rows, places, seeds, wants_checksums in request.split(pieces):
            nest = self.table.take(rows) if seeds is None else self.table.read(rows, seeds)
            for buffer, member in zip(self.buffers, pytree.tree_leaves(nest), strict=True):
                buffer[places[0] : places[-1] + 1] = member
            for place in places if wants_checksums else ():
                self.checksums[place] = checksum(each[place : place + 1] for each in self.buffers)

    def _serve(self, positions: dict[int, int], pipe: Connection) -> None:
        for descriptor, link in _open_files():
            if descriptor in positions and link.is_file():  # A fork closes the run's lock.
                _reopen(descriptor, positions[descriptor])
            elif (link.is_socket() or link.is_fifo()) and descriptor != pipe.fileno():
                _disconnect(descriptor)
        seeding.use_global_generators()
        gc.enable()  # The trainer switches it off within a block of rounds.
        while True:
            self._read(pipe.recv())
            pipe.send(None)


@dataclass(frozen=True, kw_only=True)
class LiveRows(Rows):
    """Rows that training reads anew at each use. `columns` and `take` have one fixed draw."""

    source: Table
    readers: Readers


@dataclass(frozen=True, kw_only=True)
class StreamedRows(LiveRows):
    """Rows that are too many to hold, and so are read when taken. `columns` has their form only."""

    is_streamed = True
    prefetcher: Prefetcher

    @classmethod
    def of(cls, table: Table, readers: Readers) -> "StreamedRows":
        """The table's rows, of which none is read yet."""
        fitting = _BATCH_BYTES // max(1, table.row_bytes())
        prefetcher = Prefetcher(table, min(max(_FEWEST_ROWS, fitting), _MOST_ROWS), readers)
        blank = pytree.tree_map(torch.from_numpy, table.take(NO_ROWS))
        return cls(blank, table.count, source=table, readers=readers, prefetcher=prefetcher)

    def at_once(self, wanted: int) -> int:
        return min(wanted, self.prefetcher.capacity)

    def take(self, index: Tensor) -> Batch:
        wanted, prefetcher = index.numpy(force=True).ravel(), self.prefetcher
        members = [np.empty((len(wanted), *b.shape[1:]), b.dtype) for b in prefetcher.buffers]
        for first in range(0, len(wanted), prefetcher.capacity):
            span = slice(first, first + prefetcher.capacity)
            rows, places = np.unique(wanted[span], return_inverse=True)
            prefetcher.request(Request(rows, np.arange(len(rows))))
            prefetcher.wait()
            for member, buffer in zip(members, prefetcher.buffers, strict=True):
                buffer.take(places, axis=0, out=member[span], mode="clip")  # Or it is copied twice.
        blank, structure = pytree.tree_flatten(self.columns)
        columns = [
            torch.from_numpy(member).view((*index.shape, *like.shape[1:])).to(like.device)
            for member, like in zip(members, blank, strict=True)
        ]
        return pytree.tree_unflatten(columns, structure)


def _shared(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Matrix:
    """An array that later forks share. It takes memory only where it is written."""
    size = int(np.prod(shape)) * dtype.itemsize
    return np.ndarray(shape, dtype, mmap.mmap(-1, max(1, size)))


def _has_answered(reader: forking.Fork) -> bool:
    """Wait for a reader. False if it has ended, or waits for a thread that a fork does not have."""
    worked = None
    with suppress(EOFError, OSError, psutil.Error):
        while not reader.pipe.poll(STALL_SECONDS):
            earlier, worked = worked, psutil.Process(reader.pid).cpu_times()
            if worked == earlier:
                return False
        reader.pipe.recv()
        return True
    return False


def _open_files() -> list[tuple[int, Path]]:
    """The descriptors besides the standard streams. psutil would miss temporary files."""
    return [
        (int(link.name), link) for link in Path("/proc/self/fd").iterdir() if int(link.name) > 2
    ]


def _file_positions() -> dict[int, int]:
    """By descriptor, of the files that are open for reading."""
    positions = {}
    for descriptor, link in _open_files():
        with suppress(OSError):  # Another thread may close it meanwhile.
            if link.is_file() and link.lstat().st_mode & stat.S_IRUSR:
                positions[descriptor] = os.lseek(descriptor, 0, os.SEEK_CUR)
    return positions


def _disconnect(descriptor: int) -> None:
    """Make every use of an inherited connection fail, or readers would get each other's replies."""
    unusable = os.open("/", os.O_RDONLY)
    os.dup2(unusable, descriptor)
    os.close(unusable)


def _reopen(descriptor: int, position: int) -> None:
    """Give a reader its own position in a file. A fork shares it, so one seek would move all."""
    mode = fcntl.fcntl(descriptor, fcntl.F_GETFL) & (os.O_ACCMODE | os.O_APPEND)
    own = os.open(f"/proc/self/fd/{descriptor}", mode)
    os.lseek(own, position, os.SEEK_SET)
    os.dup2(own, descriptor)
    os.close(own)
