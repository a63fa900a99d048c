"""Lanes: forked copies of this process, each of which trains a share of the replicates.

A step on small models lasts microseconds, so threads would spend much of it waiting for each
other. Processes that train separate replicates meet only once in a block of rounds.
"""

import ctypes
import gc
import os
import signal
import sys
import threading
import warnings
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import NoReturn

import torch

from distsgda.errors import PeerError
from distsgda.metrics.stability import Series
from distsgda.training import openmp
from distsgda.training.global_state import STOP_SIGNALS
from distsgda.training.replicas import Replicas

PR_SET_PDEATHSIG = 1
NO_ARITHMETIC = ("ipykernel", "IPython", "zmq", "rich", "tqdm")
"""Packages whose threads stand by in a notebook or behind a progress bar."""


class Lanes:
    """Trains ranges of replicates side by side, in forked processes. This one is lane 0."""

    def __init__(
        self, replicas: Replicas, train: Callable[[range, range], Series], count: int
    ) -> None:
        self.replicas, self._train, self._shares = replicas, train, [replicas.ranges]
        self._count = count
        self._children: dict[int, Connection] = {}

    @property
    def processes(self) -> int:
        return 1 + len(self._children)

    def start(self) -> None:
        """Fork the other lanes. Where that is unsafe, this one trains their shares in turn."""
        ranges, count = self.replicas.ranges, self._count
        edges = [lane * len(ranges) // count for lane in range(count + 1)]
        self._shares = [ranges[edges[lane] : edges[lane + 1]] for lane in range(count)]
        self._hand_over()
        for lane in range(1, count) if count > 1 and not _another_thread_may_compute() else ():
            ours, theirs = Pipe()
            with theirs:
                # Python warns of forking beside threads. A lane uses nothing of theirs.
                with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
                    pid = os.fork()
                if pid == 0:
                    ours.close()
                    self._serve(lane, theirs)
            self._children[pid] = ours

    def train(self, rounds: range) -> list[Series]:
        """The metrics of these rounds, for each range of replicates in order."""
        if len(self._shares) == 1:
            return self._train_share(0, rounds)
        self._hand_over()
        threads, own = torch.get_num_threads(), len(self._shares) - len(self._children)
        torch.set_num_threads(1)
        try:
            for pipe in self._children.values():
                pipe.send(rounds)
            outcomes = [self._train_share(lane, rounds) for lane in range(own)]
            outcomes += [pipe.recv() for pipe in self._children.values()]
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
            pid, pipe = self._children.popitem()
            pipe.close()
            with suppress(ProcessLookupError, ChildProcessError):  # The caller may reap children.
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)

    def _train_share(self, lane: int, rounds: range) -> list[Series]:
        parts = [self._train(rounds, each) for each in self.replicas.load_each(self._shares[lane])]
        self._hand_over()
        return parts

    def _hand_over(self) -> None:
        if len(self._shares) > 1:
            self.replicas.offload()

    def _serve(self, lane: int, pipe: Connection) -> NoReturn:
        try:
            # An orphan would keep the run folder locked.
            ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
            for number in STOP_SIGNALS:  # They reach the whole group, and lane 0 acts on them.
                signal.signal(number, signal.SIG_IGN)
            torch.set_num_threads(1)
            gc.freeze()  # A collection would copy every page that holds an object.
            while True:
                rounds = pipe.recv()
                try:
                    pipe.send(self._train_share(lane, rounds))
                except Exception as error:
                    pipe.send(error)
        finally:
            os._exit(0)


def _another_thread_may_compute() -> bool:
    """OpenBLAS stops its threads for a fork, and deadlocks if they are in a product just then."""
    others = {thread.ident for thread in threading.enumerate() if thread.name != openmp.THREAD_NAME}
    others -= {threading.get_ident()}
    for frame in (frame for ident, frame in sys._current_frames().items() if ident in others):
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        # The standard library calls a thread's own target from a method named `run`.
        waits = package in sys.stdlib_module_names and frame.f_code.co_name != "run"
        if not waits and package not in NO_ARITHMETIC:
            return True
    return False
