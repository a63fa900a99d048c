"""Train a study's settings in child processes, on whichever rank has one free.

Ranks only supervise their processes. They meet several times a second, and each works out the same
assignment from the same news. So a long setting trips no timeout, and a dead rank shows at once.
"""

import os
import pickle
import subprocess
import sys
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection, Pipe, wait
from numbers import Integral
from pathlib import Path
from typing import Any

import cloudpickle
import psutil

from distsgda import errors
from distsgda.distributed.world import WorldGroup
from distsgda.errors import InputError, raise_if_out_of_memory
from distsgda.studies import worker
from distsgda.studies.console import StudyConsole
from distsgda.studies.expansion import Setting
from distsgda.studies.manifest import setting_folder
from distsgda.studies.worker import Outcome, train_setting
from distsgda.training.global_state import stop_requests
from distsgda.training.plan import usable_cores
from distsgda.training.setup import TrainingArguments

PROCESS_BYTES = 200e6
"""The least that a child process takes, once it has imported torch."""
THREAD_LIMITS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
TICK_SECONDS = 0.1


def count_processes(jobs: Any, settings: int, threads: int, on_cpu: bool, world: WorldGroup) -> int:
    """How many of the settings this rank trains at once."""
    ranks = len(world.local_ranks)
    most = max(int(psutil.virtual_memory().total / PROCESS_BYTES / ranks), 1)
    if jobs is None:
        return min(max(usable_cores() // (threads * ranks), 1), settings, most) if on_cpu else 1
    least = int(world.size > 1)  # A rank that trains cannot answer the others.
    if not isinstance(jobs, Integral) or int(jobs) < least:
        raise InputError(f"jobs={jobs} is not allowed: use a whole number from {least}.")
    if (processes := min(int(jobs), settings)) > most:
        raise InputError(f"jobs={jobs} is too many for this host's memory: use at most {most}.")
    return processes


def memory_share(runs_on_host: int) -> float:
    """One run's memory limit in GB. Together they take half of the host's, as a lone run does."""
    return round(psutil.virtual_memory().total / 2e9 / runs_on_host, 2)


class ProcessPool:
    """The child processes in which one rank trains settings.

    They start afresh and are not forked, since a fork inherits broken OpenMP and CUDA state.
    Unlike those of `multiprocessing`, they do not run the user's script again.
    """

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

    def start(self, name: str, arguments: TrainingArguments) -> None:
        try:
            message = cloudpickle.dumps(arguments)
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
        """The settings that have ended, after waiting this long at most for one."""
        ready = wait(list(self._busy), seconds)
        return {self._busy.pop(c): self._outcome(c) for c in list(self._busy) if c in ready}

    def interrupt(self) -> None:
        """Ask the running settings to save themselves and stop."""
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


class InlinePool:
    """A `ProcessPool` that trains in this process, for debuggers and unpicklable problems."""

    size = 1

    def __init__(self) -> None:
        self._waiting: dict[str, TrainingArguments] = {}

    def start(self, name: str, arguments: TrainingArguments) -> None:
        self._waiting[name] = arguments

    def collect(self, seconds: float) -> dict[str, Outcome]:
        waiting, self._waiting = self._waiting, {}
        return {name: train_setting(arguments) for name, arguments in waiting.items()}

    def interrupt(self) -> None:
        """A run in this process hears the signal itself."""

    def close(self) -> None:
        self._waiting.clear()


def train_all(
    settings: Mapping[str, Setting],
    folder: Path,
    pool: ProcessPool | InlinePool,
    world: WorldGroup,
    console: StudyConsole,
) -> None:
    """Train the settings in order. After a signal or a failure, the running ones are saved."""
    waiting, free = deque(settings), world.gather(pool.size)
    running: set[str] = set()
    failure: errors.DistsgdaError | None = None
    interrupted: errors.DistsgdaError = errors.Interrupted(
        f"The study was stopped. The same command, with out={folder}, continues it."
    )
    with stop_requests() as stop:
        while running or (waiting and not failure):
            while waiting and any(free) and not failure:
                name, rank = waiting.popleft(), free.index(max(free))
                free[rank] -= 1
                running.add(name)
                if rank == world.rank:
                    arguments = settings[name].arguments
                    config = replace(arguments.config, out=str(setting_folder(folder, name)))
                    pool.start(name, replace(arguments, config=config))
            news = world.gather(
                [pool.collect(TICK_SECONDS), stop.is_set() or console.text.is_closed]
            )
            failures = [interrupted for _, stopped in news if stopped]
            for rank, (outcomes, _) in enumerate(news):
                for name, (status, message) in outcomes.items():
                    free[rank] += 1
                    running.remove(name)
                    if status in ("finished", "diverged"):
                        console.ended(name, status)
                    elif status == "interrupted":
                        failures.append(interrupted)
                    else:
                        kind = getattr(errors, status, errors.ChildError)
                        failures.append(kind(f"The setting {name} failed. {message}"))
            if failures and not failure:
                failure = failures[0]
                pool.interrupt()
            console.follow(running)
    if failure:
        failure.on_every_rank = True
        raise failure
