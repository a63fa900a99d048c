"""The verdicts: their intervals, their power, and how often they cry wolf."""

import numpy as np
import pytest
from scipy import stats

from distsgda.metrics.intervals import independent_units
from distsgda.studies.comparison import paired_effect


def test_a_difference_has_the_paired_student_interval():
    before, after = np.random.default_rng(0).normal(size=(2, 9))
    for comparisons in (1, 8):
        expected = stats.ttest_rel(after, before).confidence_interval(1 - 0.05 / comparisons)
        effect = paired_effect(before, after, as_ratio=False, comparisons=comparisons)
        assert (effect.low, effect.high) == pytest.approx(tuple(expected), rel=1e-9)


def test_pairing_finds_a_small_effect_among_very_different_constructions():
    rng = np.random.default_rng(1)
    before = rng.lognormal(sigma=2, size=8)
    after = 1.1 * before * rng.lognormal(sigma=0.01, size=8)
    effect = paired_effect(before, after, as_ratio=True)
    assert effect.verdict == "rises"
    assert effect.estimate == pytest.approx(after.mean() / before.mean())
    assert paired_effect(after, before, as_ratio=True).verdict == "falls"
    assert paired_effect(before, after[::-1], as_ratio=True).verdict == "no clear effect"


@pytest.mark.parametrize("count", [4, 8, 32])
@pytest.mark.parametrize("as_ratio", [False, True])
def test_heavy_tails_without_an_effect_seldom_get_a_verdict(count, as_ratio):
    rng = np.random.default_rng(count)
    draws = rng.lognormal(sigma=1.5, size=(2000, 2, count))
    draws[1000:] = draws[1000:] ** 0.3 * rng.choice([1, 50], draws[1000:].shape, p=[0.8, 0.2])
    wrong = [paired_effect(*pair, as_ratio).verdict != "no clear effect" for pair in draws]
    assert np.mean(wrong) < 0.06


def test_the_verdict_is_about_the_mean_and_not_the_typical_construction():
    before = np.array([1.0] * 15 + [100.0])
    effect = paired_effect(before, np.full(16, 2.0), as_ratio=True)
    assert effect.estimate < 1
    assert effect.verdict == "no clear effect"
    assert paired_effect(np.tile(before, 16), np.full(256, 2.0), as_ratio=True).verdict == "falls"


def test_rounding_that_repeats_is_no_effect():
    before = np.arange(1.0, 9.0)
    assert paired_effect(before, before * (1 + 1e-6), True).verdict == "no clear effect"
    assert paired_effect(0 * before, 0 * before, True).verdict == "no clear effect"


def test_one_draw_or_an_infinite_one_gets_no_verdict():
    assert paired_effect(np.ones(1), np.full(1, 2.0), True).verdict == "one draw"
    assert paired_effect(np.ones(3), np.array([2, 2, np.inf]), True).verdict == "not finite"


def test_seeds_that_share_their_data_count_once():
    values = np.arange(6.0)
    assert independent_units(values, seeds=3).tolist() == [1, 4]
    assert independent_units(values, seeds=6).tolist() == values.tolist()
