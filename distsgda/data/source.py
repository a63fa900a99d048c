"""Data as users hand it over, and as it stands once it is read and checked."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distsgda.data.facts import DataFacts
from distsgda.data.rows import Batch
from distsgda.data.shards import Indices
from distsgda.data.tables import Table

Draw = Callable[[np.random.Generator, int, int], Batch]


@dataclass(frozen=True)
class Supplied:
    """Data given from Python.

    A data object is a tensor, array or sparse matrix, a tuple or dict of them, or a map-style
    `Dataset`.
    """

    data: Any = None
    test_data: Any = None
    shards: Sequence[Any] | None = None
    """One data object a worker, in place of `data`."""
    neighbours: Sequence[Any] | None = None
    """S′, where each differs from its entry of `shards` in at most one row."""
    draw: Draw | None = None
    """`draw(rng, worker, count)`: fresh rows. Used when no other data is given."""


@dataclass(frozen=True)
class Owners:
    """Data that comes already divided among the workers."""

    sizes: Indices
    """The rows that each worker owns, for the workers of all processes."""
    rows: dict[int, Indices]
    """Which training rows they are, for this process's workers at least."""
    hold_back: bool = True
    """Whether each worker keeps one of its rows out of S, to serve as the replacement."""
    changes: dict[int, tuple[int, int]] = field(default_factory=dict)
    """An explicit S′: by worker, the place in its shard and the training row that goes there."""


@dataclass(frozen=True)
class Training:
    """The rows from which shards are dealt. Arrays have one entry a row."""

    table: Table
    origin: Indices
    labels: NDArray[Any] | None = None
    owners: Owners | None = None
    clusters: Indices | None = None


@dataclass(frozen=True)
class Testing:
    table: Table
    weights: NDArray[np.float64]
    counts: Indices | None = None
    """Where these are only the rows of this process's workers, how many each has."""
    clusters: Indices | None = None

    @classmethod
    def evenly(cls, table: Table) -> "Testing":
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
    facts: DataFacts
    fingerprint: str
    """A hash of the content: the same on every rank, wherever the files lie."""
    description: str
    train: Training | Draw
    test: Testing | None = None
    preprocessing: dict[str, Any] = field(default_factory=dict)
    """JSON: what `prepare` needs to turn raw rows into the model's features."""
    private: bool = False
    """Whether rows, and figures about single rows, must stay in the process that read them."""
    slots: int = 0
    """The longest sparse row anywhere. All processes pad to it, so that they round alike."""

    @property
    def notes(self) -> SourceNotes:
        preprocessing = self.preprocessing | {"facts": asdict(self.facts)}
        return SourceNotes(self.description, preprocessing, self.private, callable(self.train))


def describe(name: str, rows: int, facts: DataFacts) -> str:
    text = f"{name}: {rows:,} rows"
    if facts.image_shape:
        text += " of {}×{} pixels".format(*facts.image_shape)
    elif facts.features:
        text += f" × {facts.features:,} {'sparse ' if facts.sparse else ''}features"
    if facts.positive_rate is not None:
        text += f", {facts.positive_rate:.1%} positive"
    return text
