"""DataFrames given from Python, which are encoded as the tables of files are."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from distsgda.config import Config
from distsgda.config.schema import listed
from distsgda.data.choose_columns import choose_encoding
from distsgda.data.encoding import Encoding
from distsgda.data.from_files import Files, separation_note, stored_encoding
from distsgda.data.holding_out import held_out
from distsgda.data.labels import (
    MISSING,
    Categories,
    Label,
    choose_positive,
    mismatch_error,
    needs_two_classes,
    ordered,
)
from distsgda.data.normalization import encoded
from distsgda.data.python_objects import column_names, in_order
from distsgda.data.source import COMMON, FileContents, Supplied
from distsgda.errors import InputError


def holds_labels(config: Config, supplied: Supplied) -> bool:
    """Whether the data is whole DataFrames with a column of labels, like files."""
    is_frames = all(column_names(each) is not None for each in _training(supplied))
    return is_frames and (config.data.label is not None or needs_two_classes(config))


def as_files(config: Config, supplied: Supplied) -> tuple[Files, Files, Files]:
    """The training, test and validation tables of DataFrames that hold their labels."""
    from distsgda.data.cells import frame_of
    from distsgda.data.read_tables import contents_of

    if supplied.neighbours is not None:
        raise InputError("With neighbours, give each shard as a pair (features, labels).")

    def read(rows: Any, name: str, training: bool = False) -> FileContents:
        if column_names(rows) is None or not len(rows):
            raise InputError(f"{name} must be a DataFrame with rows, and with labels as in data.")
        return contents_of(frame_of(rows, name), config.data, training)

    train = {i: read(rows, f"shards[{i}]", True) for i, rows in enumerate(supplied.shards or ())}
    test, validation = (
        {} if (rows := getattr(supplied, name)) is None else {COMMON: read(rows, name)}
        for name in ("test_data", "validation_data")
    )
    return train or {COMMON: read(supplied.data, "data", True)}, test, validation


def encode_frames(config: Config, supplied: Supplied) -> tuple[Config, Supplied, dict[str, Any]]:
    """The data with its DataFrames of features encoded, and what `preprocessing` keeps of that.

    Frames that are all plain numbers, with numbers as labels, stay as they were given.
    """
    pairs = [_pair(each) for each in _training(supplied)]
    if not all(column_names(rows) and len(rows) for rows, _ in pairs):
        return config, supplied, {}
    config, supplied, kept = _encode_labels(config, supplied)
    pairs = [_pair(each) for each in _training(supplied)]
    if any(labels is not None and np.size(labels) != len(rows) for rows, labels in pairs):
        pairs = [(rows, None) for rows, _ in pairs]

    files = [_training_part(config, part, *pair) for part, pair in enumerate(pairs)]
    is_bare = pairs[0][1] is None
    encoding, notes = choose_encoding(config.data, lambda f: [f(file) for file in files], is_bare)
    stored = stored_encoding(encoding, config.data, files[0].decimal)
    values = ordered(value for file in files for value in file.labels.values)
    if len(values) == 2:
        coded = [
            replace(f, features=encoding.coded(f.cells or {}, len(f.labels.codes), f.name))
            for f in files
        ]
        notes |= separation_note(encoding, values[1:], lambda f: [f(file) for file in coded])
    if not encoding.categories and not notes.keys() & {"filled", "left out"}:
        if config.data.features is None and config.data.drop is None and _are_plain(supplied):
            return config, supplied, kept | {"notes": notes}
    elif encoding.categories and config.data.normalize is None:
        # Nobody can have scaled features that did not exist yet.
        config = replace(config, data=replace(config.data, normalize="standard"))

    def encode(data: Any, name: str) -> Any:
        rows, labels = _pair(data)
        features = encoded(stored, _with_all_columns(rows, encoding, name), name)
        return features if labels is None else type(data)((features, labels))

    kept |= {"encoding": stored, "features": encoding.features, "notes": notes}
    return config, _each(supplied, encode), kept


def _training(supplied: Supplied) -> list[Any]:
    return [supplied.data] if supplied.shards is None else list(supplied.shards)


def _pair(data: Any) -> tuple[Any, Any]:
    return (*data,) if type(data) in (tuple, list) and len(data) == 2 else (data, None)


def _each(supplied: Supplied, change: Callable[[Any, str], Any]) -> Supplied:
    """The data with `change` applied to every object, which it gets with its name."""
    changed: dict[str, Any] = {}
    for name in ("data", "test_data", "validation_data"):
        if (given := getattr(supplied, name)) is not None:
            changed[name] = change(given, name)
    for name in ("shards", "neighbours"):
        if (given := getattr(supplied, name)) is not None:
            changed[name] = [change(each, f"{name}[{i}]") for i, each in enumerate(given)]
    return replace(supplied, **changed)


def _are_plain(supplied: Supplied) -> bool:
    """Whether no DataFrame has text or a missing cell in the columns of the first."""
    names, found = column_names(_pair(_training(supplied)[0])[0]), []

    def look(data: Any, name: str) -> None:
        if column_names(rows := _pair(data)[0]):
            values = np.asarray(in_order(rows, names, name))
            found.append(values.dtype.kind in "biuf" and not np.isnan(values).any())

    _each(supplied, look)
    return all(found)


def _with_all_columns(rows: Any, encoding: Encoding, name: str) -> Any:
    """A shard may lack a column, as a site's file may. It is then missing in every row."""
    names = column_names(rows)
    if names is None or not hasattr(rows, "assign") or not name.startswith(("shards", "neigh")):
        return rows
    known = {each.casefold() for each in names}
    return rows.assign(**{c: np.nan for c in encoding.columns if c.casefold() not in known})


def _training_part(config: Config, part: int, rows: Any, labels: Any) -> FileContents:
    """A training frame's cells, without the rows that `data.validation_fraction` will take."""
    from distsgda.data.cells import frame_of
    from distsgda.data.read_tables import contents_of

    column = np.zeros(len(rows)) if labels is None else np.asarray(labels).ravel()
    values, codes = np.unique(column, return_inverse=True)
    given = Categories(values.tolist(), codes)
    contents = contents_of(frame_of(rows, "the data"), config.data, True, given)
    if not config.data.validation_fraction:
        return contents
    aside = held_out(config.data, "validation", part, codes)
    return replace(contents, subset=np.flatnonzero(~aside))


def _encode_labels(config: Config, supplied: Supplied) -> tuple[Config, Supplied, dict[str, Any]]:
    """The data with text labels as numbers: 1 for positive, or else each class's place."""
    given = [_pair(each)[1] for each in _training(supplied)]
    if any(labels is None or np.asarray(labels).dtype.kind not in "OSU" for labels in given):
        return config, supplied, {}

    def categories(labels: Any) -> Categories:
        return Categories.of(np.array(["" if v is None else str(v) for v in np.ravel(labels)]))

    values = ordered(value for labels in given for value in categories(labels).values)
    if MISSING.intersection(values):
        raise InputError("Some labels of the data are missing. Leave their rows out.")
    positive: list[Label] = []
    if len(values) <= 2 or listed(config.data.positive) or needs_two_classes(config):
        positive = choose_positive(values, config.data.positive, "the data")
    numbers = {v: int(v in positive) if positive else place for place, v in enumerate(values)}

    def encode(data: Any, name: str) -> Any:
        rows, labels = _pair(data)
        if labels is None:
            return data
        found = categories(labels)
        if set(found.values) - set(values):
            raise mismatch_error(f"The rows of {name}", found.values, values)
        return type(data)((rows, np.array([numbers[v] for v in found.values])[found.codes]))

    negative = [value for value in values if value not in positive]
    kept = {"positive": positive, "negative": negative} if positive else {"classes": values}
    return replace(config, data=replace(config.data, positive=None)), _each(supplied, encode), kept
