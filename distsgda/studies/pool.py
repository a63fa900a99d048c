"""The processes in which one rank trains settings.

They start afresh and are not forked, since a fork inherits broken OpenMP and CUDA state. Unlike
those of `multiprocessing`, they do not run the user's script again.
"""

import os
import pickle
import subprocess
import sys
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe, wait
from typing import Protocol

import cloudpickle

from distsgda.errors import InputError, raise_if_out_of_memory
from distsgda.studies import worker
from distsgda.studies.worker import Outcome, train_setting
from distsgda.training.setup import TrainingArguments

THREAD_LIMITS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


class Pool(Protocol):
    size: int

    def start(self, name: str, job: TrainingArguments) -> None:
        """Train a setting in a process that is free."""

    def collect(self, seconds: float) -> dict[str, Outcome]:
        """The settings that have ended, after waiting this long at most for one."""

    def interrupt(self) -> None:
        """Ask the running settings to save themselves and stop."""

    def close(self) -> None: ...


class Children:
    def __init__(self, size: int, threads: int) -> None:
        self.size = size
        self._processes: dict[Connection, subprocess.Popen[bytes]] = {}
        self._busy: dict[Connection, str] = {}
        environment = os.environ | dict.fromkeys(THREAD_LIMITS, str(threads))
        for _ in range(size):
            ours, theirs = Pipe()
            with theirs:
                self._processes[ours] = subprocess.Popen(
                    [sys.executable, "-m", worker.__name__, str(theirs.fileno())],
                    stdin=subprocess.DEVNULL,
                    pass_fds=[theirs.fileno()],
                    env=environment,
                )
            ours.send(sys.path)

    def start(self, name: str, job: TrainingArguments) -> None:
        try:
            message = cloudpickle.dumps(job)
        except (pickle.PicklingError, TypeError, RuntimeError) as error:
            raise_if_out_of_memory(error)
            raise InputError(
                f"The problem or its data cannot be sent to another process ({error}): "
                "use jobs=0, which trains in this one."
            ) from error
        child = next(each for each in self._processes if each not in self._busy)
        self._busy[child] = name
        with suppress(OSError):  # `collect` reports a child that has died.
            child.send_bytes(message)

    def collect(self, seconds: float) -> dict[str, Outcome]:
        ready = wait(list(self._busy), seconds)
        return {self._busy.pop(c): self._outcome(c) for c in list(self._busy) if c in ready}

    def interrupt(self) -> None:
        for child in self._busy:
            self._processes[child].terminate()

    def close(self) -> None:
        for child, process in self._processes.items():
            child.close()
            process.kill()
            process.wait()

    def _outcome(self, child: Connection) -> Outcome:
        try:
            return Outcome(*child.recv())
        except (EOFError, OSError):
            return Outcome(
                "PeerError",
                f"Its process ended with code {self._processes[child].wait()}. If memory ran out, "
                "lower jobs or memory_gb. Finished settings are kept.",
            )


class ThisProcess:
    """For debuggers, and for problems that cannot be pickled."""

    size = 1

    def __init__(self) -> None:
        self._waiting: dict[str, TrainingArguments] = {}

    def start(self, name: str, job: TrainingArguments) -> None:
        self._waiting[name] = job

    def collect(self, seconds: float) -> dict[str, Outcome]:
        waiting, self._waiting = self._waiting, {}
        return {name: train_setting(job) for name, job in waiting.items()}

    def interrupt(self) -> None:
        """A run in this process hears the signal itself."""

    def close(self) -> None:
        self._waiting.clear()
