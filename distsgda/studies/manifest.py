"""`study.json`: a study's settings, and how they are to be compared."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from distsgda.errors import InputError
from distsgda.runs.files import write_json

MANIFEST, FORMAT = "study.json", 1


@dataclass(frozen=True)
class Sweep:
    """One factor's levels, and the names of the settings that stand for each."""

    factor: str
    labels: list[str]
    numbers: list[float] | None
    cells: list[list[list[str]]]
    """Settings, by [values of a grid's other factors][level][candidate of the tuned key]."""
    advised: float | None


@dataclass(frozen=True)
class Section:
    """One part of a study as it is stored: its sweeps, and what it holds fixed or tunes."""

    title: str
    description: str
    held: dict[str, str]
    metrics: list[str]
    sweeps: list[Sweep]
    tuned: str | None
    candidates: list[str]
    minimise: str | None


@dataclass(frozen=True)
class Manifest:
    """The content of `study.json`."""

    title: str
    description: str
    settings: dict[str, dict[str, Any]]
    """What sets each setting apart, by the name of its folder."""
    gradients_per_round: dict[str, int]
    sections: list[Section]

    def write(self, folder: Path) -> None:
        write_json(folder / MANIFEST, {"format": FORMAT, **asdict(self)})

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        try:
            fields = json.loads((folder / MANIFEST).read_text(encoding="utf-8"))
            if fields.pop("format") <= FORMAT:
                sections = [
                    Section(**each | {"sweeps": [Sweep(**sweep) for sweep in each["sweeps"]]})
                    for each in fields["sections"]
                ]
                return cls(**fields | {"sections": sections})
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(f"{folder} is not a study: it has no readable {MANIFEST}.") from error
        raise InputError(f"{folder} was written by a newer distsgda: upgrade to open it.")


def setting_folder(study: Path, name: str) -> Path:
    """The run folder of one of a study's settings."""
    return study / "settings" / Path(name).name
