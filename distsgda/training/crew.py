"""Forked copies of this process, which take a share of each task on the other cores.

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
from typing import Generic, NoReturn, TypeVar

import torch

from distsgda.errors import PeerError
from distsgda.training.process import STOP_SIGNALS

Task = TypeVar("Task")
Outcome = TypeVar("Outcome")
PR_SET_PDEATHSIG = 1
NO_ARITHMETIC = ("ipykernel", "IPython", "zmq", "rich", "tqdm")
"""Packages whose threads stand by in a notebook or behind a progress bar."""


class Crew(Generic[Task, Outcome]):
    """`work(member, task)` runs in all members at once, on a thread each. This one is 0."""

    def __init__(self, work: Callable[[int, Task], Outcome]) -> None:
        self.work = work
        self._size = 1
        self._helpers: dict[int, Connection] = {}

    @property
    def processes(self) -> int:
        return 1 + len(self._helpers)

    def grow_to(self, size: int) -> None:
        """Helpers see this process's memory as it is now. Without them, members take turns."""
        self._size = size
        if size == 1 or _another_thread_may_compute():
            return
        for member in range(1, size):
            ours, theirs = Pipe()
            with theirs:
                # Python warns of forking beside threads. A helper uses nothing of theirs.
                with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
                    pid = os.fork()
                if pid == 0:
                    ours.close()
                    self._serve(member, theirs)
            self._helpers[pid] = ours

    def do(self, task: Task) -> list[Outcome]:
        """Each member's outcome."""
        if self._size == 1:
            return [self.work(0, task)]
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            for line in self._helpers.values():
                line.send(task)
            outcomes = [self.work(own, task) for own in range(self._size - len(self._helpers))]
            outcomes += [line.recv() for line in self._helpers.values()]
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
        return outcomes

    def close(self) -> None:
        while self._helpers:
            pid, line = self._helpers.popitem()
            line.close()
            with suppress(ProcessLookupError, ChildProcessError):  # The caller may reap children.
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)

    def _serve(self, member: int, line: Connection) -> NoReturn:
        try:
            # An orphan would keep the run folder locked.
            ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
            for number in STOP_SIGNALS:  # They reach the whole group, and member 0 acts on them.
                signal.signal(number, signal.SIG_IGN)
            torch.set_num_threads(1)  # OpenMP's other threads do not survive a fork.
            gc.freeze()  # A collection would copy every page that holds an object.
            while True:
                task = line.recv()
                try:
                    line.send(self.work(member, task))
                except Exception as error:
                    line.send(error)
        finally:
            os._exit(0)


def _another_thread_may_compute() -> bool:
    """OpenBLAS stops its threads for a fork, and deadlocks if they are in a product just then."""
    others = {thread.ident for thread in threading.enumerate()} - {threading.get_ident()}
    for frame in (frame for ident, frame in sys._current_frames().items() if ident in others):
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        # The standard library calls a thread's own target from a method named `run`.
        waits = package in sys.stdlib_module_names and frame.f_code.co_name != "run"
        if not waits and package not in NO_ARITHMETIC:
            return True
    return False
