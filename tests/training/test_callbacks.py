"""Callbacks see, log and stop a run, and change nothing else. Early stopping survives a kill."""

import json
import os
import random
import runpy
import signal
import sys
from pathlib import Path

import jobs
import numpy as np
import pytest
import torch
import yaml
from support import assert_same_metrics, on_ranks, outcomes, start_ranks
from torch import nn

import distsgda
from distsgda import EarlyStopping, InputError
from distsgda.cli import study as study_command
from distsgda.errors import PeerError
from distsgda.report.writing import write_report

BASE = {"problem": "quadratic", "topology": "ring", "dtype": "float64", "progress": False}
BASE |= {"workers": 4, "samples_per_worker": 6, "rounds": 12, "local_steps": 2, "eval_every": 2}
BASE |= {"batch_size": 2, "lr": 0.05, "replicates": {"datasets": 2, "seeds": 1}, "engine": "loop"}
SCORES = {2: 1.0, 4: 3.0, 6: 2.0, 8: 3.0, 10: 2.5, 12: 9.0}
"""With a patience of 3, the best is in round 4 and the run ends in round 10."""


def train(out="run", **changes):
    return distsgda.train(**BASE | changes, out=out)


def stop_in(round):
    return lambda now: now.stop() if now.round == round else None


def log_score(now):
    now.log("score", SCORES[now.round])


def test_a_callback_sees_each_evaluated_round_as_the_tables_and_a_shorter_run_have_it():
    seen, twins = {}, {}

    def watch(now):
        seen[now.round], twins[now.round] = dict(now.metrics), now.model(1, True, 2).x["w"]

    result = train(callbacks=[watch])
    assert list(seen) == [2, 4, 6, 8, 10, 12]
    for round, rows in result.aggregate.groupby("round"):
        assert seen[round] == dict(zip(rows["metric"], rows["mean"], strict=True))
    assert torch.equal(twins[4], train("short", rounds=4).model(1, True, 2).x["w"])


def test_logged_values_reach_the_tables_tensorboard_and_the_report():
    def log(now):
        if now.round >= 4:
            now.log("a, b", [now.model(r).x["w"].norm() for r in range(now.replicates)])

    result = train(callbacks=log)
    sizes = [float(result.model(r).x["w"].norm()) for r in range(2)]
    assert result.metrics["a, b"].count() == 10
    assert result.metrics["a, b"].tail(2).tolist() == pytest.approx(sizes)
    assert result.summary["metrics"]["a, b"] == pytest.approx(np.mean(sizes))
    assert [step for tag, step, _ in jobs.scalars("run") if tag == "a, b"] == [4, 6, 8, 10, 12]
    assert write_report(Path("run")).exists()


def test_a_careless_callback_changes_neither_the_run_nor_its_caller():
    def loss(x, y, batch):
        return (x(batch[0])[:, 0] - batch[1] + random.random() + np.random.rand()).square().mean()

    def careless(now):
        for parameter in now.model(worker=0).x.eval().parameters():
            parameter.data.zero_()
        now.metrics.clear()
        torch.manual_seed(now.round), np.random.seed(0), random.seed(0)
        torch.set_grad_enabled(False), torch.set_default_dtype(torch.float64)

    network = nn.Sequential(nn.Linear(3, 4), nn.Dropout(0.5), nn.Linear(4, 1))
    own = {"problem": distsgda.Problem(network, {}, loss), "dtype": "float32", "rounds": 6}
    own["data"] = torch.randn(60, 3), torch.randn(60)
    before = torch.get_rng_state()
    train("plain", **own), train("watched", **own, callbacks=[careless])
    jobs.assert_identical("watched", "plain")
    assert torch.equal(torch.get_rng_state(), before)
    assert torch.is_grad_enabled() and torch.get_default_dtype() == torch.float32


def test_a_stopped_run_is_the_shorter_run_and_stays_finished():
    stopped, short = train(callbacks=[stop_in(6)]), train("short", rounds=6)
    assert (stopped.summary["status"], stopped.summary["round"]) == ("finished", 6)
    bounds = list(short.metrics.filter(like="bound/"))
    assert_same_metrics(*(r.metrics.drop(columns=bounds) for r in (stopped, short)), tolerance=0)
    assert stopped.summary["intervals"].items() <= short.summary["intervals"].items()
    assert bounds and stopped.metrics[bounds].tail(2).isna().all(axis=None)
    assert write_report(Path("run")).exists()
    for again in ({"callbacks": [pytest.fail]}, {"callbacks": [pytest.fail], "rounds": 20}, {}):
        assert train(**again).summary == stopped.summary
    assert train(rounds=14).summary["round"] == 14
    assert torch.equal(train(rounds=14).x["w"], train("long", rounds=14).x["w"])


def test_a_plain_run_does_not_find_the_folder_of_a_stopped_one():
    assert train(None, callbacks=[stop_in(2)]).summary["round"] == 2
    assert train(None).summary["round"] == 12


def only_one_rank_has_callbacks():
    def act(now):
        now.log("twin", now.model(1, True, 0).x["w"].sum() + now.model().x["w"].sum())
        stop_in(6)(now)

    rank = int(os.environ.get("RANK", 3))
    out = "ranks" if "RANK" in os.environ else "alone"
    return train(out, shadow="auto", callbacks=[act] * (rank == 3)).summary["round"]


def test_one_rank_reads_any_model_and_stops_them_all():
    assert on_ranks(4, only_one_rank_has_callbacks) == [6] * 4
    only_one_rank_has_callbacks()
    jobs.assert_close("ranks", "alone")


def fails_on_rank_one():
    train(callbacks=[lambda now: 1 / (now.rank - 1)], timeout=20)


def test_a_failed_callback_ends_all_ranks():
    found = outcomes(start_ranks(2, fails_on_rank_one))
    assert [type(error) for error in found] == [PeerError, ZeroDivisionError]


def stops_early(out, killed_in=None):
    def draw_or_die(now):
        now.log("draw", torch.rand(()))
        if now.round == killed_in:
            os.kill(os.getpid(), signal.SIGKILL)

    stopping = EarlyStopping("score", patience=3, mode="max")
    return train(out, callbacks=[stopping, log_score, draw_or_die], checkpoint_every=2)


def test_early_stopping_survives_a_kill():
    summary = stops_early("whole").summary
    assert (summary["round"], summary["best_round"]) == (10, 4)
    assert isinstance(outcomes(start_ranks(1, stops_early, "killed", 10))[0], EOFError)
    assert jobs.saved_rounds("killed")[-1] == 8
    stops_early("killed")
    jobs.assert_identical("killed", "whole")
    # As after a kill between the last checkpoint and the summary.
    Path("killed/summary.json").unlink(), Path("killed/model.safetensors").unlink()
    stops_early("killed")
    jobs.assert_identical("killed", "whole")


def test_patience_counts_epochs_however_many_rounds_are_asked_for():
    stopping = EarlyStopping("distance_from_start", 2, mode="min")
    own = {"callbacks": [stopping], "eval_every": None, "samples_per_worker": 12}
    assert train("extended", rounds=7, **own).summary["eval_every"] == 3
    ends = [train(out, rounds=10**6, **own).summary["round"] for out in ("extended", "whole")]
    assert ends == [9, 9]


def test_early_stopping_is_one_run_from_python_and_the_command_line():
    settings = {"problem": "quadratic", "eval_every": 2, "rounds": 40}
    line = [f"{key}={value}" for key, value in settings.items()]
    line += ["early_stopping.metric=distance_from_start", "early_stopping.mode=min"]
    line += ["early_stopping.patience=2"]
    assert "in round 6 of 40, with no improvement since round 2" in jobs.train(line)
    assert "already finished" in jobs.train([*line, "rounds=80"])
    stopping = EarlyStopping("distance_from_start", 2, mode="min")
    result = distsgda.train(**settings, callbacks=[stopping], progress=False)
    assert list(Path("runs").absolute().iterdir()) == [result.folder]
    with pytest.raises(InputError, match=r"early_stopping\.metric was distance_from_start"):
        distsgda.train(**settings, out=result.folder)


@pytest.mark.slow
def test_the_command_line_names_callbacks_for_a_run_and_a_study():
    Path("own_callbacks.py").write_text("def halt(now):\n    now.log('one', 1), now.stop()\n")
    line = ["problem=quadratic", "eval_every=2", "rounds=100", "callbacks=[own_callbacks.halt]"]
    assert "in round 2 of 100, by a callback" in jobs.train([*line, "out=run"])
    again = distsgda.train(**yaml.safe_load(Path("run/config.yaml").read_text()), progress=False)
    assert again.summary["round"] == 2 and again.folder.name.endswith("callbacks")
    study_command.main(
        [*line, "seed=0,1", "replicates.datasets=1", "jobs=1", "report=false", "out=study"]
    )
    results = distsgda.load_study("study").results
    assert results[["round", "one"]].to_numpy().tolist() == [[2, 1]] * 4
    del sys.modules["own_callbacks"]


def test_the_settings_of_a_study_stop_in_rounds_of_their_own():
    held = BASE | {"callbacks": [log_score], "early_stopping": {"metric": "score", "mode": "max"}}
    vary = {"early_stopping.patience": [1, 3]}
    metrics = ["score", "stability/argument"]
    study = distsgda.study(vary=vary, metrics=metrics, jobs=0, out="study", **held)
    assert study.results["round"].tolist() == [6, 6, 10, 10]
    assert study.effects.set_index("metric").loc["score", "effect"] == 0.5
    assert Path("study/report.html").exists() and not study.parts[0].notes


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"callbacks": [3]}, "list of functions"),
        ({"callbacks": ["json.stop"]}, "callbacks=json.stop cannot be imported"),
        ({"callbacks": [EarlyStopping]}, "list of functions"),
        ({"callbacks": [EarlyStopping("objective/tset")]}, "use objective/test"),
        ({"callbacks": [EarlyStopping("f1"), log_score]}, "watches f1"),
        ({"early_stopping": {"patience": 2}}, "need early_stopping.metric"),
        ({"early_stopping": {"metric": "score"}}, "whether a higher score is better"),
        ({"callbacks": [lambda now: now.log("consensus", 1)]}, "the run's own columns"),
        ({"callbacks": [lambda now: now.log("a", [1, 2, 3])]}, "each of the 2 replicates"),
        ({"callbacks": [lambda now: now.log("a", "high")]}, "must be a number"),
        ({"callbacks": [lambda now: now.model(worker=4)]}, "use 0 to 3"),
        ({"callbacks": [lambda now: now.model(shadow=True)], "shadow": "off"}, "no shadow run"),
    ],
)
def test_bad_input_gets_one_message(changes, message):
    with pytest.raises(InputError, match=message):
        train(**changes)


def test_a_study_refuses_an_unknown_metric_before_it_trains():
    with pytest.raises(InputError, match="watches auc/test"):
        distsgda.study(vary={"seed": [0, 1]}, callbacks=[EarlyStopping("auc/test")], jobs=0, **BASE)
    assert not Path("runs").exists()


def example(name):
    with torch.random.fork_rng():
        return runpy.run_path(str(Path(__file__).parents[2] / "examples" / name))


def test_the_tracker_example_sends_each_evaluation(monkeypatch):
    monkeypatch.setitem(sys.modules, "mlflow", None)
    metrics = example("tracker.py")["result"].metrics.dropna(subset="auc/test")
    sent = [json.loads(line) for line in Path("tracked.jsonl").read_text().splitlines()]
    assert [[each["step"], each["auc/test"]] for each in sent] == (
        metrics[["round", "auc/test"]].to_numpy().tolist()
    )


def test_the_f1_example_stops_early_with_the_final_models_figure():
    names = example("whole_set_f1.py")
    result = names["result"]
    assert result.summary["round"] < 500
    assert result.summary["metrics"]["f1/validation"] == names["f1_of"](result.model()) > 0.85


def test_early_stopping_takes_the_callback_as_its_setting():
    stopping = distsgda.EarlyStopping("distance_from_start", patience=1, mode="min")
    result = distsgda.train("quadratic", early_stopping=stopping, eval_every=1)
    assert result.summary["round"] == 2
