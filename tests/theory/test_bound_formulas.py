"""The bounds and the paper's formulas as plain functions."""

import math
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

from distsgda import theory
from distsgda.errors import InputError
from distsgda.theory import Constants, Plan, advice, printed, proved, recursions
from distsgda.theory.proved import Bounds
from distsgda.theory.recursions import Drift

SC = Constants(G=2, Gamma=4, L=1, mu=0.5, rho=0.25, M=3, Bx=1, By=1)
CC, NC = replace(SC, mu=0.0), replace(SC, mu=-1.0)
FIXED = Plan(workers=4, samples_per_worker=100, rounds=10, local_steps=5, lr=0.05, spectral=0.5)
DECAY = replace(FIXED, lr=1.0, alpha=0.75, beta=1.0)
HARMONIC = replace(DECAY, alpha=1.0)


def contraction_limit(constants):
    """η*: the largest rate at which q(η) ≤ 1 − η·Lμ/(L+μ), as the paper's Lemma 2 claims."""
    mu, smoothness = constants.mu, constants.L
    return 2 * mu**2 * (smoothness + mu) / (smoothness**3 * (smoothness + 2 * mu))


def lemma_2(constants, rate):
    """The Lipschitz constant of one step that Lemma 2(ii) claims."""
    return 1 - rate * constants.L * constants.mu / (constants.L + constants.mu)


def bound_on(metric, constants, plan):
    return theory.bounds(constants, plan)[metric].value


REFERENCE = {
    "q": (lambda: recursions.expansion(SC, 0.05), 0.975961),
    "rate limit": (lambda: contraction_limit(SC), 0.375),
    "argument SC": (lambda: proved.argument_stability(SC, FIXED), 0.0585528),
    "argument CC": (lambda: proved.argument_stability(CC, FIXED), 0.103123),
    "argument NC": (lambda: proved.argument_stability(NC, FIXED), 0.418696),
    "averaged": (lambda: proved.argument_stability(SC, FIXED, averaged=True), 0.0344834),
    "decaying": (lambda: proved.argument_stability(SC, DECAY), 0.0883272),
    "capped": (lambda: proved.argument_stability(NC, DECAY), 2.828427),
    "drift before the last step": (
        lambda: bound_on("consensus", SC, FIXED) - 0.05 * SC.G,
        0.899023,
    ),
    "opt": (lambda: proved.weak_empirical_risk(SC, FIXED), 2.187332),
    "opt decaying": (lambda: proved.weak_empirical_risk(SC, DECAY), 15.45959),
    "weak": (lambda: bound_on("stability/weak", NC, HARMONIC), 5.999345),
    "s1": (lambda: printed.graph(DECAY).s1, 1.414214),
    "s2": (lambda: printed.graph(DECAY).s2, 1.632993),
    "C_lambda": (lambda: printed.c_lambda(0.5, 0.75), 7.977853),
    "C": (lambda: printed.graph(DECAY).C, 24.123195),
    "lemma 6(i)": (lambda: printed.lemma_6_fixed(SC, FIXED, 4), 0.993311),
    "theorem 2": (lambda: printed.theorem_2(SC, FIXED), 2.218886),
    "theorem 2(i)": (lambda: printed.theorem_2_fixed(SC, FIXED), 35.70150),
    "theorem 2(ii)": (lambda: printed.theorem_2_decaying(SC, DECAY), 40.11143),
    "theorem 7": (lambda: printed.theorem_7(SC, DECAY), 18567.33),
    "theorem 8(i)": (lambda: printed.theorem_8_fixed(SC, FIXED), 17.11390),
    "theorem 8(ii)": (lambda: printed.theorem_8_decaying(SC, HARMONIC), 10.40730),
    "theorem 9(i)": (lambda: printed.theorem_9_fixed(SC, FIXED), 5.221521),
    "theorem 9(ii)": (lambda: printed.theorem_9_decaying(SC, DECAY), 51.25876),
}


@pytest.mark.parametrize("name", REFERENCE)
def test_reference_values(name):
    compute, expected = REFERENCE[name]
    assert compute() == pytest.approx(expected, rel=5e-6)  # The references have six digits.


def test_one_step_attains_the_expansion_and_exceeds_lemma_2():
    constants = Constants(G=1, L=1, mu=0.1, Bx=1, By=1)
    step = np.eye(2) - 0.5 * np.array([[0.1, 0.99**0.5], [-(0.99**0.5), 0.1]])
    assert np.linalg.norm(step, 2) == pytest.approx(recursions.expansion(constants, 0.5))
    assert np.linalg.norm(step, 2) > 1 > lemma_2(constants, 0.5)
    limit = contraction_limit(constants)
    assert recursions.expansion(constants, limit) == pytest.approx(lemma_2(constants, limit))


def test_statements_that_hold_dominate_the_proved_bounds():
    rng = np.random.default_rng(0)
    for _ in range(200):
        mu = rng.uniform(0.05, 1)
        constants = Constants(G=2**0.5 + rng.exponential(), L=1, mu=mu, Bx=1, By=1)
        plan = Plan(
            samples_per_worker=int(rng.integers(1, 1000)),
            rounds=int(rng.integers(1, 100)),
            local_steps=int(rng.integers(1, 10)),
            lr=10 ** rng.uniform(-3, 0.5),
            spectral=rng.choice([0, rng.uniform()]),
        )
        bounds = theory.bounds(constants, plan)
        for statement, value in printed.as_printed(constants, plan):
            if statement.status is printed.Status.HOLDS:
                assert value >= bounds[statement.metric].value * (1 - 1e-12), statement.name


def test_every_statement_is_listed_for_some_run():
    plans = FIXED, replace(FIXED, spectral=0.0), DECAY, HARMONIC, replace(DECAY, lr=8.0)
    found = {
        statement.name: value
        for constants in (SC, CC)
        for plan in plans
        for statement, value in printed.as_printed(constants, plan)
    }
    assert set(found) == {statement.name for statement in printed.STATEMENTS}
    assert all(map(math.isfinite, found.values()))


@pytest.mark.parametrize("constants", [SC, CC, NC])
@pytest.mark.parametrize("plan", [FIXED, DECAY, replace(HARMONIC, samples_per_worker=10**5)])
def test_bounds_along_a_run_equal_those_of_shorter_runs(constants, plan):
    running = Bounds(constants, plan)
    for rounds in (1, 2, 7, 40, 7000):
        whole = theory.bounds(constants, replace(plan, rounds=rounds))
        for metric, curve in running.each_round(range(rounds, rounds + 1)).items():
            assert curve == [whole[metric].value]
        assert running.after(rounds) == list(whole.values())


def test_larger_batches_meet_the_differing_sample_sooner():
    plan = replace(HARMONIC, samples_per_worker=2000)
    one, many, full = (
        bound_on("stability/weak", NC, replace(plan, batch_size=size)) for size in (1, 8, math.inf)
    )
    assert one < many <= full == proved.weak_gap(NC, proved.argument_stability(NC, plan))


def test_weighting_by_the_rates_helps_under_decay():
    plan = replace(DECAY, rounds=2000, lr=0.3)
    weighted = proved.weak_empirical_risk(CC, plan, weighted=True)
    assert weighted < proved.weak_empirical_risk(CC, plan) / 10
    assert proved.weak_empirical_risk(CC, FIXED, weighted=True) == pytest.approx(
        proved.weak_empirical_risk(CC, FIXED)
    )


def test_a_bound_at_the_ceiling_says_nothing():
    assert theory.bounds(NC, DECAY)["stability/argument"].says_nothing
    assert not theory.bounds(SC, DECAY)["stability/argument"].says_nothing


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "changes", [{"lr": 0.0}, {"lr": 1e200}, {"samples_per_worker": 1}, {"rounds": 5000, "lr": 1.0}]
)
def test_extreme_plans_give_numbers(changes):
    for constants in (SC, NC, replace(NC, M=math.inf, Gamma=0.0), replace(SC, mu=1.0)):
        for bound in theory.bounds(constants, replace(FIXED, **changes)).values():
            assert bound.value >= 0, bound


def test_memory_does_not_grow_with_the_run():
    def peak(rounds):
        tracemalloc.start()
        Drift(SC, replace(FIXED, rounds=rounds, local_steps=100)).advance()
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    assert peak(20_000) < 1.2 * peak(1000)


@pytest.mark.parametrize("constants", [SC, CC])
def test_advice_is_no_worse_than_a_grid(constants):
    plan = replace(FIXED, rounds=200, local_steps=4)
    risk, best = advice.best_plan(constants, plan)
    assert risk == pytest.approx(proved.weak_population_risk(constants, best))
    assert best.rounds == plan.rounds and best.steps <= plan.steps
    grid = (
        proved.weak_population_risk(constants, replace(plan, lr=lr, local_steps=steps, beta=beta))
        for lr in np.geomspace(1e-4, 10, 40)
        for steps in (1, 2, 4)
        for beta in (0.0, 0.5, 1.0)
    )
    assert risk <= min(grid) * 1.001


def test_impossible_input_is_refused():
    with pytest.raises(InputError, match="mu=2"):
        Constants(G=1, L=1, mu=2, Bx=1, By=1)
    with pytest.raises(InputError, match="G must lie between"):
        Constants(G=math.inf, L=1, Bx=1, By=1)
    with pytest.raises(InputError, match="spectral"):
        Plan(spectral=1.5)
    with pytest.raises(InputError, match="λ < 1"):
        printed.theorem_2_fixed(SC, replace(FIXED, spectral=1.0))
    with pytest.raises(InputError, match="Q > 0"):
        printed.theorem_2_decaying(replace(SC, mu=0.01), DECAY)
    with pytest.raises(InputError, match="convex-concave"):
        proved.weak_population_risk(NC, FIXED)
