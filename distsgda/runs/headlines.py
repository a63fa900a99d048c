"""A run's main figures as a small table, for the terminal and for notebooks."""

import html
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

HEADLINES = (
    "stability/(argument|primal|dual|worker|loss|prediction)|bound/argument",
    "consensus|distance_from_start",
    "objective/(train|validation|test)",
    "(?!objective)[^/]+/(train|validation|test)",
    "gap/.+",
)
"""The table's metrics, in order, before those that callbacks log. `summary.json` has them all."""


def headline_rows(
    summary: Mapping[str, Any], intervals: Mapping[str, Sequence[float]]
) -> list[list[str]]:
    """The headings, and then each metric's name, its mean and its entry of `intervals`."""
    replicates, metrics = summary["layout"]["replicates"], summary["metrics"]
    means = ["one draw"] if replicates == 1 else [f"mean of {replicates}", "95% interval"]
    rows = [[f"round {summary['round']}", *means]]
    names = [name for kind in HEADLINES for name in metrics if re.fullmatch(kind, name)]
    for name in dict.fromkeys([*names, *filter(metrics.__contains__, summary.get("logged", ()))]):
        low, high = map(float, intervals.get(name, (math.nan, math.nan)))
        interval = "" if math.isnan(low) else f"{low:.4g} to {high:.4g}"
        note = " (says nothing)" * (name in summary["bounds"]["say_nothing"])
        note += " (mostly rounding)" * (name in summary.get("mostly_rounding", ()))
        rows.append([name + note, f"{float(metrics[name]):.4g}", interval][: 1 + len(means)])
    return rows


def html_table(caption: str, rows: Sequence[Sequence[str]]) -> str:
    """Rows as HTML, with the first as headings. All text stays text, for MathJax too."""

    def line(cells: Sequence[str], tag: str) -> str:
        first, *others = map(html.escape, cells)
        figures = "".join(f"<{tag}>{cell}</{tag}>" for cell in others)
        return f'<tr><{tag} style="text-align:left">{first}</{tag}>{figures}</tr>'

    body = "".join(line(cells, "td") for cells in rows[1:])
    return (
        f'<div class="tex2jax_ignore mathjax_ignore"><p>{html.escape(caption)}</p>'
        f"<table><thead>{line(rows[0], 'th')}</thead><tbody>{body}</tbody></table></div>"
    )
