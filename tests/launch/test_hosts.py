"""The launch scripts with the real torchrun, and runs across network namespaces."""

import shutil
import signal
import subprocess
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
from faults import SLACK, TIMEOUT
from jobs import Job, assert_close, saved_rounds, summary, train, wait_until
from launching import LAUNCH, Launcher, has_ended, network, node, plug

SMALL = [
    *("problem=quadratic", "workers=6", "dtype=float64", "engine=loop", "local_steps=1"),
    *("rounds=1000", "eval_every=5", "checkpoint_every=5", "out=run", "samples_per_worker=4"),
]


@pytest.fixture
def hosts():
    with ExitStack() as cleanup:
        try:
            made = cleanup.enter_context(network(3, processes=1))
        except (OSError, subprocess.CalledProcessError):
            pytest.skip("network namespaces need iproute2 and the privilege to make them")
        yield made


def finish_soon(*folders):
    """These runs start out long, so that no fault can come too late."""
    return f"rounds={max(round for folder in folders for round in saved_rounds(folder)) + 10}"


@pytest.mark.slow
def test_a_cut_link_is_a_clear_error_and_the_run_resumes(hosts):
    settings = [*SMALL, "topology=complete"]
    pairs = [replace(host, processes=2) for host in hosts]
    with Job([*settings, f"timeout={TIMEOUT}"], pairs) as job:
        wait_until(lambda: saved_rounds("host1/run"))
        plug(hosts[2], False)
        cut = time.monotonic()
        assert job.codes() == [4] * 6, job.text()
        assert time.monotonic() - cut < TIMEOUT + SLACK
        assert job.text().count("was waiting for rank") == 6
        assert "no answer came within the timeout" in job.text()
    plug(hosts[2], True)
    settings.append(finish_soon("host0/run"))
    assert "resuming" in train(settings, pairs)
    train(settings)
    assert_close("host0/run", "run")
    assert not Path("host2/run").exists()


@pytest.mark.slow
def test_node_script_resumes_after_the_first_host_is_replaced_by_an_empty_one(hosts):
    settings = [*SMALL, "topology=ring"]
    with ExitStack() as running:
        first, *others = (
            running.enter_context(node(host, hosts, settings, WORKERS=6)) for host in hosts
        )
        first.wait_until(lambda: saved_rounds("host1/run"))
        first.kill()
        shutil.rmtree("host0")
        for other in others:
            assert other.code() == 4 and "was waiting for rank" in other.text(), other.text()
        settings.append(finish_soon("host1/run"))
        nodes = [running.enter_context(node(host, hosts, settings, WORKERS=6)) for host in hosts]
        assert [launcher.code() for launcher in nodes] == [0, 0, 0], nodes[0].text()
        assert "resuming" in nodes[0].text()
    assert summary("host0/run")["layout"]["hosts"] == 3
    train(settings)
    assert_close("host0/run", "run")


@pytest.mark.slow
def test_local_script_keeps_to_loopback_restarts_and_takes_its_ranks_with_it():
    variables = {"WORKERS": 6, "PROCESSES": 2, "MAX_RESTARTS": 1}
    with Launcher([LAUNCH / "local.sh", *SMALL, "rounds=100000"], **variables) as torchrun:
        torchrun.wait_until(lambda: saved_rounds("run"))
        listening = {
            connection.laddr.ip
            for process in (torchrun.process, *torchrun.ranks())
            for connection in process.net_connections()
            if connection.status == psutil.CONN_LISTEN
        }
        assert listening == {"127.0.0.1"}
        torchrun.ranks()[1].kill()
        torchrun.wait_until(lambda: "resuming" in torchrun.text())
        ranks = torchrun.ranks()
        torchrun.process.send_signal(signal.SIGKILL)
        try:
            wait_until(lambda: all(map(has_ended, ranks)))
        finally:
            for rank in filter(lambda rank: not has_ended(rank), ranks):
                rank.kill()
    assert "resuming" in train([*SMALL, finish_soon("run")])
