"""`load`: picks the reader that the settings ask for, and splits rows off the files."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from distsgda.config import Config
from distsgda.config.schema import FROM_PYTHON, DataConfig
from distsgda.data import read_files
from distsgda.data.checks import quote, room_for_datasets
from distsgda.data.from_files import Files, Gather, source_from_files
from distsgda.data.from_frames import as_files, encode_frames, holds_labels
from distsgda.data.from_python import source_from_python
from distsgda.data.holding_out import held_out
from distsgda.data.named import HIGH_DIGITS, read_named
from distsgda.data.source import COMMON, FileContents, Source, Supplied
from distsgda.data.synthetic import source_from_draw
from distsgda.errors import InputError

_FILE_SETTINGS = ("path", "test_path", "label", "features", "drop", "group", "site", "sheet")
_BY_USER = ("iid", "column")
"""Under the default partition too, each user of a LEAF file is a worker."""


def load(config: Config, supplied: Supplied, held: range, gather: Gather) -> Source:
    """Read and check the data. `gather` is given sizes and sums, and never a row."""
    _check(config.data, supplied)
    workers = config.workers or len(held)
    if supplied.shards is not None:
        _check_divided(config.data, "shards")
        if len(supplied.shards) != workers:
            raise InputError(
                f"workers={workers}, but {len(supplied.shards)} shards were given. "
                "Leave workers unset."
            )
    if supplied.data is not None or supplied.shards is not None:
        if holds_labels(config, supplied):
            return _load_frames(config, supplied, held, gather)
        room = min(gather(room_for_datasets(config.data)))
        config, supplied, encoding = encode_frames(config, supplied)
        source = source_from_python(config, supplied, len(held) / workers, room)
        return replace(source, preprocessing=source.preprocessing | encoding)
    if supplied.draw:
        return source_from_draw(supplied.draw, config, workers)
    if config.data.name == "file" and read_files.is_leaf(config.data):
        return _load_users(config)
    if config.data.name == "file":
        return _load_files(config, workers, held, gather)

    train, test = read_named(config.data)
    if train.white and config.data.positive is None:
        config = replace(config, data=replace(config.data, positive=HIGH_DIGITS))
    files = {COMMON: train}
    files, tests = (files, {COMMON: test}) if test else _split(files, config.data, "test")
    files, validation = _split(files, config.data, "validation")
    return source_from_files(config, config.data.name, files, tests, validation)


def count_workers(config: Config, supplied: Supplied) -> int | None:
    """The number of workers that the data itself implies, if it does."""
    _check(config.data, supplied)
    if supplied.shards is not None:
        return len(supplied.shards)
    if config.data.partition == "column" and holds_labels(config, supplied):
        sites = as_files(config, supplied, range(0))[0][COMMON].sites
        return len(sites.values) if sites else None
    if supplied.data is not None or supplied.draw or config.data.name != "file":
        return None
    if read_files.is_leaf(config.data):
        return read_files.count_sites(config) if config.data.partition in _BY_USER else None
    if config.data.partition == "column":
        return read_files.count_sites(config)
    return read_files.count_files(config.data.path)


def _load_files(config: Config, workers: int, held: range, gather: Gather) -> Source:
    data = config.data
    private = read_files.is_per_worker(data.path)
    if private:
        _check_divided(data, "one file a worker")
    elif read_files.is_per_worker(data.test_path):
        raise InputError("data.test_path names several files and data.path one. Give one of each.")

    def read(key: str) -> Files:
        paths = read_files.locate(getattr(data, key), f"data.{key}", workers, held)
        return {part: read_files.read(path, config, key == "path") for part, path in paths.items()}

    train = read("path")
    if data.test_path is None:
        train, test = _split(train, data, "test")
    else:
        test = read("test_path")
        pairs = [(file, test.get(part) or test[COMMON]) for part, file in train.items()]
        _check_groups_apart(pairs)
    name = f"{workers} files" if private else Path(train[COMMON].name).name
    train, validation = _split(train, data, "validation")
    return source_from_files(config, name, train, test, validation, gather if private else None)


def _load_users(config: Config) -> Source:
    """LEAF's files, which every process reads."""
    if config.data.partition in _BY_USER:
        config = replace(config, data=replace(config.data, partition="column"))
    data = config.data
    train = {COMMON: read_files.read_users(data.path, config)}
    if data.test_path is None:
        train, test = _split(train, data, "test")
    else:
        test = {COMMON: read_files.read_users(data.test_path, config)}
    train, validation = _split(train, data, "validation")
    return source_from_files(config, Path(train[COMMON].name).name, train, test, validation)


def _load_frames(config: Config, supplied: Supplied, held: range, gather: Gather) -> Source:
    """DataFrames that hold their labels, which go the way of files."""
    train, test, validation = as_files(config, supplied, held)
    if config.data.partition == "column" and config.data.site is None:
        raise InputError("data.partition=column needs a column. Name it with data.site.")
    if test:
        config = replace(config, data=replace(config.data, test_path="test_data"))
        _check_groups_apart((file, test[COMMON]) for file in train.values())
    else:
        train, test = _split(train, config.data, "test")
    if not validation:
        train, validation = _split(train, config.data, "validation")
    shared = None if COMMON in train else gather
    return source_from_files(config, "supplied data", train, test, validation, shared)


def _split(whole: Files, data: DataConfig, purpose: str) -> tuple[Files, Files]:
    """The files' remaining training rows, and their `test` or `validation` rows."""
    if purpose == "validation" and not data.validation_fraction:
        return whole, {}
    kept, aside = {}, {}
    for key, file in whole.items():
        rows = file.rows
        sites, groups = (c.codes[rows] if c else None for c in (file.sites, file.groups))
        picked = held_out(data, purpose, key - COMMON, file.labels.codes[rows], sites, groups)
        kept[key], aside[key] = (replace(file, subset=rows[part]) for part in (~picked, picked))
    return kept, aside


def _check_groups_apart(pairs: Iterable[tuple[FileContents, FileContents]]) -> None:
    """Refuse a group that has rows in a training file and in its test file."""
    for train, test in pairs:
        if train.groups and test.groups and (both := test.groups.among(train.groups.values)).any():
            group = test.groups.values[test.groups.codes[both.argmax()]]
            raise InputError(
                f"The group {quote(group)} has rows in {train.name} and in {test.name}. Keep it "
                "in one, or name the column in data.drop instead of data.group."
            )


def _check_divided(data: DataConfig, how: str) -> None:
    if data.partition not in ("iid", "contiguous"):
        raise InputError(
            f"With {how} the data is already divided. Leave out data.partition={data.partition}."
        )


def _check(data: DataConfig, supplied: Supplied) -> None:
    """Refuse settings and objects that would otherwise be silently ignored."""
    if supplied.shards is not None:
        if supplied.data is not None:
            raise InputError("Give data or shards, not both.")
        if not isinstance(supplied.shards, list | tuple) or not supplied.shards:
            raise InputError("shards must be a list with one data object a worker.")
    elif supplied.neighbours is not None:
        raise InputError("neighbours needs shards: give S as shards=[...] too.")
    elif supplied.data is None and supplied.test_data is not None:
        raise InputError("test_data needs data or shards beside it. For files, set data.test_path.")
    elif supplied.data is None and supplied.validation_data is not None:
        raise InputError(
            "validation_data needs data or shards beside it. Otherwise, set "
            "data.validation_fraction."
        )
    if data.validation_fraction and supplied.validation_data is not None:
        raise InputError("Give validation_data or data.validation_fraction, not both.")
    if data.validation_fraction and supplied.neighbours is not None:
        raise InputError(
            "With neighbours, shards are used whole. Give validation_data in place of "
            "data.validation_fraction."
        )
    if supplied.data is not None or supplied.shards is not None or supplied.draw:
        return

    if data.name == FROM_PYTHON:
        raise InputError("This run's data came from Python: pass it to distsgda.train again.")
    given = [key for key in _FILE_SETTINGS if getattr(data, key) is not None]
    if data.name != "file" and given:
        raise InputError(f"data.{given[0]} is for files, but data={data.name}. Add data=file.")
    if data.name == "file" and not data.path:
        raise InputError("data=file needs a file. Set data.path.")
    if data.partition == "column" and data.site is None:
        raise InputError("data.partition=column needs a file's column. Name it with data.site.")
