"""How often a run is evaluated when `eval_every` is not set."""

import pytest
import torch

import distsgda

SETTINGS = {"workers": 2, "local_steps": 1, "progress": False, "checkpoints": False}


def evaluated_rounds(result, metric):
    return result.metrics.dropna(subset=metric)["round"].tolist()


@pytest.mark.parametrize(("rounds", "every"), [(3, 1), (25, 2), (100, 10)])
def test_an_own_problem_has_a_curve_however_cheap_its_steps_are(rounds, every):
    problem = distsgda.Problem(
        {"w": torch.ones(3)}, {}, lambda x, y, b: (b @ x["w"]).square().mean()
    )
    result = distsgda.train(problem, data=torch.randn(200, 3), rounds=rounds, lr=0.01, **SETTINGS)
    expected = sorted({*range(every, rounds, every), rounds})
    assert evaluated_rounds(result, "objective/train") == expected


def test_validation_rows_have_a_curve_on_a_built_in_problem_too():
    assert distsgda.train(rounds=20, **SETTINGS).summary["eval_every"] == 20
    result = distsgda.train(rounds=20, data={"validation_fraction": 0.2}, **SETTINGS)
    assert evaluated_rounds(result, "objective/validation") == [*range(2, 21, 2)]
