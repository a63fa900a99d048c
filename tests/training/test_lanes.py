"""Replicates that forked processes share out give the run that one process gives."""

import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import torch
from support import assert_same_metrics, stability

import distsgda
from distsgda.training import plan
from distsgda.training.trainer import Trainer

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="lanes need Linux")

AUC = {"workers": 40, "samples_per_worker": 8, "rounds": 9, "local_steps": 3, "eval_every": 4}
AUC |= {"topology": "ring", "replicates": {"datasets": 2, "seeds": 2}, "progress": False}


@pytest.fixture
def free_forks(monkeypatch):
    """So that a tiny run takes lanes too, even for several batches in a row."""
    monkeypatch.setattr(plan, "PER_FORK", 0)
    monkeypatch.setattr(plan, "PER_CALL", plan.PER_COMPILED_CALL)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "lanes", "at_once"),
    [
        ({}, 2, 2),
        ({"replicates": {"seeds": 5}, "topology": "complete", "algorithm": "adam"}, 3, 1),
        ({"compression": "topk", "algorithm": "sgda_plus"}, 4, 1),
        ({"correction": "tracking", "participation": 0.5}, 2, 2),
    ],
)
def test_lanes_give_the_run_of_one_process(free_forks, settings, lanes, at_once):
    settings = AUC | settings | {"dtype": "float64"}
    before = psutil.Process().children()
    shared, alone = (distsgda.train(**settings, threads=n, out=f"on {n}") for n in (lanes, 1))
    layout = shared.summary["layout"]
    assert (layout["lanes"], layout["replicates_at_once"]) == (lanes, at_once)
    assert alone.summary["layout"]["lanes"] == 1
    assert shared.summary["replacements"] == alone.summary["replacements"]
    assert_same_metrics(shared.metrics, alone.metrics)
    torch.testing.assert_close(shared.tensors, alone.tensors, rtol=0, atol=1e-9)
    assert psutil.Process().children() == before


@pytest.mark.parametrize("engine", ["vectorised", "compiled"])
def test_twins_in_lanes_stay_exactly_equal(free_forks, engine):
    result = distsgda.train(**AUC, perturb="none", threads=2, engine=engine)
    assert result.summary["layout"]["lanes"] == 2
    assert result.metrics["distance_from_start"].min() > 0
    assert stability(result.metrics).size and not stability(result.metrics).any()


def test_beside_a_thread_that_computes_the_lanes_take_turns_for_the_same_bits(free_forks):
    forked, done = distsgda.train(**AUC, threads=2, out="forked"), threading.Event()

    def multiply():
        while not done.is_set():
            np.ones((200, 200)) @ np.ones((200, 200))

    with ThreadPoolExecutor(1) as pool:
        pool.submit(multiply)
        try:
            in_turn = distsgda.train(**AUC, threads=2, out="in turn")
        finally:
            done.set()
    assert [run.summary["layout"]["lanes"] for run in (forked, in_turn)] == [2, 1]
    torch.testing.assert_close(in_turn.tensors, forked.tensors, rtol=0, atol=0)
    assert stability(in_turn.metrics).tolist() == stability(forked.metrics).tolist()


def test_a_thread_that_waits_leaves_the_lanes(free_forks):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        assert distsgda.train(**AUC, threads=2).summary["layout"]["lanes"] == 2


def test_a_wide_run_takes_lanes_though_it_is_too_short_to_compile():
    settings = AUC | {"rounds": 100, "local_steps": 10, "replicates": {"seeds": 16}}
    layout = distsgda.train(**settings | {"eval_every": 100}, threads=2).summary["layout"]
    assert (layout["engine"], layout["lanes"]) == ("vectorised", 2)


def test_a_short_run_and_a_plain_loop_do_not_fork(monkeypatch):
    assert distsgda.train(**AUC, threads=2).summary["layout"]["lanes"] == 1
    monkeypatch.setattr(plan, "PER_FORK", 0)
    settings = AUC | {"workers": 3, "threads": 2, "engine": "loop"}
    assert distsgda.train(**settings).summary["layout"]["lanes"] == 1


def test_an_exception_in_another_lane_is_raised_in_the_caller(free_forks, monkeypatch):
    first, train_round = os.getpid(), Trainer.train_round

    def failing(*arguments):
        assert os.getpid() == first, "in the other lane"
        train_round(*arguments)

    monkeypatch.setattr(Trainer, "train_round", failing)
    with pytest.raises(AssertionError, match="in the other lane"):
        distsgda.train(**AUC, threads=2)
