"""Loading data, partitioning it into the workers' shards (S), and making the neighbouring data S′.

`load` reads a `Source`, and `make_shards` turns that into the `Shards` of one process.

    loading         picks the reader for the settings, and splits files with `holding_out`
    read_files      finds files, and reads LIBSVM and npz; `read_leaf` reads LEAF's JSON
    read_tables     reads tables, with `read_csv`, `headers` and `cells`
    choose_columns  which columns are numbers, categories or no features, as an `encoding`
    named           digits, w5a, MNIST and Adult, fetched by `downloads`
    from_files      a `Source` from what those read, with `labels` and `normalization`
    from_frames     takes DataFrames the way of tables
    from_python     a `Source` from tensors, DataFrames and Datasets, through `python_objects`
    datasets        reads a Dataset's items under seeds; `prefetching` reads them in training
    synthetic       a `Source` from a problem's own random draws
    partitions      which rows go to which worker, and which may replace one
    sharding        makes S and S′, and keeps this process's part as tensors

The types are in `source`, `shards`, `rows` and `facts`, and shared input checks in `checks`.
"""

from distsgda.data.facts import DataFacts
from distsgda.data.loading import count_workers, load
from distsgda.data.normalization import prepare
from distsgda.data.sharding import make_shards
from distsgda.data.shards import Shards
from distsgda.data.source import Source, SourceNotes, Supplied

__all__ = [
    "DataFacts",
    "Shards",
    "Source",
    "SourceNotes",
    "Supplied",
    "count_workers",
    "load",
    "make_shards",
    "prepare",
]
