"""`load`: picks the reader that the settings ask for, and splits test rows off a lone file."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from distsgda import randomness
from distsgda.config import Config
from distsgda.config.schema import FROM_PYTHON, DataConfig
from distsgda.data import read_files
from distsgda.data.checks import quote
from distsgda.data.from_files import Files, Gather, source_from_files
from distsgda.data.from_python import source_from_python
from distsgda.data.named import HIGH_DIGITS, read_named
from distsgda.data.rows import Indices
from distsgda.data.source import COMMON, FileContents, Source, Supplied
from distsgda.data.synthetic import source_from_draw
from distsgda.errors import InputError
from distsgda.randomness import Stream

_FILE_SETTINGS = ("path", "test_path", "label", "features", "drop", "group", "site")


def load(config: Config, supplied: Supplied, held: range, gather: Gather) -> Source:
    """Read and check the data. Only one file a worker calls `gather`, and only with aggregates."""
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
        return source_from_python(config, supplied, len(held) / workers)
    if supplied.draw:
        return source_from_draw(supplied.draw, config, workers)
    if config.data.name == "file":
        return _load_files(config, workers, held, gather)

    train, test = read_named(config.data)
    if train.white and config.data.positive is None:
        config = replace(config, data=replace(config.data, positive=HIGH_DIGITS))
    parts = ({COMMON: train}, {COMMON: test}) if test else _split({COMMON: train}, config.data)
    return source_from_files(config, config.data.name, *parts)


def count_workers(config: Config, supplied: Supplied) -> int | None:
    """The number of workers that the data itself implies, if it does."""
    _check(config.data, supplied)
    if supplied.shards is not None:
        return len(supplied.shards)
    if supplied.data is not None or supplied.draw or config.data.name != "file":
        return None
    if config.data.partition == "column":
        return read_files.count_sites(config.data)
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
        train, test = _split(train, data)
    else:
        test = read("test_path")
        pairs = [(file, test.get(part) or test[COMMON]) for part, file in train.items()]
        _check_groups_apart(pairs)
    name = f"{workers} files" if private else Path(train[COMMON].name).name
    return source_from_files(config, name, train, test, gather if private else None)


def _split(whole: Files, data: DataConfig) -> tuple[Files, Files]:
    parts = {key: _hold_out(contents, data, key - COMMON) for key, contents in whole.items()}
    return {key: p[0] for key, p in parts.items()}, {key: p[1] for key, p in parts.items()}


def _hold_out(
    contents: FileContents, data: DataConfig, part: int
) -> tuple[FileContents, FileContents]:
    """Training and test rows with the same mix of labels and sites, and no group in both."""
    labels, one_site = contents.labels.codes, np.zeros_like(contents.labels.codes)
    sites = contents.sites.codes if contents.sites else one_site
    groups = contents.groups.codes if contents.groups else contents.rows
    # A group with several labels counts towards its rarest, which most needs to be in both parts.
    by_rarity = np.argsort(np.bincount(labels)[labels], kind="stable")
    rarest_rows = by_rarity[np.unique(groups[by_rarity], return_index=True)[1]]
    strata = (labels * (sites.max() + 1) + sites)[rarest_rows]

    rng = randomness.generator(data.split_seed, Stream.HOLDOUT, part)
    order = rng.permutation(len(strata))
    order = order[np.argsort(strata[order], kind="stable")]
    # Evenly spaced picks along the sorted groups give each stratum its share, to within one.
    due = np.floor(np.arange(len(order) + 1) * data.test_fraction + rng.random())
    picked = np.empty(len(order), bool)
    picked[order] = np.diff(due) > 0
    owners = sites if data.partition == "column" else one_site
    picked[groups[_left_too_few(owners, picked[groups])]] = False
    test = picked[groups]
    train_rows, test_rows = np.flatnonzero(~test), np.flatnonzero(test)
    return replace(contents, subset=train_rows), replace(contents, subset=test_rows)


def _left_too_few(owners: Indices, test: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """The rows of owners whom the split would leave without a sample and a replacement."""
    return np.less(np.bincount(owners, weights=~test), 2)[owners]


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
