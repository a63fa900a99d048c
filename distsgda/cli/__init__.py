"""The `distsgda` command, which hands each subcommand to the module of its name."""

import os
import sys
from importlib import import_module
from importlib.metadata import version
from itertools import accumulate

from distsgda.cli.exiting import exit_with
from distsgda.environment import variables
from distsgda.errors import DistsgdaError, InputError, Interrupted

COMMANDS = {
    "train": "train one setting beside its shadow run",
    "study": "train many settings, and report how each factor matters",
    "report": "write report.html and figures for a run or a study",
    "bounds": "print the bounds that hold for a setting, and advice; trains nothing",
}
USAGE = """\
Distributed minimax training that measures its own stability and generalization.

usage: distsgda COMMAND [key=value ...]

{commands}

`distsgda COMMAND --help` says more."""
MOST_BRACKETS = 32
"""The depth of a value on the command line, which Hydra parses by recursion."""


# Idle OpenMP threads spin for milliseconds by default. If another program wants their core,
# that slows a run of small steps a hundredfold. Read when torch loads, so it is set first.
@variables({"GOMP_SPINCOUNT": "3000"})
def main() -> None:
    """Run the command in `sys.argv`, and leave the process's variables and arguments unchanged."""
    command, *arguments = sys.argv[1:] or ["--help"]
    try:
        if command in ("--help", "-h"):
            lines = (f"  {name:<8}{summary}" for name, summary in COMMANDS.items())
            print(USAGE.format(commands="\n".join(lines)))
        elif command == "--version":
            print(version("distsgda"))
        elif command in COMMANDS:
            _check_depth(arguments)
            import_module(f"distsgda.cli.{command}").main(arguments)
        else:
            raise InputError(f"There is no command {command}: use one of {', '.join(COMMANDS)}.")
    except DistsgdaError as error:
        exit_with(error)
    except BrokenPipeError:  # As in `distsgda train --help | head`.
        os._exit(1)
    except KeyboardInterrupt:
        exit_with(Interrupted("Stopped before training began."))


def _check_depth(arguments: list[str]) -> None:
    for text in arguments:
        if max(accumulate((c in "[{(") - (c in "]})") for c in text), default=0) > MOST_BRACKETS:
            raise InputError(
                f"{text[:40]}… is nested too deeply: use at most {MOST_BRACKETS} levels."
            )
