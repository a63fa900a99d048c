"""The process-wide state that a run sets and gives back: threads, determinism and signals."""

import ctypes
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.utils.deterministic

from distsgda.environment import variables
from distsgda.errors import Interrupted
from distsgda.seeding import preserved_globals

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1)
OPTIONAL_SIGNALS = (signal.SIGHUP, signal.SIGUSR1)
"""A caller that ignores these, as under nohup, or has its own use for them, keeps them."""
ECHO_SECONDS = 1.0
"""Launchers pass a Ctrl-C on, so one that follows as closely as this is the same one."""
OMP_PAUSE_SOFT = 1


@contextmanager
def repeatable(device: str = "cpu") -> Iterator[None]:
    """Apply the process-wide settings of a run, and restore the caller's at the end."""
    with preserved_globals(), _deterministic(device):  # Runs in threads take turns in the first.
        yield


@contextmanager
def _deterministic(device: str) -> Iterator[None]:
    """Deterministic algorithms, with the caller's threads and settings restored at the end."""
    cublas = {} if device == "cpu" else {"CUBLAS_WORKSPACE_CONFIG": ":4096:8"}  # Or it varies.
    threads = torch.get_num_threads()
    mode = torch.get_deterministic_debug_mode()
    fills = torch.utils.deterministic.fill_uninitialized_memory  # type: ignore[attr-defined]
    # Both modes pick torch's deterministic kernels. The few CPU operations without one repeat
    # all the same unless their indices collide, so they are let through.
    torch.set_deterministic_debug_mode("warn" if device == "cpu" else "error")
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    try:
        with torch.enable_grad(), variables(cublas):
            yield
    finally:
        torch.set_num_threads(threads)
        torch.set_deterministic_debug_mode(mode)
        torch.utils.deterministic.fill_uninitialized_memory = fills  # type: ignore[attr-defined]


@contextmanager
def stop_requests() -> Iterator[threading.Event]:
    """A flag that stop signals set, so that the ranks can agree on a round to stop at.

    A second Ctrl-C does not wait for that. A second SIGTERM does, as torchrun sends its own.
    """
    requested, arrivals = threading.Event(), []

    def note(number: int, _: object) -> None:
        arrivals.append(time.monotonic())
        if number == signal.SIGINT and arrivals[-1] - arrivals[0] > ECHO_SECONDS:
            raise Interrupted("Stopped at once. The run resumes from its last checkpoint.")
        requested.set()

    previous = {
        number: signal.signal(number, note)
        for number in STOP_SIGNALS
        if threading.current_thread() is threading.main_thread()
        and (number not in OPTIONAL_SIGNALS or signal.getsignal(number) == signal.SIG_DFL)
    }
    try:
        yield requested
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def return_freed_memory() -> None:
    """Hand freed memory back to the system: glibc keeps blocks of up to 32 MB for itself."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def _release_openmp_threads() -> None:
    """A forked child would wait for ever for the OpenMP threads that its parent had started."""
    if pause := getattr(ctypes.CDLL(None), "omp_pause_resource_all", None):
        pause(OMP_PAUSE_SOFT)


os.register_at_fork(before=_release_openmp_threads)
