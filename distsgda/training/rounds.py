"""Algorithm 1: K local steps, then mixing, on every replica of this process."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from distsgda.comm.team import Team
from distsgda.engine.choice import Choice
from distsgda.engine.draws import Draws
from distsgda.measure.stability import Series
from distsgda.training.clock import Clock
from distsgda.training.crew import Crew
from distsgda.training.exchange import Exchange
from distsgda.training.experiment import Experiment
from distsgda.training.pooling import PooledExchange
from distsgda.training.replicas import Replicas
from distsgda.training.tracking import Tracking

STEPS_PER_FOLD = 200
"""How many iterates are summed in the run's own precision before they move to float64."""


class Rounds:
    def __init__(
        self, experiment: Experiment, replicas: Replicas, choice: Choice, team: Team, clock: Clock
    ) -> None:
        config = self.config = experiment.config
        self.replicas, self.engine, self.clock = replicas, choice.engine, clock
        self.stacks = replicas.stacks
        parts = experiment, self.stacks, team, clock
        self.exchange = PooledExchange(*parts, replicas.pool) if replicas.pool else Exchange(*parts)
        tracks = config.correction == "tracking"
        self.tracking = Tracking(config, experiment.game, self.stacks) if tracks else None
        self.fold_every = max(1, STEPS_PER_FOLD // config.local_steps)
        self.needs_autograd = choice.name == "loop"
        self.names = [*self.exchange.meter.names, "bytes_sent"]
        self.bytes_sent = 0
        """By all workers of one replicate on S, as if each were its own process."""
        self._transfers: dict[int, int] = {}
        self.crew, self._shares = Crew(self._train_share), [replicas.batches]

    def spread(self, lanes: int) -> None:
        """Share the batches of replicates out among this many processes."""
        batches = self.replicas.batches
        self._shares = [
            batches[lane * len(batches) // lanes : (lane + 1) * len(batches) // lanes]
            for lane in range(lanes)
        ]
        self._hand_over()
        self.crew.grow_to(lanes)

    def advance(self, block: range) -> Series:
        """Train these rounds, and return their metrics, which are complete on rank 0."""
        self._hand_over()
        parts = [part for share in self.crew.do(block) for part in share]
        self.clock.lap("compute")
        series = {name: np.hstack([part[name] for part in parts]) for name in parts[0]}
        sent = np.cumsum([*self._transfers.values()]) * self.exchange.model_bytes + self.bytes_sent
        self.bytes_sent = int(sent[-1])
        series["bytes_sent"] = np.tile(sent[:, None], self.config.replicates.count)
        self.clock.lap("measuring")
        return series

    def _hand_over(self) -> None:
        if len(self._shares) > 1:
            self.replicas.park()

    def _train_share(self, lane: int, block: range) -> list[Series]:
        self._transfers.clear()
        replicas = self.replicas
        with torch.inference_mode(not self.needs_autograd), _without_collection():
            parts = [
                self._train(block, replicas.draws[b]) for b in replicas.turns(self._shares[lane])
            ]
        self.clock.lap("measuring")
        self._hand_over()
        return parts

    def _train(self, block: range, draws: Draws) -> Series:
        tracking, meter = self.tracking, self.exchange.meter
        meter.begin(len(block), self.replicas.at_once)
        for round, steps in zip(block, draws.by_round(block, self.stacks[0].draws), strict=True):
            self.exchange.begin_round()
            if tracking:
                tracking.before_steps()
            self.engine.advance(steps, draws, round)
            if self.config.average and round % self.fold_every == 0:
                for stack in self.stacks:
                    stack.fold_average()
            if tracking:
                tracking.before_mixing(round)
            self.clock.lap("compute")
            self.exchange.finish_round(round, block)
            if tracking:
                tracking.after_mixing()
            self._transfers[round] = self.exchange.mixers[0].transfers(round)
        for stack in self.stacks[1:]:
            stack.draws.copy_(self.stacks[0].draws)
        return self.exchange.finish_block()


@contextmanager
def _without_collection() -> Iterator[None]:
    """A block's many short-lived views would set off full collections, at 0.1 s each."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
