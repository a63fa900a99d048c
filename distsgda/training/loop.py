"""The round loop."""

import threading
import time

from torch import Tensor

from distsgda.measure.divergence import Divergence
from distsgda.measure.stability import Series
from distsgda.runs.files import writing
from distsgda.runs.recorder import Recorder
from distsgda.runs.tables import drop_intervals, write_contributions
from distsgda.training.assessment import Assessment
from distsgda.training.display import Display
from distsgda.training.process import return_freed_memory
from distsgda.training.run import Run

CHECKPOINT_SHARE = 0.02
"""Checkpoints by time are spaced further apart if they would take more of the run than this."""
EVALUATIONS_PER_INTERVAL = 10
"""Intervals on new data cost about this many evaluations. The last round always has them."""


def train_rounds(run: Run, display: Display, stop: threading.Event) -> str:
    """Train block by block, and return the run's status."""
    config, progress = run.config, run.progress
    next_checkpoint = time.monotonic() + config.checkpoint_seconds
    if run.recorder and progress.round and not _has_all_intervals(run, progress.round):
        # An extended run's tables are those of one that never ended earlier.
        with run.world.holding_errors():
            drop_intervals(run.folder.path, progress.round, run.assessor.on_test_rows)
    run.clock.restart()
    while progress.round < config.rounds:
        block = run.pacing.block_after(progress.round)
        series = run.rounds.advance(block)
        check, is_first = run.divergence_check, run.world.rank == 0
        diverged = _agreed(run, check.of_block(block, series) if is_first else None)
        every, overdue = config.checkpoint_every, time.monotonic() > next_checkpoint
        due = config.checkpoints and (block[-1] % every == 0 if every else overdue)
        stops, dues = zip(*run.world.gather([stop.is_set() or display.is_closed, due]), strict=True)
        progress.round, progress.pace = diverged.round if diverged else block[-1], check.pace
        run.clock.lap("measuring")
        if diverged:
            kept = range(block.start, diverged.round + 1)
            _record(run, kept, {k: v[: len(kept)] for k, v in series.items()}, Assessment())
            return "diverged"
        if assessment := _assess(run, block[-1]):
            is_last, figures = block[-1] == config.rounds, assessment.figures
            _agreed(run, check.of_evaluation(block[-1], figures, is_last) if is_first else None)
        _record(run, block, series, assessment)
        if run.divergence:
            return "diverged"
        if run.pacing.draws_pictures(block[-1]):
            _record_pictures(run)
        stability = series.get("stability/argument")
        display.progress(progress.round, None if stability is None else stability[-1].mean())
        run.clock.lap("recording")
        if any(stops) and progress.round < config.rounds:
            return "interrupted"
        if dues[0] and progress.round < config.rounds:
            next_checkpoint = _checkpoint(run)
    return "finished"


def worker_averages(run: Run) -> dict[str, list[Tensor]]:
    if run.choice.name == "inplace":  # Each of its threads keeps what a step has freed.
        return_freed_memory()
    return run.replicas.worker_averages(run.team, run.progress.round * run.config.local_steps)


def _agreed(run: Run, found: Divergence | None) -> Divergence | None:
    """Rank 0 has the metrics."""
    fields = run.world.gather(found)[0]
    run.divergence = fields and Divergence(*fields)
    return run.divergence


def _checkpoint(run: Run) -> float:
    """Save the run, and return when the next checkpoint by time is due."""
    began = time.monotonic()
    run.save()
    run.write_summary("running")
    run.clock.lap("checkpoints")
    return began + max(run.config.checkpoint_seconds, (time.monotonic() - began) / CHECKPOINT_SHARE)


def _has_all_intervals(run: Run, round: int) -> bool:
    every = EVALUATIONS_PER_INTERVAL * run.pacing.eval_every
    return round % every == 0 or round == run.config.rounds


def _assess(run: Run, round: int) -> Assessment | None:
    if not run.pacing.evaluates(round):
        return None
    assessment = run.assessor.at(worker_averages(run), round, _has_all_intervals(run, round))
    run.progress.evaluated = round
    run.clock.lap("evaluating")
    return assessment


def _record(run: Run, block: range, series: Series, assessment: Assessment | None) -> None:
    if run.recorder is None:
        return
    series = series | run.guarantees.each_round(block)
    if assessment:
        assessment.figures |= run.guarantees.at(block[-1], assessment.figures)
    with run.world.holding_errors():
        run.recorder.add_rounds(block, series, assessment.figures if assessment else {})
        if assessment:
            _record_estimates(run, run.recorder, series, assessment)


def _record_estimates(run: Run, recorder: Recorder, series: Series, assessment: Assessment) -> None:
    round, replicates = run.progress.round, run.config.replicates
    latest = {name: values[-1] for name, values in series.items()} | assessment.figures
    estimates = run.assessor.estimates(latest, assessment)
    diverged = run.divergence.replicates if run.divergence else 0
    recorder.add_estimates(round, estimates, replicates.count, diverged)
    run.progress.estimates = dict(estimates)
    run.progress.mostly_rounding = run.assessor.mostly_rounding(latest, assessment)
    if run.progress.mostly_rounding:
        with writing(recorder.folder):
            recorder.dashboard.add_scalars({round: {"stability/mostly_rounding": 1.0}})
    run.progress.intervals_since = run.progress.intervals_since or round
    if round == run.config.rounds and assessment.contributions:
        write_contributions(
            recorder.folder, {name: c.packed() for name, c in assessment.contributions.items()}
        )


def _record_pictures(run: Run) -> None:
    averages = worker_averages(run)
    if run.recorder:
        with run.world.holding_errors():
            run.recorder.add_pictures(run.progress.round, run.assessor.pictures(averages))
