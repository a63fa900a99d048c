"""One local step of one replica, as a pure function. Every engine runs this definition."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from distsgda._torch import pytree
from distsgda.algorithms import Algorithm, Point, State, Step
from distsgda.algorithms.hooks import HookState, RoundHook, overrides
from distsgda.algorithms.schedule import Rates
from distsgda.data.rows import Batch
from distsgda.engine.keyed import KeyedDraws
from distsgda.engine.stack import BUFFERS, MESSAGE, RULE_STATE, Slot, Z, first_message
from distsgda.errors import InputError
from distsgda.problems.functional import FunctionalProblem, Packing
from distsgda.seeding import run_generators


class StepInputs(NamedTuple):
    """What a step gets besides the replica and its batch. Twins get the same."""

    rates: Tensor
    earlier_steps: Tensor
    noise: tuple[Tensor, ...]
    """The problem's declared noise for each of the step's batches, if it has any."""
    rule_noise: tuple[Tensor, ...]
    keys: tuple[Tensor, ...] = ()
    """The key of dropout and torch's random functions, if the step draws them by key."""

    def tensors(self) -> tuple[Tensor, ...]:
        return self.rates, self.earlier_steps, *self.noise, *self.rule_noise, *self.keys

    def of(self, replica: int) -> "StepInputs":
        """One replica's share of what was drawn for a stack."""
        own = (tuple(part[replica] for part in parts) for parts in self[2:])
        return StepInputs(self.rates, self.earlier_steps, *own)


REPLICA_AXES = StepInputs(None, None, 0, 0, 0)  # type: ignore[arg-type]


class LocalStep:
    """The update rule's step on a problem, within the hooks that wrap it.

    It maps a replica's tensors, in the order of `Stack.leaves`, to their next values.
    """

    def __init__(
        self,
        functional: FunctionalProblem,
        rule: Algorithm,
        hooks: Sequence[RoundHook],
        rates: Rates,
    ) -> None:
        self.functional, self.rule, self.hooks, self.rates = functional, rule, hooks, rates
        self.batches = rule.batches_per_step
        if not isinstance(self.batches, int) or self.batches < 1:
            raise InputError("The algorithm's batches_per_step must be a whole number from 1.")
        self.is_keyed = False
        """Whether the step gets a key for its random numbers, which the `Trial` decides."""
        self.slots = _slots(functional, rule, hooks)
        self.step_slots = {name: slot for name, slot in self.slots.items() if slot.in_steps}
        self.message_width = sum(slot.packing.width for slot in self.slots.values() if slot.sent)

    def __call__(self, leaves: Sequence[Tensor], rows: Batch, given: StepInputs) -> list[Tensor]:
        """`rows` holds the step's batches, end to end."""
        functional, values = self.functional, self._parse(leaves)
        z = values[Z]

        def field(at: Point, batch: int = 0) -> Point:
            # A copy, since a loss that changed its noise in place would change its twin's too.
            noise = (part.clone() for part in given.noise[batch : batch + 1])
            return functional.field(at, values[BUFFERS], self.batch_of(rows, batch), *noise)

        def by_rule(step: Step) -> Point:
            return self._take(values, self.rule.step(z, _rule_state(values), step))

        def by_hook(hook: RoundHook, inner: Callable[[Step], Point], step: Step) -> Point:
            own = {name: values[name] for name in hook.state if name in values}
            moved, changes = hook.local_step(z, own, step, inner)
            values.update({name: changes[name] for name in own if name in changes})
            return moved

        take: Callable[[Step], Point] = by_rule
        for hook in (hook for hook in reversed(self.hooks) if overrides(hook, "local_step")):
            take = partial(by_hook, hook, take)
        lr_x, lr_y = given.rates.unbind()
        lr = Point(dict.fromkeys(z.x, lr_x), dict.fromkeys(z.y, lr_y))
        noise = functional.point(given.rule_noise) if given.rule_noise else None
        keyed = KeyedDraws(*given.keys).applied() if given.keys else nullcontext()
        with functional.running(), keyed:
            values[Z] = take(Step(field, functional.project, lr, given.earlier_steps, noise))
        return self._leaves(values)

    def batch_of(self, rows: Batch, index: int) -> Batch:
        """One of the batches that lie end to end in a step's rows."""
        if index not in range(self.batches):
            raise InputError(
                f"The algorithm asks for step.field(z, batch={index}), but its batches_per_step is "
                f"{self.batches}, and batches count from 0: raise batches_per_step."
            )
        if self.batches == 1:
            return rows
        size = len(pytree.tree_leaves(rows)[0]) // self.batches
        return pytree.tree_map(lambda column: column[index * size : (index + 1) * size], rows)

    def update(self, function: Callable[..., Any], leaves: Sequence[Tensor]) -> list[Tensor]:
        """A replica's tensors after `function(z, state)`, which returns a new z and rule state."""
        values = self._parse(leaves)
        with self.functional.running():
            values[Z] = self._take(values, function(values[Z], _rule_state(values)))
        return self._leaves(values)

    def _parse(self, leaves: Sequence[Tensor]) -> dict[str, Any]:
        """Each slot's value: a Point if it is shaped like z, the buffers by name, or a tensor."""
        rest, values = iter(leaves), dict[str, Any]()
        for name, slot in self.step_slots.items():
            tensors = [*islice(rest, len(slot.packing.spans))]
            if name == BUFFERS:
                values[name] = dict(zip(slot.packing.spans, tensors, strict=True))
            else:
                is_point = slot.packing is self.functional.trained
                values[name] = self.functional.point(tensors) if is_point else tensors[0]
        return values

    def _leaves(self, values: dict[str, Any]) -> list[Tensor]:
        """The inverse of `_parse`."""
        leaves: list[Tensor] = []
        for name, value in values.items():
            if isinstance(value, Point):
                leaves += self.functional.ordered(value)
            else:
                leaves += value.values() if name == BUFFERS else [value]
        return leaves

    def _take(self, values: dict[str, Any], outcome: Any) -> Point:
        """Check what a rule has returned, put its state into `values`, and return its z."""
        match outcome:
            case (z, dict(state)) if state.keys() == _rule_state(values).keys():
                named = {RULE_STATE + name: value for name, value in state.items()}
            case _:
                raise InputError("The algorithm must return (z, state), with its init's entries.")
        for name, value in ({Z: z} | named).items():
            _check_shape(name, value, values[Z])
        values.update(named)
        return z


def _slots(
    functional: FunctionalProblem, rule: Algorithm, hooks: Sequence[RoundHook]
) -> dict[str, Slot]:
    """All the parts of a replica, from what the problem, the rule and the hooks declare."""
    trained, start = functional.trained, functional.start
    slots = {
        Z: Slot(trained, start, sent=True),
        BUFFERS: Slot(functional.buffers, functional.start_buffers, sent=True),
    }
    z = functional.point(list(trained.views(start).values()))
    with run_generators():
        state = rule.init(z)
    if not isinstance(state, dict):
        raise InputError("The algorithm's init must return a dict of Points.")
    if unknown := set(rule.mixed) - set(state):
        raise InputError(f"The algorithm mixes {min(unknown)}, which its init does not return.")
    for name, value in state.items():
        _check_shape(RULE_STATE + name, value, z)
        row = trained.pack(functional.ordered(value), functional.dtype, functional.device)
        slots[RULE_STATE + name] = Slot(trained, row if row.any() else None, name in rule.mixed)

    declared = [entry for hook in hooks for entry in hook.state.items()]
    # State that is shaped like the message comes last, once all that is sent is known.
    for name, each in sorted(declared, key=lambda entry: entry[1].shape == MESSAGE):
        if name in (*slots, MESSAGE, "mixed", "draws"):
            raise InputError(f"A round hook's state cannot be named {name!r}: the name is taken.")
        model = first_message(slots, start) if each.shape == MESSAGE else start
        slots[name] = _hook_slot(name, each, trained, model)
    return slots


def _hook_slot(name: str, declared: HookState, trained: Packing, model: Tensor) -> Slot:
    shape, start = declared.shape, declared.start
    if (
        (declared.sent and shape == MESSAGE)
        or (start == "model" and shape not in (Z, MESSAGE))
        or (declared.dtype and (declared.sent or declared.in_steps))
    ):
        raise InputError(f"The round hook's state {name!r} cannot be {declared}: see HookState.")
    columns = shape if isinstance(shape, int) else len(model)
    packing = trained if shape == Z else Packing({name: torch.empty(columns, device="meta")}, False)
    if isinstance(start, str):
        return Slot(packing, model, declared.sent, declared.in_steps, declared.dtype)
    row = model.new_full([packing.width], start) if start else None
    return Slot(packing, row, declared.sent, declared.in_steps, declared.dtype)


def _check_shape(name: str, value: Point, z: Point) -> None:
    def shapes(point: Point) -> list[dict[str, object]]:
        return [{key: t.shape for key, t in player.items()} for player in (point.x, point.y)]

    if not isinstance(value, Point) or shapes(value) != shapes(z):
        raise InputError(f"The algorithm's {name} must be a Point shaped like the z that it gets.")


def _rule_state(values: dict[str, Any]) -> State:
    return {k.removeprefix(RULE_STATE): v for k, v in values.items() if k.startswith(RULE_STATE)}


def assign(leaves: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    """Overwrite the leaves. A value may be another leaf, as when a rule remembers the old z."""
    homes = {leaf.untyped_storage().data_ptr() for leaf in leaves}
    changes = [
        (leaf, value.clone() if value.untyped_storage().data_ptr() in homes else value)
        for leaf, value in zip(leaves, values, strict=True)
        if not leaf.is_set_to(value)
    ]
    for leaf, value in changes:
        leaf.copy_(value)
