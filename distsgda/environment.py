"""Environment variables that hold for the length of a block."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager


@contextmanager
def variables(values: Mapping[str, str], overwrite: bool = False) -> Iterator[None]:
    """Set those of the variables that are unset, or all, and put them back afterwards."""
    before = {name: os.environ.get(name) for name in values if overwrite or name not in os.environ}
    os.environ.update({name: values[name] for name in before})
    try:
        yield
    finally:
        for name, value in before.items():
            os.environ.pop(name, None) if value is None else os.environ.update({name: value})
