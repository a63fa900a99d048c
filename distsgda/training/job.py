"""What a user asks for: settings, and whatever cannot be written as a setting."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from distsgda.algorithms import Algorithm
from distsgda.config import Config, from_keywords
from distsgda.config.data import FROM_PYTHON
from distsgda.config.values import is_plain
from distsgda.data import Supplied
from distsgda.errors import InputError
from distsgda.problems.problem import Problem

SUPPLIED = ("test_data", "shards", "neighbours")


@dataclass(frozen=True)
class Job:
    config: Config
    problem: Problem | Callable[..., Problem] | None = None
    algorithm: Algorithm | None = None
    supplied: Supplied = field(default_factory=Supplied)

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> "Job":
        """Sort the arguments of `distsgda.train` into objects and settings."""
        settings = dict(keywords)
        objects = {key: settings.pop(key, None) for key in SUPPLIED}
        if not is_setting(settings.get("data")):
            objects["data"] = settings.pop("data")
        code = {}
        for group, kinds in (("problem", Problem | Callable), ("algorithm", Algorithm)):
            if not is_setting(settings.get(group)):
                given = code[group] = settings[group]
                if not isinstance(given, kinds):
                    raise InputError(
                        f"{group} must be a name or an instance of distsgda.{group.title()}, "
                        f"not {type(given).__name__}."
                    )
                settings[group] = {"name": "custom", "_target_": None}
        config, supplied = from_keywords(settings), Supplied(**objects)
        problem = code.get("problem")
        if supplied.data is not None or supplied.shards is not None:
            config.data.name = FROM_PYTHON
        elif isinstance(problem, Problem) and not (problem.draw or _names_data(keywords)):
            raise InputError('Your problem needs data: pass data=(rows, labels) or data="digits".')
        return cls(config, supplied=supplied, **code)

    @property
    def has_user_code(self) -> bool:
        return "_target_" in f"{self.config.problem}{self.config.algorithm}"


def _names_data(keywords: Mapping[str, Any]) -> bool:
    return keywords.get("data") is not None or "data.name" in keywords


def is_setting(value: Any) -> bool:
    """A dict of tensors is data, and a dict of names and numbers is a section of the settings."""
    if isinstance(value, Mapping):
        is_named = any(isinstance(value.get(key), str) for key in ("name", "_target_"))
        lists = list | Mapping | np.ndarray if is_named else list | Mapping
        return all(isinstance(entry, lists) or is_plain(entry) for entry in value.values())
    return value is None or isinstance(value, str)
