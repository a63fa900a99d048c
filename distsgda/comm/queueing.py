"""Ranks that outnumber their host's cores take their local steps a few at a time."""

import os
from time import perf_counter

import torch

from distsgda.comm.group import Traffic
from distsgda.comm.world import World

TIMEOUT_SHARE = 0.1
"""Ranks queue only while all their steps together take less than this share of the timeout."""


class CoreQueue:
    """Left to the system, they would alternate every few milliseconds, and evict each other's
    models from the cache. The order changes no result, so it may follow from a clock."""

    def __init__(self, world: World, traffic: Traffic) -> None:
        self.world, self.traffic = world, traffic
        self.longest = TIMEOUT_SHARE * world.timeout.total_seconds()
        cores = set().union(*world.gather([*os.sched_getaffinity(0)]))
        places = max(1, len(cores) // torch.get_num_threads())
        self._seconds, self._queues = torch.zeros(1), False
        ahead, behind = world.rank - places, world.rank + places
        self._ahead = [(self._seconds, ahead)] if ahead >= 0 else []
        self._behind = [(self._seconds, behind)] if behind < world.size else []

    def enter(self) -> None:
        if self._queues:
            self.world.everyone.exchange(self.traffic, receives=self._ahead)
        self._entered = perf_counter()

    def leave_and_meet(self) -> None:
        """Returns when every rank has taken its steps."""
        self._seconds.fill_(perf_counter() - self._entered)
        if self._queues:
            self.world.everyone.exchange(self.traffic, sends=self._behind)
        self.world.everyone.sum_on_all(self.traffic, self._seconds)
        self._queues = self._seconds.item() < self.longest
