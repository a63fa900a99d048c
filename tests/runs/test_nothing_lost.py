"""A finished model, a run's progress and files outside its folder outlast what happens later."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from faults import Fault
from jobs import assert_identical, saved_rounds, summary, train, wait_until
from support import on_ranks
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData

import distsgda
from distsgda.report.writing import write_report

SMALL = {"problem": "quadratic", "workers": 2, "rounds": 3, "engine": "loop", "out": "run"}
LONG = ["problem=quadratic", "workers=2", "rounds=100000", "engine=loop", "out=run"]


def first_of_two_results():
    problem = distsgda.Problem(torch.nn.Linear(1, 1), {}, lambda x, y, b: x(b).square().mean())
    settings = SMALL | {"problem": problem, "data": torch.ones(9, 1)}
    first = distsgda.train(**settings)
    distsgda.train(**settings | {"rounds": 6})
    problem.x.eval()
    return first.metrics["round"].max(), first.aggregate["round"].max(), first.x.training


def test_a_result_does_not_change_on_any_rank():
    assert on_ranks(2, first_of_two_results) == [(3, 3, True)] * 2


def test_the_finished_model_stays_until_an_extension_finishes():
    settings = SMALL | {"problem": {"name": "quadratic", "mu": -1, "radius": None}, "lr": 0.1}
    finished = distsgda.train(**settings)
    with pytest.raises(distsgda.DivergedError):
        distsgda.train(**settings | {"rounds": 1000})
    kept = distsgda.load("run")
    assert torch.equal(kept.x["w"], finished.x["w"])
    assert kept.model_round == 3 and "diverged" in repr(kept) and "model of round 3" in repr(kept)


def test_an_extension_updates_the_rounds_in_tensorboard():
    for rounds in (3, 6):
        distsgda.train(**SMALL | {"rounds": rounds})
    (file,) = Path("run/tensorboard").iterdir()
    (entry,) = [
        HParamsPluginData.FromString(value.metadata.plugin_data.content).session_start_info.hparams
        for event in LegacyEventFileLoader(str(file)).Load()
        for value in event.summary.value
        if value.metadata.plugin_data.plugin_name == "hparams"
    ]
    assert (entry["rounds"].number_value, entry["workers"].number_value) == (6, 2)


@pytest.mark.parametrize("name", ["metrics.csv", "aggregate.csv", "model.safetensors"])
@pytest.mark.parametrize("share", [0, 0.6])
def test_a_file_that_was_cut_short_is_named_and_then_rebuilt(name, share):
    for out in ("run", "whole"):
        distsgda.train(**SMALL | {"out": out})
    os.truncate(Path("run", name), int(share * Path("run", name).stat().st_size))
    with pytest.raises(distsgda.InputError, match=f"{name} is damaged"):
        distsgda.load("run")
    distsgda.train(**SMALL)
    assert_identical("run", "whole")


@pytest.mark.parametrize(
    "name", ["figures", "checkpoints", "tensorboard", "metrics.csv", ".summary.json.partial"]
)
def test_nothing_is_written_through_a_link(name):
    distsgda.train(**SMALL, checkpoints=False)
    outside = Path("outside").absolute()
    outside.mkdir()
    (outside / "notes").write_text("Mine.")
    if Path("run", name).exists():
        Path("run", name).rename("moved")
    Path("run", name).symlink_to(outside / "notes" if "." in name else outside)
    if "." in name:
        distsgda.train(**SMALL | {"rounds": 4})
    else:
        for write in (
            lambda: distsgda.train(**SMALL | {"rounds": 4}),
            lambda: write_report(Path("run")),
        ):
            with pytest.raises(distsgda.InputError, match=f"{name} is a link"):
                write()
    assert {file.name: file.read_text() for file in outside.iterdir()} == {"notes": "Mine."}


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGUSR1])
def test_a_hangup_or_a_schedulers_warning_saves_the_run(number):
    train(LONG, 2, Fault(number, victim=1, count=3), code=75)
    assert saved_rounds("run") == [summary("run")["round"]]


def under_nohup(rank, pids):
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    Fault(signal.SIGHUP, count=3)(rank, pids)


def test_a_hangup_that_the_caller_ignores_stays_ignored():
    train([*LONG, "rounds=20", "eval_every=5"], 1, under_nohup)
    assert Path("fired").exists() and summary("run")["status"] == "finished"


def test_a_closed_output_saves_the_run():
    line = [sys.executable, "-m", "distsgda", "train", *LONG]
    reader, writer = os.pipe()
    os.close(reader)
    assert subprocess.run(line, stdout=writer, stderr=writer, timeout=120).returncode == 75
    os.close(writer)
    assert saved_rounds("run") == [summary("run")["round"]]


@pytest.mark.slow
@pytest.mark.parametrize(("number", "code"), [(signal.SIGUSR1, 75), (signal.SIGQUIT, 131)])
def test_the_launcher_says_saved_only_if_the_run_was(number, code):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    variables = os.environ | {"PATH": path, "WORKERS": "2", "PROCESSES": "1"}
    launcher = Path(__file__).parents[2] / "launch" / "local.sh"
    with subprocess.Popen([launcher, *LONG], env=variables) as process:
        wait_until(lambda: Path("run/metrics.csv").exists() or process.poll() is not None)
        process.send_signal(number)
        assert process.wait(120) == code
    assert bool(saved_rounds("run")) == (code == 75)


def test_except_exception_does_not_swallow_an_interruption():
    assert not issubclass(distsgda.Interrupted, Exception)
    assert issubclass(distsgda.Interrupted, distsgda.DistsgdaError)
    assert all(issubclass(e, Exception) for e in (distsgda.InputError, distsgda.DivergedError))


FORKED_POOL = """
import multiprocessing, distsgda

def train(seed):
    problem = {"name": "gan", "widths": [128, 256]}
    distsgda.train(problem, workers=2, rounds=1, threads=2, seed=seed, engine="loop")

train(0)
with multiprocessing.get_context("fork").Pool(1) as pool:
    pool.map_async(train, [1]).get(60)
"""


def test_a_forked_pool_trains_after_its_parent_has():
    assert subprocess.run([sys.executable, "-c", FORKED_POOL], timeout=120).returncode == 0


@pytest.mark.slow
@pytest.mark.parametrize("keep", [0, 0.5])
@pytest.mark.parametrize("name", ["config.yaml", "contributions.safetensors", "metrics.csv"])
def test_a_study_names_a_damaged_file_and_a_remedy_that_works(name, keep):
    settings = {"rounds": 2, "workers": 2, "replicates": {"datasets": 2, "seeds": 1}, "out": "all"}
    settings |= {"vary": {"lr": [0.01, 0.1]}, "jobs": 0, "report": False, "progress": False}
    study = distsgda.study(**settings)
    file = next(iter(study.runs.values())) / name
    whole = file.read_bytes()
    file.write_bytes(whole[: int(keep * len(whole))])
    for read in (distsgda.load_study("all").write_tables, lambda: write_report(Path("all"))):
        with pytest.raises(distsgda.InputError, match=f"{name} is damaged or missing: "):
            read()
    if name == "contributions.safetensors":
        file.unlink()
    assert distsgda.study(**settings).results.equals(study.results)
