"""Users' values inside error messages."""

import itertools
from collections.abc import Iterable
from typing import Any

_SHOWN = 6


def quote(value: Any, length: int = 40) -> str:
    """A value from a file: short, printable, and marked so that `redact` can find it."""
    text = str(value).replace("”", '"')
    shown = repr(text[:length])[1:-1]
    return f"“{shown}{'…' * (len(text) > length)}”"


def some(names: Iterable[str]) -> str:
    first = list(itertools.islice(names, _SHOWN + 1))
    return ", ".join(first[:_SHOWN]) + ", …" * (len(first) > _SHOWN)
