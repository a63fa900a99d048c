"""torch.optim's optimizers, which turn a rule's directions into moves, and gradient clipping."""

import inspect
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn, optim

from distsgda._torch import pytree
from distsgda.algorithms.algorithm import Point, Step, Tensors
from distsgda.algorithms.elementwise import ELEMENTWISE, SINGLE_TENSOR, elementwise_step
from distsgda.algorithms.hooks import HookState, RoundHook
from distsgda.config.optimizers import KEYS, Factory
from distsgda.errors import InputError

OPTIMIZER_STATE = "optimizer."
"""The prefix of the names in the optimizers' state."""


class Clipping(RoundHook):
    """Clips each player's gradient to a norm, as `torch.nn.utils.clip_grad_norm_` does."""

    def __init__(self, norm: float) -> None:
        self.norm = norm

    def local_step(
        self, z: Point, state: dict[str, Any], step: Step, take: Callable[[Step], Point]
    ) -> tuple[Point, dict[str, Any]]:
        def clipped(*at: Any, **which: int) -> Point:
            field = step.field(*at, **which)
            return Point(self._clipped(field.x), self._clipped(field.y))

        return take(replace(step, field=clipped)), {}

    def _clipped(self, gradients: Tensors) -> Tensors:
        if not gradients:
            return gradients
        total = nn.utils.get_total_norm(gradients.values(), foreach=False)
        factor = (self.norm / (total + 1e-6)).clamp(max=1.0)
        return {name: factor * gradient for name, gradient in gradients.items()}


class Optimizers(RoundHook):
    """Makes each `Step.move` one `step()` of the players' optimizers, whose state it declares."""

    def __init__(
        self, factories: Mapping[str, Factory], start: Point, rates: Iterable[float], mixed: bool
    ) -> None:
        """A player, "x" or "y", that has no factory takes plain steps."""
        self.players = {
            player: _for_player(player, factories[player], getattr(start, player), lr, mixed)
            for player, lr in zip("xy", rates, strict=True)
            if player in factories and getattr(start, player)
        }
        optimizers = self.players.values()
        self.state = {name: each for own in optimizers for name, each in own.state.items()}
        self.allows_tracking = all(own.kind is optim.SGD for own in optimizers)
        for own in optimizers:
            if isinstance(own, _AnyOptimizer):
                self.needs_loop = f"its optimizer, {own.kind.__name__}, has no traced form"

    def local_step(
        self, z: Point, state: dict[str, Any], step: Step, take: Callable[[Step], Point]
    ) -> tuple[Point, dict[str, Any]]:
        state, moved = dict(state), []

        def descend(player: str, at: Tensors, direction: Tensors, lr: Tensors) -> Tensors:
            moved.append(player)
            if player not in self.players:
                return step.descend(player, at, direction, lr)
            return self.players[player].step(at, direction, lr, state)

        z = take(replace(step, descend=descend))
        if not moved:
            raise InputError(
                "The algorithm never calls step.move, so the optimizer would have no effect: "
                "move with step.move(z, direction), or leave the optimizer out."
            )
        return z, state


class _PlayerOptimizer:
    """One player's optimizer, which keeps its state in the hook's."""

    kind: type[optim.Optimizer]
    state: dict[str, HookState]

    def step(self, at: Tensors, gradients: Tensors, lr: Tensors, state: dict[str, Any]) -> Tensors:
        """The player's tensors after one step. The entries of `state` are replaced."""
        raise NotImplementedError


class _ElementwiseOptimizer(_PlayerOptimizer):
    """One of `ELEMENTWISE`. Its moments are shaped like z, and serve both players."""

    def __init__(
        self, player: str, built: optim.Optimizer, names: dict[Tensor, str], lr: float, mixed: bool
    ) -> None:
        self.player, self.kind, self.state = player, type(built), {}
        self.groups = []
        for place, group in enumerate(group for group in built.param_groups if group["params"]):
            options = {key: value for key, value in group.items() if key not in ("params", "lr")}
            moments, scalars = {}, {}
            for key, value in self._example_state(options).items():
                if value.ndim:
                    name = moments[key] = OPTIMIZER_STATE + key
                    self.state[name] = HookState(sent=mixed, in_steps=True)
                else:
                    name = scalars[key] = f"{OPTIMIZER_STATE}{player}.{place}.{key}"
                    self.state[name] = HookState(1, float(key == "mu_product"), in_steps=True)
            members = [names[parameter] for parameter in group["params"]]
            self.groups.append((members, options, _scale(group, lr), moments, scalars))

    def _example_state(self, options: dict[str, Any]) -> Tensors:
        parameter = torch.zeros(2, device="cpu")
        parameter.grad = torch.zeros_like(parameter)
        optimizer = self.kind([options | SINGLE_TENSOR | {"params": [parameter]}])  # type: ignore[call-arg]
        optimizer.step()
        return optimizer.state[parameter]

    def step(self, at: Tensors, gradients: Tensors, lr: Tensors, state: dict[str, Any]) -> Tensors:
        player, moved = self.player, dict(at)
        for members, options, scale, moments, scalars in self.groups:
            old = {key: getattr(state[name], player) for key, name in moments.items()}
            scaled = {r: r if scale == 1 else scale * r for r in dict.fromkeys(lr.values())}
            parameters, new, counts = elementwise_step(
                self.kind,
                options,
                {name: scaled[lr[name]] for name in members},
                {name: at[name] for name in members},
                gradients,
                old,
                {key: state[name][0] for key, name in scalars.items()},
            )
            moved |= parameters
            for key, name in moments.items():
                state[name] = replace(state[name], **{player: old[key] | new[key]})
            state |= {name: counts[key][None] for key, name in scalars.items()}
        return moved


class _AnyOptimizer(_PlayerOptimizer):
    """Any optimizer, built anew for each step around a worker's parameters and state.

    The state lies in two rows: the tensors that can be mixed, and the counts, which end with
    whether a step has been taken. Before that, the optimizer makes its own first state.
    """

    def __init__(
        self, player: str, factory: Factory, start: Tensors, lr: float, mixed: bool
    ) -> None:
        self.factory, self.lr, self.key = factory, lr, KEYS[player]
        self.rows = f"{OPTIMIZER_STATE}{player}.moments", f"{OPTIMIZER_STATE}{player}.counts"
        optimizer, parameters = _built(factory, start, lr)
        for group in optimizer.param_groups:
            if group.get("fused"):  # torch notes in the optimizer that it has checked this option.
                group["fused"] = False
        self.kind, before = type(optimizer), _outside_state(optimizer)
        for parameter in parameters.values():
            parameter.grad = torch.ones_like(parameter)
        optimizer.step()
        if _outside_state(optimizer) != before:
            raise InputError(
                f"{self.key}={self.kind.__name__} changes its own attributes or param_groups in a "
                "step, which all workers and twins would share: keep such values in self.state."
            )
        self.nesting, self.forms, rows = self._packed(optimizer, parameters)
        self.state = {
            name: HookState(len(row), sent=is_sent, in_steps=True)
            for name, row, is_sent in zip(self.rows, rows, (mixed, False), strict=True)
            if len(row)
        }

    def step(self, at: Tensors, gradients: Tensors, lr: Tensors, state: dict[str, Any]) -> Tensors:
        optimizer, parameters = _built(self.factory, at, self.lr)
        rate, *others = {each.item() for each in lr.values()}
        if others:
            raise InputError(
                f"{self.key}={self.kind.__name__} takes one rate for the player, and a round hook "
                "gives its tensors several: put those rates in the optimizer's param_groups."
            )
        for group in optimizer.param_groups:
            group["lr"] = rate * _scale(group, self.lr)
        for name, parameter in parameters.items():
            parameter.grad = gradients[name].clone()
        if state[self.rows[1]][-1].round():
            optimizer.state.update(zip(parameters.values(), self._unpacked(state), strict=True))
        optimizer.step()
        nesting, forms, rows = self._packed(optimizer, parameters)
        if nesting != self.nesting or [f[:2] for f in forms] != [f[:2] for f in self.forms]:
            raise InputError(
                f"The state of {self.key}={self.kind.__name__} changes its entries or their shapes "
                "after the first step: create all of it in the first step, at its full size."
            )
        state |= {name: row for name, row in zip(self.rows, rows, strict=True) if len(row)}
        return {name: parameter.detach() for name, parameter in parameters.items()}

    def _packed(
        self, optimizer: optim.Optimizer, parameters: Tensors
    ) -> tuple[Any, list[tuple[Any, ...]], list[Tensor]]:
        """How the state is nested; each entry's row, shape, type and device; and the two rows."""
        if optimizer.state.keys() - set(parameters.values()):
            raise InputError(
                f"{self.key}={self.kind.__name__} keeps state that belongs to no parameter: "
                "keep every value in self.state[parameter]."
            )
        like = next(iter(parameters.values())).detach()
        states = [dict(sorted(optimizer.state[each].items())) for each in parameters.values()]
        entries, nesting = pytree.tree_flatten_with_path(states)
        forms: list[tuple[Any, ...]] = []
        rows: list[list[Tensor]] = [[like.new_empty(0)], []]
        for path, value in entries:
            if isinstance(value, Tensor):
                row = int(not value.is_floating_point() or path[1] == pytree.MappingKey("step"))
                forms.append((row, value.shape, value.dtype, value.device))
                rows[row].append(value.detach().to(like).flatten())
            elif isinstance(value, int | float):
                forms.append((1, torch.Size(), type(value), None))
                rows[1].append(like.new_tensor([value]))
            elif value is None:
                forms.append((None, None, None, None))
            else:
                raise InputError(
                    f"The state of {self.key}={self.kind.__name__} holds a {type(value).__name__}, "
                    "which a checkpoint cannot: keep only tensors and numbers in it."
                )
        return nesting, forms, [torch.cat(rows[0]), torch.cat([*rows[1], like.new_ones(1)])]

    def _unpacked(self, state: dict[str, Any]) -> list[dict[str, Any]]:
        """The inverse of `_packed`, as copies that the optimizer may change."""
        values: list[Any] = []
        used = [0, 0]
        for row, shape, kind, device in self.forms:
            if row is None:
                values.append(None)
                continue
            value = state[self.rows[row]][used[row] : used[row] + shape.numel()].view(shape)
            used[row] += shape.numel()
            if not (kind is float or getattr(kind, "is_floating_point", False)):
                value = value.round()
            values.append(value.to(device, kind, copy=True) if device else kind(value.item()))
        return pytree.tree_unflatten(values, self.nesting)


def _for_player(
    player: str, factory: Factory, start: Tensors, lr: float, mixed: bool
) -> _PlayerOptimizer:
    """The elementwise form of an optimizer if it has one. One that cannot work is refused."""
    key = KEYS[player]
    try:
        built, parameters = _built(factory, start, lr)
    except (TypeError, ValueError) as error:
        raise InputError(f"The optimizer of {player} cannot be built: {error}") from error
    if not isinstance(built, optim.Optimizer):
        raise InputError(f"{key} returned a {type(built).__name__}, not a torch.optim.Optimizer.")
    closure = inspect.signature(built.step).parameters.get("closure")
    if closure and closure.default is closure.empty:
        raise InputError(
            f"{key}={type(built).__name__} evaluates the loss itself, by a closure, and here the "
            "algorithm takes the gradients: use an optimizer whose step() needs no closure."
        )
    if isinstance(built, optim.SparseAdam):
        raise InputError(f"{key}=SparseAdam needs sparse gradients, and these are dense: use adam.")
    if any(group.get("maximize") for group in built.param_groups):
        raise InputError(
            f"{key} has maximize=True, which would reverse its player's steps: leave that out, "
            "since y maximises already."
        )
    other = _built(factory, start, lr + 1)[0]
    if [g.get("lr") for g in other.param_groups] == [g.get("lr") for g in built.param_groups]:
        raise InputError(
            f"{key} ignores the rate that it is called with, so the setting would have no effect: "
            "pass it on, as in lambda parameters, lr: torch.optim.AdamW(parameters, lr=lr)."
        )
    names = {parameter: name for name, parameter in parameters.items()}
    if any(each not in names for group in built.param_groups for each in group["params"]):
        raise InputError(f"{key} must optimize the parameters that it is called with, no others.")
    # With these options, the first step is not the one from a state of zeros.
    starts_apart = any(
        group.get("dampening") or group.get("initial_accumulator_value")
        for group in built.param_groups
    )
    has_hooks = any(isinstance(each, OrderedDict) and each for each in vars(built).values())
    if type(built) in ELEMENTWISE and not (starts_apart or has_hooks):
        return _ElementwiseOptimizer(player, built, names, lr, mixed)
    return _AnyOptimizer(player, factory, start, lr, mixed)


def _built(factory: Factory, tensors: Tensors, lr: float) -> tuple[optim.Optimizer, Tensors]:
    """An optimizer on copies of these tensors, and the copies."""
    parameters: Tensors = {name: nn.Parameter(t.detach().clone()) for name, t in tensors.items()}
    return factory([*parameters.values()], lr=lr), parameters


def _scale(group: Mapping[str, Any], lr: float) -> float:
    """A parameter group's own rate, as a multiple of the player's, so that the schedule acts."""
    return float(group.get("lr", lr)) / lr if lr else 1.0


def _outside_state(optimizer: optim.Optimizer) -> str:
    """What an optimizer holds besides its state and its parameters, and so would forget."""

    def described(value: Any) -> Any:
        if isinstance(value, optim.Optimizer):  # One that it wraps.
            shares_state = value.state is optimizer.state
            return _outside_state(value), None if shares_state else dict(value.state)
        return None if isinstance(value, nn.Parameter) else value

    own = {name: value for name, value in vars(optimizer).items() if name != "state"}
    return repr(pytree.tree_map(described, own))
