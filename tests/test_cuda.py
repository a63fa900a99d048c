"""On a GPU, every switch and every kind of model gives the CPU's run and keeps the promises."""

import runpy
import subprocess
import sys

import model_zoo as zoo
import pytest
import torch
from support import assert_same_metrics, on_ranks, stability
from test_examples import EXAMPLES
from test_promises import SWITCHES, train

import distsgda

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("name", SWITCHES)
def test_a_switch_gives_the_run_of_the_cpu(name):
    on_cpu, on_gpu = train(name, "cpu", engine="loop"), train(name, "gpu", device="cuda")
    assert_same_metrics(on_gpu.metrics, on_cpu.metrics)
    torch.testing.assert_close(on_gpu.tensors, on_cpu.tensors, rtol=0, atol=1e-9)


@pytest.mark.parametrize("name", SWITCHES)
def test_a_switch_resumes_exactly_and_keeps_twins_equal(name):
    on_gpu = {"device": "cuda", "dtype": "float32"}
    train(name, "resumed", rounds=2, **on_gpu)
    resumed, whole = (train(name, out, **on_gpu).folder for out in ("resumed", "whole"))
    for file in ("metrics.csv", "model.safetensors"):
        assert (resumed / file).read_bytes() == (whole / file).read_bytes(), file
    zoo.assert_twins_equal(train(name, "null", perturb="none", **on_gpu).metrics, moved=0)


def train_some(names, shadow):
    for name in names:
        train(name, shadow, shadow=shadow, device="cuda")


@pytest.mark.parametrize(("shadow", "processes"), [("group", 4), ("inline", 3)])
def test_ranks_that_share_a_card_give_the_run_of_one_process(shadow, processes):
    names = ["replicates", "momentum", "topk", "tracking", "gan", "two mixings"]
    on_ranks(processes, train_some, names, shadow)
    for name in names:
        assert_same_metrics(distsgda.load(f"{shadow}/{name}").metrics, train(name, "one").metrics)


@pytest.mark.parametrize("kind", [*zoo.TRACEABLE, *zoo.UNSTACKABLE, *zoo.PLAIN_ONLY])
def test_a_model_agrees_with_a_plain_loop_on_the_cpu(kind, capsys):
    problem = zoo.build(kind)
    expected = zoo.plain_loop(problem)
    zoo.assert_right(zoo.train(problem, device="cuda", engine="loop"), expected)
    for dtype, tolerance in (("float64", 1e-10), ("float32", 2e-5)):
        result = zoo.train(problem, device="cuda", dtype=dtype, progress=True)
        zoo.assert_right(result, expected, tolerance)
        assert (result.summary["layout"]["engine"] == "loop") == (kind in zoo.PLAIN_ONLY)
    printed = "".join(capsys.readouterr())
    assert ("because" in printed) == (kind not in zoo.TRACEABLE), printed


@pytest.mark.parametrize("kind", zoo.RANDOM)
def test_a_random_model_draws_what_it_draws_on_the_cpu(kind):
    problem = zoo.build(kind)
    zoo.assert_right(zoo.train(problem, device="cuda"), zoo.train(problem).tensors)


def test_many_workers_mix_as_on_the_cpu_and_keep_twins_equal():
    settings = {"workers": 600, "topology": "exponential"}
    on_cpu, on_gpu = (train("alternating", d, device=d, **settings) for d in ("cpu", "cuda"))
    assert_same_metrics(on_gpu.metrics, on_cpu.metrics)
    settings |= {"topology": "star", "dtype": "float32", "perturb": "none", "device": "cuda"}
    assert not stability(train("alternating", "null", **settings).metrics).any()


def test_float32_is_not_tf32_whatever_the_caller_has_set():
    def loss(x, y, batch):
        return x(batch).square().mean()

    layers = torch.nn.Conv2d(64, 64, 3), torch.nn.Flatten(), torch.nn.Linear(64 * 36, 64)
    problem = distsgda.Problem(torch.nn.Sequential(*layers), {}, loss)
    settings = {"data": torch.randn(200, 64, 8, 8), "batch_size": 32, "rounds": 1, "lr": 0.1}
    exact = distsgda.train(problem, dtype="float64", **settings).tensors
    torch.set_float32_matmul_precision("high")
    try:
        found = distsgda.train(problem, device="cuda", **settings).tensors
    finally:
        torch.set_float32_matmul_precision("highest")
    torch.testing.assert_close(found, exact, rtol=0, atol=1e-7, check_dtype=False)


LEAVES_THE_GENERATOR = """
import distsgda, torch
torch.manual_seed(3)  # Before CUDA has started.
distsgda.train("quadratic", device="cuda", engine="loop", rounds=1)
found = torch.rand(3, device="cuda")
torch.manual_seed(3)
assert torch.equal(found, torch.rand(3, device="cuda"))
"""


def test_a_run_leaves_the_callers_generator_alone():
    subprocess.run([sys.executable, "-c", LEAVES_THE_GENERATOR], check=True)


def test_a_layer_that_cannot_repeat_is_named():
    def loss(x, y, batch):
        grid = batch["rows"].view(-1, 2, 4, 2)[:1]
        return torch.nn.functional.grid_sample(x["w"], grid, align_corners=False).sum()

    with pytest.raises(distsgda.InputError, match="torch's grid_sampler_2d"):
        zoo.train(distsgda.Problem({"w": torch.ones(1, 1, 3, 3)}, {}, loss), device="cuda")


def test_a_run_from_the_cpu_goes_on_with_the_gpus_engine():
    train("gan", "moved", rounds=2, engine="inplace")
    moved = train("gan", "moved", device="cuda")
    assert moved.summary["layout"]["engine"] == "vectorised"
    assert_same_metrics(moved.metrics, train("gan", "whole").metrics)


@pytest.mark.parametrize("name", ["own_game", "own_rule", "wgan_gp", "cnn_digits", "whole_set_f1"])
def test_an_example_runs(name, monkeypatch):
    def on_gpu(*problem, train=distsgda.train, **settings):
        return train(*problem, **settings | {"device": "cuda", "rounds": 3})

    monkeypatch.setattr(distsgda, "train", on_gpu)
    monkeypatch.setattr(sys, "argv", [name])
    result = runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")["result"]
    assert result.summary["layout"]["device"] == "cuda"
    assert result.summary["layout"]["engine"] == "vectorised"
