"""Which process holds which replicas."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from distsgda.errors import InputError

MAIN, SHADOW = 0, 1
"""The two sides: the run on S, and the run on its neighbour S′."""
DEFAULT_WORKERS = 8


@dataclass(frozen=True)
class Layout:
    """The assignment of workers to processes: each side's are cut into `parts` contiguous runs.

    With `shadow="group"`, even ranks train S and odd ranks S′, so that twins share a host.
    """

    workers: int
    processes: int
    shadow: str
    rank: int = 0

    @property
    def stride(self) -> int:
        return 2 if self.shadow == "group" else 1

    @property
    def parts(self) -> int:
        return self.processes // self.stride

    @property
    def part(self) -> int:
        return self.rank // self.stride

    @property
    def paired(self) -> bool:
        return self.shadow != "off"

    @property
    def sides(self) -> tuple[int, ...]:
        return {"group": (self.rank % 2,), "inline": (MAIN, SHADOW), "off": (MAIN,)}[self.shadow]

    @property
    def held(self) -> range:
        return self.workers_of(self.part)

    @property
    def most_held(self) -> int:
        """The most workers that any process holds."""
        return -(-self.workers // self.parts)

    @property
    def most_replicas(self) -> int:
        """The most replicas of one replicate that any process holds."""
        return self.most_held * len(self.sides)

    def workers_of(self, part: int) -> range:
        return range(part * self.workers // self.parts, (part + 1) * self.workers // self.parts)

    def ranks_by_side(self) -> list[list[int]]:
        """The sets of ranks that mix with each other."""
        return [list(range(first, self.processes, self.stride)) for first in range(self.stride)]

    def at(self, rank: int) -> "Layout":
        return replace(self, rank=rank)


def choose_layout(
    workers: int | None, shadow: str, on_cpu: bool, hosts: Sequence[int], rank: int, launched: bool
) -> Layout:
    """The layout for ranks on these `hosts`. `launched` says whether torchrun started them."""
    processes = len(hosts)
    even = all(count % 2 == 0 for count in Counter(hosts).values())
    if shadow == "auto":
        shadow = "group" if on_cpu and even and workers != processes else "inline"
    if shadow == "group" and not even:
        raise InputError(
            "shadow=group needs an even number of processes on each host: "
            "start them with torchrun --nproc-per-node 2, 4, …, or use shadow=inline."
        )
    layout = Layout(workers or DEFAULT_WORKERS, processes, shadow, rank)
    if workers is None and launched:
        layout = replace(layout, workers=layout.parts)
    if layout.workers < layout.parts:
        raise InputError(
            f"workers={layout.workers} cannot fill {processes} processes with shadow={shadow}: "
            f"use at least {layout.parts} workers, or fewer processes."
        )
    return layout
