"""Intervals on new data, metrics that are not means, and stability that is mostly rounding."""

import json
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import f1_score
from support import on_ranks

import distsgda
from distsgda.cli.report import main as report
from distsgda.report import run_figures
from distsgda.runs.tables import CONTRIBUTIONS, read_contributions
from distsgda.studies.record import Record, curve_of

QUIET = {"progress": False, "checkpoints": False, "average": False}
FEW = QUIET | {"workers": 3, "rounds": 2, "replicates": {"datasets": 3, "seeds": 2}}
STUDY = {"jobs": 0, "report": False}


def labelled(count, seed):
    """Sorted by label, with an eighth positive."""
    labels = (np.arange(count) >= count * 7 // 8).astype(float)
    return np.random.default_rng(seed).normal(size=(count, 2)) + 2 * labels[:, None] - 1, labels


def distance(x, y, batch, *noise):
    return (x["w"] - batch[0]).square().mean()


def classified(x, y, batch):
    predicted, positive = batch[0][:, 0] > x["w"][0], batch[1] == 1
    return {
        "f1": 2 * (predicted & positive).sum() / (predicted.sum() + positive.sum()).double(),
        "accuracy": (predicted == positive).double().mean(),
    }


def classifier(metrics=classified):
    return distsgda.Problem({"w": torch.zeros(2)}, {}, distance, metrics=metrics)


def half_width(summary, metric):
    return np.ptp(summary["intervals"][metric]) / 2


@pytest.mark.parametrize("engine", ["vectorised", "loop"])
def test_a_test_figure_has_the_standard_error_of_its_rows(engine):
    """The model hardly moves, so the replicates agree, and all the chance lies in the rows."""
    data, test = labelled(400, 0), labelled(200, 1)
    problem = distsgda.Problem({"w": torch.zeros(2)}, {}, distance)
    summary = distsgda.train(
        problem, data=data, test_data=test, lr=1e-9, engine=engine, **FEW
    ).summary
    seen, unseen = (np.square(rows).mean(1).var() / len(rows) for rows, _ in (data, test))
    assert half_width(summary, "objective/test") == pytest.approx(2 * unseen**0.5, rel=0.3)
    assert half_width(summary, "gap/objective") == pytest.approx(
        2 * (seen + unseen) ** 0.5, rel=0.3
    )
    assert half_width(summary, "gap/objective") > half_width(summary, "objective/test")


def test_rows_of_one_group_count_once():
    rows, labels = labelled(160, 0)
    table = pd.DataFrame(rows + np.random.default_rng(1).normal(size=(160, 2)), columns=["a", "b"])
    table = table.assign(label=labels, person=range(160)).loc[np.arange(160).repeat(16)]
    table[table.person % 2 == 0].to_csv("train.csv", index=False)
    table[table.person % 2 == 1].to_csv("test.csv", index=False)
    files = {"name": "file", "path": "train.csv", "test_path": "test.csv", "label": "label"}
    grouped, plain = (
        half_width(distsgda.train(data=files | more, **FEW).summary, "gap/objective")
        for more in ({"group": "person"}, {"drop": ["person"]})
    )
    assert grouped > 2.5 * plain


def spread_runs(out):
    settings = FEW | {
        "dtype": "float64",
        "shadow": "inline",
        "data": labelled(90, 0),
        "test_data": labelled(40, 1),
    }
    runs = [
        distsgda.train(problem, out=f"{out}{index}", **settings | {"average": index == 0})
        for index, problem in enumerate(["auc", classifier()])
    ]
    return [(run.summary["metrics"], run.summary["intervals"]) for run in runs]


@pytest.mark.slow
def test_layouts_agree_on_intervals_and_on_metrics_of_the_whole_set():
    found, expected = on_ranks(2, spread_runs, "spread")[0], spread_runs("one")
    assert {"f1/test", "gap/objective"} <= expected[1][1].keys()
    for (means, ends), (own_means, own_ends) in zip(found, expected, strict=True):
        assert means == pytest.approx(own_means, abs=1e-9) and ends.keys() == own_ends.keys()
        np.testing.assert_allclose([*ends.values()], [*own_ends.values()], atol=1e-9, rtol=0)


def test_a_study_shows_its_runs_intervals_and_cancels_the_chance_that_they_share():
    metrics = ["gap/objective", "auc/test", "stability/argument"]
    settings = FEW | STUDY | {"eval_every": 1, "perturb": "single", "metrics": metrics}
    study = distsgda.study(vary={"lr": [0.1, 0.11]}, **settings)
    [(_, levels)] = study.parts[0].sweeps
    [record] = levels[0].records
    for metric in metrics:
        shown = record.summary["intervals"][metric]
        assert levels[0].estimate(metric)[1:] == pytest.approx(shown, rel=1e-9)
        assert np.array(curve_of([record], metric))[2:, -1] == pytest.approx(shown, rel=1e-9)
    assert record.summary["intervals"]["stability/argument"][0] == 0
    effect = study.effects.set_index("metric").loc["gap/objective"]
    assert 0 < effect.high - effect.low < 0.5 * half_width(record.summary, "gap/objective")

    for folder in study.runs.values():  # As an earlier version left them.
        summary = json.loads((folder / "summary.json").read_text())
        for key in ("intervals_since", "on_test_rows", "mostly_rounding"):
            del summary[key]
        (folder / "summary.json").write_text(json.dumps(summary))
        (folder / CONTRIBUTIONS).unlink()
    earlier, record = distsgda.load_study(study.folder), Record(record.folder)
    assert earlier.effects.low.isna().tolist() == [True, True, False]
    assert "no interval" in earlier.parts[0].notes[0]
    assert np.isnan([record.estimate("auc/test").low, *curve_of([record], "auc/test").low]).all()
    assert list(run_figures.run_curves(record))


def test_an_auc_interval_ends_at_one():
    rows, labels = labelled(400, 0)
    test = np.array([[-3.0, -3], [-2, -2], [1, 1], [0, 0], [2, 2], [3, 3]]), np.arange(6) // 3 * 1.0
    summary = distsgda.train(data=(rows, labels), test_data=test, lr=0.05, **FEW).summary
    assert summary["metrics"]["auc/test"] < summary["intervals"]["auc/test"][1] == 1


def test_one_replicate_measures_no_contributions():
    assert not read_contributions(distsgda.train(rounds=1, **QUIET).folder)


@pytest.mark.parametrize("workers", [1, 2])
def test_f1_is_that_of_the_whole_set(workers):
    rows, labels = data = labelled(2048, 0)
    result = distsgda.train(
        classifier(), data=data, test_data=data, workers=workers, rounds=1, **QUIET
    )
    predicted = rows[:, 0] > result.x["w"][0].item()
    assert result.summary["metrics"]["f1/test"] == pytest.approx(f1_score(labels, predicted))
    assert result.summary["metrics"]["accuracy/test"] == pytest.approx(np.mean(predicted == labels))


def test_means_stay_in_batches_even_if_they_are_random():
    def metrics(x, y, batch):
        assert len(batch[0]) <= 1024
        return {"plain": batch[0].mean(), "random": torch.rand(len(batch[0])).mean()}

    data = labelled(4096, 0)
    result = distsgda.train(classifier(metrics), data=data, test_data=data, rounds=1, **QUIET)
    assert result.summary["metrics"]["plain/test"] == pytest.approx(data[0].mean(), rel=1e-5)


def on_own_files(out):
    data = {"name": "file", "path": "site{worker}.csv", "label": "label", "test_fraction": 0.4}
    settings = FEW | {"workers": 2, "dtype": "float64", "shadow": "inline"}
    problem = classifier()
    problem.scores = lambda x, batch: (batch[0] @ x["w"], batch[1])
    with warnings.catch_warnings(record=True) as said:
        summary = distsgda.train(problem, data=data, out=out, **settings).summary
    return summary, " ".join(str(warning.message) for warning in said)


def test_rows_in_a_workers_own_file_stay_there():
    for worker in range(2):
        rows, labels = labelled(120, worker)
        pd.DataFrame(rows).add_prefix("x").assign(label=labels).to_csv(
            f"site{worker}.csv", index=False
        )
    (spread, said), (alone, _) = on_ranks(2, on_own_files, "spread")[0], on_own_files("one")
    assert "f1 is not a mean" in said and np.isnan(float(spread["metrics"]["f1/test"]))
    assert 0 < alone["metrics"]["f1/test"] < 1
    for metric in ("gap/auc", "gap/objective", "accuracy/test"):
        assert spread["intervals"][metric] == pytest.approx(alone["intervals"][metric], abs=1e-9)


def near_neighbours(change):
    shards = 100 + torch.randn(2, 200, 50, generator=torch.Generator().manual_seed(0))
    neighbours = shards.clone()
    neighbours[0, 0] += change
    problem = distsgda.Problem({"w": torch.zeros(50)}, {}, lambda x, y, b: 25 * distance(x, y, [b]))
    return {"problem": problem, "shards": [*shards], "neighbours": [*neighbours], "rounds": 50}


@pytest.mark.parametrize(("change", "marked"), [(0, False), (1e-3, True), (0.1, False)])
def test_stability_is_marked_where_float64_disagrees(change, marked, capsys):
    single = distsgda.train(**near_neighbours(change)).summary
    said = capsys.readouterr().out
    double = distsgda.train(**near_neighbours(change), dtype="float64", **QUIET).summary
    found, exact = (each["metrics"]["stability/argument"] for each in (single, double))
    assert (found != pytest.approx(exact, rel=0.25)) == marked
    assert ("stability/argument" in single["mostly_rounding"]) == marked
    assert ("mostly rounding" in said and "dtype=float64" in said) == marked
    assert not double["mostly_rounding"]


def test_a_study_gives_no_verdict_on_rounding():
    settings = near_neighbours(1e-3) | QUIET | STUDY | {"replicates": {"datasets": 2, "seeds": 1}}
    study = distsgda.study(vary={"lr": [0.01, 0.02]}, metrics="stability/argument", **settings)
    assert study.effects.verdict.tolist() == ["mostly rounding"]
    assert study.results.mostly_rounding.all()
    for folder in (study.folder, *[*study.runs.values()][:1]):
        report([str(folder)])
        page = Path(folder, "report.html").read_text(encoding="utf-8")
        assert "mostly rounding" in page and "dtype=float64" in page


def test_an_extended_run_has_the_intervals_of_a_straight_one():
    settings = FEW | {"eval_every": 1, "checkpoints": True}
    distsgda.train(out="extended", **settings)
    extended, straight = (
        distsgda.train(out=out, **settings | {"rounds": 11}) for out in ("extended", "straight")
    )
    assert straight.aggregate.query("metric == 'gap/auc'").dropna()["round"].tolist() == [10, 11]
    for name in ("aggregate.csv", CONTRIBUTIONS):
        assert (extended.folder / name).read_bytes() == (straight.folder / name).read_bytes()
