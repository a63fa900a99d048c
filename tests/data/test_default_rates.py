"""With no rate and no normalisation given, the built-in problems learn on awkward data."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from data_helpers import from_file, in_processes, load_shards, settings
from sklearn.datasets import dump_svmlight_file
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import StandardScaler

import distsgda
from distsgda.config import from_keywords
from distsgda.data import DataFacts, Supplied, prepare
from distsgda.problems.catalogue import default_lr


def table(kind, rows=1500):
    rng = np.random.default_rng(0)
    features = rng.normal(size=(rows, 10)) + rng.normal(size=(rows, 1))
    labels = features[:, 0] - 0.7 * features[:, 1] + rng.normal(size=rows) > 0.5
    if kind == "heavy tails":
        features = np.exp(0.7 * features)
    elif kind == "rare flags":
        features = np.c_[features, np.eye(rows, 6)]
    elif kind == "measurements":
        features = (features + 8) * np.geomspace(0.01, 1000, 10)
    elif kind == "flags":
        features = np.c_[features > 0.5, rng.random((rows, 30)) < 0.05] * 1.0
    elif kind == "flags and an id":
        features = np.c_[rng.integers(10**6, 10**7, rows), table("flags", rows)[0]]
    return features, labels.astype(int)


def saved(path, features, labels):
    if path.suffix == ".csv":
        pd.DataFrame(features).add_prefix("x").assign(label=labels).to_csv(path, index=False)
    else:
        dump_svmlight_file(features, labels, str(path), zero_based=False)
    return str(path)


def rate(problem, facts):
    return default_lr(from_keywords({"problem": problem}), facts)


@pytest.mark.parametrize(
    ("problem", "kind", "suffix"),
    [
        ("auc", "heavy tails", ".csv"),
        ("auc", "rare flags", ".csv"),
        ("auc", "measurements", ".svm"),
        ("auc", "flags and an id", ".svm"),
        ("robust_logistic", "heavy tails", ".csv"),
    ],
)
def test_defaults_come_close_to_logistic_regression(tmp_path, problem, kind, suffix):
    features, labels = table(kind)
    parts = {"path": slice(1000), "test_path": slice(1000, None)}
    data = {k: saved(tmp_path / (k + suffix), features[p], labels[p]) for k, p in parts.items()}
    result = distsgda.train(
        problem, data={"name": "file", **data}, shadow="off", out=tmp_path / "run", progress=False
    )
    features = StandardScaler().fit(features[:1000]).transform(features)
    model = LogisticRegression().fit(features[:1000], labels[:1000])
    reference = roc_auc_score(labels[1000:], model.decision_function(features[1000:]))
    assert result.summary["metrics"]["auc/test"] > reference - 0.03


def test_rare_columns_from_python_do_not_blow_up(tmp_path):
    features, labels = table("rare flags", 300)
    features = StandardScaler().fit_transform(features)
    result = distsgda.train(data=(features, labels), shadow="off", out=tmp_path, progress=False)
    assert result.summary["metrics"]["auc/train"] > 0.8


@pytest.mark.parametrize(
    ("kind", "suffix", "chosen"),
    [
        ("flags", ".svm", "l2"),
        ("flags and an id", ".svm", "scaled_l2"),
        ("measurements", ".svm", "clipped"),
        ("measurements", ".csv", "standard"),
        ("rare flags", ".csv", "clipped"),
    ],
)
def test_the_chosen_normalisation_is_recorded_and_can_be_asked_for(tmp_path, kind, suffix, chosen):
    features, labels = table(kind)
    path = saved(tmp_path / f"a{suffix}", features, labels)
    (source, shards), (again, _) = from_file(path), from_file(path, normalize=chosen)
    stored = json.loads(json.dumps(source.preprocessing))
    assert stored["normalize"] == chosen
    assert (again.preprocessing, again.facts) == (source.preprocessing, source.facts)
    assert from_file(path, normalize="none")[0].fingerprint == source.fingerprint
    torch.testing.assert_close(prepare(stored, features[shards.origin]), shards.table.columns[0])


@pytest.mark.parametrize("kind", ["flags and an id", "measurements"])
def test_one_file_a_worker_gives_one_choice_in_every_layout(tmp_path, kind):
    features, labels = table(kind, 90)
    paths = [saved(tmp_path / f"{w}.svm", features[w::3], labels[w::3]) for w in range(3)]
    config = settings({"name": "file", "path": paths})
    whole = load_shards(config)[0]
    assert whole.preprocessing["normalize"] != "l2"
    for future in in_processes(config, [range(1), range(1, 3)])[0]:
        source = future.result()[0]
        assert (source.facts, source.preprocessing) == (whole.facts, whole.preprocessing)


def test_rows_of_length_one_keep_their_rates_whatever_the_test_rows():
    features, labels = table("heavy tails", 100)
    unit = features / np.linalg.norm(features, axis=1, keepdims=True)
    supplied = Supplied(data=(unit, labels), test_data=(100 * features, labels))
    for facts in (
        load_shards(settings(), supplied)[0].facts,
        load_shards(settings())[0].facts,
        DataFacts(),
    ):
        assert (rate("auc", facts), rate("robust_logistic", facts)) == (0.1, 1.0)


@pytest.mark.parametrize("problem", ["auc", "robust_logistic"])
def test_ten_times_longer_rows_get_a_hundredth_of_the_rate(problem):
    features, labels = table("heavy tails", 100)
    short, long = (
        rate(problem, load_shards(settings(), Supplied(data=(k * features, labels)))[0].facts)
        for k in (1, 10)
    )
    assert long == pytest.approx(short / 100) and long == float(f"{long:.2g}")


@pytest.mark.parametrize("options", [{"mu": 1000.0}, {"mu": 3.0, "coupling": 40.0}])
def test_a_steep_quadratic_converges(tmp_path, options):
    assert rate("quadratic", DataFacts()) == rate("pl_quadratic", DataFacts()) == 0.01
    problem = {"name": "quadratic", "radius": None, **options}
    result = distsgda.train(problem, rounds=40, shadow="off", out=tmp_path, progress=False)
    assert result.x["w"].norm() < 0.1


def test_a_scorer_must_give_one_score_a_row(tmp_path):
    def build(data):
        return distsgda.auc(data=data, scorer=torch.nn.Linear(10, 2))

    with pytest.raises(
        distsgda.InputError, match=r"one score a row, and gave the shape \[\d+, 2\]"
    ):
        distsgda.train(build, data=table("plain", 40), out=tmp_path, progress=False)


def test_a_gan_refuses_rows_that_its_generator_cannot_reach():
    with pytest.raises(distsgda.InputError, match="between -1 and 1"):
        distsgda.train("gan", data=np.full((20, 4), 200.0), rounds=1)
