import functools
import hashlib
import http.server
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from data_helpers import load_shards, settings
from sklearn.datasets import load_digits, load_svmlight_file
from sklearn.preprocessing import normalize

from distsgda.data.downloads import fetch
from distsgda.errors import InputError

SHA256 = hashlib.sha256(b"rows").hexdigest()


def real(name):
    """The path of a real file. A test skips without it, and so never downloads."""
    root = os.environ.get("DISTSGDA_DATA")
    if not root or not Path(root, name).exists():
        pytest.skip(f"needs {name} in $DISTSGDA_DATA")
    return Path(root, name)


@pytest.fixture
def server(tmp_path, monkeypatch):
    """The address of a local server with the file `set`, and the requests that it got."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    (tmp_path / "set").write_bytes(b"rows")
    requests = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            requests.append(self.path)

    handler = functools.partial(Handler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as httpd:
        threading.Thread(target=httpd.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{httpd.server_port}", requests
        httpd.shutdown()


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


def test_eight_ranks_download_once(server, tmp_path):
    url, requests = server
    with ThreadPoolExecutor(8) as pool:
        jobs = [
            pool.submit(fetch, str(tmp_path / "root"), "a/set", f"{url}/set", SHA256)
            for _ in range(8)
        ]
    assert [job.result().read_bytes() for job in jobs] == [b"rows"] * 8
    assert requests == ["/set"]


def test_a_file_that_is_there_is_checked_and_nothing_is_written(server, tmp_path):
    url, requests = server
    assert fetch(str(tmp_path), "set", f"{url}/set", SHA256) == tmp_path / "set"
    with pytest.raises(InputError, match="checksum differs"):
        fetch(str(tmp_path), "set", f"{url}/set", "0" * 64)
    assert not requests and list(tmp_path.iterdir()) == [tmp_path / "set"]


@pytest.mark.parametrize(
    ("root", "remote", "sha256", "cause"),
    [
        ("root", "set", "0" * 64, "wrong checksum"),
        ("root", "gone", SHA256, "Could not download"),
        ("set/root", "set", SHA256, "one that can be written"),
    ],
)
def test_a_failed_download_leaves_no_file(server, tmp_path, root, remote, sha256, cause):
    with pytest.raises(InputError, match=cause):
        fetch(str(tmp_path / root), "set", f"{server[0]}/{remote}", sha256)
    assert not (tmp_path / root / "set").exists()
