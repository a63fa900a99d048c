"""An edge list from a table's cells: its header, the two columns of nodes, and their names.

What may well be a mistake is refused, unless `topology.format=edges` is set.
"""

import re
from collections import Counter
from functools import cache

import numpy as np

from distsgda.errors import InputError
from distsgda.topology import own_graph
from distsgda.topology.cells import FORMS, MOST_HEADINGS, Rows, counts_up, node_name, number, shown
from distsgda.topology.own_graph import OwnGraph, counted, quoted

WIDEST = 4
"""The columns of an edge list without a header: two nodes, a weight and a time."""
_END_COLUMNS = [
    re.compile(rf"(?:(?:{words})(?:node)?|(?:node|vertex)(?:{marks}))(?:id|name)?")
    for words, marks in (("source|src|from", "1|a"), ("target|dst|dest|destination|to", "2|b"))
]
_WEIGHTS = {"w", "weight", "value", "count", "cost", "distance", "length", "capacity"}
_MISSING = {"na", "n/a", "nan", "null", "none", "?", "-"}


def find_header(rows: Rows) -> tuple[int, list[int]] | None:
    """The row that names the two ends, as `source` and `target` do, and their columns."""
    for place, row in enumerate(rows[:MOST_HEADINGS]):
        words = [re.sub(r"[\W_]", "", cell.lower()) for cell in row]
        columns = [
            [i for i, word in enumerate(words) if end.fullmatch(word)] for end in _END_COLUMNS
        ]
        if all(columns):
            ends = [found[0] for found in columns]
            # Nodes may well be called "Node 1" and "Node 2".
            if not any(row[end] in other for other in rows[place + 1 :] for end in ends):
                return place, ends
    return None


def read(rows: Rows, format: str | None) -> OwnGraph:
    """The graph of an edge list. Workers follow the nodes' numbers, or else their sorted names."""
    rows = _without_row_names(rows)
    if header := find_header(rows):
        start, columns = header[0] + 1, header[1]
    else:
        start = _count_headings(rows)
        words = [cell.lower() for cell in rows[start - 1]] if start else []
        columns = [i for i, word in enumerate([*words, "", ""]) if word not in _WEIGHTS][:2]
    headings, rows = rows[:start], rows[start:]
    if not rows:
        raise InputError(f"has a header and no links: {FORMS}.")
    for row in rows:
        if len(row) <= max(columns) or not (row[columns[0]] and row[columns[1]]):
            raise InputError(f"the row {shown(row)} does not name two nodes: {FORMS}.")
    named = cache(node_name)
    ends = [named(row[column]) for row in rows for column in columns]
    notes = [f"{shown(row)} taken for a heading" for row in headings[-1:] if not header]
    if not format:
        if not headings and not any(rows[0][2:]) and _states_counts(ends):
            notes.append(f"{shown(rows[0])} taken for the numbers of nodes and links")
            rows, ends = rows[1:], ends[2:]
        if not header and columns == [0, 1]:
            _require_clear_columns(rows, has_heading=bool(headings))
        _require_clear_names(ends)
    notes += _unused_columns(rows, columns, format)
    nodes = sorted(set(ends), key=_natural_order)
    positions = {node: position for position, node in enumerate(nodes)}
    links = np.fromiter(map(positions.__getitem__, ends), np.int64).reshape(-1, 2)
    return own_graph.from_links(links, nodes).noting(*notes)


def _without_row_names(rows: Rows) -> Rows:
    """pandas leaves the heading of its index empty, and R leaves out that of its row names."""
    header, body = rows[0], rows[1:]
    if not body or min(map(len, body)) < 3 or len({row[0] for row in body}) < len(body):
        return rows
    if header[0].lower() in ("", "id", "index") and len(header) > 2 and all(header[1:3]):
        return [row[1:] for row in rows]
    is_short = len(header) == len(body[0]) - 1 and all(number(cell) is None for cell in header)
    if is_short and counts_up(number(row[0]) for row in body):
        return [header, *(row[1:] for row in body)]
    return rows


def _count_headings(rows: Rows) -> int:
    """Rows of text at the top that name no later node. As links they would be cut off anyway."""
    last = {cell: place for place, row in enumerate(rows) for cell in row[:2] if cell}
    is_numbered = all(number(cell) is not None for cell in rows[-1][:2])
    for place, row in enumerate(rows[: min(MOST_HEADINGS, len(rows) // 2) + 1]):
        values = [*map(number, row[:2])]
        is_apart = all(last.get(cell, place) == place for cell in row[:2])
        is_title = is_numbered and values[0] is None and last.get(row[0], place) == place
        if is_title and len(row) != len(rows[-1]):
            continue
        if not is_apart or (None not in values and is_numbered and len(row) > 1):
            return place
    return 0


def _states_counts(ends: list[str]) -> bool:
    """Whether the first row holds the numbers of the nodes and of the links that follow."""
    nodes = set(ends[2:])
    if ends[:2] != [str(len(nodes)), str(len(ends) // 2 - 1)]:
        return False
    if not counts_up(sorted(number(node) or 0 for node in nodes)):
        return False
    if ends[0] != ends[1] and int(ends[1]) <= len(nodes) + 1:
        raise InputError(
            f"the first row, {shown(ends[:2])}, could be a link, or the numbers of nodes and "
            "links: set topology.format=edges if it is a link, and otherwise remove it."
        )
    return True


def _require_clear_columns(rows: Rows, has_heading: bool) -> None:
    """Further columns may also come from names with spaces, or from a matrix that lacks a row."""
    widths = Counter(sum(map(bool, row)) for row in rows)
    widest = max(rows, key=lambda row: sum(map(bool, row)))
    further = {cell for row in rows for cell in row[2:] if cell}
    has_text = any(number(cell) is None for cell in further)
    is_binary = len(rows) > 1 and len({cell for row in rows for cell in row[:2]}) < 3
    is_numbered = all(cell.isdecimal() for row in rows for cell in row[:2])
    is_spare = (has_heading and len(widest) == len(rows[0]) == len(rows[-1])) or (
        is_numbered and all(number(cell) is None for cell in further)
    )
    if further and (
        (max(widths) > WIDEST and not has_text)
        or is_binary
        or (not is_spare and (has_text or len(widths) > 1))
    ):
        raise InputError(
            f"is not a square matrix, and the row {shown(widest)} has more than two nodes and a "
            "weight. If the first two columns are the nodes, set topology.format=edges. Otherwise "
            "complete the matrix, or give one link a line, with a comma between its nodes."
        )


def _require_clear_names(ends: list[str]) -> None:
    counts = Counter(ends)
    numbers = sum(count for name, count in counts.items() if number(name) is not None)
    spellings: dict[str, str] = {}
    for name in counts:
        if name.startswith("#") or name.lower() in _MISSING:
            doubt = "looks like a missing value, or a comment without its space"
        elif 2 * numbers > len(ends) and not name.isdecimal():
            doubt = "is not a whole number from 0 up, in columns of numbers"
        elif (other := spellings.setdefault(_words(name), name)) != name:
            doubt = f"is also spelled {quoted(other)}"
        else:
            continue
        raise InputError(
            f"the node {quoted(name)} {doubt}: correct it, or set topology.format=edges to take "
            "every name as it is."
        )


def _unused_columns(rows: Rows, ends: list[int], format: str | None) -> list[str]:
    """Notes on the other columns. The first is the weights, if it holds numbers."""
    others = sorted({i for row in rows for i, cell in enumerate(row) if cell} - set(ends))
    if not others:
        return []
    values = {
        number(cell) for cell in {row[others[0]] for row in rows if len(row) > others[0]} if cell
    }
    if others[0] < max(ends) or None in values:
        return [f"{counted(len(others), 'other column')} not used"]
    if 0 in values and not format:
        raise InputError(
            f"column {others[0] + 1} gives some links the weight 0, which may mean no link: "
            "remove those rows, or set topology.format=edges to make every row a link."
        )
    more = len(others) - 1
    return [own_graph.UNUSED_WEIGHTS] + [f"{counted(more, 'other column')} not used"] * (more > 0)


def _words(name: str) -> str:
    """The name without its case and its punctuation."""
    return " ".join(re.findall(r"[^\W_]+", name.casefold())) or name


def _natural_order(name: str) -> tuple[list[object], str]:
    """The key that puts "site 2" before "Site 10"."""
    parts = re.split(r"(\d{1,30})", name.casefold())
    return [int(part) if place % 2 else part for place, part in enumerate(parts)], name
