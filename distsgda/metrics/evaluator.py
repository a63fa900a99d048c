"""Everything that is measured at evaluated rounds only."""

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from distsgda.config import Config
from distsgda.data import Shards, SourceNotes
from distsgda.distributed.shadow_group import ProcessGroups
from distsgda.metrics import intervals
from distsgda.metrics.contributions import ContributionMeter
from distsgda.metrics.estimated_risks import EstimatedRisks
from distsgda.metrics.intervals import Contributions, Estimate, Floats, involves_test_rows
from distsgda.metrics.objectives import Figures, ObjectiveMeter
from distsgda.metrics.outputs import OutputStability
from distsgda.metrics.risks import ExactRisks, Measurements, has_closed_forms
from distsgda.metrics.rounding import mostly_rounding, rounding_level
from distsgda.metrics.stability import distances
from distsgda.problems.functional import FunctionalProblem

AVERAGE = "average/"
AVERAGE_DISTANCES = ("stability/argument", "stability/primal", "stability/dual")
SIDE_NAMES = ("S", "S_prime")


@dataclass
class Evaluation:
    """The figures of one evaluated round."""

    figures: Figures = field(default_factory=dict)
    across: dict[str, Estimate] = field(default_factory=dict)
    """The figures that exist only across replicates."""
    contributions: dict[str, Contributions] = field(default_factory=dict)
    rounding: Floats = field(default_factory=lambda: np.zeros(1))
    """For each replicate, the distance between the twins that rounding alone can cause."""


class Evaluator:
    """Takes the figures of an evaluated round, of the last iterate and of the running average."""

    def __init__(
        self,
        config: Config,
        functional: FunctionalProblem,
        shards: Shards,
        source: SourceNotes,
        groups: ProcessGroups,
        stacked: bool,
    ) -> None:
        """`stacked`: the problem is known to run under vmap."""
        self.functional, self.groups = functional, groups
        self.objectives = ObjectiveMeter(
            config, functional, shards, groups, source.private, stacked
        )
        self.objectives.pictures(functional.start_model())  # A fault shows before training.
        # Its slow import belongs to start-up.
        intervals.mean_interval(np.zeros(config.replicates.count), 1)
        self.meters: list[ExactRisks | EstimatedRisks] = []
        if groups.on_main and has_closed_forms(config, self.functional):
            fresh = source.fresh_samples
            self.meters.append(ExactRisks(config, self.functional, shards, groups, fresh))
        if config.risks == "estimate":
            self.meters.append(EstimatedRisks(self.objectives, shards))
        self.names = self.objectives.names + [name for each in self.meters for name in each.names]
        self.across = [name for each in self.meters for name in each.across]
        self.contributions, tested = None, self._on_test_rows()
        if tested and groups.on_main and config.replicates.count > 1:
            self.contributions = ContributionMeter(
                self.objectives, shards, tested, source.fresh_samples, stacked
            )
        self.on_test_rows = {prefix + name for name in tested for prefix in ("", AVERAGE)}
        if config.average:
            paired = AVERAGE_DISTANCES if groups.layout.paired else ()
            self.names += [AVERAGE + name for name in (*paired, *self.names)]
            self.across += [AVERAGE + name for name in self.across]
        self.outputs = None
        if groups.layout.paired and shards.test:
            self.outputs = OutputStability(self.objectives)
            self.names += self.outputs.names

    def evaluate(
        self, averages: dict[str, list[Tensor]], round: int, with_contributions: bool
    ) -> Evaluation:
        """Measure the models of `Replicas.worker_averages`. The result is whole on rank 0."""
        evaluation = Evaluation()
        if not self.groups.on_main:
            return evaluation
        last = averages[""]
        steps, workers = round * self.objectives.config.local_steps, self.groups.layout.workers
        evaluation.rounding = rounding_level(last[0], self.functional.start, steps, workers)
        found, models = Measurements(), {"": last}
        if AVERAGE in averages:
            models[AVERAGE] = _with_buffers(averages[AVERAGE], last)
        for prefix, sides in models.items():
            found.add(own := self._of_models(sides), prefix)
            if with_contributions and (meter := self.contributions):
                measured = meter.at(sides, own, self._of_models)
                evaluation.contributions |= {prefix + name: c for name, c in measured.items()}
        if len(averages.get(AVERAGE, ())) == 2:
            found.add(self._distances(*averages[AVERAGE]), AVERAGE)
        if self.outputs and len(last) == 2:
            found.each |= self.outputs.at(*last)
        evaluation.figures = found.each
        evaluation.across = {name: Estimate(*value) for name, value in found.across.items()}
        return evaluation

    def estimates(self, latest: Figures, evaluation: Evaluation) -> dict[str, Estimate]:
        """The means and 95% intervals of one round. `latest` has all its figures, by replicate."""
        seeds, shared = self.objectives.config.replicates.seeds, evaluation.contributions
        return intervals.estimates(latest, evaluation.across, seeds, self.on_test_rows, shared)

    def mostly_rounding(self, latest: Figures, evaluation: Evaluation) -> list[str]:
        """The stability figures of one round that rounding may mostly account for."""
        if not evaluation.figures:  # The round in which a run diverged.
            return []
        across = {name: np.array(estimate.mean) for name, estimate in evaluation.across.items()}
        return mostly_rounding(latest | across, evaluation.rounding)

    def pictures(self, averages: dict[str, list[Tensor]]) -> dict[str, Tensor]:
        """The problem's pictures of replicate 0, from each side."""
        return {
            f"{name}/{side}": images
            for side, models in zip(SIDE_NAMES, averages[""], strict=False)
            for name, images in self.objectives.pictures(models[0]).items()
        }

    def _of_models(self, sides: list[Tensor]) -> Measurements:
        found = self.objectives.at(sides[0])
        for meter in self.meters:
            found.add(meter.at(sides))
        return found

    def _on_test_rows(self) -> list[str]:
        """The figures that test rows enter. Closed forms may know the population itself."""
        known = {
            name
            for meter in self.meters
            if isinstance(meter, ExactRisks) and meter.knows_population
            for name in (*meter.names, *meter.across, "objective/test", "gap/objective")
        }
        return [n for n in self.names + self.across if involves_test_rows(n) and n not in known]

    def _distances(self, models: Tensor, twins: Tensor) -> Measurements:
        by_entry, layers = (models - twins).square().cpu().numpy(), self.functional.layers()
        squares = np.stack([by_entry[:, span].sum(-1) for span in layers.values()], -1)
        found = distances(layers, squares)
        return Measurements({k: v for k, v in found.items() if k in AVERAGE_DISTANCES})


def _with_buffers(sides: list[Tensor], last: list[Tensor]) -> list[Tensor]:
    """Buffers are not averaged over time, so the last iterate's serve."""
    width, pairs = sides[0].shape[-1], zip(sides, last, strict=True)
    return [torch.cat([z.to(m.dtype), m[:, width:]], -1) for z, m in pairs]
