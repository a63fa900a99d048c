"""What the ranks of a study share: their hosts' cores and memory, one start point, one folder."""

import copy
import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from numbers import Integral
from pathlib import Path
from typing import Any

import psutil
from torch import nn

from distsgda.distributed.world import WorldGroup
from distsgda.errors import InputError
from distsgda.problems.problem import Problem
from distsgda.runs.folder import RunFolder
from distsgda.studies.expansion import Expansion
from distsgda.studies.manifest import MANIFEST, Manifest, setting_folder
from distsgda.studies.plan import Plan
from distsgda.studies.settings import digest_of
from distsgda.training.placement import RUNS, hosts_apart
from distsgda.training.plan import usable_cores

PROCESS_BYTES = 200e6
"""The least that a child process takes, once it has imported torch."""


def count_processes(jobs: Any, settings: int, threads: int, on_cpu: bool, world: WorldGroup) -> int:
    """How many of the settings this rank trains at once."""
    ranks = len(world.local_ranks)
    most = max(int(psutil.virtual_memory().total / PROCESS_BYTES / ranks), 1)
    if jobs is None:
        return min(max(usable_cores() // (threads * ranks), 1), settings, most) if on_cpu else 1
    least = int(world.size > 1)  # A rank that trains cannot answer the others.
    if not isinstance(jobs, Integral) or int(jobs) < least:
        raise InputError(f"jobs={jobs} is not allowed: use a whole number from {least}.")
    if (processes := min(int(jobs), settings)) > most:
        raise InputError(f"jobs={jobs} is too many for this host's memory: use at most {most}.")
    return processes


def memory_share(neighbours: int) -> float:
    """In GB. A run that is alone takes half of the host's memory, and these take that together."""
    return round(psutil.virtual_memory().total / 2e9 / neighbours, 2)


def share_start(plan: Plan, world: WorldGroup) -> None:
    """Each rank's script drew its own weights, and paired settings must all start from rank 0's."""
    for part in plan.parts if world.size > 1 else ():
        levels = [level for factor in part.factors for level in factor.levels.values()]
        for settings in (part.settings, *levels):
            if isinstance(problem := settings.get("problem"), Problem):
                x, y = (_from_first_rank(p, world) for p in copy.deepcopy((problem.x, problem.y)))
                settings["problem"] = replace(problem, x=x, y=y)


@contextmanager
def study_folder(plan: Plan, expansion: Expansion, out: Any, world: WorldGroup) -> Iterator[Path]:
    """The folder, locked, with the study's manifest in it."""
    folder = RunFolder(Path(world.gather(str(_place(plan, expansion, out)))[0]))
    try:
        if world.rank == 0:
            if not folder.is_unused() and not (folder.path / MANIFEST).exists():
                raise InputError(f"{folder.path} exists and is no study: choose another out=.")
            _require_extension(folder.path, expansion)
            folder.claim()
        if apart := hosts_apart(folder, world):
            raise InputError(
                f"Rank {apart[0]} does not see {folder.path}, and a study's ranks write there "
                "together: choose an out= on a shared file system."
            )
        if world.rank == 0:
            expansion.manifest.write(folder.path)
        yield folder.path
    finally:
        folder.release()


def _require_extension(folder: Path, expansion: Expansion) -> None:
    """A study may grow in its folder, but its tables may not lose a setting."""
    earlier = Manifest.read(folder).settings if (folder / MANIFEST).exists() else {}
    lost = earlier.keys() - expansion.settings.keys()
    if any(setting.job.has_user_code for setting in expansion.settings.values()):
        # A name has the code's digest, which may change with a release. It counts once trained.
        slugs = {name.rpartition("-")[0] for name in expansion.settings}
        waiting = {name for name in lost if RunFolder(setting_folder(folder, name)).is_unused()}
        lost -= {name for name in waiting if name.rpartition("-")[0] in slugs}
    if lost:
        raise InputError(
            f"{folder} holds a different study, whose run {min(lost)} has other settings, "
            "data or code than any of this one's: choose another out=."
        )


def _place(plan: Plan, expansion: Expansion, out: Any) -> Path:
    if out:
        return Path(str(out)).expanduser()
    name = f"{plan.name}-{digest_of(list(expansion.settings))}"
    if not any(setting.job.has_user_code for setting in expansion.settings.values()):
        return RUNS / name
    # Users edit their code between studies, so each gets a fresh folder, as their runs do.
    names = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
    return next(RUNS / each for each in names if not (RUNS / each).exists())


def _from_first_rank(player: Any, world: WorldGroup) -> Any:
    tensors = player.state_dict() if isinstance(player, nn.Module) else player
    world.broadcast([tensor.detach() for tensor in tensors.values()])
    return player
