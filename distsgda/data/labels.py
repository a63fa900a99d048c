"""Class labels: one spelling for each, which count as positive, and the checks on them."""

import math
import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distsgda.config.schema import Config, listed
from distsgda.data.checks import first_few, quote
from distsgda.data.rows import Indices
from distsgda.errors import InputError

Label = int | float | str

NUMBER = re.compile(r"[+-]?(\d+(\.\d*)?|\.\d+)(e[+-]?\d+)?")
MISSING = frozenset({"", "?", "na", "n/a", "#n/a", "nan", "null", "<na>", "inf", "-inf"})
USUAL_LABELS = ("label", "target", "class", "y")

MOST_CLASSES = 1000
_FREQUENT = 8


@dataclass(frozen=True)
class Categories:
    """A column of labels or ids: its distinct values in order, and each row's place among them."""

    values: list[Label]
    codes: Indices

    @classmethod
    def spelled(cls, spellings: Sequence[Any], codes: NDArray[Any]) -> "Categories":
        """From raw values and each row's place among them. Spellings of one label are merged."""
        labels = [canonical(spelling) for spelling in spellings]
        values = ordered(labels)
        places = {value: place for place, value in enumerate(values)}
        return cls(values, np.array([places[label] for label in labels], np.int64)[codes])

    @classmethod
    def of(cls, column: NDArray[Any]) -> "Categories":
        """From a column of raw values."""
        spellings, codes = np.unique(column, return_inverse=True)
        return cls.spelled(spellings.tolist(), codes)

    @classmethod
    def joined(cls, parts: Sequence["Categories"]) -> "Categories":
        """The rows of several columns, one after another. Values keep their first order."""
        values = list(dict.fromkeys(value for part in parts for value in part.values))
        places = {value: place for place, value in enumerate(values)}
        codes = [np.array([places[v] for v in part.values])[part.codes] for part in parts]
        return cls(values, np.concatenate(codes))

    def only(self, rows: NDArray[np.bool_]) -> "Categories":
        """With only the values that these rows have. The codes of other rows mean nothing."""
        if rows.all():
            return self
        used = np.unique(self.codes[rows])
        codes = np.searchsorted(used, self.codes) * rows
        return Categories([self.values[place] for place in used], codes)

    def respelled(self, known: Iterable[Label]) -> "Categories":
        """With each value spelled as the `known` one from which only a last full stop parts it."""
        usual: dict[Label, Label] = {}
        for value in known:
            usual.setdefault(_without_stop(value), value)
        values = [usual.get(_without_stop(value), value) for value in self.values]
        return self if values == self.values else Categories.spelled(values, self.codes)

    def among(self, wanted: Iterable[Label]) -> NDArray[np.bool_]:
        """For each row, whether its value is one of these."""
        wanted = set(wanted)
        return np.array([value in wanted for value in self.values], bool)[self.codes]


def canonical(value: Any) -> Label:
    """One spelling for each label: `+1` and `1.0` are 1, and ` Yes` is `yes`."""
    text = unicodedata.normalize("NFKC", "" if value is None else str(value)).strip().casefold()
    if not NUMBER.fullmatch(text) or math.isinf(number := float(text)):
        return text
    # A long id would lose digits as a float.
    return int(text) if text.isdigit() else int(number) if number.is_integer() else number


def ordered(values: Iterable[Label]) -> list[Label]:
    """The distinct labels in order, numbers before text."""
    return sorted(set(values), key=lambda value: (isinstance(value, str), value))


def needs_two_classes(config: Config) -> bool:
    """Whether the problem is a built-in one for two classes. Others may take any number."""
    return config.problem.get("name") in ("auc", "robust_logistic")


def choose_positive(values: list[Label], setting: Any, where: str) -> list[Label]:
    """The positive labels: those in `setting`, else the later of two (1, yes, true)."""
    found = first_few(map(quote, values))
    if len(values) < 2:
        raise InputError(
            f"Every label in {where} is {found}, and training needs two classes. "
            "Check data.label, or add rows of the other class."
        )
    if setting is None:
        if len(values) > 2:
            raise too_many_error(values, where)
        return values[1:]
    spelled = {_without_stop(value): value for value in values} | {v: v for v in values}
    positive = ordered(spelled.get(value, value) for value in map(canonical, listed(setting)))
    if not set() < set(positive) < set(values):
        raise InputError(
            f"data.positive={setting} must name some of the labels in {where}, "
            f"and not all: they are {found}."
        )
    return positive


def mismatch_error(rows: str, found: Iterable[Label], known: Iterable[Label]) -> InputError:
    """The error for rows whose labels are not the training labels. Those that differ come first."""
    found, known = set(found), set(known)

    def shown(own: set[Label], other: set[Label]) -> str:
        labels = ordered(own) if len(own) <= 2 else ordered(own - other) + ordered(own & other)
        return first_few(map(quote, labels))

    return InputError(
        f"{rows} have the labels {shown(found, known)}, and the training rows "
        f"{shown(known, found)}. Spell the labels alike in both."
    )


def check_same_labels(train: NDArray[Any], other: NDArray[Any], name: str) -> None:
    """Refuse numeric labels that are coded otherwise than the training labels.

    Regression targets and rare classes differ by chance. So among more than two values, only a
    frequent label that training lacks, together with one that the other rows lack, is a fault.
    """
    is_single = np.float32 in (train.dtype, other.dtype) and train.dtype.kind == "f"
    (known, counts), (found, other_counts) = (
        np.unique(labels.astype(np.float32 if is_single else np.float64), return_counts=True)
        for labels in (train, other)
    )
    new, absent = other_counts[~np.isin(found, known)], counts[~np.isin(known, found)]
    if len(known) == 2 and len(train) > 2:
        differs = len(new) > 0
    else:
        ratio = len(other) / len(train)
        # A label must be frequent in its own rows, and due as often in the others.
        due = min(new.max(initial=0) * min(1, 1 / ratio), absent.max(initial=0) * min(1, ratio))
        differs = max(len(known), len(found)) <= MOST_CLASSES and due >= _FREQUENT
    if differs:
        raise mismatch_error(f"The rows of {name}", *(map(canonical, v) for v in (found, known)))


def too_many_error(values: list[Label], where: str) -> InputError:
    """The error for labels that take more than two values."""
    return InputError(
        f"The labels in {where} take {len(values):,} values ({first_few(map(quote, values))}), "
        "not two. Mend them, check data.label, or name the positive ones with data.positive."
    )


def _without_stop(value: Label) -> Label:
    """Files in the style of C4.5, such as Adult's test file, end each row with a full stop."""
    return value.removesuffix(".") if isinstance(value, str) else value
