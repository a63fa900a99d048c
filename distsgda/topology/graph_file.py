"""Reading `topology=file`: telling the formats apart, and the forms that are plain numbers."""

import csv
import re
import zipfile
import zlib
from array import array
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from distsgda.config.schema import DataConfig
from distsgda.data.checks import open_bytes
from distsgda.data.text import decode, find_delimiter
from distsgda.errors import InputError
from distsgda.topology import edge_list, graphs, matrix_table, own_graph
from distsgda.topology.cells import FORMS, Rows, counts_up, number, tidied
from distsgda.topology.graph_formats import read_known_format
from distsgda.topology.own_graph import OwnGraph

Table = NDArray[np.float64]

MOST_BYTES, LONGEST_LINE = 2**30, 2**20
_COMMENT = re.compile(r"^\s*(?:%|```|#+(?:\s|$)).*|\s#+(?:\s+\D.*|\s*)$")
"""A # needs its space, or a spreadsheet's #N/A would drop a link unnoticed."""
_ATTRIBUTES = re.compile(r"\s\{(?:'.*)?\}\s*$")
"""What networkx writes after each link."""


def read(path: Path, format: str | None = None) -> OwnGraph:
    """The checked graph in a file of any format."""
    try:
        _require_size(path.stat().st_size)
        if path.suffix.lower() == ".npy":
            kind, graph = _from_npy(path, format)
        elif path.suffix.lower() == ".xlsx":
            kind, graph = _from_rows(_sheet(path), format)
        else:
            text = _text(path)
            kind, graph = read_known_format(text, format) or _from_text(text, format)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror or error}: check topology.path.") from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    return replace(graph, source=f"{path.name}, read as {kind}")


def _text(path: Path) -> str:
    content = bytearray()
    try:
        with open_bytes(path) as file:
            while chunk := file.read(2**20):
                content += chunk
                _require_size(len(content))
    except (EOFError, zlib.error):
        raise InputError("is a damaged archive: get the file again.") from None
    try:
        return re.sub(r"\r\n?", "\n", decode(bytes(content)))
    except UnicodeError:
        raise InputError(f"is not text: {FORMS}.") from None


def _require_size(size: int) -> None:
    if size > MOST_BYTES:
        raise InputError("is too large: the limit is 1 GiB. An edge list is smaller.")


def _cells(lines: list[str]) -> Rows:
    """The fields of these lines. Excel's `sep=` line is a title like any other."""
    try:
        delimiter = find_delimiter("\n".join([*lines[:1000], "", ""])) or " "
        if delimiter == " ":
            lines = [line.replace("\t", " ").strip() for line in lines]
        lines = [f"{line}\n" for line in lines]
        return list(csv.reader(lines, delimiter=delimiter, skipinitialspace=True))
    except (ValueError, csv.Error) as error:
        raise InputError(f"cannot be read as a table ({error}): {FORMS}.") from None


def _sheet(path: Path) -> Rows:
    """The cells of a workbook's only sheet that has any."""
    import python_calamine

    from distsgda.data.read_tables import require_workbook_room

    try:
        require_workbook_room(path, DataConfig())
        with python_calamine.CalamineWorkbook.from_path(path) as book:
            opened = (book.get_sheet_by_name(n, load_merged_cells=False) for n in book.sheet_names)
            sheets = [sheet.to_python() for sheet in opened]
    except (python_calamine.CalamineError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"cannot be read as a workbook ({error}): save it again.") from None
    if len(filled := [rows for rows in sheets if rows]) > 1:
        raise InputError(f"has {len(filled)} sheets with cells: save the graph's sheet by itself.")
    return [[*map(str, row)] for rows in filled for row in rows]


def _from_npy(path: Path, format: str | None) -> tuple[str, OwnGraph]:
    try:
        stored = np.lib.format.open_memmap(path, "r")
        if stored.size > graphs.MOST_ENTRIES:
            raise InputError(f"has too many numbers: use at most {graphs.MOST_ENTRIES:,}.")
        table = np.array(stored).astype(float, casting="safe")
    except InputError:
        raise
    except (ValueError, TypeError):
        raise InputError("cannot be read: save it as .npy of numbers.") from None
    if table.ndim != 2 or not table.size:
        raise InputError(f"holds no table of numbers: {FORMS}.")
    return _from_numbers(table, None, format) or _from_rows(stored.astype(str).tolist(), format)


def _from_text(text: str, format: str | None) -> tuple[str, OwnGraph]:
    lines = text.splitlines()
    for place, line in enumerate(lines, start=1):
        if len(line) > LONGEST_LINE:
            raise InputError(f"line {place} has over {LONGEST_LINE:,} characters: {FORMS}.")
    if (plain := _numbers(lines)) and (found := _from_numbers(*plain, format)):
        return found
    lines = [_COMMENT.sub("", line) if "#" in line or line[:1] in "%`" else line for line in lines]
    has_weights = "{'weight'" in text
    if "}" in text:
        lines = [_ATTRIBUTES.sub("", line) for line in lines]
    lines = [line for line in lines if line.strip()]
    if len(lines) > 2 and not format and _is_one_column(lines[1:]):
        raise InputError(
            f"could be one column of names, such as {own_graph.quoted(lines[-1])}, or a star: "
            f"{FORMS}. For a star, set topology.format=edges."
        )
    kind, graph = _from_rows(_cells(lines), format)
    return kind, graph.noting(*[own_graph.UNUSED_WEIGHTS] * has_weights)


def _is_one_column(lines: list[str]) -> bool:
    """Whether all lines are one and the same word, a space, and another word."""
    pattern = re.compile(rf"{re.escape(lines[0].split()[0])} \w+\s*")
    return lines[0][0].isalpha() and all(map(pattern.fullmatch, lines))


def _from_rows(rows: Rows, format: str | None) -> tuple[str, OwnGraph]:
    rows, notes = tidied(rows)
    if not rows:
        raise InputError(f"holds no graph: {FORMS}.")
    may_be_matrix = format != "edges" and not edge_list.find_header(rows)
    if may_be_matrix and (graph := matrix_table.read(rows, format)):
        return "a matrix", graph.noting(*notes)
    if format == "adjacency":
        raise InputError("is not a square table of numbers: leave topology.format out.")
    return "an edge list", edge_list.read(rows, format).noting(*notes)


def _numbers(lines: list[str]) -> tuple[Table, str | None] | None:
    """Two columns or a square of numbers, and the last heading above them. They need no dialect."""
    numbers, width, heading = array("d"), 0, None
    for line in lines:
        line = re.sub(r"#+(\s.*|$)", "", line).rstrip().removesuffix("{}")
        # Beside semicolons, a comma is the decimal mark.
        fields = re.findall(r'[^\s,;"]+', line.replace(",", ".") if ";" in line else line)
        if not fields:
            continue
        if not width and not any(re.match(r"[-+.]*\d", field) for field in fields):
            heading = line
            continue
        width, values = width or len(fields), [*map(number, fields)]
        if len(values) != width or None in values or (width != 2 and len(numbers) == width**2):
            return None
        numbers.extend(values)  # type: ignore[arg-type]
    return (np.array(numbers).reshape(-1, width), heading) if width else None


def _from_numbers(
    table: Table, heading: str | None, format: str | None
) -> tuple[str, OwnGraph] | None:
    """The graph of a table that leaves no doubt: links of the workers 0, 1, …, or a matrix."""
    rows, columns = table.shape
    if columns == 2 and format != "adjacency":
        if table[:3].tolist() == [[1, 0], [0, 1]] and not format:
            raise InputError(
                "could be a 2×2 matrix that never averages, or one link written twice: "
                "for two linked workers, set topology.format=edges."
            )
        workers = np.unique(table)
        if (workers == np.arange(len(workers))).all() and (len(workers) > 1 or rows == 1):
            names = [*map(str, range(len(workers)))]
            return "an edge list", own_graph.from_links(table.astype(np.int64), names)
    if rows != columns or format == "edges":
        return None
    is_stochastic = np.allclose(table.sum(axis=1), 1, atol=1e-3)
    if is_stochastic or not (heading or rows <= edge_list.WIDEST or counts_up(table[0, 1:])):
        names = [name.strip() for name in _cells([heading])[0]] if heading else []
        names = names if len(set(names)) == len(names) == rows else [*map(str, range(rows))]
        return "a matrix", own_graph.from_square(table, names, format)
    return None
