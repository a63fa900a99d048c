"""`distsgda.Study` and `distsgda.load_study`: a study as tables."""

import os
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from distsgda.runs.files import replacing
from distsgda.studies.comparison import PartAnalysis
from distsgda.studies.manifest import Manifest, setting_folder
from distsgda.studies.record import Record

if TYPE_CHECKING:
    import pandas as pd

FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


class Study:
    """What a study produced: its `results`, its `effects`, and each setting's folder in `runs`.

    Example:
        >>> small = {"problem": "quadratic", "rounds": 2, "report": False, "progress": False}
        >>> study = distsgda.study(vary={"lr": [0.01, 0.1]}, jobs=0, **small)
        >>> len(study.runs), len(study.results)
        (2, 32)
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder.absolute()
        self.manifest = Manifest.read(folder)
        self.runs = {name: setting_folder(self.folder, name) for name in self.manifest.settings}

    def __repr__(self) -> str:
        return f"Study({str(self.folder)!r}, {len(self.runs)} settings)"

    @cached_property
    def records(self) -> dict[str, Record]:
        costs = self.manifest.gradients_per_round
        return {name: Record(folder, costs[name]) for name, folder in self.runs.items()}

    @cached_property
    def parts(self) -> list[PartAnalysis]:
        return [PartAnalysis(section, self.records) for section in self.manifest.sections]

    @cached_property
    def results(self) -> "pd.DataFrame":
        """A row for each setting and replicate, with the metrics of the last round."""
        import pandas as pd

        return pd.DataFrame(
            {"setting": name, **self.manifest.settings[name], "status": record.status} | row
            for name, record in self.records.items()
            for row in _replicate_rows(record)
        )

    @cached_property
    def effects(self) -> "pd.DataFrame":
        """A row for each comparison and metric."""
        import pandas as pd

        rows = [
            [
                *(part.section.title, each.factor, each.reference, each.level, metric),
                "ratio" if effect.is_ratio else "difference",
                *(effect.estimate, effect.low, effect.high, effect.verdict),
            ]
            for part in self.parts
            for each in part.comparisons
            for metric, effect in each.effects.items()
        ]
        columns = ["part", "factor", "from", "to", "metric", "kind", "effect", "low", "high"]
        return pd.DataFrame(rows, columns=[*columns, "verdict"])

    def write_tables(self) -> None:
        for name in ("results", "effects"):
            with replacing(self.folder / f"{name}.csv") as partial:
                table = getattr(self, name).rename(columns=_as_text).map(_as_text)
                table.to_csv(partial, index=False)


def load_study(folder: str | os.PathLike[str]) -> Study:
    """Open a study's folder. Nothing that it names is imported or run.

    Args:
        folder: The study's folder, finished or not.

    Returns:
        The study, with its `results` and `effects` tables.

    Example:
        >>> small = {"problem": "quadratic", "rounds": 2, "report": False, "progress": False}
        >>> study = distsgda.study(vary={"lr": [0.01, 0.1]}, jobs=0, **small)
        >>> distsgda.load_study(study.folder).effects.equals(study.effects)
        True
    """
    return Study(Path(folder))


def _replicate_rows(record: Record) -> Iterator[dict[str, Any]]:
    """A run's rows of `results`, with no metrics if it stopped early: they are not final."""
    if record.status not in ("finished", "diverged"):
        yield {}
        return
    last = record.table.tail(record.replicates)
    distances = last.filter(regex="^(stability/argument|distance_from_start)$")
    broken = ~np.isfinite(distances).all(axis=1)
    for row, diverged in zip(last.to_dict("records"), broken, strict=True):
        place = {key: row[key] for key in ("round", "replicate")}
        place |= {"dataset": row["replicate"] // record.seeds, "diverged": diverged}
        place |= {"mostly_rounding": True} if record.advice else {}
        yield place | (row if record.status == "finished" else {})


def _as_text(cell: Any) -> Any:
    """Quote a user's text that starts like a formula, which a spreadsheet would run."""
    if not isinstance(cell, str) or not cell.startswith(FORMULA_STARTS):
        return cell
    try:
        float(cell)
    except ValueError:
        return f"'{cell}"
    return cell
