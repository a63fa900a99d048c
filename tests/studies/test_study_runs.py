"""Whole studies, in real processes."""

import os
import signal
import time
from functools import partial
from pathlib import Path

import pandas as pd
import psutil
import pytest
import torch
from support import SECONDS, on_ranks, outcomes, start_ranks

import distsgda

SMALL = {"problem": "quadratic", "rounds": 20, "replicates": {"datasets": 6, "seeds": 2}}
QUIET = {"progress": False, "report": False}


def study(**keywords):
    return distsgda.study(**{"jobs": 0} | QUIET | SMALL | keywords)


def verdicts(result, metric="stability/argument"):
    rows = result.effects[result.effects["metric"] == metric]
    return {(row.factor, row.to): row.verdict for row in rows.itertuples()}


def test_a_planted_effect_is_found_and_a_change_of_seed_is_none():
    result = study(vary={"problem.noise": [0.5, 1.0], "seed": [0, 1]}, design="one_at_a_time")
    assert verdicts(result) == {("problem.noise", "1"): "rises", ("seed", "1"): "no clear effect"}
    # Steps are linear, so paired replicates show exactly twice the distance at twice the noise.
    planted = result.effects.iloc[0]
    assert (planted.low, planted.high) == pytest.approx((2, 2), rel=1e-3)


def test_a_schedule_ends_with_the_rounds_that_a_budget_gives():
    optimizers = [partial(torch.optim.AdamW, eps=1e-6), partial(torch.optim.RMSprop, alpha=0.9)]
    vary = {"local_steps": [1, 2], "optimizer": optimizers}
    held = {"problem": "quadratic", "replicates": {"datasets": 1, "seeds": 1}, "engine": "loop"}
    for _ in range(2):
        result = distsgda.study(
            vary=vary, schedule="cosine", total_steps=8, jobs=0, out="study", **held | QUIET
        )
    summaries = [distsgda.load(folder).summary for folder in result.runs.values()]
    assert {(s["round"], s["identity"]["schedule.horizon"]) for s in summaries} == {(8, 8), (4, 4)}
    assert ("optimizer", "RMSprop") in verdicts(result)


def test_a_diverged_setting_is_recorded_and_enters_no_mean():
    wild = {"problem": {"name": "quadratic", "radius": None}}
    result = study(vary={"lr": [0.01, 0.1, 1e3], "workers": [2, 4]}, **wild)
    table = pd.read_csv(result.folder / "results.csv")
    assert len(table) == 6 * 12
    assert (table["status"] == "diverged").tolist() == (table["lr"] == 1e3).tolist()
    assert table["stability/argument"].isna().tolist() == (table["lr"] == 1e3).tolist()
    assert table["diverged"].any()
    assert verdicts(result)["lr", "1000"] == "diverged"
    means = table.groupby("workers")["stability/argument"].mean()
    effect = result.effects.query("factor == 'workers'").iloc[0]
    assert effect.effect == pytest.approx(means[4] / means[2])
    assert any("2 of the 3 combinations" in note for note in result.parts[0].notes)


def test_each_method_counts_at_its_own_best_rate():
    risk = "risk/strong_pd/empirical"
    methods = {"plain": {}, "stiff": {"problem.mu": 30}}
    result = study(vary={"method": methods}, tune={"lr": [0.001, 0.03]}, minimise=risk)
    best = result.results.groupby(["method", "lr"])[risk].mean().unstack().idxmin(axis=1)
    [(_, levels)] = result.parts[0].sweeps
    assert {level.label: float(level.tuned[0]) for level in levels} == best.to_dict()
    assert best["plain"] != best["stiff"]


def test_adding_a_value_trains_only_that_one():
    first = study(vary={"seed": [0, 1]}, out="mine")
    written = {run: (run / "summary.json").stat().st_mtime_ns for run in first.runs.values()}
    assert len(study(vary={"seed": [0, 1, 2]}, out="mine").runs) == 3
    assert written == {run: (run / "summary.json").stat().st_mtime_ns for run in written}


def own_problem(seed):
    """As in a notebook: nothing here can be imported by name."""
    torch.manual_seed(seed)
    weight = 0.5

    def loss(x, y, batch):
        return (y["v"] * (x(batch[0])[:, 0] - batch[1])).mean() - weight * y["v"].square().sum()

    problem = distsgda.Problem(torch.nn.Linear(3, 1), {"v": torch.zeros(1)}, loss)
    rows = torch.randn(40, 4, generator=torch.Generator().manual_seed(0))
    replicates = {"datasets": 2, "seeds": 1}
    return problem, {"data": (rows[:, :3], rows[:, 3]), "rounds": 5, "replicates": replicates}


def own_study(**keywords):
    problem, settings = own_problem(seed=int(os.environ.get("RANK", 0)))
    return distsgda.study(problem, vary={"lr": [0.1, 0.2, 0.3]}, **settings, **QUIET, **keywords)


def own_results():
    return own_study(jobs=1).results


@pytest.mark.slow
def test_settings_on_two_ranks_equal_the_same_settings_run_alone():
    first, second = on_ranks(2, own_results)
    pd.testing.assert_frame_equal(first, second)
    [folder] = Path("runs").iterdir()
    problem, settings = own_problem(seed=0)
    for name, lr in first.groupby("setting")["lr"].first().items():
        alone = distsgda.train(problem, lr=lr, **settings, progress=False)
        inside = distsgda.load(folder / "settings" / name)
        pd.testing.assert_frame_equal(inside.metrics, alone.metrics, check_exact=True)
        assert torch.equal(inside.x["weight"], alone.x.weight)


def test_edited_code_is_never_answered_with_an_old_result():
    problem, settings = own_problem(seed=0)
    keywords = {"vary": {"lr": [0.1, 0.2]}, "out": "mine", "jobs": 0, **settings, **QUIET}
    before, loss = distsgda.study(problem, **keywords).results, problem.loss
    problem.loss = lambda x, y, batch: 2 * loss(x, y, batch)
    with pytest.raises(distsgda.InputError, match="holds a different study"):
        distsgda.study(problem, **keywords)
    after = distsgda.study(problem, **keywords | {"out": None}).results
    assert (before["distance_from_start"] != after["distance_from_start"]).all()


LONG = {"vary": {"lr": [0.01, 0.02]}, "rounds": 1000, "checkpoint_every": 100, "eval_every": 100}
LONG |= {"local_steps": 2, "replicates": {"datasets": 2, "seeds": 1}}


def long_study():
    study(**LONG, jobs=1, out="stopped")


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_stopped_study_continues_to_the_same_result(number):
    [(process, _)] = ranks = start_ranks(1, long_study)
    deadline = time.monotonic() + SECONDS
    while not list(Path("stopped").glob("settings/*/checkpoints/round-*")):
        assert process.is_alive() and time.monotonic() < deadline
        time.sleep(0.01)
    children = psutil.Process(process.pid).children()
    os.kill(process.pid, number)
    [ending] = outcomes(ranks)
    assert isinstance(ending, EOFError if number == signal.SIGKILL else distsgda.Interrupted)
    while any(child.is_running() and child.status() != "zombie" for child in children):
        assert time.monotonic() < deadline, "an orphan goes on training"
        time.sleep(0.01)
    assert set(distsgda.load_study("stopped").results["status"]) != {"finished"}

    resumed, whole = study(**LONG, out="stopped"), study(**LONG, out="whole")
    assert min(r.summary["traffic"]["rounds"] for r in resumed.records.values()) < LONG["rounds"]
    for name, folder in whole.runs.items():
        expected = (folder / "metrics.csv").read_bytes()
        assert (resumed.runs[name] / "metrics.csv").read_bytes() == expected


def test_a_fault_in_a_worker_process_reaches_the_caller():
    problem, settings = own_problem(seed=0)
    parent, loss = os.getpid(), problem.loss
    problem.loss = lambda x, y, batch: loss(x, y, batch) if os.getpid() == parent else os._exit(9)
    with pytest.raises(distsgda.DistsgdaError, match=r"lr-0\.1.* ended with code 9"):
        distsgda.study(problem, vary={"lr": [0.1, 0.2]}, jobs=1, **settings, **QUIET)


def test_a_study_may_grow_in_its_folder_but_not_replace_another():
    settings = {"rounds": 2, "jobs": 0, "report": False, "progress": False, "out": "shared"}
    distsgda.study(vary={"lr": [0.01, 0.02]}, **settings)
    grown = distsgda.study(vary={"lr": [0.01, 0.02, 0.03]}, **settings)
    table = (grown.folder / "results.csv").read_bytes()
    with pytest.raises(distsgda.InputError, match="holds a different study"):
        distsgda.study(vary={"lr": [0.05, 0.1]}, **settings)
    assert (grown.folder / "results.csv").read_bytes() == table
