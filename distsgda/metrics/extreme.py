"""`perturb=extreme`: a cheap search for the replacements that push the twins furthest apart.

Replacing ξ by ξ′ pushes a worker along H(ξ′) − H(ξ). Random replacements push in unrelated
directions, which mostly cancel in the average. The search lengthens the sum of the pushes, by
turns choosing each worker's best pair for a direction and taking the sum as the next direction.
It looks at the start point only, and never at the run's sampling, so the bounds still cover it.
"""

import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distsgda import randomness
from distsgda.data.shards import Indices, Shards
from distsgda.errors import raise_if_out_of_memory
from distsgda.problems.functional import FunctionalProblem
from distsgda.randomness import Stream
from distsgda.seeding import seed_globals

_PLACES, _PASSES, _COMPANIONS = 64, 4, 7


def some_places(shards: Shards, count: int) -> tuple[Indices, Indices]:
    """Places in each shard, from the one that S′ replaces onwards, and their rows."""
    places = (shards.position[..., None] + np.arange(count)) % shards.sizes[..., None]
    return places, np.take_along_axis(shards.rows, places, -1)


def common_noise(functional: FunctionalProblem, seed: int, rows: int) -> list[Tensor]:
    """The problem's declared noise, alike for all rows, so that they differ by their data alone."""
    return functional.noise(randomness.keys(seed, Stream.SEARCH).repeat(rows))


def companions(shards: Shards, functional: FunctionalProblem, seed: int) -> Indices:
    """The rows that join each row that a search tries, as [workers, datasets, count].

    There are none unless the loss needs a batch, as batch normalisation without running
    statistics does. They are then the rows that follow the replaced one in the worker's shard.
    """
    seed_globals(seed)
    row = shards.table.take(torch.tensor(shards.rows[0, 0, :1]))
    z, buffers = functional.unpack(functional.start_model())
    noise = common_noise(functional, seed, 1)
    try:
        with functional.evaluating(), warnings.catch_warnings(action="ignore"):
            loss = functional.call(functional.problem.loss, z, buffers, row, *noise)
            takes_one_row = bool(loss.isfinite().all())
    except (ValueError, IndexError, ZeroDivisionError):
        takes_one_row = False
    return some_places(shards, 1 if takes_one_row else 1 + _COMPANIONS)[1][..., 1:]


def extreme_shards(
    shards: Shards, functional: FunctionalProblem, total: Callable[[Tensor], Tensor], seed: int
) -> Shards:
    """The shards with the replacements that the search finds. A side's processes all call it."""
    others = companions(shards, functional, seed)
    places, rows = some_places(shards, _PLACES)
    position, replacement = shards.position.copy(), shards.replacement.copy()
    workers = np.arange(len(rows))
    for dataset in range(rows.shape[1]):
        losses = _RowLosses(functional, shards, others[:, dataset], seed)
        own, spares = rows[:, dataset], shards.spares[:, dataset]
        old = new = np.zeros_like(workers)
        for _ in range(_PASSES):
            with functional.evaluating():
                push = losses.gradient(spares[workers, new]) - losses.gradient(own[workers, old])
                slopes = losses.slopes(np.hstack([own, spares]), total(push))
            old, new = slopes[:, :_PLACES].argmin(1), slopes[:, _PLACES:].argmax(1)
        chosen = shards.perturbed[:, dataset]
        position[chosen, dataset] = places[workers, dataset, old][chosen]
        replacement[chosen, dataset] = spares[workers, new][chosen]
    return replace(shards, position=position, replacement=replacement)


class _RowLosses:
    """The loss of single rows near the start point. Rows come by worker, along the first axis."""

    def __init__(
        self, functional: FunctionalProblem, shards: Shards, others: Indices, seed: int
    ) -> None:
        self.functional, self.table, self.others = functional, shards.table, others
        self.seed, self.noise = seed, common_noise(functional, seed, rows=1 + others.shape[1])

    def gradient(self, rows: Indices) -> Tensor:
        """The sum over the rows. The sign by which H differs from it changes no length."""
        point = self.functional.start.clone().requires_grad_()
        with torch.enable_grad():
            total = self._losses(point, rows).sum()
        return torch.autograd.grad(total, point)[0] if total.requires_grad else point.detach() * 0

    def slopes(self, rows: Indices, direction: Tensor) -> Any:
        """A multiple of each row's gradient along the direction, by central differences."""
        start = self.functional.start
        length = torch.finfo(start.dtype).eps ** (1 / 3) * (1 + start.norm())
        move = length * torch.nn.functional.normalize(direction, dim=0)
        ahead, behind = (self._losses(start + sign * move, rows) for sign in (1, -1))
        return (ahead - behind).reshape(rows.shape).numpy(force=True)

    def _losses(self, point: Tensor, rows: Indices) -> Tensor:
        functional = self.functional
        z, buffers = functional.unpack(torch.cat([point, functional.start_buffers]))
        buffers = {name: buffer.detach() for name, buffer in buffers.items()}

        def loss(batch: Any) -> Tensor:
            seed_globals(self.seed)
            noise = (part.clone() for part in self.noise)
            return functional.call(functional.problem.loss, z, dict(buffers), batch, *noise).sum()

        others = self.others.repeat(rows.size // len(rows), axis=0)
        index = torch.as_tensor(np.hstack([rows.reshape(-1, 1), others]), device=functional.device)
        try:
            return torch.vmap(loss, randomness="same")(self.table.take(index))
        except RuntimeError as error:  # The loss branches on its data, or changes a tensor.
            raise_if_out_of_memory(error)
            return torch.stack([loss(self.table.take(row)) for row in index])
