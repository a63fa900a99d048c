"""`NAME/validation` is what `NAME/test` would be on the same rows, and changes nothing else."""

from pathlib import Path

import pytest
import torch
from support import assert_same_metrics, on_ranks

import distsgda

ROWS = torch.randn(260, 4, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
LABELS = (ROWS[:, 0] + ROWS.roll(1, 0)[:, 1] > 0).double()
TRAIN, FIRST, SECOND = (
    (ROWS[span], LABELS[span]) for span in (slice(100), slice(100, 170), slice(170, None))
)
SETTINGS = {"workers": 2, "rounds": 2, "samples_per_worker": 20, "dtype": "float64", "lr": 0.1}
SETTINGS |= {"replicates": {"datasets": 3}, "average": True, "progress": False}


def train(problem, out, **more):
    return distsgda.train(problem, data=TRAIN, out=Path(out, problem), **SETTINGS | more)


@pytest.mark.slow
@pytest.mark.parametrize("problem", ["auc", "robust_logistic"])
def test_validation_figures_and_intervals_are_those_of_the_same_rows_as_test_rows(problem):
    both = train(problem, "both", test_data=FIRST, validation_data=SECOND).summary
    first, second = (
        train(problem, out, test_data=rows).summary for out, rows in (("a", FIRST), ("b", SECOND))
    )
    alone = train(problem, "alone", validation_data=SECOND).summary
    tested = [name for name in second["metrics"] if name.endswith("/test")]
    assert {"objective/test", "auc/test", "average/auc/test"} <= set(tested)
    for table in ("metrics", "intervals"):
        for name, value in first[table].items():
            assert both[table][name] == pytest.approx(value, rel=1e-9), name
        for name in tested:
            for run in (both, alone):
                found = run[table][name.replace("/test", "/validation")]
                assert found == pytest.approx(second[table][name], rel=1e-9), name


def train_both(out):
    for problem in ("auc", "robust_logistic"):
        train(problem, out, test_data=FIRST, validation_data=SECOND)


def test_validation_figures_are_the_same_on_several_processes():
    on_ranks(2, train_both, "spread")
    train_both("alone")
    for problem in ("auc", "robust_logistic"):
        spread, alone = (distsgda.load(Path(out, problem)) for out in ("spread", "alone"))
        assert_same_metrics(spread.metrics, alone.metrics)
        ends = [run.summary["intervals"]["objective/validation"] for run in (spread, alone)]
        assert ends[0] == pytest.approx(ends[1], rel=1e-9)


@pytest.mark.parametrize("risks", ["auto", "estimate"])
def test_a_problem_that_draws_its_rows_has_validation_figures(risks):
    settings = {"workers": 2, "rounds": 2, "replicates": {"datasets": 2}, "progress": False}
    run = distsgda.train("quadratic", data={"validation_fraction": 0.1}, risks=risks, **settings)
    low, high = run.summary["intervals"]["objective/validation"]
    assert low < run.summary["metrics"]["objective/validation"] < high
