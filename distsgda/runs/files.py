"""Writing files so that a crash or a full disk never leaves half of one."""

import json
import math
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from distsgda.errors import StorageError


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a failure to write `path` into a `StorageError`."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        reason = getattr(error, "strerror", None) or error
        raise StorageError(
            f"Could not write {path}: {reason}. No earlier checkpoint was harmed: "
            "make room or allow writing there, then run the same command."
        ) from error


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Write atomically: yield a temporary path, which replaces `path` once it is complete."""
    partial = path.with_name(f".{path.name}.partial")
    with writing(path):
        try:
            make_way(partial)
            yield partial
            sync(partial)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def make_way(path: Path) -> None:
    """Remove a file before it is written anew: if it is a link, that would write elsewhere."""
    if os.path.lexists(path):
        path.unlink()


def sync(path: Path) -> None:
    """Flush a file or a folder to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_tensors(
    path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None
) -> None:
    """Write a safetensors file with the usual permissions, and not the library's owner-only."""
    path.touch()
    mode = path.stat().st_mode
    save_file({name: tensor.cpu() for name, tensor in tensors.items()}, path, metadata)
    with suppress(PermissionError):  # Some mounts have no permissions.
        path.chmod(mode)


def write_json(path: Path, value: Any) -> None:
    """Write strict JSON, replacing the file in one step."""
    with replacing(path) as partial:
        partial.write_text(json.dumps(strict(value), indent=2) + "\n", encoding="utf-8")


def strict(value: Any) -> Any:
    """The value as strict JSON, in which infinity and NaN are text that `float` reads."""
    if isinstance(value, dict):
        return {key: strict(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [strict(entry) for entry in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
