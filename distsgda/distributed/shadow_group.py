"""The process groups of a run: one for S, one for the shadow run on S′, and a pair for twins."""

import torch
from torch import Tensor

from distsgda.distributed.layout import MAIN, Layout
from distsgda.distributed.process_group import ProcessGroup, Traffic
from distsgda.distributed.world import WorldGroup


class ShadowGroup:
    """A rank on S and its twin on S′, under `shadow=group`. The twin sends, and S compares."""

    def __init__(self, pair: ProcessGroup, traffic: Traffic) -> None:
        self.pair, self.traffic = pair, traffic

    def send(self, tensor: Tensor) -> None:
        """On S′: send a tensor to the twin on S."""
        self.pair.exchange(self.traffic, sends=[(tensor, 0)])

    def receive(self, inbox: Tensor) -> Tensor:
        """On S: fill a tensor with what the twin sends."""
        self.pair.exchange(self.traffic, receives=[(inbox, 1)])
        return inbox


class ProcessGroups:
    """This rank's groups: `side` has the ranks that it mixes with, and `shadow` its twin.

    `shadow` is None where the process holds both sides itself, or there is no shadow run.
    """

    def __init__(
        self, world: WorldGroup, layout: Layout, backend: str = "gloo", native: bool = False
    ) -> None:
        self.layout, self.backend, self.on_main = layout, backend, MAIN in layout.sides
        self.mixing, self.measuring = Traffic("mixing"), Traffic("measuring")
        self.side = world.new_groups(layout.ranks_by_side(), backend, native)
        self.shadow = None
        if layout.shadow == "group":
            pairs = [[rank, rank + 1] for rank in range(0, layout.processes, 2)]
            self.shadow = ShadowGroup(world.new_groups(pairs, backend), self.measuring)

    def total(self, tensor: Tensor) -> Tensor:
        """The sum over this side's processes, on all of them. It may overwrite the argument."""
        if self.side.is_nccl and tensor.is_cpu:
            return self.total(tensor.cuda()).cpu()
        return self.side.sum_on_all(self.measuring, tensor.contiguous())

    def total_on_first(self, tensor: Tensor) -> Tensor:
        """The same sum, on the side's first process alone."""
        return self.side.sum_on_first(self.measuring, tensor)

    def both_sides(self, held: list[Tensor]) -> list[Tensor]:
        """Complete a list with one tensor for each side held. Only S gets the other side's."""
        if self.shadow and self.on_main:
            return [held[0], self.shadow.receive(torch.empty_like(held[0]))]
        if self.shadow:
            self.shadow.send(held[0])
        return held


def gather_gpus(world: WorldGroup, device: torch.device) -> list[str | None]:
    """The identity of each rank's GPU, or None for a rank without one."""
    is_gpu = device.type == "cuda"
    return world.gather(str(torch.cuda.get_device_properties(device).uuid) if is_gpu else None)


def choose_backend(world: WorldGroup, device: torch.device) -> str:
    """NCCL if every rank has a GPU of its own, since it refuses two ranks on one, and else gloo."""
    gpus = gather_gpus(world, device)
    return "nccl" if all(gpus) and len(set(gpus)) == len(gpus) else "gloo"
