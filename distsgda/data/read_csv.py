"""Reading text with delimiters: CleverCSV finds the delimiter, and Arrow splits the lines."""

import csv
import itertools
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa

from distsgda.config.schema import DataConfig
from distsgda.data.cells import Frame, is_number
from distsgda.data.checks import open_bytes, quote, require_text_room
from distsgda.data.headers import HEAD_ROWS, MOST_NOTES, Head, without_blank_rows
from distsgda.data.text import decode, find_delimiter
from distsgda.errors import InputError

_DELIMITERS = {"comma": ",", "semicolon": ";", "tab": "\t", "pipe": "|", "space": " "}
_MOST_HEAD_CELLS = 2**16


def read_text(path: Path, data: DataConfig) -> str:
    """A text file's content, less the lines that `data.skip_rows` counts."""
    require_text_room(path, data)
    with open_bytes(path) as file:
        content = file.read()
    text = (
        content.decode(data.encoding).removeprefix("\ufeff") if data.encoding else decode(content)
    )
    # Exports of fixed width pad their cells with NULs.
    return _after_lines(text, data.skip_rows).replace("\0", "")


def read_csv(path: Path, kind: str, data: DataConfig) -> Frame:
    """The table in a text file with delimiters."""
    text, word = read_text(path, data), data.delimiter
    if hint := re.match(r'"?sep=(.)"?[,;\t]*\s', text, re.IGNORECASE):
        text = _after_lines(text, 1)
    word = word or _word(hint[1] if hint else find_delimiter(text))
    word = word or ("tab" if kind == "tsv" else "comma")
    delimiter = _DELIMITERS[word]
    if word == "space":  # Columns may be aligned.
        text = text.replace("\xa0", " ")
        text = re.sub(r'("[^"\n]*")|(?<![^\r\n])[ \t]+|[ \t]+(?![^\r\n])|( )[ \t]+', r"\1\2", text)
        text = text.removeprefix("# ")  # As NumPy writes a header.
    elif f'{delimiter} "' in text:  # Arrow takes a quote only at the very start of a field.
        text = re.sub(rf'("[^"]*")|(\{delimiter}) +(?=")', r"\1\2", text)

    reader = csv.reader(_lines(text), delimiter=delimiter)
    rows, line_ends = [], [0]
    try:
        for row in itertools.islice(reader, HEAD_ROWS):
            rows.append(row)
            line_ends.append(reader.line_num)
            if len(rows) > 20 and len(rows) * len(row) > _MOST_HEAD_CELLS:
                break
    except csv.Error as error:
        raise ValueError(error) from None
    head = Head.of(rows, data, str(path))
    if head.width < 2:
        raise InputError(
            f"{path} has one column, {quote(next(filter(any, rows))[0])}. Set data.delimiter, "
            "or data.format for another kind of file."
        )
    content = _after_lines(text, line_ends[head.start]).encode()
    del text, reader
    table, odd = _split(content, delimiter, head.width, path)
    frame = head.frame(table, str(path), len(odd))
    count = len(next(iter(frame.columns.values())))
    for rows_before, line in odd:
        is_below = without_blank_rows(table.slice(0, rows_before)).num_rows >= count
        # An open quote swallows the lines after it, and a number starts a row that was cut off.
        if not is_below or "\n" in line.text or is_number(line.text.split(delimiter)[0]):
            raise _odd_line_error(path, line)
    if word == "comma":
        return replace(frame, decimal="point")
    return replace(frame, remarks=(f"{word}s between fields", *frame.remarks))


def _lines(text: str) -> Iterator[str]:
    return (line[0] for line in re.finditer(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+", text))


def _after_lines(text: str, count: int) -> str:
    return text[sum(map(len, itertools.islice(_lines(text), count))) :]


def _word(delimiter: str | None) -> str | None:
    return next((word for word, mark in _DELIMITERS.items() if mark == delimiter), None)


def _split(content: bytes, delimiter: str, width: int, path: Path) -> tuple[pa.Table, list[Any]]:
    """The cells as text, and each line of another width with the number of rows before it."""
    import pyarrow.csv

    names = [str(place) for place in range(width)]
    skipped, odd = 0, list[tuple[int, Any]]()

    def on_odd_line(line: Any) -> str:
        nonlocal skipped
        skipped += 1
        if line.text.strip(delimiter + " \t\x1a") and not line.text.startswith("#"):
            odd.append((line.number - skipped, line))
        return "skip" if len(odd) <= MOST_NOTES else "error"

    # Arrow gets no threads, since all the ranks of a host read at once.
    read = pyarrow.csv.ReadOptions(use_threads=False, block_size=2**22, column_names=names)
    parse = pyarrow.csv.ParseOptions(
        delimiter=delimiter, newlines_in_values=True, invalid_row_handler=on_odd_line
    )
    convert = pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()))
    try:
        return pyarrow.csv.read_csv(pa.BufferReader(content or b"\n"), read, parse, convert), odd
    except pa.ArrowInvalid:
        if len(odd) > MOST_NOTES:
            raise _odd_line_error(path, odd[0][1]) from None
        raise


def _odd_line_error(path: Path, line: Any) -> InputError:
    return InputError(
        f"{path}: the line {quote(line.text)} has {line.actual_columns} fields, and most others "
        f"have {line.expected_columns}. Mend or remove the line, or set data.delimiter."
    )
