"""What a run leaves behind."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from safetensors.torch import load_file
from support import outcomes, start_ranks
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

import distsgda

SMALL = {"workers": 4, "samples_per_worker": 30, "rounds": 6, "progress": False}


def events(folder):
    accumulator = EventAccumulator(str(folder / "tensorboard"), {"tensors": 0})
    accumulator.Reload()
    return accumulator


def curve(folder, tag):
    return {event.step: event.tensor_proto.float_val[0] for event in events(folder).Tensors(tag)}


def test_the_files_agree_with_each_other():
    result = distsgda.train(**SMALL, replicates={"datasets": 3, "seeds": 2}, eval_every=4)
    metrics, summary = result.metrics, json.loads((result.folder / "summary.json").read_text())
    assert metrics[["round", "replicate"]].to_numpy().tolist() == [
        [round, replicate] for round in range(1, 7) for replicate in range(6)
    ]
    assert metrics.dropna(subset="auc/test")["round"].unique().tolist() == [4, 6]
    assert (summary["format"], summary["status"], summary["lambda"]) == (1, "finished", 0)
    means = metrics.groupby("round").mean()
    final = result.aggregate.query("round == 6").set_index("metric")
    for name in ("stability/argument", "consensus", "auc/test"):
        assert summary["metrics"][name] == pytest.approx(means[name][6]) == final["mean"][name]
        assert final["low"][name] < final["mean"][name] < final["high"][name]
        assert curve(result.folder, name) == pytest.approx(means[name].dropna().to_dict())
    assert sum(summary["time_shares"].values()) == pytest.approx(1)
    assert {"x.w", "x.a", "x.b", "y.alpha"} <= set(load_file(result.folder / "model.safetensors"))
    assert {"custom_scalars", "hparams"} <= set(events(result.folder).ActivePlugins())


def test_one_replicate_has_no_interval():
    result = distsgda.train(**SMALL)
    assert result.aggregate["low"].isna().all()
    assert result.summary["intervals"] == {}


def test_the_stored_settings_repeat_the_run():
    first = distsgda.train(**SMALL, topology="ring", schedule="decay", seed=3)
    stored = yaml.safe_load((first.folder / "config.yaml").read_text())
    again = distsgda.train(**stored | {"out": "again", "progress": False})
    assert again.metrics.equals(first.metrics)


def test_stored_settings_ask_for_the_data_that_came_from_python():
    data = np.arange(400).reshape(200, 2) % 3, np.arange(200) % 2
    first = distsgda.train(**SMALL, data=data)
    stored = yaml.safe_load((first.folder / "config.yaml").read_text()) | {"out": "again"}
    with pytest.raises(distsgda.InputError, match="data came from Python"):
        distsgda.train(**stored)
    assert distsgda.train(**stored | {"data": data}).metrics.equals(first.metrics)


def test_an_own_problem_does_not_fall_back_on_the_digits():
    problem = distsgda.Problem({"w": torch.zeros(64)}, {}, lambda x, y, batch: x["w"].sum())
    with pytest.raises(distsgda.InputError, match="needs data"):
        distsgda.train(problem)


def test_the_summary_counts_replacements_that_differ_and_are_drawn():
    rows, labels = np.eye(3)[[0, 1, 2, 2]], np.array([0.0, 1, 0, 0])
    shards = [(rows, labels)] * 3
    neighbours = [(rows[::-1][[3, 2, 1, 3]], labels), (rows, labels), (rows[[1, 1, 2, 2]], labels)]
    settings = {"shards": shards, "neighbours": neighbours, "rounds": 2, "local_steps": 3}
    counts = distsgda.train(**settings, batch_size="full").summary["replacements"]
    assert (counts["differ"], counts["differ_and_drawn"], counts["draws"]) == (2, 2, 2 * 6)


def test_stability_is_zero_exactly_where_no_replacement_was_drawn():
    settings = {**SMALL, "rounds": 2, "perturb": "single", "replicates": {"seeds": 12}}
    result = distsgda.train(**settings)
    moved = (result.metrics.query("round == 2")["stability/argument"] > 0).sum()
    assert 0 < moved < 12
    assert result.summary["replacements"]["differ_and_drawn"] == moved


def test_a_long_run_is_thinned_in_tensorboard_and_whole_in_the_table():
    result = distsgda.train(**SMALL | {"rounds": 2500}, local_steps=1)
    assert len(result.metrics) == 2500
    assert 800 < len(curve(result.folder, "stability/argument")) <= 1001


def test_the_gan_shows_samples_from_both_sides():
    result = distsgda.train({"name": "gan", "widths": [8]}, **SMALL)
    assert {"samples/S", "samples/S_prime"} <= set(events(result.folder).Tags()["tensors"])
    layers = result.metrics.filter(like="stability/layer/")
    assert [name[16:] for name in layers] == ["x.fc1", "x.fc2", "y.fc1", "y.fc2"]
    np.testing.assert_allclose(layers.pow(2).sum(axis=1), result.metrics["stability/squared"])


def test_a_run_that_turns_non_finite_stops_on_every_rank_and_keeps_its_metrics():
    settings = {**SMALL, "rounds": 500, "lr": 3, "out": "run"}
    errors = outcomes(start_ranks(4, distsgda.train, **settings))
    assert all(isinstance(error, distsgda.DivergedError) for error in errors)
    metrics = pd.read_csv("run/metrics.csv")
    finite = np.isfinite(metrics[["stability/argument", "consensus", "distance_from_start"]])
    assert finite[:-1].all(axis=None) and not finite.iloc[-1].all()
    assert {f"in round {len(metrics)}:" in str(error) for error in errors} == {True}
    assert json.loads(Path("run/summary.json").read_text())["status"] == "diverged"
    assert set(pd.read_csv("run/aggregate.csv").query("round == @metrics.shape[0]").diverged) == {1}


def test_a_folder_with_something_else_in_it_is_left_alone():
    distsgda.train(**SMALL, out="run")
    Path("notes").mkdir()
    Path("notes/thesis.tex").write_text("precious")
    before = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    with pytest.raises(distsgda.InputError, match=r"lr was 0.1, and is now 0.2"):
        distsgda.train(**SMALL, out="run", lr=0.2)
    with pytest.raises(distsgda.InputError, match="not a run folder"):
        distsgda.train(**SMALL, out="notes")
    assert before == {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
