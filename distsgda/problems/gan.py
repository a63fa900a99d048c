"""The paper's GAN and a WGAN-GP, each with two stacks of fully connected layers."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from numbers import Integral

import numpy as np
import psutil
import torch
from torch import Tensor, nn
from torch.linalg import vector_norm
from torch.nn.functional import logsigmoid

from distsgda import randomness
from distsgda._torch import pytree
from distsgda.data.facts import DataFacts
from distsgda.data.rows import Batch
from distsgda.errors import InputError
from distsgda.problems.problem import Normal, Problem, require

GRID_SIZE = 64
MOST_LAYERS, MOST_UNITS = 1000, 10**7
BYTES_PER_PARAMETER = 24
"""The least that a run takes, with one worker and no shadow: six copies in float32."""


def gan(
    *,
    data: DataFacts,
    latent: int = 128,
    widths: Sequence[int] = (256, 512, 1024),
    saturating: bool = True,
) -> Problem:
    """f = log D(real) + log(1 − D(G(noise))), with the generator as x."""
    generator, discriminator = networks(data, latent, widths)
    # The discriminator keeps its smaller start, or it would win before the generator has moved.
    generator = _with_he_start(generator)

    def loss(x: nn.Module, y: nn.Module, batch: Batch, noise: Tensor) -> Tensor:
        real, fake = judge(y, images_of(batch), x(noise))
        return (logsigmoid(real) + logsigmoid(-fake)).mean()

    def non_saturating(x: nn.Module, y: nn.Module, batch: Batch, noise: Tensor) -> Tensor:
        return -logsigmoid(y(x(noise))).mean()

    return Problem(
        generator,
        discriminator,
        loss,
        noise=Normal(latent),
        primal_loss=None if saturating else non_saturating,
        pictures=sampler(data, latent),
    )


def networks(data: DataFacts, latent: int, widths: Sequence[int]) -> tuple[nn.Module, nn.Module]:
    """A generator with values between −1 and 1, and its mirror image with one output."""
    pixels = math.prod(data.image_shape) if data.image_shape else data.features
    if pixels is None or data.sparse:
        raise InputError("A GAN needs dense rows of numbers: use data=digits or data=mnist.")
    if (size := math.sqrt((data.mean_square_norm or 0) / pixels)) > 2:
        raise InputError(
            f"The generator makes values between -1 and 1, and the data's are about {size:.3g} in "
            "size: scale the rows to that range, as in pixels / 127.5 - 1."
        )
    _check_size(latent, widths, pixels)
    generator = _layers(latent, *widths, pixels).append(nn.Tanh())
    return generator, _layers(pixels, *reversed(widths), 1)


def _check_size(latent: int, widths: Sequence[int], pixels: int) -> None:
    """Before any layer is allocated."""
    units = f"1 to {MOST_UNITS:,}"
    require("latent", latent, 1 <= latent <= MOST_UNITS, units)
    is_list = isinstance(widths, Sequence) and len(widths) <= MOST_LAYERS
    if not is_list or not all(isinstance(w, Integral) and 1 <= w <= MOST_UNITS for w in widths):
        raise InputError(
            f"problem.widths must be a list of at most {MOST_LAYERS:,} whole numbers from {units}."
        )
    layers = (*pairwise((latent, *widths, pixels)), *pairwise((pixels, *reversed(widths), 1)))
    size = sum((int(inputs) + 1) * int(outputs) for inputs, outputs in layers)
    if size > (most := psutil.virtual_memory().total // BYTES_PER_PARAMETER):
        raise InputError(
            f"The networks have {size:,} parameters, and this host's memory holds at most "
            f"{most:,} in training: lower problem.widths or problem.latent."
        )


def images_of(batch: Batch) -> Tensor:
    """A batch's images as flat rows, whether or not labels come with them."""
    return pytree.tree_leaves(batch)[0].flatten(1)


def judge(critic: nn.Module, real: Tensor, fake: Tensor) -> tuple[Tensor, ...]:
    """The critic's outputs on both batches, from one pass, which reads its weights once."""
    return critic(torch.cat([real, fake])).chunk(2)


def sampler(data: DataFacts, latent: int) -> Callable[..., dict[str, Tensor]] | None:
    """The problem's `pictures`, from fixed noise, so that they compare across rounds and sides."""
    shape = data.image_shape
    if shape is None:
        return None

    def pictures(x: nn.Module, y: nn.Module) -> dict[str, Tensor]:
        keys = randomness.keys(0, randomness.Stream.EVALUATION, np.arange(GRID_SIZE))
        noise = Normal(latent).draw(keys, torch.float64).to(next(x.parameters()))
        return {"samples": (x(noise).reshape(-1, 1, *shape) + 1) / 2}

    return pictures


def _layers(*widths: int) -> nn.Sequential:
    stack = nn.Sequential()
    for number, (inputs, outputs) in enumerate(pairwise(widths), start=1):
        if number > 1:
            stack.add_module(f"relu{number - 1}", nn.LeakyReLU(0.2))
        stack.add_module(f"fc{number}", nn.Linear(inputs, outputs))
    return stack


def _with_he_start(network: nn.Module) -> nn.Module:
    """torch's own start shrinks the signal in each layer, and plain SGDA then learns one image."""
    for layer in network.modules():
        if isinstance(layer, nn.Linear):
            nn.init.kaiming_normal_(layer.weight, a=0.2)
            nn.init.zeros_(layer.bias)
    return network


def wgan_gp(
    *, data: DataFacts, latent: int = 32, widths: Sequence[int] = (128, 256), penalty: float = 10.0
) -> Problem:
    """f = D(real) − D(fake) − penalty·(‖∇D(mix)‖ − 1)², with mix uniform between real and fake.

    The generator is x. As is usual, it gets no gradient from the penalty.
    """
    require("penalty", penalty, 0 <= penalty < math.inf, "at least 0")
    generator, critic = networks(data, latent, widths)

    def distance(y: nn.Module, real: Tensor, fake: Tensor) -> Tensor:
        on_real, on_fake = judge(y, real, fake)
        return (on_real - on_fake).mean()

    def loss(x: nn.Module, y: nn.Module, batch: Batch, noise: Tensor) -> Tensor:
        real, fake = images_of(batch), x(noise[:, :latent])
        share = torch.special.ndtr(noise[:, latent:])  # The last entry, made uniform.
        mix = torch.lerp(real, fake.detach(), share).requires_grad_()
        (slope,) = torch.autograd.grad(y(mix).sum(), mix, create_graph=True)
        return distance(y, real, fake) - penalty * (vector_norm(slope, dim=1) - 1).square().mean()

    def metrics(x: nn.Module, y: nn.Module, batch: Batch, noise: Tensor) -> dict[str, Tensor]:
        return {"wasserstein": distance(y, images_of(batch), x(noise[:, :latent]))}

    return Problem(
        generator,
        critic,
        loss,
        noise=Normal(latent + 1),
        metrics=metrics,
        pictures=sampler(data, latent),
    )
