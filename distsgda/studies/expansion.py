"""From a plan to its distinct settings, and the manifest that says how they compare."""

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from distsgda.config.schema import FROM_PYTHON
from distsgda.errors import InputError
from distsgda.runs.checkpoints import stored_run
from distsgda.runs.folder import RunFolder
from distsgda.runs.identity import differences
from distsgda.studies.manifest import Manifest, Section, Sweep
from distsgda.studies.plan import Factor, Part, Plan, Settings, label_of
from distsgda.studies.settings import BUDGETS, Setting, digest_of
from distsgda.theory.advice import best_lr

MOST_STEPS_FOR_ADVICE = 10**7
"""The search for the advised rate goes through every step many times, before any training."""
_OBJECTS = ("custom", FROM_PYTHON)
"""The names that settings give to objects from Python, which only their labels tell apart."""
Choice = tuple[tuple[Factor, str], ...]
"""A level for each of some factors."""


class Expansion:
    """Settings that several factors or parts share, such as the base, are trained once."""

    def __init__(
        self, plan: Plan, check: Callable[[Settings], Setting], earlier: Sequence[Path] = ()
    ) -> None:
        """`earlier` are the run folders that the study's folder has already."""
        _require_comparable(plan)
        self.settings: dict[str, Setting] = {}
        """By the name of each one's folder."""
        self._check, self._earlier = check, earlier
        self._names: dict[str, str] = {}
        self._labels: dict[str, dict[str, str]] = {}
        self._seen: dict[tuple[Any, ...], str] = {}
        sections = [self._section(part) for part in plan.parts]
        costs = {name: setting.gradients_per_round for name, setting in self.settings.items()}
        self.manifest = Manifest(plan.title, plan.description, self._columns(), costs, sections)

    def _section(self, part: Part) -> Section:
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

    def _sweep(self, part: Part, factor: Factor) -> Sweep:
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

    def _name(self, part: Part, choice: Choice) -> str:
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
        digest = digest_of(setting.identity | {"rounds": setting.job.config.rounds})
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
                rounds = {"rounds": setting.job.config.rounds}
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


def _choices(factors: list[Factor]) -> Iterator[Choice]:
    return itertools.product(*([(f, label) for label in f.levels] for f in factors))


def _require_comparable(plan: Plan) -> None:
    for part in plan.parts:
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
