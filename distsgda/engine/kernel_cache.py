"""The folder in which Inductor keeps compiled kernels. No run depends on what it finds there."""

import functools
import getpass
import os
import re
import struct
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from distsgda.environment import variables

VARIABLE = "TORCHINDUCTOR_CACHE_DIR"
SECONDS_TO_WRITE = 2.0
"""A younger file may still be in another process's hands."""


@contextmanager
def cache_folder(fresh: bool = False) -> Iterator[Path]:
    """Point Inductor at its usual folder or, if that cannot be written, at a temporary one.

    Tracing needs this too, since torch makes the folder as it imports its compiler.
    """
    folder = (None if fresh else _writable(os.environ.get(VARIABLE))) or _temporary(fresh).name
    with variables({VARIABLE: folder}, overwrite=True):
        yield Path(folder)


def remove_damaged(folder: Path) -> None:
    """Delete code that was cut short, as by a crash or a full disk, so that it is built again.

    It cannot wait for a failure: loading half a library may end the process, and a damaged probe
    of the processor's instructions would silently give another kernel.
    """
    for file in folder.glob("??/*"):
        with suppress(OSError):
            if _is_cut_short(file) and time.time() - file.stat().st_mtime > SECONDS_TO_WRITE:
                file.unlink()


def _is_cut_short(file: Path) -> bool:
    size = file.stat().st_size
    if file.suffix != ".so":
        return size == 0 and file.suffix in (".py", ".cpp", ".h")
    with file.open("rb") as stream:
        header = stream.read(64)
    if len(header) < 64 or not any(header):
        return True
    # A 64-bit ELF file ends with its table of sections.
    start, entry, count = struct.unpack_from("<Q10xHH", header, 40)
    return header.startswith(b"\x7fELF\x02\x01") and size < start + entry * count


def _writable(given: str | None) -> str | None:
    with suppress(OSError, KeyError):  # A container's user may have no name.
        user = "" if given else re.sub(r'[\\/:*?"<>|]', "_", getpass.getuser())
        folder = Path(given or Path(tempfile.gettempdir(), f"torchinductor_{user}")).absolute()
        folder.mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK | os.X_OK):
            return str(folder)
    return None


@functools.cache
def _temporary(fresh: bool) -> tempfile.TemporaryDirectory[str]:
    """A folder that lasts as long as the process, for each of the two reasons to need one."""
    return tempfile.TemporaryDirectory(prefix="distsgda-kernels-")
