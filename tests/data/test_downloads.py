import hashlib
import http.server
import os
import stat
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pooch
import pytest

from distsgda.data.downloads import fetch
from distsgda.errors import InputError

SHA256 = hashlib.sha256(b"rows").hexdigest()


@pytest.fixture
def server(monkeypatch):
    """A local server with the file `set`. It first commits its `faults`, one for each request."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    state = SimpleNamespace(requests=[], faults=[], waits=[])
    monkeypatch.setattr(pooch.core, "time", SimpleNamespace(sleep=state.waits.append))

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            state.requests.append(self.path)
            fault = state.faults.pop(0) if state.faults else None
            if fault == "busy" or self.path != "/set":
                self.send_error(503 if fault else 404)
            elif fault != "hangs up":
                self.send_response(200)
                self.send_header("Content-Length", "4")
                self.end_headers()
                self.wfile.write({"cut short": b"ro", "garbled": b"cows", None: b"rows"}[fault])

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as httpd:
        threading.Thread(target=httpd.serve_forever, args=(0.01,)).start()
        state.url = f"http://127.0.0.1:{httpd.server_port}"
        yield state
        httpd.shutdown()


def test_eight_ranks_download_once(server, tmp_path):
    arguments = str(tmp_path / "root"), "a/set", f"{server.url}/set", SHA256
    with ThreadPoolExecutor(8) as pool:
        jobs = [pool.submit(fetch, *arguments) for _ in range(8)]
    assert [job.result().read_bytes() for job in jobs] == [b"rows"] * 8
    assert server.requests == ["/set"]


def test_a_file_that_is_there_is_checked_and_nothing_is_written(server, tmp_path):
    (tmp_path / "set").write_bytes(b"rows")
    assert fetch(str(tmp_path), "set", f"{server.url}/set", SHA256) == tmp_path / "set"
    with pytest.raises(InputError, match="checksum differs"):
        fetch(str(tmp_path), "set", f"{server.url}/set", "0" * 64)
    assert not server.requests and list(tmp_path.iterdir()) == [tmp_path / "set"]


@pytest.mark.parametrize("fault", ["busy", "hangs up", "cut short", "garbled"])
def test_a_download_is_retried_after_longer_and_longer_waits(server, tmp_path, fault):
    server.faults += [fault] * 3
    assert fetch(str(tmp_path), "set", f"{server.url}/set", SHA256).read_bytes() == b"rows"
    assert len(server.requests) == 4 and server.waits == [1, 2, 3]
    assert {path.name for path in tmp_path.iterdir()} <= {"set", "set.lock"}


@pytest.mark.parametrize("umask", [0o022, 0o077])
def test_whoever_may_use_the_root_may_read_and_add_downloads(server, tmp_path, umask):
    tmp_path.chmod(0o775)
    earlier = os.umask(umask)
    try:
        path = fetch(str(tmp_path), "a/set", f"{server.url}/set", SHA256)
    finally:
        os.umask(earlier)
    assert stat.S_IMODE(path.stat().st_mode) == 0o644
    assert stat.S_IMODE(path.parent.stat().st_mode) == 0o775
    assert all(stat.S_IMODE(lock.stat().st_mode) == 0o666 for lock in tmp_path.rglob("*.lock"))


@pytest.mark.parametrize(
    ("root", "remote", "sha256", "cause"),
    [
        ("root", "set", "0" * 64, "wrong checksum"),
        ("root", "gone", SHA256, r"Could not download .* in 4 attempts \(HTTP 404\)"),
        ("file/root", "set", SHA256, "one that can be written"),
    ],
)
def test_a_failed_download_leaves_no_file(server, tmp_path, root, remote, sha256, cause):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match=cause):
        fetch(str(tmp_path / root), "set", f"{server.url}/{remote}", sha256)
    assert {path.name for path in tmp_path.glob("root/*")} <= {"set.lock"}
