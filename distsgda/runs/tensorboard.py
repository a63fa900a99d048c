"""A run's TensorBoard events.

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

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.summary.writer.record_writer import RecordWriter
from torch import Tensor
from torch.nn.functional import pad
from torch.utils.tensorboard.summary import custom_scalars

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


def grid_png(images: Tensor) -> bytes:
    """Lay out [count, channels, height, width], with values from 0 to 1, as a square grid."""
    from PIL import Image

    side = math.ceil(math.sqrt(len(images)))
    framed = pad(images.clamp(0, 1), (1, 1, 1, 1, 0, 0, 0, side**2 - len(images)), value=0.25)
    grid = framed.unflatten(0, (side, side)).permute(0, 3, 1, 4, 2).flatten(0, 1).flatten(1, 2)
    file = io.BytesIO()
    Image.fromarray((grid * 255).round().byte().squeeze(-1).cpu().numpy()).save(file, "PNG")
    return file.getvalue()
