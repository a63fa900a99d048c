"""The `Engine` interface, and the loop engine: plain PyTorch, one replica at a time."""

from collections.abc import Callable, Iterable, Sequence

from torch import Tensor

from distsgda.data.rows import Batch, Rows
from distsgda.engine.draws import Draw, Draws
from distsgda.engine.stack import Stack
from distsgda.engine.step import StepInputs, assign
from distsgda.engine.trial import Trial
from distsgda.seeding import seed_globals

Replica = tuple[int, int]
"""A stack's place among the sides held, and a replica's place in that stack."""


class Engine:
    """Takes the local steps of all the replicas in a process's stacks."""

    name: str
    """As `engine=` takes it."""
    reason: str | None = None
    """Why a quicker engine could not be used."""
    watched: Trial | None = None
    """The trial that is repeated after each round, if the step's result could change."""

    @property
    def is_stacked(self) -> bool:
        """Whether each operation acts on a whole stack."""
        return self.name in ("vectorised", "compiled")

    def local_steps(self, steps: Iterable[Draw], draws: Draws, round: int) -> None:
        """Take one round's steps, which have these draws, on every stack."""
        raise NotImplementedError


class SerialEngine(Engine):
    """An engine that takes one replica at a time through all the steps of a round."""

    def __init__(self, stacks: Sequence[Stack], table: Rows) -> None:
        self.table = table
        self.leaves: dict[Replica, Sequence[Tensor]] = {
            (side, index): leaves
            for side, stack in enumerate(stacks)
            for index, leaves in enumerate(zip(*map(Tensor.unbind, stack.leaves()), strict=True))
        }

    def take_steps(
        self,
        apply: Callable[[Sequence[Tensor], Batch, StepInputs], object],
        replica: Replica,
        steps: Sequence[Draw],
        draws: Draws,
    ) -> None:
        side, index = replica
        for rows, given in steps:
            batch = self.table.take(rows[side][index, : draws.row_counts[index]])
            apply(self.leaves[replica], batch, given.of(index))


class LoopEngine(SerialEngine):
    """Runs the step in plain PyTorch, with the global generators seeded alike for twins."""

    name = "loop"

    def __init__(self, trial: Trial, stacks: Sequence[Stack], table: Rows) -> None:
        super().__init__(stacks, table)
        self.step, self.watched = trial.step, trial if trial.may_change else None
        if self.watched:  # The trial may have had other threads, which round differently.
            trial.repeat_first_step()

    def local_steps(self, steps: Iterable[Draw], draws: Draws, round: int) -> None:
        steps, seeds = list(steps), draws.loss_seeds(round)
        for replica in self.leaves:
            seed_globals(seeds[replica[1]])
            self.take_steps(self._apply, replica, steps, draws)
        if self.watched:  # Values that the step keeps in Python may begin to matter in any round.
            self.watched.require_same_again()

    def _apply(self, leaves: Sequence[Tensor], batch: Batch, given: StepInputs) -> None:
        assign(leaves, self.step(leaves, batch, given))
