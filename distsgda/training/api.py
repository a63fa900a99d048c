"""`distsgda.train`, and a run from start to end: set up, find the folder, train, close it."""

import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

import torch

from distsgda.config.isolation import restoring_import_path
from distsgda.distributed.world import WorldGroup
from distsgda.engine.live import reading_ahead
from distsgda.errors import DistsgdaError, DivergedError, InputError, Interrupted
from distsgda.metrics.evaluator import AVERAGE
from distsgda.problems.functional import FunctionalProblem
from distsgda.problems.problem import Problem
from distsgda.runs.files import sync, writing
from distsgda.runs.folder import MODEL, RunFolder
from distsgda.runs.identity import LOCAL, settings_of
from distsgda.runs.models import players_of
from distsgda.runs.result import Result, load
from distsgda.training.build import build_trainer, describe, logged_metrics
from distsgda.training.callbacks import with_checked_callbacks
from distsgda.training.checkpointing import Checkpointer
from distsgda.training.console import RunConsole
from distsgda.training.global_state import repeatable, return_freed_memory, stop_requests
from distsgda.training.header import header_lines
from distsgda.training.logger import Logger
from distsgda.training.placement import place, stays_stopped
from distsgda.training.plan import usable_cores
from distsgda.training.setup import Setup, TrainingArguments, set_up
from distsgda.training.start_from import SourceRun, require_current, with_source
from distsgda.training.trainer import Trainer


def train(
    problem: Problem | Callable[..., Problem] | str | dict[str, Any] = "auc",
    *,
    progress: bool = True,
    **settings: Any,
) -> Result:
    """Train a minimax problem on many workers, beside a shadow run on neighbouring data.

    Each worker takes `local_steps` steps and then mixes with the others, `rounds` times. Under
    torchrun, call it on every rank.

    Args:
        problem: A `Problem`, a built-in one's name, or a function that builds one. The function
            gets `data` (facts about the data) and `workers` if it has such parameters.
        progress: Whether to print the plan, a progress bar and the closing table.
        **settings: The keys of the command line, such as `workers`, `topology`, `rounds`,
            `local_steps`, `batch_size`, `lr`, `replicates` and `out`. A section is a name or a
            dict, as in `schedule={"name": "decay", "alpha": 0.6}`. Besides names, `algorithm`
            takes an `Algorithm`, `topology` a networkx graph, `optimizer` and `optimizer_dual` a
            class of torch.optim or a `partial` of one, and `schedule` a function
            `(round, step) -> factor`. `data`, `validation_data` and `test_data` take tensors,
            arrays, DataFrames or a `Dataset`. `shards` gives each worker's data ready-made, and
            `neighbours` their counterparts in S′. `callbacks` are functions that get an
            `EvaluatedRound`, and `start_from` is a `Result` or a folder to go on from.

    Returns:
        The trained players, the metrics of every round, and the run's folder.

    Raises:
        InputError: Before training, for a setting or an object that cannot be used.
        DivergedError: If a model blows up, or its objective is not finite.
        Interrupted: On Ctrl-C or SIGTERM, once the run is saved.

    Example:
        >>> result = distsgda.train("auc", workers=4, topology="ring", rounds=20, progress=False)
        >>> bool(result.metrics["auc/test"].iloc[-1] > 0.8)
        True
    """
    with torch.inference_mode(False), restoring_import_path():
        result = run_training(arguments_of({"problem": problem, **settings}), progress)
    assert result is not None
    return result


def arguments_of(keywords: Mapping[str, Any]) -> TrainingArguments:
    """The keywords of `train`, sorted and checked."""
    require_current(keywords.get("start_from"))
    return with_checked_callbacks(TrainingArguments.from_keywords(keywords))


def run_training(
    arguments: TrainingArguments, progress: bool = True, alone: bool = False, returns: bool = True
) -> Result | None:
    """Train on every rank that torchrun started or, with `alone`, on this one by itself.

    Without `returns`, the model and the tables are not read back into memory.
    """
    began = time.perf_counter()
    with ExitStack() as cleanup:
        cleanup.enter_context(repeatable(arguments.config.device))
        world = cleanup.enter_context(closing(WorldGroup(arguments.config.timeout, alone)))
        console = RunConsole(shown=progress and world.rank == 0)
        with world.sharing_errors():
            arguments = with_checked_callbacks(arguments)
            setup, source = _set_up_alike(arguments, world)
            config, (trial, probe) = setup.config, setup.try_out()
            # A script may well hold values of its own rank, so rank 0's code stands for all.
            notes = world.gather({"identity": setup.identity, "probe": probe})[0]
            placement = place(replace(arguments, config=config), notes, world, cleanup)
            folder, functional = placement.folder, setup.step.functional
            if placement.finished:
                console.say("This run has already finished.")
                return _conclude(folder, functional.problem, world, console, returns)

            checkpointer = Checkpointer(config, world, folder.path, placement.apart, notes)
            state, first_round = checkpointer.state, checkpointer.state.round
            if not stays_stopped(state.stopped_before, arguments, world):
                state.stopped_before = state.best_round = 0
            origins = source.origins if source else None
            trainer = build_trainer(
                setup, trial, world, state, folder.path, arguments.callbacks, origins
            )
            cleanup.callback(trainer.close)
            if source:
                source.require_same_neighbours(trainer.replacements.table())
            del trial  # It holds several models.
            return_freed_memory()
            world.start_training()
            stop = cleanup.enter_context(stop_requests())
            trainer.lanes.start()
            cores = config.threads or usable_cores() // len(world.local_ranks)
            cleanup.enter_context(reading_ahead(setup.shards, world, cores))

            smallest = min(trainer.replacements.shards["sizes"])
            columns, bounds = logged_metrics(setup, trainer.evaluator, smallest)
            state.columns = state.columns or columns
            trainer.callbacks.check([*columns, *trainer.evaluator.across])
            about = describe(setup, trainer) | notes
            about |= {"stage": source.stage} if source else {}
            about["startup_seconds"] = time.perf_counter() - began
            logger = Logger(config, world, folder, console, state, trainer.evaluator, bounds, about)
            logger.claim(checkpointer.keepers)
            checkpoint = checkpointer.restore(trainer.replicas)
            if source and not first_round:
                source.load_into(trainer.replicas)
            if state.stopped_before:
                trainer.end_here(logger)
            keeps_intervals = trainer.intervals.has_all_intervals(first_round)
            logger.open(
                checkpoint.path if checkpoint else None,
                keeps_intervals,
                trainer.replacements.table(),
            )

        lines = header_lines(
            setup, about, bounds.description(), trainer.engine.reason, arguments.callbacks
        )
        if checkpointer.damaged:
            lines["damaged"] = (
                f"skipped {', '.join(checkpointer.damaged)}: the checksums do not match"
            )
        if source:
            lines["start"] = source.description
        if first_round:
            lines["resuming"] = f"from the checkpoint at round {first_round:,}"
        console.show(lines | {"folder": str(folder.path)})
        with console.following(first_round, config.rounds):
            status = trainer.train(logger, checkpointer, lambda: stop.is_set() or console.is_closed)
        if status != "diverged" and config.checkpoints:
            checkpointer.save(trainer.replicas, logger.logs)
        _close_folder(trainer, logger, functional, status, state.round - first_round)
        # A signal counts in the last block too, or a loop over short runs could not be stopped.
        if any(world.gather(stop.is_set())) or status != "finished":
            raise _ending(arguments, logger, status)
        return _conclude(folder, functional.problem, world, console, returns)


def _set_up_alike(
    arguments: TrainingArguments, world: WorldGroup
) -> tuple[Setup, SourceRun | None]:
    """`set_up`, which is refused unless all ranks have the same settings and data."""

    def require_equal(values: dict[str, Any]) -> None:
        first, *others = world.gather(values)
        for rank, theirs in enumerate(others, start=1):
            for key in (key for key in first | theirs if first.get(key) != theirs.get(key)):
                raise InputError(
                    f"Ranks 0 and {rank} differ in {key} ({first.get(key)} and {theirs.get(key)}): "
                    "start every rank with the same settings and the same files."
                )

    settings = settings_of(arguments.config)
    settings["start_from"] = settings["start_from"] is not None  # Only rank 0 reads the folder.
    require_equal({key: value for key, value in settings.items() if key not in {*LOCAL, "lr"}})
    setup, source = with_source(set_up(arguments, world), world)
    require_equal({key: setup.identity.get(key) for key in ("data", "graph", "lr")})
    return setup, source


def _close_folder(
    trainer: Trainer, logger: Logger, functional: FunctionalProblem, status: str, rounds: int
) -> None:
    """Write the model, and last the summary, so that a kill before it leaves a run that resumes."""
    world, groups, folder = trainer.world, trainer.replicas.groups, logger.folder
    with world.sharing_errors():
        by_rank = world.gather([vars(groups.mixing), vars(groups.measuring)])
        traffic = {"rounds": rounds} | {
            own[0]["purpose"]: {
                unit: sum(each[unit] for each in own) for unit in ("bytes", "messages")
            }
            for own in zip(*by_rank, strict=True)
        }
        replicas = trainer.replicas
        draws = [replicas.stacks[0].draws.clone() for _ in replicas.load_each()]
        replacements = trainer.replacements.counts(torch.cat(draws).numpy())
        is_first = not world.gather((folder.path / MODEL).exists())[0]
        if status == "finished" or (is_first and logger.divergence and logger.divergence.has_model):
            averages = trainer.worker_averages()
            if world.rank == 0:
                tensors = functional.named(averages[""][0][0])
                for mean in averages.get(AVERAGE, [])[:1]:
                    views = functional.trained.views(mean[0].to(functional.dtype))
                    tensors |= {f"average.{name}": view for name, view in views.items()}
                folder.write_model(tensors, trainer.state.round)
                for log in logger.logs.values():
                    with writing(log):
                        sync(log)
    logger.write_summary(status, replacements=replacements, traffic=traffic)


def _ending(arguments: TrainingArguments, logger: Logger, status: str) -> DistsgdaError:
    """The error of a run that diverged or was stopped."""
    config, round, path = arguments.config, logger.state.round, logger.folder.path
    if status == "finished":
        message = f"Stopped just as the run finished. Its result is in {path}."
    elif not config.checkpoints:
        message = f"Stopped after round {round}, unsaved because checkpoints=false."
    elif (arguments.has_user_code or arguments.callbacks) and not config.out:
        message = f"Saved and stopped after round {round}. To continue, add out={path}."
    else:
        message = f"Saved and stopped after round {round}. The same command continues {path}."
    error: DistsgdaError = Interrupted(message)
    if logger.divergence:
        error = DivergedError(f"{logger.divergence.message} The metrics up to there are in {path}.")
    error.on_every_rank = True
    return error


def _conclude(
    folder: RunFolder, problem: Problem, world: WorldGroup, console: RunConsole, returns: bool
) -> Result | None:
    """Show the closing table, and give every rank the result: only rank 0 is sure to see it."""
    summary = world.gather(folder.summary() if world.rank == 0 else None)[0]
    console.conclude(summary, folder.path)
    if not returns:
        return None
    stored = load(folder.path) if world.rank == 0 else None
    tensors = world.from_first_rank(stored.tensors if stored else {})
    tables = world.bytes_from_first_rank(stored.tables if stored else {})
    return Result(
        folder.path.absolute(), summary, tensors, summary["round"], tables, players_of(problem)
    )
