"""Engines that take one replica at a time through all the steps of a round."""

import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor
from torch.fx import GraphModule

from distsgda import trees
from distsgda.data.rows import Batch, Rows
from distsgda.engine.draws import Draw, Draws
from distsgda.engine.eager import as_function
from distsgda.engine.fusion import in_place
from distsgda.engine.stack import Stack
from distsgda.engine.step import Given, LocalStep, assign
from distsgda.seeding import seed_globals

Replica = tuple[int, int]
"""A stack's place among the sides held, and a replica's place in that stack."""
BRIEF_OPERATION = 4e-6
"""Seconds. With shorter operations, threads lose more at the interpreter's lock than they gain."""


class Serial:
    def __init__(self, stacks: Sequence[Stack], table: Rows) -> None:
        self.table = table
        self.leaves: dict[Replica, Sequence[Tensor]] = {
            (side, index): leaves
            for side, stack in enumerate(stacks)
            for index, leaves in enumerate(zip(*map(Tensor.unbind, stack.leaves()), strict=True))
        }

    def take_steps(
        self,
        apply: Callable[[Sequence[Tensor], Batch, Given], object],
        replica: Replica,
        steps: Sequence[Draw],
        draws: Draws,
    ) -> None:
        side, index = replica
        for rows, given in steps:
            batch = self.table.take(rows[side][index, : draws.batch_sizes[index]])
            apply(self.leaves[replica], batch, given.of(index))


class Loop(Serial):
    """Plain PyTorch, which runs anything. Twins get the same global random state."""

    def __init__(self, step: LocalStep, stacks: Sequence[Stack], table: Rows) -> None:
        super().__init__(stacks, table)
        self.step = step

    def advance(self, steps: Iterable[Draw], draws: Draws, round: int) -> None:
        steps, seeds = list(steps), draws.loss_seeds(round)
        for replica in self.leaves:
            seed_globals(seeds[replica[1]])
            self.take_steps(self._apply, replica, steps, draws)

    def _apply(self, leaves: Sequence[Tensor], batch: Batch, given: Given) -> None:
        assign(leaves, self.step(leaves, batch, given))


class InPlace(Serial):
    """For large models: each stays in the cache for a round, and each core takes its own."""

    def __init__(self, step: GraphModule, stacks: Sequence[Stack], table: Rows) -> None:
        super().__init__(stacks, table)
        fused = in_place(step)
        self.graph, self.operations = as_function(fused), len(fused.graph.nodes)
        self.one_at_a_time = False
        threads = torch.get_num_threads()
        # A thread count set inside a thread applies to that thread alone.
        self.pool = (
            ThreadPoolExecutor(threads, __name__, initializer=torch.set_num_threads, initargs=(1,))
            if 1 < threads <= len(self.leaves)
            else None
        )

    def advance(self, steps: Iterable[Draw], draws: Draws, round: int) -> None:
        drawn = list(steps)

        @torch.inference_mode()
        def run(replica: Replica) -> float:
            began = time.thread_time()
            self.take_steps(self._apply, replica, drawn, draws)
            return (time.thread_time() - began) / len(drawn) / self.operations

        if self.pool is None:
            list(map(run, self.leaves))
        elif self.one_at_a_time:
            self.pool.submit(list, map(run, self.leaves)).result()
        else:  # A clock may decide this, since a replica has one thread either way.
            self.one_at_a_time = min(self.pool.map(run, self.leaves)) < BRIEF_OPERATION

    def _apply(self, leaves: Sequence[Tensor], batch: Batch, given: Given) -> None:
        self.graph(*leaves, *trees.leaves(batch), *given.tensors())
