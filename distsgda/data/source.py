"""The forms of data before it is partitioned: as given, as read from a file, and as a `Source`."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distsgda.data.encoding import Column, Encoding
from distsgda.data.facts import DataFacts
from distsgda.data.labels import Categories
from distsgda.data.rows import Batch, Indices, Matrix, Table

Draw = Callable[[np.random.Generator, int, int], Batch]

COMMON = -1
"""In place of a worker, the key of a file that every process reads."""
NO_HEADER = "no header"
"""The remark on a table whose columns go by their places."""


@dataclass(frozen=True)
class Supplied:
    """Data given from Python.

    A data object is a tensor, array or sparse matrix, a tuple or dict of them, or a map-style
    `Dataset`.
    """

    data: Any = None
    test_data: Any = None
    validation_data: Any = None
    shards: Sequence[Any] | None = None
    """One data object a worker, in place of `data`."""
    neighbours: Sequence[Any] | None = None
    """S′, where each differs from its entry of `shards` in at most one row."""
    draw: Draw | None = None
    """`draw(rng, worker, count)`: fresh rows. Used when no other data is given."""


@dataclass(frozen=True)
class FileContents:
    """The raw features and labels of one file or named set, with its group and site columns."""

    name: str
    features: Matrix
    """Raw values. Sparse ones come from LIBSVM, and stand at the index that the file gives."""
    labels: Categories
    columns: list[str] | None = None
    groups: Categories | None = None
    sites: Categories | None = None
    image_shape: tuple[int, int] | None = None
    white: float | None = None
    """The value of the brightest pixel."""
    subset: Indices | None = None
    """The rows that a split left in this part. None is all of them."""
    cells: dict[str, Column] | None = None
    """A table's columns, until `encoding` has made `features` of them."""
    decimal: str | None = None
    remarks: tuple[str, ...] = ()
    """How a table was read, without any of its content."""
    encoding: Encoding | None = None
    """With one, `features` has a category's place where the model gets a feature for each."""

    @property
    def rows(self) -> Indices:
        """The rows in use."""
        return np.arange(len(self.labels.codes)) if self.subset is None else self.subset


@dataclass(frozen=True)
class GivenPartition:
    """The rows of each worker, for data that comes partitioned: by file, site or `shards`."""

    sizes: Indices
    """The rows that each worker owns, for the workers of all processes."""
    rows: dict[int, Indices]
    """Which training rows they are, for this process's workers at least."""
    hold_back: bool = True
    """Whether each worker keeps one of its rows out of S, to serve as the replacement."""
    changes: dict[int, tuple[int, int]] = field(default_factory=dict)
    """An explicit S′: by worker, the place in its shard and the training row that goes there."""


@dataclass(frozen=True)
class TrainingRows:
    """The rows that are partitioned into shards. Arrays have one entry a row."""

    table: Table
    origin: Indices
    labels: NDArray[Any] | None = None
    owners: GivenPartition | None = None
    clusters: Indices | None = None
    is_live: bool = False
    """Whether training reads them anew at each use: they are random, or too many to hold."""


@dataclass(frozen=True)
class TestRows:
    """The test or the validation rows, with the weight of each in their figures."""

    table: Table
    weights: NDArray[np.float64]
    counts: Indices | None = None
    """Where these are only the rows of this process's workers, how many each has."""
    clusters: Indices | None = None

    @classmethod
    def evenly(cls, table: Table) -> "TestRows":
        """Test rows that all weigh the same."""
        return cls(table, np.full(table.count, 1 / table.count))


@dataclass(frozen=True)
class SourceNotes:
    """What a run keeps of its data as a whole, once the shards are made."""

    description: str
    preprocessing: dict[str, Any]
    private: bool
    fresh_samples: bool
    """Whether the problem drew the rows itself."""


@dataclass(frozen=True)
class Source:
    """A run's data, read, checked and normalised, but not yet partitioned into shards."""

    facts: DataFacts
    fingerprint: str
    """A hash of the content: the same on every rank, wherever the files lie."""
    description: str
    train: TrainingRows | Draw
    test: TestRows | None = None
    preprocessing: dict[str, Any] = field(default_factory=dict)
    """JSON: what `prepare` needs to turn raw rows into the model's features."""
    private: bool = False
    """Whether rows, and figures about single rows, must stay in the process that read them."""
    slots: int = 0
    """The longest sparse row anywhere. All processes pad to it, so that they round alike."""
    validation: TestRows | None = None

    @property
    def is_streamed(self) -> bool:
        """Whether the training, test or validation rows are too many to hold."""
        parts = self.train, self.test, self.validation
        return any(isinstance(p, TrainingRows | TestRows) and p.table.is_streamed for p in parts)

    @property
    def notes(self) -> SourceNotes:
        preprocessing = self.preprocessing | {"facts": asdict(self.facts)}
        return SourceNotes(self.description, preprocessing, self.private, callable(self.train))


def describe(name: str, rows: int, facts: DataFacts) -> str:
    """The data in one line, such as "w5a: 9,888 rows × 300 features, 2.8% positive"."""
    text = f"{name}: {rows:,} rows"
    if facts.image_shape:
        text += " of {}×{} pixels".format(*facts.image_shape)
    elif facts.features:
        text += f" × {facts.features:,} {'sparse ' if facts.sparse else ''}features"
    if facts.positive_rate is not None:
        text += f", {facts.positive_rate:.1%} positive"
    if facts.classes:
        text += f", {facts.classes:,} classes"
    return text
