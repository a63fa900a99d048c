"""A run's tables: `metrics.csv` and `aggregate.csv`, which grow, and the contributions."""

import csv
import io
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from pyarrow.csv import WriteOptions, write_csv
from safetensors.numpy import load_file

from distsgda.runs.files import replacing, write_tensors

METRICS, AGGREGATE = "metrics.csv", "aggregate.csv"
CONTRIBUTIONS = "contributions.safetensors"
ROWS_AT_ONCE = 2048


def start_tables(folder: Path, names: Sequence[str]) -> None:
    """Create metrics.csv and aggregate.csv with their headers."""
    (folder / METRICS).write_bytes(_lines([["round", "replicate", *names]]))
    header = ["round", "metric", "mean", "low", "high", "replicates", "diverged"]
    (folder / AGGREGATE).write_bytes(_lines([header]))


def add_columns(folder: Path, names: Sequence[str]) -> None:
    """Give `metrics.csv` more columns, which are empty in the rows that it has."""
    with (
        replacing(folder / METRICS) as partial,
        (folder / METRICS).open("rb") as old,
        partial.open("wb") as new,
    ):
        new.write(next(old)[:-1] + b"," + _lines([names]))
        new.writelines(line[:-1] + b"," * len(names) + b"\n" for line in old)


def append_metrics(
    folder: Path,
    names: Sequence[str],
    rounds: range,
    series: Mapping[str, NDArray[np.float64]],
    threads: int,
) -> None:
    """Append to `metrics.csv`. A series is [rounds, replicates], or [replicates] for the last.

    Arrow formats floats several times quicker than Python does, and as exactly.
    """
    replicates = next(iter(series.values())).shape[1]
    count = len(rounds) * replicates
    columns = [
        _column(np.repeat(np.arange(rounds.start, rounds.stop), replicates), count),
        _column(np.tile(np.arange(replicates), len(rounds)), count),
        *(_column(series.get(name, np.empty(0)).ravel(), count) for name in names),
    ]
    table = pa.RecordBatch.from_arrays(columns, ["round", "replicate", *names])
    pieces = [table.slice(first, ROWS_AT_ONCE) for first in range(0, count, ROWS_AT_ONCE)]
    with (folder / METRICS).open("ab") as file, ThreadPoolExecutor(threads) as pool:
        file.writelines((pool.map if pieces[1:] else map)(_formatted, pieces))


def append_aggregate(
    folder: Path,
    round: int,
    estimates: Mapping[str, Sequence[float]],
    replicates: int,
    diverged: int,
) -> None:
    """Add one round's means and intervals to aggregate.csv."""
    rows = (
        [round, name, mean, *("" if math.isnan(end) else end for end in ends), replicates, diverged]
        for name, (mean, *ends) in estimates.items()
    )
    with (folder / AGGREGATE).open("ab") as file:
        file.write(_lines(rows))


def drop_intervals(folder: Path, round: int, metrics: Collection[str]) -> None:
    """Empty the intervals that these metrics' finite means have in one round of `aggregate.csv`."""
    with replacing(folder / AGGREGATE) as partial:
        rows = list(csv.reader((folder / AGGREGATE).read_text("utf-8").splitlines()))
        for row in rows:
            if row[0] == str(round) and row[1] in metrics and math.isfinite(float(row[2])):
                row[3:5] = "", ""
        partial.write_bytes(_lines(rows))


def write_contributions(folder: Path, tables: Mapping[str, NDArray[np.float64]]) -> None:
    """Store the last round's packed `Contributions`, from which a study pairs its settings."""
    with replacing(folder / CONTRIBUTIONS) as partial:
        write_tensors(partial, {k: torch.from_numpy(v).contiguous() for k, v in tables.items()})


def read_contributions(folder: Path) -> dict[str, NDArray[np.float64]]:
    """What `write_contributions` stored, or nothing. `RunFolder.contributions` checks it."""
    return load_file(folder / CONTRIBUTIONS) if (folder / CONTRIBUTIONS).is_file() else {}


def _formatted(table: pa.RecordBatch) -> pa.Buffer:
    text = pa.BufferOutputStream()
    write_csv(table, text, WriteOptions(include_header=False, batch_size=ROWS_AT_ONCE))
    return text.getvalue()


def _column(values: NDArray[Any], count: int) -> pa.Array:
    """`values` at the end of a column of `count` cells. `pa.array` would import pandas."""
    kind = pa.from_numpy_dtype(values.dtype)
    filled = pa.Array.from_buffers(kind, len(values), [None, pa.py_buffer(values)])
    return (
        filled
        if len(values) == count
        else pa.concat_arrays([pa.nulls(count - len(values), kind), filled])
    )


def _lines(rows: Iterable[Sequence[Any]]) -> bytes:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    return text.getvalue().encode()
