"""Measurements from the trainer, held against the proved bounds and the paper's formulas."""

import math
import re
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
from scipy.special import stdtrit
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.custom_scalar.layout_pb2 import Layout

import distsgda
from distsgda import Ball, Box, Constants, Problem
from distsgda.algorithms.rules import SGDA
from distsgda.config.schema import Config, ScheduleConfig
from distsgda.metrics.bounds import unmet_by_method
from distsgda.problems.quadratic import quadratic
from distsgda.theory import Plan, printed, proved


def train(problem, **settings):
    return distsgda.train(problem, progress=False, checkpoints=False, **settings)


def random_settings(rng):
    def pick(*options):
        return options[rng.integers(len(options))]

    problem = {
        "name": pick("quadratic", "quadratic", "pl_quadratic"),
        "dim": pick(1, 3),
        "coupling": pick(0.0, 0.5, -2.0),
        "radius": pick(0.3, 2.0),
        "noise": pick(0.2, 1.0),
        "heterogeneity": pick(0.0, 1.0),
        "curvature": pick(0.0, 1.0),
    }
    problem["mu"] = pick(0.2, 1.0, *[0.0, -0.5] * (problem["name"] == "quadratic"))
    decay = {"name": "decay", "alpha": pick(0.0, 0.75), "beta": pick(0.5, 1.0)}
    return {
        "problem": problem,
        "topology": pick("complete", "ring", "star", "matching"),
        "schedule": pick("fixed", "fixed", decay),
        "workers": pick(2, 5, 6),
        "samples_per_worker": pick(1, 4, 50),
        "local_steps": pick(1, 2, 7),
        "batch_size": pick(1, 3, "full"),
        "lr": 10 ** rng.uniform(-2.5, 0.2),
        "perturb": pick("per_worker", "single", "extreme"),
    }


@pytest.mark.parametrize("seed", range(24))
def test_no_measurement_exceeds_a_proved_bound(seed):
    datasets = 12
    result = train(
        **random_settings(np.random.default_rng(seed)),
        replicates={"datasets": datasets, "seeds": 2},
        rounds=30,
        eval_every=3,
        dtype="float64",
        engine="vectorised",
        seed=seed,
    )
    table = result.aggregate.set_index(["metric", "round"]).sort_index()
    errors = (table["mean"] - table["low"]) / stdtrit(datasets - 1, 0.975)
    pairs = [(name, proved.bound_name(name)) for name in table.index.levels[0]]
    pairs = [pair for pair in pairs if pair[1] in result.summary["bounds"]["ceilings"]]
    assert len(pairs) == len(result.summary["bounds"]["ceilings"]) >= 7
    for metric, bound in [*pairs, ("stability/worker", "bound/argument")]:
        least = table["mean"][metric] - 3 * errors[metric]
        assert (least <= table["mean"][bound] * (1 + 1e-9)).all(), metric


def test_the_argument_bound_is_attained():
    """With full batches and no coupling, the push of opposite samples only ever decays."""
    constants = Constants(G=3, L=1, mu=1, Bx=1, By=1, Gamma=2)
    settings = {"schedule": "decay", "local_steps": 3, "batch_size": "full", "eval_every": 1}
    result = one_differing_sample(1, 0, constants, 10, lr=0.3, rounds=20, seeds=1, **settings)
    for prefix in ("", "average/"):
        measured, bound = f"{prefix}stability/argument", f"bound/{prefix}argument"
        np.testing.assert_allclose(result.metrics[measured], result.metrics[bound], rtol=1e-9)


def one_differing_sample(mu, coupling, constants, samples, seeds, **settings):
    """mu(x² − y²)/2 + coupling·xy + ux, where u is 0 except in one sample: +1 in S, −1 in S′."""

    def loss(x, y, u):
        x, y = x["x"], y["y"]
        return mu / 2 * (x * x - y * y) + coupling * x * y + u.mean() * x

    problem = Problem(
        {"x": torch.zeros(())},
        {"y": torch.zeros(())},
        loss,
        project_x=Box(-1, 1),
        project_y=Box(-1, 1),
        constants=constants,
    )
    u = torch.zeros(samples, 1)
    u[0] = 1
    defaults = {"local_steps": 1, "batch_size": 1, "eval_every": settings["rounds"]}
    settings = defaults | settings | {"replicates": {"seeds": seeds}, "dtype": "float64"}
    return train(problem, shards=[u], neighbours=[-u], **settings)


@pytest.mark.parametrize(
    ("mu", "coupling", "lr", "rounds", "samples", "formula", "as_printed", "reference"),
    [
        (0.1, 0.99**0.5, 0.5, 200, 1000, printed.theorem_2, 0.053, 0.384),
        (0.0, 1.0, 0.1, 3000, 10_000, printed.corollary_3, 0.145, 0.485),
    ],
    ids=["theorem 2", "corollary 3"],
)
def test_counterexamples_to_argument_stability(
    mu, coupling, lr, rounds, samples, formula, as_printed, reference
):
    constants = Constants(G=1 + 2**0.5, L=1, mu=mu, Bx=1, By=1, Gamma=2)
    seeds = 400 if rounds < 1000 else 160
    summary = one_differing_sample(
        mu, coupling, constants, samples, seeds, lr=lr, rounds=rounds, average=False
    ).summary
    claim = formula(constants, Plan(workers=1, samples_per_worker=samples, rounds=rounds, lr=lr))
    low, high = summary["intervals"]["stability/argument"]
    assert claim == pytest.approx(as_printed, abs=1e-3)
    assert claim < low < high < summary["metrics"]["bound/argument"]
    assert abs((low + high) / 2 - reference) < high - low


def test_counterexample_to_weak_stability():
    constants = Constants(G=5**0.5, L=1, Bx=1, By=1, Gamma=2, M=1.5)
    settings = {"lr": 0.001, "rounds": 8000, "risks": "estimate", "average": False}
    summary = one_differing_sample(-1, 0, constants, 1000, 12, **settings).summary
    plan = Plan(workers=1, samples_per_worker=1000, rounds=8000, lr=0.001)
    claim = printed.theorem_8_fixed(constants, plan)
    low, high = summary["intervals"]["estimate/stability/weak"]
    assert claim == pytest.approx(0.226, abs=1e-3)
    assert claim < low < 1.82 < high < summary["metrics"]["bound/weak"]


def test_argument_stability_falls_as_one_over_n():
    sizes = [8, 32, 128, 512]
    settings = {"batch_size": "full", "workers": 4, "rounds": 20, "lr": 0.1, "risks": "off"}
    runs = (
        train("quadratic", samples_per_worker=n, replicates={"datasets": 16}, **settings)
        for n in sizes
    )
    measured = [run.summary["metrics"]["stability/argument"] for run in runs]
    assert np.polyfit(np.log(sizes), np.log(measured), 1)[0] == pytest.approx(-1, abs=0.15)


@pytest.mark.parametrize("problem", ["quadratic", "auc"])
def test_extreme_replacements_do_more_damage(problem):
    settings = {"batch_size": "full", "rounds": 20, "samples_per_worker": 60, "risks": "off"}
    random, extreme = (
        train(problem, perturb=perturb, replicates={"datasets": 4}, **settings).summary["metrics"]
        for perturb in ("per_worker", "extreme")
    )
    assert extreme["stability/argument"] > 2 * random["stability/argument"]


def altered(**changes):
    return {"problem": replace(quadratic(workers=2), **changes)}


@pytest.mark.parametrize(
    ("settings", "condition"),
    [
        ({"problem": {"name": "quadratic", "radius": None}}, "problem.radius"),
        ({"algorithm": "extragradient"}, "algorithm=sgda"),
        ({"correction": "tracking"}, "correction=none"),
        ({"compression": "bfloat16"}, "compression=none"),
        ({"lr_dual": 0.5}, "lr_dual"),
        ({"optimizer": "adam"}, "optimizer=sgd"),
        ({"optimizer_dual": torch.optim.NAdam}, "optimizer_dual=same"),
        ({"optimizer": {"weight_decay": 0.1}}, "without optimizer.weight_decay"),
        ({"schedule": "cosine"}, "schedule=fixed or decay"),
        ({"schedule": lambda round, step: 2}, "schedule=fixed or decay"),
        ({"schedule": {"warmup": 2}}, "schedule.warmup=0"),
        ({"clip_norm": 1}, "without clip_norm"),
        (altered(constants=None), "no constants"),
        (altered(project_y=None), "project_y"),
        (altered(project_x=Ball(1.1)), "project_x"),
        (altered(project_x=Box(-1, 0.1)), "project_x"),
        (altered(x={"w": torch.ones(4)}), "start point"),
        (altered(primal_loss=quadratic(workers=2).loss), "primal_loss"),
        (altered() | {"data": (torch.ones(9, 4), torch.ones(9, 4), torch.ones(9))}, "other rows"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_no_bound_is_logged_where_the_proofs_do_not_reach(settings, condition, capsys):
    defaults = {"problem": "quadratic", "workers": 2, "rounds": 1, "engine": "loop"}
    result = distsgda.train(**(defaults | settings))
    assert not [name for name in result.metrics if name.startswith("bound/")]
    [line] = [line for line in capsys.readouterr().out.splitlines() if line.startswith("bounds")]
    assert condition in line and condition in result.summary["bounds"]["unmet"][0]


@pytest.mark.parametrize(
    ("problem", "reasons"),
    [
        ("quadratic", "they are proved for optimizer=sgd, runs without clip_norm"),
        (altered(constants=None)["problem"], "the problem states no constants"),
    ],
    ids=["constants", "none"],
)
def test_several_reasons_make_one_short_line(problem, reasons, capsys):
    recipe = {"optimizer": {"name": "adamw", "weight_decay": 0.1}, "clip_norm": 1}
    distsgda.train(problem, workers=2, rounds=1, engine="loop", **recipe)
    assert f"none: {reasons}\n" in capsys.readouterr().out


def test_a_changing_graph_keeps_only_the_bounds_that_need_no_lambda():
    result = train("quadratic", participation=0.5, rounds=1, engine="loop")
    assert {"bound/argument", "bound/gap/strong_pd"} <= set(result.metrics)
    assert not [name for name in result.metrics if name.startswith("bound/average/risk")]
    assert "bound/consensus" not in result.metrics
    assert "participation=1" in result.summary["bounds"]["unmet"][0]


def test_fixed_rows_get_no_bound_on_gaps_and_empty_bounds_are_marked(capsys):
    result = distsgda.train({"name": "auc", "radius": 1.0}, rounds=40)
    assert not [name for name in result.metrics if name.startswith("bound/") and "gap" in name]
    assert result.summary["metrics"]["bound/argument"] == pytest.approx(2 * math.sqrt(7))
    assert "bound/argument" in result.summary["bounds"]["say_nothing"]
    assert "bound/consensus" in result.summary["bounds"]["ceilings"]
    assert "bound/argument (says nothing)" in capsys.readouterr().out


def test_bounds_use_the_smallest_shard():
    constants = Constants(G=3, L=1, mu=1, Bx=1, By=1)
    problem = replace(quadratic(workers=2), draw=None, constants=constants)
    shards = [quadratic(workers=2).draw(np.random.default_rng(0), 0, n) for n in (40, 7)]
    result = train(problem, shards=shards, neighbours=shards, rounds=3, local_steps=2, lr=0.1)
    plan = Plan(samples_per_worker=7, rounds=3, local_steps=2, lr=0.1)
    expected = proved.argument_stability(constants, plan)
    assert result.summary["metrics"]["bound/argument"] == pytest.approx(expected)


def test_a_longer_run_resumes_with_the_same_bounds_and_risks():
    settings = {
        "eval_every": 2,
        "progress": False,
        "replicates": {"seeds": 2},
        "perturb": "extreme",
    }
    distsgda.train("quadratic", rounds=4, out="resumed", **settings)
    resumed, whole = (
        distsgda.train("quadratic", rounds=8, out=out, **settings) for out in ("resumed", "whole")
    )
    assert resumed.aggregate.equals(whole.aggregate) and resumed.metrics.equals(whole.metrics)
    assert whole.metrics["bound/argument"].notna().all()


def test_the_dashboard_draws_each_bound_with_its_measurement():
    result = train("quadratic", rounds=2, replicates={"datasets": 2, "seeds": 2})
    events = EventAccumulator(str(result.folder / "tensorboard")).Reload()
    stored = events.Tensors("custom_scalars__config__")[0].tensor_proto.string_val[0]
    [section] = [c for c in Layout.FromString(stored).category if c.title == "Bounds"]
    assert len(section.chart) == len(result.summary["bounds"]["ceilings"])
    for chart in section.chart:
        tags = [tag for tag in events.Tags()["scalars"] if re.match(chart.multiline.tag[0], tag)]
        bound, metric = sorted(tags, key=lambda tag: not tag.startswith("bound/"))
        assert bound == proved.bound_name(metric)


def test_a_setting_or_a_value_that_is_new_to_the_proofs_gets_no_bound():
    @dataclass
    class Later(Config):
        noise_scale: float | None = None

    assert not [*unmet_by_method(Later(), SGDA())]
    assert "noise_scale" in next(unmet_by_method(Later(noise_scale=1.0), SGDA()))
    assert "schedule" in next(unmet_by_method(Config(schedule=ScheduleConfig("cyclic")), SGDA()))
