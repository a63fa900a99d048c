"""The named sets: digits, w5a, MNIST and Adult."""

import gzip
import importlib.util
from dataclasses import replace
from pathlib import Path

import numpy as np

from distsgda.config.schema import DataConfig
from distsgda.data.downloads import fetch
from distsgda.data.labels import Categories
from distsgda.data.source import FileContents

HIGH_DIGITS = [5, 6, 7, 8, 9]

_W5A_URL = "https://www.csie.ntu.edu.tw/~cjlin/libsvmtools/datasets/binary/"
_MNIST_URL = "https://ossci-datasets.s3.amazonaws.com/mnist/"
_ADULT_URL = "https://archive.ics.uci.edu/ml/machine-learning-databases/adult/"
_ADULT_COLUMNS = (
    *("age", "workclass", "fnlwgt", "education", "education-num", "marital-status", "occupation"),
    *("relationship", "race", "sex", "capital-gain", "capital-loss", "hours-per-week"),
    *("native-country", "income"),
)
_SHA256 = {
    "adult.data": "5b00264637dbfec36bdeaab5676b0b309ff9eb788d63554ca0a249491c86603d",
    "adult.test": "a2a9044bc167a35b2361efbabec64e89d69ce82d9790d2980119aac5fd7e9c05",
    "w5a": "50599ff799c35726061b747912c106ee1b084280411c086f10e5adb3487c3993",
    "w5a.t": "be5e85b5fd51e11c4446ab8dadaee5879c2fead6ca5f2c56c588216279f90ce7",
    "train-images": "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
    "train-labels": "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
    "t10k-images": "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
    "t10k-labels": "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
}


def read_named(data: DataConfig) -> tuple[FileContents, FileContents | None]:
    """The training rows, and the published test rows if there are any."""
    if data.name == "w5a":
        return _w5a(data.root, "w5a"), _w5a(data.root, "w5a.t")
    if data.name == "mnist":
        return _mnist(data.root, "train"), _mnist(data.root, "t10k")
    if data.name == "adult":
        return _adult(data, "adult.data"), _adult(data, "adult.test")
    return _digits(), None


def _adult(data: DataConfig, name: str) -> FileContents:
    """A file of the Adult census set (Becker and Kohavi 1996, CC BY 4.0), which has no header."""
    from distsgda.data.read_tables import contents_of, read_frame

    path = fetch(data.root, f"adult/{name}", _ADULT_URL + name, _SHA256[name])
    frame = read_frame(path, "csv", DataConfig(header=False, delimiter="comma", encoding="ascii"))
    columns = dict(zip(_ADULT_COLUMNS, frame.columns.values(), strict=True))
    frame = replace(frame, columns=columns, remarks=())
    return contents_of(frame, replace(data, label="income"), True)


def _digits() -> FileContents:
    # Finding scikit-learn's copy takes a millisecond, and importing scikit-learn a second.
    package = importlib.util.find_spec("sklearn")
    assert package and package.origin
    path = Path(package.origin).parent / "datasets" / "data" / "digits.csv.gz"
    rows = np.loadtxt(path, np.uint8, delimiter=",")
    return FileContents(
        "digits", rows[:, :-1], Categories.of(rows[:, -1]), image_shape=(8, 8), white=16
    )


def _w5a(root: str | None, name: str) -> FileContents:
    """A w5a file, parsed without scikit-learn: by its checksum, every entry is `index:1`."""
    import scipy.sparse

    text = fetch(root, name, _W5A_URL + name, _SHA256[name]).read_text()
    numbers = np.fromstring(text.replace(":1", ""), np.int64, sep=" ")
    starts = np.cumsum([0, *(line.count(":") for line in text.splitlines())])
    labels = starts[:-1] + np.arange(len(starts) - 1)
    features = scipy.sparse.csr_array((np.ones(starts[-1]), np.delete(numbers, labels), starts))
    return FileContents(name, features, Categories.of(numbers[labels]))


def _mnist(root: str | None, part: str) -> FileContents:
    def read(kind: str, axes: int) -> np.ndarray:
        name = f"{part}-{kind}-idx{axes}-ubyte.gz"
        path = fetch(root, f"mnist/{name}", _MNIST_URL + name, _SHA256[f"{part}-{kind}"])
        # An IDX header is a magic number and the length of each axis, four bytes each.
        return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=4 + 4 * axes)

    pixels, labels = read("images", 3).reshape(-1, 28 * 28), Categories.of(read("labels", 1))
    return FileContents("mnist", pixels, labels, image_shape=(28, 28), white=255)
