"""Saves all ranks' replicas as one checkpoint, and restores one in any layout.

Rank 0 writes the run folder. Where some host cannot see that folder, the first rank of one such
host keeps a copy of each checkpoint, so that the run outlives the loss of either.
"""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from distsgda.config import Config
from distsgda.distributed.process_group import Traffic, receive_files, send_files
from distsgda.distributed.world import WorldGroup
from distsgda.errors import InputError, StorageError
from distsgda.runs.checkpoints import Checkpoint, Checkpoints, Region
from distsgda.runs.identity import require_same
from distsgda.training.replicas import Replicas

Tensors = dict[str, Tensor]
CHECKPOINT_SHARE = 0.02
"""Checkpoints by time are spaced further apart if they would take more of the run than this."""


@dataclass
class TrainerState:
    """What a checkpoint remembers besides the replicas.

    A field that is added later needs a default, so that older checkpoints still load.
    """

    engine: str = "auto"
    threads: int = 0
    device: str = "cpu"
    replicas_held: int = 0
    """Engine and threads affect rounding, so a run that resumes in the same layout reuses them."""
    round: int = 0
    columns: list[str] = field(default_factory=list)
    """The metrics that `metrics.csv` began with, which a later release keeps to."""
    evaluated: int = 0
    """The round that `estimates` belong to."""
    estimates: dict[str, tuple[float, ...]] = field(default_factory=dict)
    intervals_since: int = 0
    """The first round whose intervals count the chance in the test rows and the training file."""
    mostly_rounding: list[str] = field(default_factory=list)
    """The stability figures among `estimates` that rounding may mostly account for."""
    pace: float = 0.0
    """That of `DivergenceCheck`."""
    bytes_sent: int = 0
    seconds: dict[str, float] = field(default_factory=dict)
    logged: list[str] = field(default_factory=list)
    """The columns that callbacks have added."""
    best: dict[str, tuple[float, int, int]] = field(default_factory=dict)
    """For each `EarlyStopping`, its best value, the round of that, and the evaluations since."""
    best_round: int = 0
    """That of the `EarlyStopping` that has finished the run, if one has."""
    stopped_before: int = 0
    """If a callback has finished the run at `round`, the `rounds` that were asked for."""

    def __post_init__(self) -> None:
        # JSON holds NaN and infinity as text.
        self.estimates = {name: tuple(map(float, ends)) for name, ends in self.estimates.items()}


class Checkpointer:
    """Saves and restores checkpoints. All ranks call it, and all raise if a disk fails one."""

    def __init__(
        self,
        config: Config,
        world: WorldGroup,
        folder: Path,
        apart: list[int],
        notes: Mapping[str, Any],
    ) -> None:
        """Find the newest whole checkpoint of any host, and write nothing.

        Args:
            apart: The first ranks of the hosts that do not see rank 0's folder.
            notes: The run's `identity` and `probe`, for the manifest.
        """
        self.config, self.world, self.notes = config, world, notes
        self.checkpoints, self.keepers = Checkpoints(folder), [0, *apart[:1]]
        self.traffic = Traffic("saving or restoring a checkpoint")
        self._own = self.checkpoints.latest() if world.rank in (0, *apart) else None
        if self._own:
            require_same(self._own.path, self._own.manifest, notes["identity"])
        found = world.gather(self._own and self._own.manifest["progress"])
        self._rounds = [progress["round"] if progress else 0 for progress in found]
        self._saved = max(self._rounds)
        self._source = self._rounds.index(self._saved)
        state = self.state = TrainerState(**found[self._source] or {})
        """Where this attempt starts. The trainer moves it on."""
        if state.round > config.rounds or state.evaluated < state.round == config.rounds:
            raise InputError(
                f"This run has a checkpoint at round {state.round}, and rounds={config.rounds}: "
                "ask for more rounds than that, or choose another out=."
            )
        damaged = world.gather([str(path) for path in self.checkpoints.damaged])
        self.damaged = [path for paths in damaged for path in paths]
        self._due_at: float | None = None

    def restore(self, replicas: Replicas) -> Checkpoint | None:
        """Load the checkpoint that was found, if any, and return it on rank 0."""
        checkpoint = None
        for keeper in self.keepers:
            if self._rounds[keeper] < self._saved:
                self._copy(self._source, keeper)
        if self._saved:
            with self.world.sharing_errors():
                checkpoint = self._on_first_rank() if self.world.rank == 0 else None
            for rank, region, tensors in self._regions(replicas):
                if checkpoint:
                    checkpoint.read_into(region, tensors)
                self._move(tensors, 0, rank)
        self._due_at = time.monotonic() + self.config.checkpoint_seconds
        return checkpoint

    def is_due(self, round: int) -> bool:
        """By this rank's clock, unless `checkpoint_every` is set. It needs no other rank."""
        every, overdue = self.config.checkpoint_every, time.monotonic() > (self._due_at or 0)
        return self.config.checkpoints and (round % every == 0 if every else overdue)

    def save(self, replicas: Replicas, logs: Mapping[str, Path]) -> None:
        """Write the replicas, the trainer's state and rank 0's `logs`, unless they are saved."""
        began = time.monotonic()
        self.world.gather(None)  # If the logs could not be written, they must not be saved.
        if self.state.round == self._saved:
            return
        self._saved, regions = self.state.round, self._collected(replicas)
        with self._taking_all(regions):
            if self.world.rank == 0:
                notes = {**self.notes, "progress": vars(self.state)}
                self.checkpoints.write(self._saved, regions, logs, notes)
        for mirror in self.keepers[1:]:
            self._copy(0, mirror)
        least = (time.monotonic() - began) / CHECKPOINT_SHARE
        self._due_at = began + max(self.config.checkpoint_seconds, least)

    def _on_first_rank(self) -> Checkpoint:
        checkpoint = self._own if self._source == 0 else self.checkpoints.latest()
        if checkpoint is None or checkpoint.manifest["progress"]["round"] != self._saved:
            raise StorageError(
                f"{self.checkpoints.path(self._saved)} arrived damaged from rank {self._source}: "
                "run the same command again."
            )
        return checkpoint

    def _collected(self, replicas: Replicas) -> Iterator[tuple[Region, Tensors]]:
        for rank, region, tensors in self._regions(replicas):
            self._move(tensors, rank, 0)
            yield region, tensors

    def _regions(self, replicas: Replicas) -> Iterator[tuple[int, Region, Tensors]]:
        """This rank's stacks, and on rank 0 also room for each other rank's, one at a time."""
        world = self.world
        for replicates in replicas.load_each():
            for rank in range(world.size) if world.rank == 0 else [world.rank]:
                layout = replicas.groups.layout.at(rank)
                held = layout.held
                for side, stack in zip(layout.sides, replicas.stacks, strict=True):
                    region = Region(
                        side, (replicates.start, replicates.stop), (held.start, held.stop)
                    )
                    own = rank == world.rank
                    yield rank, region, stack.stored if own else _room(stack.stored, len(held))

    def _move(self, tensors: Tensors, source: int, target: int) -> None:
        everyone = self.world.everyone
        if source != target == self.world.rank:
            everyone.exchange(self.traffic, receives=[(t, source) for t in tensors.values()])
        elif source != target:
            everyone.exchange(self.traffic, sends=[(t, target) for t in tensors.values()])

    def _copy(self, source: int, target: int) -> None:
        everyone, rank = self.world.everyone, self.world.rank
        pieces = receive_files(everyone, self.traffic, source) if rank == target else iter(())
        with self._taking_all(pieces):
            if rank == source:
                send_files(everyone, self.traffic, self.checkpoints.path(self._saved), target)
            elif rank == target:
                self.checkpoints.write_copy(self._saved, pieces)

    @contextmanager
    def _taking_all(self, transfers: Iterator[Any]) -> Iterator[None]:
        """See the transfers through even if a disk is full, so that the senders can be told."""
        with self.world.holding_errors():
            yield
        for _ in transfers:
            pass
        self.world.gather(None)


def _room(like: Tensors, workers: int) -> Tensors:
    return {
        name: torch.empty(len(tensor), workers, *tensor.shape[2:], dtype=tensor.dtype)
        for name, tensor in like.items()
    }
