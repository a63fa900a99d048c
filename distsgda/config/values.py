"""Converting settings' values for OmegaConf: Python's own types, and `${` escaped in text."""

import dataclasses
import re
from collections.abc import Callable, Mapping
from os import PathLike, fspath
from typing import Any

import numpy as np
from omegaconf import OmegaConf

from distsgda.config.limits import MOST_VALUES, listed_up_to
from distsgda.config.schema import Config
from distsgda.errors import InputError

_KEYS = {field.name for field in dataclasses.fields(Config)}
_OPENING = re.compile(r"(\\*)\$\{")
_REFERENCE = re.compile(r"\s*(?:(?P<resolver>[\w.]+)\s*:|(?P<key>\w+)\s*[.\[}]|\.+\w)")


def is_plain(value: Any) -> bool:
    """Whether a value is a name, number, path or None, or a list, tuple or dict of such values."""
    if isinstance(value, Mapping):
        return all(map(is_plain, value.values()))
    if isinstance(value, list | tuple):
        return all(map(is_plain, value))
    return isinstance(value, str | int | float | range | np.generic | PathLike | None)


def plain(value: Any, key: str) -> Any:
    """A setting's value with lists for tuples and arrays, and Python's numbers for NumPy's."""
    if isinstance(value, PathLike):
        return fspath(value)
    if isinstance(value, Mapping):
        return {plain(name, key): plain(entry, key) for name, entry in value.items()}
    if hasattr(value, "tolist"):
        if np.prod(getattr(value, "shape", ())) > MOST_VALUES:
            raise InputError(f"{key} has too many values: use at most {MOST_VALUES:,}.")
        return value.tolist()
    if isinstance(value, list | tuple | range):
        return [plain(entry, key) for entry in listed_up_to(MOST_VALUES, value, key)]
    return value


def escaped(value: Any) -> Any:
    """A value in which OmegaConf reads every `${` as text."""
    return _with_texts(value, lambda text: _OPENING.sub(_escape, text))


def with_text_escaped(value: Any) -> Any:
    """A value in which `${` opens an interpolation only if a setting or a resolver follows it."""

    def replacement(opening: re.Match[str]) -> str:
        is_escaped = len(opening[1]) % 2
        found = _REFERENCE.match(opening.string, opening.end())
        refers = found and (
            OmegaConf.has_resolver(found["resolver"])
            if found["resolver"]
            else found["key"] in (*_KEYS, None)
        )
        return opening[0] if is_escaped or refers else _escape(opening)

    return _with_texts(value, lambda text: _OPENING.sub(replacement, text))


def to_yaml(config: Config) -> str:
    """The text of `config.yaml`, which gives the same settings to Hydra and to `train`."""
    return OmegaConf.to_yaml(escaped(plain(dataclasses.asdict(config), "The settings")))


def _escape(opening: re.Match[str]) -> str:
    return 2 * opening[1] + r"\${"


def _with_texts(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {key: _with_texts(entry, change) for key, entry in value.items()}
    if isinstance(value, list):
        return [_with_texts(entry, change) for entry in value]
    return change(value) if isinstance(value, str) else value
