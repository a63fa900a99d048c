"""Everything that is measured at evaluated rounds only."""

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from distsgda.comm.team import Team
from distsgda.measure.estimated_risks import EstimatedRisks
from distsgda.measure.evaluation import Evaluation, Figures
from distsgda.measure.exact_risks import ExactRisks, has_closed_forms
from distsgda.measure.intervals import mean_interval
from distsgda.measure.risks import Risks
from distsgda.measure.stability import distances
from distsgda.runs.tables import Estimate
from distsgda.training.experiment import Experiment

AVERAGE = "average/"
AVERAGE_DISTANCES = ("stability/argument", "stability/primal", "stability/dual")
SIDE_NAMES = ("S", "S_prime")


@dataclass
class Assessment:
    figures: Figures = field(default_factory=dict)
    across: dict[str, Estimate] = field(default_factory=dict)
    """The figures that exist only across replicates."""


class Assessor:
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
        if config.average:
            paired = AVERAGE_DISTANCES if experiment.layout.paired else ()
            self.names += [AVERAGE + name for name in (*paired, *self.names)]
            self.across += [AVERAGE + name for name in self.across]

    def at(self, averages: dict[str, list[Tensor]]) -> Assessment:
        """`averages` are those of `Replicas.worker_averages`. The result is whole on rank 0."""
        assessment = Assessment()
        if not self.team.on_main:
            return assessment
        last = averages[""]
        found = self._of_models(last)
        if AVERAGE in averages:
            found.add(self._of_running_average(averages[AVERAGE], last), AVERAGE)
        assessment.figures = found.each
        assessment.across = {name: Estimate(*value) for name, value in found.across.items()}
        return assessment

    def estimates(self, latest: Figures, assessment: Assessment) -> dict[str, Estimate]:
        """The means and 95% intervals of one round. `latest` has all its figures, by replicate."""
        ends = mean_interval(np.array([*latest.values()]), self.evaluation.config.replicates.seeds)
        found = zip(latest, map(Estimate._make, np.transpose(ends).tolist()), strict=True)
        return dict(found) | assessment.across

    def pictures(self, averages: dict[str, list[Tensor]]) -> dict[str, Tensor]:
        """Of replicate 0, from each side."""
        return {
            f"{name}/{side}": images
            for side, models in zip(SIDE_NAMES, averages[""], strict=False)
            for name, images in self.evaluation.pictures(models[0]).items()
        }

    def _of_models(self, sides: list[Tensor]) -> Risks:
        found = Risks(self.evaluation.at(sides[0]))
        for meter in self.meters:
            found.add(meter.at(sides))
        return found

    def _of_running_average(self, sides: list[Tensor], last: list[Tensor]) -> Risks:
        """Buffers are not averaged over time, so the last iterate's serve."""
        width, pairs = sides[0].shape[-1], zip(sides, last, strict=True)
        found = self._of_models([torch.cat([z.to(m.dtype), m[:, width:]], -1) for z, m in pairs])
        if len(sides) == 2:
            gap, layers = (sides[0] - sides[1]).square().cpu().numpy(), self.game.layers()
            squares = np.stack([gap[:, span].sum(-1) for span in layers.values()], -1)
            found.each |= {
                k: v for k, v in distances(layers, squares).items() if k in AVERAGE_DISTANCES
            }
        return found
