"""Checkpoints on disk.

A checkpoint is a directory that is complete in itself: the replicas as safetensors, the logs up
to its round, and a manifest with every file's checksum. It gets its name only once it is whole.
"""

import hashlib
import json
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import Tensor

from distsgda.runs.files import strict, sync, write_tensors, writing
from distsgda.runs.folder import CHECKPOINTS, FORMAT, RunFolder, require_known_format

MANIFEST = "manifest.json"


@dataclass(frozen=True)
class Region:
    """A block of replicas of one side, as [first, stop) along each axis."""

    side: int
    replicates: tuple[int, int]
    workers: tuple[int, int]

    @property
    def file(self) -> str:
        return f"side{self.side}-replicate{self.replicates[0]}-worker{self.workers[0]}.safetensors"

    def within(self, other: "Region") -> tuple[slice, ...]:
        """Where the replicas that both regions hold lie in the other's tensors."""
        axes = (self.replicates, other.replicates), (self.workers, other.workers)
        return tuple(
            slice(max(first, start) - start, min(stop, end) - start)
            for (first, stop), (start, end) in axes
        )

    def overlaps(self, other: "Region") -> bool:
        return self.side == other.side and all(s.start < s.stop for s in self.within(other))


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint directory whose checksums have been verified."""

    path: Path
    manifest: dict[str, Any]

    def read_into(self, wanted: Region, tensors: Mapping[str, Tensor]) -> None:
        """Fill a region's tensors, whatever regions the checkpoint was written in.

        A tensor that is narrower than the stored one gets its first columns.
        """
        regions = (Region(**fields) for fields in self.manifest["regions"])
        for stored in filter(wanted.overlaps, regions):
            with safe_open(self.path / stored.file, "pt") as file:
                for name, tensor in tensors.items():
                    part = *wanted.within(stored), *map(slice, tensor.shape[2:])
                    tensor[stored.within(wanted)] = file.get_slice(name)[part]

    def is_unchanged(self) -> bool:
        """Whether the directory still holds the checkpoint that was verified."""
        with suppress(OSError, ValueError, KeyError):
            stored = json.loads((self.path / MANIFEST).read_text(encoding="utf-8"))
            return bool(stored["sha256"] == self.manifest["sha256"])
        return False


class Checkpoints:
    """The checkpoints of one run folder, which keeps the newest and the whole one before it."""

    def __init__(self, folder: Path) -> None:
        self.directory = folder / CHECKPOINTS
        self.damaged: list[Path] = []
        """Those that `latest` has passed over."""
        self._newest: Path | None = None

    def path(self, round: int) -> Path:
        return self.directory / f"round-{round:09d}"

    def latest(self) -> Checkpoint | None:
        """The newest checkpoint whose files all match their checksums."""
        for path in self._all():
            if checkpoint := _verified(path):
                require_known_format(path, checkpoint.manifest["format"])
                self._newest = path
                return checkpoint
            self.damaged.append(path)
        return None

    def at(self, round: int) -> Checkpoint | None:
        """The checkpoint of this round, if it is there and whole."""
        return _verified(self.path(round))

    def write(
        self,
        round: int,
        regions: Iterable[tuple[Region, Mapping[str, Tensor]]],
        logs: Mapping[str, Path],
        notes: Mapping[str, Any],
    ) -> None:
        """Write a checkpoint, with `notes` in its manifest and `logs` copied under their keys."""
        with self._adding(round) as draft:
            written = []
            for region, tensors in regions:
                write_tensors(draft / region.file, tensors)
                written.append(asdict(region))
            for name, log in logs.items():
                shutil.copyfile(log, draft / name)
            digests = {file.name: _digest(file) for file in sorted(draft.iterdir())}
            manifest = strict({"format": FORMAT, **notes, "regions": written, "sha256": digests})
            text = json.dumps(manifest | {"checksum": _checksum(manifest)}, indent=1)
            (draft / MANIFEST).write_text(text + "\n", encoding="utf-8")

    def write_copy(self, round: int, pieces: Iterable[tuple[str, bytes]]) -> None:
        """Store another folder's checkpoint, which comes as file names and their next bytes."""
        with self._adding(round) as draft:
            for name, piece in pieces:
                with (draft / name).open("ab") as file:
                    file.write(piece)

    @contextmanager
    def _adding(self, round: int) -> Iterator[Path]:
        draft, final = self.directory / ".partial", self.path(round)
        with writing(final):
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir(parents=True)
            try:
                yield draft
                for path in (*draft.iterdir(), draft):
                    sync(path)
                shutil.rmtree(final, ignore_errors=True)  # A damaged one may be in the way.
                draft.rename(final)
                sync(self.directory)
            finally:
                shutil.rmtree(draft, ignore_errors=True)
            for path in set(self._all()) - {final, self._newest}:
                # Renamed first, so that a kill leaves no half of it that looks like damage.
                shutil.rmtree(path.rename(draft))
            self._newest = final

    def _all(self) -> list[Path]:
        return sorted(self.directory.glob("round-" + "[0-9]" * 9), reverse=True)


def _verified(path: Path) -> Checkpoint | None:
    try:
        manifest = json.loads((path / MANIFEST).read_text(encoding="utf-8"))
        is_whole = manifest.pop("checksum") == _checksum(manifest) and all(
            _digest(path / Path(name).name) == digest for name, digest in manifest["sha256"].items()
        )
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return None
    return Checkpoint(path, manifest) if is_whole else None


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _checksum(manifest: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(manifest).encode()).hexdigest()


def stored_run(folder: RunFolder) -> dict[str, Any] | None:
    """The summary or, if that is lost, a checkpoint's manifest. Both have the run's `identity`."""
    if summary := folder.summary():
        return summary
    checkpoint = Checkpoints(folder.path).latest()
    return checkpoint.manifest if checkpoint else None
