"""Exiting on an error, whose message is printed once on each host however many ranks meet it."""

import os
import signal
import sys
from contextlib import suppress
from typing import NoReturn

from distsgda.errors import DistsgdaError, InputError


def exit_with(error: DistsgdaError) -> NoReturn:
    """Print the error's message, and end the process with its exit code."""
    if "RANK" not in os.environ:
        _print(error)
        sys.exit(error.exit_code)
    from distsgda.distributed.world import announce, wait_for_all

    if isinstance(error, InputError) and not error.on_every_rank:
        error = announce(error)
    # torchrun signals the other ranks as soon as one has left, which would hide their exit code.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    with suppress(OSError):
        sys.stdout.flush()
    if os.environ.get("LOCAL_RANK", "0") == "0" or not error.on_every_rank:
        _print(error)
    if error.on_every_rank:
        wait_for_all()
    os._exit(error.exit_code)  # Gloo's clean-up can wait for a peer that is gone.


def _print(error: DistsgdaError) -> None:
    try:
        # One write, so that the lines of several ranks do not run into each other.
        print(f"distsgda: {error}\n", end="", file=sys.stderr, flush=True)
    except OSError:  # The terminal is gone, and Python would fail again as it exits.
        os._exit(error.exit_code)
