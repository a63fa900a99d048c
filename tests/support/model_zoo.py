"""Small problems of every kind that users bring, and Local-DSGDA as a plain PyTorch loop."""

import copy
import random
from collections import OrderedDict

import numpy as np
import torch
from support import stability
from torch import nn
from torch.nn.functional import cross_entropy, softplus
from torch.utils.checkpoint import checkpoint

import distsgda
from distsgda import Problem

WORKERS, ROWS, ROUNDS, STEPS, LR, LR_DUAL = 4, 6, 2, 2, 0.1, 0.05
SETTINGS = {
    "topology": "ring",
    "rounds": ROUNDS,
    "local_steps": STEPS,
    "lr": LR,
    "lr_dual": LR_DUAL,
    "batch_size": "full",
    "perturb": "none",
    "dtype": "float64",
    "checkpoints": False,
    "progress": False,
}


def shards():
    """Rows of 16 floats, 5 tokens and a class."""
    rng = np.random.default_rng(0)
    return [
        {
            "rows": torch.tensor(rng.normal(size=(ROWS, 16))),
            "tokens": torch.tensor(rng.integers(7, size=(ROWS, 5))),
            "label": torch.tensor(rng.integers(3, size=ROWS)),
        }
        for _ in range(WORKERS)
    ]


def build(kind):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return kind()


def train(problem, **settings):
    return distsgda.train(problem, **{"shards": shards(), **SETTINGS, **settings})


def plain_loop(problem, data=None):
    """The workers' final average, by the names of `Result.tensors`."""

    def own_copy(player):
        if isinstance(player, nn.DataParallel):  # It would move to a GPU.
            return nn.Sequential(OrderedDict(module=own_copy(player.module).cpu()))
        if isinstance(player, nn.Module):
            return copy.deepcopy(player).double()
        return nn.ParameterDict(copy.deepcopy(player)).double()

    workers = [
        nn.ModuleDict({"x": own_copy(problem.x), "y": own_copy(problem.y)}) for _ in shards()
    ]
    for _ in range(ROUNDS):
        for worker, batch in zip(workers, data or shards(), strict=True):
            for _ in range(STEPS):
                _plain_step(problem, worker, batch)
        states = [copy.deepcopy(worker.state_dict()) for worker in workers]
        for i, worker in enumerate(workers):
            worker.load_state_dict(_mean([states[i - 1], states[i], states[(i + 1) % WORKERS]]))
    return _mean([worker.state_dict() for worker in workers])


def _plain_step(problem, worker, batch):
    x, y = worker["x"], worker["y"]
    worker.zero_grad()
    problem.loss(x, y, batch).backward()
    if problem.primal_loss:
        x.zero_grad()
        problem.primal_loss(x, y, batch).backward(inputs=list(x.parameters()))
    with torch.no_grad():
        for player, rate in ((x, -LR), (y, LR_DUAL)):
            for parameter in player.parameters():
                if parameter.grad is not None:
                    parameter += rate * parameter.grad


def _mean(states):
    return {
        name: sum(state[name] for state in states) / len(states) if t.is_floating_point() else t
        for name, t in states[0].items()
    }


def mlp(*middle):
    return nn.Sequential(nn.Linear(16, 5), *middle, nn.Tanh(), nn.Linear(5, 3))


def versus(x, y, batch):
    return (y(x(batch["rows"])).squeeze(1) * (batch["label"] - 1)).mean()


def on_tokens(x, y, batch):
    logits = x(batch["tokens"])
    return cross_entropy(logits, batch["label"]) + y(logits).mean()


def against_linear(x, loss=versus, **more):
    return Problem(x, nn.Linear(3, 1), loss, **more)


def convolution():
    layers = [nn.Conv2d(1, 2, 3, padding=1), nn.BatchNorm2d(2), nn.ReLU(inplace=True)]
    layers += [nn.MaxPool2d(2), nn.ConvTranspose2d(2, 1, 2), nn.Flatten(), nn.Linear(9, 3)]
    return against_linear(nn.Sequential(nn.Unflatten(1, (1, 4, 4)), *layers))


def batch_norm():
    return against_linear(mlp(nn.BatchNorm1d(5)))


def cumulative_batch_norm():
    return against_linear(mlp(nn.BatchNorm1d(5, momentum=None)))


def eval_mode():
    return against_linear(mlp(nn.BatchNorm1d(5), nn.Dropout()).eval())


def frozen_and_tied():
    twice, first, second = nn.Linear(5, 5), nn.Linear(5, 5), nn.Linear(5, 5)
    second.weight = first.weight
    x = mlp(twice, nn.Tanh(), first, twice, second)
    x[0].requires_grad_(False)
    return against_linear(x)


def spectral_norm():
    new = nn.utils.parametrizations.spectral_norm(nn.Linear(5, 5))
    return against_linear(mlp(new, nn.utils.spectral_norm(nn.Linear(5, 5))))


def gradient_penalties():
    def loss(x, y, batch):
        rows = batch["rows"].detach().requires_grad_()
        (slope,) = torch.autograd.grad(y(x(rows)).sum(), rows, create_graph=True)
        value = versus(x, y, batch)
        own = torch.autograd.grad(value, list(y.parameters()), create_graph=True)
        return value - (slope.norm(dim=1) - 1).square().mean() + own[0].square().sum()

    return against_linear(mlp(), loss)


def separate_primal_loss():
    def primal_loss(x, y, batch):
        return softplus(-y(x(batch["rows"]))).mean()

    return against_linear(mlp(nn.BatchNorm1d(5)), primal_loss=primal_loss)


def strided_gradients_and_constants():
    weights = torch.linspace(0.1, 1, 3)  # float32, whatever the run's dtype.

    def loss(x, y, batch):
        h = batch["rows"][:, ::2] @ x["w"].t() @ x["fixed"]
        return (h * weights * y["v"].t()[0]).mean() + x["w"].t().flip(0)[1:].sum() * y["v"].sum()

    fixed = nn.Parameter(torch.randn(3, 3), requires_grad=False)
    x = {"w": torch.randn(8, 3).t(), "fixed": fixed, "unused": torch.ones(2)}
    return Problem(x, {"v": torch.randn(3, 2)}, loss)


def new_and_closed_over_tensors():
    teacher, order = mlp().double().requires_grad_(False), torch.tensor([2, 0, 1])

    def loss(x, y, batch):
        total, gaps = torch.zeros(()).double(), torch.zeros(len(batch["rows"]), 3).double()
        gaps[:, order] = x(batch["rows"]) - teacher(batch["rows"].double())
        total += (gaps @ torch.eye(3).double()).square().mean()
        return total + versus(x, y, batch) * torch.from_numpy(np.ones(2)).mean()

    return against_linear(mlp(), loss)


def pooling():
    layers = [nn.Conv2d(1, 2, 2, padding=1), nn.AdaptiveAvgPool2d((4, 3))]
    layers += [nn.ReflectionPad2d(1), nn.Upsample(scale_factor=2, mode="bilinear")]
    layers += [nn.AdaptiveMaxPool2d(5), nn.Flatten(2), nn.AdaptiveAvgPool1d(4), nn.Flatten()]
    return against_linear(nn.Sequential(nn.Unflatten(1, (1, 4, 4)), *layers, nn.Linear(8, 3)))


def activation_checkpoint():
    def loss(x, y, batch):
        return versus(lambda rows: checkpoint(x, rows, use_reentrant=False), y, batch)

    return against_linear(mlp(), loss)


def data_parallel():
    return against_linear(nn.DataParallel(mlp()))


def empty_player():
    return Problem(mlp(), {}, lambda x, y, batch: cross_entropy(x(batch["rows"]), batch["label"]))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.lstm = nn.Embedding(7, 4), nn.LSTM(4, 3, batch_first=True)

    def forward(self, tokens):
        return self.lstm(self.embedding(tokens))[0][:, -1]


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(7, 4, padding_idx=0)
        self.layer = nn.TransformerEncoderLayer(4, 2, 6, dropout=0, batch_first=True)
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(5))

    def forward(self, tokens):
        return self.layer(self.embedding(tokens), self.mask).mean(1)[:, :3]


class Centring(nn.Module):
    """Keeps its statistics by assignment, and not in place."""

    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(5))
        self.register_buffer("large", torch.tensor(2**40 + 1))

    def forward(self, h):
        if self.training:
            self.centre = 0.5 * self.centre + 0.5 * h.detach().mean(0)
        return (h - self.centre) * (self.large % 2)


def lstm():
    return against_linear(Recurrent(), on_tokens)


def attention():
    return against_linear(Attending(), on_tokens)


def own_buffers():
    return against_linear(mlp(Centring()))


def renormalised_sparse_embedding():
    bag = nn.Embedding(7, 2, max_norm=1, sparse=True)
    return against_linear(nn.Sequential(bag, nn.Flatten(), nn.Linear(10, 3)), on_tokens)


def data_dependent_if():
    def loss(x, y, batch):
        value = versus(x, y, batch)
        return value if batch["rows"].mean() > 0 else value.square()

    return against_linear(mlp(), loss)


def boolean_mask():
    return against_linear(mlp(), lambda x, y, b: y(x(b["rows"]))[b["label"] > 0].square().sum())


def masked_pairs():
    def loss(x, y, batch):
        scores, first = y(x(batch["rows"])), batch["label"] == 0
        pairs = (1 - scores[first] + scores[batch["label"] == 1].T).square().sum()
        return pairs / 9 + cross_entropy(
            x(batch["rows"][first]), batch["label"][first], reduction="sum"
        )

    return against_linear(mlp(), loss)


def two_masks():
    """The second selects one row, which is broadcast."""

    def loss(x, y, batch):
        scores, sums = y(x(batch["rows"])), batch["rows"].sum(1)
        return (scores[sums > 0] * scores[torch.arange(len(sums)) == sums.argmax()]).sum()

    return against_linear(mlp(), loss)


def clipped_in_place():
    def loss(x, y, batch):
        for parameter in y.parameters():
            parameter.data.clamp_(-0.2, 0.2)
        return versus(x, y, batch)

    return against_linear(mlp(), loss)


def keeps_a_log():
    seen = []

    def loss(x, y, batch):
        value = versus(x, y, batch)
        seen.append(value.detach())
        return value

    return against_linear(mlp(nn.BatchNorm1d(5)), loss)


def dropout():
    return against_linear(mlp(nn.Dropout()))


def _noisy(draw):
    return against_linear(mlp(), lambda x, y, b: versus(x, y, b | {"rows": b["rows"] + draw()}))


def torch_randn():
    return against_linear(mlp(), lambda x, y, b: versus(x, y, b) * y(x(torch.randn(2, 16))).sum())


def numpy_and_python_random():
    return _noisy(lambda: torch.tensor(np.random.normal(size=16) * random.random()).float())


def private_torch_generator():
    generator = torch.Generator().manual_seed(1)
    return _noisy(lambda: torch.randn(16, generator=generator))


def private_numpy_and_python_generators():
    new, old, python = np.random.default_rng(1), np.random.RandomState(1).rand, random.Random(1)
    return _noisy(lambda: torch.tensor(new.normal(size=16) * old() * python.random()).float())


TRACEABLE = [
    convolution,
    batch_norm,
    eval_mode,
    frozen_and_tied,
    spectral_norm,
    gradient_penalties,
    separate_primal_loss,
    strided_gradients_and_constants,
    new_and_closed_over_tensors,
    pooling,
    activation_checkpoint,
    data_parallel,
    empty_player,
    lstm,
    attention,
    own_buffers,
    clipped_in_place,
]
UNSTACKABLE = [boolean_mask, renormalised_sparse_embedding]
PLAIN_ONLY = {
    cumulative_batch_norm: "reads the values of tensors",
    data_dependent_if: "reads the values of tensors",
    two_masks: "combines a shape that depends on the data",
    keeps_a_log: "keeps values in Python",
}
RANDOM = [
    dropout,
    torch_randn,
    numpy_and_python_random,
    private_torch_generator,
    private_numpy_and_python_generators,
]


def assert_right(result, expected, tolerance=1e-10):
    assert result.tensors
    for name, tensor in result.tensors.items():
        if not name.startswith("average."):
            wanted = expected[name].to(tensor.dtype)
            torch.testing.assert_close(tensor, wanted, rtol=tolerance, atol=tolerance, msg=name)
    assert_twins_equal(result.metrics)


def assert_twins_equal(metrics, moved=1e-3):
    assert stability(metrics).size and not stability(metrics).any()
    assert metrics["distance_from_start"].iloc[-1] > moved
