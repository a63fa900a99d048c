"""A folder is answered or continued only while today's code gives its numbers."""

import json
import os
from pathlib import Path

import pytest
import torch

import distsgda
from distsgda import InputError, Problem
from distsgda.problems.quadratic_game import QuadraticGame


def constant(name):
    """The fingerprint does not follow the environment."""
    return float(os.environ.get(name, 1))


class Rule(distsgda.Algorithm):
    def step(self, z, state, step):
        return step.move(z, constant("FACTOR") * step.field(z)), state

    def end_round(self, z, state, round):
        return z * (constant("SHRINK") if round % 5 == 0 else 1), state


def problem():
    return Problem(
        {"w": torch.zeros(2)},
        {},
        lambda x, y, batch: (x["w"] - batch - constant("TARGET")).square().mean(),
        project_x=lambda x: {"w": x["w"].clamp(max=5 * constant("EDGE"))},
        metrics=lambda x, y, batch: {"size": constant("UNIT") * batch.mean()},
    )


OWN = {"data": torch.arange(40.0).view(20, 2) / 40, "algorithm": Rule(), "engine": "loop"}
OWN |= {"rounds": 2, "local_steps": 2, "out": "run"}


@pytest.mark.parametrize(
    ("name", "part"),
    [
        ("TARGET", "objective"),
        ("UNIT", "size"),
        ("EDGE", "projection"),
        ("FACTOR", "first steps of x"),
        ("SHRINK", "first steps of x"),
    ],
)
def test_a_constant_that_changes_by_a_hundredth_is_noticed(name, part, monkeypatch):
    first = distsgda.train(problem(), workers=2, **OWN)
    monkeypatch.setenv(name, "1.01")
    for rounds in (2, 4):
        with pytest.raises(InputError, match=f"other code.*its {part}"):
            distsgda.train(problem(), workers=2, **OWN | {"rounds": rounds})
    monkeypatch.delenv(name)
    assert distsgda.train(problem(), workers=2, **OWN).summary == first.summary


def test_a_checkpoint_without_its_summary_is_checked_too(monkeypatch):
    distsgda.train(problem(), workers=2, **OWN)
    Path("run/summary.json").unlink()
    monkeypatch.setenv("TARGET", "2")
    with pytest.raises(InputError, match="other code"):
        distsgda.train(problem(), workers=2, **OWN)


def test_a_study_checks_its_finished_settings(monkeypatch):
    options = {"vary": {"workers": [2, 3]}, "jobs": 0, "report": False}
    options |= {"replicates": {"datasets": 1, "seeds": 1}}
    distsgda.study(problem(), **options, **OWN)
    monkeypatch.setenv("TARGET", "2")
    with pytest.raises(InputError, match="other code"):
        distsgda.study(problem(), **options, **OWN)


def test_an_edited_built_in_problem_is_trained_in_another_folder(monkeypatch):
    settings = {"workers": 2, "rounds": 2, "engine": "loop"}
    before, loss = distsgda.train("quadratic", **settings), QuadraticGame.loss
    monkeypatch.setattr(QuadraticGame, "loss", lambda *arguments: 2 * loss(*arguments))
    after, again = (distsgda.train("quadratic", **settings) for _ in range(2))
    assert before.folder != after.folder == again.folder
    assert torch.equal(after.x["w"], distsgda.train("quadratic", out="new", **settings).x["w"])
    assert distsgda.load(before.folder).summary == before.summary


def test_the_probe_is_computed_as_stored_folders_have_it():
    """If this fails, every folder of this problem would be refused as that of other code."""
    stored = json.loads(Path(__file__).with_name("probe.json").read_text())
    settings = {"algorithm": "adam", "topology": "ring", "workers": 4, "dtype": "float64"}
    found = distsgda.train("robust_logistic", rounds=1, engine="loop", **settings).summary["probe"]
    for name, (error, *numbers) in stored.items():
        assert found[name][1:] == pytest.approx(numbers, rel=0, abs=error), name


def test_an_unset_setting_comes_from_the_folder():
    distsgda.train(workers=3, lr=0.03, average=False, rounds=1, out="run")
    identity = distsgda.train(rounds=2, out="run").summary["identity"]
    assert [identity[key] for key in ("workers", "lr", "average")] == [3, 0.03, False]
