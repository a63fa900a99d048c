"""The check, before training, that a study's settings log the metrics that it names."""

import difflib
from collections.abc import Sequence
from contextlib import closing

from distsgda.comm.team import Team
from distsgda.comm.world import World
from distsgda.errors import InputError
from distsgda.measure.stability import Meter
from distsgda.studies.expansion import Expansion
from distsgda.training.assessment import Assessor
from distsgda.training.experiment import build_experiment
from distsgda.training.guarantees import Guarantees
from distsgda.training.job import Job
from distsgda.training.process import repeatable


def metric_names(job: Job) -> list[str]:
    """The metrics that a run will log, from the parts that will measure them."""
    with repeatable(job.config.device), closing(World(job.config.timeout, alone=True)) as world:
        experiment = build_experiment(job, world)
        team = Team(world, experiment.layout, "gloo", native=False)
        assessor = Assessor(experiment, team, stacked=False)
        meter = Meter(experiment.game, team, uniform=False, keeps_mean=False)
        names = [*meter.names, "bytes_sent", *assessor.names, *assessor.across]
        return [*names, *Guarantees(experiment, int(experiment.shards.sizes.min()), names).ceilings]


def require_metrics(expansion: Expansion, asked: Sequence[str]) -> None:
    """Refuse a `minimise` that some setting lacks, and an `asked` metric that all of them lack."""
    tuned = {
        candidates[0]: section.minimise
        for section in expansion.manifest.sections
        if section.minimise
        for sweep in section.sweeps
        for line in sweep.cells
        for candidates in line
    }
    known: dict[str, None] = {}
    for name, setting in expansion.settings.items():
        if name in tuned or not known.keys() >= set(asked):
            logged = metric_names(setting.job)
            known |= dict.fromkeys(logged)
            if name in tuned and tuned[name] not in logged:
                raise _unknown(f"minimise={tuned[name]}", tuned[name], f"the run {name}", logged)
    for metric in asked:
        if metric not in known:
            raise _unknown(f"{metric} in metrics", metric, "any of these runs", [*known])


def _unknown(given: str, metric: str, where: str, logged: list[str]) -> InputError:
    close = difflib.get_close_matches(metric, logged, n=3, cutoff=0.7)
    return InputError(f"{given} is not a metric of {where}: use {' or '.join(close or logged)}.")
