"""Methods that are round hooks give what NumPy gives, and count what they send."""

import numpy as np
import pytest
import torch
from methods import ClientSampling, HybridTracking, RobustAveraging, ServerStep, WithHook

import distsgda
from distsgda import HookState, InputError, RoundHook, randomness, topology
from distsgda.config.schema import TopologyConfig

WORKERS, ROUNDS, LR = 5, 6, 0.1
MEANS = np.arange(2.0 * WORKERS).reshape(WORKERS, 2)
CURVATURES = 1 + np.arange(WORKERS)[:, None] / 2
RING = topology.build(TopologyConfig("ring"), WORKERS).matrix(1).toarray()
ROW_BYTES = 2 * 8


def field(z):
    return CURVATURES * (z - MEANS)


def train(hook, **settings):
    def loss(x, y, batch):
        return (batch[1] * (x["w"] - batch[0]).square()).sum(1).mean() / 2

    shards = [
        (mean[None], curvature[None]) for mean, curvature in zip(MEANS, CURVATURES, strict=True)
    ]
    problem = distsgda.Problem({"w": torch.zeros(2)}, {}, loss)
    settings = {"rounds": ROUNDS, "lr": LR, "dtype": "float64", "perturb": "none"} | settings
    return distsgda.train(problem, shards=shards, algorithm=WithHook(hook), **settings)


def local_steps(z, count):
    return z if count == 0 else local_steps(z - LR * field(z), count - 1)


def uniform(round, count):
    return randomness.uniform(
        randomness.keys(0, randomness.Stream.HOOKS, 0, round, np.arange(count))
    )


def assert_ends_at(result, z, rows_a_round):
    np.testing.assert_allclose(result.x["w"], z.mean(0), rtol=1e-12)
    distance = result.metrics["distance_from_start"].iloc[-1]
    assert distance == pytest.approx(np.linalg.norm(z.mean(0)), rel=1e-12)
    assert result.metrics["bytes_sent"].iloc[-1] == ROUNDS * rows_a_round * ROW_BYTES


@pytest.mark.parametrize("engine", ["loop", "vectorised", "inplace"])
def test_a_server_step(engine):
    z = np.zeros_like(MEANS)
    for _ in range(ROUNDS):
        z = z + 1.5 * (RING @ local_steps(z, 3) - z)
    result = train(ServerStep(1.5), topology="ring", local_steps=3, engine=engine)
    assert_ends_at(result, z, rows_a_round=2 * WORKERS)


def test_client_sampling():
    z = np.zeros_like(MEANS)
    for round in range(1, ROUNDS + 1):
        z[:] = local_steps(z, 3)[uniform(round, WORKERS).argsort()[:2]].mean(0)
    assert_ends_at(train(ClientSampling(2), local_steps=3), z, rows_a_round=2 * (WORKERS - 1))


@pytest.mark.parametrize("engine", ["loop", "vectorised", "inplace"])
def test_weights_over_workers_and_a_snapshot_within_the_round(engine):
    z, snapshot, weights = np.zeros_like(MEANS), np.zeros(2), np.full(WORKERS, 1 / WORKERS)
    for round in range(1, ROUNDS + 1):
        draws, scores = uniform(round, 1 + WORKERS), (field(snapshot) ** 2).sum(1)
        drawn = np.argmin(-np.log(draws[1:]) / weights)
        snapshot = local_steps(z, 1 + int(3 * draws[0]))[drawn]
        z[:] = local_steps(z, 3)[drawn]
        weights *= np.exp(0.1 * scores / WORKERS)
        weights /= weights.sum()
    result = train(RobustAveraging(WORKERS, 3), local_steps=3, engine=engine)
    assert_ends_at(result, z, rows_a_round=2 * (WORKERS - 1) * (2 + WORKERS / 2))


def test_two_mixings_in_a_round():
    z = old_z = g = v = np.zeros_like(MEANS)
    for round in range(ROUNDS):
        new = field(z) + 0.9 * (round > 0) * (g - field(old_z))
        v, g, old_z = RING @ (v + new - g), new, z
        z = RING @ (z - LR * v)
    result = train(HybridTracking(0.1), topology="ring", local_steps=1)
    assert_ends_at(result, z, rows_a_round=4 * WORKERS)


class Declares(RoundHook):
    def __init__(self, **state):
        self.state = state


class DrawsItself(RoundHook):
    def __init__(self, when):
        self.when = when

    def before_steps(self, round):
        if round.number == self.when:
            round.state["z"].add_(torch.rand(()))


class Remembers(DrawsItself):
    def before_steps(self, round):
        if round.number == self.when:
            self.anchor = round.state["z"].clone()


class SetsUndeclared(RoundHook):
    def after_mixing(self, round):
        round.state["anchor"] = round.state["z"]


class Shakes(RoundHook):
    def after_mixing(self, round):
        round.state["z"] = round.state["z"] + round.uniform(2, per_worker=True)


def test_assigned_state_lasts_and_each_worker_can_draw_its_own_numbers():
    z = np.zeros_like(MEANS)
    for round in range(1, ROUNDS + 1):
        keys = randomness.keys(0, randomness.Stream.HOOKS, 0, round, np.arange(2))
        own = randomness.uniform(randomness.fold(keys, np.arange(WORKERS)[:, None]))
        z = RING @ local_steps(z, 3) + own
    assert len(np.unique(own)) == own.size
    assert_ends_at(train(Shakes(), topology="ring", local_steps=3), z, rows_a_round=2 * WORKERS)


def test_a_misspelt_method_is_refused():
    with pytest.raises(InputError, match=r"Late\.after_mix would never be called"):
        type("Late", (RoundHook,), {"after_mix": lambda self, round: None})


@pytest.mark.parametrize(
    ("hook", "settings", "message"),
    [
        (Declares(z=HookState()), {}, "'z': the name is taken"),
        (Declares(count=HookState(3, start="model")), {}, "state 'count' cannot be"),
        (DrawsItself(when=1), {}, "DrawsItself draws random numbers"),
        (DrawsItself(when=3), {}, "DrawsItself draws random numbers"),
        (Remembers(when=1), {}, "Remembers keeps values in Python"),
        (Remembers(when=3), {}, "Remembers keeps values in Python"),
        (SetsUndeclared(), {}, "declare it as a HookState"),
        (ClientSampling(2), {"compression": "bfloat16"}, "cannot go with compression"),
        (ServerStep, {}, "instances of distsgda.RoundHook"),
    ],
)
def test_a_hook_that_cannot_work_is_refused(hook, settings, message):
    with pytest.raises(InputError, match=message):
        train(hook, **settings)
