"""The memory of one side's replicas in one process."""

from dataclasses import dataclass

import torch
from torch import Tensor

from distsgda.problems.game import Game
from distsgda.problems.packing import Packing

Z, BUFFERS = "z", "buffers"
RECENT_SUM = "recent_sum"
"""The iterates summed since they were last moved to `Stack.total`."""
CORRECTION, DIRECTION = "correction", "direction"
"""Tracking's c and u."""


@dataclass(frozen=True)
class Slot:
    """One model-shaped part of a replica: z, its buffers, or an entry of some state."""

    packing: Packing
    start: Tensor | None = None
    """None stands for zeros."""
    mixed: bool = False
    summed: bool = False
    """For tracking's u: whether the steps add it up, or it follows from the distance moved."""


def mixed_width(slots: dict[str, Slot]) -> int:
    return sum(slot.packing.width for slot in slots.values() if slot.mixed)


class Stack:
    """Tensors of the shape [replicates, workers, columns].

    The slots that W mixes lie side by side in `mixed`, z and its buffers first, so that they
    travel as one message. Each side has its own stack: rounding can depend on a replica's place
    in memory, and that must not tell twins apart.
    """

    def __init__(self, game: Game, slots: dict[str, Slot], mixed: Tensor, feedback: bool) -> None:
        self.slots, self.mixed = slots, mixed
        replicates, workers, _ = mixed.shape

        def zeros(*columns: int, dtype: torch.dtype = game.dtype) -> Tensor:
            return torch.zeros(replicates, workers, *columns, dtype=dtype, device=game.device)

        widths = {name: slot.packing.width for name, slot in slots.items() if slot.mixed}
        self.models = self.mixed[..., : widths[Z] + widths[BUFFERS]]
        local = {name: zeros(s.packing.width) for name, s in slots.items() if not s.mixed}
        self.rows = dict(zip(widths, self.mixed.split([*widths.values()], -1), strict=True)) | local
        self.draws = torch.zeros(replicates, workers, dtype=torch.int64)
        """How often each worker has drawn the sample at which S and S′ may differ."""
        self.stored = {"mixed": self.mixed, "draws": self.draws} | local
        """Everything that a checkpoint needs."""
        if RECENT_SUM in slots:
            self.stored["total"] = self.total = zeros(widths[Z], dtype=torch.float64)
        if feedback:  # What top-k compression remembers.
            self.stored |= {name: torch.empty_like(self.mixed) for name in ("public", "pull")}
        self.reset()

    def reset(self) -> None:
        for tensor in self.stored.values():
            tensor.zero_()
        for name, slot in self.slots.items():
            if slot.start is not None:
                self.rows[name].copy_(slot.start)
        if "public" in self.stored:
            self.stored["public"].copy_(self.mixed)

    def leaves(self) -> list[Tensor]:
        """Views of every tensor, as [replicas, *shape], slot by slot."""
        return [
            view
            for name, slot in self.slots.items()
            for view in slot.packing.views(self.rows[name].flatten(0, 1)).values()
        ]

    def fold_average(self) -> None:
        """A float32 sum of many iterates would lose digits, so it is emptied into float64."""
        self.total += self.rows[RECENT_SUM]
        self.rows[RECENT_SUM].zero_()

    def iterate_sum(self) -> Tensor:
        """Each replica's iterates, taken before every step so far, summed in float64."""
        return self.total + self.rows[RECENT_SUM]
