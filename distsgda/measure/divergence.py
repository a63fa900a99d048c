"""Tell that a run has diverged: its models are not finite, or have blown up while they are."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from distsgda.measure.intervals import Floats

BLOW_UP = 1000
"""With bounded gradients a model moves at most linearly in time. This many times that is not."""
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

    def of_distances(self, rounds: range, series: Mapping[str, Floats]) -> Divergence | None:
        """`series` are [rounds, replicates]. Every entry of both sides' models enters one."""
        non_finite = np.any(~np.isfinite([*series.values()]), axis=0)
        distance = series["distance_from_start"] + series["consensus"]
        speed = (distance + series.get("stability/argument", 0)) / np.array(rounds)[:, None]
        self.pace = self.pace or max(1, self.start_norm, float(np.median(speed[0])))
        broken = non_finite | (speed > BLOW_UP * self.pace)
        for place in np.flatnonzero(broken.any(1))[:1]:
            round, far = rounds[place], distance[place].max()
            what = "turned non-finite" if non_finite[place].any() else f"blew up to {far:.2g}"
            message = f"The model {what} in round {round}: {LOWER_LR}."
            return Divergence(round, int(broken[place].sum()), message)
        return None

    def of_objectives(
        self, round: int, figures: Mapping[str, Floats], is_last: bool
    ) -> Divergence | None:
        """`figures` have a value for each replicate. A run may pass the limit and come back."""
        for name in ("objective/train", "objective/test"):
            if (broken := ~np.isfinite(figures.get(name, []))).any():
                message = (
                    f"{name} is {figures[name][broken][0]} in round {round}, though the model is "
                    "finite: look for a row outside the loss's domain, such as a logarithm of a "
                    "negative number, or lower lr."
                )
                return Divergence(round, int(broken.sum()), message, has_model=True)
        objective, limit = figures["objective/train"], self.objective_limit
        if is_last and limit is not None and (broken := objective > limit).any():
            message = (
                f"The model blew up: objective/train is {objective.max():.3g} in round {round}, "
                f"and a model that has learned stays far below {limit:.3g}. Lower lr or, for a "
                "built-in problem, leave it unset."
            )
            return Divergence(round, int(broken.sum()), message)
        return None
