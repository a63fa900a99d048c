"""Callbacks: what they are given, `EarlyStopping`, and how the ranks run them together."""

import difflib
import math
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import KW_ONLY, asdict, dataclass, field, replace
from numbers import Integral, Real
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

from distsgda.config import Config
from distsgda.config.building import imported
from distsgda.config.schema import EarlyStoppingConfig
from distsgda.distributed.world import WorldGroup
from distsgda.errors import InputError
from distsgda.metrics.intervals import Floats
from distsgda.problems.functional import FunctionalProblem
from distsgda.randomness import Stream, keys
from distsgda.runs.models import Model, player_of, require_replica
from distsgda.seeding import run_generators, seed_globals
from distsgda.training.checkpointing import TrainerState
from distsgda.training.replicas import Replicas
from distsgda.training.setup import TrainingArguments

Callback = Callable[..., object]
ALWAYS_LOWER = {"objective", "risk", "gap", "stability", "consensus"}
"""The families of our own metrics in which less is better, whatever follows in the name."""
LOWER = {"loss", "error", "mse", "rmse", "mae", "nll", "perplexity"}
HIGHER = {"auc", "accuracy", "acc", "f1", "precision", "recall"}


@dataclass(eq=False)
class EvaluatedRound:
    """The argument of a callback: an evaluated round's figures and models, and ways to act.

    Example:
        >>> def stop_soon(now):
        ...     now.log("size", now.model().x["w"].norm())
        ...     if now.round == 4:
        ...         now.stop()
        >>> result = distsgda.train(eval_every=2, callbacks=[stop_soon], progress=False)
        >>> result.summary["round"], int(result.metrics["size"].count())
        (4, 2)
    """

    round: int
    metrics: dict[str, float]
    """The means over replicates, and those of the values that callbacks have logged so far."""
    replicates: int
    rank: int
    """Of this process. Callbacks run on every rank that was given them."""
    folder: Path
    _runner: "CallbackRunner" = field(repr=False)

    def model(self, replicate: int = 0, shadow: bool = False, worker: int | None = None) -> Model:
        """A copy of a model as it is now, on S or on S′. `worker=None` is the worker average."""
        return self._open().model(replicate, shadow, worker)

    def log(self, name: str, value: Any) -> None:
        """Add a number, or one for each replicate, to this round's metrics."""
        self.metrics[name] = self._open().log(name, value)

    def stop(self) -> None:
        """Finish the run after this round, on all ranks."""
        self._open().outcome.stop = True

    def _open(self) -> "CallbackRunner":
        if self._runner.current is not self:
            raise InputError(
                f"The callbacks of round {self.round} have returned, and the run has moved on: "
                "call model, log and stop within the callback."
            )
        return self._runner


@dataclass(frozen=True)
class EarlyStopping:
    """A callback that finishes a run once a metric's mean has stopped improving.

    Its count is in the run's checkpoints and not in this object, so one can serve many runs.
    Unless `eval_every` is set, the run is evaluated once an epoch.

    Args:
        metric: A metric of the run, or one that another callback logs.
        patience: It stops after so many evaluations in a row without an improvement.
        mode: `"min"` or `"max"`. It is needed unless the name says which is better.
        min_delta: A smaller change is no improvement.

    Example:
        >>> stopping = distsgda.EarlyStopping("auc/test", patience=2, min_delta=0.01)
        >>> result = distsgda.train(eval_every=5, callbacks=[stopping], progress=False)
        >>> stopping.mode, result.summary["round"] < 100
        ('max', True)
    """

    metric: str
    patience: int = 5
    _: KW_ONLY
    mode: Literal["min", "max"] | None = None
    min_delta: float = 0.0

    def __post_init__(self) -> None:
        if not isinstance(self.metric, str):
            raise InputError(f"EarlyStopping needs a metric's name, not {self.metric!r}.")
        if not (isinstance(self.patience, Integral) and int(self.patience) >= 1):
            raise InputError(f"patience={self.patience!r} is not allowed: use 1 or more.")
        if not (isinstance(self.min_delta, Real) and 0 <= float(self.min_delta) < math.inf):
            raise InputError(f"min_delta={self.min_delta!r} is not allowed: use 0 or more.")
        if self.mode not in (None, "min", "max"):
            raise InputError(f"mode={self.mode!r} is not allowed: use min or max.")
        if (mode := self.mode or _mode_of(self.metric)) is None:
            raise InputError(
                f"EarlyStopping needs to know whether a higher {self.metric} is better: "
                "set its mode to max if it is, and else to min."
            )
        plain = {"mode": mode, "patience": int(self.patience), "min_delta": float(self.min_delta)}
        for name, value in plain.items():  # NumPy's numbers have another repr, and no JSON.
            object.__setattr__(self, name, value)

    def __call__(self, now: EvaluatedRound) -> None:
        runner = now._open()
        if self.metric not in now.metrics:
            self.require_among([*now.metrics, *runner.state.logged])
            return  # A callback logs it in some rounds only.
        best, round, waited = runner.state.best.get(repr(self), (math.inf, 0, 0))
        value = now.metrics[self.metric] * (1 if self.mode == "min" else -1)
        if value < float(best) - self.min_delta:
            best, round, waited = value, now.round, 0
        else:
            waited += 1
        runner.outcome.best[repr(self)] = best, round, waited
        if waited >= self.patience:
            runner.outcome.best_round = round
            now.stop()

    def require_among(self, names: Collection[str]) -> None:
        """Refuse a run that logs only these metrics, unless the one to watch is among them."""
        if self.metric not in names:
            close = difflib.get_close_matches(self.metric, names, n=3, cutoff=0.5) or names
            hint = ", or give validation data" * self.metric.endswith("/validation")
            raise InputError(
                f"EarlyStopping watches {self.metric}, which this run does not log: "
                f"use {' or '.join(close)}{hint}."
            )


@dataclass
class Outcome:
    """What the callbacks of one round did: those of one rank, and in the end those of all."""

    logged: dict[str, list[float]] = field(default_factory=dict)
    best: dict[str, tuple[float, int, int]] = field(default_factory=dict)
    best_round: int = 0
    stop: bool = False

    def figures(self) -> dict[str, Floats]:
        """The logged values, with one for each replicate."""
        return {name: np.array(values) for name, values in self.logged.items()}


class CallbackRunner:
    """Calls this rank's callbacks, and agrees with the other ranks on what they did.

    Ranks may have different callbacks, or none. So a rank whose callbacks have returned goes on
    answering the others' requests for a model, until all have returned.
    """

    def __init__(
        self,
        callbacks: Sequence[Callback],
        config: Config,
        functional: FunctionalProblem,
        replicas: Replicas,
        world: WorldGroup,
        state: TrainerState,
        folder: Path,
    ) -> None:
        self.functional, self.replicas, self.world = functional, replicas, world
        self.state, self.folder, self.seed = state, folder.absolute(), config.seed
        callbacks = [*map(_function_of, callbacks)]
        self._stoppers = [each for each in callbacks if isinstance(each, EarlyStopping)]
        self._stoppers += filter(None, [early_stopping_of(config)])
        self._others = [each for each in callbacks if not isinstance(each, EarlyStopping)]
        counts = world.gather([len(self._others), len(self._stoppers)])
        self._may_log, self.stops_early = map(any, zip(*counts, strict=True))
        self.has_any = self._may_log or self.stops_early
        self.current: EvaluatedRound | None = None
        self.outcome = Outcome()
        self._taken: set[str] = set()
        self._layout: dict[str, Any] = {
            "replicates": config.replicates.count,
            "workers": replicas.groups.layout.workers,
            "shadow": replicas.groups.layout.shadow,
        }

    def check(self, metrics: Collection[str]) -> None:
        """Refuse to watch a metric that nothing can log, given the run's own `metrics`."""
        for stopper in () if self._may_log else self._stoppers:
            stopper.require_among(metrics)

    def run(self, means: dict[str, float], is_regular: bool) -> Outcome:
        """Call them all for the round that was just evaluated, with rank 0's `means`.

        Early stopping counts only a round that `is_regular`: one that a longer run evaluates too.
        """
        means, self.outcome = self.world.gather(means)[0], Outcome()
        self._taken = {"round", "replicate", *means, *self.state.columns} - {*self.state.logged}
        # Early stopping comes last, so that it sees what any rank has logged.
        for callbacks in (self._others, self._stoppers * is_regular):
            logged = {name: float(np.mean(v)) for name, v in self.outcome.logged.items()}
            self._call(callbacks, means | logged)
            self._agree()
        self.state.best |= self.outcome.best
        self.state.best_round = self.outcome.best_round
        return self.outcome

    def model(self, replicate: int, shadow: bool, worker: int | None) -> Model:
        """A copy of a model. The ranks that hold it send it at their next call of `_serve`."""
        require_replica(self._layout, replicate, shadow, worker)
        rows = self._serve([int(replicate), int(shadow), worker if worker is None else int(worker)])
        tensors, problem = self.functional.named(rows[self.world.rank]), self.functional.problem
        return Model(player_of("x", tensors, problem.x), player_of("y", tensors, problem.y))

    def log(self, name: str, value: Any) -> float:
        """Note a value for this round, and return its mean."""
        if not (isinstance(name, str) and name and name.isprintable()):
            raise InputError(f"log needs a name in one line of text, not {name!r}.")
        if name in self._taken:
            raise InputError(f"{name} is one of the run's own columns: log under another name.")
        count = self._layout["replicates"]
        try:
            each = value if isinstance(value, list | tuple) else [value]
            parts = [torch.as_tensor(v, dtype=torch.float64).detach().cpu().flatten() for v in each]
            values = torch.cat(parts).expand(count)
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(
                f"The value of {name} must be a number, or a list with one for each of the "
                f"{count} replicates, and this {type(value).__name__} is neither."
            ) from error
        self.outcome.logged[name] = values.tolist()
        return float(np.mean(self.outcome.logged[name]))

    def _call(self, callbacks: Sequence[Callback], metrics: dict[str, float]) -> None:
        facts = self._layout["replicates"], self.world.rank, self.folder
        self.current = EvaluatedRound(self.state.round, metrics, *facts, self)
        # Steps seed the generators anew. This makes a callback's own draws repeat after a resume.
        seed_globals(int(keys(self.seed, Stream.EVALUATION, 0, self.state.round)[0]))
        try:
            with self.world.holding_errors(), _keeping_torch_settings(), run_generators():
                for callback in callbacks:
                    callback(self.current)
        finally:
            self.current = None

    def _agree(self) -> None:
        while self._serve(None):
            pass
        merged = Outcome()
        for theirs in (Outcome(**fields) for fields in self.world.gather(vars(self.outcome))):
            # Where ranks differ, the lowest counts.
            merged.logged |= {k: v for k, v in theirs.logged.items() if k not in merged.logged}
            merged.best = theirs.best | merged.best
            merged.best_round = merged.best_round or theirs.best_round
            merged.stop |= theirs.stop
        self.outcome = merged

    def _serve(self, request: list[Any] | None) -> dict[int, torch.Tensor]:
        """Assemble the model that each rank asks for, if any does, and return them by rank."""
        asked = {rank: tuple(r) for rank, r in enumerate(self.world.gather(request)) if r}
        rows = {each: self._assembled(*each) for each in dict.fromkeys(asked.values())}
        return {rank: rows[each] for rank, each in asked.items()}

    def _assembled(self, replicate: int, side: int, worker: int | None) -> torch.Tensor:
        workers = range(self._layout["workers"]) if worker is None else range(worker, worker + 1)
        total = self.replicas.held_sum(replicate, side, workers)
        return self.world.everyone.sum_on_all(self.world.traffic, total).div_(len(workers))


def with_checked_callbacks(arguments: TrainingArguments) -> TrainingArguments:
    """The arguments with `callbacks` as a tuple, and an `EarlyStopping` moved to the settings.

    It is then part of the run's identity and of `config.yaml`, as it is from the command line.
    A name stays a name, which a study's child processes import for themselves.
    """
    config = arguments.config
    given = arguments.callbacks or config.callbacks
    callbacks: list[Any] = list(given) if isinstance(given, list | tuple) else [given]
    for callback in map(_function_of, callbacks):
        if not callable(callback) or isinstance(callback, type):
            raise InputError(
                "callbacks must be a list of functions of one argument, such as "
                f"distsgda.EarlyStopping('auc/validation'), and it has {callback!r}."
            )
    stopper = early_stopping_of(config)
    if stopper is None and (exact := [c for c in callbacks if type(c) is EarlyStopping]):
        callbacks.remove(stopper := exact[0])
    if stopper:
        config = replace(config, early_stopping=EarlyStoppingConfig(**asdict(stopper)))
    config = replace(config, callbacks=[each for each in callbacks if isinstance(each, str)])
    return replace(arguments, config=config, callbacks=tuple(callbacks))


def early_stopping_of(config: Config) -> EarlyStopping | None:
    """The callback that the `early_stopping.*` settings describe, if they name a metric."""
    if config.early_stopping.metric is not None:
        return EarlyStopping(**asdict(config.early_stopping))
    if config.early_stopping != EarlyStoppingConfig():
        raise InputError("The early_stopping settings need early_stopping.metric: add that too.")
    return None


def _function_of(callback: Callback | str) -> Callback:
    return imported("callbacks", callback) if isinstance(callback, str) else callback


@contextmanager
def _keeping_torch_settings() -> Iterator[None]:
    """Undo what a callback, or a library that it calls, sets for the whole process."""
    settings: list[tuple[Callable[[Any], object], Any]] = [
        (torch.set_grad_enabled, torch.is_grad_enabled()),
        (torch.set_num_threads, torch.get_num_threads()),
        (torch.set_default_dtype, torch.get_default_dtype()),
        (torch.set_deterministic_debug_mode, torch.get_deterministic_debug_mode()),
    ]
    torch.set_deterministic_debug_mode("default")  # On a GPU, the run's mode refuses many metrics.
    try:
        yield
    finally:
        for restore, value in settings:
            restore(value)


def _mode_of(metric: str) -> str | None:
    words = [w for w in re.split("[^a-z0-9]+", metric.lower()) if w not in ("average", "estimate")]
    if words and words[0] in ALWAYS_LOWER:
        return "min"
    modes = [mode for mode, known in (("min", LOWER), ("max", HIGHER)) if known & {*words}]
    return modes[0] if len(modes) == 1 and not {"neg", "negative"} & {*words} else None
