"""A run that failed to train ends as diverged, with advice, and one that learns does not."""

import numpy as np
import pytest
import torch
from support import on_ranks

import distsgda
from distsgda import DivergedError, Problem

GROWING = {"problem": {"name": "quadratic", "mu": -1, "radius": None}, "lr": 0.1, "workers": 2}
GROWING |= {"eval_every": 5}


def test_a_model_that_blows_up_but_stays_finite_has_diverged():
    with pytest.raises(DivergedError, match=r"blew up.*lower lr"):
        distsgda.train(**GROWING, rounds=40, out="whole")
    whole = distsgda.load("whole")
    assert whole.summary["status"] == "diverged" and not whole.tensors
    assert np.isfinite(whole.metrics["distance_from_start"]).all()
    assert whole.aggregate["diverged"].iloc[-1] == 1

    distsgda.train(**GROWING, rounds=10, out="resumed")
    with pytest.raises(DivergedError, match=f"in round {whole.summary['round']}:"):
        distsgda.train(**GROWING, rounds=40, out="resumed")


def test_a_long_way_to_a_large_target_is_no_divergence():
    problem = Problem({"w": torch.zeros(1)}, {}, lambda x, y, b: (x["w"] - b).square().mean())
    result = distsgda.train(problem, data=torch.full((20, 1), 1e9), workers=2, lr=0.01, rounds=50)
    assert result.x["w"].item() == pytest.approx(1e9, rel=1e-3)


def test_auc_whose_steps_overshoot_has_diverged_and_its_default_rate_does_not():
    generator = np.random.default_rng(0)
    labels = np.arange(400) % 2
    rows = 2 * labels[:, None] - 1 + 0.4 * generator.standard_normal((400, 9))
    with pytest.raises(DivergedError, match="objective/train is"):
        distsgda.train(data=(rows, labels), lr=0.22, rounds=20)
    assert distsgda.train(data=(rows, labels), rounds=50).summary["metrics"]["auc/train"] > 0.99


def with_a_test_row_outside_the_domain():
    problem = Problem({"w": torch.ones(1)}, {}, lambda x, y, b: (x["w"] - b.log()).square().mean())
    rows, test = torch.ones(20, 1), torch.tensor([[1.0], [-1.0]])
    with pytest.raises(DivergedError, match="objective/test is nan"):
        distsgda.train(problem, data=rows, test_data=test, rounds=2, engine="loop", out="run")


def test_an_objective_of_nan_stops_all_ranks_and_keeps_the_model():
    on_ranks(2, with_a_test_row_outside_the_domain)
    kept = distsgda.load("run")
    assert kept.summary["status"] == "diverged" and 0 < kept.x["w"] < 1
