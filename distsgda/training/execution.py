"""A job from start to end: check it, find its folder, train, and close the folder."""

import time
from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from distsgda.comm.world import World
from distsgda.errors import DistsgdaError, DivergedError, InputError, Interrupted
from distsgda.runs.files import sync, writing
from distsgda.runs.folder import MODEL, RunFolder
from distsgda.runs.result import Result, load, modules_of
from distsgda.training.display import Display
from distsgda.training.experiment import Experiment, build_experiment
from distsgda.training.identity import LOCAL, identity_of, settings_of
from distsgda.training.job import Job
from distsgda.training.loop import train_rounds, worker_averages
from distsgda.training.placement import place
from distsgda.training.probe import take_probe
from distsgda.training.process import repeatable, stop_requests
from distsgda.training.resources import replicates_that_fit
from distsgda.training.run import Run
from distsgda.training.staleness import why_stale
from distsgda.training.summary import plan_lines


def execute(job: Job, progress: bool = True, alone: bool = False) -> Result:
    """Run a job on every rank that torchrun started or, with `alone`, on this one by itself."""
    began = time.perf_counter()
    with ExitStack() as cleanup:
        cleanup.enter_context(repeatable(job.config.device))
        world = cleanup.enter_context(closing(World(job.config.timeout, alone)))
        display = Display(shown=progress and world.rank == 0)
        with world.sharing_errors():
            experiment, identity = _agreed_experiment(job, world)
            replicates_that_fit(experiment, len(world.local_ranks))
            probe = world.gather(take_probe(experiment))[0]
            is_stale = partial(
                why_stale, replace(job, config=experiment.config), probe, world=world
            )
            home = place(experiment.config, identity, is_stale, world, cleanup)
            if home.finished:
                display.say("This run has already finished.")
                return _result(experiment, world, home.folder, display)
            run = Run(experiment, identity, probe, world, home)
            cleanup.callback(run.close)
            world.start_training()
            stop = cleanup.enter_context(stop_requests())
            run.open(began)
        display.plan(plan_lines(run))
        with display.following(run.progress.round, job.config.rounds):
            status = train_rounds(run, display, stop)
        _close(run, status)
        # A signal counts in the last block too, or a loop over short runs could not be stopped.
        if any(world.gather(stop.is_set())) or status != "finished":
            raise _ending(run, status)
        return _result(experiment, world, home.folder, display)


def _agreed_experiment(job: Job, world: World) -> tuple[Experiment, dict[str, Any]]:
    unsettled = {*LOCAL, "lr"}
    _require_equal(world, {k: v for k, v in settings_of(job.config).items() if k not in unsettled})
    experiment = build_experiment(job, world)
    identity = identity_of(job, experiment)
    # A script may well hold values of its own rank, so rank 0's code stands for all.
    _require_equal(world, {key: identity.get(key) for key in ("data", "graph", "lr")})
    return experiment, world.gather(identity)[0]


def _require_equal(world: World, values: dict[str, Any]) -> None:
    first, *others = world.gather(values)
    for rank, theirs in enumerate(others, start=1):
        for key in first | theirs:
            if first.get(key) != theirs.get(key):
                raise InputError(
                    f"Ranks 0 and {rank} differ in {key} ({first.get(key)} and {theirs.get(key)}): "
                    "start every rank with the same settings and the same files."
                )


def _close(run: Run, status: str) -> None:
    """The summary comes last, so that a kill before it leaves a run that resumes."""
    if status != "diverged" and run.config.checkpoints:
        run.save()
    with run.world.sharing_errors():
        traffic = run.world.gather([vars(run.team.mixing), vars(run.team.measuring)])
        replacements = run.census.replacements(run.replicas)
        is_first_model = not run.world.gather((run.folder.path / MODEL).exists())[0]
        if status == "finished" or (run.divergence and run.divergence.has_model and is_first_model):
            _write_result(run)
    why = {"divergence": run.divergence.message} if run.divergence else {}
    run.write_summary(
        status, replacements=replacements, traffic=_total_traffic(run, traffic), **why
    )


def _write_result(run: Run) -> None:
    game, averages = run.experiment.game, worker_averages(run)
    if run.recorder is None:
        return
    tensors = game.named(averages[""][0][0])
    for mean in averages.get("average/", [])[:1]:
        views = game.trained.views(mean[0].to(game.dtype))
        tensors |= {f"average.{name}": view for name, view in views.items()}
    run.folder.write_model(tensors, run.progress.round)
    for log in run.recorder.logs.values():
        with writing(log):
            sync(log)


def _ending(run: Run, status: str) -> DistsgdaError:
    round, path = run.progress.round, run.folder.path
    error: DistsgdaError
    if run.divergence:
        error = DivergedError(f"{run.divergence.message} The metrics up to there are in {path}.")
    elif status == "finished":
        error = Interrupted(f"Stopped just as the run finished. Its result is in {path}.")
    elif not run.config.checkpoints:
        error = Interrupted(f"Stopped after round {round}, unsaved because checkpoints=false.")
    elif "code" in run.identity and not run.config.out:
        error = Interrupted(f"Saved and stopped after round {round}. To continue, add out={path}.")
    else:
        error = Interrupted(
            f"Saved and stopped after round {round}. The same command continues {path}."
        )
    error.on_every_rank = True
    return error


def _total_traffic(run: Run, by_rank: list[list[dict[str, Any]]]) -> dict[str, Any]:
    """What really crossed between processes, since this attempt began."""
    return {"rounds": run.progress.round - run.first_round} | {
        purposes[0]["purpose"]: {
            unit: sum(p[unit] for p in purposes) for unit in ("bytes", "messages")
        }
        for purposes in zip(*by_rank, strict=True)
    }


def _result(experiment: Experiment, world: World, folder: RunFolder, display: Display) -> Result:
    """The same result on every rank, though only rank 0 is sure to see the folder."""
    stored = load(folder.path) if world.rank == 0 else None
    tensors = _from_first_rank(stored.tensors if stored else {}, world)
    own = {} if stored is None or world.size == 1 else stored.tables
    sent = {
        name: torch.frombuffer(bytearray(text), dtype=torch.uint8) for name, text in own.items()
    }
    received = {name: t.numpy().tobytes() for name, t in _from_first_rank(sent, world).items()}
    summary = world.gather(stored and stored.summary)[0]
    display.conclude(summary, folder.path)
    tables, modules = stored.tables if stored else received, modules_of(experiment.game.problem)
    return Result(folder.path.absolute(), summary, tensors, summary["round"], tables, modules)


def _from_first_rank(own: Mapping[str, Tensor], world: World) -> dict[str, Tensor]:
    shapes = {name: [str(t.dtype).removeprefix("torch."), t.shape] for name, t in own.items()}
    tensors = dict(own)
    for name, (dtype, shape) in world.gather(shapes)[0].items():
        tensor = tensors.setdefault(name, torch.empty(shape, dtype=getattr(torch, dtype)))
        world.everyone.broadcast(world.traffic, tensor)
    return tensors
