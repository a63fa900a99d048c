"""Datasets whose transforms are random, and Datasets that are too large to hold."""

import itertools
import os
import random
import signal
import sys
import tempfile
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from multiprocessing import Pipe
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from data_helpers import load_shards, settings
from dataset_zoo import Augmented, Plain, regression
from support import assert_same_metrics, on_ranks, outcomes, stability, start_ranks

import distsgda
from distsgda import InputError, Problem, forking
from distsgda.data import Supplied, prefetching

BASE = {"workers": 2, "topology": "ring", "rounds": 4, "local_steps": 3, "batch_size": 4}
BASE |= {"lr": 0.01, "eval_every": 2, "dtype": "float64", "engine": "loop", "progress": False}
STREAMED = {"data.max_gb": 1e-4}
"""Room for the numbers of 1,500 rows, and not for the rows."""
CASES = {
    "augmented": {"data": Augmented(), "test_data": Augmented(9, 50), "replicates": {"seeds": 2}},
    "epochs": {"data": Augmented(10), "sampling": "epochs", "data.validation_fraction": 0.2},
    "dual steps": {"data": Augmented(), "algorithm": {"name": "alternating", "dual_steps": 2}},
    "shards": {"shards": [Augmented(7), Plain(12, 7)], "batch_size": "full"},
    "streamed": {"data": Augmented(1200), "validation_data": Plain(9), "samples_per_worker": 5}
    | STREAMED,
}
FILES = "metrics.csv", "aggregate.csv", "model.safetensors"
pytestmark = pytest.mark.filterwarnings("error:A process that read the Dataset")
needs_fork = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has readers")


def train(problem=None, **changes):
    return distsgda.train(problem or regression(), **BASE | {"out": fresh_folder()} | changes)


def fresh_folder():
    return next(path for n in itertools.count() if not (path := Path(f"run{n}")).exists())


def assert_same_files(first, second):
    for name in FILES:
        assert (first.folder / name).read_bytes() == (second.folder / name).read_bytes(), name


def children():
    return {child.pid for child in psutil.Process().children()}


class Dice(Plain):
    """Each item marks one of 1,000 places, by a throw."""

    def __init__(self, throw):
        super().__init__(6)
        self.throw = throw

    def __getitem__(self, row):
        return np.eye(1, 1000, int(self.throw()))[0]


def counts(data, **changes):
    """How often each replicate's workers have met each place, by a step that adds the items."""
    problem = Problem({"n": torch.zeros(1000)}, {}, lambda x, y, batch: -(batch @ x["n"]).sum())
    result = train(problem, data=data, lr=2, shadow="off", **changes)
    seeds = range(changes.get("replicates.seeds", 1))
    return [result.model(replicate).x["n"].round().long() for replicate in seeds]


OWN = np.random.default_rng()
THROWS = {
    "torch": lambda: torch.randint(1000, ()),
    "numpy": lambda: np.random.randint(1000),
    "python": lambda: random.randrange(1000),
    "its own generator": lambda: OWN.integers(1000),
}


@pytest.mark.parametrize("throw", THROWS)
def test_a_transform_draws_anew_for_each_replicate_worker_step_and_place(throw):
    first, second = counts(Dice(THROWS[throw]), **{"replicates.seeds": 2})
    uses = 2 * 4 * 3 * 4
    assert first.sum() == second.sum() == uses
    assert (first + second).count_nonzero() > 0.85 * 2 * uses


def test_each_batch_of_a_step_has_its_own_draws():
    def loss(x, y, batch):
        return (batch @ (y["n"] - x["n"])).sum()

    problem = Problem({"n": torch.zeros(1000)}, {"n": torch.zeros(1000)}, loss)
    rule = {"name": "alternating", "dual_steps": 2}
    result = train(problem, data=Dice(THROWS["torch"]), lr=2, algorithm=rule, sampling="epochs")
    assert (result.x["n"].sum(), result.y["n"].sum()) == pytest.approx((96, 192))
    assert result.y["n"].round().count_nonzero() > 160


def test_the_seed_chooses_the_draws():
    first, again, other = (counts(Dice(THROWS["torch"]), seed=seed)[0] for seed in (0, 0, 1))
    assert torch.equal(first, again) and (first * other).count_nonzero() < 20


def test_a_transform_that_seldom_draws_is_noticed():
    class Seldom(Plain):
        def __getitem__(self, row):
            return (Augmented if row == 777 else Plain)()[row]

    assert load_shards(settings(), Supplied(data=Seldom(1000)))[1].is_live
    assert not load_shards(settings(), Supplied(data=Seldom(700), test_data=Augmented()))[1].is_live


@pytest.mark.parametrize(
    "engine", ["vectorised", "inplace", pytest.param("compiled", marks=pytest.mark.slow)]
)
def test_the_fast_engines_step_on_the_same_items_as_the_loop(engine):
    fast, plain = (train(**CASES["augmented"], engine=each) for each in (engine, "loop"))
    assert fast.summary["layout"]["engine"] == engine
    assert_same_metrics(fast.metrics, plain.metrics)


def test_evaluation_sees_one_fixed_draw():
    problem = replace(regression(), metrics=lambda x, y, batch: {"mean": batch[0].mean()})
    means = train(problem, **CASES["augmented"]).metrics.filter(regex="^mean/").dropna()
    assert means.shape == (4, 2) and means.nunique().tolist() == [1, 1]


def train_cases(shadow):
    for name, case in CASES.items():
        train(**case, shadow=shadow, out=f"{shadow}/{name}")


@pytest.mark.slow
@pytest.mark.parametrize(("shadow", "ranks"), [("group", 4), ("inline", 2)])
def test_layouts_agree(shadow, ranks):
    on_ranks(ranks, train_cases, shadow)
    for name, case in CASES.items():
        alone = train(**case)
        assert stability(alone.metrics).any(), name
        assert_same_metrics(distsgda.load(f"{shadow}/{name}").metrics, alone.metrics)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_a_resume_is_exact_and_twins_on_the_same_data_stay_equal(name):
    train(**CASES[name], rounds=2, out="resumed")
    assert_same_files(train(**CASES[name], out="resumed"), train(**CASES[name]))
    figures = stability(
        train(**CASES[name], perturb="none", dtype="float32", engine="auto").metrics
    )
    assert figures.size and not figures.any()


@pytest.mark.slow
def test_a_study_trains_as_single_runs_do():
    case = BASE | CASES["streamed"] | {"replicates": {"datasets": 2, "seeds": 1}}
    del case["lr"]
    distsgda.study(regression(), vary={"lr": [0.01, 0.02]}, jobs=2, out="s", report=False, **case)
    runs = [distsgda.load(path.parent) for path in Path("s").glob("settings/*/metrics.csv")]
    assert len(runs) == 2
    for run in runs:
        assert_same_metrics(run.metrics, train(**case, lr=run.summary["identity"]["lr"]).metrics)


def test_replicates_that_take_turns_get_the_same_items():
    case = CASES["augmented"]
    turns = train(**case, memory_gb=3e-6)
    assert turns.summary["layout"]["replicates_at_once"] == 1
    assert_same_metrics(turns.metrics, train(**case).metrics)


def test_a_streamed_dataset_trains_as_a_held_one_does():
    given = {"data": Plain(1200), "test_data": Plain(300, 2000), "validation_data": Plain(30, 3000)}
    given |= {"data.partition": "sorted", "perturb": "extreme", "replicates": {"seeds": 2}}
    given |= {"samples_per_worker": 20, "risks": "estimate", "solver": {"steps": 1}, "rounds": 2}
    held, streamed = train(**given), train(**given, **STREAMED)
    assert held.summary["identity"]["data"] != streamed.summary["identity"]["data"]
    assert {"auc/test", "auc/validation"} <= {*streamed.metrics}
    assert_same_metrics(streamed.metrics, held.metrics)


class Large(Plain):
    """Items of 0.4 MB, by default far more than a host's memory."""

    def __getitem__(self, row):
        return np.full(50_000, row % 2, float), row % 2


@pytest.mark.slow
def test_a_dataset_larger_than_memory_trains_in_bounded_memory(monkeypatch):
    monkeypatch.setattr(forking, "is_safe", lambda: False)  # Or a reader's memory goes unseen.
    count = 4 * psutil.virtual_memory().total // 400_000
    problem = Problem(
        {"w": torch.zeros(())}, {}, lambda x, y, b: (x["w"] * b[0].mean(1) - b[1]).square().mean()
    )
    tracemalloc.start()
    try:
        result = train(problem, data=Large(count), samples_per_worker=600, lr=0.3, eval_every=4)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert result.x["w"] == pytest.approx(1, abs=0.1)
    assert peak < 0.5 * 2 * 600 * 400_000


def test_a_streamed_dataset_is_known_by_its_length_and_a_sample_of_its_items():
    read = set()

    class Watched(Plain):
        def __getitem__(self, row):
            read.add(row)
            return super().__getitem__(row)

    def identity(dataset):
        config = settings({"max_gb": 0.007}, samples_per_worker=10)
        return load_shards(config, Supplied(data=dataset))[0].fingerprint

    first, again, *others = map(
        identity, [Watched(100_000), Plain(100_000), Plain(100_001), Plain(100_000, 2)]
    )
    assert first == again and first not in others and len(read) < 2000


def test_neighbours_may_be_streamed_and_transformed():
    class Changed(Augmented):
        def __getitem__(self, row):
            return super().__getitem__(row + 5000 * (row == 7))

    shards = [Augmented(600), Augmented(600, 600)]
    given = {"shards": shards, "sampling": "epochs", "batch_size": 100, "rounds": 2} | STREAMED
    result = train(**given, neighbours=[Changed(600), shards[1]])
    assert (result.folder / "neighbours.csv").read_text().split()[1:] == ["0,0,7,7"]
    assert result.summary["replacements"]["draws"] == 1 and stability(result.metrics).any()


def test_live_rows_get_no_proved_bounds_and_streamed_ones_no_closed_forms():
    def columns(data, **changes):
        changes |= {"data.normalize": "l2", "samples_per_worker": 9}
        result = train({"name": "auc", "radius": 1}, data=data, **changes)
        return {name.split("/")[0] for name in result.metrics} & {"bound", "risk"}

    assert columns(Plain(1200)) == {"bound", "risk"}
    assert columns(Augmented()) == {"risk"}
    assert columns(Plain(1200), **STREAMED) == set()


def test_a_metric_of_the_whole_set_is_not_taken_of_streamed_rows():
    problem = replace(regression(), metrics=lambda x, y, batch: {"top": batch[0].max()})
    with pytest.warns(UserWarning, match="top .* too many to hold"):
        result = train(problem, data=Plain(1200), samples_per_worker=30, **STREAMED)
    assert result.metrics["top/train"].isna().all()


@needs_fork
def test_readers_change_no_result_and_none_outlives_its_run(monkeypatch):
    before, during = children(), []
    case = CASES["streamed"] | {"threads": 2, "rounds": 6, "batch_size": 100}
    forked = train(**case, callbacks=[lambda _: during.append(children() - before)])
    assert all(during) and children() == before

    def kill_the_readers(_):
        for pid in children() - before:
            os.kill(pid, signal.SIGKILL)

    with pytest.warns(UserWarning, match="reads it alone"):
        assert_same_files(train(**case, callbacks=[kill_the_readers]), forked)
    monkeypatch.setattr(forking, "is_safe", lambda: False)
    monkeypatch.delattr(os, "fork")
    assert_same_files(train(**case), forked)


@needs_fork
def test_readers_do_not_share_their_position_in_an_open_file():
    class InFile(Plain):
        def __getitem__(self, row):
            file.seek(32 * row)
            os.sched_yield()
            return np.frombuffer(file.read(32)), row % 2

    with tempfile.TemporaryFile(buffering=0) as file:
        file.write(np.stack([Plain()[row][0] for row in range(1200)]).tobytes())
        options = STREAMED | {"threads": 3, "samples_per_worker": 100}
        assert_same_files(train(data=InFile(1200), **options), train(data=Plain(1200), **options))


class Served(Plain):
    """Passes each row's number over a connection or through a pool of threads."""

    def __init__(self, ask):
        super().__init__(1200)
        self.ask = ask

    def __getitem__(self, row):
        return super().__getitem__(self.ask(row))


@needs_fork
def test_a_dataset_with_a_connection_or_threads_is_read_by_the_run_itself(monkeypatch):
    def over_the_connection(row):
        ours.send(row)
        os.sched_yield()
        return theirs.recv()

    options = STREAMED | {"threads": 3, "samples_per_worker": 100}
    (ours, theirs), expected = Pipe(), train(data=Plain(1200), **options, shadow="off")
    monkeypatch.setattr(prefetching, "STALL_SECONDS", 0.1)
    with ours, theirs, ThreadPoolExecutor(1) as pool:
        for ask in (over_the_connection, lambda row: pool.submit(int, row).result()):
            with pytest.warns(UserWarning, match="reads it alone"):
                assert_same_files(train(data=Served(ask), **options, shadow="off"), expected)


class Vanishing(Augmented):
    """Its items are gone once the run has begun to log, on rank 1."""

    def __getitem__(self, row):
        if os.environ["RANK"] == "1" and Path("failing/metrics.csv").exists():
            raise FileNotFoundError(f"{row}.png")
        return super().__getitem__(row)


UNREADABLE = r"Item (\d+) of data cannot be read: FileNotFoundError: \1.png"


def test_an_item_that_cannot_be_read_is_named_and_the_run_resumes_once_it_can():
    class InFolder(Augmented):
        def __getitem__(self, row):
            if Path("unmounted").exists():
                raise FileNotFoundError(f"{row}.png")
            return super().__getitem__(row)

    before, given = children(), {"data": InFolder(), "batch_size": 100, "rounds": 6}
    train(**given | {"rounds": 2}, out="resumed")
    with pytest.raises(InputError, match=UNREADABLE) as caught:
        train(**given, out="resumed", callbacks=[lambda _: Path("unmounted").touch()])
    assert isinstance(caught.value.__cause__, FileNotFoundError) and children() == before
    Path("unmounted").unlink()
    assert_same_files(train(**given, out="resumed"), train(**given))


@pytest.mark.parametrize("part", ["data", "test_data"])
def test_every_rank_hears_of_an_item_that_one_cannot_read(part):
    given = {"data": Plain(), part: Vanishing(1200), "samples_per_worker": 9} | STREAMED
    for error in outcomes(start_ranks(2, train, **given, shadow="inline", out="failing")):
        assert isinstance(error, InputError) and f"of {part} cannot be read" in str(error)
    assert "objective/test" not in distsgda.load("failing").metrics.dropna(axis=1, how="all")


class Unseeded(Plain):
    def __getitem__(self, row):
        return np.random.default_rng().random(4), row % 2


class UnseededLater(Augmented):
    def __getitem__(self, row):
        return (Unseeded if Path("failing/metrics.csv").exists() else Augmented)()[row]


def test_a_transform_that_no_seed_repeats_is_refused():
    with pytest.raises(InputError, match="differs between two reads under one seed"):
        train(data=Unseeded())
    given = {"data": UnseededLater(), "workers": 1, "shadow": "group", "out": "failing"}
    for error in outcomes(start_ranks(2, train, **given)):
        assert isinstance(error, InputError) and "got two results" in str(error)


def test_a_short_run_reads_a_streamed_dataset_for_one_evaluation_only():
    given = {"data": Plain(1200), "eval_every": None, "rounds": 10}
    held, streamed = train(**given), train(**given, **STREAMED)
    assert (held.summary["eval_every"], streamed.summary["eval_every"]) == (1, 10)
