"""Write a run's measurements to its tables and to TensorBoard.

One event carries all the scalars of a round, and goes straight to the file. So writing is cheap,
and a checkpoint can take the file as it stands.
"""

import io
import math
import os
import re
import shutil
import struct
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.summary.writer.record_writer import RecordWriter
from torch import Tensor
from torch.nn.functional import pad
from torch.utils.tensorboard.summary import custom_scalars

from distsgda.runs import tables
from distsgda.runs.files import make_way, replacing, writing

Arrays = Mapping[str, NDArray[np.float64]]
DASHBOARD_POINTS = 1000
"""TensorBoard keeps no more than this of a curve."""
CHARTS = {
    "Stability": {
        "Distance between the twins": "stability/(argument|primal|dual|worker)",
        "Layers of x": r"stability/layer/x\..+",
        "Layers of y": r"stability/layer/y\..+",
    },
    "Training": {
        "Objective": "objective/(train|test)",
        "AUC": "auc/(train|test)",
        "Generalization gaps": "gap/(objective|auc)",
        "Consensus": "consensus",
        "Distance from the start": "distance_from_start",
    },
    "Risks": {
        "Primal-dual risks": "(estimate/)?risk/(weak|strong)_pd/.+",
        "Excess primal risks": "(estimate/)?risk/excess_primal/.+",
        "Gaps between risks": "(estimate/)?gap/(weak_pd|strong_pd|excess_primal)",
    },
}
"""Sections of the Custom Scalars page, and the metrics that each chart overlays."""
OPENING_EVENTS = 4
"""Those that `EventFile.start` writes."""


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


class EventFile:
    """A new TensorBoard event file: a running TensorBoard would not reread one that shrank."""

    def __init__(self, folder: Path) -> None:
        self.name = os.path.relpath(folder)
        directory = folder / "tensorboard"
        directory.mkdir(exist_ok=True)
        for stale in directory.glob("events.out.tfevents.*.distsgda"):
            stale.unlink()
        self.file = directory / f"events.out.tfevents.{time.time_ns()}.distsgda"

    def start(self, names: Sequence[str], settings: Mapping[str, Any]) -> None:
        hparams = {k: v if isinstance(v, int | float) else str(v) for k, v in settings.items()}
        self._append(
            [
                Event(file_version="brain.Event:2"),
                # Tells a running TensorBoard to forget the points of an earlier attempt.
                Event(session_log=SessionLog(status=SessionLog.START)),
                Event(summary=custom_scalars(_layout(names))),
                Event(summary=hparams_pb(hparams, trial_id=self.name)),
            ]
        )

    def add_scalars(self, points: Mapping[int, Mapping[str, float]]) -> None:
        events = []
        for round, scalars in points.items():
            events.append(event := Event(step=round))
            for tag, value in scalars.items():
                event.summary.value.add(tag=tag, simple_value=value)
        self._append(events)

    def add_picture(self, round: int, tag: str, png: bytes) -> None:
        value = Summary.Value(tag=tag, image=Summary.Image(encoded_image_string=png))
        self._append([Event(step=round, summary=Summary(value=[value]))])

    def _append(self, events: Iterable[Event]) -> None:
        with self.file.open("ab") as file:
            writer = RecordWriter(file)
            for event in events:
                event.wall_time = time.time()
                writer.write(event.SerializeToString())


def copy_events(source: Path, target: Path, rounds: int) -> None:
    """Copy a run's event file, with the `rounds` of its HParams entry brought up to date."""
    with source.open("rb") as old, target.open("wb") as new:
        for _ in range(OPENING_EVENTS):
            # A record is its length, a checksum, the event and another checksum.
            length, _ = struct.unpack("<QI", old.read(12))
            event = Event.FromString(old.read(length + 4)[:length])
            for plugin in (value.metadata.plugin_data for value in event.summary.value):
                if plugin.plugin_name == "hparams":
                    entry = HParamsPluginData.FromString(plugin.content)
                    entry.session_start_info.hparams["rounds"].number_value = rounds
                    plugin.content = entry.SerializeToString()
            RecordWriter(new).write(event.SerializeToString())
        shutil.copyfileobj(old, new)


def grid_png(images: Tensor) -> bytes:
    """Lay out [count, channels, height, width], with values from 0 to 1, as a square grid."""
    from PIL import Image

    side = math.ceil(math.sqrt(len(images)))
    framed = pad(images.clamp(0, 1), (1, 1, 1, 1, 0, 0, 0, side**2 - len(images)), value=0.25)
    grid = framed.unflatten(0, (side, side)).permute(0, 3, 1, 4, 2).flatten(0, 1).flatten(1, 2)
    file = io.BytesIO()
    Image.fromarray((grid * 255).round().byte().squeeze(-1).cpu().numpy()).save(file, "PNG")
    return file.getvalue()


def _layout(names: Sequence[str]) -> dict[str, Any]:
    """The charts that this run has something to show in."""
    sections = {
        section: {
            title: ["Multiline", [f"^{pattern}$"]]
            for title, pattern in charts.items()
            if any(re.fullmatch(pattern, name) for name in names)
        }
        for section, charts in (CHARTS | {"Bounds": _bound_charts(names)}).items()
    }
    return {section: charts for section, charts in sections.items() if charts}


def _bound_charts(names: Sequence[str]) -> dict[str, str]:
    """Each bound over the measurement, exact or estimated, that it bounds."""
    matches = filter(None, (re.fullmatch("bound/(average/|)(.+)", name) for name in names))
    return {m[1] + m[2]: f"({m[0]}|{m[1]}(estimate/)?(stability/)?{m[2]})" for m in matches}
