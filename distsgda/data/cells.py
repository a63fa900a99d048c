"""Turning a table's cells into numbers, texts and missing values.

Importing this module loads pyarrow, so that is done only where there is a table.
"""

import contextlib
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from distsgda.data.checks import first_few, quote
from distsgda.data.encoding import Column
from distsgda.data.labels import MISSING, Categories, canonical
from distsgda.errors import InputError

_UNIT = "[$€£¥%]"
_FLAGS = {"true": 1.0, "false": 0.0}
_USUAL_GAPS = pa.array(["", "?", "NA", "N/A", "n/a", "null", "NULL"])
_LARGEST = 1e150
_TRIED_FIRST = 32


def _number(point: str, thousands: str) -> str:
    whole = rf"(?:\d+|[1-9]\d{{0,2}}(?:[{thousands} '’]\d{{3}})+)"
    digits = rf"(?:{whole}(?:{point}\d*)?|{point}\d+)(?:e[+-]?\d+)?"
    amount = rf"(?:{_UNIT} ?-?)?{digits}(?: ?{_UNIT})?"
    return rf"^(?:[+−-]?{amount}|{amount}-|\({amount}\))$"


_NUMBERS = {"point": _number(r"\.", ","), "comma": _number(",", ".")}
"""How a number is written under each decimal mark."""
_ANY_NUMBER = re.compile("|".join([*_NUMBERS.values(), *(f"^{flag}$" for flag in _FLAGS)]))


@dataclass(frozen=True)
class Frame:
    """A table as a reader found it: Arrow columns by name, and what the file says about them."""

    name: str
    columns: dict[str, pa.ChunkedArray]
    aliases: dict[str, str] = field(default_factory=dict)
    """The column for each name in another header row."""
    nominal: frozenset[str] = frozenset()
    """The columns that the file declares to be categories."""
    label: str | None = None
    """The column that holds the labels by the format's custom."""
    remarks: tuple[str, ...] = ()
    """How the file was read, without any of its content."""
    decimal: str | None = None
    """The decimal mark to take if no cell shows one."""


def unique_names(names: Iterable[str]) -> list[str]:
    """Names for all columns, as pandas gives them: `Unnamed: 3`, and `dose.1` for a second dose."""
    given = [name.strip() or f"Unnamed: {place}" for place, name in enumerate(names)]
    taken, result = set(given), dict[str, None]()
    for name in given:
        free, count = name, 0
        while free in result or (count and free in taken):
            count += 1
            free = f"{name}.{count}"
        result[free] = None
    return list(result)


def frame_of(rows: Any, name: str) -> Frame:
    """A DataFrame's columns. Its index is left out."""
    if not hasattr(rows, "iloc"):
        table = pa.table(rows)
        return Frame(name, dict(zip(unique_names(table.column_names), table.columns, strict=True)))
    columns = {}
    for key, (_, series) in zip(unique_names(map(str, rows.columns)), rows.items(), strict=True):
        if series.dtype.kind not in "biuf":  # Arrow takes no column of mixed types.
            series = series.astype(object).map(str, na_action="ignore")
        columns[key] = pa.chunked_array([pa.array(series.to_numpy(), from_pandas=True)])
    return Frame(name, columns)


def is_number(cell: str) -> bool:
    """Whether a cell holds a number under either decimal mark."""
    return bool(_ANY_NUMBER.match(" ".join(cell.split()).lower()))


def is_blank(column: pa.ChunkedArray) -> NDArray[np.bool_]:
    """For each cell, whether it is empty or holds only spaces."""
    is_text = pa.types.is_string(column.type) or pa.types.is_large_string(column.type)
    blank = pc.equal(pc.utf8_trim_whitespace(column), "") if is_text else column.is_null()
    return np.asarray(blank.fill_null(True))


def categories_of(column: pa.ChunkedArray, decimal: str | None) -> Categories:
    """A column of labels, groups or sites."""
    spellings, codes = _distinct(column)
    values = spellings.to_pylist()
    if decimal == "comma":
        values = [re.sub(r"^(\s*[+-]?\d+),(\d+\s*)$", r"\1.\2", value) for value in values]
    return Categories.spelled(values, codes)


def parse(
    frame: Frame, names: Iterable[str], decimal: str | None, missing: Iterable[Any]
) -> tuple[dict[str, Column], str | None, list[str]]:
    """These columns, which leave the frame, their decimal mark if it is known, and remarks on it.

    A cell such as 1,250 is read by the mark that other cells of its column show, or else by that
    of the other columns.
    """
    plain: dict[str, Any] = {}
    spelled: dict[str, _Spellings] = {}
    shown: dict[str, str | None] = {}
    order = list(names)
    for name in order:
        column = frame.columns.pop(name)
        if column.type.num_fields:
            raise InputError(
                f"{frame.name}: the column {name!r} holds {column.type}. Add it to data.drop."
            )
        if pa.types.is_string(column.type):
            column = pc.ascii_trim_whitespace(column)
        numbers = _plain_numbers(column)
        if numbers is None or _may_be_thousands(column, numbers):
            spelled[name] = _Spellings(column)
            shown[name] = spelled[name].mark()
        else:
            plain[name] = numbers
            is_written = pa.types.is_string(column.type) and not _are_whole(numbers)
            shown[name] = "point" if is_written else None

    marks = {mark for mark in shown.values() if mark}
    usual = decimal or (min(marks) if len(marks) == 1 else frame.decimal)
    absent = MISSING - {"inf", "-inf"} | set(map(canonical, missing))
    absent_numbers = [value for value in absent if not isinstance(value, str)]
    columns, unclear = {}, []
    for name in order:
        if decimal and shown[name] and decimal not in marks:
            raise InputError(
                f"{frame.name}: the column {name!r} has decimal {shown[name]}s, but "
                f"data.decimal={decimal}. Leave data.decimal unset."
            )
        if name in plain:
            found = Column(plain.pop(name))
        else:
            if not (mark := shown[name] or usual):
                spelled[name].require_no_comma(frame, name)
                unclear += [name] * bool(spelled[name].numbers_with(".").any())
            found = spelled.pop(name).column(mark or "point", absent)
        columns[name] = found.without(np.isin(found.numbers, absent_numbers))
    remarks = ["decimal commas"] * ("comma" in {usual, *marks})
    if unclear:
        remarks.append(
            f"points in {first_few(unclear)} read as decimals (data.decimal=comma for thousands)"
        )
    return columns, usual, remarks


def parse_again(rows: Any, names: list[str], stored: Mapping[str, Any]) -> dict[str, Column]:
    """The columns of a DataFrame or an array, in order, read as a run's own table was."""
    if not hasattr(rows, "columns"):
        import pandas as pd

        rows = pd.DataFrame(rows)
    columns = frame_of(rows, "The rows").columns.values()
    named = dict(zip(names, columns, strict=True))
    frame = Frame("The rows", named, decimal=stored["decimal"] or "point")
    return parse(frame, names, None, stored["missing"])[0]


class _Spellings:
    """The distinct cells of a column, and which of them are numbers under each decimal mark."""

    def __init__(self, column: pa.ChunkedArray) -> None:
        cells, self.codes = _distinct(column)
        self.cells = pc.utf8_lower(pc.utf8_trim_whitespace(pc.utf8_normalize(cells, "NFKC")))
        self.fits = {
            mark: np.asarray(pc.match_substring_regex(self.cells, pattern))
            for mark, pattern in _NUMBERS.items()
        }

    def mark(self) -> str | None:
        """The decimal mark that more cells need, in a column that is mostly numbers."""
        point, comma = self.fits["point"], self.fits["comma"]
        lead = int(point.sum() - comma.sum())
        if not lead or 2 * np.sum(point | comma) < len(point):
            return None
        return "point" if lead > 0 else "comma"

    def numbers_with(self, sign: str) -> NDArray[np.bool_]:
        """For each cell, whether it has this sign and is a number under either decimal mark."""
        has_sign = np.asarray(pc.match_substring(self.cells, sign))
        return has_sign & self.fits["point"] & self.fits["comma"]

    def require_no_comma(self, frame: Frame, name: str) -> None:
        """Refuse a number with a comma, where nothing shows the decimal mark."""
        if (unclear := self.numbers_with(",")).any():
            raise InputError(
                f"{frame.name}: the comma in {quote(self.cells[int(unclear.argmax())])}, in the "
                f"column {name!r}, may mark decimals or thousands. Set data.decimal=comma for "
                "decimals, or data.decimal=point for thousands."
            )

    def column(self, mark: str, absent: Iterable[Any]) -> Column:
        """The cells under this decimal mark."""
        digits = self.cells.filter(self.fits[mark])
        sign = "," if mark == "comma" else "."
        negatives = (r"^\((.*)\)$|^(.*)-$", r"-\1\2"), ("−", "-")
        for old, new in (*negatives, (f"[^0-9e{sign}-]", ""), ("^-+", "-"), (",", ".")):
            digits = pc.replace_substring_regex(digits, old, new)
        numbers = np.full(len(self.cells), np.nan)
        numbers[self.fits[mark]] = digits.cast(pa.float64()).to_numpy()
        numbers[np.abs(numbers) > _LARGEST] = np.nan
        for flag, value in _FLAGS.items():
            numbers[np.asarray(pc.equal(self.cells, flag))] = value

        words = pa.array([value for value in absent if isinstance(value, str)], self.cells.type)
        is_text = np.isnan(numbers) & ~np.asarray(pc.is_in(self.cells, words))
        # Files in the style of C4.5 may end each row with a full stop.
        texts = pc.replace_substring_regex(self.cells.filter(is_text), r"(\pL\pL)\.$", r"\1")
        texts = texts.dictionary_encode()
        places = np.full(len(numbers), -1, np.int32)
        places[is_text] = texts.indices.to_numpy()
        codes = places[self.codes] if is_text.any() else None
        return Column(numbers[self.codes], texts.dictionary.to_pylist(), codes)


def _distinct(column: pa.ChunkedArray) -> tuple[pa.Array, NDArray[Any]]:
    """A column's distinct cells as text, and each row's place among them."""
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    coded = column.cast(pa.large_string()).fill_null("").combine_chunks().dictionary_encode()
    return coded.dictionary, coded.indices.to_numpy()


def _plain_numbers(column: pa.ChunkedArray) -> NDArray[np.float64] | None:
    """The column as floats if it needs no closer look, which is quick.

    Arrow rounds every decimal correctly, which pandas' quick parser does not.
    """
    kinds = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_boolean)
    if pa.types.is_string(column.type):
        column = pc.if_else(pc.is_in(column, _USUAL_GAPS), None, column)
        for kind in (pa.int64(), pa.float64()):
            with contextlib.suppress(pa.ArrowInvalid):
                column[:_TRIED_FIRST].cast(kind)  # A cast is slow where most cells fail.
                column = column.cast(kind)
                break
    if not any(is_kind(column.type) for is_kind in kinds):
        return None
    numbers = np.asarray(column.cast(pa.float64(), safe=False).to_numpy())
    return None if (np.abs(numbers) > _LARGEST).any() else numbers


def _are_whole(numbers: NDArray[np.float64]) -> bool:
    return not (np.floor(numbers) < numbers).any()


def _may_be_thousands(column: pa.ChunkedArray, numbers: NDArray[np.float64]) -> bool:
    """Whether every point in a column of plain numbers could also mark thousands, as in 1.250."""
    if not pa.types.is_string(column.type) or np.nanmax(np.abs(numbers), initial=0) >= 1000:
        return False
    if "." in (first := column[0].as_py() or "") and not re.match(_NUMBERS["comma"], first):
        return False
    for part in (column[:_TRIED_FIRST], column):
        pointed = part.filter(pc.match_substring(part, "."))
        if not pc.all(pc.match_substring_regex(pointed, _NUMBERS["comma"]), min_count=0).as_py():
            return False
    return len(pointed) > 0
