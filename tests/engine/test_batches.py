"""Which rows and which noise a step gets: several batches in a step, and epochs."""

import model_zoo as zoo
import numpy as np
import pytest
import torch
from scipy.stats import chisquare
from support import assert_same_metrics, on_ranks

import distsgda
from distsgda import randomness

SETTINGS = {"dtype": "float64", "progress": False, "checkpoints": False, "lr": 0.05, "rounds": 2}


class Repeated(distsgda.Algorithm):
    def __init__(self, times, declared=None):
        self.times, self.batches_per_step = times, times if declared is None else declared

    def step(self, z, state, step):
        for index in range(self.times):
            z = step.move(z, step.field(z, batch=index))
        return z, state


def noisy_regression():
    def loss(x, y, batch, noise):
        return ((batch + noise) @ x["w"] - 1).square().mean()

    return distsgda.Problem({"w": torch.zeros(3)}, {}, loss, noise=distsgda.Normal(3))


@pytest.mark.parametrize("engine", ["loop", "inplace", "vectorised"])
@pytest.mark.parametrize("batch_size", [2, "full"])
def test_three_batches_in_a_step_are_those_of_three_steps(engine, batch_size):
    rows = torch.randn(40, 3, generator=torch.Generator().manual_seed(0))
    settings = SETTINGS | {"data": rows, "workers": 2, "samples_per_worker": 5}
    settings |= {"batch_size": batch_size, "problem": noisy_regression()}
    found = distsgda.train(**settings, algorithm=Repeated(3), local_steps=2, engine=engine)
    expected = distsgda.train(**settings, local_steps=6, engine="loop")
    torch.testing.assert_close(found.x, expected.x, rtol=0, atol=1e-12)
    assert found.metrics["stability/argument"].tolist() == pytest.approx(
        expected.metrics["stability/argument"].tolist()
    )


def test_several_sparse_batches_and_full_batches_of_unequal_shards():
    data = {"sparse": True, "partition": "dirichlet"}
    for batch_size in (2, "full"):
        settings = SETTINGS | {"problem": "robust_logistic", "data": data, "workers": 3}
        settings |= {"batch_size": batch_size}
        found = distsgda.train(**settings, algorithm=Repeated(2), local_steps=1)
        expected = distsgda.train(**settings, local_steps=2)
        torch.testing.assert_close(found.x, expected.x, rtol=0, atol=1e-12)


@pytest.mark.parametrize("declared", [0, 1])
def test_a_batch_that_was_not_declared_is_refused(declared):
    with pytest.raises(distsgda.InputError, match="batches_per_step"):
        distsgda.train("quadratic", algorithm=Repeated(2, declared), **SETTINGS)


def uses_of_rows(sizes, **settings):
    """How often each row was in a batch, as [workers, rows]. Each use adds 1 to its own weight."""
    shards = torch.eye(sum(sizes)).split(sizes)
    problem = distsgda.Problem(
        {"w": torch.zeros(sum(sizes))}, {}, lambda x, y, b: -b.sum(0) @ x["w"]
    )
    settings = SETTINGS | {"lr": 1, "perturb": "none", "engine": "loop"} | settings
    result = distsgda.train(problem, shards=list(shards), sampling="epochs", **settings)
    return (len(sizes) * result.x["w"]).round().split(sizes)


def test_each_pass_uses_each_row_once_in_shards_of_any_size():
    for uses in uses_of_rows([5, 6, 30, 7], batch_size=3, local_steps=5, rounds=2):
        assert uses.sum() == 30
        assert uses.max() - uses.min() == (30 % len(uses) > 0)


def test_workers_and_passes_have_their_own_orders():
    first, other = uses_of_rows([40, 40], batch_size=20, local_steps=1, rounds=1)
    later, _ = uses_of_rows([40, 40], batch_size=20, local_steps=1, rounds=3)
    assert first.sum() == other.sum() == (later - 1).sum() == 20
    assert not torch.equal(first, other)
    assert not torch.equal(first, later - 1)


@pytest.mark.parametrize("size", [2, 5, 16, 17, 50])
def test_a_shuffle_puts_any_two_rows_first_equally_often(size):
    keys = randomness.keys(0, randomness.Stream.EPOCHS, np.arange(50_000))[:, None]
    assert (np.sort(randomness.shuffled(keys[:50], np.arange(size), size)) == range(size)).all()
    first, second = randomness.shuffled(keys, [0, 1], size).T
    counts = np.bincount(first * size + second, minlength=size**2).reshape(size, size)
    assert chisquare(counts[~np.eye(size, dtype=bool)]).pvalue > 1e-3


def test_a_shuffle_of_a_huge_shard_costs_only_the_rows_drawn():
    key = randomness.keys(0, randomness.Stream.EPOCHS)
    drawn = randomness.shuffled(key, np.arange(4000), 10**12)
    assert len(set(drawn)) == 4000
    assert chisquare(np.bincount(drawn // 10**11)).pvalue > 1e-3


def epochs_with_dropout(**settings):
    """Shards of 6, 5, 4 and 3 rows, whose passes end within batches and within rounds."""
    shards = [{k: v[place:] for k, v in rows.items()} for place, rows in enumerate(zoo.shards())]
    problem = zoo.build(zoo.dropout)
    problem.loss = lambda x, y, b: zoo.versus(x, y, b) * (1 + torch.randn_like(b["rows"]).mean())
    settings = {"rounds": 3, "replicates": {"seeds": 2}, "test_data": zoo.shards()[0]} | settings
    result = zoo.train(problem, shards=shards, sampling="epochs", batch_size=4, **settings)
    return dict(result.tensors), result.metrics


def in_two_layouts():
    return [epochs_with_dropout(shadow=shadow, engine="inplace") for shadow in ("group", "inline")]


@pytest.mark.slow
def test_epochs_of_uneven_shards_are_the_same_for_twins_in_every_layout_and_across_a_resume():
    tensors, metrics = epochs_with_dropout()
    stored = {"checkpoints": True, "out": "run"}
    epochs_with_dropout(rounds=1, **stored)
    torch.testing.assert_close(epochs_with_dropout(**stored)[0], tensors, rtol=0, atol=0)
    for found, figures in on_ranks(2, in_two_layouts)[0]:
        torch.testing.assert_close(found, tensors, rtol=0, atol=1e-12)
        assert_same_metrics(figures, metrics)
        zoo.assert_twins_equal(figures)
