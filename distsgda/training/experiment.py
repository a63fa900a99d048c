"""Turn a job into one process's share of an experiment. Bad input is refused here."""

import os
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import torch

from distsgda import algorithms, data, randomness, topology
from distsgda.comm.world import World
from distsgda.config import Config
from distsgda.config.building import Builder, builder_for
from distsgda.data import Shards
from distsgda.engine.step import LocalStep
from distsgda.errors import InputError
from distsgda.layout import Layout, choose_layout
from distsgda.problems import catalogue
from distsgda.problems.game import Game
from distsgda.problems.problem import Problem
from distsgda.problems.rates import default_lr
from distsgda.runs.checkpoints import stored_run
from distsgda.runs.folder import RunFolder
from distsgda.seeding import run_generators, seed_globals
from distsgda.training.job import Job

NETWORK_SIZE = 20_000
"""Models with more entries keep no running average unless it is asked for."""


@dataclass(frozen=True)
class DataNotes:
    """What is kept of the data as a whole once it has been dealt."""

    description: str
    fingerprint: str
    preprocessing: dict[str, object]
    private: bool
    fresh_samples: bool
    """Whether the problem drew the rows itself."""


@dataclass(frozen=True)
class Experiment:
    config: Config
    """With `workers` and `average` resolved."""
    layout: Layout
    network: topology.Network
    data: DataNotes
    shards: Shards
    game: Game
    step: LocalStep
    lr_source: str
    """Where `lr` came from: `given`, `data` or `folder`."""


def build_experiment(job: Job, world: World) -> Experiment:
    config, normalize = _with_stored_settings(job.config, world)
    lr_source = "given" if job.config.lr is not None else "data" if config.lr is None else "folder"
    device = _device(config)
    on_cpu = device.type == "cpu"
    layout = choose_layout(
        _workers(config, job), config.shadow, on_cpu, world.hosts, world.rank, world.launched
    )
    config = replace(config, workers=layout.workers)
    network = topology.build(config.topology, layout.workers, config.participation, config.seed)
    # Users' builders initialise their modules from the global generators.
    seed_globals(int(randomness.keys(config.seed, randomness.Stream.START)[0]))
    reading = replace(config, data=replace(config.data, normalize=normalize))
    with run_generators():
        rule = job.algorithm or builder_for("algorithm", config.algorithm, algorithms.BUILT_IN)()
        _check_switches(config, network, rule)
        problem, source = _problem_and_data(job, reading, layout, world)
    if config.lr is None:
        config = replace(config, lr=default_lr(config, source.facts))
    game = Game(problem, getattr(torch, config.dtype), device)
    take_from_first_rank([game.start, game.start_buffers, *game.frozen.values()], world)
    if config.average is None:
        is_network = game.trained.size > NETWORK_SIZE or not isinstance(problem.x, dict)
        config = replace(config, average=not is_network)
    return Experiment(
        config,
        layout,
        network,
        DataNotes(
            source.description,
            source.fingerprint,
            source.preprocessing | {"facts": asdict(source.facts)},
            source.private,
            callable(source.train),
        ),
        _on_device(data.deal(source, config, layout.held), device),
        game,
        LocalStep(game, rule, bool(config.average), config.correction == "tracking"),
        lr_source,
    )


def _with_stored_settings(config: Config, world: World) -> tuple[Config, str | None]:
    """Unset settings taken from the run in `out`, and the `data.normalize` to read the data with.

    What a run chooses for an unset setting may change between releases, and a stored run must not.
    """
    own = stored_run(RunFolder(Path(config.out).expanduser())) if config.out else None
    chosen = own and [own["identity"], own.get("preprocessing", {}).get("normalize")]
    found = next(filter(None, world.gather(chosen)), None)
    if found is None:
        return config, config.data.normalize
    identity, normalize = found
    unset = [key for key in ("workers", "lr", "average") if getattr(config, key) is None]
    config = replace(config, **{key: identity.get(key) for key in unset})
    given = config.data.normalize or identity.get("data.normalize")
    return replace(config, data=replace(config.data, normalize=given)), given or normalize


def _workers(config: Config, job: Job) -> int | None:
    return (
        config.workers
        or data.count_workers(config, job.supplied)
        or topology.count_workers(config.topology)
    )


def _problem_and_data(
    job: Job, config: Config, layout: Layout, world: World
) -> tuple[Problem, data.Source]:
    """A problem is built from facts about the data, unless it makes the data itself."""
    given = job.problem
    if isinstance(given, Problem):
        build = Builder(lambda: given)
    else:
        build = (
            Builder(given) if given else builder_for("problem", config.problem, catalogue.BUILT_IN)
        )

    def built(**facts: object) -> Problem:
        problem = build(workers=layout.workers, **facts)
        if not isinstance(problem, Problem):
            raise InputError(
                f"The problem's builder returned {type(problem).__name__}, not a distsgda.Problem."
            )
        return problem

    early = None if build.wants("data") else built()
    supplied = replace(job.supplied, draw=early.draw if early else None)
    source = data.load(config, supplied, layout.held, world.gather)
    return early or built(data=source.facts), source


def take_from_first_rank(tensors: list[torch.Tensor], world: World) -> None:
    """Overwrite a model's tensors with rank 0's."""
    sizes = world.gather([tensor.nbytes for tensor in tensors])
    if any(size != sizes[0] for size in sizes):
        raise InputError("The ranks built models of different sizes: give them the same settings.")
    for tensor in tensors:
        if tensor.numel():
            sent = tensor.contiguous()
            world.everyone.broadcast(world.traffic, sent.view(-1).view(torch.uint8))
            tensor.copy_(sent)


def _check_switches(config: Config, network: topology.Network, rule: object) -> None:
    if not isinstance(rule, algorithms.Algorithm):
        raise InputError(f"The algorithm is a {type(rule).__name__}, not a distsgda.Algorithm.")
    tracking, topk = config.correction == "tracking", config.compression.name == "topk"
    if tracking and not rule.allows_tracking:
        raise InputError(
            f"correction=tracking cannot go with algorithm={config.algorithm['name']}: it needs "
            "steps in proportion to the gradient, which this rule rescales. Drop one."
        )
    if topk and not network.is_static:
        raise InputError(
            "compression=topk needs the same neighbours in every round, who follow each other's "
            "public copies: use a fixed topology with participation=1, or compression=bfloat16."
        )
    if topk and tracking:
        raise InputError(
            "compression=topk cannot go with correction=tracking, which needs this round's "
            "directions and not a delayed copy of them: use compression=bfloat16."
        )


def _device(config: Config) -> torch.device:
    device = torch.device(config.device)
    if device.type == "cpu":
        return device
    count = torch.cuda.device_count()
    if (device.index or 0) >= count:
        raise InputError(f"device={config.device}, but torch sees {count} GPUs: use device=cpu.")
    if device.index is None:
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % count)
    torch.cuda.set_device(device)
    return device


def _on_device(shards: Shards, device: torch.device) -> Shards:
    table, test = shards.table.to(device), shards.test
    test = test and replace(test, table=test.table.to(device))
    return replace(shards, table=table, train=replace(shards.train, table=table), test=test)
