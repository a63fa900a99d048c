"""A minimax problem: two players and the loss between them."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
from torch import Tensor, nn

from distsgda.data.rows import Batch
from distsgda.problems.exact import Exact
from distsgda.problems.noise import Noise
from distsgda.problems.projections import Domain
from distsgda.theory.constants import Constants

Player = nn.Module | Mapping[str, Tensor]


@dataclass
class Problem:
    """Minimise over `x`, and maximise over `y`, the mean of `loss` over the data.

    Each player is an `nn.Module` or a dict of tensors, holds the start point, and reaches every
    function below in that form. Training never changes the objects given here.
    """

    x: Player
    y: Player
    loss: Callable[..., Tensor]
    """`loss(x, y, batch)`: a scalar, the mean over the batch."""
    _: KW_ONLY
    noise: Noise | None = None
    """Noise for each sample, which the losses and `metrics` get as a fourth argument."""
    primal_loss: Callable[..., Tensor] | None = None
    """What x minimises in place of `loss`, as in the non-saturating GAN."""
    project_x: Domain = None
    project_y: Domain = None
    metrics: Callable[..., Mapping[str, Tensor]] | None = None
    """`metrics(x, y, batch)`: means over the batch, logged as NAME/train and NAME/test."""
    scores: Callable[[Any, Batch], tuple[Tensor, Tensor]] | None = None
    """`scores(x, batch)`: each row's score and its 0/1 label, from which AUC is logged."""
    pictures: Callable[[Any, Any], Mapping[str, Tensor]] | None = None
    """`pictures(x, y)`: batches of images [count, channels, height, width], from 0 to 1."""
    objective_limit: float | None = None
    """A run whose `objective/train` ends above this has blown up, and counts as diverged."""
    constants: Constants | None = None
    """Constants that hold for every sample on the whole domain, from which bounds follow."""
    exact: Exact | None = None
    """Closed forms for the objective and the risks."""
    draw: Callable[[np.random.Generator, int, int], Batch] | None = None
    """`draw(rng, worker, count)`: fresh rows, for a problem that makes its own data."""
