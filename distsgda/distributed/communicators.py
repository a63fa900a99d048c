"""Communicators, which apply the mixing matrix W: by all-reduce, or by send/recv on a graph."""

import warnings
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from distsgda.distributed.chunks import Chunk, Chunks, Scratch
from distsgda.distributed.compression import Bfloat16, Codec, row_bytes
from distsgda.distributed.layout import Layout
from distsgda.distributed.process_group import ProcessGroup, Traffic
from distsgda.distributed.shadow_group import ProcessGroups
from distsgda.topology import Network

if TYPE_CHECKING:
    from scipy.sparse import csr_array


DENSE_ENTRIES = 256 * 256
"""On a GPU, matrices up to this size are kept dense. On a CPU the sparse product is quicker."""


class Communicator:
    """Applies the mixing matrix W to the workers of one side, across the processes that hold them.

    This base class leaves the models as they are, for a round hook that mixes them itself.
    """

    makes_equal = False
    """Whether all workers are equal afterwards, so that `apply` may write just one."""
    codec: Codec | None = None

    def mix(self, chunks: Chunks, round: int, after_each: Callable[[Chunk], None]) -> None:
        """Replace each side's models z by Wz. `after_each` gets a chunk that is in the cache."""
        for chunk in chunks:
            before, *afters = chunk.buffers()
            # Backwards, so that `before` is left holding the first side.
            for side in reversed(range(len(afters))):
                models = chunk.models[side]
                as_is = side and len(models) == 1 and models[0].is_contiguous()
                self.apply(models[0] if as_is else before.read(models), afters[side].whole, round)
                afters[side].write(models)
            after_each(chunk)

    def apply(self, source: Tensor, out: Tensor, round: int) -> None:
        """Write W·source to `out`. Both are contiguous [replicates, workers held, columns]."""
        out.copy_(source)

    def transfers(self, round: int) -> int:
        """How many rows the workers would send in all, if each were its own process."""
        return 0

    def bytes_sent(self, rows: Tensor, round: int) -> int:
        """The bytes of those transfers, for one replicate of such rows."""
        return self.transfers(round) * row_bytes(rows, self.codec)


class AllReduceCommunicator(Communicator):
    """Averages by all-reduce, for the complete graph of Local-SGDA."""

    makes_equal = True

    def __init__(self, workers: int, group: ProcessGroup, traffic: Traffic, like: Tensor) -> None:
        self.workers, self.group, self.traffic = workers, group, traffic
        self.scratch = Scratch(like)

    def apply(self, source: Tensor, out: Tensor, round: int) -> None:
        mean = out if out.shape[1] == 1 else self.scratch("mean", len(out), 1, out.shape[2])
        torch.sum(source, 1, keepdim=True, out=mean)
        self.group.sum_on_all(self.traffic, mean).div_(self.workers)
        if mean is not out:
            out.copy_(mean)

    def transfers(self, round: int) -> int:
        return 2 * (self.workers - 1)


class GossipCommunicator(Communicator):
    """Applies any W by send/recv with the graph's neighbours, for Local-DSGDA, as on a ring."""

    def __init__(
        self,
        network: Network,
        layout: Layout,
        group: ProcessGroup,
        traffic: Traffic,
        like: Tensor,
        codec: Codec | None = None,
    ) -> None:
        self.network, self.layout, self.group, self.traffic = (network, layout, group, traffic)
        self.like, self.codec = like, codec
        self.scratch, self._bytes = Scratch(like), Scratch(like.new_empty(0, dtype=torch.uint8))
        self._starts = np.array([layout.workers_of(part).start for part in range(layout.parts)])
        self._by_phase: dict[int, Routes] = {}

    def apply(self, source: Tensor, out: Tensor, round: int) -> None:
        routes = self._routes(round)
        routes.local.apply(source, out)
        if not routes.links:
            return
        replicates, _, width = source.shape
        sends, receives = [], []
        for place, link in enumerate(routes.links):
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
        for link, (inbox, _) in zip(routes.links, receives, strict=True):
            link.unpack.apply(inbox, out, add=True)

    def transfers(self, round: int) -> int:
        return self._routes(round).transfers

    def _payload(self, name: Hashable, rows: Tensor) -> Tensor:
        """Room for these rows in the codec's bytes."""
        assert self.codec is not None
        return self._bytes(name, *rows.shape[:2], self.codec.row_bytes(rows.shape[2], rows.dtype))

    def _exchange(
        self, sends: list[tuple[Tensor, int]], receives: list[tuple[Tensor, int]]
    ) -> None:
        codec = self.codec
        if codec is None:
            return self.group.exchange(self.traffic, sends, receives)
        packed = [
            (codec.encode(box, self._payload(("out", i), box)), peer)
            for i, (box, peer) in enumerate(sends)
        ]
        payloads = [(self._payload(("in", i), box), peer) for i, (box, peer) in enumerate(receives)]
        self.group.exchange(self.traffic, packed, payloads)
        for (payload, _), (box, _) in zip(payloads, receives, strict=True):
            codec.decode(payload, box)
        return None

    def _routes(self, round: int) -> "Routes":
        period = self.network.period
        phase = round if period is None else round % period
        if phase not in self._by_phase:
            if period is None:
                self._by_phase.clear()
            self._by_phase[phase] = self._make_routes(self.network.matrix(round))
        return self._by_phase[phase]

    def _make_routes(self, matrix: "csr_array") -> "Routes":
        matrix = _with_exact_row_sums(matrix, self.like.dtype)
        transfers = matrix.nnz - np.count_nonzero(matrix.diagonal())
        if self.layout.parts == 1:
            return Routes(WorkerMap(matrix, self.like), [], int(transfers))
        own = matrix[_span(self.layout.held)]
        peers = np.unique(np.searchsorted(self._starts, own.indices, side="right") - 1).tolist()
        links = [
            self._link(peer, own[:, _span(self.layout.workers_of(peer))])
            for peer in peers
            if peer != self.layout.part
        ]
        return Routes(WorkerMap(own[:, _span(self.layout.held)], self.like), links, int(transfers))

    def _link(self, peer: int, block: "csr_array") -> "Link":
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


class RoundedGossipCommunicator(GossipCommunicator):
    """Gossip with compressed messages q: z ← z + Wq − q, which keeps the average exactly."""

    def apply(self, source: Tensor, out: Tensor, round: int) -> None:
        assert self.codec is not None
        sent = self.scratch("compressed", *source.shape)
        self.codec.decode(self.codec.encode(source, self._payload("own", source)), sent)
        super().apply(sent, out, round)
        out.sub_(sent).add_(source)


def communicator_for(
    network: Network, groups: ProcessGroups, like: Tensor, codec: Codec | None = None
) -> Communicator:
    """The communicator that applies the network's W to tensors of the kind of `like`."""
    if network.is_complete and codec is None:
        return AllReduceCommunicator(network.workers, groups.side, groups.mixing, like)
    kind = RoundedGossipCommunicator if isinstance(codec, Bfloat16) else GossipCommunicator
    return kind(network, groups.layout, groups.side, groups.mixing, like, codec)


class WorkerMap:
    """A matrix that acts on the worker axis of [replicates, workers, columns]."""

    def __init__(self, matrix: "csr_array", like: Tensor) -> None:
        rows, columns = matrix.shape
        self.rows, replicates = rows, len(like)
        self.weight = float(matrix.sum()) if rows == columns == 1 else None
        self.edges: list[tuple[Tensor, ...]] = []
        if like.is_cuda and rows * columns <= DENSE_ENTRIES:
            self.matrix = torch.from_numpy(matrix.toarray()).to(like).expand(replicates, -1, -1)
            return
        if like.is_cuda:  # Its sparse product adds in no fixed order, which would part the twins.
            entries = matrix.tocoo()
            parts = entries.row.astype(np.int64), entries.col.astype(np.int64), entries.data
            ours, theirs, weights = (torch.as_tensor(part, device=like.device) for part in parts)
            pieces = (part.split(rows) for part in (ours, theirs, weights.to(like)[:, None]))
            self.edges = [*zip(*pieces, strict=True)]
            return
        # One diagonal block for each replicate makes it a single product.
        blocks = np.arange(replicates)[:, None]
        starts = np.append(matrix.indptr[:-1] + blocks * matrix.nnz, replicates * matrix.nnz)
        with warnings.catch_warnings(action="ignore"):  # That sparse tensors are in beta.
            self.matrix = torch.sparse_csr_tensor(
                torch.from_numpy(starts).int(),
                torch.from_numpy((matrix.indices + blocks * columns).ravel()).int(),
                torch.from_numpy(np.tile(matrix.data, replicates)),
                (replicates * rows, replicates * columns),
                dtype=like.dtype,
                device=like.device,
            )

    def apply(self, source: Tensor, out: Tensor, add: bool = False) -> Tensor:
        """Write the product to the contiguous `out`, or add it to what is there."""
        if self.weight is not None:
            if add:
                return out.add_(source, alpha=self.weight)
            return torch.mul(source, self.weight, out=out)
        if self.edges:
            out = out if add else out.zero_()
            for ours, theirs, weights in self.edges:
                out.index_add_(1, ours, source.index_select(1, theirs).mul_(weights))
            return out
        if self.matrix.is_sparse_csr:
            out.flatten(0, 1).addmm_(self.matrix, source.flatten(0, 1), beta=int(add))
            return out
        return out.baddbmm_(self.matrix, source, beta=int(add))


@dataclass(frozen=True)
class Link:
    """The edges between this process and one other, as one message each way."""

    peer: int
    pack: WorkerMap
    unpack: WorkerMap
    incoming: int


@dataclass(frozen=True)
class Routes:
    """One round's W, as the part within this process and the links to others."""

    local: WorkerMap
    links: list[Link]
    transfers: int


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
