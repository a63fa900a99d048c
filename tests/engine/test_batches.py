"""Which rows and which noise a step gets: several batches in a step, and epochs."""

import pytest
import torch

import distsgda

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
