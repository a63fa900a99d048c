"""Decide which folder a run lives in, and lock it on the hosts that will write there."""

import itertools
import os
import secrets
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from distsgda.comm.world import World
from distsgda.config import Config
from distsgda.errors import InputError
from distsgda.runs.checkpoints import stored_run
from distsgda.runs.files import writing
from distsgda.runs.folder import RunFolder
from distsgda.training.identity import folder_name, require_same

RUNS = Path("runs")


@dataclass(frozen=True)
class Home:
    folder: RunFolder
    finished: bool = False
    """Whether rank 0's folder has the result already. It is then neither locked nor written."""
    apart: list[int] = field(default_factory=list)
    """The first ranks of the hosts that do not see rank 0's folder."""

    @property
    def keepers(self) -> list[int]:
        """The ranks that store checkpoints: rank 0, and its mirror if there is no shared disk."""
        return [0, *self.apart[:1]]


def place(
    config: Config,
    identity: dict[str, Any],
    why_stale: Callable[[RunFolder], str | None],
    world: World,
    cleanup: ExitStack,
) -> Home:
    """`why_stale` checks a folder against today's code, and `cleanup` gives the locks back."""
    for folder, fresh in _candidates(config, identity, world):
        summaries = _summaries(folder, identity, world, fresh)
        if summaries is None:
            continue
        if not fresh and (reason := why_stale(folder)):
            if not config.out:
                continue
            raise InputError(
                f"{folder.path} was made by other code, yours or distsgda's: {reason}. It still "
                "opens with distsgda.load and distsgda report. To train, choose another out=."
            )
        reached = max(summary.get("round", 0) for summary in summaries)
        if reached > config.rounds:
            continue
        finished = summaries[0] == {"status": "finished", "round": config.rounds}
        if finished and world.gather(world.rank == 0 and folder.has_result(config.rounds))[0]:
            return Home(folder, finished=True)
        cleanup.callback(folder.release)
        home = _locked(folder, world, required=not fresh)
        # Another job may have come and gone between the look and the lock.
        if home and _summaries(folder, identity, world, fresh) is not None:
            return home
        folder.release()
    raise InputError(
        f"{folder.path} already holds {reached} rounds of this run, and rounds={config.rounds}: "
        "read that round in its metrics.csv, or choose another out=."
    )


def _candidates(
    config: Config, identity: dict[str, Any], world: World
) -> Iterator[tuple[RunFolder, bool]]:
    """The folders in the order of preference, and whether each has to be unused."""
    if config.out:
        yield RunFolder(Path(config.out).expanduser()), False
        return
    name = folder_name(config, identity)
    suffixes = itertools.chain([""], (f"-{number}" for number in itertools.count(2)))
    if "code" not in identity:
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
    folder: RunFolder, identity: dict[str, Any], world: World, fresh: bool
) -> list[dict[str, Any]] | None:
    """How far the run in each rank's folder got, or None if a `fresh` one turns out to be used."""
    if fresh:
        return [{}] if all(world.gather(folder.is_unused())) else None
    summary = folder.summary()
    if stored := stored_run(folder):
        require_same(folder.path, stored, identity)
    elif not folder.is_unused() and not folder.has_checkpoints():
        raise InputError(f"{folder.path} exists and is not a run folder: choose another out=.")
    return world.gather(
        {key: summary.get(key, 0) for key in ("status", "round")} if summary else {}
    )


def _locked(folder: RunFolder, world: World, required: bool) -> Home | None:
    def claimed_by(ranks: list[int]) -> bool:
        return all(world.gather(world.rank not in ranks or folder.claim(required)))

    if not claimed_by([0]):
        return None
    home = Home(folder, apart=hosts_apart(folder, world))
    return home if claimed_by(home.keepers[1:]) else None


def hosts_apart(folder: RunFolder, world: World) -> list[int]:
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
