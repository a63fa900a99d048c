import os
from pathlib import Path

import numpy as np
import pytest
from data_helpers import load_shards, settings
from sklearn.datasets import load_digits, load_svmlight_file
from sklearn.preprocessing import normalize


def real(name):
    """The path of a real file. A test skips without it, and so never downloads."""
    root = os.environ.get("DISTSGDA_DATA")
    if not root or not Path(root, name).exists():
        pytest.skip(f"needs {name} in $DISTSGDA_DATA")
    return Path(root, name)


def test_digits_serve_both_problems():
    pixels, digits = load_digits(return_X_y=True)
    _, rows = load_shards(settings())
    np.testing.assert_allclose(rows.table.columns[0], normalize(pixels[rows.origin]))
    assert rows.table.columns[1].tolist() == (digits[rows.origin] >= 5).tolist()
    _, threes = load_shards(settings({"positive": 3}))
    assert threes.table.columns[1].tolist() == (digits[threes.origin] == 3).tolist()

    source, images = load_shards(settings({"form": "images"}))
    assert source.facts.image_shape == (8, 8) and images.positives is None
    assert np.array_equal(images.table.columns[0], pixels[images.origin] / 8 - 1)
    assert np.array_equal(images.table.columns[1], digits[images.origin])


def test_w5a_is_dense_and_reads_as_the_general_reader_does():
    paths = real("w5a"), real("w5a.t")
    source, shards = load_shards(settings({"name": "w5a"}))
    assert source.description == "w5a: 9,888 rows × 300 features, 2.8% positive"
    for path, table in zip(paths, (shards.table, shards.test.table), strict=True):
        features, labels = load_svmlight_file(path)
        assert np.allclose(table.columns[0], normalize(features.toarray()), rtol=1e-15, atol=0)
        assert np.array_equal(table.columns[1], labels > 0)


def test_mnist_starts_with_its_known_digits():
    for part in ("train", "t10k"):
        real(f"mnist/{part}-images-idx3-ubyte.gz"), real(f"mnist/{part}-labels-idx1-ubyte.gz")
    data = {"name": "mnist", "form": "images", "partition": "contiguous"}
    _, shards = load_shards(settings(data, workers=100, samples_per_worker=5), held=range(1))
    pixels, digits = shards.table.columns
    assert digits[:5].tolist() == [5, 0, 4, 1, 9]
    assert shards.test.table.columns[1][:5].tolist() == [7, 2, 1, 0, 4]
    assert pixels.shape == (6, 784) and (pixels.min(), pixels.max()) == (-1, 1)


def test_other_libsvm_sets_need_only_their_path():
    for path in real("libsvm").iterdir():
        source, _ = load_shards(settings({"name": "file", "path": str(path)}))
        features, labels = load_svmlight_file(path)
        assert source.facts.features == features.shape[1]
        assert source.facts.positive_rate == pytest.approx(np.mean(labels == max(labels)), abs=0.01)
