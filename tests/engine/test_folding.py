"""The uncompiled kernel does less work for the same bits."""

import pytest
import torch
from support import assert_same_metrics
from torch.nn.functional import batch_norm

import distsgda
from distsgda.engine import selection
from distsgda.engine.folding import folded
from distsgda.engine.tracing import aten

SMALL = {"workers": 3, "rounds": 3, "local_steps": 3, "engine": "vectorised", "progress": False}


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"dtype": "float64", "batch_size": 4, "algorithm": "optimistic"},
        {"problem": "robust_logistic", "algorithm": "adam"},
        {"problem": "quadratic", "correction": "tracking", "topology": "ring"},
        {"problem": {"name": "wgan_gp", "latent": 3, "widths": [5]}, "algorithm": "extragradient"},
    ],
)
def test_folding_changes_no_bit(monkeypatch, settings):
    lean = distsgda.train(**SMALL, **settings, out="lean")
    monkeypatch.setattr(selection, "folded", lambda kernel: kernel)
    whole = distsgda.train(**SMALL, **settings, out="whole")
    torch.testing.assert_close(lean.tensors, whole.tensors, rtol=0, atol=0)
    assert lean.metrics["stability/argument"].equals(whole.metrics["stability/argument"])


def test_the_value_of_the_loss_and_the_copies_of_the_updates_are_dropped(monkeypatch):
    kernels = []
    monkeypatch.setattr(selection, "folded", lambda k: kernels.extend([k, folded(k)]) or kernels[1])
    distsgda.train(**SMALL)
    whole, lean = ({node.target for node in kernel.graph.nodes} for kernel in kernels)
    assert {aten.mean.dim, aten.copy_.default} <= whole - lean


def counting_on_a_constant(w, rows):
    return (rows @ w * torch.ones(2, dtype=w.dtype)[:1].add_(1)).square().mean()


def changing_a_product_by_one(w, rows):
    scores = rows @ w
    return ((scores * 1).relu_() + scores.square()).mean()


def changing_the_source_of_a_sum(w, rows):
    scores = (rows @ w)[:, None]
    kept = scores.sum(1)
    return (scores.mul_(3)[:, 0] * kept).mean()


def changing_a_piece_of_a_constant(w, rows):
    half, _ = torch.ones(8, dtype=w.dtype).unsafe_chunk(2)
    return (rows @ (half.mul_(0.5) * w)).square().mean()


def summing_terms_into_a_zero(w, rows):
    total = torch.zeros(())
    for scores in (rows * w).unbind(1):
        total += scores.square().mean()
    return total


def reading_statistics_that_batch_norm_moved(w, rows):
    mean, variance = torch.zeros(1, dtype=w.dtype), torch.ones(1, dtype=w.dtype)
    batch_norm(torch.arange(4, dtype=w.dtype)[:, None], mean, variance, training=True)
    return (rows @ w - mean).square().mean()


@pytest.mark.slow
@pytest.mark.parametrize(
    "value",
    [
        counting_on_a_constant,
        changing_a_product_by_one,
        changing_the_source_of_a_sum,
        changing_a_piece_of_a_constant,
        summing_terms_into_a_zero,
        reading_statistics_that_batch_norm_moved,
    ],
)
def test_tensors_that_a_loss_writes_to_are_left_alone(value):
    rows = torch.randn(30, 4, generator=torch.Generator().manual_seed(0))
    problem = distsgda.Problem({"w": torch.ones(4)}, {}, lambda x, y, batch: value(x["w"], batch))
    settings = SMALL | {"data": rows, "dtype": "float64", "lr": 0.01, "batch_size": 3}
    lean = distsgda.train(problem, **settings, out="lean")
    plain = distsgda.train(problem, **settings | {"engine": "loop"}, out="plain")
    assert_same_metrics(lean.metrics, plain.metrics)
