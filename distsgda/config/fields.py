"""Dataclass fields that state their allowed values, and the check that enforces them."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

from distsgda.errors import InputError


def allowed(default: Any, test: Callable[[Any], bool], wanted: str) -> Any:
    """A field whose value, unless it is None, must pass `test`; `wanted` words the test."""
    return dataclasses.field(default=default, metadata={"test": test, "wanted": wanted})


def one_of(default: str | None, *others: str) -> Any:
    """A field that takes one of these names."""
    options = [option for option in (default, *others) if option is not None]
    return allowed(default, options.__contains__, "one of " + ", ".join(options))


def at_least(minimum: float, default: float | None) -> Any:
    """A setting that is a finite number, `minimum` or more."""
    return allowed(default, lambda value: minimum <= value < math.inf, f"at least {minimum}")


def up_to(most: int, default: int | None) -> Any:
    """A field for a size, which runs from 1 to its limit."""
    return allowed(default, lambda value: 1 <= value <= most, f"at least 1 and at most {most:,}")


def positive(default: float | None) -> Any:
    """A setting that is a finite number above 0."""
    return allowed(default, lambda value: 0 < value < math.inf, "a positive number")


def share(default: float | None) -> Any:
    """A field for a fraction above 0 and at most 1."""
    return allowed(default, lambda value: 0 < value <= 1, "above 0 and at most 1")


def check_fields(section: Any, prefix: str = "") -> None:
    """Refuse the first value in a dataclass, or in one nested in it, that its field forbids."""
    for field in dataclasses.fields(section):
        key, value = prefix + field.name, getattr(section, field.name)
        if dataclasses.is_dataclass(value):
            check_fields(value, f"{key}.")
        elif value is not None and field.metadata and not field.metadata["test"](value):
            raise InputError(f"{key}={value} is not allowed: use {field.metadata['wanted']}.")
