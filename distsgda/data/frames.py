"""CSV, TSV and Parquet files as named columns, or the setting that would make them readable."""

from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from distsgda.config.schema import DataConfig, listed
from distsgda.data.formats import open_bytes, require_room, require_text_room
from distsgda.data.labels import canonical
from distsgda.data.messages import quote
from distsgda.errors import InputError

Frame = dict[str, pa.ChunkedArray]

_DELIMITERS = {"comma": ",", "semicolon": ";", "tab": "\t", "pipe": "|", "space": " "}
_TITLE = "If a title stands above the header, set data.skip_rows to the number of lines before it."


def read_frame(path: Path, kind: str, data: DataConfig) -> Frame:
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


def is_text(column: pa.ChunkedArray) -> bool:
    return bool(pa.types.is_string(column.type) or pa.types.is_large_string(column.type))


def _is_blank(column: pa.ChunkedArray) -> NDArray[np.bool_]:
    import pyarrow.compute as pc

    blank = pc.equal(pc.utf8_trim_whitespace(column), "") if is_text(column) else column.is_null()
    return np.asarray(blank.fill_null(True))


def _is_data(names: list[str]) -> bool:
    """Numbers make a header only if they rise, as positions, years and wavelengths do."""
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
    """Text is stored once however often it repeats, so its size shows only in its dictionary."""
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
