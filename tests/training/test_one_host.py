"""Kills where processes share memory: the lanes of a run, and the ranks of a large model."""

import signal
import sys

import psutil
import pytest
from faults import Fault, inflict
from jobs import Host, Job, assert_identical, saved_rounds, summary, train, wait_until

from distsgda.training import plan

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="shared memory needs Linux")

LANES = [
    *("workers=40", "samples_per_worker=8", "topology=ring", "replicates.seeds=4", "threads=2"),
    *("rounds=150", "eval_every=50", "checkpoint_every=10", "out=run"),
]
LARGE = [
    *("problem=gan", "problem.widths=[200,150]", "workers=3", "samples_per_worker=8"),
    *("topology=ring", "rounds=12", "local_steps=1", "checkpoint_every=4", "out=run"),
]


def free_forks(rank, pids):
    plan.PER_FORK = 0


def interrupt(victims, number):
    """Signal a run in lanes after its next checkpoint, and return its exit code and its text."""
    earlier = saved_rounds("run")
    with Job(LANES, prepare=free_forks) as job:
        wait_until(lambda: saved_rounds("run")[-1:] > earlier[-1:])
        first = psutil.Process(job.pids[0])
        (helper,) = first.children()
        for victim in victims(first, helper):
            victim.send_signal(number)
        (code,) = job.codes()
        wait_until(lambda: is_gone(helper))
        return code, job.text()


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.slow
def test_lanes_resume_bit_for_bit_and_leave_no_process_behind():
    train(LANES, [Host(1, "straight")], free_forks)
    assert summary("straight/run")["layout"]["lanes"] == 2
    code, text = interrupt(lambda first, helper: [helper], signal.SIGKILL)
    assert code == 4 and "some of the replicates was killed" in text and "Traceback" not in text
    assert interrupt(lambda first, helper: [first], signal.SIGKILL)[0] == -9
    code, text = interrupt(lambda *both: both, signal.SIGINT)
    assert code == 75 and text.count("Saved and stopped") == 1
    assert "resuming" in train(LANES, prepare=free_forks)
    assert_identical("run", "straight/run")


@pytest.mark.slow
def test_ranks_in_shared_memory_resume_bit_for_bit():
    train(LARGE, [Host(4, "straight")])
    assert summary("straight/run")["layout"]["shared_memory"]
    inflict(
        Fault(signal.SIGKILL, victim=3, pattern=r"^run/metrics\.csv", count=5), LARGE, [Host(4)]
    )
    assert "resuming" in train(LARGE, 4)
    assert_identical("run", "straight/run")
