"""Optimizers, schedules, clipping and critic steps, against a plain loop with torch.optim."""

import math
import runpy
import sys
from functools import partial
from pathlib import Path

import pandas as pd
import pytest
import torch
import yaml
from torch import nn, optim

import distsgda
from distsgda.algorithms import BUILT_IN, Alternating, Point, Step
from distsgda.config import compose
from distsgda.errors import InputError
from distsgda.training.api import run_training
from distsgda.training.setup import TrainingArguments

WORKERS, ROUNDS, STEPS, LR, LR_DUAL = 4, 4, 3, 0.02, 0.05
RING = (torch.eye(4) + torch.eye(4).roll(1, 0) + torch.eye(4).roll(-1, 0)).double() / 3
SHARDS = list(torch.randn(WORKERS, 6, 3, generator=torch.Generator().manual_seed(0)).double())
BASE = {"shards": SHARDS, "topology": "ring", "rounds": ROUNDS, "local_steps": STEPS}
BASE |= {"batch_size": "full", "dtype": "float64", "lr": LR, "lr_dual": LR_DUAL, "risks": "off"}
BASE |= {"perturb": "none", "shadow": "off", "progress": False}


def players(bias=True):
    with torch.random.fork_rng():
        torch.manual_seed(1)
        return nn.Linear(3, 2, bias).double(), nn.Linear(2, 2, bias).double()


def loss(x, y, batch):
    hidden = x(batch).tanh()
    return (y(hidden) * batch[:, :2]).mean() + (hidden - 1).square().mean()


def train(bias=True, **settings):
    return distsgda.train(distsgda.Problem(*players(bias), loss), **BASE | settings)


def plain_loop(
    optimizer, dual=None, factor=lambda step: 1, clip=None, dual_steps=0, mix_state=False, bias=True
):
    """The worker average after a plain loop. Without `dual_steps`, both players step at once."""
    models = [players(bias) for _ in SHARDS]
    torch.set_default_dtype(torch.float64)  # NAdam keeps a running product in this.
    try:
        optimizers = [
            (
                optimizer([*x.parameters()], lr=LR),
                (dual or optimizer)([*y.parameters()], lr=LR_DUAL),
            )
            for x, y in models
        ]
        schedulers = [optim.lr_scheduler.LambdaLR(o, factor) for pair in optimizers for o in pair]
        tensors = [[*x.parameters(), *y.parameters()] for x, y in models]
        for _ in range(ROUNDS):
            for _ in range(STEPS):
                for (x, y), pair, shard in zip(models, optimizers, SHARDS, strict=True):
                    for movers in [[0], *[[1]] * dual_steps] if dual_steps else [[0, 1]]:
                        for mover in movers:
                            pair[mover].zero_grad()
                            own = [*(x, y)[mover].parameters()]
                            ((1, -1)[mover] * loss(x, y, shard)).backward(inputs=own)
                            if clip:
                                nn.utils.clip_grad_norm_(own, clip)
                        for mover in movers:
                            pair[mover].step()
                for scheduler in schedulers:
                    scheduler.step()
            mix(tensors)
            if mix_state:
                states = [[s for o in pair for s in o.state.values()] for pair in optimizers]
                mix([[t for state in own for t in state.values() if t.ndim] for own in states])
    finally:
        torch.set_default_dtype(torch.float32)
    return [torch.stack(each).mean(0) for each in zip(*tensors, strict=True)]


@torch.no_grad()
def mix(tensors):
    for each in zip(*tensors, strict=True):
        for own, mixed in zip(each, torch.tensordot(RING, torch.stack(each), 1), strict=True):
            own.copy_(mixed)


def assert_agrees(result, expected):
    found = [*result.x.parameters(), *result.y.parameters()]
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-9)


def warm_cosine(step):
    if step < STEPS:
        return (step + 1) / STEPS
    return (1 + math.cos(math.pi * (step - STEPS) / ((ROUNDS - 1) * STEPS))) / 2


def without_decay_of_biases(parameters, lr):
    weights, biases = ([p for p in parameters if p.ndim == ndim] for ndim in (2, 1))
    groups = [{"params": weights}, {"params": biases, "weight_decay": 0.0, "lr": 2 * lr}]
    return optim.AdamW(groups, lr=lr, weight_decay=0.3)


class Counting(optim.Optimizer):
    """Keeps a Python number and a tensor that does not start at 0."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for parameter in group["params"]:
                state = self.state[parameter]
                state.setdefault("first", parameter.clone())
                state["count"] = state.get("count", 0) + 1
                pull = [0.5, 0.1][state["count"] % 2] * (parameter - state["first"])
                parameter -= group["lr"] * (parameter.grad + pull)


RECIPE = {"schedule": {"name": "cosine", "warmup": 1}, "clip_norm": 0.3}
slow = partial(pytest.param, marks=pytest.mark.slow)
COMMON = {
    "sgd": partial(optim.SGD, momentum=0.9, nesterov=True, weight_decay=0.1),
    "adamw": partial(optim.AdamW, weight_decay=0.1),
    "rmsprop": partial(optim.RMSprop, momentum=0.5, centered=True),
    "nadam": optim.NAdam,
}


def check_recipe(optimizer, engine):
    result = train(optimizer=optimizer, engine=engine, **RECIPE)
    assert_agrees(result, plain_loop(optimizer, factor=warm_cosine, clip=0.3))
    return result.summary["layout"]["engine"]


@pytest.mark.parametrize("engine", ["loop", "vectorised", slow("inplace"), slow("compiled")])
@pytest.mark.parametrize("name", COMMON)
def test_workers_equal_a_plain_loop_with_a_schedule_and_clipping(name, engine):
    assert check_recipe(COMMON[name], engine) == engine


@pytest.mark.parametrize(
    ("optimizer", "engine"),
    [
        (without_decay_of_biases, "inplace"),
        slow(partial(optim.Adam, amsgrad=True, weight_decay=0.1, betas=(0.0, 0.9)), "vectorised"),
        slow(optim.Adamax, "vectorised"),
        slow(optim.Adadelta, "vectorised"),
        slow(partial(optim.Adagrad, lr_decay=0.1), "vectorised"),
    ],
)
def test_other_elementwise_optimizers_take_the_fast_engines(optimizer, engine):
    check_recipe(optimizer, engine)


@pytest.mark.parametrize(
    "optimizer",
    [
        optim.Adafactor,
        Counting,
        partial(optim.SGD, momentum=0.9, dampening=0.5),
        slow(partial(optim.SGD, momentum=0.9, dampening=0.5, fused=True)),
        slow(partial(optim.Adagrad, initial_accumulator_value=0.1)),
        *map(slow, (optim.RAdam, optim.Rprop, optim.ASGD)),
    ],
)
def test_any_other_optimizer_takes_the_loop(optimizer):
    assert check_recipe(optimizer, "auto") == "loop"


def test_muon_equals_a_plain_loop_and_says_why_it_is_slower(capsys):
    result = train(bias=False, optimizer=optim.Muon, progress=True)
    assert "its optimizer, Muon, has no traced form" in capsys.readouterr().out
    assert_agrees(result, plain_loop(optim.Muon, bias=False))


def test_critic_steps_equal_a_plain_loop_with_an_optimizer_for_each_player():
    result = train(
        algorithm={"name": "alternating", "dual_steps": 3},
        optimizer={"name": "adam", "betas": [0.5, 0.9]},
        optimizer_dual={"name": "adamw"},
    )
    assert result.summary["layout"]["engine"] == "vectorised"
    assert_agrees(
        result, plain_loop(partial(optim.Adam, betas=(0.5, 0.9)), optim.AdamW, dual_steps=3)
    )


def test_each_critic_step_has_a_fresh_batch():
    def fit(x, y, batch):
        return -(batch @ y["w"] - 1).square().mean()

    same = BASE | {"problem": distsgda.Problem({}, {"w": torch.zeros(3)}, fit), "engine": "loop"}
    same |= {"batch_size": 2, "optimizer": "adam"}
    found = distsgda.train(**same, algorithm={"name": "alternating", "dual_steps": 3})
    expected = distsgda.train(**same | {"local_steps": 3 * STEPS})
    torch.testing.assert_close(found.y, expected.y, rtol=0, atol=1e-12)


@pytest.mark.parametrize("rule", [Alternating(4), *(rule() for rule in BUILT_IN.values())])
def test_a_rule_takes_as_many_gradients_as_it_says(rule):
    z, batches = Point({"w": torch.ones(1)}, {"w": torch.ones(1)}), []

    def field(at, batch=0):
        batches.append(batch)
        return at

    rule.step(z, rule.init(z), Step(field, lambda at: at, z, torch.tensor(0)))
    assert len(batches) == rule.gradients_per_step
    assert set(batches) == set(range(rule.batches_per_step))


@pytest.mark.parametrize(
    "settings",
    [
        {"optimizer": {"momentum": 0.5}},
        slow({"algorithm": {"name": "alternating", "dual_steps": 2}}),
    ],
)
def test_tracking_reaches_the_saddle_point_of_unlike_shards(settings):
    same = {"problem": {"name": "quadratic", "radius": None}, "batch_size": "full", "lr": 0.1}
    same |= {"workers": 2, "dtype": "float64", "shadow": "off", "risks": "off", "progress": False}
    same["average"] = False
    tracked = distsgda.train(**same | settings, correction="tracking", local_steps=3, rounds=100)
    saddle = distsgda.train(**same, local_steps=1, rounds=300)
    torch.testing.assert_close(tracked.tensors, saddle.tensors, rtol=0, atol=1e-6)
    assert tracked.summary["metrics"]["consensus"] < 1e-6


def test_adam_keeps_a_fast_engine_with_dropout_and_a_bias_before_batch_norm():
    def network():
        return nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2), nn.Dropout(0.2))

    with torch.random.fork_rng():
        torch.manual_seed(0)
        problem = distsgda.Problem(network(), nn.Linear(2, 2), loss)
    settings = BASE | RECIPE | {"dtype": "float32", "shadow": "inline", "optimizer": "adamw"}
    metrics = distsgda.train(problem, **settings, engine="vectorised").metrics
    assert metrics["distance_from_start"].all() and not metrics["stability/argument"].any()


def test_the_command_line_names_what_python_passes_and_its_config_repeats_the_run():
    overrides = ["problem=quadratic", "rounds=2", "engine=loop", "risks=off", "optimizer=adamw"]
    overrides += ["optimizer.betas=[0,0.9]", "optimizer_dual=sgd", "optimizer_dual.momentum=0.5"]
    overrides += ["schedule=linear", "algorithm=alternating", "algorithm.dual_steps=2"]
    named = run_training(TrainingArguments(compose(overrides)), progress=False)
    stored = yaml.safe_load((named.folder / "config.yaml").read_text())
    objects = {"optimizer": partial(optim.AdamW, betas=(0, 0.9))}
    objects["optimizer_dual"] = partial(optim.SGD, momentum=0.5)
    for out, changes in (("stored", {}), ("objects", objects)):
        again = distsgda.train(**stored | changes | {"out": out}, progress=False)
        assert again.summary["identity"] == named.summary["identity"]
        assert again.metrics.equals(named.metrics)


def test_a_study_varies_the_optimizer():
    result = distsgda.study(
        problem="quadratic",
        risks="off",
        engine="loop",
        workers=2,
        rounds=2,
        replicates={"datasets": 2, "seeds": 1},
        jobs=0,
        progress=False,
        vary={"optimizer": ["sgd", optim.AdamW, optim.NAdam]},
        report=False,
    )
    table = pd.read_csv(result.folder / "results.csv")
    distances = table.groupby("optimizer")["distance_from_start"].mean()
    assert set(distances.index) == {"sgd", "adamw", "NAdam"} and distances.is_unique


def test_y_takes_the_options_of_x_that_it_does_not_replace():
    result = train(
        optimizer={"momentum": 0.5, "weight_decay": 0.2},
        optimizer_dual={"weight_decay": 0},
        engine="loop",
    )
    dual = partial(optim.SGD, momentum=0.5)
    assert_agrees(result, plain_loop(partial(dual, weight_decay=0.2), dual))


@pytest.mark.parametrize("optimizer", [optim.Adam, optim.Adafactor])
def test_mix_state_mixes_the_moments_and_counts_their_bytes(optimizer):
    kept, mixed = (train(optimizer=optimizer, mix_state=on, engine="loop") for on in (False, True))
    assert_agrees(mixed, plain_loop(optimizer, mix_state=True))
    ratio = mixed.metrics["bytes_sent"].iloc[-1] / kept.metrics["bytes_sent"].iloc[-1]
    assert ratio == pytest.approx(3 if optimizer is optim.Adam else (14 + 13) / 14)


def test_the_rule_adam_is_torchs_adam():
    expected = plain_loop(partial(optim.Adam, betas=(0.5, 0.999)))
    assert_agrees(train(algorithm="adam", engine="vectorised"), expected)


@pytest.mark.parametrize(
    ("schedule", "factor"),
    [
        ({"name": "linear", "final": 0.2, "horizon": 3}, lambda s: 1 - 0.8 * min(s / 9, 1)),
        ({"name": "step", "step_size": 2, "gamma": 0.5}, lambda s: 0.5 ** (s // 6)),
        ({"name": "fixed", "warmup": 2}, lambda s: min((s + 1) / 6, 1)),
        # It fails after the run's last round.
        (lambda round, step: [1, 0, 3, 2][round - 1] / (step + 1), None),
    ],
)
def test_schedules_equal_a_plain_loop(schedule, factor):
    factor = factor or (lambda s: [1, 0, 3, 2, 0][s // STEPS] / (s % STEPS + 1))
    assert_agrees(train(schedule=schedule, engine="loop"), plain_loop(optim.SGD, factor=factor))


@pytest.mark.slow
def test_the_wgan_gp_example_learns_the_digits(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["wgan_gp.py", "40"])
    with torch.random.fork_rng():
        names = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "wgan_gp.py"))
    assert names["mean_error"] < 0.2  # An untrained generator has 0.5.
    assert names["samples"].std(0).mean() > 0.25


@pytest.mark.parametrize("optimizer", [optim.NAdam, optim.Adafactor])
def test_a_resumed_run_has_its_optimizers_state_and_its_schedule(optimizer):
    same = {"optimizer": optimizer, "schedule": {"name": "cosine", "horizon": 4}, "engine": "loop"}
    train(rounds=2, out="resumed", **same)
    resumed, whole = (train(out=out, **same).tensors for out in ("resumed", "whole"))
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        (
            {"schedule": "cosine", "rounds": 2},
            {"schedule": "cosine"},
            "horizon was 2, and is now 4",
        ),
        ({"optimizer": "adam"}, {"optimizer": optim.AdamW}, "optimizer was adam, and is now adamw"),
        ({"optimizer": optim.NAdam}, {"optimizer": partial(optim.NAdam, eps=1)}, "other code"),
        ({"schedule": lambda round, step: 1}, {"schedule": lambda round, step: 2}, "other code"),
    ],
)
def test_the_optimizer_and_the_schedule_belong_to_the_runs_identity(first, second, message):
    train(out="run", engine="loop", **first)
    with pytest.raises(InputError, match=message):
        train(out="run", engine="loop", **second)


class CountsInSelf(optim.SGD):
    def step(self):
        self.count = getattr(self, "count", 0) + 1
        super().step()


class Growing(Counting):
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter].setdefault("past", []).append(parameter.grad)


class NeverMoves(distsgda.Algorithm):
    def step(self, z, state, step):
        return z - step.lr * step.field(z), state


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"optimizer": optim.LBFGS}, "LBFGS evaluates the loss itself"),
        ({"optimizer_dual": optim.SparseAdam}, "optimizer_dual=SparseAdam needs sparse"),
        ({"optimizer": optim.Muon}, "optimizer of x cannot be built: Muon only supports 2D"),
        ({"optimizer": CountsInSelf}, "changes its own attributes"),
        ({"optimizer": Growing}, "changes its entries"),
        ({"optimizer": optim.SGD([torch.zeros(1)])}, "not an instance of SGD"),
        ({"optimizer": partial(optim.Adam, lr=0.1)}, "pass lr=0.1"),
        ({"optimizer": {"name": "adam", "momentum": 0.9}}, "belongs to optimizer=sgd or rmsprop"),
        ({"optimizer_dual": partial(optim.Adam, maximize=True)}, "y maximises already"),
        ({"optimizer": lambda parameters, lr: optim.Adam(parameters)}, "ignores the rate"),
        ({"optimizer": "python"}, "came from Python"),
        ({"optimizer": "adam", "algorithm": "adam"}, "use algorithm=sgda"),
        ({"optimizer": "adam", "algorithm": NeverMoves()}, "never calls step.move"),
        ({"optimizer": "adam", "correction": "tracking"}, "only with optimizer=sgd"),
        ({"mix_state": True, "compression": "topk"}, "cannot go with compression"),
        ({"schedule": {"name": "cosine", "warmup": 4}}, "counts rounds"),
        ({"schedule": {"name": "linear", "horizon": 3}}, "rate is 0 after"),
        ({"schedule": {"name": "step", "horizon": 3}}, "belongs to schedule=cosine or linear"),
        ({"schedule": lambda step: 1}, "take the round and the step"),
        ({"schedule": lambda round, step: 2 - round}, r"schedule\(4, 2\) returned -2"),
        ({"schedule": optim.lr_scheduler.StepLR}, "In place of torch's schedulers"),
        ({"algorithm": {"name": "alternating", "dual_steps": 0}}, "use 1 to"),
    ],
)
def test_what_cannot_work_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        train(**settings)
