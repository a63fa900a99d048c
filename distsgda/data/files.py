"""Finding users' files, and reading each in its format."""

import glob
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from distsgda.config import Config
from distsgda.config.schema import DataConfig, listed
from distsgda.data.federation import COMMON
from distsgda.data.formats import COMPRESSED, read_libsvm, read_npz
from distsgda.data.labels import MISSING
from distsgda.data.limits import first_unusable
from distsgda.data.messages import quote
from distsgda.data.records import Records
from distsgda.errors import InputError

_WORKER = "{worker}"
_FORMATS = {".csv": "csv", ".tsv": "tsv", ".parquet": "parquet", ".pq": "parquet", ".npz": "npz"}
_TABLES = ("csv", "tsv", "parquet")


def is_per_worker(setting: Any) -> bool:
    """Whether a path setting is a list, or a pattern with `*` or `{worker}`."""
    return isinstance(setting, list | tuple) or "*" in str(setting) or _WORKER in str(setting)


def count_files(setting: Any) -> int | None:
    """None for `{worker}`, whose files may lie on hosts that this process cannot see."""
    if not is_per_worker(setting) or _WORKER in str(setting):
        return None
    return len(_expand(setting))


def count_sites(data: DataConfig) -> int | None:
    if is_per_worker(data.path):
        return None
    from distsgda.data import tabular

    path = _path(data.path)
    kind = _format(path, data)
    with _explained(path, kind):
        return tabular.count_sites(path, kind, data)


def locate(setting: Any, key: str, workers: int, held: range) -> dict[int, Path]:
    """The files that this process may open."""
    if not is_per_worker(setting):
        return {COMMON: _path(setting)}
    if isinstance(setting, str) and _WORKER in setting:
        own = {worker: _path(setting.replace(_WORKER, str(worker))) for worker in held}
        if absent := [path for path in own.values() if not path.exists()]:
            raise InputError(
                f"{absent[0]} does not exist, and workers={workers} needs it. Number the files "
                "from 0, and set workers to their count."
            )
        return own
    paths = _expand(setting)
    if len(paths) != workers:
        raise InputError(
            f"{key} names {len(paths)} files, but workers={workers}. Give one file a worker."
        )
    return {worker: paths[worker] for worker in held}


def _path(setting: Any) -> Path:
    return Path(str(setting)).expanduser()


def _expand(setting: Any) -> list[Path]:
    if isinstance(setting, list | tuple):
        return [_path(entry) for entry in setting]
    names = glob.glob(str(_path(setting)))  # noqa: PTH207 (Path.glob takes no absolute pattern)
    if not names:
        raise InputError(f"No file matches {setting}. Check the pattern.")
    # Numbers are compared by value, so that site2 comes before site10.
    names.sort(key=lambda name: (re.sub(r"\d+", lambda run: run[0].zfill(20), name), name))
    return [Path(name) for name in names]


def _format(path: Path, data: DataConfig) -> str:
    plain = path.with_suffix("") if path.suffix.lower() in COMPRESSED else path
    kind = data.format or _FORMATS.get(plain.suffix.lower(), "libsvm")
    needs_table = ["drop", "group", "site"] + ["label", "features"] * (kind == "libsvm")
    for key in needs_table:
        if kind not in _TABLES and listed(getattr(data, key)):
            raise InputError(
                f"data.{key} names a column, but {path} is read as {kind}, which has none. "
                "If it is a table, set data.format."
            )
    return kind


def read(path: Path, config: Config, training: bool) -> Records:
    kind = _format(path, config.data)
    with _explained(path, kind):
        if kind in _TABLES:
            from distsgda.data import tabular

            records = tabular.read_table(path, kind, config.data, training)
        else:
            records = (read_npz if kind == "npz" else read_libsvm)(path, config.data)
    _check_values(records, config.dtype)
    return records


@contextmanager
def _explained(path: Path, kind: str) -> Iterator[None]:
    """Turn what the readers' libraries raise into one message."""
    if not path.is_file():
        cause = "is a folder" if path.is_dir() else "does not exist"
        raise InputError(
            f"{path} {cause}. Set the path to a file, or to a pattern such as 'sites/*.csv'."
        )
    try:
        yield
    except InputError:
        raise
    except UnicodeError:
        raise InputError(
            f"{path} is not {kind} text in the encoding that data.encoding names. Set that "
            "(cp1252 and utf-16 are usual on Windows), or data.format. Save a workbook as CSV."
        ) from None
    except (OSError, EOFError, ValueError, zlib.error, zipfile.BadZipFile) as error:
        raise InputError(
            f"Cannot read {path} as {kind}: {quote(error, 120)}. Check that the file is whole, "
            "or set data.format."
        ) from None


def _check_values(records: Records, dtype: str) -> None:
    name, (rows, width) = records.name, records.features.shape
    if not rows or not records.features.size:
        raise InputError(f"{name} has no {'features' if rows else 'rows'}. Check the file.")
    if cell := first_unusable(records.features, dtype):
        row, column = cell
        where = f"column {records.columns[column]!r}" if records.columns else f"feature {column}"
        other = ", or add the column to data.drop" if records.columns and width > 1 else ""
        raise InputError(
            f"{name}, data row {row + 1}: {where} is missing, infinite or too large for {dtype}. "
            f"Fill it in or remove the row{other}."
        )
    if (missing := records.labels.among(MISSING)).any():
        raise InputError(
            f"{name}, data row {missing.argmax() + 1}: the label is missing. "
            "Fill it in or remove the row."
        )
