"""A few plain steps before training, which show how the step behaves and what it should give."""

import warnings
from collections.abc import Sequence
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.linalg import vector_norm

from distsgda import seeding
from distsgda.algorithms.optimizers import OPTIMIZER_STATE
from distsgda.data.rows import Rows
from distsgda.engine.draws import Draw, Draws
from distsgda.engine.kernel_cache import cache_folder
from distsgda.engine.stack import RULE_STATE, Z
from distsgda.engine.step import LocalStep
from distsgda.engine.tracing import DRAWS, Untraceable, trace_step, transforming
from distsgda.errors import InputError
from distsgda.problems.checks import require_use_of_arguments
from distsgda.seeding import global_state, seed_globals

LEAST_RATES = (0.01, 0.007)
"""Large enough for the change to stand out from rounding, and different for x and y."""
TOLERANCES = {torch.float32: 2e-2, torch.float64: 1e-6}
"""Of a tensor's change. In float32, rounding can put a unit on the other side of a ReLU."""
KEEPS_STATE = "it keeps values in Python from one call to the next"
BEGAN_WITHOUT_KEYS = f"{DRAWS}, and the run in this folder began with the loop's draws"
REPEATS_WITH_STATE = 16
"""Enough to meet a penalty that is applied only every so many calls."""


class Trial:
    """Plain steps of the first replica, which refuse unusable code and check the fast engines.

    `second_draw` takes it from `before` to `expected`. That is its second step, from a point
    near the start: gradients often vanish at the start itself, and a rule's state has no
    effect yet.
    """

    @cache_folder()  # Users' code may import torch's compiler, as activation checkpointing does.
    def __init__(
        self, step: LocalStep, table: Rows, draws: Draws, allows_keys: bool = True
    ) -> None:
        """`allows_keys` is false for a stored run that drew from the seeded generators."""
        self.step, self.table, self.size = step, table, draws.row_counts[0]
        self.seed = draws.loss_seeds(1)[0]
        (first,), self.draw = draws.between(0, 1), self.second_draw(draws)
        nearby = self._near_the_start()
        _, rows, given = self._arguments(nearby, first)
        require_use_of_arguments(step.functional, step.batch_of(rows, 0), *given.noise[:1])

        self.is_random = False
        self._first = nearby, first
        self.repeat_first_step()
        if seeding.is_isolated() and self._needs_global_generators():
            seeding.use_global_generators()
            self.repeat_first_step()
        state = step.functional.python_state(step.rule, step.hooks)
        self.expected = self._take(self.before, self.draw)
        self.keeps_state = step.functional.python_state(step.rule, step.hooks).may_differ_from(
            state
        )
        declared = next(filter(None, (hook.needs_loop for hook in step.hooks)), None)
        self.obstacle = KEEPS_STATE if self.keeps_state else declared
        """Why the step needs the loop, if that is known already."""
        self.graph: GraphModule | None = None
        """The step's trace, if the trial has needed it."""
        if self.is_random and not self.obstacle:
            self.obstacle = self._try_keys(draws) if allows_keys else BEGAN_WITHOUT_KEYS
        self.may_change = self.keeps_state or (self.is_random and seeding.is_exposed())
        """Whether the same step could give another result later in the run."""
        for _ in range(REPEATS_WITH_STATE if self.may_change else 1):
            self.require_same_again()
        if not self.may_change:
            del self._first  # Nothing asks again, and it is as large as a replica.
        self._point_out_missing_gradients(first.given.rates)

    @staticmethod
    def second_draw(draws: Draws) -> Draw:
        """The draw of the second step, with rates that make its change stand out."""
        (draw,) = draws.between(1, 2)
        rates = draw.given.rates.maximum(draw.given.rates.new_tensor(LEAST_RATES))
        return draw._replace(given=draw.given._replace(rates=rates))

    def arguments(self) -> tuple[Any, ...]:
        """The step's arguments at `before`, to trace it with."""
        return self._arguments(self.before, self.draw)

    def repeat_first_step(self) -> None:
        """Take the step again that `require_same_again` compares with."""
        self.before = self._take(*self._first)

    def require_same_again(self) -> None:
        """Refuse a step whose result changes: it would pass for instability."""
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
        dtype, rest = (
            self.step.functional.dtype,
            zip(found, self.expected, self.before, strict=True),
        )
        tolerance, rounding = TOLERANCES[dtype], 8 * torch.finfo(dtype).eps
        for slot in self.step.step_slots.values():
            sizes = [_sizes(*tensors) for tensors in islice(rest, len(slot.packing.spans))]
            # A gradient that is 0 in theory, as of a bias before BatchNorm, is all rounding.
            floor = 1e-3 * max((change for _, change, _ in sizes), default=0)
            for error, change, value in sizes:
                if not error <= tolerance * (change + floor) + rounding * value:
                    return False
        return True

    def _try_keys(self, draws: Draws) -> str | None:
        """Let the step draw by key, in every engine, or return why it cannot be traced then.

        Such a step runs in the loop in every layout, where seeded generators are quicker.
        """
        plain = self._first, self.draw, self.before, self.expected
        self.step.is_keyed, self.is_random = True, False
        (first,), self.draw = draws.between(0, 1), self.second_draw(draws)
        self._first = self._first[0], first
        try:
            with transforming():
                self.repeat_first_step()
                self.expected = self._take(self.before, self.draw)
                if self.is_random:
                    raise Untraceable(f"{DRAWS} with NumPy or Python")
                self.graph = trace_step(self.step, *self.arguments())
        except Untraceable as obstacle:
            self.step.is_keyed, self.is_random = False, True
            self._first, self.draw, self.before, self.expected = plain
            return str(obstacle)
        return None

    def _repeats(self) -> bool:
        return all(map(_identical, self._take(*self._first), self.before))

    def _needs_global_generators(self) -> bool:
        """As after `from random import gauss`, whose draws no generator of the run's can serve."""
        reached = self.step.functional.python_state(self.step.rule).objects
        return any(id(shared) in reached for shared in seeding.GLOBAL) or not self._repeats()

    def _point_out_missing_gradients(self, rates: Tensor) -> None:
        """Not a refusal, since a player may be unused on purpose, or only on some batches."""
        functional = self.step.functional
        waiting = {name[0] for name in functional.trained.spans} - functional.with_gradient
        for player, rate in zip("xy", rates.tolist(), strict=True):
            if player in waiting and rate > 0:
                loss = "primal_loss" if player == "x" and functional.problem.primal_loss else "loss"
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
        functional, generator = self.step.functional, torch.Generator().manual_seed(0)

        def shaken(tensor: Tensor) -> Tensor:
            noise = torch.rand(tensor.shape, generator=generator, dtype=tensor.dtype).to(tensor)
            return tensor + 0.01 * (noise - 0.5) * torch.where(tensor == 0, 1, tensor)

        moved = []
        for name, slot in self.step.step_slots.items():
            start = (
                functional.start.new_zeros(slot.packing.width) if slot.start is None else slot.start
            )
            tensors = [view.clone() for view in slot.packing.views(start).values()]
            if name == Z:
                tensors = functional.ordered(
                    functional.project(functional.point(tensors).map(shaken))
                )
            elif name.startswith((RULE_STATE, OPTIMIZER_STATE)):
                # Adam would magnify rounding, if it divided by 0.
                tensors = [tensor + 1e-6 for tensor in tensors]
            moved += tensors
        return moved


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
