"""The end of a round: mix each side, and show the meter the models before and after."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from distsgda.comm.codecs import Bfloat16, Codec, TopK
from distsgda.comm.compression import ErrorFeedback, Rounded
from distsgda.comm.mixing import AllReduce, Gossip, Mixer
from distsgda.comm.scratch import Scratch
from distsgda.comm.team import Team
from distsgda.engine.stack import Stack
from distsgda.engine.step import assign
from distsgda.measure.stability import Meter, Series
from distsgda.problems.packing import CACHE_LINE
from distsgda.training.clock import Clock
from distsgda.training.costs import most_held
from distsgda.training.experiment import Experiment

TILE_BYTES = 2**19
"""A few tiles fit a core's cache."""
MESSAGE_BYTES = 2**21
"""Between processes a large model goes in pieces of this size."""
GPU_TILE_BYTES = 2**27
"""On a GPU it is the number of launches that costs."""
MOST_ROUNDS, FEWEST_COLUMNS = 100, 1024


class Tile:
    """Some columns of each side's stacks, and room for their copies from `depth` rounds."""

    def __init__(
        self, sides: list[list[Tensor]], columns: slice, depth: int, meter: Meter, scratch: Scratch
    ) -> None:
        self.live = [[stack[..., columns] for stack in stacks] for stacks in sides]
        held = [stack.shape[1] for stack in sides[0]]
        replicates, width = len(sides[0][0]), columns.stop - columns.start
        before = scratch("before", depth, replicates, sum(held), width)
        shape = depth, replicates, 1 if meter.uniform else sum(held), width
        after = [scratch(("after", side), *shape) for side in range(len(sides))]

        def room(tensor: Tensor) -> Room:
            return Room(tensor, tensor.expand(-1, sum(held), -1).split(held, 1))

        self.slots = [[*map(room, slot)] for slot in zip(before, *after, strict=True)]
        self.gauge = functools.cache(
            lambda filled: meter.gauge(columns, before[:filled], [side[:filled] for side in after])
        )


class Room(NamedTuple):
    """For all of a tile's workers, and the part of it for each stack."""

    whole: Tensor
    parts: Sequence[Tensor]


class Exchange:
    def __init__(
        self,
        experiment: Experiment,
        stacks: list[Stack],
        team: Team,
        clock: Clock,
        sides: list[list[Tensor]] | None = None,
        share: tuple[int, int] = (0, 1),
    ) -> None:
        """It takes the i-th of n shares of the columns of `sides`. Those default to `stacks`."""
        self.step, self.stacks, self.clock = experiment.step, stacks, clock
        self.leaves = [stack.leaves() for stack in stacks]
        sides = sides or [[stack.mixed] for stack in stacks]
        like, codec = stacks[0].mixed, _codec(experiment)
        replicates, _, width = like.shape
        self.model_bytes = codec.row_bytes(width, like.dtype) if codec else width * like.itemsize
        self.mixers = _mixers(experiment, stacks, team, codec)
        self.hooked = self.step.rule.acts_at_round_end
        uniform = isinstance(self.mixers[0], AllReduce) and not self.hooked
        self.meter = Meter(experiment.game, team, uniform, keeps_mean=not self.hooked)

        column_bytes = replicates * most_held(experiment) * like.itemsize
        tile_bytes = GPU_TILE_BYTES if like.is_cuda else TILE_BYTES
        columns = max(tile_bytes, MESSAGE_BYTES * (experiment.layout.processes > 1)) // column_bytes
        columns = max(FEWEST_COLUMNS, columns - columns % CACHE_LINE)
        if self.hooked or isinstance(codec, TopK):  # They act on whole models.
            columns = width
        self.depth = max(1, min(MOST_ROUNDS, tile_bytes // (column_bytes * width)))
        self.scratch = Scratch(like)
        self.tiles = [
            Tile(sides, span, self.depth, self.meter, self.scratch)
            for span in _spans(width, columns, *share)
        ]

    def begin_round(self) -> None:
        """Returns when this process may take its local steps."""

    def finish_round(self, round: int, block: range) -> None:
        place = round - block.start
        slot = place % self.depth
        for tile in self.tiles:
            before, *afters = tile.slots[slot]
            # Backwards, so that `before` is left holding the first side.
            for side in reversed(range(len(afters))):
                live, after, source = tile.live[side], afters[side], before.whole
                if side and len(live) == 1 and live[0].is_contiguous():
                    source = live[0]
                else:
                    _copy(live, before.parts)
                if self.hooked:
                    self._mix_and_act(side, source, round)
                    _copy(live, after.parts)
                else:
                    self.mixers[side].mix(source, after.whole, round)
                    _copy(after.parts, live)
            self.clock.lap("mixing")
            if slot == self.depth - 1 or round == block[-1]:
                tile.gauge(slot + 1)(slice(place - slot, place + 1))
                self.clock.lap("measuring")

    def finish_block(self) -> Series:
        return self.meter.finish()

    def _mix_and_act(self, side: int, source: Tensor, round: int) -> None:
        mixer, leaves = self.mixers[side], self.leaves[side]
        mixed = self.scratch("mixed", len(source), mixer.distinct, source.shape[-1])
        mixer.mix(source, mixed, round)
        self.stacks[side].mixed.copy_(mixed)
        assign(leaves, torch.vmap(lambda own: self.step.end_round(own, round))(leaves))


def _copy(sources: Sequence[Tensor], targets: Sequence[Tensor]) -> None:
    for source, target in zip(sources, targets, strict=True):
        target.copy_(source)


def _spans(width: int, columns: int, share: int, shares: int) -> list[slice]:
    """One share of the columns, in pieces. Shares meet at cache lines."""
    lines = math.ceil(width / CACHE_LINE)
    start, stop = (min(width, n * lines // shares * CACHE_LINE) for n in (share, share + 1))
    return [slice(first, min(first + columns, stop)) for first in range(start, stop, columns)]


def _codec(experiment: Experiment) -> Codec | None:
    compression = experiment.config.compression
    if compression.name == "topk":
        return TopK(compression.fraction or 1.0)
    return Bfloat16() if compression.name == "bfloat16" else None


def _mixers(
    experiment: Experiment, stacks: list[Stack], team: Team, codec: Codec | None
) -> list[Mixer]:
    layout, network = experiment.layout, experiment.network
    if codec is None and network.is_complete:
        return [AllReduce(layout, team.group, team.mixing)] * len(layout.sides)
    gossip = Gossip(network, layout, team.group, team.mixing, stacks[0].mixed, codec)
    if not isinstance(codec, TopK):
        return [Rounded(gossip, codec) if codec else gossip] * len(layout.sides)
    step = experiment.config.compression.step or codec.fraction
    return [
        ErrorFeedback(gossip, codec, s.stored["public"], s.stored["pull"], step) for s in stacks
    ]
