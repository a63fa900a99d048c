"""Calls a run's round hooks on the stacks of one process, and gives them what they may use."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distsgda import randomness
from distsgda.algorithms.hooks import Round, RoundHook, overrides
from distsgda.config import Config
from distsgda.distributed.communicators import Communicator
from distsgda.distributed.compression import Codec
from distsgda.engine.stack import MESSAGE, Stack
from distsgda.engine.step import LocalStep, assign

PHASES = ("before_steps", "before_mixing", "after_mixing")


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
        self._calls = {
            phase: [getattr(hook, phase) for hook in step.hooks if overrides(hook, phase)]
            for phase in PHASES
        }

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

    def _call(self, phase: str) -> None:
        for method in self._calls[phase]:
            for side in self._rounds:
                method(side)

    def _round(self, stack: Stack, workers: range) -> Round:
        config, functional, leaves = self.config, self.step.functional, stack.leaves()

        def round_rates() -> np.ndarray:
            steps = config.local_steps
            return self.step.rates(np.arange((side.number - 1) * steps, side.number * steps))

        def uniform(count: int) -> Tensor:
            places = np.array(self.replicates)[:, None], side.number, np.arange(count)
            keys = randomness.keys(config.seed, randomness.Stream.HOOKS, *places)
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
            state=stack.rows | {MESSAGE: stack.message},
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
    if not any(overrides(hook, phase) for hook in step.hooks for phase in PHASES[1:]):
        return leaves
    stack = Stack(step.slots, step.functional.start.new_empty(1, 1, step.message_width))
    own = [leaf[0] for leaf in stack.leaves()]
    hooks = HookRunner(config, step, [stack], range(1), lambda _: Communicator(), Communicator())
    assign(own, leaves)
    for round in rounds:
        hooks.before_steps(round)
        hooks.before_mixing()
        hooks.after_mixing()
    return own
