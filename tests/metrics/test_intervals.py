from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from distsgda.config.schema import ReplicatesConfig
from distsgda.metrics.intervals import GROUPS, Contributions, interval_on_new_data, mean_interval
from distsgda.metrics.risks import replicate_pools, risks
from distsgda.problems.exact import Points
from distsgda.problems.quadratic import quadratic

pytestmark = pytest.mark.filterwarnings("error")


def test_one_construction_gives_students_interval_over_seeds():
    values = np.array([1.0, 4.0, 2.0, 8.0])
    expected = stats.ttest_1samp(values, 0).confidence_interval()
    assert mean_interval(values, seeds=4) == pytest.approx((3.75, *expected))


def test_coverage_holds_when_seeds_share_their_data():
    rng = np.random.default_rng(0)
    values = rng.normal(size=(4000, 5, 1)) + 0.1 * rng.normal(size=(4000, 5, 8))
    _, low, high = mean_interval(values.reshape(4000, 40), seeds=8)
    assert np.mean((low < 0) & (high > 0)) == pytest.approx(0.95, abs=0.012)


def test_one_replicate_has_no_interval():
    mean, low, high = mean_interval([[2.0], [3.0]], seeds=1)
    assert mean.tolist() == [2, 3] and np.isnan(low).all() and np.isnan(high).all()


def test_non_finite_values_are_kept():
    assert mean_interval([1, np.inf, 2], seeds=1) == (np.inf, np.inf, np.inf)
    assert np.isnan(mean_interval([1, np.nan, 2], seeds=1)).all()


@pytest.mark.parametrize("mu", [1.0, 0.0])
def test_the_interval_of_a_weak_risk_allows_for_its_bias(mu):
    """Models scattered around the saddle point have a weak risk of mu·E‖z‖²/2 exactly."""
    dim, count, spread = 30, 8, 0.05
    exact = quadratic(workers=2, dim=dim, mu=mu, coupling=2, offset=0, heterogeneity=0).exact
    pools = replicate_pools(ReplicatesConfig(datasets=count))
    objective, rng = exact.objective(exact.population[None], pools), np.random.default_rng(0)
    found = []
    for x, y in rng.normal(0, spread, (200, 2, count, 1, dim)):
        responses = {"empirical": objective(Points({"w": x}, {"w": y}))}
        found.append(risks(responses, pools).across["risk/weak_pd/empirical"])
    mean, low, high = np.transpose(found)
    truth = mu * dim * spread**2
    assert mean.mean() > truth + 0.02
    assert np.mean((low <= truth) & (truth <= high)) >= 0.95


def test_shared_rows_are_counted_once():
    """Units are a row effect that they share, plus an interaction of rows and units."""
    rng, found = np.random.default_rng(0), []
    for _ in range(1000):
        by_group = rng.normal(size=GROUPS) + 3 * rng.normal(size=(8, GROUPS))
        centred = by_group - by_group.mean(1, keepdims=True)
        contributions = Contributions(centred, 0 * centred, np.zeros(8), 1.0)
        found.append(interval_on_new_data(by_group.sum(1), 1, contributions))
    _, low, high = np.transpose(found)
    assert np.mean((low < 0) & (high > 0)) == pytest.approx(0.95, abs=0.02)
    assert np.mean(high - low) / (2 * 1.96 * (GROUPS * (1 + 9 / 8)) ** 0.5) < 1.15


@pytest.mark.slow
@pytest.mark.parametrize("case", ["small-half", "large-all"])
def test_intervals_hold_on_fresh_data(case, monkeypatch):
    """A short form of benchmarks/coverage.py. The replicates alone give a fifth of the width."""
    monkeypatch.syspath_prepend(Path(__file__).parents[2])
    from benchmarks.coverage import CASES, coverage_and_width, simulate

    found = simulate(CASES[case], trials=20, effects=False)
    for metric in ("gap/objective", "gap/auc", "gap/strong_pd", "objective/test", "auc/test"):
        covered, width = coverage_and_width(found[metric])
        assert covered >= 0.8 and 0.7 < width < 1.5, metric
