"""The layout never changes the experiment."""

import numpy as np
import pytest
import torch
from support import assert_same_metrics, on_ranks, stability

import distsgda

AUC = {
    "workers": 9,
    "samples_per_worker": 20,
    "rounds": 12,
    "local_steps": 3,
    "replicates": {"datasets": 2, "seeds": 2},
    "dtype": "float64",
    "progress": False,
}
GAN = {
    "problem": {"name": "gan", "latent": 9, "widths": [17, 33]},
    "workers": 3,
    "samples_per_worker": 20,
    "rounds": 3,
    "local_steps": 2,
    "batch_size": 5,
    "topology": "ring",
    "progress": False,
}


def train_each(settings):
    results = [distsgda.train(**each) for each in settings]
    return [(result.metrics, result.summary, result.tensors) for result in results]


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    return train_each({**AUC, "topology": t, "out": folder / t} for t in ("complete", "star"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("processes", "shadow"),
    [(1, "inline"), (2, "group"), (2, "inline"), (3, "inline"), (8, "group"), (8, "inline")],
)
def test_any_number_of_processes_gives_the_same_run(alone, processes, shadow):
    settings = [{**AUC, "topology": t, "shadow": shadow} for t in ("complete", "star")]
    by_rank = on_ranks(processes, train_each, settings)
    for (metrics, summary, _), (expected, expected_summary, _) in zip(
        by_rank[0], alone, strict=True
    ):
        assert (summary["layout"]["processes"], summary["layout"]["shadow"]) == (processes, shadow)
        assert summary["replacements"] == expected_summary["replacements"]
        assert summary["metrics"] == pytest.approx(
            expected_summary["metrics"], abs=1e-9, nan_ok=True
        )
        assert_same_metrics(metrics, expected)
    torch.testing.assert_close(by_rank[-1][0][2], alone[0][2], rtol=0, atol=1e-9)


def test_the_native_all_reduce_gives_the_same_run(alone):
    ((metrics, _, _),), *_ = on_ranks(3, train_each, [{**AUC, "allreduce": "native"}])
    assert_same_metrics(metrics, alone[0][0])


def test_replicates_that_take_turns_in_memory_give_the_same_run(alone):
    result = distsgda.train(**AUC, topology="star", memory_gb=1e-4)
    assert result.summary["layout"]["replicates_at_once"] < 4
    assert result.summary["replacements"] == alone[1][1]["replacements"]
    assert_same_metrics(result.metrics, alone[1][0])


def test_the_run_on_s_is_the_same_without_a_shadow(alone):
    metrics = distsgda.train(**AUC, shadow="off").metrics
    assert not stability(metrics).size
    assert_same_metrics(metrics, alone[0][0][metrics.columns])


def test_a_large_model_that_is_sent_in_pieces_agrees_across_layouts():
    settings = {**GAN, "problem": {"name": "gan", "widths": [256, 300]}, "dtype": "float64"}
    settings["shared_memory"] = False
    expected = distsgda.train(**settings, engine="loop", out="alone").metrics
    ((metrics, summary, _),), *_ = on_ranks(4, train_each, [settings])
    assert summary["layout"]["engine"] == "inplace"
    assert summary["traffic"]["mixing"]["messages"] > 4 * 3
    assert summary["traffic"]["mixing"]["bytes"] > summary["model_bytes"]
    assert stability(metrics.tail(1)).min() > 0
    assert_same_metrics(metrics, expected)


def test_the_same_command_repeats_bit_for_bit():
    first, second = train_each({**GAN, "out": out} for out in "ab")
    assert first[0].equals(second[0])
    torch.testing.assert_close(first[2], second[2], rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize(("processes", "shadow"), [(1, "inline"), (3, "inline"), (4, "group")])
def test_twins_on_the_same_data_stay_exactly_equal(processes, shadow):
    unperturbed = {"perturb": "none", "shadow": shadow}
    settings = [
        {**AUC, "dtype": "float32", "topology": "ring", **unperturbed},
        {**GAN, **unperturbed},
        {**GAN, "problem": "gan", "batch_size": 16, "checkpoints": False, **unperturbed},
    ]
    if processes > 1:
        settings.append(settings[-1] | {"shared_memory": False, "out": "sent"})
    for metrics, _, _ in on_ranks(processes, train_each, settings)[0]:
        assert metrics["distance_from_start"].min() > 0
        assert stability(metrics).size and not stability(metrics).any()


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["vectorised", "inplace"])
@pytest.mark.parametrize("widths", [[1], [3, 7], [13, 31, 5], [67, 129]])
def test_twins_stay_exactly_equal_at_odd_widths(widths, engine):
    problem = {"name": "gan", "latent": 3, "widths": widths}
    result = distsgda.train(**GAN | {"problem": problem}, perturb="none", engine=engine)
    assert np.array_equal(np.unique(stability(result.metrics)), [0.0])


def test_unset_workers_follow_the_processes():
    ((_, summary, _),), *_ = on_ranks(4, train_each, [{"rounds": 1, "progress": False}])
    assert (summary["layout"]["workers"], summary["layout"]["shadow"]) == (2, "group")
    ((_, summary, _),), *_ = on_ranks(2, train_each, [{"workers": 2, "rounds": 2, "out": "b"}])
    assert summary["layout"]["shadow"] == "inline"
