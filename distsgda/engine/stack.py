"""The stack: the memory of one side's replicas in one process."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from distsgda.problems.functional import Packing

Z, BUFFERS, MESSAGE = "z", "buffers", "message"
RULE_STATE = "state."
"""The prefix of the slots that belong to the update rule."""


@dataclass(frozen=True)
class Slot:
    """One part of a replica: z, its buffers, or an entry of a rule's or a hook's state."""

    packing: Packing
    start: Tensor | None = None
    """None stands for zeros."""
    sent: bool = False
    in_steps: bool = True
    dtype: torch.dtype | None = None
    """None stands for the run's."""


def first_message(slots: Mapping[str, Slot], like: Tensor) -> Tensor:
    """The slots that W mixes, side by side as they travel, at their start."""
    sent = (slot for slot in slots.values() if slot.sent)
    return torch.cat(
        [like.new_zeros(s.packing.width) if s.start is None else s.start for s in sent]
    )


class Stack:
    """Each slot as a tensor of the shape [replicates, workers, columns].

    The slots that W mixes lie side by side in `message`, z and its buffers first. Each side has
    its own stack: rounding can depend on a replica's place in memory, and that must not tell
    twins apart.
    """

    def __init__(self, slots: Mapping[str, Slot], message: Tensor) -> None:
        self.slots, self.message = slots, message
        replicates, workers, _ = message.shape
        widths = {name: slot.packing.width for name, slot in slots.items() if slot.sent}
        self.models = message[..., : widths[Z] + widths[BUFFERS]]
        local = {
            name: message.new_empty(replicates, workers, slot.packing.width, dtype=slot.dtype)
            for name, slot in slots.items()
            if not slot.sent
        }
        self.rows = dict(zip(widths, message.split([*widths.values()], -1), strict=True)) | local
        self.draws = torch.zeros(replicates, workers, dtype=torch.int64)
        """How often each worker has drawn the sample at which S and S′ may differ."""
        self.stored = {"mixed": message, "draws": self.draws} | local
        """Everything that a checkpoint needs, by its name there."""
        self.reset()

    def reset(self) -> None:
        """Put every replica at the start."""
        for tensor in self.stored.values():
            tensor.zero_()
        for name, slot in self.slots.items():
            if slot.start is not None:
                self.rows[name].copy_(slot.start)

    def leaves(self) -> list[Tensor]:
        """Views of the tensors that a local step gets, as [replicas, *shape], slot by slot."""
        return [
            view
            for name, slot in self.slots.items()
            if slot.in_steps
            for view in slot.packing.views(self.rows[name].flatten(0, 1)).values()
        ]
