"""The trainer: Algorithm 1 of the paper, with evaluation, logging and checkpoints around it."""

import gc
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass, replace

import numpy as np
import torch

from distsgda.distributed.chunks import Chunks
from distsgda.distributed.communicators import Communicator
from distsgda.distributed.world import WorldGroup
from distsgda.engine.draws import Draw, Draws
from distsgda.engine.hook_runner import HookRunner
from distsgda.engine.loop import Engine
from distsgda.metrics.divergence import Divergence, DivergenceCheck
from distsgda.metrics.evaluator import Evaluation, Evaluator
from distsgda.metrics.replacements import Replacements
from distsgda.metrics.stability import Series, StabilityMeter
from distsgda.training.callbacks import CallbackRunner, Outcome
from distsgda.training.checkpointing import Checkpointer, TrainerState
from distsgda.training.global_state import return_freed_memory
from distsgda.training.lanes import Lanes
from distsgda.training.logger import Logger, Timer
from distsgda.training.plan import Intervals
from distsgda.training.replicas import Replicas


@dataclass
class Trainer:
    """Trains the replicas of one process, on S and S′. `build_trainer` makes its parts.

    Rounds run in blocks of about a quarter of a second. Between blocks the ranks evaluate, log,
    and agree whether to save or stop.
    """

    replicas: Replicas
    hooks: HookRunner
    engine: Engine
    communicator: Communicator
    chunks: Chunks
    stability: StabilityMeter
    evaluator: Evaluator
    replacements: Replacements
    divergence: DivergenceCheck
    callbacks: CallbackRunner
    intervals: Intervals
    world: WorldGroup
    state: TrainerState
    timer: Timer
    local_steps: int
    lane_count: int
    origins: torch.Tensor | None = None
    """With `start_from`, each replicate's z⁰, as [replicates, 1, columns]."""

    def __post_init__(self) -> None:
        self.lanes = Lanes(self.replicas, self._train_replicates, self.lane_count)

    def train_round(self, round: int, batches: Iterable[Draw], draws: Draws) -> None:
        """One round of Algorithm 1: K local steps on every worker, then z ← Wz."""
        self.hooks.before_steps(round)
        self.engine.local_steps(batches, draws, round)
        self.hooks.before_mixing()
        self.timer.lap("compute")
        # All-reduce, or send/recv with neighbours. A large model is measured chunk by chunk.
        self.communicator.mix(self.chunks, round, after_each=self.stability.add)
        self.hooks.after_mixing()
        self.stability.update()  # Against the shadow run.

    def train_block(self, rounds: range) -> Series:
        """Train these rounds on all replicates. The metrics are complete on rank 0."""
        parts = self.lanes.train(rounds)
        self.timer.lap("compute")
        series = {name: np.hstack([part[name] for part in parts]) for name in parts[0]}
        series["bytes_sent"] = series["bytes_sent"].cumsum(0) + self.state.bytes_sent
        self.state.bytes_sent = int(series["bytes_sent"][-1, 0])
        return series

    def train(
        self, logger: Logger, checkpointer: Checkpointer, should_stop: Callable[[], bool]
    ) -> str:
        """Train to the last round, and return `finished`, `interrupted` or `diverged`."""
        state = self.state
        self.timer.restart()
        while state.round < self.intervals.rounds:
            rounds = self.intervals.block_after(state.round)
            series = self.train_block(rounds)
            diverged = self._on_first_rank(self.divergence.of_block, rounds, series)
            votes = self.world.gather([should_stop(), checkpointer.is_due(rounds[-1])])
            stops, due = zip(*votes, strict=True)
            state.round = diverged.round if diverged else rounds[-1]
            state.pace = self.divergence.pace
            self.timer.lap("measuring")

            self._evaluate_and_log(logger, range(rounds.start, state.round + 1), series, diverged)
            if logger.divergence:
                return "diverged"
            is_last = state.round == self.intervals.rounds
            if any(stops) and not is_last:
                return "interrupted"
            if due[0] and not is_last:  # By rank 0's clock.
                checkpointer.save(self.replicas, logger.logs)
                logger.write_summary("running")
                self.timer.lap("checkpoints")
        return "finished"

    def end_here(self, logger: Logger) -> None:
        """Make the present round the last, as a callback has asked."""
        self.state.stopped_before = self.state.stopped_before or self.intervals.rounds
        self.intervals = replace(self.intervals, rounds=self.state.round)
        logger.withhold_bounds()

    def worker_averages(self) -> dict[str, list[torch.Tensor]]:
        """z̄ of each side now, as `Replicas.worker_averages` gives it."""
        if self.engine.name == "inplace":  # Each of its threads keeps what a step has freed.
            return_freed_memory()
        return self.replicas.worker_averages(self.state.round * self.local_steps)

    def close(self) -> None:
        """End the lanes, and free what the replicas hold."""
        self.lanes.close()
        self.replicas.close()

    def _train_replicates(self, rounds: range, replicates: range) -> Series:
        """Train a block of rounds on the replicates that are in the stacks."""
        stacks, draws, sent = self.replicas.stacks, self.replicas.draws[replicates], []
        self.hooks.replicates = replicates
        if self.origins is not None:
            self.stability.origin.copy_(self.origins[replicates.start : replicates.stop])
        # Steps that keep values in Python are watched by their engine, and hooks may reach those.
        watching = nullcontext() if self.engine.watched else self.hooks.requiring_no_python_state()
        collects = gc.isenabled()
        gc.disable()  # The many short-lived views would set off full collections, at 0.1 s each.
        try:
            with torch.inference_mode(self.engine.name != "loop"), watching:
                self.stability.begin(len(rounds), len(replicates))
                by_round = draws.by_round(rounds, stacks[0].draws)
                for round, batches in zip(rounds, by_round, strict=True):
                    self.train_round(round, batches, draws)
                    mixed = self.communicator.bytes_sent(stacks[0].message, round)
                    sent.append([mixed + self.hooks.bytes_sent])
                for stack in stacks[1:]:
                    stack.draws.copy_(stacks[0].draws)
                series = self.stability.finish()
        finally:
            if collects:
                gc.enable()
        self.timer.lap("measuring")
        return series | {"bytes_sent": np.tile(sent, len(replicates))}

    def _evaluate_and_log(
        self, logger: Logger, rounds: range, series: Series, diverged: Divergence | None
    ) -> None:
        """Log a block. If its last round is due, first evaluate it and call the callbacks."""
        state, evaluation, outcome = self.state, Evaluation() if diverged else None, Outcome()
        if not diverged and self.intervals.evaluates(state.round):
            evaluation, diverged = self._evaluate()
        if evaluation and not diverged and self.callbacks.has_any:
            is_regular = state.round % self.intervals.eval_every == 0
            outcome = self.callbacks.run(logger.means(rounds, series, evaluation), is_regular)
            self.timer.lap("callbacks")
        if outcome.stop:
            self.end_here(logger)
            evaluation, diverged = self._evaluate()  # A last round has more intervals and checks.
        logger.log_block(rounds, series, evaluation, diverged, outcome.figures())
        if not diverged and self.intervals.draws_pictures(state.round):
            logger.log_pictures(self.worker_averages())
        self.timer.lap("recording")

    def _evaluate(self) -> tuple[Evaluation, Divergence | None]:
        round = self.state.evaluated = self.state.round
        with_intervals = self.intervals.has_all_intervals(round)
        evaluation = self.evaluator.evaluate(self.worker_averages(), round, with_intervals)
        self.timer.lap("evaluating")
        arguments = round, evaluation.figures, round == self.intervals.rounds
        return evaluation, self._on_first_rank(self.divergence.of_evaluation, *arguments)

    def _on_first_rank(
        self, check: Callable[..., Divergence | None], *arguments: object
    ) -> Divergence | None:
        """Rank 0 has the metrics, and tells the others what it finds."""
        found = self.world.gather(check(*arguments) if self.world.rank == 0 else None)[0]
        return found and Divergence(*found)
