"""Lanes: forked copies of this process, each of which trains a share of the replicates.

A step on small models lasts microseconds, so threads would spend much of it waiting for each
other. Processes that train separate replicates meet only once in a block of rounds.
"""

from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection

import torch

from distsgda import forking
from distsgda.errors import PeerError
from distsgda.metrics.stability import Series
from distsgda.training.replicas import Replicas


class Lanes:
    """Trains ranges of replicates side by side, in forked processes. This one is lane 0."""

    def __init__(
        self, replicas: Replicas, train: Callable[[range, range], Series], count: int
    ) -> None:
        self.replicas, self._train, self._shares = replicas, train, [replicas.ranges]
        self._count = count
        self._children: list[forking.Fork] = []

    @property
    def processes(self) -> int:
        return 1 + len(self._children)

    def start(self) -> None:
        """Fork the other lanes. Where that is unsafe, this one trains their shares in turn."""
        ranges, count = self.replicas.ranges, self._count
        edges = [lane * len(ranges) // count for lane in range(count + 1)]
        self._shares = [ranges[edges[lane] : edges[lane + 1]] for lane in range(count)]
        self._hand_over()
        for lane in range(1, count) if count > 1 and forking.is_safe() else ():
            self._children.append(forking.Fork(partial(self._serve, lane)))

    def train(self, rounds: range) -> list[Series]:
        """The metrics of these rounds, for each range of replicates in order."""
        if len(self._shares) == 1:
            return self._train_share(0, rounds)
        self._hand_over()
        threads, own = torch.get_num_threads(), len(self._shares) - len(self._children)
        torch.set_num_threads(1)
        try:
            for child in self._children:
                child.pipe.send(rounds)
            outcomes = [self._train_share(lane, rounds) for lane in range(own)]
            outcomes += [child.pipe.recv() for child in self._children]
        except (EOFError, ConnectionError) as error:
            raise PeerError(
                "A process that trained some of the replicates was killed, perhaps for lack of "
                "memory. The same command resumes from the last checkpoint."
            ) from error
        finally:
            torch.set_num_threads(threads)
        for outcome in outcomes:
            if isinstance(outcome, Exception):
                raise outcome
        return [series for outcome in outcomes for series in outcome]

    def close(self) -> None:
        while self._children:
            self._children.pop().close()

    def _train_share(self, lane: int, rounds: range) -> list[Series]:
        parts = [self._train(rounds, each) for each in self.replicas.load_each(self._shares[lane])]
        self._hand_over()
        return parts

    def _hand_over(self) -> None:
        if len(self._shares) > 1:
            self.replicas.offload()

    def _serve(self, lane: int, pipe: Connection) -> None:
        while True:
            rounds = pipe.recv()
            try:
                pipe.send(self._train_share(lane, rounds))
            except Exception as error:
                pipe.send(error)
