"""A run and the other threads of its process do not change each other."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import model_zoo as zoo
import numpy as np
import pytest
import torch
from support import stability
from torch import nn
from torch.utils.checkpoint import checkpoint

import distsgda
from distsgda import InputError, Problem, seeding
from distsgda.problems.precision import DefaultDtype


@contextmanager
def another_thread(action):
    """Repeats the action while the block runs, and collects what it returns."""
    done, results = threading.Event(), []

    def repeat():
        while not done.wait(0.0002):
            results.append(action())

    thread = threading.Thread(target=repeat, name="loader")
    thread.start()
    try:
        yield results
    finally:
        done.set()
        thread.join()


def draw_from_all():
    return torch.rand(()).item(), np.random.rand(), random.random()


def checkpointed_dropout():
    def loss(x, y, batch):
        return zoo.versus(lambda rows: checkpoint(x, rows, use_reentrant=False), y, batch)

    return zoo.against_linear(zoo.mlp(nn.Dropout()), loss)


def many_distributions():
    def loss(x, y, batch):
        rows = batch["rows"][torch.randperm(len(batch["rows"]))]
        rows = rows + torch.randn_like(rows) + torch.randint(3, (16,)) + torch.normal(0, 1, (16,))
        with torch.inference_mode():
            kept = nn.functional.dropout(torch.ones(16))
        rows = rows * torch.distributions.Beta(2.0, 3.0).sample() * kept.clone()
        return zoo.versus(x, y, batch | {"rows": rows})

    return zoo.against_linear(zoo.mlp(nn.RReLU()), loss)


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind",
    [
        zoo.batch_norm,
        zoo.dropout,
        zoo.numpy_and_python_random,
        zoo.private_torch_generator,
        checkpointed_dropout,
        many_distributions,
    ],
)
def test_a_run_and_a_thread_that_draws_both_get_the_numbers_that_they_get_alone(kind, monkeypatch):
    problem = zoo.build(kind)
    with monkeypatch.context() as patch:
        patch.setattr(seeding, "other_threads", list)
        alone = zoo.train(problem)
    seeding.seed_globals(7)
    with another_thread(draw_from_all) as drawn:
        beside = zoo.train(problem)
    assert beside.summary["layout"]["engine"] == alone.summary["layout"]["engine"]
    torch.testing.assert_close(beside.tensors, alone.tensors, rtol=0, atol=0)
    assert beside.metrics.equals(alone.metrics) and not stability(beside.metrics).any()
    seeding.seed_globals(7)
    assert drawn and drawn == [draw_from_all() for _ in drawn]


class Jittered(torch.utils.data.Dataset):
    def __len__(self):
        return 40

    def __getitem__(self, index):
        return torch.randn(16) + np.random.rand() + random.random()


def test_builders_and_datasets_draw_the_same_numbers_beside_another_thread():
    def trained():
        def build():
            return Problem(zoo.mlp(), {}, lambda x, y, batch: x(batch).square().mean())

        return distsgda.train(build, data=Jittered(), workers=2, **zoo.SETTINGS).tensors

    alone = trained()
    seeding.seed_globals(7)
    with another_thread(draw_from_all) as drawn:
        torch.testing.assert_close(trained(), alone, rtol=0, atol=0)
    seeding.seed_globals(7)
    assert drawn == [draw_from_all() for _ in drawn]


def test_a_loss_that_holds_a_global_generator_trains_until_another_thread_draws_from_it():
    normal = np.random.normal

    def loss(*given):
        return zoo.versus(*given) * (1 + normal())

    problem = zoo.against_linear(zoo.mlp(), loss)
    alone = zoo.train(problem)
    with another_thread(list):
        assert zoo.train(problem).metrics.equals(alone.metrics)
    with another_thread(draw_from_all), pytest.raises(InputError, match=r"thread \(.*loader"):
        zoo.train(problem, rounds=100)


def test_runs_in_two_threads_give_what_they_give_in_turn():
    problem = zoo.build(zoo.dropout)

    def trained(dtype):
        return zoo.train(problem, dtype=dtype, rounds=5).tensors

    dtypes = ["float32", "float64"]
    with ThreadPoolExecutor(2) as pool:
        together = list(pool.map(trained, dtypes))
    torch.testing.assert_close(together, list(map(trained, dtypes)), rtol=0, atol=0)


@pytest.mark.parametrize("engine", ["loop", "vectorised"])
def test_a_float64_run_leaves_other_threads_their_dtype(engine):
    seen = []

    def metrics(x, y, batch):
        with ThreadPoolExecutor(1) as pool:
            seen.append(
                pool.submit(lambda: (torch.ones(1).dtype, torch.get_default_dtype())).result()
            )
        return {"bits": torch.ones(()).itemsize * 8}

    problem = Problem({"w": torch.ones(())}, {}, lambda x, y, b: x["w"] ** 2, metrics=metrics)
    assert zoo.train(problem, engine=engine).summary["metrics"]["bits/train"] == pytest.approx(64)
    assert set(seen) == {(torch.float32, torch.float32)}


def made_tensors():
    torch.manual_seed(0)
    counts, single = torch.arange(1, 4), torch.ones(3, dtype=torch.float32)
    weight = torch.ones(3, requires_grad=True)
    inner = checkpoint(lambda w: (w * torch.tensor(0.1)).sin(), weight, use_reentrant=False)
    return [
        *(torch.tensor([0.1]), torch.as_tensor(0.1), torch.tensor(0.1j), torch.full((2,), 0.1)),
        *(torch.zeros(2), torch.eye(2), torch.arange(0, 1, 0.1), torch.linspace(counts[0], 2, 4)),
        *(
            torch.rand(2),
            torch.randn(2, dtype=None),
            torch.normal(0, 1, (2,)),
            torch.rand(1).float(),
        ),
        *(
            counts / 7,
            1 / counts,
            counts * 0.1,
            0.1 - counts,
            counts**0.5,
            0.3**counts,
            counts.log(),
        ),
        *(
            (counts > 1) * 0.1,
            torch.where(counts > 1, 0.1, 0.2),
            torch.where(counts > 1, counts, 0.1),
        ),
        *(counts.clamp(max=1.1), torch.fft.fft(counts), torch.div(counts, other=counts + 4)),
        *(counts.float(), counts.double(), counts.to(single), counts.to(float), single * 0.1),
        *(torch.tensor(np.ones(2, np.float32)), torch.tensor(np.ones(2)), torch.tensor([1, 2])),
        *(torch.distributions.Normal(0.1, 1.0).sample(), torch.zeros_like(counts), counts // 2),
        *torch.autograd.grad(inner.sum(), weight),
    ]


@pytest.mark.parametrize("dtypes", [(torch.float32, torch.float64), (torch.float64, torch.float32)])
def test_a_threads_default_dtype_gives_the_tensors_that_torchs_gives(dtypes):
    callers, runs = dtypes
    try:
        torch.set_default_dtype(runs)
        expected = made_tensors()
        torch.set_default_dtype(callers)
        with DefaultDtype(runs).applied():
            found = made_tensors()
    finally:
        torch.set_default_dtype(torch.float32)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_the_callers_lower_precision_neither_reaches_a_run_nor_is_lost():
    def precisions():
        backends = torch.backends
        own = backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul
        return torch.get_float32_matmul_precision(), *(each.fp32_precision for each in own)

    seen = []
    torch.set_float32_matmul_precision("medium")
    try:
        before = precisions()
        distsgda.train("quadratic", rounds=1, callbacks=[lambda _: seen.append(precisions())])
        assert precisions() == before == ("medium", "tf32", "tf32", "bf16")
    finally:
        torch.set_float32_matmul_precision("highest")
    assert seen == [("highest", "ieee", "ieee", "ieee")]
