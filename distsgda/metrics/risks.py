"""The risks and gaps of the paper's Definitions 2 and 3, and weak stability, from best responses.

Strong figures take the supremum within each replicate. Weak ones take it after the mean over
replicates, so they exist only across replicates.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from distsgda.config import Config
from distsgda.config.schema import ReplicatesConfig
from distsgda.data.shards import Sample, Shards
from distsgda.distributed.shadow_group import ProcessGroups
from distsgda.metrics.intervals import mean_interval
from distsgda.problems.exact import Floats, Points, Replies, Responses
from distsgda.problems.functional import FunctionalProblem

KINDS = ("strong_pd", "excess_primal")
RISK_OF = {"train": "empirical", "test": "population"}
MOST_MOMENTS = 2**25
"""Over all data constructions. Their factorisations take about as much memory again."""


@dataclass
class Measurements:
    """Figures of one evaluation, and what their intervals need to know about them."""

    each: dict[str, Floats] = field(default_factory=dict)
    """One value a replicate."""
    across: dict[str, tuple[float, float, float]] = field(default_factory=dict)
    """Figures of all the replicates together, with the ends of their 95% intervals."""
    replies: dict[str, Replies | None] = field(default_factory=dict)
    """The best responses behind the `empirical` and the `population` risks."""
    not_means: dict[str, list[str]] = field(default_factory=dict)
    """For each part of the data, the metrics that were taken over the whole set."""

    def add(self, other: "Measurements", prefix: str = "") -> Self:
        """Take in the other's figures, under names that start with the prefix."""
        self.replies.update({prefix + where: found for where, found in other.replies.items()})
        self.each.update({prefix + name: values for name, values in other.each.items()})
        self.across.update({prefix + name: values for name, values in other.across.items()})
        return self


class Bracket(NamedTuple):
    """Values for each replicate, whose means lie on either side of a supremum, in expectation.

    A response that is chosen for all replicates and scored on the same ones is too good. One that
    is chosen for half of them and scored on the others is no better than the best.
    """

    held_out: Floats
    fitted: Floats

    @classmethod
    def of(cls, pooled: Floats, pools: Floats) -> "Bracket":
        held_out = np.where(pools[1] > 0, pooled[2], pooled[1])
        # Where a half has no best response, nothing is known from below.
        held_out = np.where(np.isinf(held_out) & np.isfinite(pooled[0]), -np.inf, held_out)
        return cls(held_out.ravel(), pooled[0].ravel())

    def estimate(self, central: Floats, seeds: int) -> tuple[float, float, float]:
        mean, low, high = mean_interval(np.stack([central, self.held_out, self.fitted]), seeds)
        # Each half chose the other's response, so at worst the two count as one.
        low[1], high[2] = (
            end[k] if np.isinf(mean[k]) else mean[k] + math.sqrt(2) * (end[k] - mean[k])
            for k, end in ((1, low), (2, high))
        )
        return float(mean[0]), float(low[:2].min()), float(high[[0, 2]].max())


def halves(count: int) -> Floats:
    """Weights for the mean of everything, of the first half and of the second: [3, count]."""
    first = np.arange(count) < count // 2
    members = np.stack([np.ones(count), first, ~first])
    return members / members.sum(1, keepdims=True)


def replicate_pools(replicates: ReplicatesConfig) -> Floats:
    """Weights [pools, datasets, seeds]. Halves share no data construction, if there are several."""
    datasets, seeds = replicates.datasets, replicates.seeds
    if datasets > 1:
        return halves(datasets)[..., None].repeat(seeds, -1) / seeds
    return halves(seeds)[:, None] if seeds > 1 else np.empty((0, 1, 1))


def risk_names(has_population: bool, kinds: Sequence[str] = KINDS) -> list[str]:
    """The names of the risks and gaps of these kinds."""
    forms = ["risk/{}/empirical", *(["risk/{}/population", "gap/{}"] if has_population else [])]
    return [form.format(kind) for kind in kinds for form in forms]


def weak_names(has_population: bool, replicates: ReplicatesConfig, has_twins: bool) -> list[str]:
    """The figures that exist only across replicates."""
    names = risk_names(has_population, ["weak_pd"]) if replicates.count > 1 else []
    return names + (["stability/weak"] if has_twins and replicates.seeds > 1 else [])


def risks(responses: Mapping[str, Responses], pools: Floats) -> Measurements:
    """The risks and gaps, from the `empirical` responses and any `population` ones."""
    figures, brackets = Measurements(), {}
    for where, found in responses.items():
        figures.replies[where] = found.replies
        figures.each[f"risk/strong_pd/{where}"] = _shortfall(found.upper, found.lower)
        figures.each[f"risk/excess_primal/{where}"] = _shortfall(found.upper, found.minimum)
        if len(pools):
            brackets[f"risk/weak_pd/{where}"] = Bracket.of(found.pooled, pools)
    if "population" in responses:
        for kind in KINDS:
            empirical, population = (figures.each[f"risk/{kind}/{where}"] for where in responses)
            figures.each[f"gap/{kind}"] = population - empirical
        if brackets:
            seen, unseen = brackets.values()
            ends = Bracket(unseen.held_out - seen.fitted, unseen.fitted - seen.held_out)
            central = unseen.fitted - seen.fitted
            figures.across["gap/weak_pd"] = ends.estimate(central, pools.shape[2])
    for name, bracket in brackets.items():
        figures.across[name] = bracket.estimate(bracket.fitted, pools.shape[2])
    return figures


def weak_stability(differences: Floats) -> Measurements:
    """Weak stability, from [pools, datasets, seeds] loss differences on `halves(seeds)`."""
    seeds = differences.shape[2]
    bracket = Bracket.of(differences, halves(seeds)[:, None])
    return Measurements(across={"stability/weak": bracket.estimate(bracket.held_out, seeds)})


def _shortfall(upper: Floats, lower: Floats) -> Floats:
    """Only rounding could make it negative."""
    return np.where(upper == np.inf, np.inf, np.maximum(upper - lower, 0.0)).ravel()


def has_closed_forms(config: Config, functional: FunctionalProblem) -> bool:
    """Whether the run takes its risks from `Problem.exact`."""
    exact = functional.problem.exact
    fits = exact is not None and exact.size * config.replicates.datasets <= MOST_MOMENTS
    return fits and config.risks != "off"


class ExactRisks:
    """Takes the risks by closed forms, on rank 0. The S side's processes build it together."""

    def __init__(
        self,
        config: Config,
        functional: FunctionalProblem,
        shards: Shards,
        groups: ProcessGroups,
        fresh_samples: bool,
    ) -> None:
        exact = functional.problem.exact
        assert exact is not None
        self.functional, self.replicates = functional, config.replicates
        self.pools = replicate_pools(config.replicates)

        def summed(sample: Sample) -> Floats:
            return groups.total(torch.from_numpy(exact.moments(sample))).numpy()

        moments = {"empirical": summed(shards.train)}
        self.knows_population = fresh_samples and exact.population is not None
        if fresh_samples and exact.population is not None:
            moments["population"] = exact.population[None]
        elif shards.test:
            moments["population"] = summed(shards.test)
        # The supremum over test samples is over those that the problem itself can draw.
        self.differences = exact.weak_differences if fresh_samples else None
        has_twins = groups.layout.paired and self.differences is not None
        self.names = risk_names("population" in moments)
        self.across = weak_names("population" in moments, self.replicates, has_twins)
        own = moments if groups.layout.rank == 0 else {}
        self.objectives = {where: exact.objective(m, self.pools) for where, m in own.items()}
        self.validation = None
        if shards.validation:
            validation = summed(shards.validation)
            self.validation = exact.objective(validation, self.pools) if own else None

    def at(self, sides: list[Tensor]) -> Measurements:
        """From [replicates, columns] on S and, if there is a shadow, on S′."""
        if not self.objectives:
            return Measurements()
        points = [self._points(models) for models in sides]
        with np.errstate(all="ignore"):
            responses = {where: each(points[0]) for where, each in self.objectives.items()}
            figures = risks(responses, self.pools)
            if self.differences and "stability/weak" in self.across:
                pools = halves(self.replicates.seeds)
                figures.add(weak_stability(self.differences(points[0], points[1], pools)))
            for part, found in zip(RISK_OF, responses.values(), strict=False):
                figures.each[f"objective/{part}"] = found.value.ravel()
            if self.validation:
                figures.each["objective/validation"] = self.validation(points[0]).value.ravel()
            if "population" in responses:
                seen, unseen = (found.value.ravel() for found in responses.values())
                figures.each["gap/objective"] = unseen - seen
        return figures

    def _points(self, models: Tensor) -> Points:
        rows = models.cpu().double().unflatten(0, (self.replicates.datasets, -1))
        z = self.functional.point(list(self.functional.trained.views(rows).values()))
        return Points(*({k: v.numpy() for k, v in player.items()} for player in (z.x, z.y)))
