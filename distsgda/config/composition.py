"""From overrides, keywords or a composed Hydra config to a checked `Config`."""

import copy
import difflib
import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.resources import files
from typing import Any

import hydra
from hydra.core.config_store import ConfigStore
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import (
    InterpolationResolutionError,
    MissingMandatoryValue,
    OmegaConfBaseException,
)

from distsgda.config.fields import check_fields
from distsgda.config.isolation import own_hydra
from distsgda.config.limits import MOST_DEPTH, check_interpolations
from distsgda.config.schema import FROM_PYTHON, MOST_REPLICATES, Config
from distsgda.config.values import escaped, plain, with_text_escaped
from distsgda.errors import InputError

CONFIG_MODULE = "distsgda.conf"
GROUPS = (
    *("problem", "data", "topology", "schedule", "algorithm"),
    *("optimizer", "optimizer_dual", "compression"),
)
_OWNERS = {
    **dict.fromkeys(("schedule.alpha", "schedule.beta"), ("decay",)),
    **dict.fromkeys(("schedule.horizon", "schedule.final"), ("cosine", "linear")),
    **dict.fromkeys(("schedule.step_size", "schedule.gamma"), ("step",)),
    **dict.fromkeys(("compression.fraction", "compression.step"), ("topk",)),
}
"""The options that only some choices of their group have."""

ConfigStore.instance().store("distsgda_schema", Config)


def compose(overrides: Sequence[str]) -> Config:
    """The settings that these command-line overrides give."""
    with own_hydra(), explained():
        return checked(_composed(tuple(overrides)))


def from_keywords(settings: Mapping[str, Any]) -> Config:
    """The settings that Python keywords give. A section is a name, a dict or dotted keys."""
    flat = dict(flatten(settings))
    names = {group: flat.pop(group, flat.pop(f"{group}.name", None)) for group in GROUPS}
    for group in ("data", "topology", "schedule", "optimizer", "optimizer_dual"):
        if names[group] == FROM_PYTHON:  # It stands for an object, and is no option of the group.
            flat[f"{group}.name"] = names.pop(group)
    for group in ("problem", "algorithm"):
        if f"{group}._target_" in flat and names[group] not in options(group):
            flat[f"{group}.name"], names[group] = names[group] or "custom", "custom"
    with own_hydra(), explained():
        chosen = tuple(f"{group}={name}" for group, name in names.items() if name is not None)
        config = copy.deepcopy(_composed(chosen))
        for key, value in flat.items():
            # A user's own problem or rule has whatever options its builder takes.
            is_open = names.get(key.partition(".")[0]) == "custom"
            OmegaConf.update(config, key, with_text_escaped(plain(value, key)), force_add=is_open)
        return checked(config)


def checked(composed: DictConfig) -> Config:
    """The composed settings with their interpolations resolved, if the schema allows them."""
    given = OmegaConf.to_container(composed)
    check_interpolations(given)
    if (with_text := with_text_escaped(given)) != given:
        composed = OmegaConf.create(with_text)
    # As plain values, or a key that `+key=value` added would pass for part of the schema.
    values = escaped(OmegaConf.to_container(composed, resolve=True, throw_on_missing=True))
    config = OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(Config), values))
    assert isinstance(config, Config)
    for key in ("shadow", "risks"):
        if getattr(config, key) == "False":  # YAML reads a bare `off` as false.
            setattr(config, key, "off")
    check_fields(config)
    if config.replicates.count > MOST_REPLICATES:
        raise InputError(
            f"replicates.datasets × replicates.seeds is {config.replicates.count:,}: "
            f"use at most {MOST_REPLICATES:,} replicates."
        )
    _check_options(config)
    return config


def _check_options(config: Config) -> None:
    """Refuse an option of another choice, which would act under the wrong name or not at all."""
    for key, owners in _OWNERS.items():
        group, option = key.split(".")
        section = getattr(config, group)
        if getattr(section, option) and section.name not in owners:
            raise InputError(f"{key} belongs to {group}={' or '.join(owners)}: add that too.")
    if config.schedule.name == "step" and not (config.schedule.step_size and config.schedule.gamma):
        raise InputError("schedule=step needs schedule.step_size and schedule.gamma.")


def flatten(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Nested settings as pairs of a dotted key and a value."""
    if prefix.count(".") > MOST_DEPTH:
        raise InputError(f"{prefix[:40]}… is nested too deeply: use at most {MOST_DEPTH} levels.")
    for key, value in settings.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def options(group: str) -> list[str]:
    """The choices that `conf/` has for a group, such as the topologies' names."""
    names = (entry.name for entry in files(CONFIG_MODULE).joinpath(group).iterdir())
    return sorted(name.removesuffix(".yaml") for name in names if name.endswith(".yaml"))


@contextmanager
def explained() -> Iterator[None]:
    """Reword Hydra's and OmegaConf's errors, whose advice to add the key would not help."""
    try:
        yield
    except (HydraException, OmegaConfBaseException) as error:
        raise InputError(_explain(error)) from error


def _explain(error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0]
    if isinstance(error, MissingConfigException):
        group, _, name = str(error.missing_cfg_file).partition("/")
        if group in GROUPS:
            known = ", ".join(options(group))
            hint = f" A file is given as {group}=file {group}.path=FILE." * (
                "file" in options(group)
            )
            hint += " From Python, pass any class of torch.optim." * group.startswith("optimizer")
            return f"There is no {group}={name}: use one of {known}.{hint}"
    if isinstance(error.__cause__, OmegaConfBaseException):
        return _explain(error.__cause__)
    key = getattr(error, "full_key", None)
    if isinstance(error, MissingMandatoryValue):
        return f"{key} has no value: set it with {key}=…"
    if key and isinstance(error, InterpolationResolutionError):
        return f"{key} cannot be resolved. {first_line}. For the text ${{, write \\${{."
    if key and isinstance(error, KeyError | AttributeError):
        return _unknown(str(key))
    if key:
        return f"{key} cannot take this value. {first_line}."
    if unknown := re.match(r"Could not override '(.+?)'", first_line):
        return _unknown(unknown[1])
    if swept := re.match(r"Ambiguous value for argument '(.+?)=(.*)'", first_line):
        key, values = swept.groups()
        return (
            f"{key}={values} has several values: compare them with `distsgda study` or "
            f"--multirun, or write one list as '{key}=[{values}]'."
        )
    if isinstance(error, OverrideParseException):
        return (
            f"{error.override} cannot be read: write key=value, and quote a value that has special "
            """characters, as in "data.path='a=b (1).csv'"."""
        )
    return f"The settings cannot be read: {first_line}"


def _unknown(key: str) -> str:
    if key == "study":
        return "A study has its own command: `distsgda study NAME`."
    group, _, option = key.partition(".")
    if group.startswith("optimizer") and option == "lr":
        return f"There is no setting {key}: the rates are lr and lr_dual."
    if key == "weight_decay":
        return "weight_decay is an option of the optimizer: use optimizer.weight_decay."
    for name in options(group) if group in GROUPS else ():
        if option in _composed((f"{group}={name}",))[group]:
            return f"{key} belongs to {group}={name}: add that too."
    defaults = OmegaConf.to_container(_composed(()))
    assert isinstance(defaults, dict)
    known = [name for name, _ in flatten({str(k): v for k, v in defaults.items()})]
    close = difflib.get_close_matches(key, [*known, *GROUPS], n=1, cutoff=0.7)
    hint = (
        f"Did you mean {close[0]}?"
        if close and close != [key]
        else "`distsgda train --help` lists them."
    )
    return f"There is no setting {key}. {hint}"


@functools.lru_cache(maxsize=64)
def _composed(overrides: tuple[str, ...]) -> DictConfig:
    with own_hydra(), hydra.initialize_config_module(CONFIG_MODULE, version_base="1.3"):
        return hydra.compose("config", list(overrides))
