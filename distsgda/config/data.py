"""The `data` settings. `docs/data.md` explains them."""

from dataclasses import dataclass
from typing import Any

from distsgda.config.fields import allowed, at_least, one_of, positive


def _is_encoding(name: str) -> bool:
    try:
        "a".encode(name)
    except LookupError:
        return False
    return True


FROM_PYTHON = "python"
"""The name that stored settings give to data which was passed as objects."""


@dataclass
class DataConfig:
    name: str = one_of("digits", "w5a", "mnist", "file", FROM_PYTHON)
    root: str | None = None
    form: str = one_of("rows", "images")
    normalize: str | None = one_of(None, "l2", "scaled_l2", "standard", "clipped", "none")
    sparse: bool | None = None
    max_gb: float | None = positive(None)

    partition: str = one_of("iid", "contiguous", "dirichlet", "sorted", "column")
    alpha: float = positive(0.5)
    test_fraction: float = allowed(0.2, lambda part: 0 <= part < 1, "at least 0 and below 1")
    split_seed: int = at_least(0, default=0)

    # These take one value or a list, and a column or a class may go by a number.
    path: Any = None
    test_path: Any = None
    label: Any = None
    positive: Any = None
    features: Any = None
    drop: Any = None
    group: Any = None
    site: Any = None

    format: str | None = one_of(None, "libsvm", "csv", "tsv", "parquet", "npz")
    delimiter: str | None = one_of(None, "comma", "semicolon", "tab", "pipe", "space")
    decimal: str = one_of("point", "comma")
    encoding: str = allowed("utf-8-sig", _is_encoding, "an encoding such as cp1252 or utf-16")
    skip_rows: int = at_least(0, default=0)
    header: bool = True


def listed(setting: Any) -> list[Any]:
    """A setting that takes one value or a list, as a list."""
    if setting is None:
        return []
    return list(setting) if isinstance(setting, list | tuple) else [setting]
