"""Apply W to the workers of one side, across the processes that hold them."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

import numpy as np
import torch
from torch import Tensor

from distsgda.comm.codecs import Codec
from distsgda.comm.group import Group, Traffic
from distsgda.comm.maps import WorkerMap
from distsgda.comm.scratch import Scratch
from distsgda.layout import Layout
from distsgda.topology import Network

if TYPE_CHECKING:
    from scipy.sparse import csr_array


class Mixer(Protocol):
    """Works on contiguous tensors of the shape [replicates, workers held, columns]."""

    distinct: int
    """How many workers the result has: 1 if mixing makes them all equal."""

    def mix(self, source: Tensor, out: Tensor, round: int) -> None: ...

    def transfers(self, round: int) -> int:
        """How many models the workers would send in all, if each were its own process."""


class AllReduce:
    """The complete graph: sum in each process, then over the processes."""

    distinct = 1

    def __init__(self, layout: Layout, team: Group, traffic: Traffic) -> None:
        self.workers, self.team, self.traffic = layout.workers, team, traffic

    def mix(self, source: Tensor, out: Tensor, round: int) -> None:
        torch.sum(source, 1, keepdim=True, out=out)
        self.team.sum_on_all(self.traffic, out).div_(self.workers)

    def transfers(self, round: int) -> int:
        return 2 * (self.workers - 1)


@dataclass(frozen=True)
class Link:
    """The edges between this process and one other, as one message each way."""

    peer: int
    pack: WorkerMap
    unpack: WorkerMap
    incoming: int


@dataclass(frozen=True)
class Plan:
    local: WorkerMap
    links: list[Link]
    transfers: int


class Gossip:
    """Any graph: send/recv along the edges that leave this process, and along no others."""

    def __init__(
        self,
        network: Network,
        layout: Layout,
        team: Group,
        traffic: Traffic,
        like: Tensor,
        codec: Codec | None = None,
    ) -> None:
        self.network, self.layout, self.team, self.traffic = network, layout, team, traffic
        self.like, self.codec = like, codec
        self.distinct = len(layout.held)
        self.scratch, self._bytes = Scratch(like), Scratch(like.new_empty(0, dtype=torch.uint8))
        self._starts = np.array([layout.workers_of(part).start for part in range(layout.parts)])
        self._plans: dict[int, Plan] = {}

    def mix(self, source: Tensor, out: Tensor, round: int) -> None:
        plan = self._plan(round)
        plan.local.apply(source, out)
        if not plan.links:
            return
        replicates, _, width = source.shape
        sends, receives = [], []
        for place, link in enumerate(plan.links):
            outbox = source
            if link.pack.weight != 1:
                outbox = link.pack.apply(
                    source, self.scratch(("out", place), replicates, link.pack.rows, width)
                )
            sends.append((outbox, link.peer))
            receives.append(
                (self.scratch(("in", place), replicates, link.incoming, width), link.peer)
            )
        self._exchange(sends, receives)
        for link, (inbox, _) in zip(plan.links, receives, strict=True):
            link.unpack.apply(inbox, out, add=True)

    def transfers(self, round: int) -> int:
        return self._plan(round).transfers

    def payload(self, name: Hashable, rows: Tensor) -> Tensor:
        """Room for these rows in the codec's bytes."""
        assert self.codec is not None
        return self._bytes(name, *rows.shape[:2], self.codec.row_bytes(rows.shape[2], rows.dtype))

    def _exchange(
        self, sends: list[tuple[Tensor, int]], receives: list[tuple[Tensor, int]]
    ) -> None:
        codec = self.codec
        if codec is None:
            return self.team.exchange(self.traffic, sends, receives)
        packed = [
            (codec.encode(box, self.payload(("out", i), box)), peer)
            for i, (box, peer) in enumerate(sends)
        ]
        payloads = [(self.payload(("in", i), box), peer) for i, (box, peer) in enumerate(receives)]
        self.team.exchange(self.traffic, packed, payloads)
        for (payload, _), (box, _) in zip(payloads, receives, strict=True):
            codec.decode(payload, box)
        return None

    def _plan(self, round: int) -> Plan:
        period = self.network.period
        phase = round if period is None else round % period
        if phase not in self._plans:
            if period is None:
                self._plans.clear()
            self._plans[phase] = self._make_plan(self.network.matrix(round))
        return self._plans[phase]

    def _make_plan(self, matrix: "csr_array") -> Plan:
        matrix = _with_exact_row_sums(matrix, self.like.dtype)
        transfers = matrix.nnz - np.count_nonzero(matrix.diagonal())
        if self.layout.parts == 1:
            return Plan(WorkerMap(matrix, self.like), [], int(transfers))
        own = matrix[_span(self.layout.held)]
        peers = np.unique(np.searchsorted(self._starts, own.indices, side="right") - 1).tolist()
        links = [
            self._link(peer, own[:, _span(self.layout.workers_of(peer))])
            for peer in peers
            if peer != self.layout.part
        ]
        return Plan(WorkerMap(own[:, _span(self.layout.held)], self.like), links, int(transfers))

    def _link(self, peer: int, block: "csr_array") -> Link:
        """`block` has a row for each of our workers, and a column for each of the peer's.

        A message holds either the models that have an edge, or the weighted sums that their
        neighbours need, whichever are fewer. Sums cannot be compressed as the models were.
        """
        from scipy.sparse import eye_array

        ours, theirs = (np.unique(ends) for ends in block.nonzero())
        pick_ours = eye_array(block.shape[0], format="csr")[ours]
        send_sums = self.codec is None and len(theirs) < len(ours)
        receive_sums = self.codec is None and len(ours) < len(theirs)
        pack = block[:, theirs].T.tocsr() if send_sums else pick_ours
        unpack = pick_ours.T.tocsr() if receive_sums else block[:, theirs]
        return Link(peer, WorkerMap(pack, self.like), WorkerMap(unpack, self.like), unpack.shape[1])


def _span(workers: range) -> slice:
    return slice(workers.start, workers.stop)


def _with_exact_row_sums(matrix: "csr_array", dtype: torch.dtype) -> "csr_array":
    """Round W so that its rows still sum to 1.

    Three float32 thirds sum to 1 + 3e-8, which would inflate every model in every round.
    """
    if dtype == torch.float64:
        return matrix
    matrix = matrix.copy()
    matrix.data = matrix.data.astype(np.float32).astype(np.float64)
    rows = np.repeat(np.arange(matrix.shape[0]), np.diff(matrix.indptr))
    excess = np.bincount(rows, matrix.data) - 1
    on_diagonal = rows == matrix.indices
    matrix.data[on_diagonal] -= excess[rows[on_diagonal]]
    return matrix
