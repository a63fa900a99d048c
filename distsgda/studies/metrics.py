"""The check, before training, that a study's settings log the metrics that it names."""

import difflib
from contextlib import closing

from distsgda.distributed.shadow_group import ProcessGroups
from distsgda.distributed.world import WorldGroup
from distsgda.errors import InputError
from distsgda.metrics.evaluator import Evaluator
from distsgda.studies.expansion import Expansion
from distsgda.training.build import logged_metrics
from distsgda.training.global_state import repeatable
from distsgda.training.setup import TrainingArguments, set_up


def metric_names(job: TrainingArguments) -> list[str]:
    """The metrics that a run will log, from the parts that will measure them."""
    with (
        repeatable(job.config.device),
        closing(WorldGroup(job.config.timeout, alone=True)) as world,
    ):
        setup = set_up(job, world)
        parts = setup.config, setup.step.functional, setup.shards, setup.source
        evaluator = Evaluator(*parts, ProcessGroups(world, setup.layout), stacked=False)
        return [*logged_metrics(setup, evaluator)[0], *evaluator.across]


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
