"""Evaluation shares calls among batches and replicates, and gives the figures of single calls."""

import random

import numpy as np
import pytest
import torch
from support import assert_same_metrics
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits as entropy

import distsgda
from distsgda.distributed.layout import Layout
from distsgda.distributed.shadow_group import ProcessGroups
from distsgda.distributed.world import WorldGroup
from distsgda.metrics.auc import exact_contributions
from distsgda.metrics.batch_values import BatchValues
from distsgda.metrics.intervals import GROUPS
from distsgda.products import QuickProducts

ROWS = torch.randn(470, 3, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
LABELS = (ROWS[:, 0] + ROWS.roll(1, 0)[:, 1] > 0).double()


def scores(x, batch):
    return x(batch[0])[:, 0], batch[1]


def loss(x, y, batch, noise):
    return entropy(*scores(x, (batch[0] + noise, batch[1])))


def plain(x, y, batch, noise):
    return {"size": scores(x, batch)[0].abs().mean()}


def in_python(x, y, batch, noise):
    return {"size": scores(x, batch)[0].abs().mean().item()}


def drawing(x, y, batch, noise):
    return {"size": scores(x, batch)[0].abs().mean() + random.random()}


def train(metrics, engine):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))
    noise = distsgda.Normal(3)
    return distsgda.train(
        distsgda.Problem(network, {}, loss, metrics=metrics, scores=scores, noise=noise),
        data=(ROWS[:400], LABELS[:400]),
        test_data=(ROWS[400:], LABELS[400:]),  # The workers' shares differ in length.
        replicates={"datasets": 3, "seeds": 2},
        workers=3,
        samples_per_worker=9,
        rounds=1,
        local_steps=2,
        lr=0.1,
        dtype="float64",
        engine=engine,
        out=engine,
        progress=False,
    )


@pytest.mark.parametrize("metrics", [plain, in_python, drawing])
def test_stacked_calls_give_the_figures_of_the_loop(metrics):
    stacked, looped = (train(metrics, engine) for engine in ("vectorised", "loop"))
    assert_same_metrics(stacked.metrics, looped.metrics)
    for name in ("auc/test", "gap/auc", "size/test") if metrics is plain else ():
        ends = [run.summary["intervals"][name] for run in (stacked, looped)]
        assert ends[0] == pytest.approx(ends[1], rel=1e-9), name


def test_an_evaluation_takes_fewer_calls_than_it_has_batches(monkeypatch):
    calls, values = [], BatchValues.values
    monkeypatch.setattr(BatchValues, "values", lambda *given: calls.append(1) or values(*given))
    train(plain, "vectorised")
    # With intervals: three passes, over 6 replicates, 3 workers and 2 parts of the data.
    assert len(calls) < 3 * 6 * 3 * 2 / 2


def test_a_groups_part_of_the_auc_is_the_sum_of_its_rows_placement_values():
    values, positive = (ROWS[:, 0] * 2).round(), LABELS > 0  # With many ties.
    row_groups = torch.arange(len(ROWS)) % GROUPS
    wins = ((values[positive, None] - values[~positive]).sign() + 1) / 2
    shares = torch.empty_like(values)
    shares[positive] = (wins.mean(1) - wins.mean()) / wins.shape[0]
    shares[~positive] = (wins.mean(0) - wins.mean()) / wins.shape[1]
    groups = ProcessGroups(WorldGroup(10, alone=True), Layout(1, 1, "off"))
    found = exact_contributions(groups, values, positive, row_groups)
    np.testing.assert_allclose(found, np.bincount(row_groups, shares), atol=1e-15)


def test_quick_products_under_vmap_equal_torchs_own():
    rows, weights = torch.randn(4096, 40), torch.randn(16, 48)[:, :40]
    layer = nn.Linear(40, 32).requires_grad_(False)

    def compute():
        return torch.vmap(lambda w: rows @ w)(weights), torch.vmap(layer)(rows)

    with QuickProducts():
        found = compute()
    torch.testing.assert_close(found, compute())
