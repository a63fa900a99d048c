"""Finding the data among the rows of a text or a sheet: below titles and headers, above notes.

A row is judged by whether it has numbers in the columns where the other rows do.
"""

import re
from collections import Counter
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from distsgda.config.schema import DataConfig, listed
from distsgda.data.cells import Frame, is_blank, is_number, unique_names
from distsgda.data.labels import MISSING, USUAL_LABELS
from distsgda.data.source import NO_HEADER
from distsgda.errors import InputError

Row = list[str]

HEAD_ROWS = 400
"""The header is looked for among so many rows."""
MOST_NOTES = 1000
_TOTAL = re.compile(r"(?i)(grand |sub)?(totals?|sum|mean|average|median)\W*")


@dataclass(frozen=True)
class Head:
    """What the first rows of a table show."""

    width: int
    numeric: list[int]
    """The columns that mostly hold numbers."""
    headers: list[Row]
    """The rows of names. The first is the one to call the columns by."""
    start: int
    """The first row of data."""
    skipped: int
    """The rows above it that are not blank and gave no names."""

    @classmethod
    def of(cls, rows: list[Row], data: DataConfig, where: str) -> "Head":
        """From the first rows, which may differ in length."""
        rows = [[cell.strip() for cell in row] for row in rows]
        filled = [row for row in rows if any(row) and not _is_comment(row)] or [*filter(any, rows)]
        if not filled:
            raise InputError(f"{where} has no rows. Check the file.")
        lengths = Counter(len(row) for row in filled if len(row) > 1)
        width = max(lengths, key=lambda length: (lengths[length], length), default=1)
        body = [row for row in filled if len(row) == width]
        kinds = zip(*(map(_kind, row) for row in body[len(body) // 2 :]), strict=True)
        numeric = [i for i, k in enumerate(kinds) if k.count("number") > k.count("word")]
        head = cls(width, numeric, [], 0, 0)

        places = [place for place, row in enumerate(rows) if any(row)]
        named = head._header(rows, places, body, data)
        for row in (rows[place] for place in places if named is None and data.header is not False):
            if len(row) > 2 and len(row) != width and label_places(row, data, width):
                raise InputError(
                    f"{where}: the header has {len(row)} fields, and most rows have {width}. "
                    "Quote the names that hold a delimiter, or set data.header=false."
                )
        after = [place for place in places if named is None or place > named]
        start = next((p for p in after if head._starts_data(rows[p], named is not None)), len(rows))
        above = [place for place in places if place < start]
        others = [p for p in above if p != named and head._could_name(rows[p])]
        headers = [] if named is None else [rows[place] for place in (named, *others)]
        return cls(width, numeric, headers, start, len(above) - bool(headers))

    def frame(self, table: pa.Table, name: str, notes: int = 0) -> Frame:
        """The rows from `start` on, with names, and without blank rows and the notes below."""
        table = without_blank_rows(table)
        while table.num_rows and notes < MOST_NOTES and self._ends_in_note(table):
            table, notes = table.slice(0, table.num_rows - 1), notes + 1
        if not table.num_rows:
            raise InputError(f"{name} has no rows below its header. Check the file.")

        columns = table.columns
        headers = [self._aligned(row, table) for row in self.headers]
        cells = list(zip(*headers, strict=True)) or [(str(place),) for place in range(self.width)]
        names = unique_names(next(filter(None, each), "") for each in cells)
        # A delimiter at the end of each line makes a column with no name and no content.
        kept = [
            place
            for place, column in enumerate(columns)
            if (headers and any(cells[place])) or not is_blank(column).all()
        ]
        aliases = {alias: names[place] for place in kept for alias in cells[place][1:] if alias}
        remarks = [NO_HEADER] * (not headers)
        for count, where in ((self.skipped, "above"), (notes, "below")):
            remarks += [f"{count} line{'s' * (count > 1)} {where} the data left out"] * bool(count)
        return Frame(name, {names[i]: columns[i] for i in kept}, aliases, remarks=tuple(remarks))

    def _header(
        self, rows: list[Row], places: list[int], body: list[Row], data: DataConfig
    ) -> int | None:
        """The row that names the label, or else the first full one if it reads as names."""
        full = [place for place in places if self._could_name(rows[place])]
        if data.header is False or not full:
            return None

        def recurs(row: Row, place: int) -> bool:
            others = (other for other in body if other is not row and place < self.width)
            return any(other[place] == row[place] != other[place - 1] for other in others)

        for place in full:
            row = rows[place]
            if any(not recurs(row, i) for i in label_places(row, data, self.width)):
                return place
            if self._starts_data(row, True) and not self._count(row, "word"):
                break
        full = [place for place in full if not _is_comment(rows[place])] or full
        row = rows[full[0]]
        numbers = [cell for cell in row if cell]
        is_numbered = numbers in ([str(i + k) for i in range(len(numbers))] for k in (0, 1))
        if self.numeric:
            has_names = self._count(row, "word") >= max(1, self._count(row, "number"))
        else:
            has_names = not any(recurs(row, place) for place in range(len(row)))
        return full[0] if data.header or is_numbered or has_names else None

    def _could_name(self, row: Row) -> bool:
        """Whether a row has about the table's width, and more in it than a title has."""
        fits = len(row) >= self.width - 1 and not any(row[self.width :])
        return fits and sum(map(bool, row)) >= max(2, len(self.numeric) / 2)

    def _count(self, row: Row, kind: str) -> int:
        return sum(_kind(row[place]) == kind for place in self.numeric if place < len(row))

    def _is_remark(self, row: Row) -> bool:
        """Whether a row has text and no number where the numbers belong, as units and notes do."""
        is_alone = sum(map(bool, row)) == 1 and _kind(row[0]) == "word"
        return not self._count(row, "number") and (is_alone or self._count(row, "word") > 0)

    def _starts_data(self, row: Row, is_below_header: bool) -> bool:
        if len(row) != self.width:  # Below the header it is a faulty row, and is refused later.
            return is_below_header and not _is_comment(row) and self._count(row, "number") > 0
        return not self._is_remark(row)

    def _ends_in_note(self, table: pa.Table) -> bool:
        """Whether the last row is a note, or holds totals."""
        row = [column[-1].as_py().strip() for column in table.columns]
        place, first = next((place, cell) for place, cell in enumerate(row) if cell)
        is_heading = place in self.numeric and first.replace(" ", "").rstrip(":").isalpha()
        is_total = _kind(first) == "word" and (is_heading or _TOTAL.fullmatch(first))
        if not is_total and not self._is_remark(row):
            return False
        column = table.column(place)
        return bool(pc.sum(pc.equal(column, column[-1])).as_py() == 1)

    def _aligned(self, row: Row, table: pa.Table) -> Row:
        """A header as wide as the table. R writes no name above its row names."""
        is_short = len(row) < self.width
        lacks_first = is_short and len(table.column(0).unique()) == table.num_rows
        lacks_first = lacks_first and not is_blank(table.columns[-1]).all()
        return ([""] * lacks_first + row + [""])[: self.width]


def label_places(row: Row, data: DataConfig, width: int) -> list[int]:
    """The cells that hold the label column's name. A number that may be its place is no name."""
    names = {str(name).strip().casefold() for name in listed(data.label)} or {*USUAL_LABELS}
    names = {name for name in names if not (name.isdecimal() and int(name) < width)}
    return [place for place, cell in enumerate(row) if cell.strip().casefold() in names]


def without_blank_rows(table: pa.Table) -> pa.Table:
    """The rows that have something in them."""
    blank = None
    for column in table.columns:
        blank = is_blank(column) if blank is None else blank & is_blank(column)
        if not blank.any():
            return table
    return table if blank is None else table.filter(~blank)


def _kind(cell: str) -> str:
    return "missing" if cell.casefold() in MISSING else "number" if is_number(cell) else "word"


def _is_comment(row: Row) -> bool:
    return row[0].startswith("#")
