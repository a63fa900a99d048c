"""Write a run's measurements to its tables and to TensorBoard."""

import math
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from distsgda.runs import tables
from distsgda.runs.files import make_way, replacing, writing
from distsgda.runs.tensorboard import EventFile, copy_events, grid_png

Arrays = Mapping[str, NDArray[np.float64]]

DASHBOARD_POINTS = 1000
"""TensorBoard keeps no more than this of a curve."""


class Recorder:
    """Appends each round's metrics to the CSV tables and to the TensorBoard event file."""

    def __init__(self, folder: Path, names: Sequence[str], rounds: int) -> None:
        self.folder, self.names = folder, names
        self._shown: Mapping[str, float] = {}
        self.thinning = math.ceil(rounds / DASHBOARD_POINTS)
        with writing(folder):
            self.dashboard = EventFile(folder)
        self.logs = {name: folder / name for name in (tables.METRICS, tables.AGGREGATE)}
        self.logs["events"] = self.dashboard.file
        """The files that grow, by their names in a checkpoint."""

    def start(self, settings: Mapping[str, Any]) -> None:
        with writing(self.folder):
            for log in self.logs.values():
                make_way(log)
            tables.start_tables(self.folder, self.names)
            self.dashboard.start(self.names, settings)

    def restore(self, checkpoint: Path, rounds: int) -> None:
        """Go back to the logs as they were then, so that no round is recorded twice."""
        for name, path in self.logs.items():
            with replacing(path) as partial:
                if path == self.dashboard.file:
                    copy_events(checkpoint / name, partial, rounds)
                else:
                    shutil.copyfile(checkpoint / name, partial)

    def add_rounds(self, rounds: range, series: Arrays, last_round: Arrays) -> None:
        """Log some rounds: `series` are [rounds, replicates], and `last_round` is [replicates]."""
        with np.errstate(all="ignore"):
            means = {name: v.mean(1).tolist() for name, v in series.items()}
        shown = [round for round in rounds if round % self.thinning == 0]
        points = {t: {name: mean[t - rounds.start] for name, mean in means.items()} for t in shown}
        with writing(self.folder):
            columns = {**series, **last_round}
            tables.append_metrics(self.folder, self.names, rounds, columns, torch.get_num_threads())
            self.dashboard.add_scalars(points)
        self._shown = points.get(rounds[-1], {})

    def add_estimates(
        self,
        round: int,
        estimates: Mapping[str, Sequence[float]],
        replicates: int,
        diverged: int,
        rounded: bool,
    ) -> None:
        """Log the means and intervals of the round last added. `rounded` marks its stability."""
        rest = {name: value[0] for name, value in estimates.items() if name not in self._shown}
        rest |= {"stability/mostly_rounding": 1.0} if rounded else {}
        with writing(self.folder):
            tables.append_aggregate(self.folder, round, estimates, replicates, diverged)
            self.dashboard.add_scalars({round: rest})

    def add_pictures(self, round: int, pictures: Mapping[str, Tensor]) -> None:
        """Log image grids. TensorBoard keeps them all, and `pictures/` the latest."""
        for tag, images in pictures.items():
            png, path = grid_png(images), self.folder / "pictures" / f"{tag.replace('/', '.')}.png"
            with replacing(path) as partial:
                path.parent.mkdir(exist_ok=True)
                partial.write_bytes(png)
                self.dashboard.add_picture(round, tag, png)
