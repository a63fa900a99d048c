"""Expand a `StudySpec` into its distinct settings, and check each before any training."""

import difflib
import hashlib
import itertools
import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from numbers import Integral
from pathlib import Path
from typing import Any

from distsgda.config import Config
from distsgda.config.schema import FROM_PYTHON, MOST_ROUNDS
from distsgda.distributed.shadow_group import ProcessGroups
from distsgda.distributed.world import WorldGroup
from distsgda.engine.probe import Probe
from distsgda.errors import InputError
from distsgda.metrics.bounds import Coverage
from distsgda.metrics.evaluator import Evaluator
from distsgda.runs.checkpoints import stored_run
from distsgda.runs.folder import RunFolder
from distsgda.runs.identity import differences, settings_of
from distsgda.studies.manifest import Manifest, Section, Sweep
from distsgda.studies.spec import Factor, PartSpec, Settings, StudySpec, label_of
from distsgda.theory.advice import best_lr
from distsgda.training.api import arguments_of
from distsgda.training.build import logged_metrics
from distsgda.training.callbacks import early_stopping_of
from distsgda.training.global_state import repeatable
from distsgda.training.setup import Setup, TrainingArguments, build_rule, set_up
from distsgda.training.start_from import with_source

BUDGETS = ("total_steps", "total_gradients")
"""Either sets `rounds`, so that a worker's cost stays the same while K or the rule varies."""
MOST_STEPS_FOR_ADVICE = 10**7
"""The search for the advised rate goes through every step many times, before any training."""
_OBJECTS = ("custom", FROM_PYTHON)
"""The names that settings give to objects from Python, which only their labels tell apart."""
Choice = tuple[tuple[Factor, str], ...]
"""A level for each of some factors."""


@dataclass(frozen=True)
class Setting:
    """One run of a study, checked and ready to train."""

    arguments: TrainingArguments
    identity: dict[str, Any]
    probe: Probe
    gradients_per_round: int
    cost: float
    """Rough and relative. It orders the settings, and weighs their progress."""
    coverage: Coverage

    @property
    def values(self) -> Settings:
        return settings_of(self.arguments.config)


def check_setting(settings: Settings) -> Setting:
    """Set a run up without training it, and refuse what it would refuse."""
    settings = dict(settings)
    budget = {key: total for key in BUDGETS if (total := settings.pop(key, None)) is not None}
    arguments = arguments_of(settings)
    config = arguments.config
    with repeatable(config.device):
        gradients = config.local_steps * build_rule(arguments).gradients_per_step
    # Before the run is set up, since a schedule's horizon follows from the rounds.
    config = replace(config, rounds=_rounds(budget, config, gradients))
    arguments = replace(arguments, config=config)
    with _set_up_alone(arguments) as (setup, world):
        if (stopper := early_stopping_of(setup.config)) and not arguments.callbacks:
            stopper.require_among(_metric_names(setup, world))
        return Setting(
            replace(arguments, config=replace(setup.config, out=None)),
            setup.identity,
            setup.try_out()[1],
            gradients,
            setup.costs.training_seconds() * setup.step.rule.gradients_per_step,
            setup.coverage(),
        )


def digest_of(value: Any) -> str:
    """A short hash of a JSON value, for use in a folder's name."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:8]


class Expansion:
    """A study's distinct settings, and the manifest that says how they compare.

    Settings that factors or parts share, such as the base, are trained once. `earlier` are the
    run folders that the study's folder has already.
    """

    def __init__(
        self, spec: StudySpec, check: Callable[[Settings], Setting], earlier: Sequence[Path] = ()
    ) -> None:
        _require_comparable(spec)
        self.settings: dict[str, Setting] = {}
        """By the name of each one's folder."""
        self._check, self._earlier = check, earlier
        self._names: dict[str, str] = {}
        self._labels: dict[str, dict[str, str]] = {}
        self._seen: dict[tuple[Any, ...], str] = {}
        sections = [self._section(part) for part in spec.parts]
        costs = {name: setting.gradients_per_round for name, setting in self.settings.items()}
        self.manifest = Manifest(spec.title, spec.description, self._columns(), costs, sections)

    def _section(self, part: PartSpec) -> Section:
        sweeps = [self._sweep(part, factor) for factor in part.factors]
        held = {
            key: label_of(value)
            for key, value in part.settings.items()
            if key not in part.varied or (part.design != "grid" and len(part.factors) > 1)
        }
        if any(part.settings.get(key) for key in BUDGETS):
            held.pop("rounds", None)
        tuned = part.tune.name if part.tune else None
        candidates = list(part.tune.levels) if part.tune else []
        return Section(
            part.title,
            part.description,
            held,
            part.metrics,
            sweeps,
            tuned,
            candidates,
            part.minimise if tuned else None,
        )

    def _sweep(self, part: PartSpec, factor: Factor) -> Sweep:
        others = [f for f in part.factors if f is not factor and part.design == "grid"]
        trials = list(_choices([part.tune] if part.tune else []))
        cells = [
            [
                [self._name(part, (*context, (factor, label), *trial)) for trial in trials]
                for label in factor.levels
            ]
            for context in _choices(others)
        ]
        if any(len({cell[0] for cell in line}) < len(line) for line in cells):
            raise InputError(
                f"Two values of {factor.name} give the same experiment: remove one of them."
            )
        advised = None
        if factor.name == "lr" and len(cells) == 1:
            advised = _advised_lr(self.settings[cells[0][0][0]])
        return Sweep(factor.name, list(factor.levels), factor.numbers, cells, advised)

    def _name(self, part: PartSpec, choice: Choice) -> str:
        order = [*part.factors, part.tune]
        choice = tuple(sorted(choice, key=lambda pair: [f is pair[0] for f in order].index(True)))
        labels = {factor.name: label for factor, label in choice}
        key = (part.title, *labels.items())
        if key not in self._seen:
            settings = dict(part.settings)
            for factor, label in choice:
                settings |= factor.levels[label]
            self._seen[key] = self._add(settings, labels, part.title)
        return self._seen[key]

    def _add(self, settings: Settings, labels: dict[str, str], part: str) -> str:
        try:
            setting = self._check(settings)
        except InputError as error:
            where = " ".join(f"{name}={label}" for name, label in labels.items())
            raise InputError(f"{part + ', ' if part else ''}{where}: {error}") from error
        digest = digest_of(setting.identity | {"rounds": setting.arguments.config.rounds})
        words = "_".join(f"{name}-{label}" for name, label in labels.items())
        slug = re.sub(r"[^A-Za-z0-9_.]+", "-", words)[:80].strip("-.")
        if digest not in self._names:
            name, setting = self._stored(settings, slug, digest) or (f"{slug}-{digest}", setting)
            self._names[digest], self.settings[name] = name, setting
        self._labels.setdefault(self._names[digest], {}).update(labels)
        return self._names[digest]

    def _stored(self, settings: Settings, slug: str, digest: str) -> tuple[str, Setting] | None:
        """The earlier run of these settings, if what they leave unset was chosen otherwise then."""
        alike = [path for path in self._earlier if path.name.rpartition("-")[0] == slug]
        for path in alike if f"{slug}-{digest}" not in (path.name for path in alike) else ():
            if stored := stored_run(RunFolder(path)):
                setting = self._check(settings | {"out": path})
                rounds = {"rounds": setting.arguments.config.rounds}
                is_as_long = path.name.endswith(digest_of(stored["identity"] | rounds))
                if is_as_long and not differences(stored, setting.identity):
                    return path.name, setting
        return None

    def _columns(self) -> dict[str, dict[str, Any]]:
        """For each setting, the keys in which settings differ, and its named levels."""
        values = {
            name: {key.removesuffix(".name"): value for key, value in setting.values.items()}
            for name, setting in self.settings.items()
        }
        keys = dict.fromkeys(key for each in values.values() for key in each)
        differing = [key for key in keys if len({repr(v.get(key)) for v in values.values()}) > 1]
        return {
            name: {key: each.get(key) for key in differing}
            | {k: v for k, v in self._labels[name].items() if each.get(k, "custom") in _OBJECTS}
            for name, each in values.items()
        }


def metric_names(arguments: TrainingArguments) -> list[str]:
    """The metrics that a run will log, from the parts that will measure them."""
    with _set_up_alone(arguments) as (setup, world):
        return _metric_names(setup, world)


def _metric_names(setup: Setup, world: WorldGroup) -> list[str]:
    parts = setup.config, setup.step.functional, setup.shards, setup.source
    evaluator = Evaluator(*parts, ProcessGroups(world, setup.layout), stacked=False)
    return [*logged_metrics(setup, evaluator)[0], *evaluator.across]


def require_minimised_metrics(expansion: Expansion) -> None:
    """Refuse a `minimise` that some setting does not log. Callbacks may log any."""
    tuned = {
        candidates[0]: section.minimise
        for section in expansion.manifest.sections
        if section.minimise
        for sweep in section.sweeps
        for line in sweep.cells
        for candidates in line
    }
    for name, metric in tuned.items():
        arguments = expansion.settings[name].arguments
        if not arguments.callbacks and metric not in (logged := metric_names(arguments)):
            close = difflib.get_close_matches(metric, logged, n=3, cutoff=0.7) or logged
            raise InputError(
                f"minimise={metric} is not a metric of the run {name}: use {' or '.join(close)}."
            )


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


def _choices(factors: list[Factor]) -> Iterator[Choice]:
    return itertools.product(*([(f, label) for label in f.levels] for f in factors))


def _require_comparable(spec: StudySpec) -> None:
    for part in spec.parts:
        if any(key.startswith("replicates") for key in part.varied):
            raise InputError("A study pairs replicates across settings, so they cannot be varied.")
        if "out" in part.varied or "out" in part.settings:
            raise InputError("A study's settings share one folder: give out= to the study itself.")


def _advised_lr(setting: Setting) -> float | None:
    """The rate with the least proved population risk, if the proofs cover the setting."""
    coverage = setting.coverage
    if coverage.unmet or coverage.unmet_for("average/risk/weak_pd/population"):
        return None
    if coverage.constants is None or coverage.constants.mu < 0:
        return None
    if coverage.plan.steps > MOST_STEPS_FOR_ADVICE:
        return None
    return best_lr(coverage.constants, coverage.plan).plan.lr


@contextmanager
def _set_up_alone(arguments: TrainingArguments) -> Iterator[tuple[Setup, WorldGroup]]:
    config = arguments.config
    with repeatable(config.device), closing(WorldGroup(config.timeout, alone=True)) as world:
        yield with_source(set_up(arguments, world), world)[0], world
