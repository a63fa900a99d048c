"""All the processes of a run."""

import json
import os
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from distsgda.comm.group import Group, Traffic
from distsgda.comm.rendezvous import connect, is_launched, loopback_on_one_host
from distsgda.comm.scheduling import patient_threads
from distsgda.errors import DistsgdaError, InputError, PeerError, StorageError
from distsgda.out_of_memory import raise_if_out_of_memory

START_UP_SECONDS = 60.0
"""The least that ranks wait for each other while they import, load data and compile."""
LEAVING = timedelta(seconds=5)
"""How long a rank that has reported a failure waits for the others to do so."""


class World:
    """Ranks agree on everything through `gather`, errors included."""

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

    def groups(
        self, teams: Sequence[Sequence[int]], backend: str = "gloo", native: bool = False
    ) -> Group:
        """Form every team, on every rank in one order, and return this rank's."""
        self.gather(None)  # A slow or failed start shows here, and not as a timeout below.
        own = self._form(teams, self.timeout, backend, native)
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
            replies = self._gather([value, held and [held.exit_code, str(held)]])
        except PeerError as lost:
            raise held or lost from None
        if failures := {rank: failure for rank, (_, failure) in enumerate(replies) if failure}:
            raise self._shared(failures, held)
        return [value for value, _ in replies]

    @contextmanager
    def holding_errors(self) -> Iterator[None]:
        """Keep this rank's failure for the next `gather`, so that it stays in step until then."""
        try:
            yield
        except (InputError, StorageError) as error:
            if error.on_every_rank:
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
        teams: Sequence[Sequence[int]],
        timeout: timedelta,
        backend: str = "gloo",
        native: bool = False,
    ) -> Group:
        try:
            with patient_threads(), loopback_on_one_host():
                handles = [dist.new_group([*t], timeout, backend) if t[1:] else None for t in teams]
        except RuntimeError as error:
            raise_if_out_of_memory(error)
            raise PeerError(
                f"Rank {self.rank} was waiting for the other ranks while forming groups, "
                "and one of them left or stayed silent."
            ) from error
        ranks, handle = next(own for own in zip(teams, handles, strict=True) if self.rank in own[0])
        self._handles += [handle] if handle else []
        return Group(handle, ranks, self.rank, native)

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
        rank, (exit_code, message) = min(failures.items())
        if len(failures) < self.size and (rank > 0 or any(self.hosts)):
            message = f"On rank {rank} ({self._nodes[rank][0]}): {message}"
        kind = StorageError if exit_code == StorageError.exit_code else InputError
        error = own if own and str(own) == message else kind(message)
        error.on_every_rank = True
        return error


def announce(error: DistsgdaError) -> DistsgdaError:
    """Join the other ranks only to tell them of a refusal, and return the one that all now have."""
    if dist.is_initialized():
        return error
    try:
        with World(START_UP_SECONDS).sharing_errors():
            raise error
    except DistsgdaError as shared:
        return shared if shared.on_every_rank else error


def wait_for_all() -> None:
    """Hold every rank until all arrive. torchrun kills the rest as soon as one rank exits."""
    with suppress(RuntimeError):
        if dist.is_initialized() and (arrived := dist.barrier(async_op=True)):
            arrived.wait(LEAVING)
