"""One process's part of a run, assembled and ready to train."""

import math
import time
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from distsgda.comm.team import Team
from distsgda.comm.world import World
from distsgda.engine.choice import Choice, Workshop
from distsgda.engine.draws import Draws
from distsgda.engine.trial import Trial
from distsgda.measure.divergence import Divergence, DivergenceCheck
from distsgda.measure.extreme import extreme_shards
from distsgda.runs.recorder import Recorder
from distsgda.training.assessment import Assessor
from distsgda.training.census import Census
from distsgda.training.clock import Clock
from distsgda.training.experiment import Experiment
from distsgda.training.guarantees import Guarantees
from distsgda.training.identity import DIGESTS
from distsgda.training.pacing import Pacing, choose_pacing
from distsgda.training.placement import Home
from distsgda.training.pooling import pool_of
from distsgda.training.probe import Probe
from distsgda.training.process import return_freed_memory
from distsgda.training.progress import first_progress
from distsgda.training.recovery import Recovery
from distsgda.training.replicas import Replicas
from distsgda.training.resources import Turns, choose_turns
from distsgda.training.rounds import Rounds
from distsgda.training.summary import summary_of


class Run:
    """Building it writes nothing, so a refusal leaves the folder as it was."""

    def __init__(
        self,
        experiment: Experiment,
        identity: dict[str, Any],
        probe: Probe,
        world: World,
        home: Home,
    ) -> None:
        self.config, self.identity, self.world = experiment.config, identity, world
        self.folder, self.recovery = home.folder, Recovery(world, home, identity, probe)
        self.progress = first_progress(experiment, world, self.recovery.progress)
        self.first_round, self.startup_seconds = self.progress.round, 0.0
        torch.set_num_threads(self.progress.threads)
        self.backend = _backend(experiment, world)
        self.team = Team(world, experiment.layout, self.backend, self.config.allreduce == "native")
        self.experiment = _with_neighbours(experiment, self.team)
        self.recorder: Recorder | None = None
        self._build_training()
        self._build_measuring()
        return_freed_memory()

    def open(self, began: float) -> None:
        """Start the folder's files, or put them and the replicas back to the checkpoint."""
        self.rounds.spread(self.turns.lanes)
        self.startup_seconds = time.perf_counter() - began
        with self.world.sharing_errors():
            if self.world.rank in self.recovery.keepers:
                self._mark_folder()
        checkpoint = self.recovery.restore(self.replicas) if self.first_round else None
        if self.world.rank > 0:
            return
        header = ["replicate", "worker", "row", "replacement"]
        self.folder.write_table("neighbours.csv", header, self.census.neighbours())
        self.recorder = Recorder(self.folder.path, self.progress.columns, self.config.rounds)
        if checkpoint:
            self.recorder.restore(checkpoint.path, self.config.rounds)
        else:
            settings = {**self.identity, "rounds": self.config.rounds}
            self.recorder.start(
                {key: v for key, v in settings.items() if v is not None and key not in DIGESTS}
            )

    def close(self) -> None:
        self.rounds.crew.close()
        self.replicas.close()

    def save(self) -> None:
        self.progress.bytes_sent = self.rounds.bytes_sent
        logs = self.recorder.logs if self.recorder else {}
        self.recovery.save(self.replicas, vars(self.progress), logs)

    def write_summary(self, status: str, **more: Any) -> None:
        with self.world.sharing_errors():
            if self.world.rank == 0:
                self.folder.write_summary(self._summary(status) | more)

    def _summary(self, status: str) -> dict[str, Any]:
        return summary_of(self, status) | {"probe": self.recovery.probe}

    def _mark_folder(self) -> None:
        """The summary comes first, since it tells a later attempt whose folder this is."""
        mirror = {"round": 0, "mirror": True} if self.world.rank > 0 else {}
        self.folder.write_summary(self._summary("running") | mirror)
        self.folder.write_config(replace(self.config, out=None))

    def _build_training(self) -> None:
        experiment, progress, world = self.experiment, self.progress, self.world
        turns = choose_turns(experiment, progress.threads, len(world.local_ranks))
        turns = turns._replace(at_once=min(world.gather(turns.at_once)))
        self.replicas, self.choice = _replicas_and_engine(
            experiment, turns, world, self.folder.path, progress.engine
        )
        return_freed_memory()
        # The other engines may run the user's own code, which need not survive a fork.
        self.turns = turns if self.choice.is_stacked else turns._replace(lanes=1)
        self.clock = Clock()
        self.clock.seconds.update(progress.seconds)
        progress.engine, progress.seconds = self.choice.name, self.clock.seconds
        self.rounds = Rounds(experiment, self.replicas, self.choice, self.team, self.clock)
        self.rounds.bytes_sent = progress.bytes_sent

    def _build_measuring(self) -> None:
        experiment, engine = self.experiment, self.choice.name
        game = experiment.game
        limit, norm = game.problem.objective_limit, float(game.start.norm())
        self.divergence_check = DivergenceCheck(norm, limit, self.progress.pace)
        self.divergence: Divergence | None = None
        self.census = Census(experiment, self.world)
        self.assessor = Assessor(experiment, self.team, self.choice.is_stacked)
        names, samples = self.rounds.names + self.assessor.names, min(self.census.shards["sizes"])
        self.guarantees = Guarantees(experiment, samples, names + self.assessor.across)
        self.progress.columns = self.progress.columns or [*names, *self.guarantees.ceilings]
        lanes, swapping = self.turns.lanes, self.replicas.uses_disk
        pacing = choose_pacing(experiment, engine, lanes, swapping, self.census.rows)
        self.pacing = Pacing(**self.world.gather(asdict(pacing))[0])


def _with_neighbours(experiment: Experiment, team: Team) -> Experiment:
    """`perturb=extreme` searches for its replacements, which takes the model and the team."""
    config = experiment.config
    if config.perturb != "extreme" or not experiment.layout.paired:
        return experiment
    shards = extreme_shards(experiment.shards, experiment.game, team.total, config.seed)
    return replace(experiment, shards=shards)


def _replicas_and_engine(
    experiment: Experiment, turns: Turns, world: World, folder: Path, earlier: str
) -> tuple[Replicas, Choice]:
    """The trial needs several models for a moment, so it comes before the stacks."""
    config, step, shards = experiment.config, experiment.step, experiment.shards
    draws = Draws(config, step, shards, experiment.layout, range(turns.at_once))
    trial = Trial(step, shards.table, draws)
    return_freed_memory()
    replicas = Replicas(experiment, turns, folder, pool_of(experiment, world, turns.at_once))
    threads = torch.get_num_threads() if turns.lanes == 1 else 1
    in_a_row = math.ceil(len(replicas.batches) / turns.lanes)
    workshop = Workshop(config, trial, replicas.stacks, draws, world.gather, threads, in_a_row)
    return replicas, workshop.choose(config.engine, earlier)


def _backend(experiment: Experiment, world: World) -> str:
    """NCCL refuses two ranks on one GPU, so ranks that share one go through gloo."""
    device = experiment.game.device
    cards = world.gather(
        device.type == "cuda" and str(torch.cuda.get_device_properties(device).uuid)
    )
    return "nccl" if all(cards) and len(set(cards)) == len(cards) else "gloo"
