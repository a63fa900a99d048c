"""The check, before training, that a study's settings log the metrics that it names."""

import difflib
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


def require_minimised_metrics(expansion: Expansion) -> None:
    """Refuse a `minimise` that some setting does not log."""
    tuned = {
        candidates[0]: section.minimise
        for section in expansion.manifest.sections
        if section.minimise
        for sweep in section.sweeps
        for line in sweep.cells
        for candidates in line
    }
    for name, metric in tuned.items():
        if metric not in (logged := metric_names(expansion.settings[name].job)):
            close = difflib.get_close_matches(metric, logged, n=3, cutoff=0.7) or logged
            raise InputError(
                f"minimise={metric} is not a metric of the run {name}: use {' or '.join(close)}."
            )
