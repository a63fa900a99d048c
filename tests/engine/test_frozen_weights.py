"""Large frozen weights are held once, whatever the number of replicas."""

import pytest
import torch
from torch import nn
from torch.nn.utils.parametrize import register_parametrization

import distsgda
from distsgda.engine import selection

WIDTH = 256
SETTINGS = {"workers": 4, "samples_per_worker": 4, "rounds": 1, "local_steps": 2, "lr": 0.1}
SETTINGS |= {"progress": False, "checkpoints": False}


class LowRank(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.down, self.up = (nn.Parameter(torch.randn(2, width) / width) for _ in range(2))

    def forward(self, weight):
        return weight + self.up.T @ self.down


def adapted(width=WIDTH):
    """Uses a frozen weight as layers do, on transposed rows, on a vector and from the left."""

    def loss(x, y, rows):
        h = x["base"](rows + rows @ x["lora"].down.T @ x["lora"].up).tanh()
        weight = x["base"].weight
        h = (h.transpose(0, 1) @ weight).mean((0, 1)) + x["base"](h[:, :1]).mean((0, 1))
        return (weight @ (h + x["lora"].up[0] @ weight)).square().mean()

    base = nn.Linear(width, width).requires_grad_(False)
    return distsgda.Problem(nn.ModuleDict({"base": base, "lora": LowRank(width)}), {}, loss)


def train(problem, width=WIDTH, **settings):
    rows = torch.randn(30, 3, width, generator=torch.Generator().manual_seed(0))
    return distsgda.train(problem, data=rows, **SETTINGS | settings)


@pytest.mark.parametrize("batch_size", [1, 2])
def test_a_stacked_step_forms_nothing_as_large_as_a_frozen_weight(batch_size, monkeypatch):
    kernels, folded = [], selection.folded
    monkeypatch.setattr(selection, "folded", lambda k: kernels.append(folded(k)) or kernels[0])
    train(adapted(), engine="vectorised", batch_size=batch_size)
    assert max(selection._result_sizes(kernels[0])) < WIDTH**2
    large = [t for t in kernels[0].state_dict().values() if t.numel() >= WIDTH**2]
    assert len({tensor.data_ptr() for tensor in large}) == 1


def test_an_adapter_that_forms_its_whole_weight_takes_one_replica_at_a_time():
    layer = nn.Linear(2048, 2048).requires_grad_(False)
    register_parametrization(layer, "weight", LowRank(2048))
    problem = distsgda.Problem(layer, {}, lambda x, y, rows: x(rows).square().mean())
    summary = train(problem, 2048, workers=2).summary
    assert summary["parameters"] < selection.LARGE_MODEL
    assert summary["layout"]["engine"] == "inplace"


@pytest.mark.slow
def test_other_frozen_weights_reuse_the_compiled_kernel_and_give_their_own_result():
    from torch._dynamo.utils import counters

    train(adapted(), engine="compiled")
    problem, before = adapted(), counters["inductor"].copy()
    found = train(problem, engine="compiled").tensors
    assert counters["inductor"]["fxgraph_cache_hit"] == before["fxgraph_cache_hit"] + 1
    torch.testing.assert_close(found, train(problem, engine="loop").tensors)
