"""Forked copies of this process, each of which answers requests over a pipe."""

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

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1)
PR_SET_PDEATHSIG = 1
NO_ARITHMETIC = ("ipykernel", "IPython", "zmq", "rich", "tqdm", "distsgda.training.openmp")
"""Packages and modules whose threads only stand by, as in a notebook or behind a progress bar."""


class Fork:
    """A copy of this process with one thread, which runs `serve` on its end of `pipe`."""

    def __init__(self, serve: Callable[[Connection], None]) -> None:
        self.pipe, theirs = Pipe()
        with theirs:
            # Python warns of forking beside threads. The copy uses nothing of theirs.
            with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
                self.pid = os.fork()
            if self.pid == 0:
                self._run(serve, theirs)

    def close(self) -> None:
        """End the copy, whatever it is doing."""
        self.pipe.close()
        with suppress(ProcessLookupError, ChildProcessError):  # The caller may reap children.
            os.kill(self.pid, signal.SIGKILL)
            os.waitpid(self.pid, 0)

    def _run(self, serve: Callable[[Connection], None], pipe: Connection) -> NoReturn:
        try:
            self.pipe.close()
            # An orphan would keep the run folder locked.
            ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
            for number in STOP_SIGNALS:  # They reach the whole group, and the parent acts on them.
                signal.signal(number, signal.SIG_IGN)
            torch.set_num_threads(1)
            gc.freeze()  # A collection would copy every page that holds an object.
            serve(pipe)
        finally:
            os._exit(0)


def is_safe() -> bool:
    """Whether to fork now. OpenBLAS deadlocks at a fork if another thread is in a product."""
    if sys.platform != "linux":
        return False
    others = {thread.ident for thread in threading.enumerate()} - {threading.get_ident()}
    for frame in (frame for ident, frame in sys._current_frames().items() if ident in others):
        module = frame.f_globals.get("__name__", "")
        package = module.partition(".")[0]
        # The standard library calls a thread's own target from a method named `run`.
        waits = package in sys.stdlib_module_names and frame.f_code.co_name != "run"
        if not waits and {package, module}.isdisjoint(NO_ARITHMETIC):
            return False
    return True
