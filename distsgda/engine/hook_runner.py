"""Calls a run's round hooks on the stacks of one process, and gives them what they may use."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distsgda import randomness, seeding
from distsgda.algorithms.hooks import PHASES, Round, RoundHook, has_user_code, overrides
from distsgda.config import Config
from distsgda.distributed.communicators import Communicator
from distsgda.distributed.compression import Codec
from distsgda.engine.stack import MESSAGE, Stack
from distsgda.engine.step import LocalStep, assign
from distsgda.errors import InputError
from distsgda.problems.fingerprint import PythonState


class _InPlace(dict[str, Tensor]):
    """`Round.state`, in which an assignment writes to the tensor that is there."""

    def __setitem__(self, name: str, value: Tensor) -> None:
        if name not in self:
            raise InputError(f"A round hook sets state[{name!r}]: declare it as a HookState.")
        self[name].copy_(torch.as_tensor(value))


class HookRunner:
    """Calls each hook on each side held, in the hooks' order."""

    def __init__(
        self,
        config: Config,
        step: LocalStep,
        stacks: Sequence[Stack],
        workers: range,
        communicator: Callable[[Codec | None], Communicator],
        all_reduce: Communicator,
    ) -> None:
        """`communicator(codec)` and `all_reduce` serve the exchanges that hooks add."""
        self.config, self.step, self.all_reduce = config, step, all_reduce
        self.communicator = functools.cache(communicator)
        self.replicates = range(len(stacks[0].message))
        """Those that the stacks hold now."""
        self._bytes_sent, self._rounds = 0, [self._round(stack, workers) for stack in stacks]
        self._hooks = {
            phase: [hook for hook in step.hooks if overrides(hook, phase)] for phase in PHASES
        }
        self._of_users = [hook for hook in step.hooks if has_user_code(hook)]

    def before_steps(self, round: int) -> None:
        self._bytes_sent = 0
        for side in self._rounds:
            side.number = round
        self._call("before_steps")

    def before_mixing(self) -> None:
        self._call("before_mixing")

    def after_mixing(self) -> None:
        self._call("after_mixing")

    @property
    def bytes_sent(self) -> int:
        """By the hooks' own exchanges in this round, for one replicate on one side."""
        return self._bytes_sent // len(self._rounds)

    @contextmanager
    def requiring_no_python_state(self) -> Iterator[None]:
        """Refuse a hook whose own values change within this context: twins would share them."""
        earlier = [PythonState(hook).digest for hook in self._of_users]
        yield
        for hook, digest in zip(self._of_users, earlier, strict=True):
            if PythonState(hook).digest != digest:
                raise InputError(
                    f"{hook} keeps values in Python, which all workers and twins would share and "
                    "no checkpoint would hold: keep them in its state."
                )

    def _call(self, phase: str) -> None:
        for hook in self._hooks[phase]:
            call = self._call_users if hook in self._of_users else self._call_on_sides
            call(hook, phase)

    def _call_on_sides(self, hook: RoundHook, phase: str) -> None:
        for side in self._rounds:
            getattr(hook, phase)(side)

    def _call_users(self, hook: RoundHook, phase: str) -> None:
        generators = seeding.global_state()
        with self.step.functional.running():
            self._call_on_sides(hook, phase)
        if seeding.global_state() != generators and not seeding.is_exposed():
            raise InputError(
                f"{hook} draws random numbers, which would tell twins apart: "
                "take them from a round hook's round.uniform."
            )

    def _round(self, stack: Stack, workers: range) -> Round:
        config, functional, leaves = self.config, self.step.functional, stack.leaves()

        def round_rates() -> np.ndarray:
            steps = config.local_steps
            return self.step.rates(np.arange((side.number - 1) * steps, side.number * steps))

        def uniform(count: int, per_worker: bool = False) -> Tensor:
            places = np.array(self.replicates)[:, None], side.number, np.arange(count)
            keys = randomness.keys(config.seed, randomness.Stream.HOOKS, *places)
            if per_worker:
                keys = randomness.fold(keys[:, None], np.array(workers)[:, None])
            return torch.from_numpy(randomness.uniform(keys)).to(functional.device)

        def exchange(communicator: Communicator, tensor: Tensor) -> Tensor:
            out = torch.empty_like(source := tensor.to(functional.dtype).contiguous())
            communicator.apply(source, out, side.number)
            self._bytes_sent += communicator.bytes_sent(source, side.number)
            return out

        def update(function: Callable[..., Any]) -> None:
            assign(leaves, torch.vmap(functools.partial(self.step.update, function))(leaves))

        columns = torch.arange(len(functional.start), device=functional.device)
        side: Round = Round(
            number=0,
            state=_InPlace(stack.rows | {MESSAGE: stack.message}),
            workers=torch.tensor(workers, device=functional.device),
            worker_count=config.workers or len(workers),
            is_dual=columns >= functional.primal_size,
            rates=round_rates,
            uniform=uniform,
            mix=lambda tensor, codec=None: exchange(self.communicator(codec), tensor),
            mean=functools.partial(exchange, self.all_reduce),
            update=update,
        )
        return side


def needs_whole_models(hooks: Sequence[RoundHook]) -> bool:
    """Whether a hook may change the models after mixing, so that no chunk is final before that."""
    return any(overrides(hook, "after_mixing") and hook.changes_models for hook in hooks)


def try_hooks(
    config: Config, step: LocalStep, leaves: list[Tensor], rounds: Sequence[int]
) -> list[Tensor]:
    """One replica's tensors after the hooks of these rounds, with no steps and no neighbours."""
    acts = (overrides(hook, phase) for hook in step.hooks for phase in PHASES[1:])
    if not (any(acts) or any(map(has_user_code, step.hooks))):
        return leaves
    stack = Stack(step.slots, step.functional.start.new_empty(1, 1, step.message_width))
    own = [leaf[0] for leaf in stack.leaves()]
    hooks = HookRunner(config, step, [stack], range(1), lambda _: Communicator(), Communicator())
    assign(own, leaves)
    with hooks.requiring_no_python_state():
        for round in rounds:
            hooks.before_steps(round)
            hooks.before_mixing()
            hooks.after_mixing()
    return own
