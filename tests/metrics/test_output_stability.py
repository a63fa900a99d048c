"""`stability/loss` and `stability/prediction`, against plain PyTorch on the twins' final models."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support import assert_same_metrics, on_ranks
from torch.nn.functional import binary_cross_entropy_with_logits as entropy

import distsgda
from distsgda.metrics import outputs

ROWS = torch.randn(70, 3, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
LABELS = (torch.arange(70) % 2).double()
TEST = ROWS[40:], LABELS[40:]
FIGURES = ["stability/loss", "stability/prediction"]


def plain(x, y, batch):
    errors = batch[0] @ x["w"] - batch[1]
    return (errors.square() + y["v"] * errors).mean() - y["v"] ** 2


def squeezing(x, y, batch):
    return entropy((batch[0] @ x["w"]).squeeze(), batch[1]) - (y["v"] - 1) ** 2


def branching(x, y, batch):
    return plain(x, y, batch) if batch[0].isfinite().all().item() else None


def penalised(x, y, batch):
    rows = batch[0].clone().requires_grad_()
    (slope,) = torch.autograd.grad((rows @ x["w"]).tanh().sum(), rows, create_graph=True)
    return plain(x, y, batch) + slope.square().sum(1).mean()


def pairwise(x, y, batch):
    errors = batch[0] @ x["w"] - batch[1]
    return (errors[:, None] - errors).square().mean() - (y["v"] - 1) ** 2


def drawing(x, y, batch):
    return plain(x, y, (batch[0] + torch.randn_like(batch[0]), batch[1]))


def noisy(x, y, batch, noise):
    return plain(x, y, (batch[0] + noise, batch[1]))


def scores(x, batch):
    return batch[0] @ x["w"], batch[1]


LOSSES = [plain, squeezing, branching, penalised, pairwise, drawing, noisy]


def train(loss, out="run", **changes):
    noise = distsgda.Normal(3) if loss is noisy else None
    players = {"w": torch.zeros(3)}, {"v": torch.zeros(())}
    settings = {"workers": 2, "rounds": 2, "local_steps": 2, "batch_size": "full", "lr": 0.1}
    settings |= {"samples_per_worker": 6, "dtype": "float64", "replicates": {"datasets": 2}}
    return distsgda.train(
        distsgda.Problem(*players, loss, scores=scores, noise=noise),
        data=(ROWS[:40], LABELS[:40]),
        test_data=TEST,
        progress=False,
        out=Path(out, loss.__name__),
        **settings | {"engine": "loop"} | changes,
    )


def final_twins(result, replicate):
    files = sorted(result.folder.glob("checkpoints/*2/side*.safetensors"))
    means = [max(load_file(file).values(), key=lambda t: t.shape[-1] == 4) for file in files]
    return [({"w": z[:3]}, {"v": z[3]}) for z in (each[replicate].mean(0) for each in means)]


def single_rows(rows):
    return [[row, row] for row in rows]


@pytest.mark.parametrize(
    ("loss", "engine", "batches"),
    [
        (plain, "vectorised", single_rows(range(30))),
        (plain, "loop", single_rows(range(30))),
        (squeezing, "loop", single_rows(range(30))),
        (penalised, "loop", single_rows(range(30))),
        (penalised, "vectorised", single_rows(range(30))),
        (branching, "loop", single_rows([0, 1, 15, 16])),
        (pairwise, "loop", [slice(15), slice(15, 30)]),
    ],
)
def test_the_figures_are_those_of_plain_pytorch(loss, engine, batches, monkeypatch):
    monkeypatch.setattr(outputs, "LOOPED_ROWS", 4)
    result = train(loss, engine=engine)
    for replicate, found in enumerate(result.metrics[FIGURES].to_numpy()[-2:]):
        ours, theirs = final_twins(result, replicate)
        taken = [(TEST[0][rows], TEST[1][rows]) for rows in batches]
        largest = max(abs(loss(*ours, batch) - loss(*theirs, batch)).item() for batch in taken)
        mean = (scores(ours[0], TEST)[0] - scores(theirs[0], TEST)[0]).abs().mean().item()
        assert found.min() > 0 and found == pytest.approx([largest, mean], rel=1e-9)


@pytest.mark.parametrize("loss", LOSSES)
def test_twins_on_the_same_data_give_exactly_zero(loss):
    metrics = train(loss, perturb="none", dtype="float32").metrics
    assert (metrics[FIGURES][-2:] == 0).all(axis=None)


def train_all(out):
    for loss in LOSSES:
        train(loss, out, shadow="group")


@pytest.mark.slow
def test_the_figures_are_the_same_with_a_shadow_group():
    on_ranks(4, train_all, "spread")
    for loss in LOSSES:
        alone = train(loss).metrics
        assert (alone[FIGURES][-2:] > 0).all(axis=None)
        assert_same_metrics(distsgda.load(Path("spread", loss.__name__)).metrics, alone)


def test_a_run_without_twins_has_neither():
    assert not set(FIGURES) & set(train(plain, shadow="off").metrics)
