"""Resuming depends on a fingerprint that follows users' code, and nothing else."""

import dataclasses
import functools
import sys

import model_zoo as zoo
import numpy as np
import pytest
import scipy.sparse
import torch
from support import on_ranks

from distsgda import Ball, Box, Constants, InputError, Normal, Problem, Uniform, auc
from distsgda.algorithms.rules import SGDA, Alternating, Momentum
from distsgda.data.facts import DataFacts
from distsgda.problems.fingerprint import fingerprint
from distsgda.problems.quadratic import quadratic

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


FACTS = DataFacts(features=2, positive_rate=0.5, positive_label=1, largest_row_norm=1.0)


def with_our_objects(radius=1.0, shape=2, beta=0.3, hidden=torch.nn.Tanh, facts=FACTS, **fields):
    scored = auc(data=facts, scorer=torch.nn.Sequential(torch.nn.Linear(2, 1), hidden()))
    fields = {"project_x": Ball(radius), "noise": Normal(shape)} | fields
    problems = [dataclasses.replace(scored, **fields), auc(data=facts), quadratic(workers=2)]
    return [*problems, Momentum(beta)]


def test_the_fingerprint_changes_with_the_options_of_our_objects():
    edits = [{}, {"radius": 2.0}, {"shape": 3}, {"beta": 0.4}, {"beta": 0.5}]
    edits += [{"hidden": torch.nn.ReLU}, {"noise": Uniform(2)}, {"project_x": Box(0, 1)}]
    edits += [{"objective_limit": 1.0}, {"constants": Constants(G=1, L=1, Bx=1, By=1, mu=0)}]
    values = [with_our_objects(**edit) for edit in edits]
    values += [SGDA(), Alternating(), SGDA.step, Alternating.step]
    values += [quadratic(workers=2), quadratic(workers=2, mu=2.0)]
    assert len({fingerprint(value, weights=False) for value in values}) == len(values)


def test_the_fingerprint_outlasts_moving_and_renaming_our_code(monkeypatch, request):
    before = fingerprint(with_our_objects(), weights=False)
    scored, linear, drawn, _ = values = with_our_objects()
    internal = [type(scored.x), type(linear.exact), type(drawn.exact), type(drawn.loss.__self__)]
    for kind in [*internal, Problem, Ball, Normal, Momentum, DataFacts]:
        monkeypatch.setattr(kind, "__module__", "distsgda.moved")
    for kind in internal:
        for name in ("__name__", "__qualname__"):  # monkeypatch cannot restore these.
            request.addfinalizer(functools.partial(setattr, kind, name, getattr(kind, name)))
            setattr(kind, name, "Renamed")
    for function in (scored.loss, drawn.loss.__func__):
        monkeypatch.setattr(function, "__code__", function.__code__.replace(co_qualname="renamed"))
        monkeypatch.setitem(function.__globals__, "__name__", "distsgda.moved")
    assert fingerprint(values, weights=False) == before


def test_the_fingerprint_outlasts_new_fields():
    def later(value, *fields):
        kind = dataclasses.make_dataclass(
            type(value).__name__, fields, bases=(type(value),), frozen=isinstance(value, DataFacts)
        )
        kind.__module__ = type(value).__module__
        return kind(**vars(value))

    problem = auc(data=FACTS)
    grown = later(
        auc(data=later(FACTS, ("classes", int, 2))),
        ("private", list, dataclasses.field(default_factory=list)),
        ("derived", float, dataclasses.field(default=0.0, compare=False)),
    )
    grown.derived = 1.0
    assert fingerprint(grown) == fingerprint(problem)
    grown.private = ["y"]
    assert fingerprint(grown) != fingerprint(problem)


def test_the_stored_digests_of_a_start_and_a_graph_keep_their_values():
    start = [torch.arange(4.0), torch.zeros(0), {"x.w": torch.ones(2)}]
    assert fingerprint(start) == "4601784f4dd64cef"
    assert fingerprint(scipy.sparse.csr_array(np.eye(3))) == "1cd25d927f2d9e99"


def test_a_lazy_dict_counts_by_what_it_holds_and_loads_nothing():
    class Lazy(dict):
        def values(self):
            raise ImportError("one of a thousand optional models")

    assert fingerprint(Lazy(a=1)) == fingerprint(Lazy(a=1)) != fingerprint(Lazy(a=2))
