"""The examples, the built-in benchmarks, and own code named on the command line."""

import runpy
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from support import on_ranks, stability

import distsgda
from distsgda.config.composition import compose
from distsgda.training.api import run_training
from distsgda.training.setup import TrainingArguments

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def example(monkeypatch):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        with torch.random.fork_rng():
            return runpy.run_path(str(EXAMPLES / name), run_name="__main__")

    return run


def test_own_game_evens_out_the_worst_groups(example):
    names = example("own_game.py")
    errors = names["group_errors"](names["result"].x, names["data"])
    assert errors.max() < 1.3  # Least squares leaves 2.6 on the smallest group.


def test_convolutional_gan_trains_and_draws(example):
    names = example("convolutional_gan.py", "8")
    assert names["samples"].shape == (64, 1, 8, 8) and names["samples"].mean() < -0.1
    assert list(names["result"].folder.rglob("*.png"))


def test_deep_auc_scores_raw_rows(example):
    names = example("deep_auc_csv.py")
    assert names["roc_auc_score"](names["far"], names["scores"]) > 0.98


@pytest.mark.slow
def test_own_rule_meets_the_contract(example):
    assert example("own_rule.py")["result"].summary["metrics"]["stability/argument"] > 0


def test_own_method_takes_longer_steps_than_plain_averaging(example):
    method = example("own_method.py")["FSGDA"]
    plain, doubled = (distsgda.train(algorithm=method(size), rounds=1) for size in (1.0, 2.0))
    torch.testing.assert_close(doubled.x["w"], 2 * plain.x["w"])


def train_from_own_config():
    from distsgda.cli import main

    sys.argv = ["distsgda", "train", "--config-dir", "conf", "problem=ridge", "problem.decay=0.1"]
    sys.argv += ["workers=2", "out=run"]
    main()


def test_hydra_takes_an_own_config_folder():
    shutil.copytree(EXAMPLES / "own_config", ".", dirs_exist_ok=True)
    on_ranks(1, train_from_own_config)
    result = distsgda.load("run")
    assert result.summary["round"] == 50 and result.summary["identity"]["problem.decay"] == 0.1
    assert result.x["w"].norm() > 0.1


OWN_MODULE = """
import distsgda
from torch import nn

def scorer(width):
    return nn.Sequential(nn.Linear(64, width), nn.Tanh(), nn.Linear(width, 1))

def broken():
    return 1 / 0

class Scaled(distsgda.Algorithm):
    def __init__(self, factor: float):
        self.factor = factor

    def step(self, z, state, step):
        return step.move(z, self.factor * step.field(z)), state
"""


def test_targets_name_own_scorers_and_rules(monkeypatch):
    def train(*overrides):
        return run_training(
            TrainingArguments(compose([*overrides, "rounds=2", "engine=loop"])), progress=False
        )

    Path("own_parts.py").write_text(OWN_MODULE)
    Path("own_faulty.py").write_text("import own_missing")
    monkeypatch.syspath_prepend(Path.cwd())
    scorer = ["+problem.scorer._target_=own_parts.scorer", "+problem.scorer.width=3"]
    rule = ["algorithm=custom", "algorithm._target_=own_parts.Scaled", "+algorithm.factor=2"]
    found, expected = train(*scorer, *rule, "lr=0.125"), train(*scorer, "lr=0.25")
    torch.testing.assert_close(found.x.state_dict(), expected.x.state_dict(), rtol=0, atol=0)

    with pytest.raises(distsgda.InputError, match="cannot be imported"):
        train("problem=custom", "problem._target_=own_parts.absent")
    with pytest.raises(ModuleNotFoundError, match="own_missing"):
        train("problem=custom", "problem._target_=own_faulty.build")
    with pytest.raises(ZeroDivisionError):
        train("+problem.scorer._target_=own_parts.broken")
    with pytest.raises(distsgda.InputError, match="give the Problem"):
        distsgda.load(found.folder, "auc")


@pytest.mark.parametrize("norm", ["l2", "linf"])
def test_robust_logistic_reaches_the_least_worst_case_loss(norm):
    from scipy.optimize import minimize

    rng = np.random.default_rng(0)
    rows = rng.normal(size=(60, 3))
    signs = np.sign(rows @ [1, -2, 1] + 0.5 + rng.normal(size=60))
    problem = {"name": "robust_logistic", "epsilon": 0.2, "norm": norm, "decay": 0}
    exact = {"batch_size": "full", "dtype": "float64", "perturb": "none", "lr_dual": 1}
    result = distsgda.train(problem, shards=[(rows, signs)], rounds=40, progress=False, **exact)

    def worst_case(x):
        attack = 0.2 * np.linalg.norm(x[:3], 2 if norm == "l2" else 1)
        return np.logaddexp(0, attack - signs * (rows @ x[:3] + x[3])).mean()

    least, metrics = minimize(worst_case, np.ones(4)).fun, result.summary["metrics"]
    assert metrics["objective/train"] == pytest.approx(least, rel=1e-5)
    assert metrics["robust_loss/train"] == pytest.approx(least, rel=1e-5)


def test_wgan_gp_learns_with_equal_twins_and_loads_by_name():
    small = {"name": "wgan_gp", "widths": [32], "latent": 4}
    result = distsgda.train(small, workers=2, rounds=60, perturb="none", progress=False)
    assert result.summary["identity"]["algorithm.name"] == "adam"
    assert not stability(result.metrics).any()
    noise = torch.randn(500, 4, generator=torch.Generator().manual_seed(0))
    images = distsgda.load(result.folder, "wgan_gp").x(noise).reshape(-1, 8, 8)
    assert images[..., 0].mean() < -0.7 < -0.3 < images[..., 3].mean()  # A dark edge, and ink.


@pytest.mark.slow
def test_the_cnn_recipe_learns_the_digits(example):
    metrics = example("cnn_digits.py", "4")["result"].summary["metrics"]
    assert metrics["accuracy/validation"] > 0.4 and metrics["stability/loss"] > 0
