"""The replicas of one process, which take turns in its stacks, batch by batch."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from torch import Tensor

from distsgda.comm.team import Team
from distsgda.engine.draws import Draws
from distsgda.engine.stack import Stack, mixed_width
from distsgda.training.experiment import Experiment
from distsgda.training.parking import InMemory, OnDisk
from distsgda.training.pooling import Pool
from distsgda.training.resources import Turns


class Replicas:
    def __init__(
        self, experiment: Experiment, turns: Turns, folder: Path, pool: Pool | None
    ) -> None:
        config, layout, step = experiment.config, experiment.layout, experiment.step
        at_once = self.at_once = turns.at_once
        self.layout, self.pool = layout, pool
        feedback = config.compression.name == "topk"
        game, shape = experiment.game, (at_once, len(layout.held), mixed_width(step.slots))
        mixed = pool.own if pool else (game.start.new_empty(shape) for _ in layout.sides)
        self.stacks = [Stack(game, step.slots, each, feedback) for each in mixed]
        self.batches = [range(r, r + at_once) for r in range(0, config.replicates.count, at_once)]
        self.draws = {b: Draws(config, step, experiment.shards, layout, b) for b in self.batches}
        self._tensors = [tensor for stack in self.stacks for tensor in stack.stored.values()]
        self.parking = OnDisk(folder) if turns.lanes == 1 else InMemory(self.batches, self._tensors)
        self.uses_disk = turns.lanes == 1 and len(self.batches) > 1
        self._present: range | None = self.batches[0]

    def turns(self, batches: Iterable[range] | None = None) -> Iterator[range]:
        """Each batch of replicates, while the stacks hold it."""
        for batch in self.batches if batches is None else batches:
            if batch != self._present:
                self.park()
                if batch in self.parking:
                    self.parking.fetch(batch, self._tensors)
                else:
                    for stack in self.stacks:
                        stack.reset()
                self._present = batch
            yield batch

    def park(self) -> None:
        """Put the batch in the stacks away, where any process of the crew can fetch it."""
        if self._present is not None:
            self.parking.put(self._present, self._tensors)
        self._present = None

    def worker_averages(self, team: Team, steps: int) -> dict[str, list[Tensor]]:
        """z̄ as [replicates, columns] for each side, by the prefix of its metrics.

        `steps` have been taken. Only the processes of the S side get both sides.
        """
        parts: dict[str, list[list[Tensor]]] = {"": [], "average/": []}
        for _ in self.turns():
            parts[""].append([stack.models.sum(1) for stack in self.stacks])
            if "total" in self.stacks[0].stored:
                parts["average/"].append(
                    [stack.iterate_sum().sum(1) / steps for stack in self.stacks]
                )
        averages = {}
        for prefix, batches in parts.items():
            if batches:
                sums = map(torch.cat, zip(*batches, strict=True)) if batches[1:] else batches[0]
                means = [team.total(total).div_(self.layout.workers) for total in sums]
                averages[prefix] = team.both_sides(means)
        return averages

    def close(self) -> None:
        self.parking.close()
