"""The world group: all the ranks of a run, and how they agree on values and on errors."""

import json
import os
import socket
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from distsgda.distributed.process_group import ProcessGroup, Traffic
from distsgda.distributed.rendezvous import connect, is_launched, loopback_on_one_host
from distsgda.errors import DistsgdaError, InputError, PeerError, raise_if_out_of_memory, redact

START_UP_SECONDS = 60.0
"""The least that ranks wait for each other while they import, load data and compile."""
LEAVING = timedelta(seconds=5)
"""How long a rank that has reported a failure waits for the others to do so."""


class WorldGroup:
    """All the ranks of a run. They agree on everything through `gather`, errors included."""

    def __init__(self, timeout: float, alone: bool = False) -> None:
        """`alone` ignores torchrun, so that each rank can run a job of its own."""
        self.launched = is_launched() and not alone
        self.timeout = timedelta(seconds=timeout)
        self.held_error: DistsgdaError | None = None
        self._handles: list[Any] = []
        patience = timedelta(seconds=max(timeout, START_UP_SECONDS))
        self.rank, self.size = connect(patience) if self.launched else (0, 1)
        self.traffic = Traffic("starting up")
        self.everyone = self._form([range(self.size)], patience)
        self._impatient = self._form([range(self.size)], self.timeout)
        self._nodes = self._gather([socket.gethostname(), os.environ.get("GROUP_RANK")])
        self.hosts = [self._nodes.index(node) for node in self._nodes]
        """For each rank, the first rank on its host."""

    @property
    def local_ranks(self) -> list[int]:
        return [rank for rank, host in enumerate(self.hosts) if host == self.hosts[self.rank]]

    def new_groups(
        self, members: Sequence[Sequence[int]], backend: str = "gloo", native: bool = False
    ) -> ProcessGroup:
        """Form a process group of each list of ranks, on all ranks, and return this rank's."""
        self.gather(None)  # A slow or failed start shows here, and not as a timeout below.
        own = self._form(members, self.timeout, backend, native)
        if own.is_nccl:  # NCCL can hang if a group's first call is a send that some rank skips.
            with loopback_on_one_host():  # It connects at its first call.
                own.sum_on_all(self.traffic, torch.zeros(1, device="cuda"))
        return own

    def start_training(self) -> None:
        """From here on, a silent rank is given up on after `timeout`."""
        self.gather(None)
        self.everyone, self.traffic = self._impatient, Traffic("agreeing on the next step")

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, sent as JSON. Raises the error of a rank that failed instead."""
        held, self.held_error = self.held_error, None
        try:
            replies = self._gather([value, held and [type(held).__name__, redact(str(held))]])
        except PeerError as lost:
            raise held or lost from None
        if failures := {rank: failure for rank, (_, failure) in enumerate(replies) if failure}:
            raise self._shared(failures, held)
        return [value for value, _ in replies]

    def broadcast(self, tensors: Sequence[Tensor]) -> None:
        """Overwrite a model's tensors with rank 0's."""
        sizes = self.gather([tensor.nbytes for tensor in tensors])
        if any(size != sizes[0] for size in sizes):
            raise InputError(
                "The ranks built models of different sizes: give them the same settings."
            )
        for tensor in (tensor for tensor in tensors if tensor.numel() and self.size > 1):
            sent = tensor.contiguous()
            self.everyone.broadcast(self.traffic, sent.view(-1).view(torch.uint8))
            tensor.copy_(sent)

    def from_first_rank(self, own: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Rank 0's tensors, whose names and shapes the others need not know."""
        forms = {name: [str(t.dtype).removeprefix("torch."), t.shape] for name, t in own.items()}
        tensors = {
            name: own[name] if self.rank == 0 else torch.empty(shape, dtype=getattr(torch, dtype))
            for name, (dtype, shape) in self.gather(forms)[0].items()
        }
        self.broadcast([*tensors.values()])
        return tensors

    def bytes_from_first_rank(self, own: Mapping[str, bytes]) -> Mapping[str, bytes]:
        """Rank 0's files, by name."""
        if self.size == 1:
            return own
        sent = {k: torch.frombuffer(bytearray(v), dtype=torch.uint8) for k, v in own.items()}
        return {name: t.numpy().tobytes() for name, t in self.from_first_rank(sent).items()}

    @contextmanager
    def holding_errors(self) -> Iterator[None]:
        """Keep this rank's failure for the next `gather`, so that it stays in step until then."""
        try:
            yield
        except DistsgdaError as error:
            if error.on_every_rank or not error.is_shared:
                raise
            self.held_error = self.held_error or error

    @contextmanager
    def sharing_errors(self) -> Iterator[None]:
        """Make a refusal by some ranks the refusal of all, wherever the others next gather."""
        with self.holding_errors():
            yield
        self.gather(None)

    def close(self) -> None:
        while self._handles:
            dist.destroy_process_group(self._handles.pop())

    def _form(
        self,
        members: Sequence[Sequence[int]],
        timeout: timedelta,
        backend: str = "gloo",
        native: bool = False,
    ) -> ProcessGroup:
        try:
            with patient_threads(), loopback_on_one_host():
                handles = [
                    dist.new_group([*t], timeout, backend) if t[1:] else None for t in members
                ]
        except RuntimeError as error:
            raise_if_out_of_memory(error)
            raise PeerError(
                f"Rank {self.rank} was waiting for the other ranks while forming groups, "
                "and one of them left or stayed silent."
            ) from error
        ranks, handle = next(
            own for own in zip(members, handles, strict=True) if self.rank in own[0]
        )
        self._handles += [handle] if handle else []
        return ProcessGroup(handle, ranks, self.rank, native)

    def _gather(self, value: Any) -> list[Any]:
        text = json.dumps(value).encode()
        if self.size == 1:
            return [json.loads(text)]
        lengths = torch.zeros(self.size, dtype=torch.int64)
        lengths[self.rank] = len(text)
        self.everyone.sum_on_all(self.traffic, lengths)
        texts = torch.zeros(int(lengths.sum()), dtype=torch.uint8)
        parts = texts.split(lengths.tolist())
        parts[self.rank].copy_(torch.frombuffer(bytearray(text), dtype=torch.uint8))
        self.everyone.sum_on_all(self.traffic, texts)
        return [json.loads(part.numpy().tobytes()) for part in parts]

    def _shared(self, failures: dict[int, Any], own: DistsgdaError | None) -> DistsgdaError:
        """The first rank's failure, which says where it happened unless that is plain."""
        rank, (name, message) = min(failures.items())
        if own and redact(str(own)) == message:  # With the cells of a file that others do not get.
            message = str(own)
        if len(failures) < self.size and (rank > 0 or any(self.hosts)):
            message = f"On rank {rank} ({self._nodes[rank][0]}): {message}"
        kinds = {kind.__name__: kind for kind in DistsgdaError.__subclasses__()}
        error = own if own and str(own) == message else kinds[name](message)
        error.on_every_rank = True
        return error


def announce(error: DistsgdaError) -> DistsgdaError:
    """Join the other ranks only to tell them of a refusal, and return the one that all now have."""
    if dist.is_initialized():
        return error
    try:
        with WorldGroup(START_UP_SECONDS).sharing_errors():
            raise error
    except DistsgdaError as shared:
        return shared if shared.on_every_rank else error


def wait_for_all() -> None:
    """Hold every rank until all arrive. torchrun kills the rest as soon as one rank exits."""
    with suppress(RuntimeError):
        if dist.is_initialized() and (arrived := dist.barrier(async_op=True)):
            arrived.wait(LEAVING)


@contextmanager
def patient_threads() -> Iterator[None]:
    """Keep threads that start within it from taking a running thread's core when they wake.

    Gloo's socket thread spins while a connection's lock is taken. If it wakes on the core of the
    thread that holds that lock, it burns a whole time slice. With more ranks than cores, that
    makes a small message several times slower.
    """
    if sys.platform != "linux" or os.sched_getscheduler(0) != os.SCHED_OTHER:
        yield
        return
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    try:
        yield
    finally:
        os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
