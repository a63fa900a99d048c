"""A child process that imports once, and then trains one setting after another.

Its parent, and nobody else, sends it pickles: a notebook's problem can travel no other way.
"""

import os
import pickle
import queue
import signal
import sys
import threading
import traceback
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, NamedTuple

from distsgda.errors import DistsgdaError, DivergedError, Interrupted

if TYPE_CHECKING:
    from distsgda.training.setup import TrainingArguments


class Outcome(NamedTuple):
    """How one setting's run ended."""

    status: str
    """`finished`, `diverged`, `interrupted`, or the name of the error that ends the study."""
    message: str = ""


def train_setting(arguments: "TrainingArguments") -> Outcome:
    """Train one setting of a study in this process, and say how it ended."""
    from distsgda.training.api import run_training

    try:
        run_training(arguments, progress=False, alone=True, returns=False)
    except DivergedError:
        return Outcome("diverged")
    except Interrupted:
        return Outcome("interrupted")
    except DistsgdaError as error:
        return Outcome(type(error).__name__, str(error))
    return Outcome("finished")


def serve(parent: Connection) -> None:
    """Train each setting that the parent sends, and send back its outcome."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # A run takes it over, and saves itself.
    sys.path[:] = parent.recv()
    inbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(parent, inbox), daemon=True).start()
    import distsgda.training.api  # noqa: F401  Loads while the parent checks the settings.

    while True:
        try:
            outcome = train_setting(pickle.loads(inbox.get()))
        except Exception:
            outcome = Outcome("ChildError", traceback.format_exc())
        sys.stdout.flush()
        parent.send(tuple(outcome))


def _listen(parent: Connection, inbox: "queue.SimpleQueue[bytes]") -> None:
    """Queue the parent's messages, and exit with it: an orphan would keep its folder locked."""
    try:
        while True:
            inbox.put(parent.recv_bytes())
    finally:
        os._exit(0)


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))
