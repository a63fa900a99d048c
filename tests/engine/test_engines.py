"""Which engine runs, and that the quick ones compute what the plain one does."""

import pytest
import torch
from support import assert_same_metrics

import distsgda
from distsgda import products
from distsgda.engine import draws, inplace

GAN = {"workers": 2, "samples_per_worker": 40, "rounds": 2, "local_steps": 3, "progress": False}


def engine_of(**settings):
    return distsgda.train(**settings).summary["layout"]["engine"]


def test_short_runs_do_not_compile_and_large_models_run_in_place():
    assert engine_of(rounds=2) == "vectorised"
    assert engine_of(problem="gan", checkpoints=False, **GAN) == "inplace"


def test_a_long_run_goes_on_without_a_compiler(monkeypatch, capsys):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(distsgda.DivergedError):  # Which ends it early.
        distsgda.train(rounds=10**6, lr=50)
    assert "vectorised engine, because there is no C++ compiler" in capsys.readouterr().out
    with pytest.raises(distsgda.InputError, match=r"no C\+\+ compiler"):
        distsgda.train(engine="compiled")


@pytest.mark.slow
def test_another_rate_seed_or_length_reuses_the_compiled_kernel():
    from torch._dynamo.utils import counters

    settings = {"engine": "compiled", "workers": 3, "samples_per_worker": 200, "progress": False}
    settings["replicates"] = {"datasets": 2}
    distsgda.train(**settings, rounds=2)
    before = counters["inductor"].copy()
    distsgda.train(**settings, rounds=3, lr=0.05, seed=5)
    assert counters["inductor"]["fxgraph_cache_hit"] == before["fxgraph_cache_hit"] + 1
    assert counters["inductor"]["fxgraph_cache_miss"] == before["fxgraph_cache_miss"]


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["sgda", "momentum", "extragradient"])
def test_the_in_place_gan_follows_the_plain_loop_in_float32(algorithm):
    settings = {"problem": {"name": "gan", "widths": [256, 320]}, "algorithm": algorithm, **GAN}
    quick, plain = (distsgda.train(**settings, engine=e, out=e) for e in ("inplace", "loop"))
    assert_same_metrics(quick.metrics, plain.metrics, tolerance=1e-4)
    torch.testing.assert_close(quick.tensors, plain.tensors, rtol=0, atol=1e-5)


def test_replicas_taken_one_at_a_time_get_the_bits_of_those_taken_side_by_side(monkeypatch):
    settings = {"problem": {"name": "gan", "widths": [256, 320]}, "threads": 2, **GAN}
    tensors = []
    for seconds in (0, 1):
        monkeypatch.setattr(inplace, "BRIEF_OPERATION", seconds)
        tensors.append(distsgda.train(**settings, out=f"below {seconds}").tensors)
    torch.testing.assert_close(*tensors, rtol=0, atol=0)


@pytest.mark.parametrize("onednn", [True, False])
def test_products_take_any_strides(monkeypatch, onednn):
    monkeypatch.setattr(products, "_ONEDNN", products._ONEDNN and onednn)
    torch.manual_seed(0)
    lefts = torch.randn(70, 130), torch.randn(130, 70).t(), torch.randn(1, 130).expand(70, -1)
    rights = torch.randn(130, 150), torch.randn(150, 130).t(), torch.randn(130, 300)[:, ::2]
    for left in lefts:
        for right in rights:
            target = torch.randn(70, 150)
            expected = target.double() - 0.5 * left.double() @ right.double()
            products.add_product(target, left, right, -0.5)
            torch.testing.assert_close(target.double(), expected, rtol=0, atol=1e-4)
            for bias in (target, target[0], target[:, :1], target.flatten()[:300:2]):
                expected = bias + left.double() @ right.double()
                found = products.affine(bias, left, right).double()
                torch.testing.assert_close(found, expected, rtol=0, atol=1e-4)


def test_evaluation_by_quick_layers_gives_the_plain_objective():
    torch.manual_seed(0)
    rows, network = torch.randn(400, 130), torch.nn.Sequential(torch.nn.Linear(130, 900))
    problem = distsgda.Problem(network, {}, lambda x, y, batch: x(batch).square().mean())
    result = distsgda.train(problem, data=rows, test_data=rows[:300], **GAN)
    assert result.summary["layout"]["engine"] == "inplace"
    expected = result.x(rows[:300]).square().mean().item()
    assert result.summary["metrics"]["objective/test"] == pytest.approx(expected, rel=1e-5)


def test_a_compiled_batch_of_sixteen_follows_the_plain_loop():
    settings = {**GAN, "batch_size": 16, "topology": "ring", "workers": 5, "dtype": "float64"}
    quick, plain = (distsgda.train(**settings, engine=e, out=e) for e in ("compiled", "loop"))
    assert_same_metrics(quick.metrics, plain.metrics)


@pytest.mark.parametrize("entries", [1, 70, 200])
def test_draws_do_not_depend_on_how_many_are_made_at_once(monkeypatch, entries):
    settings = {**GAN, "problem": {"name": "gan", "latent": 3, "widths": [5]}, "batch_size": 2}
    settings |= {"rounds": 11, "eval_every": 11, "schedule": "decay", "engine": "inplace"}
    expected = distsgda.train(**settings, out="many").metrics
    monkeypatch.setattr(draws, "ENTRIES_AT_ONCE", entries)
    assert distsgda.train(**settings, out="few").metrics.equals(expected)


def test_a_long_running_average_keeps_its_digits_in_float32():
    start = torch.tensor([0.1, 1 / 3])
    problem = distsgda.Problem({"w": start}, {}, lambda x, y, batch: 0 * x["w"].sum())
    result = distsgda.train(
        problem, data="digits", workers=1, rounds=200, local_steps=100, progress=False
    )
    torch.testing.assert_close(result.average.x["w"], start, rtol=4e-6, atol=0)


@pytest.mark.parametrize("engine", ["vectorised", "compiled", "inplace"])
def test_integers_become_floats_of_the_runs_precision_in_every_engine(engine):
    def loss(x, y, pixels):
        return ((pixels / 255) @ x["w"] - torch.linspace(0.1, 0.7, len(pixels))).square().mean()

    pixels = torch.randint(256, (90, 5), generator=torch.Generator().manual_seed(0)).byte()
    problem = distsgda.Problem({"w": torch.ones(5)}, {}, loss)
    settings = {**GAN, "data": pixels, "batch_size": 4, "lr": 0.1, "dtype": "float64"}
    quick, plain = (distsgda.train(problem, **settings, engine=e) for e in (engine, "loop"))
    torch.testing.assert_close(quick.tensors, plain.tensors, rtol=0, atol=1e-13)
