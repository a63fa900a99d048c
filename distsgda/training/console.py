"""What the user sees in the terminal: a run's opening lines, its progress and its closing table."""

import math
import os
import re
import shlex
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table

from distsgda.config import Config
from distsgda.metrics import rounding
from distsgda.metrics.intervals import stored_interval

SECONDS_BETWEEN_LINES = 5.0
HEADLINES = (
    "stability/(argument|primal|dual|worker)|bound/argument",
    "consensus|distance_from_start",
    "objective/(train|test)",
    "(?!objective)[^/]+/(train|test)",
    "gap/.+",
)
"""The closing table's metrics, in order. `summary.json` has them all."""
LR_SOURCES = {"given": "", "data": " (chosen for this data)", "folder": " (as in the folder)"}
SHADOWS = {
    "group": "each with a twin in a shadow group",
    "inline": "each beside its twin",
    "off": "without a shadow run",
}


class _Console(Console):
    """A console that falls silent, and raises nothing, once its output is closed."""

    is_closed = False

    def print(self, *objects: Any, **options: Any) -> None:
        try:
            super().print(*objects, **options)
        except OSError:  # A terminal that has hung up.
            self.on_broken_pipe()

    def on_broken_pipe(self) -> None:
        self.quiet = self.is_closed = True
        with Path(os.devnull).open("w") as nowhere:  # Or Python fails as it flushes at its exit.
            os.dup2(nowhere.fileno(), self.file.fileno())


class RunConsole:
    """Prints to the terminal if `shown`. Users' text is never read as markup."""

    def __init__(self, shown: bool = True) -> None:
        self.console = _Console(
            quiet=not shown, markup=False, highlight=False, emoji=False, soft_wrap=True
        )
        self._bar: Progress | None = None

    @property
    def is_closed(self) -> bool:
        """Whether nobody reads the output any more, which stops a run as SIGTERM does."""
        return self.console.is_closed

    def say(self, text: str) -> None:
        self.console.print(text)

    def show(self, lines: Mapping[str, str]) -> None:
        """Print each text beside its label."""
        for label, text in lines.items():
            self.console.print(f"{label:<10}", style="bold", end="")
            self.say(text)

    @contextmanager
    def following(self, done: int, rounds: int) -> Iterator[None]:
        self._first, self._rounds = done, rounds
        self._began = self._last_line = time.monotonic()
        if self.console.quiet or not (self.console.is_terminal or self.console.is_jupyter):
            yield
            return
        columns = "round", MofNCompleteColumn(), BarColumn(), TimeRemainingColumn(), "left"
        status = TextColumn("{task.description}", markup=False)
        with Progress(
            *columns, status, console=self.console, transient=True, refresh_per_second=4
        ) as bar:
            self._bar, self._task = bar, bar.add_task("", total=rounds, completed=done)
            yield
        self._bar = None

    def progress(self, round: int, stability: float | None) -> None:
        status = "" if stability is None else f"stability {stability:.4g}"
        now = time.monotonic()
        if self._bar:
            self._bar.update(self._task, completed=round, description=status)
        elif now - self._last_line >= SECONDS_BETWEEN_LINES or round == self._rounds:
            self._last_line = now
            left = (now - self._began) * (self._rounds - round) / (round - self._first)
            self.say(f"round {round}/{self._rounds}  {timedelta(seconds=int(left))} left  {status}")

    def conclude(self, summary: Mapping[str, Any], folder: Path) -> None:
        """Print the closing table of a run."""
        replicates, rounded = summary["layout"]["replicates"], summary.get("mostly_rounding", [])
        table = Table(box=box.SIMPLE_HEAD)
        table.add_column(f"round {summary['round']}")
        table.add_column(
            "one draw" if replicates == 1 else f"mean of {replicates}", justify="right"
        )
        if replicates > 1:
            table.add_column("95% interval", justify="right")
        for name in (n for kind in HEADLINES for n in summary["metrics"] if re.fullmatch(kind, n)):
            _, low, high = stored_interval(summary, name)
            interval = [] if math.isnan(low) else [f"{low:.4g} to {high:.4g}"]
            note = " (says nothing)" * (name in summary["bounds"]["say_nothing"])
            note += f" ({rounding.MARK})" * (name in rounded)
            table.add_row(name + note, f"{float(summary['metrics'][name]):.4g}", *interval)
        self.console.print(table, soft_wrap=False)
        lines = {"speed": f"{summary['steps_per_second']:,.0f} steps a second"}
        if rounded:
            lines["rounding"] = rounding.ADVICE
        if changes := summary.get("replacements"):
            lines["replaced"] = (
                f"{changes['replaced']:,} samples; {changes['differ']:,} really differ, "
                f"and {changes['differ_and_drawn']:,} of those were drawn"
            )
        watch = f"tensorboard --logdir {shlex.quote(str(folder))}"
        self.show(lines | {"folder": str(folder), "watch": watch})


def opening_lines(
    config: Config,
    summary: Mapping[str, Any],
    data: str,
    mixing: str,
    bounds: str,
    lr_source: str,
    slower: str | None,
) -> dict[str, str]:
    """What a run says before it trains. `slower` is why it could not take a quicker engine."""
    layout, sizes = summary["layout"], summary["shards"]["sizes"]
    switches = [config.algorithm["name"], config.correction, config.compression.name]
    rate = f"lr {config.lr:g}{LR_SOURCES[lr_source]}" + " and decaying" * (
        config.schedule.name == "decay"
    )
    samples = " to ".join(f"{size:,}" for size in sorted({min(sizes), max(sizes)}))
    transport = "shared memory" if layout["shared_memory"] else layout["backend"]
    device = config.device + (f" over {transport}" if transport else "")
    lanes, at_once, engine = layout["lanes"], layout["replicates_at_once"], layout["engine"]
    cores = f"{lanes} lanes" if lanes > 1 else _count(layout["threads"], "thread")
    lines = {
        "problem": f"{config.problem['name']}, {summary['parameters']:,} parameters",
        "data": data,
        "workers": f"{layout['workers']:,} × {samples} samples, {SHADOWS[layout['shadow']]}",
        "mixing": mixing,
        "steps": f"{' + '.join(name for name in switches if name != 'none')}, {rate}, "
        f"batch {config.batch_size}",
        "rounds": f"{config.rounds:,} × {_count(config.local_steps, 'local step')}, "
        + _count(layout["replicates"], "replicate"),
        "runs on": f"{_count(layout['processes'], 'process', 'es')} × {cores}, {device}, "
        f"{config.dtype}, {engine} engine",
        "bounds": bounds,
    }
    if slower:
        lines["slower"] = f"the step runs in the {engine} engine, because {slower}"
    if lanes > 1:
        lines["lanes"] = f"forked processes, each with {_count(at_once, 'replicate')} at a time"
    elif at_once < layout["replicates"]:
        lines["memory"] = f"replicates take turns, {at_once} at a time"
    return lines


def _count(number: int, noun: str, plural: str = "s") -> str:
    return f"{number:,} {noun}{'' if number == 1 else plural}"
