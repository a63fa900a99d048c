"""Builds the trainer and its logger from a `Setup`, and gives each part what it needs."""

import math
import platform
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch

from distsgda.config import Config
from distsgda.distributed.chunks import Chunks
from distsgda.distributed.communicators import AllReduceCommunicator, Communicator, communicator_for
from distsgda.distributed.compression import codec_for, row_bytes
from distsgda.distributed.layout import Layout
from distsgda.distributed.shadow_group import ProcessGroups, choose_backend
from distsgda.distributed.shared_memory import SharedChunks, SharedModels, share_models
from distsgda.distributed.world import WorldGroup
from distsgda.engine.hook_runner import HookRunner, needs_whole_models
from distsgda.engine.selection import EngineSelector
from distsgda.engine.stack import Stack
from distsgda.engine.trial import Trial
from distsgda.metrics.bounds import RunBounds
from distsgda.metrics.divergence import DivergenceCheck
from distsgda.metrics.evaluator import Evaluator
from distsgda.metrics.extreme import extreme_shards
from distsgda.metrics.replacements import Replacements
from distsgda.metrics.stability import StabilityMeter, round_metrics
from distsgda.runs.models import packing_of
from distsgda.training.callbacks import Callback, CallbackRunner
from distsgda.training.checkpointing import TrainerState
from distsgda.training.global_state import return_freed_memory
from distsgda.training.logger import Timer
from distsgda.training.plan import Intervals
from distsgda.training.replicas import Replicas
from distsgda.training.setup import Setup
from distsgda.training.trainer import Trainer


def build_trainer(
    setup: Setup,
    trial: Trial,
    world: WorldGroup,
    state: TrainerState,
    folder: Path,
    callbacks: Sequence[Callback] = (),
    origins: torch.Tensor | None = None,
) -> Trainer:
    """A trainer that goes on from `state`, with its replicas at the start. It writes nothing."""
    config, layout, step, costs = setup.config, setup.layout, setup.step, setup.costs
    functional, timer = step.functional, Timer(state.seconds)
    if (state.replicas_held, state.device) != (layout.most_replicas, functional.device.type):
        state.engine, state.threads = "auto", costs.threads()
    # Twins must round alike, so the ranks of a host take the thread count of its first.
    state.threads = world.gather(config.threads or state.threads)[world.hosts[world.rank]]
    torch.set_num_threads(state.threads)
    split = costs.split(state.threads)
    split = split._replace(at_once=min(world.gather(split.at_once)))

    backend = choose_backend(world, functional.device)
    groups = ProcessGroups(world, layout, backend, native=config.allreduce == "native")
    if config.perturb == "extreme" and layout.paired:
        shards = extreme_shards(setup.shards, functional, groups.total, config.seed)
        setup = replace(setup, shards=shards)

    return_freed_memory()  # That of the trial, before the stacks take theirs.
    shared = _shared_models(setup, world, split.at_once)
    shape = split.at_once, len(layout.held), step.message_width
    messages = shared.own if shared else (functional.start.new_empty(shape) for _ in layout.sides)
    stacks = [Stack(step.slots, message) for message in messages]
    replicas = Replicas(stacks, config.replicates.count, split, setup.draws, groups, folder)

    repays = partial(costs.repays_compiling, in_a_row=math.ceil(len(replicas.ranges) / split.lanes))
    threads, draws = state.threads if split.lanes == 1 else 1, replicas.draws[replicas.ranges[0]]
    selector = EngineSelector(trial, stacks, draws, world, threads, repays)
    engine = selector.select(config.engine, earlier=state.engine)
    state.engine, state.replicas_held = engine.name, layout.most_replicas
    state.device = functional.device.type
    # The other engines may run the user's own code, which need not survive a fork.
    lanes = split.lanes if engine.is_stacked else 1

    like = stacks[0].message
    all_reduce = AllReduceCommunicator(layout.workers, groups.side, groups.mixing, like)
    communicators = partial(communicator_for, setup.network, groups, like)
    communicator, chunks, stability = _mixing(setup, world, groups, stacks, shared, timer)
    if origins is not None:
        stability.origin = origins[: split.at_once].to(functional.device, copy=True)
    replacements = Replacements(setup.shards, layout, config.replicates.seeds, world)
    intervals = costs.intervals(engine.name, lanes, replicas.uses_disk, replacements.row_count)
    runner = CallbackRunner(callbacks, config, functional, replicas, world, state, folder)
    if runner.stops_early and not config.eval_every:
        # The usual default grows with `rounds`, which would then change what `patience` means.
        rows = max(replacements.shards["sizes"])
        intervals = replace(intervals, eval_every=_rounds_per_epoch(config, rows))
    start_norm, limit = float(functional.start.norm()), functional.problem.objective_limit
    return Trainer(
        replicas=replicas,
        hooks=HookRunner(draws.config, step, stacks, layout.held, communicators, all_reduce),
        engine=engine,
        communicator=communicator,
        chunks=chunks,
        stability=stability,
        evaluator=Evaluator(
            config, functional, setup.shards, setup.source, groups, engine.is_stacked
        ),
        replacements=replacements,
        divergence=DivergenceCheck(start_norm, limit, state.pace),
        callbacks=runner,
        intervals=Intervals(**world.gather(asdict(intervals))[0]),
        world=world,
        state=state,
        timer=timer,
        local_steps=config.local_steps,
        lane_count=lanes,
        origins=origins,
    )


def logged_metrics(
    setup: Setup, evaluator: Evaluator, samples: int | None = None
) -> tuple[list[str], RunBounds]:
    """The columns of `metrics.csv`, and the bounds among them, with shards of `samples` or more."""
    names = [*round_metrics(setup.step.functional, setup.layout), "bytes_sent", *evaluator.names]
    bounds = RunBounds(setup.config, setup.coverage(samples), names + evaluator.across)
    return [*names, *bounds.ceilings], bounds


def describe(setup: Setup, trainer: Trainer) -> dict[str, Any]:
    """The entries of `summary.json` that say what the run is, and how it is laid out."""
    config, layout, replicas = setup.config, setup.layout, trainer.replicas
    graph = setup.network.graph
    return {
        "lambda": setup.network.spectral,
        **({"graph": {"description": graph.description, "nodes": graph.nodes}} if graph else {}),
        "layout": {
            **{key: value for key, value in asdict(layout).items() if key != "rank"},
            "hosts": len(set(trainer.world.hosts)),
            "replicates": config.replicates.count,
            "replicates_at_once": replicas.at_once,
            "lanes": trainer.lanes.processes,
            "backend": replicas.groups.backend if layout.processes > 1 else None,
            "shared_memory": isinstance(trainer.chunks, SharedChunks),
            "device": config.device,
            "engine": trainer.engine.name,
            "threads": trainer.state.threads,
        },
        "eval_every": trainer.intervals.eval_every,
        "parameters": setup.step.functional.trained.size,
        "packing": packing_of(setup.step.functional),
        "model_bytes": row_bytes(replicas.stacks[0].message, codec_for(config.compression)),
        "shards": trainer.replacements.shards,
        "preprocessing": setup.source.preprocessing,
        "versions": {
            "distsgda": version("distsgda"),
            "python": platform.python_version(),
            "torch": torch.__version__,
            "numpy": np.__version__,
        },
    }


def _rounds_per_epoch(config: Config, rows: int) -> int:
    batch_size = rows if config.batch_size == "full" else int(config.batch_size)
    return math.ceil(rows / (batch_size * config.local_steps))


def _shared_models(setup: Setup, world: WorldGroup, replicates: int) -> SharedModels | None:
    config, step = setup.config, setup.step
    allowed = (
        config.shared_memory
        # These ask for messages, or act on whole models.
        and (config.allreduce, config.compression.name) == ("auto", "none")
        and not needs_whole_models(step.hooks)
        # A rank with data of its own shows its model to its neighbours alone.
        and not setup.source.private
    )
    row = step.functional.start.new_empty(()).expand(step.message_width)
    return share_models(world, setup.layout, replicates, row, allowed)


def _mixing(
    setup: Setup,
    world: WorldGroup,
    groups: ProcessGroups,
    stacks: list[Stack],
    shared: SharedModels | None,
    timer: Timer,
) -> tuple[Communicator, Chunks, StabilityMeter]:
    """The parts that end a round."""
    config, layout, hooks, mixers = setup.config, setup.layout, setup.step.hooks, groups
    if shared:  # This rank then mixes and measures all workers, as a single process would.
        single = Layout(layout.workers, 1, "inline" if layout.paired else "off")
        mixers = ProcessGroups(WorldGroup(config.timeout, alone=True), single)
    communicator = Communicator()
    if all(hook.sends_models for hook in hooks):
        codec = codec_for(config.compression)
        communicator = communicator_for(setup.network, mixers, stacks[0].message, codec)
    whole = needs_whole_models(hooks)
    equal, sides = communicator.makes_equal and not whole, [[stack.message] for stack in stacks]
    chunks = (
        SharedChunks(shared, equal, world, groups)
        if shared
        else Chunks(sides, layout.most_held, equal, whole, sent=layout.processes > 1)
    )
    return communicator, chunks, StabilityMeter(setup.step.functional, mixers, chunks, timer.lap)
