"""The cells of a graph's table: as numbers, as nodes' names, and the rows that are only notes."""

import re
import unicodedata
from collections.abc import Iterable
from fractions import Fraction
from functools import cache

from distsgda.topology.own_graph import quoted

Rows = list[list[str]]

FORMS = "give an edge list with two nodes a line, a square matrix, GML, GraphML, Pajek or .mtx"
MOST_HEADINGS = 20
"""The rows above or below a table that may be titles, headers and notes."""
TOTAL = re.compile(r"(?:grand )?(?:totals?|sum):?", re.IGNORECASE)


def number(cell: str) -> float | None:
    """The cell's value, which may be a fraction or have a decimal comma; None for text."""
    try:
        return float(Fraction(cell) if "/" in cell else cell.replace(",", "."))
    except (ValueError, ArithmeticError):
        return None


def node_name(cell: str) -> str:
    """The one spelling of a node's name, in which 7, 07 and 7.0 are the same."""
    value = None if "," in cell or "/" in cell or "_" in cell else number(cell)
    # Larger numbers would be rounded, and two nodes might become one.
    return (
        str(int(value)) if value is not None and value.is_integer() and abs(value) < 2**53 else cell
    )


def counts_up(values: Iterable[float | None]) -> bool:
    """Whether the values are 0, 1, 2, … or 1, 2, 3, …, as row and column numbers are."""
    values = list(values)
    return any(values == list(range(first, first + len(values))) for first in (0, 1))


def shown(row: list[str]) -> str:
    """A row as a message quotes it."""
    return quoted(", ".join(row).rstrip(", "))


def tidied(rows: Rows) -> tuple[Rows, list[str]]:
    """The rows without stray spaces, empty rows and the notes below, and a word on each note."""
    tidy = cache(lambda cell: unicodedata.normalize("NFC", " ".join(cell.split())))
    rows = [row for row in ([*map(tidy, row)] for row in rows) if any(row)]
    while rows and all(not row[0] for row in rows):  # A sheet that does not start in column A.
        rows = [row[1:] for row in rows]
    notes: list[str] = []
    while len(rows) > 1 and len(notes) < MOST_HEADINGS and _is_note(rows):
        notes.append(f"the last row, {shown(rows.pop())}, left out")
    return rows, notes


def _is_note(rows: Rows) -> bool:
    """Whether the last row is a remark or a total, and names nothing that is above it."""
    first, *others = filter(None, rows[-1])
    is_total = TOTAL.fullmatch(first) and None not in map(number, others)
    if number(first) is not None or (others and not is_total and not first.endswith(":")):
        return False
    return bool(is_total) or not any(first in row for row in rows[:-1])
