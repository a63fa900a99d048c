"""What users' code may do, what it is told when it may not, and what is left untouched."""

import array
import collections
import copy
import io
import itertools
import logging
import os
import queue
import random
import threading
import traceback
import warnings

import model_zoo as zoo
import numpy as np
import pytest
import torch
from support import on_ranks
from torch import nn

import distsgda
from distsgda import InputError, Problem
from distsgda.engine import inplace, selection
from distsgda.seeding import global_state


def train(problem, **settings):
    return zoo.train(problem, **{"engine": "loop"} | settings)


def assert_same_state(module, earlier):
    torch.testing.assert_close(module.state_dict(), earlier.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_modules_and_generators_stay_as_they_were_whatever_the_grad_mode(context):
    generator, x = torch.Generator().manual_seed(3), zoo.mlp(nn.BatchNorm1d(5), nn.Dropout())

    def loss(x, y, batch):
        noise = torch.rand((), generator=generator) + np.random.rand() + random.random()
        return zoo.versus(x, y, batch) * noise

    earlier, private = copy.deepcopy(x), generator.get_state()
    problem = zoo.against_linear(x, loss)
    state = global_state()
    with context():
        result = train(problem)
    assert result.metrics["distance_from_start"].iloc[-1] > 1e-3
    assert global_state() == state and torch.equal(generator.get_state(), private)
    assert torch.get_default_dtype() == torch.float32
    assert_same_state(x, earlier)
    assert x.training and all(p.requires_grad and p.grad is None for p in x.parameters())


def test_functions_that_use_the_original_players_are_refused():
    net, w = zoo.mlp(nn.BatchNorm1d(5)), torch.ones(16, dtype=torch.float64)
    earlier = copy.deepcopy(net.double())
    with pytest.raises(InputError, match=r"loss uses the original x\.0\."):
        train(zoo.against_linear(net, lambda x, y, batch: zoo.versus(net, y, batch)))
    with pytest.raises(InputError, match="metrics uses the original"):
        train(zoo.against_linear(net, metrics=lambda x, y, b: {"h": net(b["rows"]).mean()}))
    with pytest.raises(InputError, match=r"loss uses the original x\.w"):
        train(Problem({"w": w}, {}, lambda x, y, batch: (batch["rows"] @ w).mean()))
    assert_same_state(net, earlier)
    net.listed = [net[0].weight]
    with pytest.raises(InputError, match=r"loss uses the original x\.0\.weight"):
        train(zoo.against_linear(net, lambda x, *rest: zoo.versus(x, *rest) + x.listed[0].sum()))

    anchored = Problem({"w": w}, {}, lambda x, y, batch: (x["w"] - 2 * w).square().sum())
    expected = 2 - (1 - 2 * zoo.LR) ** (zoo.ROUNDS * zoo.STEPS)
    torch.testing.assert_close(train(anchored).x["w"], expected * w)


@pytest.mark.parametrize(
    "weight",
    [lambda n: 1 / (1 + n), lambda n: 1 + (n % 8 == 7), lambda n: 1 + (n > 60)],
    ids=["annealed", "every so often", "after a warm-up"],
)
def test_a_loss_that_depends_on_a_counter_is_refused(weight):
    calls = itertools.count()
    problem = zoo.against_linear(zoo.mlp(), lambda *given: zoo.versus(*given) * weight(next(calls)))
    with pytest.raises(InputError, match="same step gave two results"):
        train(problem, engine="auto", rounds=5)


def late_change():
    return [1] * 50 + list(range(2, 2000))


def from_a_loop():
    for weight in late_change():  # noqa: UP028
        yield weight


def simple_queue():
    waiting = queue.SimpleQueue()
    for weight in late_change():
        waiting.put(weight)
    return waiting.get


class Counting(dict):
    calls = 0

    def __call__(self):
        self.calls += 1
        return late_change()[self.calls]


SCHEDULES = {
    "generator": lambda: from_a_loop().__next__,
    "chain": lambda: itertools.chain(late_change()).__next__,
    "map": lambda: map(float, late_change()).__next__,
    "flat array": lambda: np.array(late_change()).flat.__next__,
    "array": lambda: array.array("d", late_change()[::-1]).pop,
    "text": lambda: io.StringIO("\n".join(map(str, late_change()))).readline,
    "user list": lambda: collections.UserList(late_change()[::-1]).pop,
    "queue": simple_queue,
    "dict with attributes": Counting,
}


@pytest.mark.parametrize("name", SCHEDULES)
def test_a_schedule_from_any_kind_of_object_is_refused(name):
    weight = SCHEDULES[name]()
    problem = Problem({"w": torch.zeros(())}, {}, lambda x, y, b: (x["w"] - float(weight())) ** 2)
    with pytest.raises(InputError, match="same step gave two results"):
        train(problem, engine="auto", rounds=5)


def test_objects_that_a_step_leaves_alone_do_not_cost_it_the_fast_engine():
    idle = [logging.getLogger("own"), threading.Lock(), os.environ, from_a_loop(), iter([1])]
    problem = zoo.against_linear(zoo.mlp(), lambda *given: zoo.versus(*given) * len(idle))
    assert train(problem, engine="auto").summary["layout"]["engine"] == "vectorised"


def test_only_a_whole_player_without_a_gradient_is_pointed_out():
    def detached(x, y, batch):
        return y(x(batch["rows"]).detach()).mean()

    with pytest.warns(UserWarning, match="x gets no gradient from the loss"):
        train(zoo.against_linear(zoo.mlp(), detached))
    with warnings.catch_warnings(action="error", category=UserWarning):
        train(zoo.against_linear(zoo.mlp(), detached, primal_loss=zoo.versus))
        train(zoo.against_linear(zoo.mlp(), detached), lr=0)
        train(zoo.empty_player())
        train(zoo.strided_gradients_and_constants())


@pytest.mark.parametrize("allocate", [bytearray, torch.empty])
@pytest.mark.parametrize("stage", ["trace_step", "vectorise", "folded"])
def test_running_out_of_memory_is_not_taken_for_an_untraceable_step(monkeypatch, stage, allocate):
    def fails(*arguments):
        try:
            allocate(2**60)
        except Exception as error:
            raise ValueError("As the compiler wraps its errors.") from error

    monkeypatch.setattr(selection, stage, fails)
    with pytest.raises((MemoryError, RuntimeError)):
        train(zoo.empty_player(), engine="auto")


def test_an_unseeded_generator_is_refused():
    def loss(*given):
        return zoo.versus(*given) * np.random.default_rng().random()

    with pytest.raises(InputError, match="same step gave two results"):
        train(zoo.against_linear(zoo.mlp(), loss))


def clips_by_assignment(x, y, batch):
    y.weight.data = y.weight.data.clamp(-0.01, 0.01)
    return zoo.versus(x, y, batch)


def test_unusable_problems_are_refused_with_the_cause():
    shared = zoo.mlp()
    for problem, cause in [
        (zoo.against_linear(shared, lambda x, y, b: y(x(b["rows"]))), r"use \.mean\(\)"),
        (zoo.against_linear(shared, clips_by_assignment), "project_y"),
        (zoo.against_linear(shared, project_x={"w": distsgda.Ball(1)}), "project_x names w"),
        (zoo.against_linear(nn.LazyLinear(3)), "call its module once"),
        (zoo.against_linear(torch.zeros(3)), "a dict of tensors"),
        (Problem(shared, shared, zoo.versus), "one player"),
        (lambda data, width: None, "width"),
    ]:
        with pytest.raises(InputError, match=cause):
            train(problem)


def test_an_exception_in_a_loss_keeps_its_traceback():
    matrix = torch.eye(16)

    def mixes_precisions(x, y, batch):
        return y(x(batch["rows"] @ matrix)).mean()

    with pytest.raises(
        RuntimeError, match=r"casts the players and the data to torch\.float64"
    ) as e:
        train(zoo.against_linear(zoo.mlp(), mixes_precisions), engine="auto")
    assert "mixes_precisions" in [frame.name for frame in traceback.extract_tb(e.tb)]


def test_a_fast_engine_that_misses_a_tiny_update_is_not_used(monkeypatch):
    """The gradient vanishes at the start, and beside `large` the update is nothing."""
    x, y = {"large": torch.full((50,), 1e3), "w": torch.zeros(2)}, {"v": torch.zeros(2)}
    problem = Problem(x, y, lambda x, y, batch: x["w"] @ y["v"])
    settings = {"engine": "inplace", "lr": 1e-7, "dtype": "float32"}
    train(problem, **settings)

    def without_w(graph):
        output = graph.graph.output_node()
        large, _, v, *others = output.args[0]
        output.args = ([large, graph.graph.find_nodes(op="placeholder")[1], v, *others],)
        return in_place(graph)

    in_place = inplace.in_place
    monkeypatch.setattr(inplace, "in_place", without_w)
    with pytest.raises(InputError, match="another result than the plain one"):
        train(problem, **settings)


def trained_from_own_seed():
    torch.manual_seed(int(os.environ["RANK"]))
    return {name: t.numpy() for name, t in train(zoo.frozen_and_tied()).tensors.items()}


def test_all_ranks_start_from_the_weights_of_rank_0():
    expected = zoo.plain_loop(zoo.build(zoo.frozen_and_tied))
    for tensors in on_ranks(2, trained_from_own_seed):
        for name, values in tensors.items():
            np.testing.assert_allclose(values, expected[name], atol=1e-12)


@pytest.mark.parametrize(
    ("projection", "inside"),
    [
        (distsgda.Ball(0.5), lambda v: v / v.norm().clamp(min=1) / 2),
        (distsgda.Box(-0.2, 0.3), lambda v: v.sigmoid() / 2 - 0.2),
        (distsgda.Simplex(), lambda v: (3 * v).softmax(0)),
    ],
)
def test_projections_give_the_nearest_allowed_point(projection, inside):
    generator = torch.Generator().manual_seed(0)
    points = torch.randn(30, 5, generator=generator, dtype=torch.float64)
    allowed = torch.stack([inside(point) for point in points])
    for point, own in zip(points, allowed, strict=True):
        nearest = projection({"v": point})["v"]
        torch.testing.assert_close(projection({"v": own})["v"], own)
        torch.testing.assert_close(projection({"v": nearest})["v"], nearest)
        assert ((allowed - nearest) @ (point - nearest)).max() < 1e-12


def test_load_gives_tensors_alone_and_modules_with_the_problem():
    trunk = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)).requires_grad_(False)
    x, y = zoo.mlp(nn.utils.spectral_norm(nn.Linear(5, 5))), nn.Linear(3, 1)
    x(torch.zeros(2, 16))  # This leaves a weight on the module that deepcopy refuses.
    problem = Problem(nn.Sequential(x, trunk), nn.Sequential(trunk, y), zoo.versus)
    result = train(problem)
    bare, full = distsgda.load(result.folder), distsgda.load(result.folder, problem)
    assert bare.metrics.equals(result.metrics)
    torch.testing.assert_close(bare.y, dict(full.y.state_dict()), rtol=0, atol=0)
    x, y = full.x.eval(), full.y.eval()
    objective = np.mean([zoo.versus(x, y, shard).item() for shard in zoo.shards()])
    assert objective == pytest.approx(result.metrics["objective/train"].iloc[-1], rel=1e-12)
    with pytest.raises(InputError, match="other tensors"):
        _ = distsgda.load(result.folder, zoo.build(zoo.batch_norm)).x
