"""Downloading the files of the named sets into `data.root`, and verifying their checksums."""

import hashlib
import os
from pathlib import Path

from distsgda.errors import InputError


def fetch(root: str | None, name: str, url: str, sha256: str) -> Path:
    """The checked file `name`. Nothing is written under `root` if it is already there."""
    path = data_folder(root) / name
    try:
        if not path.exists():
            _download(path, url, sha256)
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


def _download(path: Path, url: str, sha256: str) -> None:
    import filelock
    import pooch

    path.parent.mkdir(parents=True, exist_ok=True)
    # One rank downloads and renames the finished file into place; the others then find it there.
    with filelock.FileLock(f"{path}.lock"):
        try:
            pooch.retrieve(url, f"sha256:{sha256}", path.name, path.parent)
        except (OSError, ValueError) as error:
            cause = type(error).__name__ if isinstance(error, OSError) else "wrong checksum"
            raise InputError(
                f"Could not download {url} ({cause}). Save it as {path} yourself, or set "
                "data.root to a folder that holds it. data=digits needs no network."
            ) from None
