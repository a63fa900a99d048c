"""A square matrix from a table's cells, with the labels of its rows and columns if it has any."""

import re
from collections.abc import Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray

from distsgda.errors import InputError
from distsgda.topology import edge_list, own_graph
from distsgda.topology.cells import MOST_HEADINGS, TOTAL, Rows, counts_up, node_name, number
from distsgda.topology.own_graph import OwnGraph, counted, quoted


def read(rows: Rows, format: str | None) -> OwnGraph | None:
    """The graph, or None if the table is no matrix. An empty cell is no link."""
    width = max(map(len, rows))
    if len(rows) > width + MOST_HEADINGS or len(rows) * width > 4 * sum(map(len, rows)):
        return None
    start = _count_headings(rows)
    headings, size = rows[:start], len(rows) - start
    columns = list(zip(*(row + [""] * (width - len(row)) for row in rows[start:]), strict=True))
    # R gives the column of row names no heading.
    headings = [[""] * (len(row) == size < width) + row + [""] * width for row in headings]
    filled = [i for i in range(len(columns)) if any(row[i] for row in rows if i < len(row))]
    kept = [i for i in filled if not any(TOTAL.fullmatch(row[i]) for row in headings)]
    numeric = [i for i in kept if _holds_numbers(columns[i]) or not any(columns[i])]
    labels = next((columns[i] for i in kept if i not in numeric and _are_names(columns[i])), None)
    if labels:  # Text under a node's name is a faulty entry, and no remark.
        named = [i for i in kept if i and any(row[i] in labels for row in headings)]
        numeric = sorted({*numeric, *named})
    elif len(numeric) == size + 1 and _are_row_numbers(columns[numeric[0]], headings):
        labels = columns[numeric.pop(0)]
    if len(numeric) != size or not size or (not labels and len(numeric) < len(kept)):
        return None

    names = [
        row for row in ([heading[i] for i in numeric] for heading in headings) if _are_names(row)
    ]
    nodes = [*map(node_name, labels or (names[-1] if names else map(str, range(size))))]
    order = _match_columns(labels, names) if labels else range(size)
    table = _values([columns[numeric[i]] for i in order], nodes)
    if size < 3 and labels and not headings and (size < 2 or (table != table.T).any()):
        return None  # Links from names to numbers.
    has_blanks = any("" in columns[i] for i in numeric)
    if has_blanks and not labels and (table != table.T).any():
        raise InputError(
            "has empty cells, and no labels that would show whether a row or a column is missing: "
            "write 0 for no link, or label the rows."
        )
    if not (labels or format) and _is_edge_list(table):
        return None
    unused = len(filled) - size - bool(labels)
    notes = [f"{counted(unused, 'other column')} not used"] * (unused > 0)
    return own_graph.from_square(table, nodes, format).noting(*notes)


def _count_headings(rows: Rows) -> int:
    """The rows above the matrix: titles, which may have a number in them, and headers."""
    above: set[str] = set()
    for start, row in enumerate(rows):
        is_named = bool(row[0]) and row[0] in above and not any(row[1:])
        is_title = len(row) < len(rows[-1]) and number(row[0]) is None and row[0] not in above
        if is_named or (
            _holds_numbers(row[1:]) and not is_title and not _is_heading(row, rows[start + 1 :])
        ):
            return start
        above.update(row[1:])
    return len(rows)


def _holds_numbers(cells: Sequence[str]) -> bool:
    filled = [cell for cell in cells if cell]
    return 2 * sum(number(cell) is not None for cell in filled) > len(filled)


def _are_names(cells: Sequence[str]) -> bool:
    return all(cells) and len(set(cells)) == len(cells)


def _is_heading(row: list[str], body: Rows) -> bool:
    """Whether a row of numbers labels the columns of the rows below it."""
    cells = [cell for cell in row if cell and not TOTAL.fullmatch(cell)][-len(body) :]
    if len(body) < 2 or len(cells) != len(body) or not _are_names(cells):
        return False
    if len(body) < 3 and number(row[0]) is not None:
        return False
    if set(cells) == {other[0] for other in body}:
        return len(body) >= edge_list.WIDEST or number(row[0]) is None or len(row) < len(body[0])
    # Three weighted links may follow a first one that reads 0, 1, 2.
    weights = (number(cell) or 0 for other in body for cell in other[-len(body) :])
    return counts_up(map(number, cells)) and (len(body) > 3 or max(weights) <= 1)


def _are_row_numbers(column: Sequence[str], headings: Rows) -> bool:
    repeat_header = any(set(column) <= set(row) for row in headings)
    is_wide = len(column) >= edge_list.WIDEST
    return _are_names(column) and (repeat_header or (is_wide and counts_up(map(number, column))))


def _match_columns(labels: Sequence[str], headers: Rows) -> Sequence[int]:
    """Each row's column, by name. If the columns are named otherwise, as V1, V2, …, by position."""
    for spelling in (node_name, _loosely):
        keys = [*map(spelling, labels)]
        for header in headers:
            columns = {spelling(name): place for place, name in enumerate(header)}
            if len(columns) == len(keys) and set(columns) == set(keys):
                return [columns[key] for key in keys]
    for header in headers:
        places = {_loosely(name): place for place, name in enumerate(header)}
        if any(places.get(key, place) != place for place, key in enumerate(keys)):
            stray = next((name for name in labels if _loosely(name) not in places), labels[0])
            raise InputError(
                f"the row {quoted(stray)} has no column of that name, and the others are in "
                "another order: label the rows and the columns alike."
            )
    return range(len(labels))


def _loosely(name: str) -> str:
    """R heads the column of “Site A” with Site.A, and that of 1 with X1."""
    return re.sub(r"[\W_]|^x(?=\d)", "", name.casefold())


def _values(columns: list[tuple[str, ...]], nodes: list[str]) -> NDArray[np.float64]:
    @cache
    def value(cell: str) -> float:
        found = number(cell or "0")
        return np.nan if found is None else found

    table = np.array([[*map(value, column)] for column in columns]).T
    for i, j in np.argwhere(~np.isfinite(table))[:1]:
        raise InputError(
            f"has {quoted(columns[j][i])} in the row of {quoted(nodes[i])} and the column of "
            f"{quoted(nodes[j])}: use finite numbers, and 0 for no link."
        )
    return table


def _is_edge_list(table: NDArray[np.float64]) -> bool:
    """Whether a small square table is a few links with weights, as many as it has columns."""
    ends = table[:, :2]
    if len(table) > edge_list.WIDEST or (ends % 1).any():
        return False
    is_symmetric, is_hollow = (table == table.T).all(), not table.diagonal().any()
    is_pair = len(np.unique(ends)) < 3 and table.max() <= 1
    if (is_symmetric and is_hollow) or is_pair or (len(table) > 2 and (ends < 0).any()):
        return False
    if len(table) > 2 and (is_symmetric or is_hollow):
        raise InputError(
            f"could be {len(table)} links with weights, or a matrix of {len(table)} nodes: "
            "set topology.format=edges or topology.format=adjacency."
        )
    return True
