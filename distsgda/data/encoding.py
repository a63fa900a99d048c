"""A table's columns as features: missing cells filled, and a 0/1 feature for each category.

`choose_columns` fits an `Encoding`. It is plain JSON, so a run's summary holds it for `prepare`.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distsgda.data.checks import quote
from distsgda.data.labels import Label, canonical
from distsgda.data.rows import Indices, Matrix
from distsgda.errors import InputError

PLACEHOLDER = re.compile(r"\W+|#\S+[!?]|none|nil|missing|unknown|n\.a\.")
"""Texts such as `-` and `#DIV/0!`. Among numbers they are missing cells, and else categories."""


@dataclass(frozen=True)
class Column:
    """A column of a table, each of whose cells is a number, a text or missing."""

    numbers: NDArray[np.float64]
    """NaN where the cell is no number."""
    texts: Sequence[str] = ()
    codes: NDArray[np.int32] | None = None
    """Each cell's place in `texts`, or −1. None if no cell is text."""
    is_nominal: bool = False
    """Whether a setting or the file says that its values are categories."""

    def text_counts(self, rows: Indices) -> Indices:
        """How many of these rows hold each of `texts`."""
        if self.codes is None:
            return np.zeros(0, np.int64)
        return np.bincount(self.codes[rows] + 1, minlength=len(self.texts) + 1)[1:]

    def without(self, cells: NDArray[np.bool_]) -> "Column":
        """The column with these cells missing."""
        if not cells.any():
            return self
        codes = None if self.codes is None else np.where(cells, -1, self.codes)
        return replace(self, numbers=np.where(cells, np.nan, self.numbers), codes=codes)


@dataclass(frozen=True)
class Encoding:
    """Which columns become features, and how. It is the same for S, S′ and every worker."""

    columns: list[str]
    fills: list[float]
    """For each column, what stands in for a missing cell: the mean, or a category's place."""
    categories: dict[str, list[Label]] = field(default_factory=dict)
    """Of the columns that have them. Any other value, at the place −1, gives only zeros."""

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Encoding":
        """The encoding in a run's `preprocessing`."""
        return cls(stored["columns"], stored["fills"], stored["categories"])

    @cached_property
    def features(self) -> list[str]:
        """The names of the features, such as `age` and `work=charity`."""
        names = []
        for name in self.columns:
            values = self.categories.get(name)
            names += [name] if values is None else [f"{name}={value}" for value in values]
        return names

    @cached_property
    def is_indicator(self) -> NDArray[np.bool_]:
        """For each feature, whether it stands for a category."""
        return np.repeat(self._is_coded, self._widths)

    def coded(self, table: Mapping[str, Column], count: int, where: str) -> Matrix:
        """One number a column, for each of `count` rows: the value, or the category's place.

        A column that the table lacks is missing in every row.
        """
        matrix = np.empty((count, len(self.columns)))
        found = by_name(table, self.columns)
        for place, (name, fill) in enumerate(zip(self.columns, self.fills, strict=True)):
            if (column := found.get(name)) is None:
                matrix[:, place] = fill
                continue
            if name in self.categories:
                values = _places(column, self.categories[name])
            else:
                values = _numbers(column, name, where)
            matrix[:, place] = np.where(np.isnan(values), fill, values)
        return matrix

    def expanded(self, coded: Matrix) -> Matrix:
        """Coded rows as features. They are wider, so they are made a few at a time."""
        if not self.categories:
            return coded
        is_coded, starts = self._is_coded, np.cumsum(self._widths) - self._widths
        features = np.zeros((len(coded), len(self.features)))
        features[:, starts[~is_coded]] = coded[:, ~is_coded]
        places = coded[:, is_coded].astype(np.int64)
        rows = np.arange(len(coded))[:, None]
        features[rows, starts[is_coded] + places.clip(0)] = places >= 0
        return features

    @cached_property
    def _is_coded(self) -> NDArray[np.bool_]:
        return np.array([name in self.categories for name in self.columns])

    @cached_property
    def _widths(self) -> Indices:
        return np.array([len(self.categories.get(name, [0])) for name in self.columns])


def by_name(table: Mapping[str, Any], names: Sequence[str]) -> dict[str, Any]:
    """The entries that have these names. Letter case counts only where it tells two apart."""
    wanted = set(names)
    folded = {name.casefold(): name for name in table if name not in wanted}
    keys = {name: name if name in table else folded.get(name.casefold()) for name in names}
    return {name: table[key] for name, key in keys.items() if key is not None}


def _places(column: Column, categories: list[Label]) -> NDArray[np.float64]:
    places = {value: place for place, value in enumerate(categories)}
    is_number = ~np.isnan(column.numbers)
    distinct, inverse = np.unique(column.numbers[is_number], return_inverse=True)
    values = np.full(len(is_number), np.nan)
    values[is_number] = np.array([places.get(canonical(n), -1) for n in distinct.tolist()])[inverse]
    if column.codes is not None:
        is_text = column.codes >= 0
        known = np.array([places.get(text, -1) for text in column.texts])
        values[is_text] = known[column.codes[is_text]]
    return values


def _numbers(column: Column, name: str, where: str) -> NDArray[np.float64]:
    if column.codes is not None:
        is_word = np.array([not PLACEHOLDER.fullmatch(text) for text in column.texts] + [False])
        if (stray := is_word[column.codes]).any():
            row = int(stray.argmax())
            raise InputError(
                f"{where}, data row {row + 1}: the column {name!r} holds the text "
                f"{quote(column.texts[column.codes[row]])} among numbers. Mend the cell or list "
                "its text in data.missing, or name the column in data.categorical or data.drop."
            )
    return column.numbers
