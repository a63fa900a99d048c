"""Every kind of model gives what a plain PyTorch loop gives, in every engine that takes it."""

import model_zoo as zoo
import pytest
import torch
from model_zoo import PLAIN_ONLY, RANDOM, TRACEABLE, assert_right, assert_twins_equal
from support import assert_same_metrics, on_ranks
from torch import nn

from distsgda import InputError, Problem


@pytest.mark.parametrize("kind", TRACEABLE)
def test_each_engine_agrees_with_a_plain_loop(kind):
    problem = zoo.build(kind)
    expected = zoo.plain_loop(problem)
    for engine in ("loop", "inplace", "vectorised"):
        assert_right(zoo.train(problem, engine=engine), expected)


@pytest.mark.parametrize("kind", [zoo.convolution, zoo.batch_norm, zoo.lstm, zoo.attention])
def test_float32_kernels_keep_twins_equal(kind):
    problem = zoo.build(kind)
    result = zoo.train(problem, dtype="float32")
    assert_right(result, zoo.plain_loop(problem), 1e-4)
    assert result.summary["layout"]["engine"] != "loop"


@pytest.mark.parametrize("kind", zoo.UNSTACKABLE)
def test_what_cannot_be_stacked_runs_in_place(kind):
    problem = zoo.build(kind)
    result = zoo.train(problem)
    assert result.summary["layout"]["engine"] == "inplace"
    assert_right(result, zoo.plain_loop(problem))


def test_a_traced_mask_may_select_any_number_of_rows_or_none():
    problem, settings = zoo.build(zoo.masked_pairs), {"batch_size": 3, "rounds": 5, "lr": 0.02}
    expected = zoo.train(problem, engine="loop", **settings).tensors
    assert_right(zoo.train(problem, engine="inplace", **settings), expected)


def test_compiled_batch_norm_constants_and_state_agree_with_the_loop_engine():
    problem, scale = zoo.build(zoo.batch_norm), torch.linspace(1, 2, 16, dtype=torch.float64)
    problem.loss = lambda x, y, batch: zoo.versus(x, y, batch | {"rows": batch["rows"] / scale})
    settings = {"algorithm": "optimistic"}
    expected = zoo.train(problem, engine="loop", **settings).tensors
    assert_right(zoo.train(problem, engine="compiled", **settings), expected)


@pytest.mark.slow
def test_a_gradient_penalty_on_wide_rows_compiles():
    def loss(x, y, batch):
        rows = x(batch["rows"]).detach().requires_grad_()
        (slope,) = torch.autograd.grad(y(rows).sum(), rows, create_graph=True)
        return y(x(batch["rows"])).mean() - (slope.norm(dim=1) - 1).square().mean()

    critic = nn.Sequential(nn.Linear(32, 32), nn.LeakyReLU(), nn.Linear(32, 1))
    problem, settings = Problem(nn.Linear(16, 32), critic, loss), {"batch_size": 16}
    expected = zoo.train(problem, engine="loop", **settings).tensors
    assert_right(zoo.train(problem, engine="compiled", **settings), expected)


@pytest.mark.parametrize("kind", PLAIN_ONLY)
def test_what_cannot_be_traced_runs_in_the_loop_and_says_why(kind, capsys):
    problem = zoo.build(kind)
    assert_right(zoo.train(problem, progress=True), zoo.plain_loop(problem))
    shown = " ".join("".join(capsys.readouterr()).split())
    assert "runs in the loop engine, because" in shown
    assert PLAIN_ONLY[kind] in shown


def test_a_fast_engine_that_cannot_run_is_refused_with_the_reason():
    with pytest.raises(InputError, match=r"engine=vectorised .* draws its own random numbers"):
        zoo.train(zoo.build(zoo.private_torch_generator), engine="vectorised")


def test_stability_is_the_distance_between_two_plain_loops_without_buffers():
    problem, neighbours = zoo.build(zoo.batch_norm), zoo.shards()
    for shard in neighbours:
        shard["rows"][2] += 1
    result = zoo.train(problem, neighbours=neighbours, perturb="per_worker")
    one, other = zoo.plain_loop(problem), zoo.plain_loop(problem, neighbours)
    gaps = [(one[k] - other[k]).flatten() for k in one if k.endswith(("weight", "bias"))]
    found = result.metrics["stability/argument"].iloc[-1]
    assert found == pytest.approx(float(torch.cat(gaps).norm()), rel=1e-9)


def random_runs():
    same_rows = [zoo.shards()[0]] * zoo.WORKERS
    return [zoo.train(zoo.build(kind), shards=same_rows).metrics for kind in RANDOM]


@pytest.mark.slow
def test_own_randomness_is_shared_by_twins_and_layouts_but_not_by_workers():
    for alone, spread in zip(random_runs(), on_ranks(2, random_runs)[0], strict=True):
        assert_twins_equal(alone)
        assert_twins_equal(spread)
        assert_same_metrics(spread, alone)
        assert alone["consensus"].min() > 1e-4


def test_a_loss_that_uses_a_parameters_data_gets_its_intervals_on_a_stacked_engine():
    settings = {"replicates": {"seeds": 2}, "test_data": zoo.shards()[0], "engine": "vectorised"}
    assert zoo.train(zoo.build(zoo.clipped_in_place), **settings).summary["status"] == "finished"


def test_attention_prints_none_of_vmaps_warnings(capfd, recwarn):
    def loss(x, y, batch):  # vmap refuses `requires_grad_`, so evaluation replays a trace.
        batch["rows"].detach().requires_grad_()
        return zoo.on_tokens(x, y, batch)

    problem = zoo.against_linear(zoo.build(zoo.Attending), loss)
    zoo.train(problem, dtype="float32", test_data=zoo.shards()[0])
    assert "batching rule" not in capfd.readouterr().err + str([w.message for w in recwarn])
