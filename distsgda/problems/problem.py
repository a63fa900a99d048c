"""Noise that a problem declares, so that it is drawn by key and shared between twins."""

import math
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from distsgda import randomness
from distsgda.data.rows import Batch
from distsgda.problems.exact import Exact
from distsgda.problems.projections import Domain
from distsgda.theory.constants import Constants


@dataclass(init=False)
class Noise:
    """Independent entries of the given shape, for each sample of a batch."""

    shape: tuple[int, ...]

    def __init__(self, *shape: int) -> None:
        self.shape = shape

    def draw(self, keys: randomness.Keys, dtype: torch.dtype) -> Tensor:
        """One draw for each key: a tensor of the shape [*keys.shape, *self.shape]."""
        entries = randomness.fold(keys[..., None], np.arange(math.prod(self.shape)))
        values = self.from_uniform(torch.from_numpy(randomness.uniform(entries)))
        return values.to(dtype).reshape(*keys.shape, *self.shape)

    def from_uniform(self, values: Tensor) -> Tensor:
        """The inverse of the distribution function."""
        raise NotImplementedError


class Uniform(Noise):
    """`Uniform(3)` gives the loss a [batch, 3] tensor of numbers between 0 and 1."""

    def from_uniform(self, values: Tensor) -> Tensor:
        return values


class Normal(Noise):
    """`Normal(128)` gives the loss a [batch, 128] tensor of standard normal numbers."""

    def from_uniform(self, values: Tensor) -> Tensor:
        return values.mul_(2).sub_(1).erfinv_().mul_(math.sqrt(2))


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
