"""A table's columns in their roles: label, group, site and features."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distsgda.config.schema import DataConfig, listed
from distsgda.data.frames import Frame, is_text, read_frame
from distsgda.data.labels import MISSING, NUMBER, Categories, canonical
from distsgda.data.messages import quote, some
from distsgda.data.records import Records
from distsgda.errors import InputError

_USUAL_LABELS = ("label", "target", "class", "y")
# What pandas and R call the index that they write beside the data.
_INDEX_NAMES = ("", "Unnamed: 0")
_SHORTEST_COUNTER = 8
_SHORTEST_ID = 50


def read_table(path: Path, kind: str, data: DataConfig, training: bool) -> Records:
    """A test file may lack the group and site columns, and those that are dropped."""
    frame = read_frame(path, kind, data)
    label = _label_column(frame, path, data)
    roles = {key: _named(frame, path, data, key, training) for key in ("group", "site", "drop")}
    taken = {label, *(name for names in roles.values() for name in names)}
    names = _named(frame, path, data, "features")
    if clash := taken.intersection(names):
        raise InputError(f"The column {min(clash)!r} has another use. Take it off data.features.")
    names = names or [name for name in frame if name not in taken and name not in _INDEX_NAMES]

    features = np.empty((len(frame[label]), len(names)))
    for place, name in enumerate(names):
        features[:, place] = values = _numbers(frame.pop(name), name, path, data)
        if training and data.features is None:
            _check_not_a_counter(values, name, path)
    groups, sites = (_ids(frame, roles[key], path, key) for key in ("group", "site"))
    return Records(str(path), features, _categories(frame[label]), names, groups, sites)


def count_sites(path: Path, kind: str, data: DataConfig) -> int | None:
    frame = read_frame(path, kind, data)
    sites = _ids(frame, _named(frame, path, data, "site"), path, "site")
    return len(sites.values) if sites else None


def _named(frame: Frame, path: Path, data: DataConfig, key: str, needed: bool = True) -> list[str]:
    """The columns that a setting names. Letter case counts only where it tells two apart."""
    known = {name.casefold(): name for name in frame} | {name: name for name in frame}
    names = []
    for wanted in (str(name).strip() for name in listed(getattr(data, key))):
        if (name := known.get(wanted, known.get(wanted.casefold()))) is not None:
            names.append(name)
        elif needed:
            raise InputError(f"{path} has no column {wanted!r}. {_choose_from(frame, key)}")
    if len(names) > 1 and key not in ("drop", "features"):
        raise InputError(f"data.{key} takes one column, not {len(names)}.")
    return list(dict.fromkeys(names))


def _label_column(frame: Frame, path: Path, data: DataConfig) -> str:
    names = _named(frame, path, data, "label")
    names = names or [name for name in frame if name.casefold() in _USUAL_LABELS]
    if len(names) != 1:
        raise InputError(
            f"It is unclear where {path} has its labels. {_choose_from(frame, 'label')}"
        )
    return names[0]


def _choose_from(frame: Frame, key: str) -> str:
    return (
        f"Set data.{key} to one of {some(map(quote, frame))}. If these are not the column names, "
        "set data.skip_rows or data.header=false."
    )


def _categories(column: pa.ChunkedArray) -> Categories:
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    spellings = column.unique()
    return Categories.spelled(spellings.to_pylist(), pc.index_in(column, spellings).to_numpy())


def _ids(frame: Frame, names: list[str], path: Path, key: str) -> Categories | None:
    if not names:
        return None
    ids = _categories(frame[names[0]])
    if (missing := ids.among([""])).any():
        raise InputError(
            f"{path}, data row {missing.argmax() + 1}: the {key} column {names[0]!r} is empty. "
            "Fill it in or remove the row."
        )
    return ids


def _numbers(column: pa.ChunkedArray, name: str, path: Path, data: DataConfig) -> Any:
    """Empty cells come back as NaN, which is refused later as in every format."""
    kinds = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_boolean)
    if any(is_kind(column.type) for is_kind in (*kinds, pa.types.is_null)):
        return column.cast(pa.float64(), safe=False).to_numpy()
    remedy = "Write it as plain numbers, or add it to data.drop."
    pattern = NUMBER.pattern.replace(r"\.", ",") if data.decimal == "comma" else NUMBER.pattern
    row = -1
    if is_text(column):
        row = pc.index(pc.match_substring_regex(column, f"(?i)^ *{pattern} *$"), False).as_py()
    if row < 0:
        raise InputError(f"{path}: the column {name!r} holds {column.type}, not numbers. {remedy}")
    cell = column[row].as_py()
    if canonical(cell) in MISSING:
        remedy = "Fill it in, remove the row, or add the column to data.drop."
    elif {",", "."} & set(cell) and NUMBER.fullmatch(re.sub(r"[\s,.]", "", cell)):
        remedy = "Set data.decimal to comma or point, and remove any thousands separators."
    raise InputError(
        f"{path}, data row {row + 1}: the column {name!r} holds the text {quote(cell)}. {remedy}"
    )


def _check_not_a_counter(values: Any, name: str, path: Path) -> None:
    """In a file that is sorted by label, the row number would predict the label perfectly."""
    steps = np.diff(values)
    counts = len(values) >= _SHORTEST_COUNTER and (steps == 1).all()
    skips = len(values) >= _SHORTEST_ID and (steps >= 1).all() and (steps % 1 == 0).all()
    if counts or skips:
        raise InputError(
            f"The column {name!r} of {path} only counts the rows, as an id does. Add it to "
            "data.drop, or list it in data.features if it is a feature."
        )
