"""Where Linux's speed-ups are missing, as on macOS, a run does without them and ends the same."""

import sys
from pathlib import Path

import pytest
from launching import LAUNCH, Launcher
from support import assert_same_metrics

import distsgda

HIDDEN = {"PYTHONPATH": Path(__file__).parents[1] / "support/like_macos", "CXX": "no-such-compiler"}
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="compares with a run on Linux")


@pytest.mark.slow
def test_a_script_trains_without_lanes():
    settings = {"workers": 40, "samples_per_worker": 8, "rounds": 100, "local_steps": 10}
    settings |= {"replicates": {"seeds": 16}, "eval_every": 100, "threads": 2, "dtype": "float64"}
    script = f"""if True:
        import os, distsgda
        del os.environ["GOMP_SPINCOUNT"]
        distsgda.train(**{settings}, out="hidden")
    """
    with Launcher([sys.executable, "-c", script], **HIDDEN) as process:
        usual = distsgda.train(**settings, progress=False)
        assert process.code() == 0, process.text()
    hidden = distsgda.load("hidden")
    assert [run.summary["layout"]["lanes"] for run in (usual, hidden)] == [2, 1]
    assert_same_metrics(hidden.metrics, usual.metrics)


@pytest.mark.slow
def test_the_local_script_trains_without_shared_memory():
    line = [LAUNCH / "local.sh", "problem=gan", "problem.latent=9", "problem.widths=[150,131]"]
    line += ["samples_per_worker=10", "rounds=2", "batch_size=5", "dtype=float64", "engine=inplace"]
    for out, variables in (("usual", {}), ("hidden", HIDDEN)):
        with Launcher([*line, f"out={out}"], WORKERS=2, PROCESSES=2, **variables) as torchrun:
            assert torchrun.code() == 0, torchrun.text()
    usual, hidden = distsgda.load("usual"), distsgda.load("hidden")
    assert [run.summary["layout"]["shared_memory"] for run in (usual, hidden)] == [True, False]
    assert_same_metrics(hidden.metrics, usual.metrics)
