"""The models, cut into chunks of columns that are mixed and measured while in the cache.

A large model has many chunks. A small one has a single chunk that keeps its copies from many
rounds, so that they are measured together.
"""

import math
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from distsgda.problems.functional import CACHE_LINE

CHUNK_BYTES = 2**19
"""A few chunks fit a core's cache."""
MESSAGE_BYTES = 2**21
"""Between processes a large model goes in chunks of this size."""
GPU_CHUNK_BYTES = 2**27
"""On a GPU it is the number of launches that costs."""
MOST_ROUNDS, FEWEST_COLUMNS = 100, 1024


class Scratch:
    """Working memory that is allocated once and reused in every round."""

    def __init__(self, like: Tensor) -> None:
        self.dtype, self.device = like.dtype, like.device
        self._memory: dict[Hashable, Tensor] = {}
        self._views: dict[Hashable, Tensor] = {}

    def __call__(self, name: Hashable, *shape: int) -> Tensor:
        """A contiguous tensor with any content. Tensors of one name share their memory."""
        view = self._views.get((name, shape))
        if view is None:
            size = math.prod(shape)
            if name not in self._memory or len(self._memory[name]) < size:
                self._memory[name] = torch.zeros(size, dtype=self.dtype, device=self.device)
            view = self._views[name, shape] = self._memory[name][:size].view(shape)
        return view


class Buffer(NamedTuple):
    """A contiguous tensor for all of a chunk's workers, and the part of it for each stack."""

    whole: Tensor
    parts: Sequence[Tensor]

    def read(self, stacks: Sequence[Tensor]) -> Tensor:
        for part, stack in zip(self.parts, stacks, strict=True):
            part.copy_(stack)
        return self.whole

    def write(self, stacks: Sequence[Tensor]) -> None:
        for part, stack in zip(self.parts, stacks, strict=True):
            stack.copy_(part)


class Chunk:
    """Some columns of each side's models, with their copies from before and after mixing.

    `before` has the first side held, and `after` each side, as [rounds, replicates, workers,
    columns]. `after` has a single worker if mixing makes them all equal.
    """

    def __init__(
        self, sides: list[list[Tensor]], columns: slice, depth: int, equal: bool, scratch: Scratch
    ) -> None:
        self.columns, self.depth = columns, depth
        self.models = [[stack[..., columns] for stack in stacks] for stacks in sides]
        held = [stack.shape[1] for stack in sides[0]]
        replicates, width = len(sides[0][0]), columns.stop - columns.start
        self.before = scratch("before", depth, replicates, sum(held), width)
        shape = depth, replicates, 1 if equal else sum(held), width
        self.after = [scratch(("after", side), *shape) for side in range(len(sides))]
        self.filled = 0
        """The rounds whose copies have not been measured yet."""

        def buffer(tensor: Tensor) -> Buffer:
            return Buffer(tensor, tensor.expand(-1, sum(held), -1).split(held, 1))

        by_round = zip(self.before, *self.after, strict=True)
        self._buffers = [[*map(buffer, tensors)] for tensors in by_round]

    def buffers(self) -> list[Buffer]:
        """This round's `before`, and then its `after` of each side."""
        return self._buffers[self.filled]


class Chunks:
    """The chunks that this process mixes."""

    def __init__(
        self,
        sides: list[list[Tensor]],
        workers: int,
        equal: bool,
        whole: bool = False,
        sent: bool = False,
        share: tuple[int, int] = (0, 1),
    ) -> None:
        """Cut each side's stacks, which are [replicates, workers, columns].

        Args:
            workers: The most that any process holds, so that all processes cut alike.
            equal: Whether mixing makes all workers equal.
            whole: Whether a hook needs whole models, in one chunk.
            sent: Whether the run has several processes.
            share: (i, n) takes the i-th of n shares of the columns. Shares meet at cache lines.
        """
        like = sides[0][0]
        replicates, _, width = like.shape
        column_bytes = replicates * workers * like.itemsize
        chunk_bytes = GPU_CHUNK_BYTES if like.is_cuda else CHUNK_BYTES
        size = max(chunk_bytes, MESSAGE_BYTES * sent) // column_bytes
        size = width if whole else max(FEWEST_COLUMNS, size - size % CACHE_LINE)
        depth = max(1, min(MOST_ROUNDS, chunk_bytes // (column_bytes * width)))
        lines, (own, shares) = math.ceil(width / CACHE_LINE), share
        start, stop = (min(width, n * lines // shares * CACHE_LINE) for n in (own, own + 1))
        spans = (slice(first, min(first + size, stop)) for first in range(start, stop, size))
        self.equal, self.whole, scratch = equal, whole, Scratch(like)
        self.chunks = [Chunk(sides, span, depth, equal, scratch) for span in spans]

    def __iter__(self) -> Iterator[Chunk]:
        return iter(self.chunks)

    def add_other_shares(self, sums: Tensor) -> None:
        """Complete sums over this process's columns. Here it has them all."""
