"""On a busy machine, a script's OpenMP threads do not spin during a run, and do again after it."""

import ctypes
import json
import os
import subprocess
import sys
from contextlib import ExitStack

import pytest
import torch
from support import SECONDS

SCRIPT = """
import json, os, sys, time
os.sched_setaffinity(0, json.loads(sys.argv[1]))
import torch, distsgda

def spinning():
    "The CPU seconds that other threads take after a parallel operation."
    found, values = [], torch.zeros(2**17)
    for _ in range(21):
        values.add_(1)
        before = time.process_time() - time.thread_time()
        time.sleep(0.03)
        found.append(time.process_time() - time.thread_time() - before)
    return sorted(found)[10]

def loss(x, y, batch):
    return (x["w"] - batch).square().mean()

during = []
torch.set_num_threads(2)
distsgda.train(
    distsgda.Problem({"w": torch.zeros(1)}, {}, loss), data=torch.randn(8, 1), workers=2, rounds=1,
    threads=2, engine="loop", progress=False, callbacks=[lambda _: during.append(spinning())],
)
print(json.dumps([during[0], spinning()]))
"""
BUSY = "import os; os.sched_setaffinity(0, [{}])\nwhile True: pass"


@pytest.mark.slow
@pytest.mark.skipif(
    sys.platform != "linux"
    or not torch.backends.openmp.is_available()
    or hasattr(ctypes.CDLL(None), "kmp_get_blocktime")
    or len(os.sched_getaffinity(0)) < 2,
    reason="needs GNU OpenMP and two cores",
)
def test_threads_spin_briefly_for_the_length_of_a_run_beside_other_programs(monkeypatch):
    monkeypatch.delenv("GOMP_SPINCOUNT")
    monkeypatch.delenv("OMP_WAIT_POLICY", raising=False)
    cores = sorted(os.sched_getaffinity(0))[:2]
    with ExitStack() as cleanup:
        for core in cores:
            other = cleanup.enter_context(
                subprocess.Popen([sys.executable, "-c", BUSY.format(core)])
            )
            cleanup.callback(other.kill)
        line = [sys.executable, "-c", SCRIPT, json.dumps(cores)]
        done = subprocess.run(line, capture_output=True, text=True, timeout=SECONDS)
    assert done.returncode == 0, done.stderr
    during, after = json.loads(done.stdout)
    assert during < after / 5
