"""What a study trains, and what it refuses before it trains anything."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import distsgda
from distsgda.cli.study import main
from distsgda.studies import named_studies
from distsgda.studies.expansion import Expansion, check_setting, metric_names
from distsgda.studies.spec import make_spec
from distsgda.training.setup import TrainingArguments


def trained(keys, vary, design="grid", source=None, **held):
    spec = make_spec(source, {"problem": "quadratic", **held}, vary, {"design": design})
    settings = Expansion(spec, check_setting).settings.values()
    return sorted(tuple(setting.values[key] for key in keys) for setting in settings)


def test_a_grid_has_every_combination_and_one_at_a_time_shares_its_base():
    keys, vary = ["lr", "local_steps"], {"lr": [0.1, 0.2], "local_steps": [1, 2]}
    assert trained(keys, vary) == [(0.1, 1), (0.1, 2), (0.2, 1), (0.2, 2)]
    Path("mine.yaml").write_text(f"settings: {{lr: 0.1, local_steps: 1}}\nvary: {vary}")
    assert trained(keys, {}, "one_at_a_time", "mine.yaml") == [(0.1, 1), (0.1, 2), (0.2, 1)]


def test_budgets_set_the_rounds():
    keys = ["local_steps", "rounds"]
    assert trained(keys, {"local_steps": [1, 4]}, total_steps=20) == [(1, 20), (4, 5)]
    keys, rules = ["algorithm.name", "rounds"], {"algorithm": ["sgda", "extragradient"]}
    assert trained(keys, rules, total_gradients=20) == [("extragradient", 2), ("sgda", 4)]
    assert trained(keys, rules, total_steps=20) == [("extragradient", 4), ("sgda", 4)]


def test_numpy_integers_count_as_integers():
    held = {"total_steps": np.int64(20), "replicates": {"datasets": np.int64(1)}}
    options = {"problem": "quadratic", "jobs": np.int64(0), "report": False}
    study = distsgda.study(vary={"local_steps": np.array([5, 10])}, **held, **options)
    assert sorted(set(study.results["round"])) == [2, 4]


class Scaled(distsgda.Algorithm):
    def __init__(self, factor):
        self.factor, self.unit = factor, 1

    def step(self, z, state, step):
        return step.move(z, step.field(z).map(lambda part: self.factor * part)), state


def test_objects_of_one_kind_are_told_apart():
    def column(key, values, **held):
        manifest = Expansion(make_spec(None, held, {key: values}, {}), check_setting).manifest
        return [columns[key] for columns in manifest.settings.values()]

    labels = column("algorithm", ["sgda", Scaled(1), Scaled(0.5)], problem="quadratic")
    assert labels == ["sgda", "Scaled(factor=1)", "Scaled(factor=0.5)"]
    sets = [(np.random.default_rng(seed).random((40, 2)), np.arange(40) % 2) for seed in (0, 1)]
    assert column("data", sets, workers=2) == ["[ndarray,ndarray] 1", "[ndarray,ndarray] 2"]
    with pytest.raises(distsgda.InputError, match="same experiment"):
        column("algorithm", [Scaled(1), Scaled(1)], problem="quadratic")


@pytest.mark.parametrize(
    "settings", [{"shadow": "off"}, {"problem": "quadratic", "replicates.seeds": 2}]
)
def test_the_metrics_known_before_training_are_those_that_a_run_logs(settings):
    logged = distsgda.train(rounds=1, **settings).summary["metrics"]
    assert set(metric_names(TrainingArguments.from_keywords(settings))) == set(logged)


def test_a_file_extends_another_and_the_caller_overrides_both():
    Path("base.yaml").write_text("settings: {rounds: 7, seed: 3}\nvary: {lr: [1e-3, 1e-2]}")
    Path("mine.yaml").write_text("extends: base.yaml\nsettings: {seed: 4}\nvary: {workers: [2, 3]}")
    keys = ["rounds", "seed", "lr", "workers"]
    assert trained(keys, {}, source="mine.yaml", workers=5) == [(7, 4, 1e-3, 5), (7, 4, 1e-2, 5)]
    found = trained(keys, {"workers": [6, 8]}, source="mine.yaml", lr=0.5)
    assert found == [(7, 4, 0.5, 6), (7, 4, 0.5, 8)]


@pytest.mark.slow
@pytest.mark.parametrize("name", named_studies())
def test_the_named_studies_use_settings_that_exist(name):
    for part in make_spec(name, {}, {}, {}).parts:
        base = {k: v for k, v in part.settings.items() if not k.startswith("total_")}
        for level in (level for factor in part.factors for level in factor.levels.values()):
            replicates = TrainingArguments.from_keywords(base | level).config.replicates
            assert not name.startswith("paper") or min(replicates.datasets, replicates.seeds) >= 4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("workers=2,4,5000", "workers=5000: .*too many"),
        ("topology=ring,moebius", "no topology=moebius"),
        ("lrr=0.1,0.2", "Did you mean lr"),
        ("lr=0.1", "varies nothing"),
        ("lr=0.1,0.10", "distinct"),
        ("lr=0.1,", "cannot be read"),
        ("local_steps=2,3 total_steps=10", "multiple of 3"),
        ("replicates.seeds=1,2", "pairs replicates"),
        ("engine=loop,vectorised", "same experiment"),
        ("lr=0.1,0.2 design=star", "grid or one_at_a_time"),
        ("seed=0,1 tune.lr=0.1,0.2", "minimise"),
        ("seed=range(0,50) rounds=range(1,51)", "2,500 settings"),
        ("seed=0,1 tune.lr=0.1,0.2 minimise=objective/trian", "use objective/train"),
        ("shadow=inline,off tune.lr=0.1,0.2 minimise=stability/argument", "the run shadow-off"),
        ("paper", "no study paper"),
    ],
)
def test_a_bad_study_is_refused_before_anything_is_written(arguments, message):
    with pytest.raises(distsgda.InputError, match=message):
        main([*arguments.split(), "jobs=0"])
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("lr: [0.1, 0.2]", "under settings or vary"),
        ("vary: [lr]", "needs a dict"),
        ("vary: {lr: 0.1}", "list of values"),
        ("vary: {lr: [0.1", "cannot be read"),
        ("extends: mine.yaml", "extends itself"),
    ],
)
def test_a_bad_file_is_refused(text, message):
    Path("mine.yaml").write_text(text)
    with pytest.raises(distsgda.InputError, match=message):
        distsgda.study("mine.yaml")


def test_a_folder_with_other_files_is_left_alone():
    Path("notes.txt").touch()
    with pytest.raises(distsgda.InputError, match="is no study"):
        distsgda.study(problem="quadratic", vary={"seed": [0, 1]}, out=".", jobs=0)
    assert [path.name for path in Path().iterdir()] == ["notes.txt"]


@pytest.mark.parametrize("name", ["study", "report"])
def test_help_does_not_wait_for_torch(name):
    line = [sys.executable, "-X", "importtime", "-m", "distsgda", name, "--help"]
    done = subprocess.run(line, capture_output=True, text=True, check=True)
    assert f"usage: distsgda {name}" in done.stdout
    assert "torch" not in done.stderr
