"""The end of a round for large models, when all ranks are on one host.

Their models lie in shared memory. Each rank mixes and measures some columns of all the workers,
as a single process would, so no model is sent anywhere.
"""

import sys
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from distsgda.comm.group import SMALL_BYTES
from distsgda.comm.queueing import CoreQueue
from distsgda.comm.sharing import shared_zeros
from distsgda.comm.team import Team
from distsgda.comm.world import World
from distsgda.engine.stack import Stack, mixed_width
from distsgda.layout import Layout
from distsgda.measure.stability import Series
from distsgda.training.clock import Clock
from distsgda.training.exchange import Exchange
from distsgda.training.experiment import Experiment


class Pool:
    def __init__(self, world: World, layout: Layout, by_rank: Sequence[Sequence[Tensor]]) -> None:
        """Each rank has a stack's mixed columns for each side that it holds."""
        self.world, self.own = world, by_rank[world.rank]
        self.sides: list[list[Tensor]] = [[] for _ in range(1 + layout.paired)]
        """Each side's stacks, in the order of their workers."""
        for rank, stacks in enumerate(by_rank):
            for side, stack in zip(layout.at(rank).sides, stacks, strict=True):
                self.sides[side].append(stack)


def pool_of(experiment: Experiment, world: World, replicates: int) -> Pool | None:
    """None where models travel as messages."""
    config, layout, game = experiment.config, experiment.layout, experiment.game
    width = mixed_width(experiment.step.slots)
    suits = (
        config.shared_memory
        and sys.platform == "linux"
        and game.device.type == "cpu"
        and 1 < world.size == len(world.local_ranks)
        # A small model is sent as quickly as the ranks could agree to look at it.
        and width * game.dtype.itemsize > SMALL_BYTES
        # These ask for messages, or act on whole models.
        and (config.allreduce, config.compression.name) == ("auto", "none")
        and not experiment.step.rule.acts_at_round_end
        # A rank with data of its own shows its model to its neighbours alone.
        and not experiment.data.private
    )
    if not all(world.gather(suits)):
        return None
    shapes = [(replicates, len(layout.at(rank).held), width) for rank in range(world.size)]
    # A mapping for each side, since twins must be aligned alike.
    by_side = [shared_zeros(world, shapes, game.dtype) for _ in layout.sides]
    return Pool(world, layout, [*zip(*by_side, strict=True)]) if all(by_side) else None


class PooledExchange(Exchange):
    def __init__(
        self, experiment: Experiment, stacks: list[Stack], team: Team, clock: Clock, pool: Pool
    ) -> None:
        layout = experiment.layout
        whole = Layout(layout.workers, 1, "inline" if layout.paired else "off")
        alone = Team(World(experiment.config.timeout, alone=True), whole, "gloo", native=False)
        share = layout.rank, layout.processes
        super().__init__(replace(experiment, layout=whole), stacks, alone, clock, pool.sides, share)
        self.team, self.world, self._token = team, pool.world, torch.zeros(1)
        self.queue = CoreQueue(pool.world, team.mixing)

    def begin_round(self) -> None:
        self.queue.enter()
        self.clock.lap("waiting")

    def finish_round(self, round: int, block: range) -> None:
        self.queue.leave_and_meet()
        self.clock.lap("waiting")
        super().finish_round(round, block)
        # No rank may step until all its columns are mixed.
        self.world.everyone.sum_on_all(self.team.mixing, self._token)
        self.clock.lap("mixing")

    def finish_block(self) -> Series:
        self.world.everyone.sum_on_first(self.team.measuring, self.meter.squares)
        return super().finish_block()
