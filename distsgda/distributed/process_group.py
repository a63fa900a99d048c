"""A process group: some ranks, and the ways to move tensors and files between them."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from distsgda.errors import PeerError, raise_if_out_of_memory

Message = tuple[Tensor, int]
"""A contiguous tensor, and the peer's place in the group."""

SMALL_BYTES = 256 * 1024
"""Up to here, a sum over gloo is quicker by send/recv than by all_reduce."""
FAN_IN = 8
"""How many ranks report to one in a sum by send/recv. Larger groups form a tree."""


@dataclass
class Traffic:
    """What this rank has sent for one purpose."""

    purpose: str
    bytes: int = 0
    messages: int = 0


class ProcessGroup:
    """Some ranks that exchange tensors. `handle` is torch's group, or None for a single rank."""

    def __init__(self, handle: Any, ranks: Sequence[int], rank: int, native: bool = False) -> None:
        self.handle, self.ranks, self.native = handle, ranks, native
        self.size, self.place = len(ranks), ranks.index(rank)
        self.is_nccl = handle is not None and dist.get_backend(handle) == "nccl"
        self._children = range(
            FAN_IN * self.place + 1, min(FAN_IN * (self.place + 1) + 1, self.size)
        )
        self._parent = (self.place - 1) // FAN_IN
        self._inboxes = torch.empty(0, dtype=torch.uint8)

    def exchange(
        self, traffic: Traffic, sends: Sequence[Message] = (), receives: Sequence[Message] = ()
    ) -> None:
        """Post every message before waiting for any, since rings deadlock otherwise."""
        traffic.messages += len(sends)
        traffic.bytes += sum(tensor.nbytes for tensor, _ in sends)
        if self.is_nccl:
            return self._exchange_by_nccl(traffic, sends, receives)
        # Gloo reads a CUDA pointer as host memory, so such tensors are staged.
        inbound = [
            box if box.is_cpu else torch.empty_like(box, device="cpu") for box, _ in receives
        ]
        outbound = [tensor.cpu() for tensor, _ in sends]
        pending, peer = [], self.place
        try:
            for box, (_, peer) in zip(inbound, receives, strict=True):
                pending.append((self.handle.recv([box], peer, 0), peer))
            for tensor, (_, peer) in zip(outbound, sends, strict=True):
                pending.append((self.handle.send([tensor], peer, 0), peer))
            for request, peer in pending:  # noqa: B007
                request.wait()
        except RuntimeError as error:
            raise self._failure(f"rank {self.ranks[peer]}", traffic, error) from error
        for staged, (box, _) in zip(inbound, receives, strict=True):
            if staged is not box:
                box.copy_(staged)
        return None

    def sum_on_all(self, traffic: Traffic, tensor: Tensor) -> Tensor:
        """Replace a contiguous tensor by its sum over the group."""
        if self.size == 1:
            return tensor
        if self.is_nccl or self.native or tensor.nbytes > SMALL_BYTES:
            traffic.messages += 2 * (self.size - 1)  # As a ring all-reduce sends them.
            traffic.bytes += 2 * (self.size - 1) * tensor.nbytes // self.size
            staged = tensor if self.is_nccl else tensor.cpu()
            with self.waiting(traffic):
                dist.all_reduce(staged, group=self.handle)
            return tensor if staged is tensor else tensor.copy_(staged)
        return self.broadcast(traffic, self.sum_on_first(traffic, tensor))

    def sum_on_first(self, traffic: Traffic, tensor: Tensor) -> Tensor:
        """Replace a contiguous tensor by its sum, on the first rank. The others' are spoilt."""
        if self._children:
            inboxes = self._inboxes_like(tensor)
            self.exchange(traffic, receives=list(zip(inboxes, self._children, strict=True)))
            for inbox in inboxes:
                tensor += inbox
        if self.place > 0:
            self.exchange(traffic, sends=[(tensor, self._parent)])
        return tensor

    def broadcast(self, traffic: Traffic, tensor: Tensor) -> Tensor:
        """Replace a contiguous tensor by the first rank's."""
        if self.place > 0:
            self.exchange(traffic, receives=[(tensor, self._parent)])
        if self._children:
            self.exchange(traffic, sends=[(tensor, child) for child in self._children])
        return tensor

    def join_on_first(self, traffic: Traffic, vector: Tensor) -> Tensor:
        """All ranks' vectors, of any lengths, end to end on the first rank."""
        if self.size == 1:
            return vector
        lengths = torch.zeros(self.size, dtype=torch.int64, device=vector.device)
        lengths[self.place] = len(vector)
        self.sum_on_first(traffic, lengths)
        if self.place > 0:
            self.exchange(traffic, sends=[(vector, 0)] if len(vector) else [])
            return vector
        parts = [vector, *map(vector.new_empty, lengths[1:].tolist())]
        self.exchange(traffic, receives=[(p, i) for i, p in enumerate(parts) if i and len(p)])
        return torch.cat(parts)

    @contextmanager
    def waiting(self, traffic: Traffic) -> Iterator[None]:
        """Turns the failure of a collective into a message."""
        try:
            yield
        except RuntimeError as error:
            raise self._failure("the other ranks", traffic, error) from error

    def _exchange_by_nccl(
        self, traffic: Traffic, sends: Sequence[Message], receives: Sequence[Message]
    ) -> None:
        operations = [
            dist.P2POp(operation, tensor, self.ranks[peer], self.handle)
            for operation, messages in ((dist.irecv, receives), (dist.isend, sends))
            for tensor, peer in messages
        ]
        with self.waiting(traffic):
            for request in dist.batch_isend_irecv(operations) if operations else ():
                request.wait()

    def _inboxes_like(self, tensor: Tensor) -> tuple[Tensor, ...]:
        needed = len(self._children) * tensor.nbytes
        if len(self._inboxes) < needed or self._inboxes.device != tensor.device:
            self._inboxes = torch.empty(needed, dtype=torch.uint8, device=tensor.device)
        return self._inboxes[:needed].view(tensor.dtype).view(-1, *tensor.shape).unbind()

    def _failure(self, whom: str, traffic: Traffic, error: Exception) -> PeerError:
        raise_if_out_of_memory(error)
        silent = re.search(r"timed? ?out", str(error), re.IGNORECASE)
        cause = "no answer came within the timeout" if silent else "the connection was lost"
        return PeerError(
            f"Rank {self.ranks[self.place]} was waiting for {whom} while {traffic.purpose}, "
            f"and {cause}. The same command resumes from the last checkpoint."
        )


PIECE_BYTES = 2**23


def send_files(group: ProcessGroup, traffic: Traffic, directory: Path, peer: int) -> None:
    """Send a directory's files in pieces. Each follows its file's name, and no name ends it."""

    def send(content: bytes) -> None:
        group.exchange(traffic, sends=[(torch.tensor([len(content)]), peer)])
        if content:
            payload = torch.frombuffer(bytearray(content), dtype=torch.uint8)
            group.exchange(traffic, sends=[(payload, peer)])

    for path in sorted(directory.iterdir()):
        with path.open("rb") as file:
            while piece := file.read(PIECE_BYTES):
                send(path.name.encode())
                send(piece)
    send(b"")


def receive_files(group: ProcessGroup, traffic: Traffic, peer: int) -> Iterator[tuple[str, bytes]]:
    """The pieces that `send_files` sends, each with the name of its file."""

    def receive() -> bytes:
        length = torch.zeros(1, dtype=torch.int64)
        group.exchange(traffic, receives=[(length, peer)])
        content = torch.empty(int(length), dtype=torch.uint8)
        group.exchange(traffic, receives=[(content, peer)] if len(content) else [])
        return content.numpy().tobytes()

    while name := receive():
        # Only the last part of the name, so that a peer cannot point outside a directory.
        yield Path(name.decode()).name, receive()
