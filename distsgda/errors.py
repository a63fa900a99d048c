"""Failures that users are told about in one message, without a traceback."""

import errno
import re
from decimal import Decimal

_ALLOCATORS = re.compile(
    "can't allocate memory|cannot allocate memory|not enough memory|out of memory|bad_alloc"
    "|ALLOC_FAILED",
    re.IGNORECASE,
)
"""torch reports most failed allocations as a plain RuntimeError."""


class DistsgdaError(BaseException):
    """The base of distsgda's errors, whose message says everything that the user needs.

    Each is also an `Exception`, except `Interrupted`. The command exits with its `exit_code`.

    Example:
        >>> issubclass(distsgda.Interrupted, distsgda.DistsgdaError)
        True
    """

    exit_code = 1
    is_shared = False
    """Whether a rank that meets it stays in step, and tells the others at the next `gather`."""
    on_every_rank = False
    """Whether all ranks are known to raise it, so that one of them can speak for all."""


class InputError(DistsgdaError, ValueError):
    """A setting, file or object cannot be used. The message names the cause and the remedy.

    Example:
        >>> distsgda.Ball(0)
        Traceback (most recent call last):
        distsgda.errors.InputError: A ball needs a positive radius, not 0.
    """

    exit_code = 2
    is_shared = True


class DivergedError(DistsgdaError, Exception):
    """A model blew up, or its objective is not finite. The folder keeps the metrics up to then.

    Example:
        >>> distsgda.train({"name": "quadratic", "radius": None}, lr=10, progress=False)
        Traceback (most recent call last):
        distsgda.errors.DivergedError: ...
    """

    exit_code = 3


class PeerError(DistsgdaError, Exception):
    """Another rank died, or stayed silent for longer than `timeout`."""

    exit_code = 4


class StorageError(DistsgdaError, Exception):
    """The run folder could not be written."""

    exit_code = 5
    is_shared = True


class ChildError(DistsgdaError, Exception):
    """One of a study's child processes raised an exception, whose traceback is the message."""


class Interrupted(DistsgdaError, KeyboardInterrupt):
    """The run saved itself and stopped on a signal. The same command continues it.

    Like any Ctrl-C it passes through `except Exception`, so that a loop over runs stops too.

    Example:
        >>> issubclass(distsgda.Interrupted, Exception)
        False
    """

    exit_code = 75  # EX_TEMPFAIL


def raise_if_out_of_memory(error: BaseException) -> None:
    """Raise the failed allocation that is this error or led to it, if there is one."""
    cause: BaseException | None = error
    seen = set()
    while cause is not None and id(cause) not in seen:
        if (
            isinstance(cause, MemoryError)
            or (isinstance(cause, OSError) and cause.errno == errno.ENOMEM)
            or (isinstance(cause, RuntimeError) and _ALLOCATORS.search(str(cause)))
        ):
            raise cause
        seen.add(id(cause))
        cause = cause.__cause__ or cause.__context__


def gigabytes(size: float) -> str:
    """A number of bytes as a message gives it: `0.125 GB`, `12.5 GB` or `1,250 GB`."""
    return f"{Decimal(f'{size / 1e9:.3g}'):,f} GB"


def redact(message: str) -> str:
    """The message without the file's content, fit to leave the process that read it."""
    return re.sub("“.*?”", "“…”", message)
