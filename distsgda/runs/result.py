"""`distsgda.Result` and `distsgda.load`: a run as Python objects."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from distsgda.config.building import Builder, builder_for
from distsgda.data import DataFacts, prepare
from distsgda.errors import InputError
from distsgda.problems.catalogue import BUILT_IN
from distsgda.problems.players import copies
from distsgda.problems.problem import Player, Problem
from distsgda.runs.folder import MODEL, RunFolder, parse_table
from distsgda.runs.tables import AGGREGATE, METRICS
from distsgda.seeding import preserved_globals, run_generators

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, repr=False, eq=False)
class Result:
    """What a run produced: its model, its tables and its summary.

    It is a copy in memory, which later runs in the same folder do not change.

    Example:
        >>> result = distsgda.train("quadratic", rounds=10, progress=False)
        >>> result.x["w"].shape, len(result.metrics)
        (torch.Size([4]), 10)
    """

    folder: Path
    summary: dict[str, Any]
    """The content of `summary.json`."""
    tensors: Mapping[str, Tensor]
    """The content of `model.safetensors`, or nothing if the run has never finished."""
    model_round: int | None
    """The round of `x` and `y`. While an extension has not finished, that is an earlier one."""
    tables: Mapping[str, bytes]
    """The content of `metrics.csv` and `aggregate.csv`."""
    _modules: Mapping[str, nn.Module]

    def __repr__(self) -> str:
        status, round = self.summary["status"], self.summary["round"]
        earlier = f", with the model of round {self.model_round or 'before'}"
        is_earlier = bool(self.tensors) and self.model_round != round
        return f"Result({str(self.folder)!r}, {status} at round {round}{earlier * is_earlier})"

    @cached_property
    def x(self) -> Any:
        """The minimiser: the final worker average on S of replicate 0, in the problem's form."""
        return self._player("x")

    @cached_property
    def y(self) -> Any:
        """The maximiser, as `x` is the minimiser."""
        return self._player("y")

    @cached_property
    def average(self) -> "Result":
        """The same result with the running average of the iterates as `x` and `y`."""
        averaged = _within("average.", self.tensors)
        if not averaged:
            raise InputError("This run kept no running average: train with average=true.")
        return replace(self, tensors={**self.tensors, **averaged})

    @cached_property
    def metrics(self) -> "pd.DataFrame":
        """`metrics.csv`: a row for each round and replicate."""
        return parse_table(self.tables[METRICS], self.folder / METRICS)

    @cached_property
    def aggregate(self) -> "pd.DataFrame":
        """`aggregate.csv`: means and 95% intervals over the replicates, at evaluated rounds."""
        return parse_table(self.tables[AGGREGATE], self.folder / AGGREGATE)

    def prepare(self, rows: Any) -> Tensor:
        """Turn raw rows into the features that the model was trained on."""
        return prepare(self.summary["preprocessing"], rows)

    def _player(self, name: str) -> Player:
        if not self.tensors:
            raise InputError(f"{self.folder} has no model, since its run has not finished.")
        tensors = _within(f"{name}.", self.tensors)
        if name not in self._modules:
            return tensors
        (module,) = copies([self._modules[name]])
        own = dict(module.named_parameters()) | dict(module.named_buffers())
        if {k: v.shape for k, v in own.items()} != {k: v.shape for k, v in tensors.items()}:
            raise InputError(
                f"The problem's {name} has other tensors than the one in {self.folder}."
            )
        for key, tensor in own.items():
            tensor.data = tensors[key].clone()
        return module


def load(
    folder: str | os.PathLike[str], problem: Problem | Callable[..., Problem] | str | None = None
) -> Result:
    """Open a run folder. Only tensors, JSON and CSV are read: nothing is imported or run.

    Args:
        folder: The run's folder, finished or not.
        problem: As given to `train`, to get `x` and `y` as copies of its modules. A built-in
            one's name brings the run's own options.

    Returns:
        The run's model, tables and summary.

    Example:
        >>> folder = distsgda.train("quadratic", rounds=10, progress=False).folder
        >>> distsgda.load(folder).summary["round"]
        10
    """
    stored = RunFolder(Path(folder).expanduser())
    summary = stored.summary()
    if summary is None:
        raise InputError(f"{stored.path} is not a run folder: it has no summary.json.")
    if problem is not None and not isinstance(problem, Problem):
        problem = _rebuilt(problem, summary)
    finished_at = summary["round"] if summary["status"] == "finished" else None
    tables = {name: stored.table(name, finished_at) for name in (METRICS, AGGREGATE)}
    tensors, round = stored.model() if finished_at or (stored.path / MODEL).exists() else ({}, None)
    modules = modules_of(problem) if problem else {}
    return Result(stored.path.absolute(), summary, tensors, round or finished_at, tables, modules)


def modules_of(problem: Problem) -> dict[str, nn.Module]:
    """Copies of the players that are modules, by name."""
    players = {"x": problem.x, "y": problem.y}
    modules = {name: player for name, player in players.items() if isinstance(player, nn.Module)}
    return dict(zip(modules, copies([*modules.values()]), strict=True))


def _rebuilt(problem: Callable[..., Problem] | str, summary: dict[str, Any]) -> Problem:
    if isinstance(problem, str):
        section = _within("problem.", summary["identity"])
        if section["name"] != problem or "_target_" in str(section):
            raise InputError(
                f"This run did not train the built-in {problem} alone: give the Problem, "
                "or the function that builds it."
            )
        build = builder_for("problem", section, BUILT_IN)
    else:
        build = Builder(problem)
    facts = DataFacts(**summary["preprocessing"]["facts"])
    with preserved_globals(), run_generators():
        return build(data=facts, workers=summary["layout"]["workers"])


def _within(prefix: str, entries: Mapping[str, Any]) -> dict[str, Any]:
    return {k.removeprefix(prefix): v for k, v in entries.items() if k.startswith(prefix)}
