"""The readers of LIBSVM and npz files, and the size estimate for any text file."""

import bz2
import gzip
import io
import math
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from distsgda.config.schema import DataConfig, listed
from distsgda.data.labels import Categories
from distsgda.data.limits import require_memory
from distsgda.data.messages import quote, some
from distsgda.data.records import Records
from distsgda.errors import InputError

COMPRESSED: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open}

_BYTES_A_VALUE = 32
_SAMPLE_BYTES, _BLOCK_BYTES = 2**14, 2**20
_MOST_SAMPLES = 256


def open_bytes(path: Path) -> Any:
    return COMPRESSED.get(path.suffix.lower(), open)(path, "rb")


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
    """Empty cells count too, since they take as much room as others once they are read."""
    ends = sum(map(text.count, (b",", b";", b"|", b"\t", b"\n")))
    return max(ends, len(text.split()))


class _Lines(io.RawIOBase):
    """A text file's lines for scikit-learn, whose errors do not say where it had got to."""

    def __init__(self, text: io.TextIOBase, skipped: int) -> None:
        self.text, self.skipped, self.number, self.line = text, skipped, 0, ""

    def __iter__(self) -> Iterator[bytes]:
        for self.number, self.line in enumerate(self.text, 1):  # noqa: B020
            if self.number > self.skipped:
                yield self.line.encode()


def read_libsvm(path: Path, data: DataConfig) -> Records:
    require_text_room(path, data, weight=2)
    import scipy.sparse
    from sklearn.datasets import load_svmlight_file

    with io.TextIOWrapper(open_bytes(path), data.encoding) as text:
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
    return Records(str(path), scipy.sparse.csr_array(features), Categories.of(labels))


def read_npz(path: Path, data: DataConfig) -> Records:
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
        return Records(str(path), flat, categories)
    if data.form == "images" and not all(isinstance(value, int) for value in categories.values):
        raise InputError(f"The labels of the images in {path} must be whole numbers.")
    return Records(str(path), flat, categories, image_shape=features.shape[1:], white=255)


def _unpacked(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> tuple[int, int]:
    """An array's rows and bytes. NumPy allocates what the header says, whatever follows it."""
    if not member.filename.endswith(".npy"):
        return 0, member.file_size
    with archive.open(member) as file:
        major, _ = np.lib.format.read_magic(file)
        read = (
            np.lib.format.read_array_header_1_0
            if major == 1
            else np.lib.format.read_array_header_2_0
        )
        shape, _, dtype = read(file)
    return math.prod(shape[:1]), max(member.file_size, math.prod(shape) * dtype.itemsize)


def _array(arrays: Any, path: Path, key: str, setting: Any, usual: list[str]) -> Any:
    names = [name for name in map(str, listed(setting) or usual) if name in arrays]
    if len(names) != 1:
        raise InputError(
            f"{path} has the arrays {some(map(repr, arrays))}. Set data.{key} to one of them."
        )
    return arrays[names[0]]
