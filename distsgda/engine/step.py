"""One local step of one replica, as a pure function. Every engine runs this definition."""

from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

from torch import Tensor

from distsgda import trees
from distsgda.algorithms import Algorithm, Point, State, Step
from distsgda.data.rows import Batch
from distsgda.engine.stack import BUFFERS, CORRECTION, DIRECTION, RECENT_SUM, Slot, Z
from distsgda.errors import InputError
from distsgda.problems.game import Game
from distsgda.seeding import run_generators

STATE = "state."


class Given(NamedTuple):
    """What a step gets besides the replica and its batch. Twins get the same."""

    rates: Tensor
    earlier_steps: Tensor
    noise: tuple[Tensor, ...]
    """The problem's declared noise, if it has any."""
    rule_noise: tuple[Tensor, ...]

    def tensors(self) -> tuple[Tensor, ...]:
        return self.rates, self.earlier_steps, *self.noise, *self.rule_noise

    def of(self, replica: int) -> "Given":
        """One replica's share of what was drawn for a stack."""
        noise, rule_noise = (tuple(part[replica] for part in parts) for parts in self[2:])
        return Given(self.rates, self.earlier_steps, noise, rule_noise)


REPLICA_AXES = Given(None, None, 0, 0)  # type: ignore[arg-type]


class LocalStep:
    """Maps a replica's tensors, in the order of `Stack.leaves`, to their next values."""

    def __init__(self, game: Game, rule: Algorithm, average: bool, tracking: bool) -> None:
        self.game, self.rule = game, rule
        trained = game.trained
        self.slots = {
            Z: Slot(trained, game.start, mixed=True),
            BUFFERS: Slot(game.buffers, game.start_buffers, mixed=True),
        }
        z = game.point(list(trained.views(game.start).values()))
        with run_generators():
            state = rule.init(z)
        if not isinstance(state, dict):
            raise InputError("The algorithm's init must return a dict of Points.")
        if unknown := set(rule.mixed) - set(state):
            raise InputError(f"The algorithm mixes {min(unknown)}, which its init does not return.")
        for name, value in state.items():
            _check_shape(STATE + name, value, z)
            start = trained.pack(game.ordered(value), game.dtype, game.device)
            self.slots[STATE + name] = Slot(
                trained, start if start.any() else None, mixed=name in rule.mixed
            )
        if average:
            self.slots[RECENT_SUM] = Slot(trained)
        if tracking:
            self.slots[CORRECTION] = Slot(trained)
            self.slots[DIRECTION] = Slot(trained, mixed=True, summed=not rule.moves_by_field)

    def __call__(self, leaves: Sequence[Tensor], batch: Batch, given: Given) -> list[Tensor]:
        game = self.game
        points, buffers = self._parse(leaves)
        z, fields = points[Z], []

        def field(at: Point) -> Point:
            # A copy, since a loss that changed its noise in place would change its twin's too.
            direction = game.field(at, buffers, batch, *(part.clone() for part in given.noise))
            if CORRECTION not in points:
                return direction
            if self.slots[DIRECTION].summed:  # Its own copy, which the rule cannot change.
                fields.append(direction + points[CORRECTION])
            return direction + points[CORRECTION]

        lr_x, lr_y = given.rates.unbind()
        lr = Point(dict.fromkeys(z.x, lr_x), dict.fromkeys(z.y, lr_y))
        noise = game.point(given.rule_noise) if given.rule_noise else None
        if RECENT_SUM in points:
            points[RECENT_SUM] += z
        step = Step(field, game.project, lr, given.earlier_steps, noise)
        with game.running():
            outcome = self.rule.step(z, _state(points), step)
        for evaluated in fields:
            points[DIRECTION] += lr / len(fields) * evaluated
        return self._render(points, buffers, outcome)

    def end_round(self, leaves: Sequence[Tensor], round: int) -> list[Tensor]:
        points, buffers = self._parse(leaves)
        with self.game.running():
            outcome = self.rule.end_round(points[Z], _state(points), round)
        return self._render(points, buffers, outcome)

    def _parse(self, leaves: Sequence[Tensor]) -> tuple[dict[str, Point], dict[str, Tensor]]:
        rest = iter(leaves)
        parts = {name: [*islice(rest, len(s.packing.spans))] for name, s in self.slots.items()}
        buffers = dict(zip(self.game.buffers.spans, parts.pop(BUFFERS), strict=True))
        return {name: self.game.point(tensors) for name, tensors in parts.items()}, buffers

    def _render(
        self, points: dict[str, Point], buffers: dict[str, Tensor], outcome: tuple[Point, State]
    ) -> list[Tensor]:
        match outcome:
            case (z, dict(state)) if state.keys() == _state(points).keys():
                new = {Z: z} | {STATE + name: value for name, value in state.items()}
            case _:
                raise InputError("The algorithm must return (z, state), with its init's entries.")
        for name, value in new.items():
            _check_shape(name, value, points[Z])
        points = points | new
        return trees.leaves(
            [
                [*buffers.values()] if name == BUFFERS else self.game.ordered(points[name])
                for name in self.slots
            ]
        )


def _check_shape(name: str, value: Point, z: Point) -> None:
    def shapes(point: Point) -> list[dict[str, object]]:
        return [{key: t.shape for key, t in player.items()} for player in (point.x, point.y)]

    if not isinstance(value, Point) or shapes(value) != shapes(z):
        raise InputError(f"The algorithm's {name} must be a Point shaped like the z that it gets.")


def _state(points: dict[str, Point]) -> State:
    return {name.removeprefix(STATE): z for name, z in points.items() if name.startswith(STATE)}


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
