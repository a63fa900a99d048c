"""One setting of a study, checked and ready to train."""

import hashlib
import json
from contextlib import closing
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

from distsgda.config import Config
from distsgda.config.schema import MOST_ROUNDS
from distsgda.distributed.world import WorldGroup
from distsgda.engine.probe import Probe
from distsgda.errors import InputError
from distsgda.metrics.bounds import Coverage
from distsgda.runs.identity import settings_of
from distsgda.studies.plan import Settings
from distsgda.training.global_state import repeatable
from distsgda.training.setup import TrainingArguments, set_up

BUDGETS = ("total_steps", "total_gradients")
"""Either sets `rounds`, so that a worker's cost stays the same while K or the rule varies."""


@dataclass(frozen=True)
class Setting:
    job: TrainingArguments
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
    job = TrainingArguments.from_keywords(settings)
    with (
        repeatable(job.config.device),
        closing(WorldGroup(job.config.timeout, alone=True)) as world,
    ):
        setup = set_up(job, world)
        gradients = job.config.local_steps * setup.step.rule.gradients_per_step
        setup.config.rounds = _rounds(budget, setup.config, gradients)
        return Setting(
            replace(job, config=replace(setup.config, out=None)),
            setup.identity,
            setup.try_out()[1],
            gradients,
            setup.costs.training_seconds() * setup.step.rule.gradients_per_step,
            setup.coverage(),
        )


def digest_of(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:8]


def _rounds(budget: Settings, config: Config, gradients: int) -> int:
    if not budget:
        return config.rounds
    if len(budget) > 1:
        raise InputError("total_steps and total_gradients both set the rounds: give one of them.")
    [(key, total)] = budget.items()
    each = config.local_steps if key == "total_steps" else gradients
    if not isinstance(total, Integral) or int(total) < 1 or total % each:
        raise InputError(
            f"{key}={total} is no whole number of rounds: use a multiple of {each}, "
            "which is what one round takes."
        )
    if (rounds := int(total) // each) > MOST_ROUNDS:
        raise InputError(f"{key}={total} is too large: a run has at most {MOST_ROUNDS:,} rounds.")
    return rounds
