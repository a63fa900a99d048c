"""Whether the distance between the twins is mostly rounding error."""

import math

import torch
from torch import Tensor

ADVICE = "the distance between the twins may be mostly rounding error: repeat with dtype=float64"
MARK = "mostly rounding"
FACTOR = 0.25


def is_mostly_rounding(
    models: Tensor, twins: Tensor, distances: Tensor, steps: int, workers: int
) -> bool:
    """Whether rounding alone could have put the twins as far apart as they are, on average.

    Once twins differ in an entry, each step rounds it differently on the two sides. The errors add
    up as a random walk, and the workers' average cancels a part of them. Twins that are exactly
    equal have no such error. `models` and `twins` are [replicates, parameters].
    """
    sizes = torch.where(models != twins, models, 0).double().norm(dim=1)
    walk = math.sqrt(1 + steps / workers)
    floor = FACTOR * torch.finfo(models.dtype).eps * walk * sizes.mean()
    return bool(0 < distances.mean() < floor)
