"""torchrun, with the same flags, that exits with its ranks' code.

torchrun itself exits with 1 and a traceback of its own, whatever happened. A scheduler could not
tell a run that saved itself from a mistyped setting.
"""

import os
import sys
from typing import Any

from torch.distributed import DistError
from torch.distributed.elastic.multiprocessing import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.elastic.multiprocessing.subprocess_handler import SubprocessHandler
from torch.distributed.elastic.rendezvous import RendezvousError
from torch.distributed.run import parse_args, run

from distsgda.errors import Interrupted, PeerError

SIGNALS = "SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1"
"""Those that torchrun passes on to its ranks. By itself it would die of SIGUSR1."""


def watch_ranks() -> list[SubprocessHandler]:
    """A list that gains each rank as it starts. After a signal torchrun reports no exit codes."""
    ranks, start = [], SubprocessHandler.__init__

    def start_and_note(rank: SubprocessHandler, *arguments: Any, **options: Any) -> None:
        start(rank, *arguments, **options)
        ranks.append(rank)

    SubprocessHandler.__init__ = start_and_note
    return ranks


def main() -> int:
    os.environ["DISTSGDA_LAUNCHER"] = str(os.getpid())  # The ranks end when this process does.
    ranks = watch_ranks()
    try:
        run(parse_args([f"--signals-to-handle={SIGNALS}", *sys.argv[1:]]))
    except SignalException as stop:
        saved = ranks and ranks[-1].proc.poll() == Interrupted.exit_code
        return Interrupted.exit_code if saved else 128 + stop.sigval
    except (RendezvousError, DistError) as error:
        reason = str(error.__cause__ or error).partition("\n")[0] or type(error).__name__
        print(f"distsgda: The nodes could not meet: {reason}", file=sys.stderr)
        return PeerError.exit_code
    except ChildFailedError as error:
        # A rank's own fault has a positive code, and says more than those of the ranks it left.
        codes = {failure.exitcode for failure in error.failures.values()}
        return min((c for c in codes - {PeerError.exit_code} if c > 0), default=PeerError.exit_code)
    return 0


if __name__ == "__main__":
    sys.exit(main())
