"""Tell that a run has diverged: its models are not finite, or have blown up while they are."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from distsgda.metrics.intervals import Floats

BLOW_UP = 1000
"""With bounded gradients a model moves at most linearly in time. This many times that is not."""
DISTANCES = ("distance_from_start", "consensus", "stability/argument")
LOWER_LR = "lower lr, scale the data, or project onto a bounded domain"


class Divergence(NamedTuple):
    """The round in which a run diverged, how many replicates did, and what to tell the user."""

    round: int
    replicates: int
    message: str
    has_model: bool = False
    """Whether the model itself may be sound, and so is worth keeping."""


@dataclass
class DivergenceCheck:
    """Checks each round's distances, and each evaluation's objectives."""

    start_norm: float
    objective_limit: float | None
    pace: float = 0.0
    """The distance that a sound run covers in a round at most. The first round sets it."""

    def of_block(self, rounds: range, series: Mapping[str, Floats]) -> Divergence | None:
        """Look for a model that is not finite. Each entry of both sides' enters some distance.

        `series` are [rounds, replicates].
        """
        distances = sum(series.get(name, 0) for name in DISTANCES)
        self._speeds = np.asarray(distances) / np.array(rounds)[:, None]
        self.pace = self.pace or max(1, self.start_norm, float(np.median(self._speeds[0])))
        broken = np.any(~np.isfinite([*series.values()]), axis=0)
        for place in np.flatnonzero(broken.any(1))[:1]:
            message = f"The model turned non-finite in round {rounds[place]}: {LOWER_LR}."
            return Divergence(rounds[place], int(broken[place].sum()), message)
        return None

    def of_evaluation(
        self, round: int, figures: Mapping[str, Floats], is_last: bool
    ) -> Divergence | None:
        """Look for a blow-up at the end of that block, in figures with a value a replicate."""
        if (broken := self._speeds[-1] > BLOW_UP * self.pace).any():
            far = self._speeds[-1].max() * round
            message = f"The model blew up, to a size of {far:.2g} in round {round}: {LOWER_LR}."
            return Divergence(round, int(broken.sum()), message)
        for name in ("objective/train", "objective/test", "objective/validation"):
            if (broken := ~np.isfinite(figures.get(name, []))).any():
                message = (
                    f"{name} is {figures[name][broken][0]} in round {round}, though the model is "
                    "finite: look for a row outside the loss's domain, such as a logarithm of a "
                    "negative number, or lower lr."
                )
                return Divergence(round, int(broken.sum()), message, has_model=True)
        # A run may pass the limit and come back.
        objective, limit = figures["objective/train"], self.objective_limit
        if is_last and limit is not None and (broken := objective > limit).any():
            message = (
                f"The model blew up: objective/train is {objective.max():.3g} in round {round}, "
                f"and a model that has learned stays far below {limit:.3g}. Lower lr or, for a "
                "built-in problem, leave it unset."
            )
            return Divergence(round, int(broken.sum()), message)
        return None
