"""One setting of a study, checked and ready to train."""

import hashlib
import json
from contextlib import closing
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

from distsgda.comm.world import World
from distsgda.config.schema import MOST_ROUNDS
from distsgda.errors import InputError
from distsgda.measure.coverage import Coverage
from distsgda.studies.plan import Settings
from distsgda.training.experiment import Experiment, build_experiment
from distsgda.training.guarantees import coverage_of
from distsgda.training.identity import identity_of, settings_of
from distsgda.training.job import Job
from distsgda.training.probe import Probe, take_probe
from distsgda.training.process import repeatable
from distsgda.training.resources import replicates_that_fit

BUDGETS = ("total_steps", "total_gradients")
"""Either sets `rounds`, so that a worker's cost stays the same while K or the rule varies."""
STEP_OVERHEAD = 1000
"""What a replica's step costs besides its arithmetic, in multiplications."""


@dataclass(frozen=True)
class Setting:
    job: Job
    identity: dict[str, Any]
    probe: Probe
    gradients_per_round: int
    cost: float
    """Rough and relative. It orders the settings, and weighs their progress."""
    coverage: Coverage

    @property
    def values(self) -> Settings:
        return settings_of(self.job.config)


def check_setting(settings: Settings) -> Setting:
    """Refuses what a run would refuse of its settings and data."""
    settings = dict(settings)
    budget = {key: total for key in BUDGETS if (total := settings.pop(key, None)) is not None}
    job = Job.from_keywords(settings)
    with repeatable(job.config.device), closing(World(job.config.timeout, alone=True)) as world:
        experiment = build_experiment(job, world)
        replicates_that_fit(experiment, neighbours=1)
        gradients = job.config.local_steps * experiment.step.rule.gradients_per_step
        rounds = _rounds(budget, experiment, gradients)
        experiment = replace(experiment, config=replace(experiment.config, rounds=rounds))
        config, smallest = experiment.config, int(experiment.shards.sizes.min())
        batch = smallest if config.batch_size == "full" else int(config.batch_size)
        replicas = config.replicates.count * experiment.layout.workers
        return Setting(
            replace(job, config=replace(config, out=None)),
            identity_of(job, experiment),
            take_probe(experiment),
            gradients,
            replicas * rounds * gradients * (STEP_OVERHEAD + experiment.game.trained.size * batch),
            coverage_of(experiment, smallest),
        )


def digest_of(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:8]


def _rounds(budget: Settings, experiment: Experiment, gradients: int) -> int:
    if not budget:
        return experiment.config.rounds
    if len(budget) > 1:
        raise InputError("total_steps and total_gradients both set the rounds: give one of them.")
    [(key, total)] = budget.items()
    each = experiment.config.local_steps if key == "total_steps" else gradients
    if not isinstance(total, Integral) or int(total) < 1 or total % each:
        raise InputError(
            f"{key}={total} is no whole number of rounds: use a multiple of {each}, "
            "which is what one round takes."
        )
    if (rounds := int(total) // each) > MOST_ROUNDS:
        raise InputError(f"{key}={total} is too large: a run has at most {MOST_ROUNDS:,} rounds.")
    return rounds
