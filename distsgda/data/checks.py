"""Input checks that the readers share: memory limits, non-finite values, and quoting in errors."""

import bz2
import gzip
import itertools
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from distsgda.config import Config
from distsgda.config.schema import DataConfig
from distsgda.data.rows import Matrix, is_sparse
from distsgda.errors import InputError, gigabytes

COMPRESSED: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open}
_SAMPLE_BYTES, _BLOCK_BYTES = 2**14, 2**20
_SHOWN = 6
_BYTES_A_VALUE = 32
_MOST_SAMPLES = 256


def require_memory(data: DataConfig, needed: float, what: str, remedy: str) -> None:
    """Refuse `what` if it needs more bytes than are free, or than `data.max_gb` allows."""
    limit = psutil.virtual_memory().available if data.max_gb is None else data.max_gb * 1e9
    if needed > limit:
        bound = "is free" if data.max_gb is None else "is allowed by data.max_gb"
        raise InputError(
            f"{what} needs about {gigabytes(needed)} of memory, and {gigabytes(limit)} "
            f"{bound}. {remedy}, or set data.max_gb higher to try anyway."
        )


def room_for_datasets(data: DataConfig) -> float:
    """The bytes of Datasets that a run holds. Free memory has no say, since a run must repeat."""
    return psutil.virtual_memory().total / 2 if data.max_gb is None else data.max_gb * 1e9


def require_features(config: Config, width: int, filled: int) -> None:
    """Refuse sparse features that are too many, or that are to be `filled` in as so many cells."""
    # Even with sparse rows, a model and its gradient have one number a feature.
    needed = np.dtype(config.dtype).itemsize * max(8 * width, 2 * filled)
    remedy = "Set data.sparse=true" if filled > 4 * width else "Number the features without gaps"
    require_memory(config.data, needed, f"Holding {width:,} features a row", remedy)


def require_room(path: Path, values: float, data: DataConfig, size: float = 0) -> None:
    """Refuse a file if there is no room for so many values, or for `size` bytes of long ones."""
    needed = max(values * _BYTES_A_VALUE, size)
    require_memory(data, needed, f"Reading {path}", "Use fewer rows or columns")


def require_text_room(path: Path, data: DataConfig, weight: int = 1) -> None:
    """Refuse a text file that is too large, judged from samples along its whole length."""
    values = size = 0.0
    for sample, span in _samples(path):
        size += span
        values += weight * _count_values(sample) * span / len(sample)
        if path.suffix.lower() in COMPRESSED:
            # The rest need not be unpacked if this much is too large already.
            require_room(path, values, data, size)
    require_room(path, values, data, size)


def open_bytes(path: Path) -> Any:
    """The file opened for reading bytes, decompressed if its suffix says so."""
    return COMPRESSED.get(path.suffix.lower(), open)(path, "rb")


def first_unusable(matrix: Matrix, dtype: str) -> tuple[int, int] | None:
    """The row and column of the first value that is missing, infinite or too large to square."""
    values = matrix.data if is_sparse(matrix) else matrix
    if values.dtype.kind != "f" or values.size == 0:
        return None
    limit = np.float64(min(float(np.finfo(dtype).max), 1e150))
    if -limit <= values.min() and values.max() <= limit:
        return None
    place = int(np.argmin(np.abs(values) <= limit))
    if is_sparse(matrix):
        return int(np.searchsorted(matrix.indptr, place, "right")) - 1, int(matrix.indices[place])
    return divmod(place, values.size // len(values))


def quote(value: Any, length: int = 40) -> str:
    """A value from a file: short, printable, and marked so that `errors.redact` can find it."""
    text = str(value).replace("”", '"')
    shown = repr(text[:length])[1:-1]
    return f"“{shown}{'…' * (len(text) > length)}”"


def first_few(names: Iterable[str]) -> str:
    """The first names, joined by commas, with "…" for the rest."""
    first = list(itertools.islice(names, _SHOWN + 1))
    return ", ".join(first[:_SHOWN]) + ", …" * (len(first) > _SHOWN)


def _samples(path: Path) -> Iterator[tuple[bytes, int]]:
    """Pieces of the unpacked text, each with the number of bytes that it stands for."""
    with open_bytes(path) as file:
        if path.suffix.lower() in COMPRESSED:
            while block := file.read(_BLOCK_BYTES):
                yield block[:_SAMPLE_BYTES], len(block)
            return
        size = path.stat().st_size
        stride = max(_BLOCK_BYTES, size // _MOST_SAMPLES)
        for start in range(0, size, stride):
            file.seek(start)
            yield file.read(_SAMPLE_BYTES), min(stride, size - start)


def _count_values(text: bytes) -> int:
    """The cells in some text. Empty ones count, since they take as much room once read."""
    ends = sum(map(text.count, (b",", b";", b"|", b"\t", b"\n")))
    return max(ends, len(text.split()))
