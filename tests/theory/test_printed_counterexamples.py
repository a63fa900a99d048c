"""The counterexamples in docs/theory.md that are short enough to iterate by hand."""

from dataclasses import replace

import numpy as np
import pytest

from distsgda.theory import Constants, Plan, printed, proved

DECAY = Plan(workers=1, lr=1.0, alpha=0.75, beta=1.0)
FLAT = Constants(G=0.01 * 8**0.5, L=0.01, mu=0.01, Bx=1, By=1)


def assert_refutes(true, claimed, expected, proved=np.inf):
    assert (true, claimed) == pytest.approx(expected, rel=0.02)
    assert claimed < true <= proved * (1 + 1e-9)


def test_lemma_6_decaying():
    constants = Constants(G=1, L=0, Bx=3, By=1)
    plan = replace(DECAY, workers=2, rounds=1500, local_steps=1, alpha=0.9, spectral=0.999)
    apart = 0.0
    for t in range(1, 1501):
        apart = 0.999 * apart + 1 / t
    claim = printed.lemma_6_decaying(constants, plan, k=0)
    assert_refutes(
        apart - 1 / 1500, claim, (2.276, 1.670), proved.bounds(constants, plan)["consensus"].value
    )


def test_theorem_2_decaying():
    constants = Constants(G=1.1201, L=1.6, mu=0.4, Bx=0.3, By=0.01)
    plan = replace(DECAY, rounds=2000, local_steps=4, samples_per_worker=10)
    rng, x = np.random.default_rng(0), np.zeros(2000)
    for rate in np.concatenate([*plan.rates()]).ravel():
        x = np.clip(x - rate * (0.4 * x + (rng.random(len(x)) < 0.1)), -0.3, 0.3)
    claim, bound = (
        printed.theorem_2_decaying(constants, plan),
        proved.argument_stability(constants, plan),
    )
    assert_refutes(2 * abs(x).mean(), claim, (0.498, 0.363), bound)


def test_theorems_9_and_4_fixed():
    """The average of one step is the start, whose risk is 0.01."""
    plan = Plan(workers=1, rounds=1, lr=2.0)
    bound = proved.weak_empirical_risk(FLAT, plan)
    assert_refutes(0.01, printed.theorem_9_fixed(FLAT, plan), (0.01, -0.328), bound)
    assert_refutes(0.01, printed.theorem_4_fixed(FLAT, plan), (0.01, -0.319), bound)


def test_theorem_9_decaying():
    plan = replace(DECAY, rounds=20_000)
    shortfall = np.cumprod(np.append(1, 1 - 0.01 / np.arange(1, plan.rounds))).mean()
    claim, bound = printed.theorem_9_decaying(FLAT, plan), proved.weak_empirical_risk(FLAT, plan)
    assert_refutes(0.01 * shortfall**2, claim, (0.0083, 0.00086), bound)


def test_theorem_6():
    """One step at the rate 100 lands on the minimiser x = u, so no excess risk is left."""
    constants, plan = replace(FLAT, G=0.01 * 5**0.5), Plan(workers=1, samples_per_worker=1)
    bound = proved.primal_stability(constants, plan, 0.0, 0.0)
    assert_refutes(2, printed.theorem_6(constants, plan, 0.0), (2, 0.5), bound)


def test_theorem_7():
    constants = Constants(G=0.01 * 5**0.5, L=1, mu=0.01, mu_y=1, Bx=1, By=0.01)
    plan = replace(DECAY, rounds=10**5, samples_per_worker=1000, lr=4.0)
    excess = 0.005 * np.prod(1 - 0.04 / np.arange(1, plan.rounds + 1)) ** 2
    bound = proved.excess_population_risk(constants, plan, excess)
    assert_refutes(excess, printed.theorem_7(constants, plan), (0.0019, 0.00058), bound)


def test_theorem_8_decaying():
    """One step in ten puts the twins at x = ±1, where their losses differ by 2·10⁶."""
    constants = Constants(G=1e6 * 5**0.5, L=1e6, M=1.5e6, Bx=1, By=1)
    plan = replace(DECAY, rounds=1, samples_per_worker=10, lr=1e-6, alpha=1.0)
    claim, bound = (
        printed.theorem_8_decaying(constants, plan),
        proved.bounds(constants, plan)["stability/weak"].value,
    )
    assert_refutes(2e5, claim, (2e5, 70610), bound)
