"""A run folder: its lock, and the one reader of its files."""

import csv
import io
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import yaml
from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open
from torch import Tensor

from distsgda.config import Config
from distsgda.config.composition import flatten
from distsgda.config.values import to_yaml
from distsgda.errors import InputError, raise_if_out_of_memory
from distsgda.runs.files import replacing, write_json, write_tensors, writing
from distsgda.runs.tables import AGGREGATE, CONTRIBUTIONS, METRICS, read_contributions

if TYPE_CHECKING:
    import pandas as pd

FORMAT = 1
LOCK, CHECKPOINTS, MODEL, CONFIG = ".lock", "checkpoints", "model.safetensors", "config.yaml"
SUBFOLDERS = (CHECKPOINTS, "tensorboard", "pictures", "figures", "settings", "settings/*")
"""Those that a run, a study or a report writes into."""
SUMMARY_KEYS = {"status", "round", "metrics", "intervals", "layout", "preprocessing", "identity"}
CONFIG_KEYS = {
    *("problem.name", "algorithm.name", "lr", "rounds", "local_steps", "seed", "participation"),
    *("topology.name", "topology.path", "topology.degree", "data.partition", "data.alpha"),
    *("replicates.datasets", "replicates.seeds"),
}
"""Those that studies and reports read. A YAML file that was cut short still parses."""
TAIL_BYTES = 16_384
ALIASES = "aliases"
"""The entry of `model.safetensors` that gives, as JSON, the stored name for each further one."""


class RunFolder:
    """Locks, reads and writes a run's folder. A damaged file raises an `InputError`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = FileLock(path / LOCK)

    def summary(self) -> dict[str, Any] | None:
        """The content of `summary.json`, or None if no run has started here."""
        file = self.path / "summary.json"
        if not file.is_file():
            return None
        try:
            summary = json.loads(file.read_text(encoding="utf-8"))
            require_known_format(self.path, int(summary["format"]))
            is_whole = summary.keys() >= SUMMARY_KEYS
        except InputError:
            raise
        except (ValueError, KeyError, TypeError):
            is_whole = False
        if not is_whole:
            raise InputError(
                f"{file} is not a run's summary: choose another out=. "
                "If it is damaged, delete it, and the run resumes from its checkpoints."
            )
        return summary

    def config(self) -> dict[str, Any]:
        """`config.yaml` by dotted key, as plain YAML: OmegaConf would resolve interpolations."""
        with self._reading(CONFIG):
            config = dict(flatten(yaml.safe_load((self.path / CONFIG).read_text("utf-8"))))
            if not config.keys() >= CONFIG_KEYS:
                raise ValueError("Some settings are missing.")
        return config

    def table(self, name: str, finished_at: int | None = None) -> bytes:
        """The whole lines of a table: a run that is going, or was killed, may have written half.

        A finished run's table must end with its last round, `finished_at`.
        """
        content = b""
        with suppress(FileNotFoundError):
            content = (self.path / name).read_bytes()
        end = content.rfind(b"\n") + 1
        last_line = content[content.rfind(b"\n", 0, end - 1) + 1 : end]
        is_whole = end == len(content) and last_line.startswith(b"%d," % (finished_at or 0))
        if finished_at and not (is_whole and content.startswith(b"round,")):
            raise self._damaged(name)
        return content[:end]

    def last_round(self) -> int:
        """The round in the last whole line of `metrics.csv`, or 0. It reads only the file's end."""
        with suppress(OSError, IndexError, ValueError), (self.path / METRICS).open("rb") as file:
            file.seek(max(file.seek(0, io.SEEK_END) - TAIL_BYTES, 0))
            return int(file.read().split(b"\n")[1:-1][-1].partition(b",")[0])
        return 0

    def model(self) -> tuple[dict[str, Tensor], int | None]:
        """The tensors of `model.safetensors`, and their round if the file states it."""
        with self._reading(MODEL), safe_open(self.path / MODEL, "pt") as file:
            round = (file.metadata() or {}).get("round")
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
            aliases = json.loads(bytes(tensors.pop(ALIASES).numpy())) if ALIASES in tensors else {}
            tensors |= {name: tensors[first] for name, first in aliases.items()}
        return tensors, round and int(round)

    def contributions(self) -> dict[str, Any]:
        """The arrays of `contributions.safetensors` by metric, if the run stored any."""
        with self._reading(CONTRIBUTIONS):
            return read_contributions(self.path)

    def pictures(self, pattern: str) -> dict[str, bytes]:
        """The PNG files in `pictures/` that match a pattern, by their names without the suffix."""
        return {p.stem: p.read_bytes() for p in sorted(self.path.glob(f"pictures/{pattern}"))}

    def has_result(self, rounds: int) -> bool:
        """Whether the files of a run that finished at this round are all whole."""
        try:
            self.table(METRICS, rounds), self.table(AGGREGATE, rounds), self.model()
            self.config()
        except InputError:
            return False
        return True

    def refuse_links(self) -> None:
        """Refuse a subfolder that links to outside. A file that is a link is simply replaced."""
        for path in (path for name in (LOCK, *SUBFOLDERS) for path in self.path.glob(name)):
            if not path.resolve().is_relative_to(self.path.resolve()):
                raise InputError(
                    f"{path} is a link to outside its folder, and nothing is written through one: "
                    "remove the link, or put a copy of what it points to in its place."
                )

    def is_unused(self) -> bool:
        return not self.path.is_file() and not any(self.path.glob("[!.]*"))

    def has_checkpoints(self) -> bool:
        return any(self.path.glob(f"{CHECKPOINTS}/round-*/manifest.json"))

    def claim(self, required: bool = True) -> bool:
        """Take the folder's lock, which the system releases when this process dies."""
        self.refuse_links()
        with writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            with suppress(Timeout):
                self._lock.acquire(blocking=False)
        if required and not self._lock.is_locked:
            raise InputError(
                f"Another job is writing {self.path}: wait for it, or choose another out=."
            )
        return self._lock.is_locked

    def release(self) -> None:
        """Give the lock back, and leave no folder behind if nothing was written."""
        if self._lock.is_locked and [entry.name for entry in self.path.glob("*")] == [LOCK]:
            with suppress(OSError):
                (self.path / LOCK).unlink()
                self.path.rmdir()
        self._lock.release()

    def write_summary(self, summary: Mapping[str, Any]) -> None:
        write_json(self.path / "summary.json", {"format": FORMAT, **summary})

    def write_config(self, config: Config) -> None:
        with replacing(self.path / CONFIG) as partial:
            partial.write_text(to_yaml(config), encoding="utf-8")

    def write_table(self, name: str, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
        with replacing(self.path / name) as partial, partial.open("w", newline="") as file:
            csv.writer(file, lineterminator="\n").writerows([header, *rows])

    def write_model(self, tensors: Mapping[str, Tensor], round: int) -> None:
        """A tensor with several names, as in a frozen network of both players, is stored once."""
        firsts: dict[tuple[Any, ...], str] = {}
        separate, aliases = {}, {}
        for name, tensor in tensors.items():
            place = tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
            if (first := firsts.setdefault(place, name)) != name and tensor.numel():
                aliases[name] = first
            else:
                separate[name] = tensor.to("cpu", copy=True).contiguous()
        if aliases:  # Not in the metadata, whose entries are written in a random order.
            separate[ALIASES] = torch.tensor([*json.dumps(aliases).encode()], dtype=torch.uint8)
        with replacing(self.path / MODEL) as partial:
            write_tensors(partial, separate, {"round": str(round)})

    @contextmanager
    def _reading(self, name: str) -> Iterator[None]:
        try:
            yield
        except (
            OSError,
            ValueError,
            KeyError,
            AttributeError,
            SafetensorError,
            yaml.YAMLError,
        ) as error:
            raise_if_out_of_memory(error)
            raise self._damaged(name) from error

    def _damaged(self, name: str) -> InputError:
        remedy = (
            "delete it, and go without a study's intervals on test rows, or train in a new folder"
            if name == CONTRIBUTIONS  # No checkpoint holds it.
            else f"run the command that trained it again, with out={self.path}, "
            "which rebuilds the file"
        )
        return InputError(f"{self.path / name} is damaged or missing: {remedy}.")


def require_known_format(path: Path, written_in: int) -> None:
    """Refuse a folder in a format newer than this release's."""
    if written_in > FORMAT:
        raise InputError(f"{path} was written by a newer distsgda: upgrade to open it.")


def parse_table(content: bytes, path: Path) -> "pd.DataFrame":
    """What `RunFolder.table` read from `path`, as a DataFrame."""
    import pandas as pd

    if not content:
        raise InputError(f"{path} holds no round yet: try again once the run has made one.")
    try:
        return pd.read_csv(io.BytesIO(content), engine="pyarrow")  # It reads floats exactly.
    except ValueError as error:
        raise_if_out_of_memory(error)
        raise InputError(f"{path} is damaged: delete it, and train again to rebuild it.") from error
