"""`Problem`, which states a minimax problem, and the kinds of noise that it may declare."""

import math
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from distsgda import randomness
from distsgda.data.rows import Batch
from distsgda.errors import InputError
from distsgda.problems.exact import Exact
from distsgda.problems.projections import Domain
from distsgda.theory.constants import Constants

Player = nn.Module | Mapping[str, Tensor]


@dataclass
class Problem:
    """A minimax problem: minimise over `x`, and maximise over `y`, the mean of `loss` on the data.

    Args:
        x: The start of the minimising player: an `nn.Module` or a dict of tensors. Every function
            below gets the player in that form. Training never changes the object given here.
        y: The same for the maximising player.
        loss: `loss(x, y, batch)`: a scalar, the mean over the batch.
        noise: Noise for each sample, which the losses and `metrics` get as a fourth argument.
        primal_loss: What x minimises in place of `loss`, as in the non-saturating GAN.
        project_x: A projection such as `Ball`, or a dict of them by tensor, to follow each step.
        project_y: The same for y.
        metrics: `metrics(x, y, batch)`: scalars by name, logged as NAME/train, NAME/test and
            NAME/validation. One that is not a batch mean, such as F1, is taken over the whole set.
        scores: `scores(x, batch)`: each row's score and its 0/1 label, from which AUC is logged.
        pictures: `pictures(x, y)`: images [count, channels, height, width] from 0 to 1, by name.
        objective_limit: A run whose `objective/train` ends above this counts as diverged.
        constants: Constants that hold for every sample on the whole domain, which give bounds.
        exact: Closed forms for the objective and the risks.
        draw: `draw(rng, worker, count)`: fresh rows, for a problem that makes its own data.

    Example:
        >>> def loss(x, y, batch):
        ...     return (y["v"] * (x["w"] - batch) - y["v"] ** 2 / 2).mean()
        >>> problem = distsgda.Problem({"w": torch.zeros(())}, {"v": torch.zeros(())}, loss)
        >>> result = distsgda.train(problem, data=torch.ones(200), lr=0.2, progress=False)
        >>> round(float(result.x["w"]), 2)
        1.0
    """

    x: Player
    y: Player
    loss: Callable[..., Tensor]
    _: KW_ONLY
    noise: "Noise | None" = None
    primal_loss: Callable[..., Tensor] | None = None
    project_x: Domain = None
    project_y: Domain = None
    metrics: Callable[..., Mapping[str, Tensor]] | None = None
    scores: Callable[[Any, Batch], tuple[Tensor, Tensor]] | None = None
    pictures: Callable[[Any, Any], Mapping[str, Tensor]] | None = None
    objective_limit: float | None = None
    constants: Constants | None = None
    exact: Exact | None = None
    draw: Callable[[np.random.Generator, int, int], Batch] | None = None


@dataclass(init=False)
class Noise:
    """Noise for each sample of a batch, which is drawn by key and so is shared by twins."""

    shape: tuple[int, ...]

    def __init__(self, *shape: int) -> None:
        self.shape = shape

    def draw(
        self, keys: randomness.Keys, dtype: torch.dtype, device: torch.device | None = None
    ) -> Tensor:
        """One draw for each key: a tensor of the shape [*keys.shape, *self.shape]."""
        count = math.prod(self.shape)
        if device is None or device.type == "cpu":
            entries = randomness.fold(keys[..., None], np.arange(count))
            values = torch.from_numpy(randomness.uniform(entries))
        else:
            parents = torch.from_numpy(keys.view(np.int64)).to(device, non_blocking=True)[..., None]
            bits = randomness.fold_on_device(parents, torch.arange(count, device=device))
            values = ((bits >> 12) & (2**52 - 1)).double().add_(0.5).mul_(2.0**-52)
        return self.from_uniform(values).to(dtype).reshape(*keys.shape, *self.shape)

    def from_uniform(self, values: Tensor) -> Tensor:
        """The inverse of the distribution function."""
        raise NotImplementedError


class Uniform(Noise):
    """Independent uniform noise between 0 and 1, for `Problem(noise=...)`.

    Args:
        *shape: The shape for one sample. The loss gets a tensor of the shape [batch, *shape].

    Example:
        >>> distsgda.Uniform(3)
        Uniform(shape=(3,))
    """

    def from_uniform(self, values: Tensor) -> Tensor:
        return values


class Normal(Noise):
    """Independent standard normal noise, for `Problem(noise=...)`.

    Args:
        *shape: The shape for one sample. The loss gets a tensor of the shape [batch, *shape].

    Example:
        >>> distsgda.Normal(128)
        Normal(shape=(128,))
    """

    def from_uniform(self, values: Tensor) -> Tensor:
        return values.mul_(2).sub_(1).erfinv_().mul_(math.sqrt(2))


def require(option: str, value: float, holds: bool, wanted: str) -> None:
    """Refuse the value of a built-in problem's option, unless the condition holds."""
    if not holds:
        raise InputError(f"problem.{option}={value} is not allowed: use {wanted}.")
