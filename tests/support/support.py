"""Ways to start real processes, and to compare what runs produce."""

import multiprocessing
import os
import pickle
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

# Ranks fork from a server that has done the slow imports, so eight of them start in a moment.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(
    ["torch._dynamo", "distsgda.training.api", "pandas", "pytest", "scipy.sparse", "scipy.special"]
)
SECONDS = 240

real_data = pytest.mark.skipif(
    "DISTSGDA_DATA" not in os.environ, reason="DISTSGDA_DATA does not name a folder of real data"
)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def start_ranks(count, function, *arguments, **keywords):
    """Call a module-level function in `count` processes, with the environment torchrun gives."""
    port, ranks = free_port(), []
    for rank in range(count):
        environment = {
            **os.environ,
            **dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank)),
            **dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(count)),
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(port),
        }
        outcome, inside = PROCESSES.Pipe(duplex=False)
        job = environment, Path.cwd(), inside, function, arguments, keywords
        process = PROCESSES.Process(target=_as_rank, args=job, daemon=True)
        process.start()
        inside.close()
        ranks.append((process, outcome))
    return ranks


def outcomes(ranks):
    """What each rank returned or raised. A rank that was killed gives an EOFError."""
    found = []
    try:
        for _, outcome in ranks:
            assert outcome.poll(SECONDS), "a rank hangs"
            try:
                found.append(pickle.loads(outcome.recv_bytes()))
            except EOFError as error:
                found.append(error)
    finally:
        for process, _ in ranks:
            process.kill()
            process.join()
    return found


def on_ranks(count, function, *arguments, **keywords):
    """Each rank's return value. Raises if any rank did."""
    found = outcomes(start_ranks(count, function, *arguments, **keywords))
    for value in found:
        if isinstance(value, BaseException):
            raise value
    return found


def _as_rank(environment, directory, outcome, function, arguments, keywords):
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(directory)
    try:
        value = function(*arguments, **keywords)
    except BaseException as error:
        value = error
    outcome.send_bytes(pickle.dumps(value))  # `send` would lend tensors from a dying process.


def command(*arguments, processes=None, **options):
    """Run `distsgda`, under torchrun if `processes` is given."""
    launcher = ["torch.distributed.run", "--standalone", f"--nproc-per-node={processes}", "-m"]
    line = [
        sys.executable,
        "-m",
        *(launcher if processes else []),
        "distsgda",
        *map(str, arguments),
    ]
    return subprocess.run(line, capture_output=True, text=True, timeout=SECONDS, **options)


def assert_same_metrics(found, expected, tolerance=1e-9):
    """Two tables of metrics agree in their columns, their empty cells and their values."""
    assert list(found.columns) == list(expected.columns)
    for name in expected.columns:
        np.testing.assert_allclose(
            found[name], expected[name], rtol=tolerance, atol=tolerance, err_msg=name
        )


def stability(metrics):
    """Every stability figure that a run logged, as one array."""
    values = metrics.filter(like="stability/").to_numpy()
    return values[~np.isnan(values)]
