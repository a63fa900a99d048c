"""The trainer against an independent Algorithm 1."""

import numpy as np
import pandas as pd
import pytest
import reference
from sklearn.metrics import roc_auc_score
from support import on_ranks, real_data

import distsgda

SIZE, ROUNDS, STEPS, SEED = 6, 7, 3, 11
TOPOLOGIES = ["complete", "exponential", "ring", "meshgrid", "star"]


def table(count, seed=0):
    rng = np.random.default_rng(seed)
    rows = rng.normal(size=(count, 5)) / 2
    return rows, (rows[:, 0] + rng.normal(size=count) / 3 > 0.2).astype(float)


def train(topology, schedule, workers, radius=None, **settings):
    result = distsgda.train(
        {"name": "auc", "radius": radius},
        data=table(workers * SIZE + 20),
        test_data=table(50, seed=1),
        **{"data.partition": "contiguous", "replicates.seeds": 2, "batch_size": 2} | settings,
        topology=topology,
        schedule=schedule,
        workers=workers,
        samples_per_worker=SIZE,
        rounds=ROUNDS,
        local_steps=STEPS,
        lr=0.4,
        lr_dual=0.25,
        seed=SEED,
        dtype="float64",
        progress=False,
    )
    return result.folder


def train_each(cases):
    return [train(*case) for case in cases]


def check(folder, topology, schedule, workers, radius=None, batch=2):
    result, (rows, labels) = distsgda.load(folder), table(workers * SIZE + 20)
    t, k = np.mgrid[1 : ROUNDS + 1, 0:STEPS]
    divisor = (k + 1) ** 0.75 * t if schedule == "decay" else np.ones_like(t)
    rates = np.array([0.4, 0.25]) / divisor[..., None]
    matrix, p = reference.mixing_matrix(topology, workers), labels.mean()
    for replicate in (1, 0):
        own = np.arange(workers * SIZE)
        other = own.copy()
        changes = pd.read_csv(folder / "neighbours.csv").query("replicate == @replicate")
        assert (changes.row // SIZE).tolist() == changes.worker.tolist() == list(range(workers))
        assert changes.replacement.min() >= workers * SIZE
        other[changes.row] = changes.replacement
        main, shadow = (
            reference.run(
                [(rows[shard], labels[shard]) for shard in side.reshape(workers, SIZE)],
                *(matrix, p, rates, batch, SEED, replicate, radius),
            )
            for side in (own, other)
        )
        logged = result.metrics.query("replicate == @replicate")
        assert logged["round"].tolist() == list(range(1, ROUNDS + 1))
        for name, expected in reference.metrics(main, shadow).items():
            np.testing.assert_allclose(logged[name], expected, rtol=0, atol=1e-9, err_msg=name)
        last, final = logged.iloc[-1], main[1][-1].mean(0)
        assert last["stability/argument"] > 1e-5
        apart = np.linalg.norm(main[2] - shadow[2])
        assert last["average/stability/argument"] == pytest.approx(apart, abs=1e-9)
        test_rows, test_labels = table(50, seed=1)
        assert last["auc/test"] == pytest.approx(roc_auc_score(test_labels, test_rows @ final[:5]))
        assert last["auc/train"] == pytest.approx(roc_auc_score(labels[own], rows[own] @ final[:5]))
    for found, expected in ((result, final), (result.average, main[2])):
        z = [*found.x["w"], found.x["a"], found.x["b"], found.y["alpha"]]
        np.testing.assert_allclose(z, expected, rtol=0, atol=1e-9)
    spectral = np.linalg.norm(matrix - 1 / workers, 2)
    assert result.summary["lambda"] == pytest.approx(spectral, abs=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("schedule", ["fixed", "decay"])
def test_every_topology_across_four_processes(schedule):
    cases = [(topology, schedule, 6) for topology in TOPOLOGIES]
    for folder, case in zip(on_ranks(4, train_each, cases)[0], cases, strict=True):
        check(folder, *case)


@pytest.mark.parametrize(
    ("topology", "workers"), [("ring", 1), ("ring", 2), ("meshgrid", 7), ("exponential", 11)]
)
def test_few_and_prime_numbers_of_workers(topology, workers):
    check(train(topology, "fixed", workers), topology, "fixed", workers)


@pytest.mark.parametrize("engine", ["loop", "inplace", "vectorised", "compiled"])
def test_every_engine_with_a_projection(engine):
    folder = train("ring", "decay", 5, radius=0.1, engine=engine)
    assert distsgda.load(folder).summary["layout"]["engine"] == engine
    check(folder, "ring", "decay", 5, radius=0.1)


def test_full_batches():
    check(train("star", "fixed", 4, batch_size="full"), "star", "fixed", 4, batch="full")


@pytest.mark.slow
@real_data
def test_auc_on_w5a_reaches_the_published_level():
    result = distsgda.train(
        "auc",
        data="w5a",
        workers=16,
        samples_per_worker=500,
        rounds=500,
        replicates={"datasets": 8},
        progress=False,
    )
    assert result.summary["metrics"]["auc/test"] >= 0.93
