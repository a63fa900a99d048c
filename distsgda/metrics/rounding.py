"""Whether the distance between the twins is mostly rounding error."""

import math
import re
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from distsgda.metrics.intervals import Floats

MARK = "mostly rounding"
ADVICE = (
    "Rounding may make up most of the distance between the twins: use dtype=float64, "
    "or an S′ that differs more."
)
WALK_FACTOR = 0.15
"""Calibrated against float64 runs: above the resulting level, float32 was within a quarter."""


def rounding_level(models: Tensor, start: Tensor, steps: int, workers: int) -> Floats:
    """For each model, the distance that rounding alone can put between it and its twin.

    Twins that differ round each step differently. The errors add up as a random walk, and the
    workers' average cancels a part of them. An entry that never moves is never rounded.
    """
    walk = max(1.0, WALK_FACTOR * math.sqrt(steps / workers))
    moved = (torch.where(z != start, z, 0) for z in models[:, : len(start)])
    sizes = np.array([float(torch.linalg.vector_norm(z)) for z in moved])
    return torch.finfo(models.dtype).eps * walk * sizes


def mostly_rounding(figures: Mapping[str, Floats], level: Floats) -> list[str]:
    """The stability figures to mark. Twins that are exactly equal have no rounding error."""
    distances = figures.get("stability/argument")
    if distances is None or not 0 < distances.sum() < level[distances > 0].sum():
        return []
    pattern = "(average/)?(estimate/)?stability/.+"
    return [name for name, v in figures.items() if re.fullmatch(pattern, name) and np.any(v)]
