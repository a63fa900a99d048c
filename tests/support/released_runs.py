"""The runs in `released_runs.tar.gz`, which release 0.1 trained for 4 rounds each.

Do not write the archive again to make a test pass: users' folders cannot be written again either.
"""

import functools
import os
from pathlib import Path

import numpy as np
import torch
from torch import nn

import distsgda

SMALL = {"workers": 2, "local_steps": 3, "dtype": "float64", "eval_every": 4, "progress": False}
LABELS = np.arange(40) % 2
ROWS = (np.arange(120).reshape(40, 3) ** 2 % 17 + 4 * LABELS[:, None]) / 16


class Damped(distsgda.Algorithm):
    def step(self, z, state, step):
        return step.move(z, 0.5 * step.field(z)), state


def line():
    module = nn.Linear(3, 1)
    nn.init.constant_(module.weight, 0.25), nn.init.zeros_(module.bias)
    return module


def own_code():
    def loss(x, y, batch, noise):
        error = x(batch[0] + 0.1 * noise)[:, 0] - float(os.environ.get("TARGET", 1)) * batch[1]
        return (error.square() + y["v"] * error).mean()

    def metrics(x, y, batch, noise):
        return {"size": float(os.environ.get("UNIT", 1)) * x(batch[0]).abs().mean()}

    options = {"project_y": distsgda.Ball(1), "noise": distsgda.Normal(3), "metrics": metrics}
    problem = distsgda.Problem(line(), {"v": torch.zeros(())}, loss, **options)
    return {"problem": problem, "algorithm": Damped(), "data": (ROWS, LABELS)}


def own_scorer():
    return {"problem": functools.partial(distsgda.auc, scorer=line()), "data": (ROWS, LABELS)}


def table():
    lines = [f"{a},{b},{c},{label}" for (a, b, c), label in zip(ROWS, LABELS, strict=True)]
    Path("rows.csv").write_text("\n".join(["a,b,c,label", *lines]))
    return {"data": {"name": "file", "path": "rows.csv"}}


def wide_libsvm():
    pairs = zip(ROWS, LABELS, strict=True)
    lines = [f"{label} 1:{1e6 * (1 + a)} 2:{b} 3:{c}" for (a, b, c), label in pairs]
    Path("rows.svm").write_text("\n".join(lines))
    return {"data": {"name": "file", "path": "rows.svm"}}


def tracking(algorithm="sgda"):
    return {"problem": "quadratic", "correction": "tracking", "algorithm": algorithm}


def whole_shards():
    return {"shards": [(ROWS[:20], LABELS[:20]), (ROWS[20:], LABELS[20:])], "shadow": "off"}


RUNS = {
    **{make.__name__: make for make in (own_code, own_scorer, table, wide_libsvm, whole_shards)},
    "tracking": tracking,
    "tracked_momentum": functools.partial(tracking, "momentum"),
    "top_k": lambda: {"problem": "quadratic", "topology": "ring", "compression": "topk"},
    "snapshots": lambda: {"problem": "quadratic", "algorithm": {"name": "sgda_plus", "period": 3}},
}
STUDIES = {"table_study": table, "own_study": own_code}


def train(name, **changes):
    return distsgda.train(**SMALL | RUNS[name]() | {"rounds": 4, "out": name} | changes)


def study(name, workers=(2, 3)):
    settings = {key: value for key, value in SMALL.items() if key != "workers"} | STUDIES[name]()
    options = {"replicates": {"datasets": 2, "seeds": 1}, "jobs": 0, "report": False}
    return distsgda.study(vary={"workers": workers}, rounds=4, out=name, **settings, **options)
