"""Risks from the trainer: closed forms against the inner solver, by hand, and across layouts."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from support import assert_same_metrics, on_ranks

import distsgda
from distsgda.problems.catalogue import BUILT_IN
from distsgda.problems.quadratic import quadratic

SMALL = {"workers": 2, "rounds": 6, "dtype": "float64", "progress": False, "average": False}
REPLICATES = {"datasets": 2, "seeds": 2}


def labelled(count, seed):
    rng = np.random.default_rng(seed)
    labels = (rng.random(count) < 0.3).astype(float)
    rows = rng.normal(size=(count, 4)) + labels[:, None]
    rows[:, 3] = 0  # A flat direction, along which nothing is gained.
    return rows / np.linalg.norm(rows, axis=1, keepdims=True), labels


def assert_estimates_match(metrics, wanted, tolerance):
    names = [name for name in metrics if f"estimate/{name}" in metrics and wanted(name)]
    assert len(names) >= 3
    for name in names:
        assert metrics[f"estimate/{name}"] == pytest.approx(metrics[name], abs=tolerance), name


@pytest.mark.parametrize("radius", [None, 0.3])
def test_auc_closed_forms_agree_with_the_solver(radius):
    settings = SMALL | {"data": labelled(80, 0), "test_data": labelled(50, 1)}
    settings |= {"samples_per_worker": 25, "replicates": REPLICATES, "shadow": "off"}
    problem = {"name": "auc", "radius": radius}
    solved = distsgda.train(problem, risks="estimate", solver={"steps": 500}, **settings).summary
    assert_estimates_match(solved["metrics"], lambda name: True, 1e-7)
    assert solved["metrics"]["estimate/residual/strong_pd"] < 1e-5
    ends = solved["intervals"]
    assert ends["estimate/gap/weak_pd"] == pytest.approx(ends["gap/weak_pd"], abs=1e-5)
    by_rows = distsgda.train(problem, risks="off", **settings).summary["metrics"]
    assert not [name for name in by_rows if "risk" in name]
    for name in ("objective/train", "objective/test", "gap/objective"):
        assert solved["metrics"][name] == pytest.approx(by_rows[name], abs=1e-12)


@pytest.mark.slow
@pytest.mark.parametrize(
    "problem",
    [
        {"name": "quadratic", "curvature": 1.0},
        {"name": "quadratic", "radius": 0.1},
        {"name": "quadratic", "mu": 0.0, "radius": 2.0, "offset": 0.1},
        {"name": "pl_quadratic", "radius": 0.1},
    ],
    ids=["inside", "at the edge", "bilinear", "pl"],
)
def test_quadratic_closed_forms_agree_with_the_solver(problem):
    metrics = distsgda.train(
        problem, risks="estimate", replicates=REPLICATES, samples_per_worker=20, lr=0.1, **SMALL
    ).summary["metrics"]
    assert_estimates_match(metrics, lambda name: name.endswith("empirical"), 1e-6)
    # The solver's population is 2,048 fresh rows: a Monte Carlo estimate of the exact one.
    assert_estimates_match(metrics, lambda name: name.endswith("population"), 0.06)


@pytest.mark.parametrize("name", ["quadratic", "pl_quadratic"])
def test_weak_stability_agrees_with_the_solver(name):
    """Rows at the corners of the noise's range let the solver reach the supremum over samples."""
    options = {"workers": 2, "dim": 1, "noise": 0.5, "curvature": 1.0}
    problem = BUILT_IN[name](**options)

    def draw(rng, worker, count):
        u, v, factor = BUILT_IN[name](**options | {"noise": 0.0}).draw(rng, worker, count)
        turn = rng.uniform(0, 0.7) + 2 * np.pi * torch.arange(count).double()[:, None] * 3 / 8
        edge = (lambda wave: wave.sign()) if name == "pl_quadratic" else (lambda wave: wave)
        return u + 0.5 * edge(turn.cos()), v + 0.5 * edge(turn.sin()), factor

    settings = SMALL | {"batch_size": "full", "samples_per_worker": 7, "replicates": {"seeds": 2}}
    metrics = distsgda.train(replace(problem, draw=draw), risks="estimate", **settings).summary
    ratio = metrics["metrics"]["estimate/stability/weak"] / metrics["metrics"]["stability/weak"]
    assert (0.95 if name == "quadratic" else 1 - 1e-6) < ratio < 1 + 1e-6


def test_the_weak_gap_can_exceed_the_strong_one():
    """(x−ξ)²/2 − (y−ξ)²/2 with ξ = ±1, solved exactly: the gaps are 2/n and 1/n."""

    def draw(rng, worker, count):
        signs = torch.from_numpy(rng.choice([-1.0, 1.0], (count, 1)))
        return signs, signs, torch.ones(count)

    options = {"dim": 1, "coupling": 0, "offset": 0, "heterogeneity": 0, "noise": 2**0.5}
    problem = replace(quadratic(workers=1, **options), draw=draw)
    settings = {"workers": 1, "rounds": 1, "local_steps": 1, "lr": 1, "batch_size": "full"}
    summary = distsgda.train(
        problem, samples_per_worker=4, replicates={"datasets": 1000}, **(SMALL | settings)
    ).summary
    assert summary["metrics"]["gap/weak_pd"] == pytest.approx(2 / 4, rel=0.1)
    assert summary["metrics"]["gap/strong_pd"] == pytest.approx(1 / 4, rel=0.1)


def test_an_infinite_supremum_is_reported():
    problem = {"name": "quadratic", "mu": 0.0, "radius": None}
    result = distsgda.train(
        problem, risks="estimate", replicates={"seeds": 2}, samples_per_worker=4, **SMALL
    )
    final = result.aggregate.groupby("metric")["mean"].last()
    assert result.summary["status"] == "finished"
    for prefix in ("", "estimate/"):
        assert final[f"{prefix}stability/weak"] == np.inf
        for kind in ("weak_pd", "strong_pd", "excess_primal"):
            assert final[f"{prefix}risk/{kind}/empirical"] == np.inf
            assert np.isnan(final[f"{prefix}gap/{kind}"])


def test_auc_has_no_least_value_when_rows_can_be_fitted_exactly():
    rows, labels = np.eye(14), np.arange(14) % 2
    final, by_rows = (
        distsgda.train("auc", data=(rows, labels), risks=risks, **SMALL).metrics.iloc[-1]
        for risks in ("auto", "off")
    )
    assert final["objective/train"] == pytest.approx(by_rows["objective/train"], abs=1e-14)
    assert final["risk/strong_pd/empirical"] == np.inf
    assert 0 < final["risk/excess_primal/empirical"] < 0.25


def test_the_solver_takes_networks_with_noise():
    problem = {"name": "gan", "latent": 2, "widths": [4]}
    settings = SMALL | {"rounds": 1, "samples_per_worker": 8, "replicates": {"seeds": 2}}
    images = torch.rand(40, 16, generator=torch.Generator().manual_seed(0))
    metrics = distsgda.train(
        problem, data=images, risks="estimate", solver={"steps": 3}, perturb="extreme", **settings
    ).summary["metrics"]
    assert 0 < metrics["estimate/risk/strong_pd/empirical"] < np.inf
    assert metrics["estimate/residual/strong_pd"] > 0
    assert "risk/strong_pd/empirical" not in metrics


def measured(out, shadow):
    settings = SMALL | {"workers": 4, "average": True, "topology": "ring", "shadow": shadow}
    settings |= {"replicates": REPLICATES, "perturb": "extreme", "samples_per_worker": 12}
    runs = (
        distsgda.train({"name": "auc", "radius": 1.0}, out=f"{out}-auc", **settings),
        distsgda.train("quadratic", risks="estimate", out=out, **settings | {"average": False}),
    )
    return [(run.metrics, run.aggregate) for run in runs]


@pytest.mark.slow
def test_layouts_agree():
    spread = on_ranks(4, measured, "spread", "group")[0]
    for (metrics, aggregate), expected in zip(spread, measured("one", "inline"), strict=True):
        # A residual is where a search happened to stop.
        assert_same_metrics(*(m.filter(regex="^(?!.*residual)") for m in (metrics, expected[0])))
        found, wanted = (a[~a.metric.str.contains("residual")] for a in (aggregate, expected[1]))
        assert found.metric.tolist() == wanted.metric.tolist()
        np.testing.assert_allclose(found["mean"], wanted["mean"], atol=1e-9)
