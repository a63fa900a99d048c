"""Reading CSV, TSV and Parquet files, and finding their label, group, site and feature columns.

Importing this module loads pyarrow, so `read_files` does that only for such a file.
"""

import re
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from distsgda.config.schema import DataConfig, listed
from distsgda.data.checks import first_few, open_bytes, quote, require_room, require_text_room
from distsgda.data.labels import MISSING, NUMBER, Categories, canonical
from distsgda.data.source import FileContents
from distsgda.errors import InputError

Frame = dict[str, pa.ChunkedArray]

_USUAL_LABELS = ("label", "target", "class", "y")
# What pandas and R call the index that they write beside the data.
_INDEX_NAMES = ("", "Unnamed: 0")
_SHORTEST_COUNTER = 8
_SHORTEST_ID = 50
_DELIMITERS = {"comma": ",", "semicolon": ";", "tab": "\t", "pipe": "|", "space": " "}
_TITLE = "If a title stands above the header, set data.skip_rows to the number of lines before it."


def read_table(path: Path, kind: str, data: DataConfig, training: bool) -> FileContents:
    """A table's contents. A test file may lack the group, site and dropped columns."""
    frame = _read_frame(path, kind, data)
    label = _label_column(frame, path, data)
    roles = {key: _named(frame, path, data, key, training) for key in ("group", "site", "drop")}
    taken = {label, *(name for names in roles.values() for name in names)}
    names = _named(frame, path, data, "features")
    if clash := taken.intersection(names):
        raise InputError(f"The column {min(clash)!r} has another use. Take it off data.features.")
    names = names or [name for name in frame if name not in taken and name not in _INDEX_NAMES]

    features = np.empty((len(frame[label]), len(names)))
    for place, name in enumerate(names):
        features[:, place] = values = _numbers(frame.pop(name), name, path, data)
        if training and data.features is None:
            _check_not_a_counter(values, name, path)
    groups, sites = (_ids(frame, roles[key], path, key) for key in ("group", "site"))
    return FileContents(str(path), features, _categories(frame[label]), names, groups, sites)


def count_sites(path: Path, kind: str, data: DataConfig) -> int | None:
    """The number of values in the `data.site` column."""
    frame = _read_frame(path, kind, data)
    sites = _ids(frame, _named(frame, path, data, "site"), path, "site")
    return len(sites.values) if sites else None


def _named(frame: Frame, path: Path, data: DataConfig, key: str, needed: bool = True) -> list[str]:
    """The columns that a setting names. Letter case counts only where it tells two apart."""
    known = {name.casefold(): name for name in frame} | {name: name for name in frame}
    names = []
    for wanted in (str(name).strip() for name in listed(getattr(data, key))):
        if (name := known.get(wanted, known.get(wanted.casefold()))) is not None:
            names.append(name)
        elif needed:
            raise InputError(f"{path} has no column {wanted!r}. {_choose_from(frame, key)}")
    if len(names) > 1 and key not in ("drop", "features"):
        raise InputError(f"data.{key} takes one column, not {len(names)}.")
    return list(dict.fromkeys(names))


def _label_column(frame: Frame, path: Path, data: DataConfig) -> str:
    names = _named(frame, path, data, "label")
    names = names or [name for name in frame if name.casefold() in _USUAL_LABELS]
    if len(names) != 1:
        raise InputError(
            f"It is unclear where {path} has its labels. {_choose_from(frame, 'label')}"
        )
    return names[0]


def _choose_from(frame: Frame, key: str) -> str:
    return (
        f"Set data.{key} to one of {first_few(map(quote, frame))}. If these are not the column "
        "names, set data.skip_rows or data.header=false."
    )


def _categories(column: pa.ChunkedArray) -> Categories:
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    spellings = column.unique()
    return Categories.spelled(spellings.to_pylist(), pc.index_in(column, spellings).to_numpy())


def _ids(frame: Frame, names: list[str], path: Path, key: str) -> Categories | None:
    if not names:
        return None
    ids = _categories(frame[names[0]])
    if (missing := ids.among([""])).any():
        raise InputError(
            f"{path}, data row {missing.argmax() + 1}: the {key} column {names[0]!r} is empty. "
            "Fill it in or remove the row."
        )
    return ids


def _numbers(column: pa.ChunkedArray, name: str, path: Path, data: DataConfig) -> Any:
    """A column as floats. Empty cells are NaN, which is refused later as in every format."""
    kinds = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_boolean)
    if any(is_kind(column.type) for is_kind in (*kinds, pa.types.is_null)):
        return column.cast(pa.float64(), safe=False).to_numpy()
    remedy = "Write it as plain numbers, or add it to data.drop."
    pattern = NUMBER.pattern.replace(r"\.", ",") if data.decimal == "comma" else NUMBER.pattern
    row = -1
    if _is_text(column):
        row = pc.index(pc.match_substring_regex(column, f"(?i)^ *{pattern} *$"), False).as_py()
    if row < 0:
        raise InputError(f"{path}: the column {name!r} holds {column.type}, not numbers. {remedy}")
    cell = column[row].as_py()
    if canonical(cell) in MISSING:
        remedy = "Fill it in, remove the row, or add the column to data.drop."
    elif {",", "."} & set(cell) and NUMBER.fullmatch(re.sub(r"[\s,.]", "", cell)):
        remedy = "Set data.decimal to comma or point, and remove any thousands separators."
    raise InputError(
        f"{path}, data row {row + 1}: the column {name!r} holds the text {quote(cell)}. {remedy}"
    )


def _check_not_a_counter(values: Any, name: str, path: Path) -> None:
    """Refuse row numbers as a feature: in a file sorted by label, they would predict it."""
    steps = np.diff(values)
    counts = len(values) >= _SHORTEST_COUNTER and (steps == 1).all()
    skips = len(values) >= _SHORTEST_ID and (steps >= 1).all() and (steps % 1 == 0).all()
    if counts or skips:
        raise InputError(
            f"The column {name!r} of {path} only counts the rows, as an id does. Add it to "
            "data.drop, or list it in data.features if it is a feature."
        )


def _read_frame(path: Path, kind: str, data: DataConfig) -> Frame:
    """The columns by name, without blank rows and without blank columns that have no name."""
    table = _read_parquet(path, data) if kind == "parquet" else _read_text(path, kind, data)
    blank = np.ones(table.num_rows, bool)
    for column in table.columns:
        if blank.any():
            blank &= _is_blank(column)
    if blank.all():
        raise InputError(f"{path} has no rows below its header. Check the file.")
    table = table.filter(~blank) if blank.any() else table

    pairs = [
        (name.strip(), column)
        for name, column in zip(table.column_names, table.columns, strict=True)
        if name.strip() or not _is_blank(column).all()
    ]
    names = [name for name, _ in pairs]
    if "" in names[1:]:
        raise InputError(f"{path} has a column without a name. {_TITLE} Otherwise name it.")
    if kind != "parquet" and _is_data(names):
        raise InputError(
            f"The first line of {path} holds numbers, not column names. Set data.header=false; "
            "the columns are then called 0, 1, 2, …"
        )
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(f"{path} has two columns called {quote(repeated[0])}. Rename one.")
    return dict(pairs)


def _is_text(column: pa.ChunkedArray) -> bool:
    return bool(pa.types.is_string(column.type) or pa.types.is_large_string(column.type))


def _is_blank(column: pa.ChunkedArray) -> NDArray[np.bool_]:
    import pyarrow.compute as pc

    blank = pc.equal(pc.utf8_trim_whitespace(column), "") if _is_text(column) else column.is_null()
    return np.asarray(blank.fill_null(True))


def _is_data(names: list[str]) -> bool:
    """Whether a header is a row of data. Rising numbers (years, wavelengths) count as names."""
    numbers = [value for value in map(canonical, names) if not isinstance(value, str)]
    return 2 * len(numbers) >= len(names) and numbers != sorted(set(numbers))


def _read_parquet(path: Path, data: DataConfig) -> pa.Table:
    import pyarrow.parquet

    with pyarrow.parquet.ParquetFile(path) as file:
        _require_parquet_room(path, file.metadata, data)
        table = file.read()
    # The file says which columns were pandas' index. They count only where a setting names them.
    index = (table.schema.pandas_metadata or {}).get("index_columns", [])
    settings = (data.label, data.features, data.drop, data.group, data.site)
    named = [str(name).casefold() for setting in settings for name in listed(setting)]
    return table.drop_columns(
        [n for n in table.column_names if n in index and n.casefold() not in named]
    )


def _require_parquet_room(path: Path, metadata: Any, data: DataConfig) -> None:
    """Refuse a file that is too large. Repeated text is sized from its dictionary."""
    import pyarrow.compute as pc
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


def _read_text(path: Path, kind: str, data: DataConfig) -> pa.Table:
    from pyarrow import csv

    require_text_room(path, data)
    delimiter = _DELIMITERS[data.delimiter or ("tab" if kind == "tsv" else "comma")]
    ragged = []

    def on_ragged(row: Any) -> str:
        if not row.text.strip(delimiter + " \t"):
            return "skip"
        ragged.append(row)
        return "error"

    # Arrow rounds every decimal correctly, which pandas' quick parser does not.
    # It gets no threads, since all the ranks of a host read at once.
    read = csv.ReadOptions(
        use_threads=False,
        block_size=2**22,
        skip_rows=data.skip_rows,
        autogenerate_column_names=not data.header,
        encoding=data.encoding,
    )
    parse = csv.ParseOptions(
        delimiter=delimiter, newlines_in_values=True, invalid_row_handler=on_ragged
    )
    convert = csv.ConvertOptions(decimal_point="," if data.decimal == "comma" else ".")
    convert.null_values = [*convert.null_values, " "]
    try:
        with open_bytes(path) as file:
            table = csv.read_csv(file, read, parse, convert)
    except pa.ArrowInvalid:
        if not ragged:
            raise
        row = ragged[0]
        raise InputError(
            f"{path}: the line {quote(row.text)} has {row.actual_columns} fields, and the first "
            f"line {row.expected_columns}. {_advice(row.text, delimiter)}"
        ) from None
    if table.num_columns == 1:
        header = table.column_names[0]
        raise InputError(f"{path} has one column, {quote(header)}. {_advice(header, delimiter)}")
    return table if data.header else table.rename_columns(list(map(str, range(table.num_columns))))


def _advice(line: str, delimiter: str) -> str:
    for word in ("tab", "semicolon", "pipe"):
        if _DELIMITERS[word] in line and _DELIMITERS[word] != delimiter:
            decimal = " and data.decimal=comma" if "," in line else ""
            return f"Set data.delimiter={word}{decimal}."
    return f"{_TITLE} Otherwise mend the line, or set data.delimiter."
