"""Reading tables of every format, and finding their label, group, site and feature columns.

Importing this module loads pyarrow, so `read_files` does that only for a table.
"""

import re
import zipfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distsgda.config.schema import DataConfig, listed
from distsgda.data.cells import Frame, categories_of, parse, unique_names
from distsgda.data.checks import first_few, quote, require_room
from distsgda.data.headers import HEAD_ROWS, Head, label_places, without_blank_rows
from distsgda.data.labels import MISSING, USUAL_LABELS, Categories, canonical
from distsgda.data.read_csv import read_csv, read_text
from distsgda.data.source import FileContents
from distsgda.errors import InputError

_INDEX = "Unnamed: 0"
"""The nameless first column in which pandas and R write row names."""


def read_frame(path: Path, kind: str, data: DataConfig) -> Frame:
    """The columns of a table in one of the formats that `data.format` names."""
    readers = {"parquet": _read_parquet, "xlsx": _read_workbook, "arff": _read_arff}
    return readers[kind](path, data) if kind in readers else read_csv(path, kind, data)


def contents_of(
    frame: Frame, data: DataConfig, training: bool, labels: Categories | None = None
) -> FileContents:
    """A table's cells and labels. A test table may lack the columns that settings name.

    With `labels`, the table has no column of them.
    """
    label = [] if labels else [_label_column(frame, data)]
    keys = ("group", "site", "drop", "categorical")
    roles = {key: _named(frame, data, key, training) for key in keys}
    nominal = frame.nominal.union(roles.pop("categorical"))
    taken = {*label, *(name for names in roles.values() for name in names)}
    names = _named(frame, data, "features")
    if clash := taken.intersection(names):
        raise InputError(f"The column {min(clash)!r} has another use. Take it off data.features.")
    remarks = list(frame.remarks)
    remarks += ["row names left out"] * (_INDEX in frame.columns.keys() - taken and not names)
    names = names or [name for name in frame.columns if name not in taken and name != _INDEX]

    cells, decimal, on_numbers = parse(frame, names, data.decimal, listed(data.missing))
    remarks += on_numbers
    labels = labels or categories_of(frame.columns[label[0]], decimal)
    unlabelled = labels.among(MISSING.union(map(canonical, listed(data.missing))) if label else ())
    if unlabelled.all():
        raise InputError(f"The column {label[0]!r} of {frame.name} is empty. Check data.label.")
    if count := int(unlabelled.sum()):
        remarks.append(f"{count:,} row{'s' * (count > 1)} without a label left out")
    groups, sites = (_ids(frame, roles[key], key, decimal, unlabelled) for key in ("group", "site"))
    cells = {
        name: replace(column.without(unlabelled), is_nominal=name in nominal)
        for name, column in cells.items()
    }
    return FileContents(
        frame.name,
        np.empty((len(unlabelled), 0)),
        labels.only(~unlabelled),
        groups=groups,
        sites=sites,
        subset=np.flatnonzero(~unlabelled) if count else None,
        cells=cells,
        decimal=decimal,
        remarks=tuple(remarks),
    )


def _named(frame: Frame, data: DataConfig, key: str, needed: bool = True) -> list[str]:
    """The columns that a setting names. Letter case counts only where it tells two apart."""
    exact = frame.aliases | {name: name for name in frame.columns}
    known = {alias.casefold(): name for alias, name in exact.items()} | exact
    names = []
    for wanted in (str(name).strip() for name in listed(getattr(data, key))):
        if (name := known.get(wanted, known.get(wanted.casefold()))) is not None:
            names.append(name)
        elif needed:
            raise InputError(f"{frame.name} has no column {wanted!r}. {_choose_from(frame, key)}")
    if len(names) > 1 and key in ("label", "group", "site"):
        raise InputError(f"data.{key} takes one column, not {len(names)}.")
    return list(dict.fromkeys(names))


def _label_column(frame: Frame, data: DataConfig) -> str:
    names = _named(frame, data, "label")
    names = names or [name for name in frame.columns if name.casefold() in USUAL_LABELS]
    names = names or listed(frame.label)
    if len(names) != 1:
        raise InputError(
            f"It is unclear where {frame.name} has its labels. {_choose_from(frame, 'label')}"
        )
    return names[0]


def _choose_from(frame: Frame, key: str) -> str:
    *others, last = map(quote, frame.columns)
    return (
        f"Set data.{key} to one of {first_few(others)}{' or ' * bool(others)}{last}. If these are "
        "not its column names, set data.header, data.skip_rows or data.encoding."
    )


def _ids(
    frame: Frame, names: list[str], key: str, decimal: str | None, unused: Any
) -> Categories | None:
    if not names:
        return None
    ids = categories_of(frame.columns[names[0]], decimal)
    # Among words, NA may be a name, such as that of North America.
    is_numbered = all(value in MISSING for value in ids.values if isinstance(value, str))
    if (missing := ids.among(MISSING if is_numbered else [""]) & ~unused).any():
        raise InputError(
            f"{frame.name}, data row {missing.argmax() + 1}: the {key} column {names[0]!r} is "
            "empty. Fill it in or remove the row."
        )
    return ids.only(~unused)


def _frame(path: Path, table: pa.Table) -> Frame:
    table = without_blank_rows(table)
    if not table.num_rows:
        raise InputError(f"{path} has no rows. Check the file.")
    return Frame(str(path), dict(zip(unique_names(table.column_names), table.columns, strict=True)))


def _text_table(rows: list[Any], names: list[str]) -> pa.Table:
    columns = zip(*rows, strict=True) if rows else [()] * len(names)
    return pa.table([pa.array(map(_text, column), pa.string()) for column in columns], names)


def _text(cell: Any) -> str:
    """A typed cell as text. An exponent keeps 1.125 from reading as 1,125."""
    if isinstance(cell, float):
        return str(int(cell)) if cell.is_integer() else f"{cell:.17e}"
    return "" if cell is None else str(cell)


def _read_arff(path: Path, data: DataConfig) -> Frame:
    import arff

    # The library knows no dates, and they are left out as text in any case.
    date = r"""(?im)^(\s*@attribute\s+(?:'[^']*'|"[^"]*"|\S+)\s+)date\b.*"""
    text = re.sub(r"\r\n?", "\n", read_text(path, data))
    try:
        content = arff.loads(re.sub(date, r"\1string", text))
    except arff.ArffException as error:
        raise ValueError(error) from None
    names = unique_names(name for name, _ in content["attributes"])
    kinds = dict(zip(names, (kind for _, kind in content["attributes"]), strict=True))
    # Two numbers, such as {0,1}, say as much in one feature.
    nominal = {name for name, kind in kinds.items() if isinstance(kind, list) and len(kind) > 2}
    frame = _frame(path, _text_table(content["data"], names))
    return replace(frame, nominal=frozenset(nominal), label=names[-1])


def _read_workbook(path: Path, data: DataConfig) -> Frame:
    """The sheet that `data.sheet` names, or else the only one that has the label's column."""
    import python_calamine

    require_workbook_room(path, data)
    try:
        with python_calamine.CalamineWorkbook.from_path(path) as book:
            wanted = [name for name in book.sheet_names if data.sheet in (None, name)]
            opened = (book.get_sheet_by_name(name, load_merged_cells=False) for name in wanted)
            sheets = {sheet.name: sheet.to_python()[data.skip_rows :] for sheet in opened}
            choices = first_few(map(quote, book.sheet_names))
    except python_calamine.CalamineError as error:
        raise ValueError(error) from None
    heads = {n: [[*map(_text, row)] for row in rows[:HEAD_ROWS]] for n, rows in sheets.items()}
    filled = [name for name in heads if heads[name]]
    labelled = [n for n in filled if any(label_places(row, data, len(row)) for row in heads[n])]
    if len(found := labelled or filled) > 1 or not wanted:
        raise InputError(f"{path} has the sheets {choices}. Set data.sheet to one of them.")
    name = (found or wanted)[0]
    head = Head.of(heads[name], data, str(path))
    table = _text_table(sheets[name][head.start :], [str(place) for place in range(head.width)])
    frame = head.frame(table, str(path))
    return replace(frame, remarks=(f"sheet {name}",) * (len(filled) > 1) + frame.remarks)


def require_workbook_room(path: Path, data: DataConfig) -> None:
    """Refuse a workbook that is too large. One far-off cell makes all those before it take room."""
    cells, size = 0, path.stat().st_size
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
            for member in archive.infolist():
                with archive.open(member) as file:
                    corner = re.search(rb'<dimension ref="\w+:([A-Z]+)(\d+)', file.read(4096))
                if corner:
                    width = sum((c - 64) * 26**i for i, c in enumerate(reversed(corner[1])))
                    cells += width * int(corner[2])
    require_room(path, 4 * cells, data, 3 * size)


def _read_parquet(path: Path, data: DataConfig) -> Frame:
    import pyarrow.parquet

    with pyarrow.parquet.ParquetFile(path) as file:
        _require_parquet_room(path, file.metadata, data)
        table = file.read()
    # The file says which columns were pandas' index. They count only where a setting names them.
    index = (table.schema.pandas_metadata or {}).get("index_columns", [])
    settings = (data.label, data.features, data.drop, data.group, data.site)
    named = [str(name).casefold() for setting in settings for name in listed(setting)]
    unnamed = [
        name for name in table.column_names if name in index and name.casefold() not in named
    ]
    return _frame(path, table.drop_columns(unnamed))


def _require_parquet_room(path: Path, metadata: Any, data: DataConfig) -> None:
    """Refuse a file that is too large. Repeated text is sized from its dictionary."""
    import pyarrow.parquet

    groups = map(metadata.row_group, range(metadata.num_row_groups))
    chunks = [group.column(place) for group in groups for place in range(group.num_columns)]
    values = sum(chunk.num_values for chunk in chunks)
    size = sum(chunk.total_uncompressed_size for chunk in chunks)
    leaves = [metadata.schema.column(place) for place in range(metadata.num_columns)]
    size += metadata.num_rows * sum(max(0, leaf.length) for leaf in leaves)
    require_room(path, values, data, size)
    texts = [leaf.path for leaf in leaves if leaf.physical_type == "BYTE_ARRAY"]
    with pyarrow.parquet.ParquetFile(path, read_dictionary=texts) as file:
        for column in file.read(texts).columns if texts else []:
            for part in column.chunks if pa.types.is_dictionary(column.type) else []:
                size += pc.sum(pc.binary_length(part.dictionary).take(part.indices)).as_py() or 0
    require_room(path, values, data, 2 * size)
