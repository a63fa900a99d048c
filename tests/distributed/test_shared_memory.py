"""Ranks on one host that mix a large model in shared memory give the run that one process gives."""

import os
import sys

import pytest
import torch
from support import assert_same_metrics, on_ranks, stability
from torch import nn

import distsgda

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="shared memory needs Linux")

GAN = {"problem": {"name": "gan", "latent": 9, "widths": [150, 131]}, "dtype": "float64"}
GAN |= {"workers": 5, "samples_per_worker": 10, "rounds": 3, "local_steps": 2, "batch_size": 5}
GAN |= {"topology": "ring", "checkpoints": False, "engine": "inplace", "progress": False}


def train(settings):
    result = distsgda.train(**GAN | settings)
    return result.metrics, result.summary, result.tensors


@pytest.mark.slow
@pytest.mark.parametrize(
    ("processes", "settings"),
    [
        (4, {"replicates": {"seeds": 2}, "average": True}),
        (3, {"topology": "complete", "correction": "tracking"}),
        (2, {"shadow": "off", "topology": "matching", "algorithm": "momentum"}),
        (2, {"participation": 0.6, "replicates": {"seeds": 2}, "memory_gb": 0.003}),
    ],
)
def test_shared_memory_gives_the_run_of_one_process(processes, settings):
    metrics, summary, tensors = on_ranks(processes, train, settings)[0]
    expected, _, expected_tensors = train(settings | {"out": "alone", "memory_gb": None})
    assert summary["layout"]["shared_memory"]
    assert summary["traffic"]["mixing"]["bytes"] < summary["model_bytes"]
    assert "memory_gb" not in settings or summary["layout"]["replicates_at_once"] == 1
    assert_same_metrics(metrics, expected)
    torch.testing.assert_close(tensors, expected_tensors, rtol=0, atol=1e-9)


def train_where_rank_1_has_another_pid(settings):
    """As in a container of its own, whose process numbers mean nothing to the others."""
    if os.environ["RANK"] == "1":
        parent = os.getppid()
        os.getpid = lambda: parent
    return train(settings)


def test_ranks_that_cannot_see_each_others_memory_send_messages():
    metrics, summary, _ = on_ranks(2, train_where_rank_1_has_another_pid, {})[0]
    assert not summary["layout"]["shared_memory"]
    assert_same_metrics(metrics, train({"out": "alone"})[0])


def train_with_odd_buffers():
    """Buffers are not padded, so that a replica's place in memory is not aligned."""
    torch.manual_seed(0)
    network = nn.Sequential(
        nn.Linear(301, 257), nn.Linear(257, 3), nn.BatchNorm1d(3), nn.Linear(3, 1)
    )
    problem = distsgda.Problem(network, {}, lambda x, y, batch: (x(batch) - 1).square().mean())
    settings = {"workers": 2, "rounds": 3, "batch_size": 3, "topology": "ring", "perturb": "none"}
    result = distsgda.train(problem, data=torch.randn(40, 301), progress=False, **settings)
    return result.metrics, result.summary["layout"]


def test_twins_in_one_process_stay_exactly_equal():
    metrics, layout = on_ranks(2, train_with_odd_buffers)[0]
    assert (layout["shared_memory"], layout["shadow"]) == (True, "inline")
    assert metrics["distance_from_start"].min() > 0
    assert stability(metrics).size and not stability(metrics).any()
