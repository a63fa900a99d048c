"""Failures that users are told about in one message, without a traceback."""


class DistsgdaError(BaseException):
    """The base of the errors below, whose message says everything that the user needs.

    Each of them is also an `Exception`, except `Interrupted`.
    """

    exit_code = 1
    on_every_rank = False
    """Whether all ranks are known to raise it, so that one of them can speak for all."""


class InputError(DistsgdaError, ValueError):
    """A setting, file or object cannot be used. The message names the cause and the remedy."""

    exit_code = 2


class DivergedError(DistsgdaError, Exception):
    """A model blew up, or its objective is not finite. The folder keeps the metrics up to then."""

    exit_code = 3


class PeerError(DistsgdaError, Exception):
    """Another rank died, or stayed silent for longer than `timeout`."""

    exit_code = 4


class StorageError(DistsgdaError, Exception):
    """The run folder could not be written."""

    exit_code = 5


class ChildError(DistsgdaError, Exception):
    """One of a study's child processes raised an exception, whose traceback is the message."""


class Interrupted(DistsgdaError, KeyboardInterrupt):
    """The run saved itself and stopped on a signal. The same command continues it.

    Like any Ctrl-C it passes through `except Exception`, so that a loop over runs stops too.
    """

    exit_code = 75  # EX_TEMPFAIL
