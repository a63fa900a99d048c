"""Data that is too large is refused before it is allocated, and sparse rows stay small."""

import bz2
import gzip
import io
import tracemalloc
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
import scipy.sparse
import torch
from data_helpers import from_file, load_shards, settings
from torch.utils.data import Dataset

from distsgda._torch import pytree
from distsgda.data import Supplied
from distsgda.data.rows import blocks
from distsgda.errors import InputError

TOO_LARGE = "needs about .* GB"


def packed(packing, block, head=b""):
    return lambda: packing.compress(head + b"a,b,label\n") + 200 * packing.compress(block)


def plain():
    return b"a,b,label\n" + (b"0." + b"1" * 500 + b",1,0\n") * 5000 + b"1,2,0\n3,4,1\n" * 10**6


def npz_header():
    header, archive = io.BytesIO(), io.BytesIO()
    form = {"descr": "<f8", "fortran_order": False, "shape": (10**3, 10**9)}
    np.lib.format.write_array_header_1_0(header, form)
    with zipfile.ZipFile(archive, "w") as file:
        file.writestr("X.npy", header.getvalue())
    return archive.getvalue()


def parquet(column):
    def content():
        file, values = io.BytesIO(), column()
        table = pa.table({"a": values, "label": np.arange(len(values)) % 2})
        pyarrow.parquet.write_table(table, file, store_schema=False)
        return file.getvalue()

    return content


def repeated_text():
    return pa.DictionaryArray.from_arrays(np.zeros(2000, np.int32), ["x" * 10**5])


def long_lists():
    return pa.FixedSizeListArray.from_arrays(np.zeros(4 * 10**6, np.int8), 10**6)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("rows.csv.bz2", packed(bz2, b"1,2,0\n3,4,1\n" * 10**4)),
        ("rows.csv.gz", packed(gzip, b"1,2,0\n" * 10**5, np.random.default_rng(0).bytes(10**6))),
        ("empty_cells.csv.gz", packed(gzip, b"," * 10**5)),
        ("one_cell.csv.gz", packed(gzip, b"1" * 10**6)),
        ("rows.svm.gz", packed(gzip, b"1 1:1\n" * 10**5)),
        ("thin_start.csv", plain),
        ("header.npz", npz_header),
        ("text.parquet", parquet(repeated_text)),
        ("lists.parquet", parquet(long_lists)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_is_judged_by_all_that_it_unpacks_to(tmp_path, name, content):
    path = tmp_path / name
    path.write_bytes(content())
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=f"Reading .*{name} {TOO_LARGE}"):
            from_file(path, max_gb=0.1)
        assert tracemalloc.get_traced_memory()[1] < 3e7
    finally:
        tracemalloc.stop()


class Huge(Dataset):
    def __len__(self):
        return 10**12

    def __getitem__(self, row):
        assert row == 0
        return torch.ones(10**5), 0


def wide(width, rows=40):
    return scipy.sparse.eye_array(rows, width, format="csr")


def draw(rng, worker, count):
    return rng.normal(size=(count, 2))


@pytest.mark.parametrize(
    ("given", "data", "others"),
    [
        ({"data": Huge()}, {}, {"samples_per_worker": 5}),
        ({"data": np.ones((9, 2)), "test_data": Huge()}, {}, {}),
        ({"data": np.broadcast_to(1.0, (10**12, 2))}, {}, {}),
        ({"data": wide(10**12)}, {}, {}),
        ({"data": wide(10**6, 1000)}, {"sparse": False}, {}),
        ({"data": np.ones((9, 2))}, {}, {"datasets": 10**7, "samples_per_worker": 1}),
        ({"shards": [np.ones((10**4, 1))]}, {}, {"datasets": 10**5, "samples_per_worker": 1}),
        ({"draw": draw}, {}, {"samples_per_worker": 10**12}),
        ({"draw": draw}, {}, {"workers": 10**9}),
    ],
)
def test_objects_and_shards_that_cannot_fit_are_refused_at_once(given, data, others):
    with pytest.raises(InputError, match=TOO_LARGE):
        load_shards(settings({"max_gb": 1} | data, **others), Supplied(**given))


def with_a_long_row():
    rng = np.random.default_rng(0)
    matrix = scipy.sparse.random_array((400, 5000), density=0.0005, format="lil", rng=rng)
    matrix[7] = rng.random(5000)
    return matrix.tocsr()


def test_one_long_row_does_not_lengthen_the_others():
    matrix = with_a_long_row()
    _, shards = load_shards(settings({"sparse": True}), Supplied(data=matrix, test_data=matrix))
    weights = torch.from_numpy(np.random.default_rng(1).normal(size=(5000, 2)))
    expected = torch.from_numpy(matrix @ weights.numpy())
    order = torch.arange(400).flip(0)
    (block,), taken = blocks(shards.test.table, 400), shards.table.take(order)
    for batch, rows in ((block, expected), (taken, expected[order])):
        assert sum(part.numel() for part in pytree.tree_leaves(batch)) < 3 * matrix.nnz
        torch.testing.assert_close(batch @ weights, rows)
        torch.testing.assert_close(torch.vmap(batch.__matmul__, 1, 1)(weights), rows)


def test_twins_are_compared_in_pieces_alike():
    matrix = with_a_long_row()
    sparse, dense = (
        load_shards(settings({"sparse": setting}, datasets=300), Supplied(data=matrix))[1].differs
        for setting in (True, False)
    )
    assert np.array_equal(sparse, dense) and 0 < sparse.sum() < sparse.size


def test_batches_that_a_long_row_makes_too_large_name_it():
    config = settings({"sparse": True, "max_gb": 0.05}, batch_size="full")
    with pytest.raises(InputError, match=r"5,000 values of row 7 .* Lower batch_size"):
        load_shards(config, Supplied(data=with_a_long_row()))
