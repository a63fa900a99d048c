"""Finding users' data files and reading them: LIBSVM and npz here, and others by their modules."""

import glob
import io
import math
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy

from distsgda.config import Config
from distsgda.config.schema import DataConfig, listed
from distsgda.data.checks import (
    COMPRESSED,
    first_few,
    first_unusable,
    open_bytes,
    quote,
    require_room,
    require_text_room,
)
from distsgda.data.labels import MISSING, Categories
from distsgda.data.read_leaf import joined, read_leaf
from distsgda.data.source import COMMON, FileContents
from distsgda.errors import InputError

_WORKER = "{worker}"
_FORMATS = {
    **{f".{kind}": kind for kind in ("csv", "tsv", "parquet", "xlsx", "arff", "npz", "libsvm")},
    **dict.fromkeys((".xls", ".xlsm", ".ods"), "xlsx"),
    ".pq": "parquet",
    ".json": "leaf",
    ".svm": "libsvm",
}
_TABLES = ("csv", "tsv", "parquet", "xlsx", "arff")
_LIBSVM_LINE = re.compile(r"\s*[-+\d.eE]+(\s+qid:\S+)?\s+\d+:[^\s:]+(\s+\d+:\S*.*|\s*(#.*)?)")
_SNIFFED_BYTES = 2**16


def read(path: Path, config: Config, training: bool) -> FileContents:
    """The checked contents of one file, in the format that its suffix or `data.format` gives."""
    kind = _format(path, config.data)
    with _explained(path, kind):
        if kind in _TABLES:
            from distsgda.data.read_tables import contents_of, read_frame

            return contents_of(read_frame(path, kind, config.data), config.data, training)
        readers = {"npz": _read_npz, "leaf": read_leaf, "libsvm": _read_libsvm}
        contents = readers[kind](path, config.data)
    _check_values(contents, config.dtype)
    return contents


def is_leaf(data: DataConfig) -> bool:
    """Whether `data.path` names LEAF's files, whose users are the workers."""
    return _WORKER not in str(data.path) and _declared(_expand(data.path)[0], data) == "leaf"


def read_users(setting: Any, config: Config) -> FileContents:
    """All of the LEAF files that a path setting names, as one."""
    return joined([read(path, config, True) for path in _expand(setting)])


def locate(setting: Any, key: str, workers: int, held: range) -> dict[int, Path]:
    """The paths of the files that this process may open, by worker or under COMMON."""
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


def is_per_worker(setting: Any) -> bool:
    """Whether a path setting is a list, or a pattern with `*` or `{worker}`."""
    return isinstance(setting, list | tuple) or "*" in str(setting) or _WORKER in str(setting)


def count_files(setting: Any) -> int | None:
    """The files in a list or `*` pattern. None for `{worker}`: other hosts may hold those."""
    if not is_per_worker(setting) or _WORKER in str(setting):
        return None
    return len(_expand(setting))


def count_sites(config: Config) -> int | None:
    """The number of LEAF's users, or of values in the `data.site` column if there is one file."""
    data = config.data
    if is_leaf(data):
        sites = read_users(data.path, config).sites
    else:
        sites = None if is_per_worker(data.path) else read(_path(data.path), config, True).sites
    return len(sites.values) if sites else None


class _Lines(io.RawIOBase):
    """A text file's lines for scikit-learn, whose errors do not say where it had got to."""

    def __init__(self, text: io.TextIOBase, skipped: int) -> None:
        self.text, self.skipped, self.number, self.line = text, skipped, 0, ""

    def __iter__(self) -> Iterator[bytes]:
        for self.number, self.line in enumerate(self.text, 1):  # noqa: B020
            if self.number > self.skipped:
                yield self.line.encode()


def _path(setting: Any) -> Path:
    return Path(str(setting)).expanduser()


def _expand(setting: Any) -> list[Path]:
    if isinstance(setting, list | tuple):
        return [_path(entry) for entry in setting]
    if not is_per_worker(setting):
        return [_path(setting)]
    names = glob.glob(str(_path(setting)))  # noqa: PTH207 (Path.glob takes no absolute pattern)
    if not names:
        raise InputError(f"No file matches {setting}. Check the pattern.")
    # Numbers are compared by value, so that site2 comes before site10.
    names.sort(key=lambda name: (re.sub(r"\d+", lambda run: run[0].zfill(20), name), name))
    return [Path(name) for name in names]


def _declared(path: Path, data: DataConfig) -> str | None:
    plain = path.with_suffix("") if path.suffix.lower() in COMPRESSED else path
    return data.format or _FORMATS.get(plain.suffix.lower())


def _is_libsvm(path: Path, data: DataConfig) -> bool:
    """Whether the file starts with a line of LIBSVM, or with nothing that could be a table."""
    with _explained(path, "text"), open_bytes(path) as file:
        start = file.read(_SNIFFED_BYTES).decode(data.encoding or "utf-8-sig", "replace")
    lines = [line for line in start.splitlines() if not line.startswith("#")]
    has_fields = any(re.search(r"\S[\s,;|]+\S", line) for line in lines)
    return (not has_fields and data.label is None) or any(map(_LIBSVM_LINE.fullmatch, lines))


def _format(path: Path, data: DataConfig) -> str:
    kind = _declared(path, data) or ("libsvm" if _is_libsvm(path, data) else "csv")
    needs_table = ["drop", "group", "site", "categorical"] + ["label", "features"] * (kind != "npz")
    for key in needs_table:
        if kind not in _TABLES and listed(getattr(data, key)):
            raise InputError(
                f"data.{key} names a column, but {path} is read as {kind}, which has none. "
                "If it is a table, set data.format."
            )
    return kind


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
            f"Cannot read {path} as {kind} text. Set data.encoding to its encoding, such as cp1251 "
            "or shift_jis, or data.format for another kind of file."
        ) from None
    except (OSError, EOFError, ValueError, zlib.error, zipfile.BadZipFile) as error:
        raise InputError(
            f"Cannot read {path} as {kind}: {quote(error, 120)}. Check that the file is whole, "
            "or set data.format."
        ) from None


def _check_values(contents: FileContents, dtype: str) -> None:
    name, rows = contents.name, contents.features.shape[0]
    if not rows or not contents.features.size:
        raise InputError(f"{name} has no {'features' if rows else 'rows'}. Check the file.")
    if cell := first_unusable(contents.features, dtype):
        row, column = cell
        raise InputError(
            f"{name}, data row {row + 1}: feature {column} is missing, infinite or too large for "
            f"{dtype}. Fill it in or remove the row."
        )
    if (missing := contents.labels.among(MISSING)).any():
        raise InputError(
            f"{name}, data row {missing.argmax() + 1}: the label is missing. "
            "Fill it in or remove the row."
        )


def _read_libsvm(path: Path, data: DataConfig) -> FileContents:
    require_text_room(path, data, weight=2)
    import scipy.sparse
    from sklearn.datasets import load_svmlight_file

    with io.TextIOWrapper(open_bytes(path), data.encoding or "utf-8-sig") as text:
        lines = _Lines(text, data.skip_rows)
        try:
            features, labels = load_svmlight_file(lines, zero_based=True)
        except UnicodeError:
            raise
        except (ValueError, OverflowError):
            raise InputError(
                f"{path}, line {lines.number}: {quote(lines.line.strip())} is not LIBSVM's "
                "`label index:value …` with a numeric label and rising indices. Mend the line; for "
                "a title set data.skip_rows, and for another kind of file data.format."
            ) from None
    return FileContents(str(path), scipy.sparse.csr_array(features), Categories.of(labels))


def _read_npz(path: Path, data: DataConfig) -> FileContents:
    with zipfile.ZipFile(path) as archive:
        sizes = [_unpacked(archive, member) for member in archive.infolist()]
    rows = max((rows for rows, _ in sizes), default=0)
    require_room(path, 2 * rows, data, 3 * sum(size for _, size in sizes))
    with np.load(path, allow_pickle=False) as arrays:
        features = _array(arrays, path, "features", data.features, ["features", "X", "x"])
        labels = _array(arrays, path, "label", data.label, ["labels", "label", "y", "Y"])
    if features.dtype.kind not in "biuf":
        raise InputError(f"The features in {path} are {features.dtype}. Save them as numbers.")
    if features.ndim < 2 or labels.shape not in ((len(features),), (len(features), 1)):
        raise InputError(
            f"{path} has features of the shape {features.shape} and labels of {labels.shape}. "
            "Save one row of features for each label."
        )
    labels = labels.astype(str) if labels.dtype.kind == "S" else labels
    flat = features.reshape(len(features), np.prod(features.shape[1:]))
    categories = Categories.of(labels.ravel())
    if features.ndim != 3 or features.dtype != np.uint8:
        return FileContents(str(path), flat, categories)
    if data.form == "images" and not all(isinstance(value, int) for value in categories.values):
        raise InputError(f"The labels of the images in {path} must be whole numbers.")
    return FileContents(str(path), flat, categories, image_shape=features.shape[1:], white=255)


def _unpacked(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> tuple[int, int]:
    """An array's rows and bytes. NumPy allocates what the header says, whatever follows it."""
    if not member.filename.endswith(".npy"):
        return 0, member.file_size
    with archive.open(member) as file:
        major, _ = npy.read_magic(file)
        read_header = npy.read_array_header_1_0 if major == 1 else npy.read_array_header_2_0
        shape, _, dtype = read_header(file)
    return math.prod(shape[:1]), max(member.file_size, math.prod(shape) * dtype.itemsize)


def _array(arrays: Any, path: Path, key: str, setting: Any, usual: list[str]) -> Any:
    names = [name for name in map(str, listed(setting) or usual) if name in arrays]
    if len(names) != 1:
        raise InputError(
            f"{path} has the arrays {first_few(map(repr, arrays))}. Set data.{key} to one of them."
        )
    return arrays[names[0]]
