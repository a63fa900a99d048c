"""The contract that every update rule and switch must meet, callable on a rule of your own."""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from distsgda.algorithms import Algorithm
from distsgda.distributed.rendezvous import is_launched
from distsgda.errors import DivergedError, InputError
from distsgda.problems.problem import Problem
from distsgda.runs.result import Result
from distsgda.training.api import run_training
from distsgda.training.setup import TrainingArguments

Vector = NDArray[np.float64]
ByHand = Callable[[Vector, Callable[[Vector], Vector], Vector], Vector]
Rule = Algorithm | str | dict[str, Any]

LAYOUT_TOLERANCE = 1e-9
_COUPLING, _OFFSET = 0.5, 0.5
_MATRIX = np.array([[1, _COUPLING], [-_COUPLING, 1]])
"""The linear part of the field, in each coordinate of the quadratic games here."""
_QUADRATIC = {"name": "quadratic", "coupling": _COUPLING, "offset": _OFFSET, "curvature": 1.0}
_DEFAULTS = {
    "problem": _QUADRATIC,
    "topology": "ring",
    "workers": 8,
    "rounds": 12,
    "local_steps": 3,
    "batch_size": 2,
    "samples_per_worker": 10,
    "lr": 0.03,
    "lr_dual": 0.02,
    "dtype": "float64",
    "risks": "off",
    "checkpoints": False,
}


def check_algorithm(algorithm: Rule, by_hand: ByHand | None = None, **settings: Any) -> None:
    """Run every check, and raise an AssertionError at the first that fails.

    Args:
        by_hand: See `check_first_step`, which is left out without it.
        **settings: Keys of `distsgda.train`, such as switches or a rate that suits the rule.

    Under torchrun, the run on all ranks is compared with one in a single process too.
    """
    if is_launched():
        check_ranks(algorithm, **settings)
        if os.environ["RANK"] != "0":
            return
    if by_hand:
        check_first_step(algorithm, by_hand)
    check_convergence_and_twins(algorithm, **settings)
    check_layouts_and_resume(algorithm, **settings)
    check_tracking(algorithm, **settings)


def check_first_step(algorithm: Rule, by_hand: ByHand) -> None:
    """The first step is `by_hand(z, field, lr)`. z and lr are arrays: x's entry, then y's."""
    start, lr = np.array([1.0, -2.0]), np.array([0.25, 0.125])

    def loss(x: dict[str, Tensor], y: dict[str, Tensor], batch: Tensor) -> Tensor:
        return (x["w"] ** 2 - y["w"] ** 2) / 2 + _COUPLING * x["w"] * y["w"]

    x, y = ({"w": torch.tensor(value)} for value in start)
    one_step = {"rounds": 1, "local_steps": 1, "lr": lr[0], "lr_dual": lr[1], "engine": "loop"}
    with _runs(algorithm, one_step) as run:
        result = run(problem=Problem(x, y, loss), data=torch.zeros(100, 1))
    found = [float(player["w"]) for player in (result.x, result.y)]
    expected = by_hand(start, lambda z: _MATRIX @ z, lr)
    np.testing.assert_allclose(found, expected, 1e-12, err_msg="The first step is not as by hand.")


def check_convergence_and_twins(algorithm: Rule, **settings: Any) -> None:
    """It covers nine tenths of the way to a saddle point, and twins with equal data stay equal."""
    easy = {"name": "quadratic", "coupling": _COUPLING, "offset": _OFFSET}
    easy |= {"dim": 1, "noise": 0.1, "heterogeneity": 0.0}
    long = {"problem": easy, "rounds": 150, "samples_per_worker": 100, "perturb": "none"}
    with _runs(algorithm, long | settings) as run:
        result = run()
        distances = result.metrics.filter(like="stability/")
    if distances.any(axis=None):
        raise AssertionError("Twins with the same data moved apart.")
    saddle = np.linalg.solve(_MATRIX, np.full(2, -_OFFSET / np.sqrt(2)))
    left = np.linalg.norm(torch.cat([result.x["w"], result.y["w"]]).numpy() - saddle)
    if not left <= 0.1 * np.linalg.norm(saddle):
        raise AssertionError(f"The run ended {left:.3g} from the saddle point {saddle}.")


def check_layouts_and_resume(algorithm: Rule, **settings: Any) -> None:
    """The plain loop agrees with a stack of replicates, and a resumed run with a whole one."""
    with _runs(algorithm, settings) as run:
        plain, whole = run(engine="loop", shadow="off"), run(replicates={"seeds": 2})
        _compare(whole.tensors, plain.tensors, LAYOUT_TOLERANCE, "The engines disagree")
        same = {"replicates": {"seeds": 2}, "checkpoints": True, "out": whole.folder.parent / "two"}
        run(rounds=whole.summary["round"] // 2 + 1, **same)
        _compare(_figures(run(**same)), _figures(whole), 0, "The resumed run differs")


def check_tracking(algorithm: Rule, **settings: Any) -> None:
    """With tracking and unlike shards, it ends near where it does without, unless it refuses that.

    One local step a round is the hardest case, since the correction then changes with every step.
    """
    kept = {key: settings[key] for key in ("lr", "lr_dual", "schedule") if key in settings}
    hard = {"local_steps": 1, "rounds": 200, "batch_size": "full", "shadow": "off", "workers": 4}
    hard |= {"problem": _QUADRATIC | {"radius": None}, "topology": "complete", "eval_every": 200}
    with _runs(algorithm, hard | kept) as run:
        try:
            tracked = run(correction="tracking").summary["metrics"]
        except DivergedError as error:
            raise AssertionError("The rule diverges with tracking.") from error
        except InputError as error:
            if "correction=tracking" in str(error):
                return
            raise
        plain = run().summary["metrics"]
    scale = plain["distance_from_start"]
    if not (
        abs(tracked["distance_from_start"] - scale) <= 0.1 * scale
        and tracked["consensus"] <= plain["consensus"] + 0.1 * scale
    ):
        raise AssertionError("With tracking, the rule ends far from where it does without.")


def check_ranks(algorithm: Rule, **settings: Any) -> None:
    """Under torchrun, all ranks together agree with a single process. Call it on every rank."""
    with _runs(algorithm, {"engine": "loop"} | settings) as run:
        spread = run(alone=False)
        if os.environ["RANK"] == "0":
            _compare(_figures(spread), _figures(run()), LAYOUT_TOLERANCE, "The layouts disagree")


@contextmanager
def _runs(algorithm: Rule, common: dict[str, Any]) -> Iterator[Callable[..., Result]]:
    """A function that trains, in a folder that is removed afterwards."""
    with tempfile.TemporaryDirectory() as folder:

        def run(alone: bool = True, **settings: Any) -> Result:
            fresh = {"algorithm": algorithm, "out": Path(tempfile.mkdtemp(dir=folder))}
            arguments = TrainingArguments.from_keywords(_DEFAULTS | fresh | common | settings)
            result = run_training(arguments, progress=False, alone=alone)
            assert result is not None
            return result

        yield run


def _figures(result: Result) -> dict[str, Any]:
    return {**result.tensors, **result.summary["metrics"]}


def _compare(found: Any, expected: Any, tolerance: float, fault: str) -> None:
    for name, value in expected.items():
        message = f"{fault} in {name}."
        np.testing.assert_allclose(found[name], value, tolerance, tolerance, err_msg=message)
