"""Downloading the files of the named sets into `data.root`, and verifying their checksums."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from distsgda.errors import InputError

RETRIES = 3
"""pooch waits 1, 2 and 3 seconds before them."""


def fetch(root: str | None, name: str, url: str, sha256: str) -> Path:
    """The checked file `name`. Nothing is written under `root` if it is already there."""
    folder = data_folder(root)
    path = folder / name
    try:
        if not path.exists():
            _download(folder, name, url, sha256)
        with path.open("rb") as file:
            intact = hashlib.file_digest(file, "sha256").hexdigest() == sha256
    except OSError as error:
        raise InputError(
            f"Cannot get {path}: {error.strerror}. Set data.root to a folder that holds {name}, "
            "or to one that can be written."
        ) from None
    if not intact:
        raise InputError(
            f"{path} is not the published file: its checksum differs. Delete it to download it "
            "again, or read it as it is with data=file."
        )
    return path


def data_folder(root: str | None) -> Path:
    """The folder of the named sets: `data.root`, else $DISTSGDA_DATA, else the user's cache."""
    if folder := root or os.environ.get("DISTSGDA_DATA"):
        return Path(folder).expanduser()
    import pooch

    return Path(pooch.os_cache("distsgda"))


def _download(folder: Path, name: str, url: str, sha256: str) -> None:
    """The sets are public, so `folder` alone decides who may read them, whatever the umask."""
    import filelock
    import pooch

    def download_readable(url: str, temporary: str, source: pooch.Pooch) -> None:
        pooch.HTTPDownloader()(url, temporary, source)
        _set_mode(Path(temporary), 0o644)  # A temporary file is its owner's alone.

    path = folder / name
    folder.mkdir(parents=True, exist_ok=True)
    if not path.parent.exists():
        path.parent.mkdir(exist_ok=True)
        _set_mode(path.parent, folder.stat().st_mode)
    source = pooch.Pooch(
        folder, "", {name: f"sha256:{sha256}"}, urls={name: url}, retry_if_failed=RETRIES
    )
    # One rank downloads and renames the finished file into place; the others then find it there.
    # The lock's file may stay behind, and the next user has to open it for writing.
    with filelock.FileLock(f"{path}.lock", mode=0o666):
        if path.exists():
            return
        try:
            source.fetch(name, downloader=download_readable)
        except (OSError, ValueError) as error:
            if getattr(error, "errno", None):  # The disk's fault, and not the network's.
                raise
            raise InputError(
                f"Could not download {url} in {RETRIES + 1} attempts ({_cause(error)}). Save it "
                f"as {path} yourself, or set data.root to a folder that holds it. "
                "data=digits needs no network."
            ) from None


def _set_mode(path: Path, mode: int) -> None:
    with suppress(PermissionError):  # Some mounts have no permissions.
        path.chmod(mode)


def _cause(error: Exception) -> str:
    if (response := getattr(error, "response", None)) is not None:
        return f"HTTP {response.status_code}"
    return type(error).__name__ if isinstance(error, OSError) else "wrong checksum"
