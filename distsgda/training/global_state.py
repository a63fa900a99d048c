"""The process-wide state that a run sets and gives back: threads, precision and signals."""

import ctypes
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

import torch
import torch.utils.deterministic

from distsgda import _torch
from distsgda.environment import variables
from distsgda.errors import Interrupted
from distsgda.forking import STOP_SIGNALS
from distsgda.seeding import preserved_globals
from distsgda.training.openmp import OMP_PAUSE_SOFT, short_spins_when_busy

OPTIONAL_SIGNALS = (signal.SIGHUP, signal.SIGUSR1)
"""A caller that ignores these, as under nohup, or has its own use for them, keeps them."""
ECHO_SECONDS = 1.0
"""Launchers pass a Ctrl-C on, so one that follows as closely as this is the same one."""


@contextmanager
def repeatable(device: str = "cpu") -> Iterator[None]:
    """Apply the process-wide settings of a run, and restore the caller's at the end."""
    with ExitStack() as stack:
        if device != "cpu" and torch.cuda.is_available():
            # This also starts CUDA, which makes the generators that are restored.
            stack.enter_context(torch.cuda.device(torch.cuda.current_device()))
        stack.enter_context(preserved_globals())  # Runs in several threads take turns from here.
        stack.enter_context(_deterministic(device))
        stack.enter_context(_full_precision())
        stack.enter_context(_torch.without_vmap_warnings())
        stack.enter_context(short_spins_when_busy())
        yield


@contextmanager
def _deterministic(device: str) -> Iterator[None]:
    """Deterministic algorithms, with the caller's threads and settings restored at the end."""
    cublas = {} if device == "cpu" else {"CUBLAS_WORKSPACE_CONFIG": ":4096:8"}  # Or it varies.
    threads, mode = torch.get_num_threads(), torch.get_deterministic_debug_mode()
    # Both modes pick torch's deterministic kernels. The few CPU operations without one repeat
    # all the same unless their indices collide, so they are let through.
    torch.set_deterministic_debug_mode("warn" if device == "cpu" else "error")
    try:
        with (
            torch.enable_grad(),
            variables(cublas),
            _set([torch.utils.deterministic], "fill_uninitialized_memory", False),
            _set([torch.backends.cudnn], "benchmark", False),  # It picks kernels by a clock.
        ):
            yield
    finally:
        torch.set_num_threads(threads)
        torch.set_deterministic_debug_mode(mode)


@contextmanager
def _full_precision() -> Iterator[None]:
    """float32 with all its digits. By default a GPU convolves in TF32, which keeps three."""
    cudnn, mkldnn = torch.backends.cudnn, torch.backends.mkldnn
    operations = [torch.backends.cuda.matmul, cudnn.conv, cudnn.rnn]  # type: ignore[attr-defined]
    operations += [mkldnn.matmul, mkldnn.conv, mkldnn.rnn]  # type: ignore[attr-defined]
    # torch keeps older switches too, and refuses to read them if the two kinds disagree.
    matmul, convolution = "highest", True
    with suppress(RuntimeError):
        matmul = torch.get_float32_matmul_precision()
    with suppress(RuntimeError):
        convolution = cudnn.allow_tf32
    with _set(operations, "fp32_precision", "ieee"):
        torch.set_float32_matmul_precision("highest")
        cudnn.allow_tf32 = False
        try:
            with _set(operations, "fp32_precision", "ieee"):
                yield
        finally:
            torch.set_float32_matmul_precision(matmul)
            cudnn.allow_tf32 = convolution


@contextmanager
def _set(owners: Sequence[object], name: str, value: object) -> Iterator[None]:
    """Give an attribute of several objects a value, for the length of a block."""
    with ExitStack() as stack:
        for owner in owners:
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield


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
