"""Tell whether today's code still gives the numbers of the run in a folder."""

import tempfile
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from distsgda.comm.world import World
from distsgda.config.schema import ReplicatesConfig
from distsgda.runs.checkpoints import Checkpoints, stored_run
from distsgda.runs.folder import RunFolder, parse_table
from distsgda.runs.tables import METRICS
from distsgda.training.experiment import build_experiment, take_from_first_rank
from distsgda.training.job import Job
from distsgda.training.placement import Home
from distsgda.training.probe import Probe, changed_entry
from distsgda.training.run import Run

REPLAYED_ROUNDS = 3
REPLAYED = ("distance_from_start", "consensus")
TOLERANCES = {"float32": (1e-2, 1e-4), "float64": (1e-6, 1e-9)}
"""For replayed rounds, and for the evaluation of a stored model."""


def why_stale(job: Job, probe: Probe, folder: RunFolder, world: World) -> str | None:
    """What today's code computes differently, if anything. Every rank calls it."""
    stored = stored_run(folder)
    found = next(filter(None, world.gather(stored and {"probe": stored.get("probe")})), None)
    if found and found["probe"]:
        entry = changed_entry(found["probe"], probe)
        return entry and f"today's gives other numbers for its {entry}"
    return found and _replayed(job, folder, world)


def _replayed(job: Job, folder: RunFolder, world: World) -> str | None:
    """A folder of release 0.1 has no probe, so replicate 0's first rounds are trained again."""
    found = next(filter(None, world.gather(_stored_figures(folder))), None)
    if found is None:
        return None
    first, last = found
    once = replace(job.config, replicates=ReplicatesConfig(), rounds=len(first), engine="auto")
    once.risks = "auto" if once.risks == "estimate" else once.risks
    experiment = build_experiment(replace(job, config=once), world)
    game, (loose, tight) = experiment.game, TOLERANCES[once.dtype]
    with (
        tempfile.TemporaryDirectory() as unused,
        closing(Run(experiment, {}, {}, world, Home(RunFolder(Path(unused))))) as run,
    ):
        series = run.rounds.advance(range(1, len(first) + 1))
        pairs = [
            (f"{name} in round {place + 1}", row[name], series[name][place, 0], loose, 1e-3)
            for place, row in enumerate(first if world.rank == 0 else ())
            for name in REPLAYED
        ]
        if world.gather(bool(last) and folder.has_result(int(last["round"])))[0]:
            model = game.start_model()
            if world.rank == 0:
                tensors = folder.model()[0]
                parts = [(p, [tensors[k] for k in p.spans]) for p in (game.trained, game.buffers)]
                model = torch.cat([p.pack(own, game.dtype, game.device) for p, own in parts])
            take_from_first_rank([model], world)
            figures = run.assessor.at({"": [model[None]]}, once.rounds, False).figures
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
