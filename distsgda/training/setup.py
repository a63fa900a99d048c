"""From the arguments of `train` to a run's problem, rule, data and graph, checked and built."""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, is_dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from distsgda import algorithms, data, randomness, topology
from distsgda.algorithms import Algorithm
from distsgda.algorithms.hooks import EndRound, RoundHook, RunningAverage, Tracking
from distsgda.algorithms.optimizers import Clipping, Optimizers
from distsgda.algorithms.schedule import Schedule, check_schedule, rates
from distsgda.config import Config, from_keywords
from distsgda.config.building import Builder, builder_for
from distsgda.config.optimizers import KEYS, Factory, as_settings, factories
from distsgda.config.schema import FROM_PYTHON
from distsgda.config.values import is_plain
from distsgda.data import Shards, Supplied
from distsgda.distributed.compression import ErrorFeedback, TopK, codec_for
from distsgda.distributed.layout import Layout, choose_layout
from distsgda.distributed.shadow_group import gather_gpus
from distsgda.distributed.world import WorldGroup
from distsgda.engine.draws import Draws
from distsgda.engine.kernel_cache import cache_folder
from distsgda.engine.probe import Probe, has_keyed_draws, take_probe
from distsgda.engine.step import LocalStep
from distsgda.engine.trial import Trial
from distsgda.errors import InputError
from distsgda.metrics.bounds import Coverage, coverage_of
from distsgda.problems import catalogue
from distsgda.problems.fingerprint import fingerprint
from distsgda.problems.functional import FunctionalProblem
from distsgda.problems.problem import Problem
from distsgda.runs.checkpoints import stored_run
from distsgda.runs.folder import RunFolder
from distsgda.runs.identity import INCIDENTAL, settings_of
from distsgda.runs.result import Result
from distsgda.seeding import run_generators, seed_globals
from distsgda.training.plan import CostModel

SUPPLIED = ("test_data", "validation_data", "shards", "neighbours")
NETWORK_SIZE = 20_000
"""Models with more entries keep no running average unless it is asked for."""


@dataclass(frozen=True)
class TrainingArguments:
    """What a user asks for: settings, and the objects that cannot be written as settings."""

    config: Config
    problem: Problem | Callable[..., Problem] | None = None
    algorithm: Algorithm | None = None
    supplied: Supplied = field(default_factory=Supplied)
    callbacks: Sequence[Callable[..., object]] = ()
    optimizers: dict[str, Factory] = field(default_factory=dict)
    """By their keyword. One that the settings can express is in `config` instead."""
    schedule: Schedule | None = None
    graph: topology.OwnGraph | None = None

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> "TrainingArguments":
        """Sort the arguments of `distsgda.train` into objects and settings."""
        settings = dict(keywords)
        objects = {key: settings.pop(key, None) for key in SUPPLIED}
        if not is_setting(settings.get("data")):
            objects["data"] = settings.pop("data")
        callbacks = settings.pop("callbacks", None) or ()
        if isinstance(settings.get("start_from"), Result):
            settings["start_from"] = settings["start_from"].folder
        if not isinstance(start := settings.get("start_from"), str | os.PathLike | None):
            raise InputError(
                f"start_from takes a Result or a run's folder, not a {type(start).__name__}: "
                "to start from one model, make it the Problem's x and y."
            )
        if is_dataclass(stopping := settings.get("early_stopping")):  # An `EarlyStopping`.
            settings["early_stopping"] = vars(stopping)
        code = {}
        for group, kinds in (("problem", Problem | Callable), ("algorithm", Algorithm)):
            if not is_setting(settings.get(group)):
                given = code[group] = settings[group]
                if not isinstance(given, kinds) or isinstance(given, torch.nn.Module):
                    raise InputError(
                        f"{group} must be a name or an instance of distsgda.{group.title()}, "
                        f"not {type(given).__name__}."
                    )
                settings[group] = {"name": "custom", "_target_": None}
        optimizers = {}
        for key in (key for key in KEYS.values() if not is_setting(settings.get(key))):
            given = settings[key]
            settings[key] = as_settings(key, given) or FROM_PYTHON
            if settings[key] == FROM_PYTHON:
                optimizers[key] = given
        if not is_setting(schedule := settings.get("schedule")):
            if not callable(schedule) or isinstance(schedule, type):
                raise InputError(
                    "schedule must be a name, or a function (round, step) -> factor. "
                    "In place of torch's schedulers, use cosine, linear, step or such a function."
                )
            code["schedule"], settings["schedule"] = schedule, FROM_PYTHON
        if not is_setting(graph := settings.get("topology")):
            code["graph"], settings["topology"] = topology.from_python(graph), FROM_PYTHON
        config, supplied = from_keywords(settings), Supplied(**objects)
        problem = code.get("problem")
        names_data = keywords.get("data") is not None or "data.name" in keywords
        if supplied.data is not None or supplied.shards is not None:
            config.data.name = FROM_PYTHON
        elif isinstance(problem, Problem) and not (problem.draw or names_data):
            raise InputError('Your problem needs data: pass data=(rows, labels) or data="digits".')
        return cls(config, supplied=supplied, callbacks=callbacks, optimizers=optimizers, **code)

    @property
    def has_user_code(self) -> bool:
        is_imported = "_target_" in f"{self.config.problem}{self.config.algorithm}"
        return is_imported or bool(self.optimizers or self.schedule)


@dataclass(frozen=True)
class Setup:
    """What one process trains. `build_trainer` hands each part of the trainer its piece of it."""

    config: Config
    """With `workers`, `lr` and `average` resolved."""
    lr_source: str
    """Where `lr` came from: `given`, `data` or `folder`."""
    layout: Layout
    network: topology.Network
    step: LocalStep
    shards: Shards
    source: data.SourceNotes
    costs: CostModel
    identity: dict[str, Any]
    """The data, the code and the settings that define the experiment."""
    allows_keys: bool
    """False if the run in `out` began without keyed draws, and so has to go on without."""

    def draws(self, replicates: range) -> Draws:
        """The random draws of these replicates, on this process's workers."""
        return Draws(self.config, self.step, self.shards, self.layout, replicates)

    def try_out(self) -> tuple[Trial, Probe]:
        """Take a few plain steps, which refuse code that cannot be used, and then the probe."""
        self.costs.replicates_that_fit()
        torch.set_num_threads(self.config.threads or self.costs.threads())
        draws = self.draws(range(1))
        trial = Trial(self.step, self.shards.table, draws, self.allows_keys)
        return trial, take_probe(self.config, self.step, self.shards, self.network, draws)

    def coverage(self, smallest_shard: int | None = None) -> Coverage:
        """Which bounds cover the run. The smallest shard is by default this process's."""
        samples = smallest_shard or int(self.shards.sizes.min())
        parts = self.config, self.step.functional, self.step.rule, self.network
        coverage = coverage_of(*parts, samples, self.source.fresh_samples)
        if not self.shards.is_live:
            return coverage
        unmet = "they need rows that are all known and fixed, and these are read anew at each use"
        return replace(coverage, unmet=(*coverage.unmet, unmet))


def is_setting(value: Any) -> bool:
    """Whether a value is a name or a section of settings, and not an object or data."""
    if isinstance(value, Mapping):
        is_named = any(isinstance(value.get(key), str) for key in ("name", "_target_"))
        lists = list | Mapping | np.ndarray if is_named else list | Mapping
        return all(isinstance(entry, lists) or is_plain(entry) for entry in value.values())
    return value is None or isinstance(value, str)


def build_rule(arguments: TrainingArguments) -> Algorithm:
    """The update rule that was given, or that the settings name."""
    section = arguments.config.algorithm
    with run_generators():
        rule = arguments.algorithm or builder_for("algorithm", section, algorithms.BUILT_IN)()
    if not isinstance(rule, Algorithm):
        raise InputError(f"The algorithm is a {type(rule).__name__}, not a distsgda.Algorithm.")
    return rule


def set_up(arguments: TrainingArguments, world: WorldGroup) -> Setup:
    """Build the rule, the problem, the shards of S and S′ and the graph. Bad input stops here."""
    given = arguments.config
    config, normalize, allows_keys = _with_stored_settings(given, world)
    lr_source = "given" if given.lr is not None else "data" if config.lr is None else "folder"
    device = _device(config)
    graph = arguments.graph or topology.read_graph(config.topology)
    workers = (
        config.workers
        or data.count_workers(config, arguments.supplied)
        or (len(graph.nodes) if graph else None)
    )
    on_cpu = device.type == "cpu"
    layout = choose_layout(workers, config.shadow, on_cpu, world.hosts, world.rank, world.launched)
    config = replace(config, workers=layout.workers)
    network = topology.build(
        config.topology, layout.workers, config.participation, config.seed, graph
    )
    # Users' builders initialise their modules from the global generators.
    seed_globals(int(randomness.keys(config.seed, randomness.Stream.START)[0]))
    rule = build_rule(arguments)
    with run_generators():
        _check_switches(config, network, rule)
        reading = replace(config, data=replace(config.data, normalize=normalize))
        problem, source = _problem_and_data(arguments, reading, layout, world)
    if source.is_streamed:  # Closed forms take all rows at once.
        problem = replace(problem, exact=None)
    functional = FunctionalProblem(problem, getattr(torch, config.dtype), device)
    world.broadcast([functional.start, functional.start_buffers, *functional.frozen.values()])
    if config.lr is None:
        config.lr = catalogue.default_lr(config, source.facts)
    if config.average is None:
        config.average = functional.trained.size <= NETWORK_SIZE and isinstance(problem.x, dict)
    shards = data.make_shards(source, config, layout.held).to(device)
    check_schedule(config, arguments.schedule)
    hooks = _hooks(config, rule, _optimizers(config, arguments.optimizers, rule, functional))
    step = LocalStep(functional, rule, hooks, partial(rates, config, function=arguments.schedule))

    identity = {key: value for key, value in settings_of(config).items() if key not in INCIDENTAL}
    identity |= {"data": source.fingerprint, "paired": layout.paired}
    identity["schedule.horizon"] = config.horizon
    if graph:
        identity["graph"] = fingerprint(network.matrix(1))
    if arguments.has_user_code:
        start = [functional.start, functional.start_buffers, functional.frozen]
        code = [problem, rule, *filter(None, (arguments.optimizers, arguments.schedule))]
        identity |= {"start": fingerprint(start), "code": fingerprint(code, False)}
    gpus = gather_gpus(world, device)
    sharing = len(world.local_ranks), gpus.count(gpus[world.rank])
    costs = CostModel(config, layout, step, shards, *sharing)
    identity = json.loads(json.dumps(identity))
    parts = config, lr_source, layout, network, step, shards, source.notes, costs, identity
    return Setup(*parts, allows_keys)


def _optimizers(
    config: Config, given: dict[str, Factory], rule: Algorithm, functional: FunctionalProblem
) -> Optimizers | None:
    """The hook for the players' optimizers, unless both take plain steps."""
    if not (chosen := factories(config, given)):
        return None
    if isinstance(rule, algorithms.Adam):
        raise InputError(
            "algorithm=adam has an optimizer of its own: to choose one, or to set its options, use "
            "algorithm=sgda or algorithm=alternating, with optimizer=adam or another."
        )
    start = functional.unpack(functional.start_model())[0]
    with cache_folder(), functional.running():  # torch.optim imports torch's compiler.
        optimizers = Optimizers(chosen, start, config.rates, config.mix_state)
    if config.correction == "tracking" and not optimizers.allows_tracking:
        raise InputError(
            "correction=tracking goes only with optimizer=sgd: it needs steps in proportion to the "
            "gradient, which other optimizers rescale. Drop one."
        )
    return optimizers


def _hooks(config: Config, rule: Algorithm, optimizers: Optimizers | None) -> list[RoundHook]:
    """The run's round hooks, in the order in which they act."""
    codec, hooks = codec_for(config.compression), list[RoundHook]()
    if isinstance(codec, TopK):
        hooks.append(ErrorFeedback(codec, config.compression.step))
    if config.clip_norm:  # First, so that corrections are added to the clipped gradient.
        hooks.append(Clipping(config.clip_norm))
    if optimizers:
        hooks.append(optimizers)
    hooks += rule.hooks()
    if not all(isinstance(hook, RoundHook) for hook in hooks):
        raise InputError("The algorithm's hooks must return instances of distsgda.RoundHook.")
    if codec and any(not (h.sends_models or isinstance(h, ErrorFeedback)) for h in hooks):
        raise InputError("A round hook that mixes the models itself cannot go with compression.")
    if type(rule).end_round is not Algorithm.end_round:
        hooks.append(EndRound(rule))
    if config.average:
        hooks.append(RunningAverage(config.local_steps))
    if config.correction == "tracking":
        hooks.append(Tracking(from_distance=rule.moves_by_field and not optimizers))
    return hooks


def _with_stored_settings(config: Config, world: WorldGroup) -> tuple[Config, str | None, bool]:
    """Unset settings from the run in `out`, the `data.normalize` to read with, and `allows_keys`.

    What a run chooses for an unset setting may change between releases, and a stored run must not.
    """
    own = stored_run(RunFolder(Path(config.out).expanduser())) if config.out else None
    preprocessing = own.get("preprocessing", {}) if own else {}
    chosen = own and [own["identity"], preprocessing.get("normalize"), has_keyed_draws(own)]
    found = next(filter(None, world.gather(chosen)), None)
    if found is None:
        return config, config.data.normalize, True
    identity, normalize, keyed = found
    unset = [key for key in ("workers", "lr", "average") if getattr(config, key) is None]
    config = replace(config, **{key: identity.get(key) for key in unset})
    given = config.data.normalize or identity.get("data.normalize")
    return replace(config, data=replace(config.data, normalize=given)), given or normalize, keyed


def _problem_and_data(
    arguments: TrainingArguments, config: Config, layout: Layout, world: WorldGroup
) -> tuple[Problem, data.Source]:
    """A problem is built from facts about the data, unless it makes the data itself."""
    given = arguments.problem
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
    supplied = replace(arguments.supplied, draw=early.draw if early else None)
    source = data.load(config, supplied, layout.held, world.gather)
    return early or built(data=source.facts), source


def _check_switches(config: Config, network: topology.Network, rule: Algorithm) -> None:
    tracking, topk = config.correction == "tracking", config.compression.name == "topk"
    if tracking and not rule.allows_tracking:
        raise InputError(
            f"correction=tracking cannot go with algorithm={config.algorithm['name']}: it needs "
            "steps in proportion to the gradient, which this rule rescales. Drop one."
        )
    if config.mix_state and config.compression.name != "none":
        raise InputError(
            "mix_state=true cannot go with compression, whose errors can make an optimizer's "
            "mean of squares negative. Drop one."
        )
    if config.mix_state and isinstance(rule, algorithms.Adam | algorithms.Momentum):
        raise InputError(
            f"mix_state=true mixes the optimizer's state, and algorithm={config.algorithm['name']} "
            "keeps its own: use algorithm=sgda with optimizer=adam or optimizer.momentum."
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
