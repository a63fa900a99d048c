"""DataFrames given from Python, which are encoded as the tables of files are."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from distsgda.config import Config
from distsgda.config.schema import listed
from distsgda.data.choose_columns import choose_encoding, separation_note
from distsgda.data.from_files import Files, stored_encoding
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
from distsgda.data.python_objects import as_matrix, column_names, in_order, is_dataset
from distsgda.data.source import COMMON, FileContents, Supplied
from distsgda.errors import InputError


def holds_labels(config: Config, supplied: Supplied) -> bool:
    """Whether the data is whole DataFrames with a column of labels, like files."""
    is_frames = all(column_names(each) is not None for each in _training(supplied))
    return is_frames and (config.data.label is not None or needs_two_classes(config))


def as_files(config: Config, supplied: Supplied, held: range) -> tuple[Files, Files, Files]:
    """The training, test and validation tables of DataFrames that hold their labels.

    Of shards, only those of the workers in `held` are read.
    """
    from distsgda.data.cells import frame_of
    from distsgda.data.read_tables import contents_of

    if supplied.neighbours is not None:
        raise InputError("With neighbours, give each shard as a pair (features, labels).")

    def read(rows: Any, name: str, training: bool = False) -> FileContents:
        if column_names(rows) is None or not len(rows):
            raise InputError(f"{name} must be a DataFrame with rows, and with labels as in data.")
        return contents_of(frame_of(rows, name), config.data, training)

    shards = supplied.shards
    train = {i: read(shards[i], f"shards[{i}]", True) for i in held} if shards else {}
    test, validation = (
        {} if (rows := getattr(supplied, name)) is None else {COMMON: read(rows, name)}
        for name in ("test_data", "validation_data")
    )
    return train or {COMMON: read(supplied.data, "data", True)}, test, validation


def encode_frames(config: Config, supplied: Supplied) -> tuple[Config, Supplied, dict[str, Any]]:
    """The data with its DataFrames of features encoded, and what `preprocessing` keeps of that.

    Frames that are all plain numbers, with numbers as labels, stay as they were given.
    """
    frames = [_pair(each)[0] for each in _training(supplied)]
    if not all(column_names(rows) and len(rows) for rows in frames):
        return config, supplied, {}
    config, supplied, kept = _encode_labels(config, supplied)
    names, labels = column_names(frames[0]) or [], [*map(_labels, _training(supplied))]
    files = [
        _training_part(config, part, in_order(rows, names, f"shards[{part}]"), labels[part])
        for part, rows in enumerate(frames)
    ]
    is_bare = labels[0] is None
    encoding, notes = choose_encoding(config.data, lambda f: [f(file) for file in files], is_bare)
    stored = stored_encoding(encoding, config.data, files[0].decimal)
    values = ordered(value for file in files for value in file.labels.values)
    if len(values) == 2:
        coded = [
            replace(f, features=encoding.coded(f.cells or {}, len(f.labels.codes), f.name))
            for f in files
        ]
        notes |= separation_note(encoding, values[1:], lambda f: [f(file) for file in coded])
    if len(encoding.columns) == len(names) and not encoding.categories and _are_plain(supplied):
        return config, supplied, kept | {"notes": notes}
    if encoding.categories and config.data.normalize is None:
        # Nobody can have scaled features that did not exist yet.
        config = replace(config, data=replace(config.data, normalize="standard"))

    def encode(data: Any, name: str) -> Any:
        rows, labels = _pair(data)
        if is_dataset(rows) or not hasattr(rows, "shape"):
            raise InputError(f"The rows of {name} must be a DataFrame, as the training rows are.")
        features = encoded(stored, rows, name)
        return features if labels is None else type(data)((features, labels))

    kept |= {"encoding": stored, "features": encoding.features, "notes": notes}
    return config, _each(supplied, encode), kept


def _training(supplied: Supplied) -> list[Any]:
    return [supplied.data] if supplied.shards is None else list(supplied.shards)


def _pair(data: Any) -> tuple[Any, Any]:
    return (*data,) if type(data) in (tuple, list) and len(data) == 2 else (data, None)


def _labels(data: Any) -> Any:
    """A pair's labels as an array, if it has one a row."""
    rows, labels = _pair(data)
    if not hasattr(labels, "__array__") or not hasattr(rows, "shape"):
        return None
    array = as_matrix(labels, "the labels") if hasattr(labels, "detach") else np.asarray(labels)
    return array.ravel() if array.size == rows.shape[0] else None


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


def _training_part(config: Config, part: int, rows: Any, labels: Any) -> FileContents:
    """A training frame's cells, without the rows that `data.validation_fraction` will take."""
    from distsgda.data.cells import frame_of
    from distsgda.data.read_tables import contents_of

    values, codes = np.unique(
        np.zeros(len(rows)) if labels is None else labels, return_inverse=True
    )
    given = Categories(values.tolist(), codes)
    contents = contents_of(frame_of(rows, "the data"), config.data, True, given)
    if not config.data.validation_fraction:
        return contents
    aside = held_out(config.data, "validation", part, codes)
    return replace(contents, subset=np.flatnonzero(~aside))


def _encode_labels(config: Config, supplied: Supplied) -> tuple[Config, Supplied, dict[str, Any]]:
    """The data with text labels as numbers: 1 for positive, or else each class's place."""
    given = [*map(_labels, _training(supplied))]
    if any(labels is None or labels.dtype.kind not in "OSU" for labels in given):
        return config, supplied, {}

    def categories(labels: Any) -> Categories:
        return Categories.of(np.array(["" if v is None else str(v) for v in labels]))

    values = ordered(value for labels in given for value in categories(labels).values)
    if MISSING.intersection(values):
        raise InputError("Some labels of the data are missing. Leave their rows out.")
    positive: list[Label] = []
    if len(values) <= 2 or listed(config.data.positive) or needs_two_classes(config):
        positive = choose_positive(values, config.data.positive, "the data")
    numbers = {v: int(v in positive) if positive else place for place, v in enumerate(values)}

    def encode(data: Any, name: str) -> Any:
        rows, labels = _pair(data)[0], _labels(data)
        if labels is None:
            return data
        found = categories(labels)
        if set(found.values) - set(values):
            raise mismatch_error(f"The rows of {name}", found.values, values)
        return type(data)((rows, np.array([numbers[v] for v in found.values])[found.codes]))

    negative = [value for value in values if value not in positive]
    kept = {"positive": positive, "negative": negative} if positive else {"classes": values}
    return replace(config, data=replace(config.data, positive=None)), _each(supplied, encode), kept
