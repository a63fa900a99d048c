"""A study's specification, from a named study, a YAML file or keywords."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from os import PathLike
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from distsgda.config.composition import GROUPS, flatten
from distsgda.config.limits import MOST_DEPTH, MOST_SETTINGS, check_yaml, listed_up_to
from distsgda.config.values import is_plain
from distsgda.errors import InputError
from distsgda.studies import named_studies
from distsgda.training.setup import SUPPLIED, is_setting

Settings = dict[str, Any]

MOST_PARTS = 100
DESIGNS = ("grid", "one_at_a_time")
DEFAULTS = {"replicates.datasets": 8, "replicates.seeds": 2, "threads": 1}
_PART_KEYS = {"settings": dict, "vary": dict, "tune": dict, "metrics": list}
_PART_KEYS |= dict.fromkeys(("description", "design", "minimise"), str)
_STUDY_KEYS = _PART_KEYS | {"title": str, "parts": dict, "extends": str}


@dataclass(frozen=True)
class Factor:
    """Something that a study varies: one key, or named bundles of settings."""

    name: str
    levels: dict[str, Settings]
    """What each level sets, by its label."""
    numbers: list[float] | None = None
    """The levels' values, ascending, if they are numbers."""

    @classmethod
    def of(cls, name: str, values: Any) -> "Factor":
        """From the values of one key, or from named bundles of settings."""
        numbers = None
        if isinstance(values, Mapping) and all(isinstance(v, Mapping) for v in values.values()):
            bundles = listed_up_to(MOST_SETTINGS, values.items(), name)
            pairs = [(str(label), dotted(bundle)) for label, bundle in bundles]
        elif isinstance(values, Iterable) and not isinstance(values, str | Mapping):
            values = listed_up_to(MOST_SETTINGS, values, name)
            if all(isinstance(v, Real) and not isinstance(v, bool) for v in values):
                values.sort()
                numbers = [float(value) for value in values]
            pairs = list(zip(_labels(values), (dotted({name: v}) for v in values), strict=True))
        else:
            raise InputError(f"To vary {name}, give a list of values, or names with settings.")
        if len(dict(pairs)) < max(len(pairs), 2):
            labels = ", ".join(label for label, _ in pairs) or "nothing"
            raise InputError(f"To vary {name}, give two or more distinct values, not {labels}.")
        return cls(name, dict(pairs), numbers)


@dataclass(frozen=True)
class PartSpec:
    """Factors that are varied around one base setting, and shown together."""

    title: str
    description: str
    settings: Settings
    factors: list[Factor]
    design: str
    metrics: list[str]
    tune: Factor | None
    """Every setting is tried at each of its levels, and the least `minimise` counts."""
    minimise: str | None

    @property
    def count(self) -> int:
        sizes = [len(factor.levels) for factor in self.factors]
        cells = math.prod(sizes) if self.design == "grid" else sum(sizes)
        return cells * (len(self.tune.levels) if self.tune else 1)

    @property
    def varied(self) -> set[str]:
        factors = filter(None, (*self.factors, self.tune))
        return {key for factor in factors for level in factor.levels.values() for key in level}


@dataclass(frozen=True)
class StudySpec:
    """What a study asks for: its title and its parts."""

    name: str
    title: str
    description: str
    parts: list[PartSpec]

    @property
    def count(self) -> int:
        """The number of settings, before those that coincide are merged."""
        return sum(part.count for part in self.parts)


def make_spec(
    source: str | PathLike[str] | None,
    held: Mapping[str, Any],
    vary: Mapping[str, Any],
    options: Mapping[str, Any],
) -> StudySpec:
    """The study in `source`, if any, with `held` keys fixed and `vary`'s values for its factors."""
    study = _read(source) if source else {}
    sections = study.get("parts") or {"": {}}
    if len(sections) > MOST_PARTS:
        raise InputError(f"{source} has {len(sections):,} parts: use at most {MOST_PARTS}.")
    parts = [
        _part(str(title), study, _checked(section, _PART_KEYS, f"The part {title}"), options)
        for title, section in sections.items()
    ]
    given = {name: Factor.of(name, values) for name, values in vary.items()}
    known = {each.name for part in parts for each in (*part.factors, part.tune) if each}
    added = [factor for name, factor in given.items() if name not in known]
    parts = [_overridden(part, dotted(held), given, added) for part in parts]
    parts = [part for part in parts if part.factors]
    if not parts:
        raise InputError(
            "The study varies nothing: list some values, as in lr=0.03,0.1 (from Python, "
            f"vary={{'lr': [0.03, 0.1]}}), or name one of {', '.join(named_studies())}."
        )
    name = Path(source).stem if source else "study"
    title = study.get("title") or "The effect of " + ", ".join(f.name for f in parts[0].factors)
    spec = StudySpec(name, title, study.get("description", ""), parts)
    if spec.count > MOST_SETTINGS:
        raise InputError(
            f"The study has {spec.count:,} settings, and the limit is {MOST_SETTINGS:,}: "
            "use fewer values, or design=one_at_a_time."
        )
    return spec


def dotted(settings: Mapping[str, Any]) -> Settings:
    """The settings by dotted key, so that later ones replace exactly what they name."""
    flat: Settings = {}
    for key, value in settings.items():
        is_section = key not in SUPPLIED and is_setting(value)
        flat.update(flatten({str(key): value}) if is_section else [(key, value)])
    names = {f"{group}.name": group for group in GROUPS}
    return {names.get(key, key): value for key, value in flat.items()}


def label_of(value: Any) -> str:
    """A setting's value as tables and folder names spell it."""
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    if isinstance(value, Real):
        return f"{float(value):.12g}"
    if isinstance(value, Mapping):
        return " ".join(f"{key}={label_of(entry)}" for key, entry in value.items())
    if isinstance(value, list | tuple):
        return f"[{','.join(map(label_of, value))}]"
    if isinstance(value, str | PathLike):
        return str(value)
    if isinstance(name := getattr(value, "graph", None), dict) and name.get("name"):
        return str(name["name"])  # A networkx graph.
    if isinstance(value, partial):
        return label_of(value.func)
    return getattr(value, "__name__", type(value).__name__)


def _labels(values: list[Any]) -> list[str]:
    """Objects that share a name are told apart by the options in which they differ, or numbered."""
    names = [label_of(value) for value in values]
    labels = list(names)
    for name, count in Counter(names).items():
        places = [i for i, each in enumerate(names) if each == name and not is_plain(values[i])]
        if count == 1 or not places:
            continue
        options = [_options(values[i]) for i in places]
        common = set.intersection(*map(set, options))
        texts = [", ".join(word for word in own if word not in common) for own in options]
        are_distinct = all(texts) and len(set(texts)) == len(texts)
        for number, (i, text) in enumerate(zip(places, texts, strict=True), start=1):
            labels[i] = f"{name}({text})" if are_distinct else f"{name} {number}"
    return labels


def _options(value: Any) -> list[str]:
    """An object's public numbers and names, or those of a `partial`, as `key=value`."""
    entries = value.keywords if isinstance(value, partial) else getattr(value, "__dict__", {})
    return [
        f"{key}={label_of(entry)}"
        for key, entry in entries.items()
        if not key.startswith("_") and isinstance(entry, str | Real | None)
    ]


def _read(source: str | PathLike[str], extended: tuple[Path, ...] = ()) -> dict[str, Any]:
    named = named_studies()
    path = named.get(str(source)) or Path(source).expanduser()
    if not path.is_file():
        raise InputError(
            f"There is no study {source}: name a YAML file, or one of {', '.join(named)}."
        )
    if path.resolve() in extended:
        raise InputError(f"{path} extends itself: remove `extends`.")
    if len(extended) > MOST_DEPTH:
        raise InputError(f"{extended[0]} extends too many files: use at most {MOST_DEPTH}.")
    check_yaml(path)
    try:
        study = _checked(OmegaConf.to_container(OmegaConf.load(path)), _STUDY_KEYS, str(path))
        if parent := study.pop("extends", None):
            where = parent if parent in named else path.parent / parent
            merged = OmegaConf.merge(_read(where, (*extended, path.resolve())), study)
            study = _checked(OmegaConf.to_container(merged), _STUDY_KEYS, str(path))
    except (OSError, UnicodeError, TypeError, yaml.YAMLError, OmegaConfBaseException) as error:
        raise InputError(f"{path} cannot be read: {' '.join(str(error).split())}") from error
    return study


def _checked(section: Any, kinds: Mapping[str, type], where: str) -> dict[str, Any]:
    if not isinstance(section, dict):
        raise InputError(f"{where} must be a mapping, with keys such as settings and vary.")
    for key, value in section.items():
        if key not in kinds:
            raise InputError(
                f"{where} has the key {key}, which is none of {', '.join(kinds)}. "
                "A run's keys go under settings or vary."
            )
        if not isinstance(value, kinds[key]):
            raise InputError(f"{where} needs a {kinds[key].__name__} for {key}, not {value!r}.")
    return section


def _part(title: str, study: Settings, own: Settings, options: Mapping[str, Any]) -> PartSpec:
    section = study | own | dict(options)
    design, minimise = section.get("design", "grid"), section.get("minimise")
    if design not in DESIGNS:
        raise InputError(f"design={design} is not allowed: use {' or '.join(DESIGNS)}.")
    tuned = [Factor.of(*pair) for pair in section.get("tune", {}).items()]
    if len(tuned) != bool(minimise):
        raise InputError("tune takes one key, and goes with minimise, which names a metric.")
    return PartSpec(
        title,
        own.get("description", ""),
        DEFAULTS | dotted(study.get("settings", {})) | dotted(own.get("settings", {})),
        [Factor.of(str(name), values) for name, values in section.get("vary", {}).items()],
        design,
        [str(name) for name in section.get("metrics", [])],
        next(iter(tuned), None),
        minimise,
    )


def _overridden(
    part: PartSpec, held: Settings, given: dict[str, Factor], added: list[Factor]
) -> PartSpec:
    factors = [given.get(f.name, f) for f in part.factors if f.name not in held]
    tune = part.tune
    if tune:
        tune = None if tune.name in held else given.get(tune.name, tune)
    settings = part.settings
    if "rounds" in held or "rounds" in given:
        settings = {key: value for key, value in settings.items() if not key.startswith("total_")}
    return replace(part, settings=settings | held, factors=factors + added, tune=tune)
