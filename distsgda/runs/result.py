"""`distsgda.Result` and `distsgda.load`: a run as Python objects."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from distsgda.config.building import Builder, builder_for
from distsgda.data import DataFacts, prepare
from distsgda.errors import InputError
from distsgda.problems.catalogue import BUILT_IN
from distsgda.problems.functional import FunctionalProblem
from distsgda.problems.problem import Player, Problem
from distsgda.runs.folder import MODEL, RunFolder, parse_table
from distsgda.runs.headlines import headline_rows, html_table
from distsgda.runs.models import (
    Model,
    StoredModels,
    packing_of,
    player_of,
    players_of,
    require_replica,
    within,
)
from distsgda.runs.tables import AGGREGATE, METRICS
from distsgda.seeding import preserved_globals, run_generators

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, repr=False, eq=False)
class Result:
    """What a run produced: its model, its tables and its summary.

    It is a copy in memory, which later runs in the same folder do not change. Only `model` reads
    from the folder again.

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
    _players: Mapping[str, Player]
    is_average: bool = False
    """Whether its models are the running averages of the iterates."""

    def __repr__(self) -> str:
        status, round = self.summary["status"], self.summary["round"]
        earlier = f", with the model of round {self.model_round or 'before'}"
        is_earlier = bool(self.tensors) and self.model_round != round
        return f"Result({str(self.folder)!r}, {status} at round {round}{earlier * is_earlier})"

    def _repr_html_(self) -> str:
        summary = self.summary
        # Some intervals of release 0.1, which has no such entry, do not hold.
        intervals = summary["intervals"] if summary.get("intervals_since") else {}
        status = "stopped early" if summary.get("stopped_before") else summary["status"]
        return html_table(f"{self.folder}, {status}", headline_rows(summary, intervals))

    @cached_property
    def x(self) -> Any:
        """The minimiser: the final worker average on S of replicate 0, in the problem's form."""
        return self._player("x", self.tensors)

    @cached_property
    def y(self) -> Any:
        """The maximiser, as `x` is the minimiser."""
        return self._player("y", self.tensors)

    @cached_property
    def average(self) -> "Result":
        """The same result with the running average of the iterates as `x` and `y`."""
        averaged = within("average.", self.tensors)
        if not averaged:
            raise InputError("This run kept no running average: train with average=true.")
        return replace(self, tensors={**self.tensors, **averaged}, is_average=True)

    def model(self, replicate: int = 0, shadow: bool = False, worker: int | None = None) -> Model:
        """A copy of any final model, with `x` and `y`.

        All but the default one are read from the folder's checkpoint, when they are asked for.

        Args:
            replicate: From 0, as in `metrics`.
            shadow: Whether to take the twin that was trained on S′.
            worker: From 0. None gives the average over workers.
        """
        require_replica(self.summary["layout"], replicate, shadow, worker)
        tensors = self.tensors
        if replicate or shadow or worker is not None:
            tensors = self._stored.model(replicate, int(shadow), worker, self.is_average)
        return Model(self._player("x", tensors), self._player("y", tensors))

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

    def stored_models(self, packing: Mapping[str, Any] | None = None) -> StoredModels:
        """The reader of all replicas' models. `packing` serves if the folder states none."""
        self._require_model()
        packing = self.summary.get("packing") or packing or self._packing_of_problem()
        return StoredModels(self.folder, self.summary, self.model_round or 0, self.tensors, packing)

    @cached_property
    def _stored(self) -> StoredModels:
        return self.stored_models()

    def _packing_of_problem(self) -> dict[str, Any]:
        """Earlier releases did not store the order of the tensors, which the problem gives."""
        identity, players = self.summary["identity"], self._players
        if not players and "code" in identity:
            raise InputError(
                f"{self.folder} is from an earlier release, which did not name the tensors in its "
                "checkpoints: open it with distsgda.load(folder, problem)."
            )
        players = players or players_of(_rebuilt(identity["problem.name"], self.summary))
        problem = Problem(players["x"], players["y"], loss=torch.zeros)
        return packing_of(FunctionalProblem(problem, torch.float32, torch.device("cpu")))

    def _player(self, name: str, tensors: Mapping[str, Tensor]) -> Player:
        self._require_model()
        player = player_of(name, tensors, self._players.get(name))
        if player is None:
            raise InputError(
                f"The problem's {name} has other tensors than the one in {self.folder}."
            )
        return player

    def _require_model(self) -> None:
        if not self.tensors:
            raise InputError(f"{self.folder} has no model, since its run has not finished.")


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
    players = players_of(problem) if problem else {}
    return Result(stored.path.absolute(), summary, tensors, round or finished_at, tables, players)


def _rebuilt(problem: Callable[..., Problem] | str, summary: dict[str, Any]) -> Problem:
    if isinstance(problem, str):
        section = within("problem.", summary["identity"])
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
