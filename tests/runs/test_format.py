"""Every release has to resume the run folders of format 1.

`format1/` was written by `distsgda train` with SETTINGS and `rounds=4`, on two processes. Do not
write it again to make this pass: users' folders cannot be written again either.
"""

import json
import shutil
import tarfile
from pathlib import Path

import pandas as pd
import pytest
import released_runs
import torch
from jobs import train
from support import assert_same_metrics

import distsgda
from distsgda.report.writing import write_report

SETTINGS = [
    *("problem=quadratic", "topology=ring", "algorithm=adam", "workers=4", "samples_per_worker=4"),
    *("local_steps=2", "dtype=float64", "eval_every=4"),
]


def test_a_folder_of_format_1_opens_and_resumes():
    shutil.copytree(Path(__file__).parent / "format1", "old")
    assert len(distsgda.load("old").metrics) == 4
    assert "checkpoint at round 4" in train([*SETTINGS, "rounds=8", "out=old"])
    train([*SETTINGS, "rounds=8", "out=new"])
    old, new = distsgda.load("old"), distsgda.load("new")
    assert_same_metrics(old.metrics, new.metrics[old.metrics.columns])
    torch.testing.assert_close(dict(old.tensors), dict(new.tensors), rtol=1e-9, atol=1e-9)


@pytest.fixture
def released():
    """Unpacks the runs, and gives the distance that release 0.1 reached in 8 rounds of each."""
    with tarfile.open(Path(__file__).parent / "released_runs.tar.gz") as archive:
        archive.extractall(filter="data")
    return json.loads(Path("distances_at_round_8.json").read_text())


@pytest.mark.parametrize(
    "name", ["own_code", "own_scorer", "table", "wide_libsvm", "tracking", "top_k", "snapshots"]
)
def test_a_released_run_is_answered_and_goes_on_as_it_would_have(name, released):
    stored = distsgda.load(name).summary
    assert released_runs.train(name).summary == stored
    for rounds in (6, 8):
        longer = released_runs.train(name, rounds=rounds)
    assert longer.summary["metrics"]["distance_from_start"] == pytest.approx(released[name], 1e-9)


@pytest.mark.parametrize(
    ("name", "variable", "reason"),
    [
        ("own_code", "TARGET", "distance_from_start in round 1"),
        ("own_code", "UNIT", "size/train"),
        ("tracked_momentum", "UNUSED", "in round [123]"),
        ("whole_shards", "UNUSED", "supplied shards whole"),
    ],
)
def test_a_released_run_that_would_now_differ_opens_and_says_why_it_stops(
    name, variable, reason, released, monkeypatch
):
    monkeypatch.setenv(variable, "2")
    for rounds in (4, 8):
        with pytest.raises(distsgda.InputError, match=reason):
            released_runs.train(name, rounds=rounds)
    assert len(distsgda.load(name).metrics) == 4


@pytest.mark.slow
@pytest.mark.parametrize("name", released_runs.STUDIES)
def test_a_released_study_opens_and_grows(name, released):
    earlier = distsgda.load_study(name)
    grown = released_runs.study(name, workers=(2, 3, 4))
    assert len(grown.runs) == 3 and earlier.runs.keys() < grown.runs.keys()
    pd.testing.assert_frame_equal(grown.results[earlier.results.columns][:4], earlier.results)


def test_a_released_run_gets_a_report(released):
    assert "auc/test" in write_report(Path("table")).read_text()
