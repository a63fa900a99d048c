"""Keeps OpenMP's idle threads from spinning while other programs want their cores.

A thread of GNU OpenMP spins for milliseconds as it waits for another. If that one has lost its
core, every small operation takes as long, and a run slows a hundredfold. GOMP_SPINCOUNT shortens
the spin, but is read once, when torch is imported. The library also shortens it for as long as it
has more threads than there are cores, as its manual says under GOMP_SPINCOUNT. So on a busy machine
a run keeps a spare team of sleeping threads. They compute nothing, and so change no result.
"""

import ctypes
import os
import resource
import threading
from collections.abc import Iterator
from contextlib import contextmanager

WATCH_SECONDS, SPARE_TEAM_SECONDS = 0.1, 5.0
"""The team ends now and then, since on an idle machine it is quicker to spin than to sleep."""
BUSY_PREEMPTIONS = 6
"""In one watch. Threads that share a core take turns every few milliseconds."""
OMP_PAUSE_SOFT = 1


@contextmanager
def short_spins_when_busy() -> Iterator[None]:
    """The context of a run. It leaves no thread behind, and yields to a caller's own setting."""
    library = ctypes.CDLL(None)
    # Intel's and LLVM's libraries have GNU's functions too, but give up a core that is wanted.
    is_gnu = hasattr(library, "GOMP_parallel") and not hasattr(library, "kmp_get_blocktime")
    is_chosen = "GOMP_SPINCOUNT" in os.environ or "OMP_WAIT_POLICY" in os.environ
    if is_chosen or not is_gnu or not hasattr(library, "omp_pause_resource_all"):
        yield
        return
    done = threading.Event()
    watcher = threading.Thread(target=_watch, args=(library, done), name=__name__, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()


def _watch(library: ctypes.CDLL, done: threading.Event) -> None:
    while True:
        before = _preemptions()
        if done.wait(WATCH_SECONDS):
            return
        if _preemptions() - before >= BUSY_PREEMPTIONS:
            # After this empty parallel region, its threads sleep until this thread releases them.
            library.GOMP_parallel(library.omp_get_thread_num, None, library.omp_get_num_procs(), 0)
            done.wait(SPARE_TEAM_SECONDS)
            library.omp_pause_resource_all(OMP_PAUSE_SOFT)


def _preemptions() -> int:
    """How often a thread of this process has had to give up its core."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_nivcsw
