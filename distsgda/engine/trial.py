"""A few plain steps before training, which show how the step behaves and what it should give."""

import warnings
from collections.abc import Sequence
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.linalg import vector_norm

from distsgda import seeding
from distsgda.data.rows import Rows
from distsgda.engine.cache import cache_folder
from distsgda.engine.draws import Draw, Draws
from distsgda.engine.stack import Z
from distsgda.engine.step import STATE, LocalStep
from distsgda.errors import InputError
from distsgda.problems.originals import refuse_originals
from distsgda.problems.python_state import PythonState
from distsgda.seeding import global_state, seed_globals

LEAST_RATES = (0.01, 0.007)
"""Large enough for the change to stand out from rounding, and different for x and y."""
TOLERANCES = {torch.float32: 2e-2, torch.float64: 1e-6}
"""Of a tensor's change. In float32, rounding can put a unit on the other side of a ReLU."""
REPEATS_WITH_STATE = 16
"""Enough to meet a penalty that is applied only every so many calls."""


class Trial:
    """`draw` takes the first replica from `before` to `expected`.

    That is its second step, from a point near the start: gradients often vanish at the start
    itself, and a rule's state has no effect yet.
    """

    @cache_folder()  # Users' code may import torch's compiler, as activation checkpointing does.
    def __init__(self, step: LocalStep, table: Rows, draws: Draws) -> None:
        self.step, self.table, self.size = step, table, draws.batch_sizes[0]
        self.seed = draws.loss_seeds(1)[0]
        first, second = draws.between(0, 2)
        rates = second.given.rates.maximum(second.given.rates.new_tensor(LEAST_RATES))
        self.draw = second._replace(given=second.given._replace(rates=rates))
        nearby = self._near_the_start()
        _, batch, given = self._arguments(nearby, first)
        refuse_originals(step.game, batch, *given.noise)

        self.is_random = False
        self._first = nearby, first
        self.before = self._take(nearby, first)
        if seeding.is_isolated() and self._needs_global_generators():
            seeding.use_global_generators()
            self.before = self._take(nearby, first)
        state = step.game.python_state(step.rule)
        self.expected = self._take(self.before, self.draw)
        self.keeps_state = step.game.python_state(step.rule).may_differ_from(state)
        self.may_change = self.keeps_state or (self.is_random and seeding.is_exposed())
        """Whether the same step could give another result later in the run."""
        for _ in range(REPEATS_WITH_STATE if self.may_change else 1):
            self.require_same_again()
        if not self.may_change:
            del self._first  # Nothing asks again, and it is as large as a replica.
        self._check_round_end()
        self._point_out_missing_gradients(first.given.rates)

    def arguments(self) -> tuple[Any, ...]:
        return self._arguments(self.before, self.draw)

    def require_same_again(self) -> None:
        """Twins take turns with one Python function, so its memory would pass for instability."""
        if self._repeats():
            return
        message = (
            "The same step gave two results, so the loss or the rule depends on a counter, an "
            "iterator, a stored tensor or an unseeded generator, which all workers and twins would "
            "share. Keep such values in a module's buffer or in the rule's state."
        )
        if self.is_random and seeding.is_exposed():
            message += (
                f" Or another thread ({', '.join(seeding.other_threads())}) draws from a global "
                "generator that the step uses: give the step or that thread a generator of its own."
            )
        raise InputError(message)

    def accepts(self, found: Sequence[Tensor]) -> bool:
        """Whether each tensor has changed as it should, however small the change is."""
        dtype, rest = self.step.game.dtype, zip(found, self.expected, self.before, strict=True)
        tolerance, rounding = TOLERANCES[dtype], 8 * torch.finfo(dtype).eps
        for slot in self.step.slots.values():
            sizes = [_sizes(*tensors) for tensors in islice(rest, len(slot.packing.spans))]
            # A gradient that is 0 in theory, as of a bias before BatchNorm, is all rounding.
            floor = 1e-3 * max((change for _, change, _ in sizes), default=0)
            for error, change, value in sizes:
                if not error <= tolerance * (change + floor) + rounding * value:
                    return False
        return True

    def _repeats(self) -> bool:
        return all(map(_identical, self._take(*self._first), self.before))

    def _needs_global_generators(self) -> bool:
        """As after `from random import gauss`, whose draws no generator of the run's can serve."""
        reached = self.step.game.python_state(self.step.rule).objects
        return any(id(shared) in reached for shared in seeding.GLOBAL) or not self._repeats()

    def _point_out_missing_gradients(self, rates: Tensor) -> None:
        """Not a refusal, since a player may be unused on purpose, or only on some batches."""
        game = self.step.game
        waiting = {name[0] for name in game.trained.spans} - game.with_gradient
        for player, rate in zip("xy", rates.tolist(), strict=True):
            if player in waiting and rate > 0:
                loss = "primal_loss" if player == "x" and game.problem.primal_loss else "loss"
                warnings.warn(
                    f"{player} gets no gradient from the {loss}, and so will not learn: look for "
                    f".detach() or torch.no_grad(). If {player} is not needed, give {player}={{}}.",
                    stacklevel=1,
                )

    def _arguments(self, leaves: Sequence[Tensor], draw: Draw) -> tuple[Any, ...]:
        batch = self.table.take(draw.rows[0][0, : self.size])
        return [leaf.clone() for leaf in leaves], batch, draw.given.of(0)

    def _take(self, leaves: Sequence[Tensor], draw: Draw) -> list[Tensor]:
        seed_globals(self.seed)
        generators = global_state()
        values = [value.detach() for value in self.step(*self._arguments(leaves, draw))]
        self.is_random |= global_state() != generators
        return values

    def _near_the_start(self) -> list[Tensor]:
        game, generator = self.step.game, torch.Generator().manual_seed(0)

        def shaken(tensor: Tensor) -> Tensor:
            noise = torch.rand(tensor.shape, generator=generator, dtype=tensor.dtype).to(tensor)
            return tensor + 0.01 * (noise - 0.5) * torch.where(tensor == 0, 1, tensor)

        moved = []
        for name, slot in self.step.slots.items():
            start = game.start.new_zeros(slot.packing.width) if slot.start is None else slot.start
            tensors = [view.clone() for view in slot.packing.views(start).values()]
            if name == Z:
                tensors = game.ordered(game.project(game.point(tensors).map(shaken)))
            elif name.startswith(STATE):  # Adam would magnify rounding, if it divided by 0.
                tensors = [tensor + 1e-6 for tensor in tensors]
            moved += tensors
        return moved

    def _check_round_end(self) -> None:
        """It acts on each side in turn, outside the seeded loop."""
        rule = self.step.rule
        if rule.acts_at_round_end:
            generators, state = global_state(), PythonState(rule).digest
            self.step.end_round([leaf.clone() for leaf in self.before], 1)
            if (global_state(), PythonState(rule).digest) != (generators, state):
                raise InputError(
                    "The algorithm's end_round draws random numbers or keeps values in Python, "
                    "which would tell twins apart: keep step.noise, or the values, in the state."
                )


def _identical(found: Tensor, expected: Tensor) -> bool:
    return torch.equal(found, expected) or torch.equal(found.nan_to_num(), expected.nan_to_num())


def _sizes(found: Tensor, expected: Tensor, before: Tensor) -> list[float]:
    """The norms of the error, the change and the value, where the plain step stayed finite."""
    vectors = found - expected, expected - before, expected
    norms = [float(vector_norm(vector)) for vector in vectors]
    if norms[1] < float("inf"):
        return norms
    finite = vectors[1].isfinite()
    return [float(vector_norm(vector[finite].double())) for vector in vectors]
