"""Distributed minimax training that measures its own stability and generalization."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from distsgda.errors import DistsgdaError, DivergedError, InputError, Interrupted

if TYPE_CHECKING:
    from distsgda.algorithms import Algorithm, Point, State, Step
    from distsgda.algorithms.hooks import HookState, Round, RoundHook
    from distsgda.problems.auc import auc
    from distsgda.problems.problem import Normal, Problem, Uniform
    from distsgda.problems.projections import Ball, Box, Simplex
    from distsgda.runs.models import Model
    from distsgda.runs.result import Result, load
    from distsgda.studies.api import study
    from distsgda.studies.outcome import Study, load_study
    from distsgda.theory.constants import Constants
    from distsgda.training.api import train
    from distsgda.training.callbacks import EarlyStopping, EvaluatedRound

# These load on first use, so that `distsgda --help` does not wait for torch.
_HOMES = {
    "algorithms": ["Algorithm", "Point", "State", "Step"],
    "algorithms.hooks": ["HookState", "Round", "RoundHook"],
    "problems.auc": ["auc"],
    "problems.problem": ["Normal", "Problem", "Uniform"],
    "problems.projections": ["Ball", "Box", "Simplex"],
    "runs.models": ["Model"],
    "runs.result": ["Result", "load"],
    "studies.api": ["study"],
    "studies.outcome": ["Study", "load_study"],
    "theory.constants": ["Constants"],
    "training.api": ["train"],
    "training.callbacks": ["EarlyStopping", "EvaluatedRound"],
}

__all__ = [
    "Algorithm",
    "Ball",
    "Box",
    "Constants",
    "DistsgdaError",
    "DivergedError",
    "EarlyStopping",
    "EvaluatedRound",
    "HookState",
    "InputError",
    "Interrupted",
    "Model",
    "Normal",
    "Point",
    "Problem",
    "Result",
    "Round",
    "RoundHook",
    "Simplex",
    "State",
    "Step",
    "Study",
    "Uniform",
    "auc",
    "load",
    "load_study",
    "study",
    "train",
]


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"distsgda.{module}"), name)
    raise AttributeError(f"module 'distsgda' has no attribute {name!r}")
