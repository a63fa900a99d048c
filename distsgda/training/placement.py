"""Chooses a run's folder, checks that today's code still gives its numbers, and locks it."""

import itertools
import os
import secrets
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from distsgda.config import Config
from distsgda.config.schema import ReplicatesConfig
from distsgda.distributed.world import WorldGroup
from distsgda.engine.probe import Probe, changed_entry
from distsgda.errors import InputError
from distsgda.runs.checkpoints import Checkpoints, stored_run
from distsgda.runs.files import writing
from distsgda.runs.folder import RunFolder, parse_table
from distsgda.runs.identity import folder_name, require_same
from distsgda.runs.tables import METRICS
from distsgda.training.build import build_trainer
from distsgda.training.checkpointing import TrainerState
from distsgda.training.setup import TrainingArguments, set_up

RUNS = Path("runs")
REPLAYED_ROUNDS = 3
REPLAYED = ("distance_from_start", "consensus")
TOLERANCES = {"float32": (1e-2, 1e-4), "float64": (1e-6, 1e-9)}
"""For replayed rounds, and for the evaluation of a stored model."""


@dataclass(frozen=True)
class Placement:
    """A run's folder, and which hosts see it."""

    folder: RunFolder
    finished: bool = False
    """Whether rank 0's folder has the result already. It is then neither locked nor written."""
    apart: list[int] = field(default_factory=list)
    """The first ranks of the hosts that do not see rank 0's folder."""


def place(
    arguments: TrainingArguments, notes: Mapping[str, Any], world: WorldGroup, cleanup: ExitStack
) -> Placement:
    """The folder for the run whose `identity` and `probe` are in `notes`. `cleanup` unlocks it."""
    config, identity = arguments.config, notes["identity"]
    has_callbacks = any(world.gather(bool(arguments.callbacks)))
    for folder, fresh in _candidates(config, identity, world, has_callbacks):
        summaries = _summaries(folder, identity, world, fresh)
        if summaries is None:
            continue
        if not fresh and (reason := _why_stale(arguments, notes["probe"], folder, world)):
            if not config.out:
                continue
            raise InputError(
                f"{folder.path} was made by other code, yours or distsgda's: {reason}. It still "
                "opens with distsgda.load and distsgda report. To train, choose another out=."
            )
        reached = max(summary.get("round", 0) for summary in summaries)
        if reached > config.rounds:
            continue
        first = summaries[0]
        stopped = stays_stopped(first.get("stopped_before", 0), arguments, world)
        finished = first.get("status") == "finished" and (
            stopped or first["round"] == config.rounds
        )
        if finished and world.gather(world.rank == 0 and folder.has_result(first["round"]))[0]:
            return Placement(folder, finished=True)
        cleanup.callback(folder.release)
        placement = _locked(folder, world, required=not fresh)
        # Another job may have come and gone between the look and the lock.
        if placement and _summaries(folder, identity, world, fresh) is not None:
            return placement
        folder.release()
    raise InputError(
        f"{folder.path} already holds {reached} rounds of this run, and rounds={config.rounds}: "
        "read that round in its metrics.csv, or choose another out=."
    )


def stays_stopped(stopped_before: int, arguments: TrainingArguments, world: WorldGroup) -> bool:
    """Whether a run that a callback finished short of these rounds has nothing left to train.

    A call goes on from there only if it asks for still more rounds, and has no callbacks.
    """
    if not stopped_before:
        return False
    config = arguments.config
    may_stop = any(world.gather(bool(arguments.callbacks or config.early_stopping.metric)))
    return may_stop or config.rounds <= stopped_before


def _candidates(
    config: Config, identity: dict[str, Any], world: WorldGroup, has_callbacks: bool
) -> Iterator[tuple[RunFolder, bool]]:
    """The folders in the order of preference, and whether each has to be unused."""
    if config.out:
        yield RunFolder(Path(config.out).expanduser()), False
        return
    # A plain run must not find one that a callback has stopped.
    name = folder_name(config, identity) + "-callbacks" * has_callbacks
    suffixes = itertools.chain([""], (f"-{number}" for number in itertools.count(2)))
    if "code" not in identity and not has_callbacks:
        yield RunFolder(RUNS / name), False
        for number in suffixes:  # For a run that is shorter than that one, or by other code.
            yield RunFolder(RUNS / f"{name}-rounds{config.rounds}{number}"), False
    # Users edit their code between runs, so each gets a fresh folder. A restart is not a new run.
    restarted = any(world.gather(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0"))
    folders = (RunFolder(RUNS / f"{name}{suffix}") for suffix in suffixes)
    for folder, following in itertools.pairwise(folders):
        if restarted and all(world.gather(following.is_unused())):
            statuses = world.gather((folder.summary() or {}).get("status"))
            yield folder, "finished" in statuses
        else:
            yield folder, True


def _summaries(
    folder: RunFolder, identity: dict[str, Any], world: WorldGroup, fresh: bool
) -> list[dict[str, Any]] | None:
    """How far the run in each rank's folder got, or None if a `fresh` one turns out to be used."""
    if fresh:
        return [{}] if all(world.gather(folder.is_unused())) else None
    summary = folder.summary()
    if stored := stored_run(folder):
        require_same(folder.path, stored, identity)
    elif not folder.is_unused() and not folder.has_checkpoints():
        raise InputError(f"{folder.path} exists and is not a run folder: choose another out=.")
    keys = "status", "round", "stopped_before"
    return world.gather({key: summary.get(key, 0) for key in keys} if summary else {})


def _locked(folder: RunFolder, world: WorldGroup, required: bool) -> Placement | None:
    def claimed_by(ranks: list[int]) -> bool:
        return all(world.gather(world.rank not in ranks or folder.claim(required)))

    if not claimed_by([0]):
        return None
    placement = Placement(folder, apart=hosts_apart(folder, world))
    return placement if claimed_by(placement.apart[:1]) else None


def hosts_apart(folder: RunFolder, world: WorldGroup) -> list[int]:
    """Rank 0 leaves a mark in its folder, and the other hosts look for it in theirs."""
    if not any(world.hosts):
        return []
    mark = folder.path / f".seen-{world.gather(secrets.token_hex(8))[0]}"
    if world.rank == 0:
        with writing(mark):
            mark.touch()
    world.gather(None)
    sees = world.gather(mark.exists())
    if world.rank == 0:
        for stale in folder.path.glob(".seen-*"):
            stale.unlink()
    return [host for host in sorted(set(world.hosts)) if not sees[host]]


def _why_stale(
    arguments: TrainingArguments, probe: Probe, folder: RunFolder, world: WorldGroup
) -> str | None:
    """What today's code computes differently, if anything. Every rank calls it."""
    stored = stored_run(folder)
    found = next(filter(None, world.gather(stored and {"probe": stored.get("probe")})), None)
    if found and found["probe"]:
        entry = changed_entry(found["probe"], probe)
        return entry and f"today's gives other numbers for its {entry}"
    return found and _replayed(arguments, folder, world)


def _replayed(arguments: TrainingArguments, folder: RunFolder, world: WorldGroup) -> str | None:
    """A folder of release 0.1 has no probe, so replicate 0's first rounds are trained again."""
    found = next(filter(None, world.gather(_stored_figures(folder))), None)
    if found is None:
        return None
    first, last = found
    config = replace(
        arguments.config, replicates=ReplicatesConfig(), rounds=len(first), engine="auto"
    )
    config.risks = "auto" if config.risks == "estimate" else config.risks
    setup = set_up(replace(arguments, config=config), world)
    functional, (loose, tight) = setup.step.functional, TOLERANCES[config.dtype]
    trial, _ = setup.try_out()
    with closing(build_trainer(setup, trial, world, TrainerState(), folder.path)) as trainer:
        series = trainer.train_block(range(1, len(first) + 1))
        pairs = [
            (f"{name} in round {place + 1}", row[name], series[name][place, 0], loose, 1e-3)
            for place, row in enumerate(first if world.rank == 0 else ())
            for name in REPLAYED
        ]
        if world.gather(bool(last) and folder.has_result(int(last["round"])))[0]:
            model = functional.start_model()
            if world.rank == 0:
                tensors = folder.model()[0]
                parts = [
                    (p, [tensors[k] for k in p.spans])
                    for p in (functional.trained, functional.buffers)
                ]
                model = torch.cat(
                    [p.pack(own, functional.dtype, functional.device) for p, own in parts]
                )
            world.broadcast([model])
            figures = trainer.evaluator.evaluate({"": [model[None]]}, config.rounds, False).figures
            pairs += [(k, last[k], v[0], tight, 1) for k, v in figures.items() if k in last]
    changes = [
        f"today's gives {new:.6g} for its {name}, and not {old:.6g}"
        for name, old, new, tolerance, floor in (pairs if world.rank == 0 else ())
        if not np.isclose(new, old, tolerance, tolerance * floor, equal_nan=True)
    ]
    return world.gather(next(iter(changes), None))[0]


def _stored_figures(folder: RunFolder) -> list[Any] | None:
    """Replicate 0's first rounds, and its last one if the run finished."""
    checkpoint = Checkpoints(folder.path).latest()
    source = RunFolder(checkpoint.path) if checkpoint else folder
    if (content := source.table(METRICS)).count(b"\n") < 2:
        return None
    table = parse_table(content, source.path / METRICS).query("replicate == 0")
    is_finished = (folder.summary() or {}).get("status") == "finished"
    first = table.head(REPLAYED_ROUNDS)[list(REPLAYED)].to_dict("records")
    return [first, table.tail(1).to_dict("records")[0] if is_finished else None]
