"""What the user sees in a terminal or a notebook: a run's header, progress and table."""

import html
import io
import math
import os
import shlex
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from importlib import import_module
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Table

from distsgda.metrics import rounding
from distsgda.metrics.intervals import stored_interval
from distsgda.runs.headlines import headline_rows

SECONDS_BETWEEN_LINES = 5.0
SECONDS_BETWEEN_UPDATES, NOTEBOOK_COLUMNS = 0.25, 100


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


class NotebookOutput:
    """One output of a notebook's cell, with all the text so far and a bar, updated in place."""

    def __init__(self) -> None:
        self.text = io.StringIO()
        self._handle: Any = None
        self._bar, self._status, self._moved = "", "", -math.inf

    def move_bar(self, share: float, status: str) -> None:
        self._bar, self._status = f'<progress value="{share:.4f}"></progress> ', status
        if time.monotonic() - self._moved >= SECONDS_BETWEEN_UPDATES:
            self._moved = time.monotonic()
            self.refresh()

    def remove_bar(self) -> None:
        self._bar = self._status = ""
        self.refresh()

    def refresh(self) -> None:
        text, status = self.text.getvalue(), self._status
        content = {
            "text/plain": text + status,
            "text/html": f"<pre>{html.escape(text)}{self._bar}{html.escape(status)}</pre>",
        }
        if self._handle:
            self._handle.update(content, raw=True)
        else:
            display = import_module("IPython.display").display
            self._handle = display(content, raw=True, display_id=True)


class RunConsole:
    """Prints to the terminal, or to one output of a notebook, if `shown`.

    Users' text is never read as markup.
    """

    def __init__(self, shown: bool = True) -> None:
        plain: dict[str, Any] = dict.fromkeys(("markup", "highlight", "emoji"), False)
        self.console = _Console(quiet=not shown, soft_wrap=True, **plain)
        self._notebook = NotebookOutput() if shown and self.console.is_jupyter else None
        if self._notebook:  # rich would make an output of every line.
            plain |= {"force_jupyter": False, "force_terminal": False, "width": NOTEBOOK_COLUMNS}
            self.console = _Console(file=self._notebook.text, soft_wrap=True, **plain)
        self.move_bar: Callable[[float, str], None] | None = None
        """While there is a bar, sets its share and its status."""

    @property
    def is_closed(self) -> bool:
        """Whether nobody reads the output any more, which stops a run as SIGTERM does."""
        return self.console.is_closed

    def say(self, text: str | Table) -> None:
        self.console.print(text, soft_wrap=isinstance(text, str))
        self._refresh()

    def show(self, lines: Mapping[str, str]) -> None:
        """Print each text beside its label."""
        for label, text in lines.items():
            self.console.print(f"{label:<10}", style="bold", end="")
            self.console.print(text)
        self._refresh()

    @contextmanager
    def bar(self) -> Iterator[None]:
        """Show a progress bar, which `move_bar` moves, unless the output is a file or a pipe."""
        with ExitStack() as cleanup:
            if self._notebook:
                self.move_bar = self._notebook.move_bar
                cleanup.callback(self._notebook.remove_bar)
            elif self.console.is_terminal and not self.console.quiet:
                columns = BarColumn(), TextColumn("{task.description}", markup=False)
                bar = Progress(*columns, console=self.console, transient=True, refresh_per_second=4)
                task = cleanup.enter_context(bar).add_task("", total=1.0)
                self.move_bar = lambda done, text: bar.update(
                    task, completed=done, description=text
                )
            cleanup.callback(setattr, self, "move_bar", None)
            yield

    @contextmanager
    def following(self, done: int, rounds: int) -> Iterator[None]:
        """Show a run's `progress`, from the rounds that are `done` already."""
        self._first, self._rounds = done, rounds
        self._began = self._last_line = time.monotonic()
        with self.bar():
            if self.move_bar:
                self.move_bar(done / rounds, f"round {done}/{rounds}")
            yield

    def progress(self, round: int, stability: float | None) -> None:
        now = time.monotonic()
        left = (now - self._began) * (self._rounds - round) / (round - self._first)
        status = f"round {round}/{self._rounds}  {timedelta(seconds=int(left))} left  "
        status += "" if stability is None else f"stability {stability:.4g}"
        if self.move_bar:
            self.move_bar(round / self._rounds, status)
        elif now - self._last_line >= SECONDS_BETWEEN_LINES or round == self._rounds:
            self._last_line = now
            self.say(status)

    def conclude(self, summary: Mapping[str, Any], folder: Path) -> None:
        """Print the closing table of a run."""
        intervals = {name: stored_interval(summary, name)[1:] for name in summary["metrics"]}
        headings, *rows = headline_rows(summary, intervals)
        table = Table(box=box.SIMPLE_HEAD)
        for place, heading in enumerate(headings):
            table.add_column(heading, justify="right" if place else "left")
        for row in rows:
            table.add_row(*row)
        self.say(table)
        lines = {"speed": f"{summary['steps_per_second']:,.0f} steps a second"}
        if asked := summary.get("stopped_before"):
            best = summary.get("best_round", 0)
            lines["stopped"] = f"in round {summary['round']:,} of {asked:,}, " + (
                f"with no improvement since round {best:,}" if best else "by a callback"
            )
        if summary.get("mostly_rounding"):
            lines["rounding"] = rounding.ADVICE
        if changes := summary.get("replacements"):
            lines["replaced"] = (
                f"{changes['replaced']:,} samples; {changes['differ']:,} really differ, "
                f"and {changes['differ_and_drawn']:,} of those were drawn"
            )
        watch = f"tensorboard --logdir {shlex.quote(str(folder))}"
        self.show(lines | {"folder": str(folder), "watch": watch})

    def _refresh(self) -> None:
        if self._notebook:
            self._notebook.refresh()
