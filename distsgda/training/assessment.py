"""Everything that is measured at evaluated rounds only."""

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from distsgda.comm.team import Team
from distsgda.measure.contributions import ContributionMeter
from distsgda.measure.estimated_risks import EstimatedRisks
from distsgda.measure.estimates import estimates
from distsgda.measure.evaluation import Evaluation, Figures
from distsgda.measure.exact_risks import ExactRisks, has_closed_forms
from distsgda.measure.intervals import Contributions, Floats, involves_test_rows, mean_interval
from distsgda.measure.risks import Risks
from distsgda.measure.rounding import mostly_rounding, rounding_level
from distsgda.measure.stability import distances
from distsgda.runs.tables import Estimate
from distsgda.training.experiment import Experiment

AVERAGE = "average/"
AVERAGE_DISTANCES = ("stability/argument", "stability/primal", "stability/dual")
SIDE_NAMES = ("S", "S_prime")


@dataclass
class Assessment:
    """The figures of one evaluated round."""

    figures: Figures = field(default_factory=dict)
    across: dict[str, Estimate] = field(default_factory=dict)
    """The figures that exist only across replicates."""
    contributions: dict[str, Contributions] = field(default_factory=dict)
    rounding: Floats = field(default_factory=lambda: np.zeros(1))
    """For each replicate, the distance between the twins that rounding alone can cause."""


class Assessor:
    """Takes the figures of an evaluated round, of the last iterate and of the running average."""

    def __init__(self, experiment: Experiment, team: Team, stacked: bool) -> None:
        config, self.game, self.team = experiment.config, experiment.game, team
        self.evaluation = Evaluation(
            config, self.game, experiment.shards, team, experiment.data.private, stacked
        )
        self.evaluation.pictures(self.game.start_model())  # So that a fault shows before training.
        mean_interval(np.zeros(config.replicates.count), 1)  # Its slow import belongs to start-up.
        self.meters: list[ExactRisks | EstimatedRisks] = []
        if team.on_main and has_closed_forms(config, self.game):
            fresh = experiment.data.fresh_samples
            self.meters.append(ExactRisks(config, self.game, experiment.shards, team, fresh))
        if config.risks == "estimate":
            self.meters.append(EstimatedRisks(self.evaluation, experiment.shards))
        self.names = self.evaluation.names + [name for each in self.meters for name in each.names]
        self.across = [name for each in self.meters for name in each.across]
        self.contributions, tested = None, self._on_test_rows()
        if tested and team.on_main and config.replicates.count > 1:
            self.contributions = ContributionMeter(
                self.evaluation, experiment.shards, tested, experiment.data.fresh_samples, stacked
            )
        self.on_test_rows = {prefix + name for name in tested for prefix in ("", AVERAGE)}
        if config.average:
            paired = AVERAGE_DISTANCES if experiment.layout.paired else ()
            self.names += [AVERAGE + name for name in (*paired, *self.names)]
            self.across += [AVERAGE + name for name in self.across]

    def at(
        self, averages: dict[str, list[Tensor]], round: int, with_contributions: bool
    ) -> Assessment:
        """`averages` are those of `Replicas.worker_averages`. The result is whole on rank 0."""
        assessment = Assessment()
        if not self.team.on_main:
            return assessment
        last = averages[""]
        steps, workers = round * self.evaluation.config.local_steps, self.team.layout.workers
        assessment.rounding = rounding_level(last[0], self.game.start, steps, workers)
        found, models = Risks(), {"": last}
        if AVERAGE in averages:
            models[AVERAGE] = _with_buffers(averages[AVERAGE], last)
        for prefix, sides in models.items():
            found.add(own := self._of_models(sides), prefix)
            if with_contributions and (meter := self.contributions):
                measured = meter.at(sides, own, self._of_models)
                assessment.contributions |= {prefix + name: c for name, c in measured.items()}
        if len(averages.get(AVERAGE, ())) == 2:
            found.add(self._distances(*averages[AVERAGE]), AVERAGE)
        assessment.figures = found.each
        assessment.across = {name: Estimate(*value) for name, value in found.across.items()}
        return assessment

    def estimates(self, latest: Figures, assessment: Assessment) -> dict[str, Estimate]:
        """The means and 95% intervals of one round. `latest` has all its figures, by replicate."""
        seeds, across = self.evaluation.config.replicates.seeds, assessment.across
        found = estimates(latest, across, seeds, self.on_test_rows, assessment.contributions)
        return {name: Estimate(*ends) for name, ends in found.items()}

    def mostly_rounding(self, latest: Figures, assessment: Assessment) -> list[str]:
        """The stability figures of one round that rounding may mostly account for."""
        if not assessment.figures:  # The round in which a run diverged.
            return []
        across = {name: np.array(estimate.mean) for name, estimate in assessment.across.items()}
        return mostly_rounding(latest | across, assessment.rounding)

    def pictures(self, averages: dict[str, list[Tensor]]) -> dict[str, Tensor]:
        """Of replicate 0, from each side."""
        return {
            f"{name}/{side}": images
            for side, models in zip(SIDE_NAMES, averages[""], strict=False)
            for name, images in self.evaluation.pictures(models[0]).items()
        }

    def _of_models(self, sides: list[Tensor]) -> Risks:
        found = self.evaluation.at(sides[0])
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

    def _distances(self, models: Tensor, twins: Tensor) -> Risks:
        gap, layers = (models - twins).square().cpu().numpy(), self.game.layers()
        squares = np.stack([gap[:, span].sum(-1) for span in layers.values()], -1)
        return Risks(
            {k: v for k, v in distances(layers, squares).items() if k in AVERAGE_DISTANCES}
        )


def _with_buffers(sides: list[Tensor], last: list[Tensor]) -> list[Tensor]:
    """Buffers are not averaged over time, so the last iterate's serve."""
    width, pairs = sides[0].shape[-1], zip(sides, last, strict=True)
    return [torch.cat([z.to(m.dtype), m[:, width:]], -1) for z, m in pairs]
