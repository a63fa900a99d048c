"""Rules and switches against their equations in NumPy, and the separations that theory knows."""

from collections import defaultdict

import numpy as np
import pytest
import torch

import distsgda
from distsgda import InputError, Problem, algorithms

WORKERS, ROUNDS, STEPS = 4, 4, 3
RING = sum(np.roll(np.eye(WORKERS), shift, 0) for shift in (-1, 0, 1)) / 3
ROWS = np.random.default_rng(0).uniform(0.5, 2, (WORKERS, 4))
"""Each worker's only sample: its curvature and its coupling, then u and v."""
START, RATES, BOX = np.array([0.3, -0.2]), np.array([0.1, 0.05]), np.array([1e9, 0.25])


def loss(x, y, batch):
    curvature, coupling, u, v = batch.mean(0)
    x, y = x["w"], y["w"]
    return curvature * (x * x - y * y) / 2 + coupling * x * y + u * x - v * y


def field(z, rows=ROWS):
    (x, y), (curvature, coupling, u, v) = z.T, rows.T
    return np.stack([curvature * x + coupling * y + u, curvature * y - coupling * x + v], -1)


def train(rows=ROWS, domain=None, **settings):
    x, y = ({"w": torch.tensor(value)} for value in START)
    common = {"batch_size": "full", "dtype": "float64", "topology": "ring", "perturb": "none"}
    common |= {"rounds": ROUNDS, "local_steps": STEPS, "lr": RATES[0], "lr_dual": RATES[1]}
    common |= {"shadow": "off", "checkpoints": False, "progress": False}
    problem = Problem(x, y, loss, project_y=domain)
    return distsgda.train(problem, shards=list(rows[:, None]), **common | settings)


def point(result):
    return np.array([float(result.x["w"]), float(result.y["w"])])


def direction(rule, z, state, gradient, move, count):
    h = gradient(z)
    if rule == "alternating":
        h[:, 1] = gradient(np.stack([move(h)[:, 0], z[:, 1]], 1))[:, 1]
    elif rule == "extragradient":
        h = gradient(move(h))
    elif rule == "optimistic":
        h, state["past"] = 2 * h - state.get("past", h), h
    elif rule == "momentum":
        h = state["velocity"] = 0.5 * state["velocity"] + 0.5 * h
    elif rule == "adam":
        state["m"], state["v"] = 0.5 * state["m"] + 0.5 * h, 0.999 * state["v"] + 0.001 * h * h
        h = state["m"] / (1 - 0.5**count) / (np.sqrt(state["v"] / (1 - 0.999**count)) + 1e-8)
    elif rule == "sgda_plus":
        h[:, 1] = gradient(np.stack([state["snapshot"][:, 0], z[:, 1]], 1))[:, 1]
    return h


def by_equations(rule, tracking=False, compression="none"):
    """With a box on y, a decaying rate, and a snapshot every other round."""
    z = np.tile(START, (WORKERS, 1))
    state, public, c = defaultdict(float, snapshot=z), z.copy(), np.zeros_like(z)

    def mixed(values):
        sent = values
        if compression == "bfloat16":
            sent = torch.tensor(values).bfloat16().double().numpy()
        return values + RING @ sent - sent

    for t in range(1, ROUNDS + 1):
        start, total, fields = z, 0, 0
        for k in range(STEPS):
            lr = RATES / ((k + 1) ** 0.5 * t**0.25)

            def move(h, z=z, lr=lr):
                return np.clip(z - lr * h, -BOX, BOX)

            count = (t - 1) * STEPS + k + 1
            fields += lr * (field(z) + c)
            z = move(direction(rule, z, state, lambda at, c=c: field(at) + c, move, count))
            total += lr
        if tracking:
            u = (fields if rule in ("optimistic", "momentum") else start - z) / total
            c = c + mixed(u) - u
        if compression == "topk":
            gap = z - public
            public += gap * (abs(gap) == abs(gap).max(1, keepdims=True))
            z = z + 0.4 * (RING @ public - public)
        else:
            z = mixed(z)
        if t % 2 == 0:
            state["snapshot"] = z
    return z.mean(0)


def assert_follows(rule, engine, expected, **switches):
    algorithm = {"name": rule} | ({"period": 2} if rule == "sgda_plus" else {})
    schedule = {"name": "decay", "alpha": 0.5, "beta": 0.25}
    box = distsgda.Box(-BOX[1], BOX[1])
    result = train(domain=box, algorithm=algorithm, schedule=schedule, engine=engine, **switches)
    np.testing.assert_allclose(point(result), expected, rtol=1e-12)
    return result


@pytest.mark.parametrize("rule", algorithms.BUILT_IN)
def test_rules_follow_their_equations_with_projection_schedule_and_tracking(rule):
    tracking = rule != "adam"
    correction = "tracking" if tracking else "none"
    assert_follows(rule, "inplace", by_equations(rule, tracking), correction=correction)


def test_compression_follows_its_equations_and_counts_its_bytes():
    links = 2 * WORKERS * ROUNDS
    topk = {"name": "topk", "fraction": 0.5, "step": 0.4}
    result = assert_follows("sgda", "loop", by_equations("sgda", False, "topk"), compression=topk)
    assert result.summary["metrics"]["bytes_sent"] == links * (8 + 4)
    expected = by_equations("sgda", True, "bfloat16")
    result = assert_follows("sgda", "loop", expected, compression="bfloat16", correction="tracking")
    assert result.summary["metrics"]["bytes_sent"] == links * 4 * 2


def test_on_the_bilinear_game_sgda_spirals_out_and_looking_ahead_converges():
    bilinear = {"rows": np.array([[0.0, 1, 0, 0]]), "topology": "complete", "engine": "loop"}
    bilinear |= {"lr": 0.3, "lr_dual": 0.3, "rounds": 20, "local_steps": 10}

    def growth(rule):
        return np.linalg.norm(point(train(algorithm=rule, **bilinear))) / np.linalg.norm(START)

    assert growth("sgda") == pytest.approx((1 + 0.3**2) ** 100)
    assert growth("extragradient") == pytest.approx((1 - 0.3**2 + 0.3**4) ** 100)
    assert growth("optimistic") < 1e-3


@pytest.mark.parametrize("topology", ["complete", "ring"])
def test_with_unequal_curvature_sgda_stalls_and_tracking_reaches_the_saddle_point(topology):
    def residual(correction):
        z = point(train(topology=topology, correction=correction, rounds=150, local_steps=5))
        return np.linalg.norm(field(z[None]).mean(0))

    assert residual("none") > 1e-2
    assert residual("tracking") < 1e-10


class HeavyBall(distsgda.Algorithm):
    """Its steps grow to ten times the field, and it evaluates that twice."""

    def init(self, z):
        return {"sum": z * 0}

    def step(self, z, state, step):
        total = 0.9 * state["sum"] + (step.field(z) + step.field(z)) / 2
        return step.move(z, total), {"sum": total}


@pytest.mark.parametrize(
    ("rule", "steps", "lr", "topology"),
    [
        ("optimistic", 1, 0.1, "complete"),
        ({"name": "momentum", "beta": -0.5}, 1, 0.1, "complete"),
        ({"name": "momentum", "beta": -0.9}, 3, 0.01, "ring"),
        ({"name": "momentum", "beta": 0.7}, 3, 0.02, "ring"),
        (HeavyBall(), 3, 0.002, "ring"),
    ],
)
def test_tracking_takes_rules_with_state_to_the_saddle_point(rule, steps, lr, topology):
    settings = {"algorithm": rule, "local_steps": steps, "lr": lr, "lr_dual": lr, "rounds": 500}
    result = train(topology=topology, correction="tracking", eval_every=500, **settings)
    assert np.linalg.norm(field(point(result)[None]).mean(0)) < 1e-6
    assert result.metrics["consensus"].iloc[-1] < 1e-6


class MovesOnce(distsgda.Algorithm):
    def step(self, z, state, step):
        return step.move(z, step.field(z) * (step.index == 0)), state


def test_one_peer_averages_exactly_in_log_m_rounds():
    rows = np.random.default_rng(1).uniform(0.5, 2, (8, 4))
    result = train(rows, algorithm=MovesOnce(), topology="one_peer", engine="loop")
    # The consensus of a round is measured before its mixing.
    assert result.metrics["consensus"][2] > 1e-3
    assert result.metrics["consensus"][3] < 1e-15


class Remembers(distsgda.Algorithm):
    """Its new values are its inputs, or views of them, which a careless engine would overwrite."""

    mixed = ("older",)

    def init(self, z):
        return {"old": z, "older": 2 * z}

    def step(self, z, state, step):
        moved = step.move(state["older"] / 4 + z / 2, step.field(state["old"]))
        return moved, {"old": z.map(lambda t: t[None].squeeze(0)), "older": state["old"]}


def test_a_rule_may_return_its_inputs_as_state():
    z = old = np.tile(START, (WORKERS, 1))
    older = 2 * z
    for _ in range(ROUNDS):
        for _ in range(STEPS):
            z, old, older = older / 4 + z / 2 - RATES * field(old), z, old
        z, older = RING @ z, RING @ older
    for engine in ("loop", "inplace", "vectorised"):
        found = point(train(algorithm=Remembers(), engine=engine))
        np.testing.assert_allclose(found, z.mean(0), rtol=1e-12)


class ForgetsItsState(distsgda.Algorithm):
    def step(self, z, state, step):
        return z


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"algorithm": "adam", "correction": "tracking"}, "rescales"),
        ({"compression": "topk", "topology": "matching"}, "same neighbours"),
        ({"compression": "topk", "participation": 0.5}, "same neighbours"),
        ({"compression": "topk", "correction": "tracking"}, "delayed copy"),
        ({"algorithm": {"name": "momentum", "beta": 1}}, "between -1 and 1"),
        ({"algorithm": ForgetsItsState()}, r"must return \(z, state\)"),
        ({"algorithm": ForgetsItsState}, "an instance"),
    ],
)
def test_what_makes_no_sense_is_refused_with_the_reason(settings, reason):
    with pytest.raises(InputError, match=reason):
        train(**settings)
