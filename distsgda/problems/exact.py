"""Closed forms that a problem may offer for its objective and its risks.

They work from moments: weighted sums over rows, which add up over processes. After that one sum,
an evaluation needs neither rows nor communication. Everything here is NumPy, in float64.
A pool is a weighted set of replicates, such as all or half of them, that shares one best response.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from distsgda.data.shards import Sample

Floats = NDArray[np.float64]


class Points(NamedTuple):
    """One model for each replicate: the players' tensors, as [datasets, seeds, …]."""

    x: dict[str, Floats]
    y: dict[str, Floats]


Replies = Callable[[], Mapping[str, Points | Tensor]]
"""Gives the points at which F takes the values `upper`, `lower` and `minimum`, by those names.

A tensor has one model a replicate, and points may leave axes to broadcasting.
"""


@dataclass(frozen=True)
class Responses:
    """What the best responses to each replicate's (x, y) achieve, as [datasets, seeds].

    F is that replicate's own objective. A supremum that is not attained is infinite.
    """

    value: Floats
    """F(x, y)."""
    upper: Floats
    """sup F(x, ·): the primal risk."""
    lower: Floats
    """inf F(·, y)."""
    minimum: Floats
    """The least primal risk that any x has."""
    pooled: Floats
    """[pools, datasets, seeds]: F(x, y*) − F(x*, y), with one (x*, y*) for each pool.

    That pair maximises the pool's weighted mean of this difference.
    """
    replies: Replies | None = None
    """Without them, a population risk on test rows has no interval."""


Objective = Callable[[Points], Responses]


class Exact(Protocol):
    """The interface of a problem's closed forms, for `Problem(exact=...)`."""

    @property
    def size(self) -> int:
        """The count of moments for one data construction."""

    @property
    def population(self) -> Floats | None:
        """The population's moments, if they are known. Otherwise the test data stands in."""

    @property
    def weak_differences(self) -> Callable[[Points, Points, Floats], Floats] | None:
        """From the models on S and S′ and [pools, seeds] weights, [pools, datasets, seeds].

        The loss differences of weak stability, at the responses and samples that are worst for
        the pool's mean within each data construction.
        """

    def moments(self, sample: Sample) -> Floats:
        """This process's part of the moments, as [len(sample.rows), size]."""

    def objective(self, moments: Floats, pools: Floats) -> Objective:
        """Prepare F from [datasets or 1, size] moments and [pools, datasets, seeds] weights."""
