"""Where a run's data comes from: Python objects, a problem's own draws, files or a named set."""

from dataclasses import replace
from pathlib import Path

from distsgda.config import Config
from distsgda.config.schema import FROM_PYTHON, DataConfig
from distsgda.data import files
from distsgda.data.federation import COMMON, Federation, Gather
from distsgda.data.labelled import Files, load_labelled
from distsgda.data.named import HIGH_DIGITS, read_named
from distsgda.data.records import check_apart, hold_out
from distsgda.data.source import Source, Supplied
from distsgda.data.supplied import load_supplied
from distsgda.data.synthetic import load_synthetic
from distsgda.errors import InputError

_FILE_SETTINGS = ("path", "test_path", "label", "features", "drop", "group", "site")


def count_workers(config: Config, supplied: Supplied) -> int | None:
    """The number of workers that the data itself implies, if it does."""
    _check(config.data, supplied)
    if supplied.shards is not None:
        return len(supplied.shards)
    if supplied.data is not None or supplied.draw or config.data.name != "file":
        return None
    if config.data.partition == "column":
        return files.count_sites(config.data)
    return files.count_files(config.data.path)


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
        return load_supplied(config, supplied, len(held) / workers)
    if supplied.draw:
        return load_synthetic(supplied.draw, config, workers)
    if config.data.name == "file":
        return _load_files(config, workers, held, gather)

    train, test = read_named(config.data)
    if train.white and config.data.positive is None:
        config = replace(config, data=replace(config.data, positive=HIGH_DIGITS))
    parts = ({COMMON: train}, {COMMON: test}) if test else _split({COMMON: train}, config.data)
    return load_labelled(config, config.data.name, *parts, Federation())


def _load_files(config: Config, workers: int, held: range, gather: Gather) -> Source:
    data = config.data
    private = files.is_per_worker(data.path)
    federation = Federation(gather if private else None)
    if private:
        _check_divided(data, "one file a worker")
    elif files.is_per_worker(data.test_path):
        raise InputError("data.test_path names several files and data.path one. Give one of each.")

    def read(key: str) -> Files:
        paths = files.locate(getattr(data, key), f"data.{key}", workers, held)
        return {part: files.read(path, config, key == "path") for part, path in paths.items()}

    train = read("path")
    if data.test_path is None:
        train, test = _split(train, data)
    else:
        test = read("test_path")
        pairs = [(file, test.get(part) or test[COMMON]) for part, file in train.items()]
        check_apart(pairs)
    name = f"{workers} files" if private else Path(train[COMMON].name).name
    return load_labelled(config, name, train, test, federation)


def _split(whole: Files, data: DataConfig) -> tuple[Files, Files]:
    parts = {key: hold_out(records, data, key - COMMON) for key, records in whole.items()}
    return {key: p[0] for key, p in parts.items()}, {key: p[1] for key, p in parts.items()}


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
