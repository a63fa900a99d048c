"""Real ranks that are killed, stopped, starved of disk, or started wrongly."""

import os
import random
import resource
import shutil
import signal
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from faults import SCENES, Fault, inflict, random_fault, survive, undisturbed_run
from jobs import (
    Host,
    Job,
    assert_close,
    assert_identical,
    saved_rounds,
    summary,
    train,
    wait_until,
)

import distsgda

SMALL = [
    *("problem=quadratic", "topology=ring", "algorithm=adam", "workers=5", "dtype=float64"),
    *("rounds=12", "local_steps=1", "eval_every=2", "checkpoint_every=4", "engine=loop", "out=run"),
    "samples_per_worker=4",
]
TWO_DISKS = [Host(1, "first"), Host(1, "second")]


@pytest.fixture(scope="module")
def straight(tmp_path_factory):
    """SMALL, in one process and never interrupted."""
    folder = tmp_path_factory.mktemp("straight")
    train(SMALL, [Host(1, str(folder))])
    return folder / "run"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scene", "signals"),
    [("group", [signal.SIGKILL, signal.SIGTERM]), ("inline, two disks", [signal.SIGSTOP])],
)
def test_seeded_chaos(scene, signals):
    draw = random.Random(scene)
    faults = [
        random_fault(draw, SCENES[scene][0], [moment], [number])
        for number, moment in zip(signals, ["saving", "training"], strict=False)
    ]
    survive(scene, faults, undisturbed_run(scene, Path("undisturbed"), 18), 18)


@pytest.mark.slow
def test_start_on_eight_processes_and_finish_on_one(straight):
    ctrl_c = Fault(signal.SIGINT, victim=5, count=2)
    text = train(SMALL, 8, ctrl_c, code=75)
    assert text.count("Saved and stopped after round 4. The same command continues run") == 1
    assert summary("run")["status"] == "interrupted"
    inflict(Fault(signal.SIGKILL, victim=1, count=5), [*SMALL, "shadow=inline"], [Host(2)])
    assert "checkpoint at round 8" in train(SMALL)
    assert_close("run", straight)


@pytest.mark.parametrize(
    ("pattern", "count"),
    [(r"\.model", 1), (r"\.summary", 13)],
    ids=["before the model", "before the last summary"],
)
def test_a_kill_at_the_very_end_costs_no_round(straight, pattern, count):
    train(SMALL, 1, Fault(signal.SIGKILL, pattern=pattern, count=count), code=-9)
    assert (summary("run")["status"], saved_rounds("run")) == ("running", [8, 12])
    assert "checkpoint at round 12" in train(SMALL)
    assert_identical("run", straight)


def test_a_signal_in_the_last_block_is_not_swallowed(straight):
    assert "Its result is in run" in train(SMALL, 1, Fault(signal.SIGINT, moment="closing"), 75)
    assert_identical("run", straight)


def test_a_finished_run_grows_and_is_killed_between_checkpoint_and_summary(straight):
    train([*SMALL, "rounds=4"])
    finished = Path("run/model.safetensors").read_bytes()
    train(SMALL, 1, Fault(signal.SIGKILL, pattern=r"\.summary", count=5), code=-9)
    assert (summary("run")["round"], saved_rounds("run")) == (4, [4, 8])
    assert Path("run/model.safetensors").read_bytes() == finished
    assert "checkpoint at round 8, and rounds=4" in train([*SMALL, "rounds=4"], code=2)
    train(SMALL)
    assert_identical("run", straight)


def test_checkpoints_go_by_time_by_default_and_a_lock_dies_with_its_owner():
    endless = [*SMALL, "rounds=100000", "checkpoint_every=null", "checkpoint_seconds=0.01"]
    with Job(endless):
        wait_until(lambda: saved_rounds("run"))
        assert "Another job is writing run" in train(endless, code=2)
    assert "resuming" in train(endless, 1, Fault(signal.SIGTERM, count=3), code=75)


def test_either_disk_is_enough_and_a_kill_while_it_is_copied_does_no_harm(straight):
    train([*SMALL, "rounds=8"], TWO_DISKS)
    assert saved_rounds("second/run") == [4, 8]
    shutil.rmtree("first")
    inflict(Fault(signal.SIGKILL, pattern="neighbours"), SMALL, TWO_DISKS)
    shutil.rmtree("second")
    assert "checkpoint at round 8" in train(SMALL, TWO_DISKS)
    assert_close("first/run", straight)
    copy = "run/checkpoints/round-000000012/metrics.csv"
    assert Path("second", copy).read_bytes() == Path("first/run/metrics.csv").read_bytes()


@dataclass
class DiskFills:
    """From round 9 on, or in the checkpoint after it, a rank can write only short files."""

    rank: int
    pattern: str

    def __call__(self, rank, pids):
        def watch(event, arguments):
            if event == "open" and self.pattern in str(arguments[0]) and 8 in saved_rounds("run"):
                resource.setrlimit(resource.RLIMIT_FSIZE, (1500, resource.RLIM_INFINITY))

        if rank == self.rank:
            sys.addaudithook(watch)


@pytest.mark.slow
@pytest.mark.parametrize(
    "full",
    [DiskFills(0, "run/metrics"), DiskFills(0, ".partial/"), DiskFills(1, ".partial/")],
    ids=["log", "checkpoint", "mirror"],
)
def test_a_full_disk_is_one_clear_error_and_spares_the_last_checkpoint(straight, full):
    with Job(SMALL, TWO_DISKS, full) as job:
        assert job.codes() == [5, 5], job.text()
        for host in (0, 1):
            (line,) = (line for line in job.text(host).splitlines() if "distsgda:" in line)
            assert f"On rank {full.rank}" in line and "File too large" in line
    assert saved_rounds("second/run") == [4, 8] and not list(Path().glob("*/run/*/.partial"))
    text = train(SMALL, [Host(1, "second")])
    assert "checkpoint at round 8" in text and "damaged" not in text
    assert_close("second/run", straight)


@pytest.mark.parametrize("mistake", ["topolgy=ring", "workers=1"])
def test_bad_input_is_reported_once(mistake):
    text = train([*SMALL, mistake], 4, code=2)
    assert len(text.splitlines()) == 1 and not Path("run").exists(), text


@pytest.mark.parametrize(
    ("own", "message"),
    [
        ("lr=0.2", "Ranks 0 and 1 differ in lr (0.1 and 0.2)"),
        ("data.path=other.csv", "Ranks 0 and 1 differ in data"),
        ("data.path=missing.csv", "On rank 1"),
        ("lrr=0.2", "There is no setting lrr"),
    ],
)
def test_a_host_that_was_started_otherwise_is_caught(own, message):
    for name, shift in (("rows.csv", 0), ("other.csv", 1)):
        Path(name).write_text(
            "a,label\n" + "".join(f"{(i * i + shift) % 7},{i % 2}\n" for i in range(40))
        )
    settings = ["data=file", "data.path=rows.csv", "data.label=label", "workers=2"]
    with Job(settings, [Host(), Host(overrides=[own])]) as job:
        assert job.codes() == [2, 2]
        assert message in job.text(0) and message in job.text(1)


def fragile_problem():
    """Its loss fails on rank 1 once training has begun."""

    def loss(x, y, batch):
        if os.environ["RANK"] == "1" and saved_rounds("run"):
            raise ZeroDivisionError("in the user's loss")
        return (x["w"] * y["v"] * batch[0].mean()).sum()

    return distsgda.Problem({"w": torch.ones(2)}, {"v": torch.ones(2)}, loss)


def test_a_users_exception_on_one_rank_ends_the_others_at_once():
    own = ["problem=custom", f"problem._target_={__name__}.fragile_problem", "rounds=50"]
    began = time.monotonic()
    with Job([*SMALL, *own], 3) as job:
        assert job.codes() == [4, 1, 4], job.text()
        assert "ZeroDivisionError: in the user's loss" in job.text(1)
        assert "was waiting for rank" in job.text(0) and "Traceback" not in job.text(0, 2)
    assert time.monotonic() - began < 100  # The timeout is 300 s.
