"""The inner solver and `perturb=extreme`, on losses that need a batch or have no supremum."""

import math

import pytest
import torch
from torch import nn

import distsgda
from distsgda.metrics.solver import Search

SMALL = {"workers": 2, "replicates": {"seeds": 2}, "progress": False}


def normalised_regression(statistics):
    torch.manual_seed(0)
    norm = nn.BatchNorm1d(4, track_running_stats=statistics)
    network = nn.Sequential(nn.Linear(4, 4), norm, nn.Linear(4, 1))
    return distsgda.Problem(
        network, {}, lambda x, y, batch: (x(batch[0])[:, 0] - batch[1]).square().mean()
    )


@pytest.mark.parametrize("statistics", [True, False])
def test_the_searches_work_with_batch_normalisation(statistics):
    rows = torch.randn(200, 4, generator=torch.Generator().manual_seed(0))

    def metrics(**settings):
        problem, data = normalised_regression(statistics), (rows, rows[:, 0])
        sizes = {"samples_per_worker": 30, "rounds": 2, "engine": "loop"}
        return distsgda.train(problem, data=data, **SMALL, **sizes, **settings).summary["metrics"]

    found = metrics(perturb="extreme", risks="estimate", solver={"steps": 3})
    assert found["stability/argument"] > metrics()["stability/argument"]
    assert 0 < found["estimate/risk/strong_pd/empirical"] < math.inf
    assert math.isfinite(found["estimate/stability/weak"])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("mu", "infinite"), [(1.0, 2), (0.0, 8)])
def test_an_estimate_is_infinite_where_the_closed_form_is(dtype, mu, infinite):
    problem = {"name": "quadratic", "radius": None, "mu": mu}
    sizes = {"samples_per_worker": 10, "rounds": 5, "solver": {"steps": 10}}
    result = distsgda.train(problem, risks="estimate", dtype=dtype, **SMALL, **sizes)
    metrics = {name: float(value) for name, value in result.summary["metrics"].items()}
    pairs = {
        name: (value, metrics[name.replace("estimate/", "")])
        for name, value in metrics.items()
        if "estimate/" in name and ("risk/" in name or "stability/" in name)
    }
    assert sum(exact == math.inf for _, exact in pairs.values()) >= infinite
    for name, (estimate, exact) in pairs.items():
        assert estimate == exact if math.isinf(exact) else math.isfinite(estimate), name


@pytest.mark.parametrize(
    ("gradient", "radius", "limit"),
    [
        (lambda t: 1e-3, math.inf, "inf"),
        (lambda t: 1e-3, 1e12, "None"),
        (lambda t: 1e-3 - 1e-5 * t, math.inf, "None"),
        (lambda t: 1e-3 / (1 + t * t), math.inf, "None"),
        (lambda t: 0.0, math.inf, "None"),
        (lambda t: 2e-6, math.inf, "nan"),
    ],
    ids=["linear", "bounded", "curved", "saturating", "flat", "within_rounding"],
)
def test_only_a_slope_that_lasts_counts_as_unbounded(gradient, radius, limit):
    def slope(point):
        return torch.tensor([gradient(float(point))]), 1e-6 * (1 + float(point))

    search = Search(lambda point: point.clamp(-radius, radius), 1, bool)
    assert str(search.limit_along_gradient(slope, torch.zeros(1))) == limit


def test_the_search_for_replacements_does_not_hide_running_out_of_memory(monkeypatch):
    def exhausted(*_, **__):
        raise RuntimeError("DefaultCPUAllocator: can't allocate memory")

    monkeypatch.setattr(torch, "vmap", exhausted)
    with pytest.raises((RuntimeError, distsgda.DistsgdaError), match="memory"):
        distsgda.train("quadratic", perturb="extreme", rounds=1, engine="loop")
