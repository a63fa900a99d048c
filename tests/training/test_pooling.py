"""Ranks on one host that mix a large model in shared memory give the run that one process gives."""

import os
import sys

import pytest
import torch
from support import assert_same_metrics, on_ranks

import distsgda

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="shared memory needs Linux")

GAN = {"problem": {"name": "gan", "latent": 9, "widths": [150, 131]}, "dtype": "float64"}
GAN |= {"workers": 5, "samples_per_worker": 10, "rounds": 3, "local_steps": 2, "batch_size": 5}
GAN |= {"topology": "ring", "checkpoints": False, "engine": "inplace", "progress": False}


def train(settings):
    result = distsgda.train(**GAN | settings)
    return result.metrics, result.summary, result.tensors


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
