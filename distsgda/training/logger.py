"""Reports a run as it trains: to the folder's tables and summary, TensorBoard and the console."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
from torch import Tensor

from distsgda.config import Config
from distsgda.distributed.world import WorldGroup
from distsgda.metrics.bounds import RunBounds
from distsgda.metrics.divergence import Divergence
from distsgda.metrics.evaluator import Evaluation, Evaluator
from distsgda.metrics.intervals import Floats
from distsgda.metrics.stability import Series
from distsgda.runs.folder import RunFolder
from distsgda.runs.identity import DIGESTS
from distsgda.runs.recorder import Recorder
from distsgda.runs.tables import add_columns, drop_intervals, write_contributions
from distsgda.training.checkpointing import TrainerState
from distsgda.training.console import RunConsole


class Timer:
    """Adds the time of the round loop to `seconds`, by activity."""

    def __init__(self, seconds: dict[str, float]) -> None:
        self.seconds, self._last = seconds, perf_counter()

    def restart(self) -> None:
        self._last = perf_counter()

    def lap(self, activity: str) -> None:
        """Count the time since the last lap as this activity."""
        now = perf_counter()
        self.seconds[activity] = self.seconds.get(activity, 0.0) + now - self._last
        self._last = now


class Logger:
    """Writes the metrics and the summary on rank 0. Every rank calls it."""

    def __init__(
        self,
        config: Config,
        world: WorldGroup,
        folder: RunFolder,
        console: RunConsole,
        state: TrainerState,
        evaluator: Evaluator,
        bounds: RunBounds,
        description: dict[str, Any],
    ) -> None:
        """`description` has the entries of `summary.json` that do not change."""
        self.config, self.world, self.folder, self.console = config, world, folder, console
        self.state, self.evaluator, self.bounds = state, evaluator, bounds
        self.description = description
        self.divergence: Divergence | None = None
        self._recorder: Recorder | None = None
        self._bounds_of = lru_cache(1)(bounds.each_round)  # It steps through each block only once.

    @property
    def logs(self) -> Mapping[str, Path]:
        """The files that grow, by their names in a checkpoint."""
        return self._recorder.logs if self._recorder else {}

    def claim(self, keepers: list[int]) -> None:
        """Mark the folders that keep checkpoints as this run's, before anything else is there."""
        with self.world.sharing_errors():
            if self.world.rank in keepers:
                mirror = {"round": 0, "mirror": True} if self.world.rank > 0 else {}
                self.folder.write_summary(self._summary("running") | mirror)
                self.folder.write_config(replace(self.config, out=None))

    def open(
        self, checkpoint: Path | None, keeps_intervals: bool, neighbours: Iterable[tuple[int, ...]]
    ) -> None:
        """Start the logs, or put them back to a checkpoint's.

        A run that ended there took intervals that a longer one does not, unless `keeps_intervals`.
        """
        if self.world.rank > 0:
            return
        folder, rounds = self.folder, self.config.rounds
        folder.write_table(
            "neighbours.csv", ["replicate", "worker", "row", "replacement"], neighbours
        )
        self._recorder = Recorder(folder.path, self.state.columns, rounds)
        if checkpoint is None:
            settings = {**self.description["identity"], "rounds": rounds}
            self._recorder.start(
                {key: v for key, v in settings.items() if v is not None and key not in DIGESTS}
            )
            return
        self._recorder.restore(checkpoint, rounds)
        if not keeps_intervals:
            drop_intervals(folder.path, self.state.round, self.evaluator.on_test_rows)

    def means(self, rounds: range, series: Series, evaluation: Evaluation) -> dict[str, float]:
        """On rank 0, the means that `log_block` will log for the round just evaluated."""
        if self._recorder is None:
            return {}
        series = series | self._bounds_of(rounds)
        latest = {name: values[-1] for name, values in series.items()} | evaluation.figures
        latest |= self.bounds.at(rounds[-1], evaluation.figures)
        return {k: v.mean for k, v in self.evaluator.estimates(latest, evaluation).items()}

    def withhold_bounds(self) -> None:
        """Show no bound for the last round, which a callback chose after seeing the data."""
        self.bounds.ceilings = {}
        self.bounds.unmet.append("they are proved for a fixed round, and a callback chose this one")

    def log_block(
        self,
        rounds: range,
        series: Series,
        evaluation: Evaluation | None,
        diverged: Divergence | None,
        logged: Mapping[str, Floats],
    ) -> None:
        """Log these rounds of a block, with the last one's evaluation and `logged` values."""
        self.divergence = diverged
        new = [name for name in logged if name not in self.state.logged]
        self.state.logged += new
        self.state.columns += new  # The recorder has the same list.
        if self._recorder is None:
            return
        series = {name: values[: len(rounds)] for name, values in series.items()}
        series |= self._bounds_of(rounds) if self.bounds.ceilings else {}
        if evaluation:
            evaluation.figures |= self.bounds.at(rounds[-1], evaluation.figures)
        with self.world.holding_errors():
            if new:
                add_columns(self.folder.path, new)
            figures = {**evaluation.figures, **logged} if evaluation else {}
            self._recorder.add_rounds(rounds, series, figures)
            if evaluation:
                self._log_estimates(self._recorder, series, evaluation, logged)
        if not diverged:
            stability = series.get("stability/argument")
            self.console.progress(rounds[-1], None if stability is None else stability[-1].mean())

    def log_pictures(self, averages: dict[str, list[Tensor]]) -> None:
        """Draw and log the problem's pictures, from the worker averages."""
        if self._recorder:
            with self.world.holding_errors():
                self._recorder.add_pictures(self.state.round, self.evaluator.pictures(averages))

    def write_summary(self, status: str, **more: Any) -> None:
        """Write `summary.json`, with these further entries."""
        with self.world.sharing_errors():
            if self.world.rank == 0:
                self.folder.write_summary(self._summary(status) | more)

    def _log_estimates(
        self,
        recorder: Recorder,
        series: Series,
        evaluation: Evaluation,
        logged: Mapping[str, Floats],
    ) -> None:
        state, diverged = self.state, self.divergence.replicates if self.divergence else 0
        latest = {name: values[-1] for name, values in series.items()} | evaluation.figures
        state.estimates = dict(self.evaluator.estimates(latest, evaluation))
        # The chance in a callback's own rows is unknown, so its figures get no interval.
        state.estimates |= {k: (float(v.mean()), np.nan, np.nan) for k, v in logged.items()}
        state.mostly_rounding = self.evaluator.mostly_rounding(latest, evaluation)
        state.intervals_since = state.intervals_since or state.round
        counts = self.config.replicates.count, diverged
        recorder.add_estimates(state.round, state.estimates, *counts, bool(state.mostly_rounding))
        is_last = state.round == self.config.rounds or state.stopped_before
        if is_last and evaluation.contributions:
            packed = {name: each.packed() for name, each in evaluation.contributions.items()}
            write_contributions(self.folder.path, packed)

    def _summary(self, status: str) -> dict[str, Any]:
        state, config, layout = self.state, self.config, self.description["layout"]
        seconds, estimates = sum(state.seconds.values()), state.estimates
        replicas = layout["replicates"] * layout["workers"] * (1 + (layout["shadow"] != "off"))
        return {
            "status": status,
            "round": state.round,
            **({"divergence": self.divergence.message} if self.divergence else {}),
            **({"stopped_before": state.stopped_before} if state.stopped_before else {}),
            **({"best_round": state.best_round} if state.best_round else {}),
            "metrics": {name: mean for name, (mean, _, _) in estimates.items()},
            "intervals": {k: ends for k, (_, *ends) in estimates.items() if not np.isnan(ends[0])},
            "intervals_since": state.intervals_since,
            "on_test_rows": sorted({*self.evaluator.on_test_rows, *state.logged} & {*estimates}),
            **({"logged": state.logged} if state.logged else {}),
            "mostly_rounding": state.mostly_rounding,
            "bounds": self.bounds.summary(estimates),
            "steps_per_second": replicas * config.local_steps * state.round / (seconds or 1),
            "loop_seconds": seconds,
            "time_shares": {name: share / seconds for name, share in state.seconds.items()},
        } | self.description
