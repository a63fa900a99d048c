"""What the user sees of a study in a terminal or a notebook."""

import os
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

from rich import box
from rich.table import Table
from rich.text import Text

from distsgda.runs.folder import RunFolder
from distsgda.studies.expansion import Setting
from distsgda.studies.manifest import setting_folder
from distsgda.studies.outcome import Study
from distsgda.training.console import RunConsole

SECONDS_BETWEEN_LINES = 30.0


class StudyConsole:
    """Prints a study's opening lines, its progress and its closing table of effects."""

    def __init__(self, shown: bool) -> None:
        self.text = RunConsole(shown)

    def begin(self, settings: int, left: int, processes: int, folder: Path) -> None:
        earlier = f", of which {settings - left} had ended before" if left < settings else ""
        self.text.show(
            {"settings": f"{settings}{earlier}, {processes} at a time", "folder": str(folder)}
        )

    @contextmanager
    def following(self, folder: Path, settings: Mapping[str, Setting]) -> Iterator[None]:
        """Show progress through `settings`, those left to train, while the block runs."""
        self._folder, self._settings = folder, settings
        self._ended: set[str] = set()
        self._last_line, self._share = time.monotonic(), 0.0
        self._first: tuple[float, float] | None = None
        """When progress first showed, and how much, so that the estimate omits start-up."""
        with self.text.bar():
            yield

    def ended(self, name: str, status: str) -> None:
        self._ended.add(name)
        self._last_line = time.monotonic()
        self._advance([])
        if status != "finished" or not self.text.move_bar:
            self.text.say(f"{self._status()}  {status} {name}")

    def follow(self, running: Iterable[str]) -> None:
        if self.text.console.quiet:
            return
        self._advance(running)
        if self.text.move_bar:
            self.text.move_bar(self._share, f"{self._share:4.0%}  {self._status()}")
        elif time.monotonic() - self._last_line > SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            self.text.say(self._status())

    def conclude(self, study: Study, reported: bool) -> None:
        for part in filter(lambda part: part.paired, study.parts):
            metric = part.paired[0]
            table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
            for heading in (part.section.title or "factor", "change", metric, "interval"):
                table.add_column(Text(heading), overflow="fold")
            for each in part.comparisons:
                effect, change = each.effects[metric], f"{each.reference} → {each.level}"
                cells = each.factor, change, f"{effect.verdict} {effect.size}", effect.interval
                table.add_row(*map(Text, cells))
            self.text.say(table)
        folder = os.path.relpath(study.folder)
        lines = {"report": f"{folder}/report.html"} if reported else {}
        if advice := max((r.advice for part in study.parts for r in part.records), default=""):
            lines["rounding"] = advice
        lines |= {"table": f"{folder}/results.csv", "compare": f"tensorboard --logdir {folder}"}
        self.text.show(lines)

    def _advance(self, running: Iterable[str]) -> None:
        settings = self._settings
        done = sum(settings[name].cost for name in self._ended)
        for name in running:
            round = RunFolder(setting_folder(self._folder, name)).last_round()
            done += settings[name].cost * min(round / settings[name].arguments.config.rounds, 1)
        self._share = max(self._share, done / sum(setting.cost for setting in settings.values()))
        if self._share and not self._first:
            self._first = time.monotonic(), self._share

    def _status(self) -> str:
        status = f"{len(self._ended)}/{len(self._settings)} settings"
        if not self._first or self._share == self._first[1]:
            return status
        began, share = self._first
        left = (time.monotonic() - began) * max(1 - self._share, 0) / (self._share - share)
        return f"{status}  {timedelta(seconds=int(left))} left"
