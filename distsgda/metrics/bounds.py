"""Which of the proved bounds cover a run, why the others do not, and their values as it trains."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, fields, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distsgda.algorithms import Algorithm
from distsgda.algorithms.rules import SGDA
from distsgda.config import Config
from distsgda.config.composition import flatten
from distsgda.metrics.estimated_risks import ESTIMATE
from distsgda.problems.exact import Floats
from distsgda.problems.functional import FunctionalProblem
from distsgda.theory import Constants, Plan, proved
from distsgda.topology import Network

# The proofs cover what is listed here and nothing else, so a new setting, value or option of a
# problem gets no bound until it has been checked against them.
COVERED_SETTINGS = {
    *("problem", "data", "workers"),
    *("topology.path", "topology.format", "topology.degree", "schedule.alpha", "schedule.beta"),
    *("samples_per_worker", "rounds", "local_steps", "batch_size", "lr", "lr_dual", "seed"),
    *("participation", "replicates", "dtype", "average", "risks", "solver", "eval_every", "shadow"),
    *("allreduce", "shared_memory", "device", "engine", "threads", "memory_gb", "timeout", "out"),
    *("checkpoints", "checkpoint_every", "checkpoint_seconds"),
    "callbacks",  # A run that one of them stops withholds its bounds by itself.
    # `early_stopping.metric`, which switches these on, is not covered.
    *("early_stopping.patience", "early_stopping.mode", "early_stopping.min_delta"),
}
"""Settings, or whole sections, that may have any value. All others must have their default."""
COVERED_VALUES = {
    "topology.name": [
        *("complete", "exponential", "ring", "meshgrid", "star", "torus", "hypercube"),
        *("random_regular", "one_peer", "matching", "file", "python"),
    ],
    "schedule.name": ["fixed", "decay"],
    "perturb": ["per_worker", "single", "extreme", "none"],
    "data.partition": ["iid", "contiguous", "dirichlet", "sorted", "column"],
    "correction": ["none"],
    "compression.name": ["none"],
}
COVERED_OPTIONS = {
    *("x", "y", "loss", "noise", "project_x", "project_y", "metrics", "scores", "pictures"),
    *("constants", "exact", "draw", "objective_limit"),
}

_PROVED_FOR = "they are proved for "
_EACH_ROUND = [proved.bound_name(metric) for metric in proved.EACH_ROUND]
_EXCESS = "risk/excess_primal/empirical"
_PRIMAL, _POPULATION = "stability/primal", "risk/excess_primal/population"
_ROUNDING = 1e-6
# The directions in which a ball, a box and a simplex extend furthest.
_FAR_POINTS = (
    lambda tensor: torch.full_like(tensor, 1e15),
    lambda tensor: torch.full_like(tensor, -1e15),
    lambda tensor: 2 * torch.arange(tensor.numel()).to(tensor).view_as(tensor),
)


@dataclass(frozen=True)
class Coverage:
    """A run as the proofs see it: its constants, its plan and the conditions that it fails."""

    constants: Constants | None
    plan: Plan
    unmet: tuple[str, ...]
    """The conditions of all the bounds that the run does not meet."""
    fresh_samples: bool
    """Whether every row is an independent draw from its worker's population."""
    static_graph: bool

    def unmet_for(self, metric: str) -> str | None:
        """The further condition of this metric's bound that the run does not meet, if any."""
        if ("gap/" in metric or metric.endswith("/population")) and not self.fresh_samples:
            return "gaps and population risks need independent draws, and not a fixed set of rows"
        if (metric == "consensus" or metric.startswith("average/risk/")) and not self.static_graph:
            return "consensus and risks need a fixed topology with participation=1"
        return None


def plan_of(config: Config, network: Network, smallest_shard: int, start: float = 0.0) -> Plan:
    """The quantities of a run's settings that enter the bounds."""
    return Plan(
        workers=network.workers,
        samples_per_worker=smallest_shard,
        rounds=config.rounds,
        local_steps=config.local_steps,
        lr=config.rates[0],
        alpha=config.schedule.alpha,
        beta=config.schedule.beta,
        # A changing graph's rate holds on average only, and the proofs need it in every round.
        spectral=network.spectral if network.is_static else 1.0,
        batch_size=math.inf if config.batch_size == "full" else int(config.batch_size),
        start=start,
    )


def unmet_by_method(config: Config, rule: Algorithm) -> Iterator[str]:
    """How the run departs from Algorithm 1. Any departure rules out every bound."""
    if type(rule) is not SGDA or vars(rule):
        yield f"{_PROVED_FOR}algorithm=sgda"
    if config.lr_dual not in (None, config.lr):
        yield f"{_PROVED_FOR}lr_dual equal to lr"
    defaults = dict(flatten(asdict(Config())))
    reported = set()  # The options of a choice that is not covered would only lengthen the list.
    for key, value in flatten(asdict(replace(config, algorithm={}))):
        covered, section = COVERED_VALUES.get(key, [defaults.get(key)]), key.partition(".")[0]
        is_free = key not in COVERED_VALUES and {key, section} & COVERED_SETTINGS
        if not is_free and value not in covered and section not in reported:
            reported.add(section)
            name, values = key.removesuffix(".name"), " or ".join(map(str, covered))
            runs = f"runs without {name}" if covered == [None] else f"{name}={values}"
            yield _PROVED_FOR + runs


def unmet_by_problem(
    config: Config, functional: FunctionalProblem, fresh_samples: bool
) -> Iterator[str]:
    """How the problem departs from the proofs' assumptions. Any departure rules out every bound."""
    problem, constants = functional.problem, functional.problem.constants
    if constants is None:
        if "radius" in config.problem and config.problem["radius"] is None:
            yield "they need a bounded domain, which problem.radius gives"
        else:
            yield "the problem states no constants"
        return
    if problem.draw is not None and not fresh_samples:
        yield "the problem's constants are for the rows that it draws, and other rows were given"
    for option in fields(problem):
        if option.name not in COVERED_OPTIONS and getattr(problem, option.name) != option.default:
            yield f"{_PROVED_FOR}problems without a {option.name}"
    if functional.buffers.size:
        yield "the loss must depend on x, y and the sample alone, and the modules have buffers"
    start = functional.unpack(functional.start_model())[0]
    if _norm((functional.project(start) - start).tensors()) > _ROUNDING * constants.R:
        yield "the start point lies outside the domain"
    edges = [functional.project(start.map(far)) for far in _FAR_POINTS]
    for player, limit in (("x", constants.Bx), ("y", constants.By)):
        if max(_norm(getattr(z, player).values()) for z in edges) > limit * (1 + _ROUNDING):
            yield f"project_{player} must keep ‖{player}‖ within B{player}={limit:g}, and does not"


def coverage_of(
    config: Config,
    functional: FunctionalProblem,
    rule: Algorithm,
    network: Network,
    smallest_shard: int,
    fresh_samples: bool,
) -> Coverage:
    """Hold a run's settings, problem and rule against the proofs' conditions."""
    return Coverage(
        functional.problem.constants,
        plan_of(config, network, smallest_shard, start=float(functional.start.double().norm())),
        unmet=(
            *unmet_by_problem(config, functional, fresh_samples),
            *unmet_by_method(config, rule),
        ),
        fresh_samples=fresh_samples,
        static_graph=network.is_static,
    )


class RunBounds:
    """The bounds that a run logs: those that cover it, on figures that it measures."""

    def __init__(self, config: Config, coverage: Coverage, measured: Collection[str]) -> None:
        self.replicates = config.replicates.count
        self.ceilings: dict[str, float] = {}
        """By the name of each bound that is logged."""
        self.unmet = list(coverage.unmet)
        self.has_constants = coverage.constants is not None
        constants = coverage.constants
        if constants is None or self.unmet:
            return
        self.bounds = proved.Bounds(constants, coverage.plan)
        shown = {name.replace(ESTIMATE, "") for name in measured}
        bounded = proved.bounds(constants, replace(coverage.plan, rounds=1))
        metrics = [metric for metric in bounded if metric in shown]
        # An estimate of the excess risk may be too low, so only the exact one can enter a bound.
        grows = constants.rho > 0 and constants.mu_y > 0
        if grows and _EXCESS in measured and coverage.fresh_samples:
            # A random S′ is as likely as S, so their excess risks have one distribution.
            random_twin = config.perturb != "extreme" and _PRIMAL in measured
            metrics += [_PRIMAL, _POPULATION] if random_twin else [_POPULATION]
        for metric in metrics:
            if condition := coverage.unmet_for(metric):
                self.unmet += [condition] * (condition not in self.unmet)
            else:
                self.ceilings[proved.bound_name(metric)] = proved.ceiling(constants, metric)

    def each_round(self, block: range) -> dict[str, Floats]:
        """Bounds as [rounds, replicates]. TensorBoard would cut off sparser ones as outliers."""
        curves = self.bounds.each_round(block) if self.ceilings else {}
        named = {proved.bound_name(metric): curve[:, None] for metric, curve in curves.items()}
        return {k: v.repeat(self.replicates, 1) for k, v in named.items() if k in self.ceilings}

    def at(self, round: int, figures: Mapping[str, Floats]) -> dict[str, Floats]:
        """The other bounds, at an evaluated round. One that diverged has no figures."""
        if not (self.ceilings and figures):
            return {}
        constants, plan = self.bounds.constants, self.bounds.plan
        values = {b.name: np.full(self.replicates, b.value) for b in self.bounds.after(round)}
        if proved.bound_name(_POPULATION) in self.ceilings:
            excess = figures[_EXCESS]
            primal = proved.primal_stability(constants, plan, excess, excess)
            risk = proved.excess_population_risk(constants, plan, excess)
            values |= {proved.bound_name(_PRIMAL): primal, proved.bound_name(_POPULATION): risk}
        return {name: values[name] for name in self.ceilings if name not in _EACH_ROUND}

    def description(self) -> str:
        # Without constants, which is the first condition, meeting the others would not help.
        conditions = in_words(self.unmet if self.has_constants else self.unmet[:1])
        if not self.ceilings:
            return f"none: {conditions or 'nothing that they bound is measured'}"
        return f"{len(self.ceilings)} proved" + (conditions and f", and no more: {conditions}")

    def summary(self, estimates: Mapping[str, Sequence[float]]) -> dict[str, Any]:
        empty = [
            name
            for name, ceiling in self.ceilings.items()
            if name in estimates and proved.says_nothing(float(estimates[name][0]), ceiling)
        ]
        return {"unmet": self.unmet, "ceilings": self.ceilings, "say_nothing": empty}


def in_words(unmet: Sequence[str]) -> str:
    """Unmet conditions as one line, with what the bounds are proved for in one list."""
    others = [each for each in unmet if not each.startswith(_PROVED_FOR)]
    cases = [each.removeprefix(_PROVED_FOR) for each in unmet if each not in others]
    return "; ".join(others + [_PROVED_FOR + ", ".join(cases)] * bool(cases))


def _norm(tensors: Iterable[Tensor]) -> float:
    return math.hypot(*(float(tensor.double().norm()) for tensor in tensors))
