"""Resuming depends on a fingerprint that follows users' code, and nothing else."""

import sys

import model_zoo as zoo
import pytest
import torch
from support import on_ranks

from distsgda import InputError
from distsgda.problems.fingerprint import fingerprint

HELPERS = """
import time

LOADED_AT = time.time()
SLOPE = 0.2

def squash(h):
    return h.tanh() * SLOPE
"""
SCRIPT = """
import dataclasses, functools, logging, time
import numpy as np, torch
from torch import nn
import distsgda, own_helpers

@dataclasses.dataclass(slots=True)
class Options:
    weight: float = 0.5

class Net(nn.Linear):
    def forward(self, h):
        return super().forward(h).sin()

@functools.cache
def scale():
    return 3.0

@torch.enable_grad()
def penalty(x):
    return x.bias.square().sum() * options.weight * scale()

def loss(x, y, batch):
    log.debug("step")
    h = own_helpers.squash(activation(x(batch["rows"].data))) * mask * float(table[1])
    return y(teacher(h)).mean() + penalty(x) + ("a" in {"a", "b", "c"})

torch.manual_seed(0)
data = time.time()  # Named like an attribute that the loss uses.
log, options, activation = logging.getLogger("own"), Options(), torch.relu
mask, table = torch.tensor([1, 0, 1]), np.array([1.0, 2.0])
x, y = nn.utils.parametrizations.spectral_norm(Net(16, 3)), nn.utils.spectral_norm(nn.Linear(3, 1))
teacher = nn.Linear(3, 3).double().requires_grad_(False)
teacher.bias.fill_(0.25)
problem = distsgda.Problem(x, y, loss)
"""
EDITS = [
    (").mean()", ").sum()"),
    ("SLOPE = 0.2", "SLOPE = 0.3"),
    ("h.tanh()", "h.cos()"),
    (".sin()", ".cos()"),
    ("float = 0.5", "float = 0.6"),
    ("return 3.0", "return 4.0"),
    ("square()", "abs()"),
    ("torch.relu", "torch.sigmoid"),
    ("[1, 0, 1]", "[1, 1, 1]"),
    ("[1.0, 2.0]", "[1.0, 2.5]"),
    ("fill_(0.25)", "fill_(0.5)"),
]


def problem_from(edit=("", ""), cell="cell-1"):
    """Run the code as a notebook does: with no file behind it."""
    helpers = sys.modules["own_helpers"] = type(sys)("own_helpers")
    exec(HELPERS.replace(*edit), vars(helpers))
    names = {"__name__": "__main__"}
    exec(compile(SCRIPT.replace(*edit), cell, "exec"), names)
    del sys.modules["own_helpers"]
    return names["problem"]


def digest(*arguments):
    return fingerprint([problem_from(*arguments)], weights=False)


def test_the_fingerprint_changes_with_every_edit():
    digests = [digest(), *map(digest, EDITS)]
    assert len(set(digests)) == len(digests)


def test_the_fingerprint_ignores_the_process_the_cell_and_comments():
    moved = digest(("def loss", "# The loss.\n\ndef loss"), "cell-7")
    assert digest() == moved == on_ranks(1, digest)[0]


def test_the_same_code_resumes_and_other_code_is_refused():
    problem, settings = problem_from(), {"checkpoints": True, "engine": "inplace"}
    zoo.train(problem, out="run", **settings)
    zoo.train(problem, out="run", rounds=3, **settings)
    resumed = zoo.train(problem_from(), out="run", rounds=4, **settings)
    whole = zoo.train(problem, rounds=4, **settings)
    torch.testing.assert_close(resumed.tensors, whole.tensors, rtol=0, atol=0)
    with pytest.raises(InputError, match="made by other code"):
        zoo.train(problem_from(EDITS[1]), out="run", rounds=5, **settings)
