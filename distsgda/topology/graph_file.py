"""Reading `topology=file`: a mixing matrix or an edge list, as text or as a NumPy array."""

import re
from array import array
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import TextIO

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components

from distsgda.errors import InputError
from distsgda.topology import graphs

Table = NDArray[np.float64]

MOST_BYTES, LONGEST_LINE = 2**30, 2**20
_ROUNDING = 1e-5
"""How far a matrix may be from symmetric and stochastic: enough for float32 or six decimals."""
_FORMS = "give a square mixing matrix, or an edge list with two worker numbers a line"


def read(path: Path) -> csr_array:
    """The checked W. Two columns of whole numbers are an edge list, and all else is a matrix."""
    try:
        table = _load(path)
        is_edge_list = table.shape[1] == 2 and np.all(table == table.round())
        matrix = _from_edges(table) if is_edge_list else _from_matrix(table)
        _check_connected(matrix)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    return matrix


def _load(path: Path) -> Table:
    try:
        if path.stat().st_size > MOST_BYTES:
            raise InputError("is too large: the limit is 1 GiB. An edge list is smaller.")
        if path.suffix == ".npy":
            stored = np.lib.format.open_memmap(path, "r")
            if stored.size > graphs.MOST_ENTRIES:
                raise InputError(f"has too many numbers: use at most {graphs.MOST_ENTRIES:,}.")
            table = np.array(stored).astype(float, casting="safe")
        else:
            with path.open(encoding="utf-8-sig") as file:
                table = _parse(file)
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"{error.strerror}: check topology.path.") from None
    except (ValueError, TypeError):
        raise InputError("cannot be read: save it as UTF-8 text, or as .npy of numbers.") from None
    if table.ndim != 2 or not table.size:
        raise InputError(f"holds no table of numbers: {_FORMS}.")
    if not np.isfinite(table).all():
        raise InputError("holds nan or inf: use finite numbers, and 0 for no link.")
    return table


def _parse(file: TextIO) -> Table:
    numbers, width = array("d"), 0
    for number, line in enumerate(iter(partial(file.readline, LONGEST_LINE + 1), ""), start=1):
        if len(line) > LONGEST_LINE:
            raise InputError(f"line {number} has over {LONGEST_LINE:,} characters: {_FORMS}.")
        fields = _split(line.rstrip("\n"))
        is_heading = not width and not any(re.match(r"[-+.]*\d", field) for field in fields)
        if not fields or is_heading:
            continue
        numbers.extend(_number(field, number) for field in fields)
        width = width or len(fields)
        if len(fields) != width:
            raise InputError(
                f"line {number} has {len(fields)} numbers where the first row has "
                f"{width}: {_FORMS}."
            )
    return np.array(numbers).reshape(-1, width or 1)


def _split(line: str) -> list[str]:
    # A comment needs its space, or a spreadsheet's #N/A would drop a link unnoticed.
    line = re.sub(r"#+(\s.*|$)", "", line)
    # networkx ends each link with its attributes: "{}" if there are none.
    line = line.rstrip().removesuffix("{}")
    if ";" in line:  # then a comma is the decimal mark
        line = line.replace(",", ".")
    return re.findall(r'[^\s,;"]+', line)


def _number(field: str, line: int) -> float:
    try:
        return float(Fraction(field) if "/" in field else field)
    except (ValueError, ArithmeticError):
        raise InputError(
            f"line {line} has {field[:30]!r}, which is no number: {_FORMS}, "
            "and start comments with '# '."
        ) from None


def _from_edges(table: Table) -> csr_array:
    if table[:3].tolist() in ([[0, 1], [1, 0]], [[1, 0], [0, 1]]):
        raise InputError(
            "could be a 2×2 matrix that never averages, or one link written twice: "
            "for two linked workers, write the one line '0 1'."
        )
    named = np.unique(table)
    if (gaps := np.flatnonzero(named != np.arange(len(named)))).size:
        fault = f"names worker {named[0]:.0f}" if named[0] < 0 else f"leaves out worker {gaps[0]}"
        raise InputError(f"the edge list {fault}: number the workers from 0, and link each one.")
    return graphs.metropolis(table.astype(np.int64), len(named))


def _from_matrix(table: Table) -> csr_array:
    _check_matrix(table)
    # Rounding that is left in would scale the workers' average in every round.
    table = (table + table.T) / 2
    table /= max(table.sum(axis=1).max(), 1)
    table[np.diag_indices_from(table)] += (1 - table.sum(axis=1)).clip(min=0)
    return csr_array(table)


def _check_matrix(table: Table) -> None:
    rows, columns = table.shape
    if rows != columns:
        raise InputError(f"has {rows} rows of {columns} numbers: {_FORMS}.")
    i, j = divmod(table.argmin(), columns)
    if table[i, j] < 0:
        raise InputError(f"W[{i}, {j}] is {table[i, j]:g}: use weights of 0 or more.")
    i, j = divmod((table - table.T).argmax(), columns)
    if table[i, j] - table[j, i] > _ROUNDING:
        raise InputError(
            f"W[{i}, {j}] is {table[i, j]:g} but W[{j}, {i}] is {table[j, i]:g}: "
            "make the matrix symmetric, or give an edge list with two worker numbers a line."
        )
    sums = table.sum(axis=1)
    i = abs(sums - 1).argmax()
    if abs(sums[i] - 1) > _ROUNDING:
        raise InputError(
            f"row {i} of W sums to {sums[i]:g}: make each row sum to 1 (fractions such as 1/3 "
            "are read), or give an edge list and get Metropolis weights."
        )


def _check_connected(matrix: csr_array) -> None:
    count, parts = connected_components(matrix, directed=False)
    if count > 1:
        raise InputError(
            f"no path joins workers 0 and {(parts != parts[0]).argmax()}, so λ = 1 and they "
            f"would never agree: link the graph's {count} parts."
        )
