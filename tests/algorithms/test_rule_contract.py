"""Every rule and switch goes through the contract suite, which in turn catches faulty rules."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from support import on_ranks

import distsgda
from distsgda import algorithms, testing

EXAMPLE = Path(__file__).parents[2] / "examples" / "own_rule.py"


def plain(z, field, lr):
    return z - lr * field(z)


def alternating(z, field, lr):
    x = plain(z, field, lr)[0]
    return [x, z[1] - lr[1] * field(np.array([x, z[1]]))[1]]


CASES = {
    "sgda": (plain, {"compression": {"name": "topk", "fraction": 0.3}}),
    "alternating": (alternating, {"topology": "torus", "participation": 0.5}),
    "extragradient": (
        lambda z, field, lr: z - lr * field(plain(z, field, lr)),
        {"correction": "tracking", "topology": "complete"},
    ),
    "optimistic": (plain, {"topology": "one_peer", "correction": "tracking"}),
    "momentum": (
        lambda z, field, lr: z - lr * 0.5 * field(z),
        {"topology": "matching", "compression": "bfloat16"},
    ),
    "adam": (
        lambda z, field, lr: z - lr * field(z) / (abs(field(z)) + 1e-8),
        {"topology": "hypercube", "schedule": {"name": "decay", "alpha": 0.3, "beta": 0.3}},
    ),
    "sgda_plus": (plain, {"topology": "random_regular", "compression": "topk"}),
}


def lookahead():
    return runpy.run_path(str(EXAMPLE))["Lookahead"](spread=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("name", algorithms.BUILT_IN)
def test_built_in_rules_and_switches_meet_the_contract(name):
    by_hand, switches = CASES[name]
    testing.check_algorithm(name, by_hand, **switches)


def check_all_on_ranks():
    for name, (_, switches) in CASES.items():
        testing.check_ranks(name, **switches)
    testing.check_algorithm(lookahead())
    return len(CASES)


@pytest.mark.slow
def test_rules_and_switches_agree_across_processes():
    assert on_ranks(4, check_all_on_ranks) == [7] * 4


class Ascends(distsgda.Algorithm):
    def step(self, z, state, step):
        return step.move(z, -step.field(z)), state


class CountsRounds(distsgda.Algorithm):
    """Its counter is no part of a checkpoint, and both sides move it."""

    calls = 0

    def step(self, z, state, step):
        return step.move(z, step.field(z)), state

    def end_round(self, z, state, round):
        self.calls += 1
        return z * (1 - 1e-3 / self.calls), state


class Magnifies(algorithms.Optimistic):
    """It claims to move by the field, and so is tracked by the distance moved."""

    moves_by_field = True


def test_the_contract_catches_faulty_rules():
    with pytest.raises(AssertionError, match="not as by hand"):
        testing.check_first_step(Ascends(), plain)
    with pytest.raises(AssertionError, match="from the saddle point"):
        testing.check_convergence_and_twins(Ascends(), engine="loop", rounds=5)
    with pytest.raises(AssertionError, match="ith tracking"):
        testing.check_tracking(Magnifies())
    with pytest.raises(distsgda.InputError, match="end_round"):
        testing.check_convergence_and_twins(CountsRounds())
