"""A study's figures: metrics over time, and final values against each factor."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from distsgda.report.charts import (
    ACCENT,
    BOUND,
    GREY,
    INK,
    LAYER,
    Panel,
    ReportFigure,
    colours,
    drawable,
    finish_alike,
    flow,
    grid,
    key,
    log_axis,
    metric_label,
    number,
    short,
    time_axis,
)
from distsgda.report.run_figures import PLAYERS, layers_of, player_names
from distsgda.studies.comparison import Level, PartAnalysis, is_magnitude
from distsgda.studies.manifest import Sweep
from distsgda.studies.record import TIME_UNITS, Curve, curve_of
from distsgda.theory.proved import bound_name

FACTORS = {
    "lr": "learning rate η",
    "workers": "workers m",
    "samples_per_worker": "samples per worker n",
    "local_steps": "local steps K",
    "rounds": "rounds T",
}
MOST_BANDS = 6
MARKERS = "osD^vP<X>hp*d"
STAMP: dict[str, Any] = {"rotation": 90, "color": ACCENT, "size": 8, "ha": "center", "va": "center"}
SLANT: dict[str, Any] = {"rotation": 35, "ha": "right", "rotation_mode": "anchor"}


def curves(part: PartAnalysis) -> Iterator[ReportFigure]:
    """Each metric over time, with a line for each level."""
    figure, columns = _arrange(part, [metric_label(metric) for metric in part.metrics])
    bounded = False
    for metric, row in zip(part.metrics, zip(*columns, strict=True), strict=True):
        panels = [Panel(axes, is_magnitude(metric)) for axes in row]
        for panel, (sweep, levels) in zip(panels, part.sweeps, strict=True):
            for curve, colour in _lines(sweep, levels, metric):
                panel.curve(curve, colour, band=len(levels) <= MOST_BANDS)
            for curve, colour in _lines(sweep, levels, bound_name(metric)):
                panel.bound(curve, colour)
            bounded |= panel.has_bound
        finish_alike(panels)
    for (sweep, levels), column in zip(part.sweeps, columns, strict=True):
        _finish_column(figure, part, sweep, levels, column)
    banded = any(len(levels) <= MOST_BANDS for _, levels in part.sweeps)
    caption = (
        "Means over the replicates during training" + banded * ", with 95% bands or bars" + "."
    )
    yield ReportFigure("curves", caption + bounded * " Dotted: proved bounds.", figure)


def players(part: PartAnalysis) -> Iterator[ReportFigure]:
    """Each player's squared twin distance, as the paper's Figure 1, if both are networks."""
    first = part.records[0]
    if any(len(layers_of(first, player)) < 2 for player in PLAYERS):
        return
    labels = [f"{name}\nsquared distance" for name in player_names(first)]
    figure, columns = _arrange(part, labels, height=1.75)
    for (sweep, levels), column in zip(part.sweeps, columns, strict=True):
        for (player, metric), axes in zip(PLAYERS.items(), column, strict=True):
            panel = Panel(axes, magnitude=True)
            for layer in layers_of(first, player):
                for curve, colour in _lines(sweep, levels, layer, power=2):
                    panel.curve(curve, colour, band=False, alpha=0.75, **LAYER)
            for curve, colour in _lines(sweep, levels, metric, power=2):
                panel.curve(curve, colour)
            panel.finish(logarithmic=True)
        _finish_column(figure, part, sweep, levels, column)
    caption = "The squared distance between the twins for each player. Dashed: single layers."
    yield ReportFigure("players", caption, figure)


def final_values(part: PartAnalysis) -> Iterator[ReportFigure]:
    """Each metric's final mean against each factor."""
    figure, columns = _arrange(part, [metric_label(metric) for metric in part.metrics])
    for metric, row in zip(part.metrics, zip(*columns, strict=True), strict=True):
        panels = [Panel(axes, is_magnitude(metric)) for axes in row]
        for panel, (sweep, levels) in zip(panels, part.sweeps, strict=True):
            _draw_levels(panel, sweep, levels, metric)
            _level_axis(panel.axes, sweep, titled=len(row) == 1 or metric == part.metrics[-1])
        finish_alike(panels)
    caption = "Means in the last round, with 95% intervals. Small dots: single data constructions."
    if any(bound_name(metric) in r.names for metric in part.metrics for r in part.records):
        caption += " Dotted: proved bounds."
    for sweep, _ in part.sweeps:
        if sweep.advised:
            caption += f" Red: the advised rate, {number(sweep.advised)}."
    yield ReportFigure("final", caption, figure)


def frontier(part: PartAnalysis) -> Iterator[ReportFigure]:
    """Stability and cost against risk: a method may be stable only because it learns little."""
    risk = next((metric for metric in part.metrics if "risk/" in metric), part.section.minimise)
    costs = [metric for metric in part.metrics if metric != risk and is_magnitude(metric)]
    if not (part.section.tuned and risk and costs):
        return
    for index, (sweep, levels) in enumerate(part.sweeps):
        figure, panels = flow(len(costs), 2, 3.9, 3.0)
        shades = colours(len(levels), bool(sweep.numbers))
        styles: list[dict[str, Any]] = [
            {"color": shade, "marker": MARKERS[place % len(MARKERS)], "markersize": 6}
            for place, shade in enumerate(shades)
        ]
        for metric, axes in zip(costs, panels, strict=True):
            for level, style in zip(levels, styles, strict=True):
                (x, *across), (y, *up) = (drawable(level.estimate(m)) for m in (risk, metric))
                axes.plot(across, [y, y], [x, x], up, color=style["color"], alpha=0.3, lw=0.8)
                axes.plot(x, y, markeredgecolor="white", markeredgewidth=0.4, zorder=3, **style)
            axes.set(xlabel=metric_label(risk), ylabel=metric_label(metric))
            for which, name in (("x", risk), ("y", metric)):
                means = [mean for level in levels if (mean := level.estimate(name).mean) > 0]
                if is_magnitude(name) and means and max(means) < np.inf:
                    getattr(axes, f"set_{which}lim")(min(means) / 1.25, max(means) * 1.25)
                    log_axis(axes, which)
        keys = [key(s["color"], marker=s["marker"], markersize=4, linewidth=0) for s in styles]
        labels = [short(level.label) for level in levels]
        figure.legend(keys, labels, loc="outside upper center", ncols=min(len(labels), 7))
        caption = (
            f"Each {sweep.factor} at its best {part.section.tuned}, against the risk that it "
            "reached, with 95% intervals. Lower left is better."
        )
        yield ReportFigure(f"frontier{index or ''}", caption, figure)


def _arrange(
    part: PartAnalysis, labels: list[str], height: float = 1.45
) -> tuple[Figure, list[list[Axes]]]:
    """A row of panels for each label, a column for each factor. A lone column is laid sideways."""
    rows, (sweep, levels) = len(labels), part.sweeps[0]
    if len(part.sweeps) > 1:
        figure, panels = grid(rows, len(part.sweeps), _panel_width(part), height)
        columns = panels.T.tolist()
    elif len(levels) > MOST_BANDS and not sweep.numbers:
        figure, *columns = flow(rows, 2, 3.9, 2.3)
    else:
        figure, *columns = flow(rows, 4, *((1.95, 1.6) if rows == 4 else (2.6, 1.85)))
    for axes, label in zip(columns[0], labels, strict=True):
        axes.set_ylabel(label)
    figure.align_ylabels()
    return figure, columns


def _panel_width(part: PartAnalysis) -> float:
    return {2: 3.2, 3: 2.6}.get(len(part.sweeps), 1.95)


def _lines(
    sweep: Sweep, levels: list[Level], metric: str, power: int = 1
) -> Iterator[tuple[Curve, str]]:
    """The curve and the colour of each level that has the metric."""
    unit = _time_unit(levels)
    for level, colour in zip(levels, colours(len(levels), bool(sweep.numbers)), strict=True):
        if curve := curve_of(level.records, metric, power, unit):
            yield curve, colour


def _time_unit(levels: list[Level]) -> str:
    """The one in which all the runs are equally long."""
    records = [record for level in levels for record in level.records]
    for unit in TIME_UNITS:
        if len({record.per_round(unit) * record.summary["round"] for record in records}) <= 1:
            return unit
    return "round"


def _finish_column(
    figure: Figure, part: PartAnalysis, sweep: Sweep, levels: list[Level], column: list[Axes]
) -> None:
    alone = len(part.sweeps) == 1
    for axes in column:
        time_axis(axes, _time_unit(levels) if alone or axes is column[-1] else "")
    keys = [key(colour, linewidth=1.8) for colour in colours(len(levels), bool(sweep.numbers))]
    labels = [short(e.label) + ("" if e.records else f" ({e.status})") for e in levels]
    title = short(FACTORS.get(sweep.factor, sweep.factor))
    if alone:
        count = len(labels) if len(labels) <= 8 else 7
        figure.legend(keys, labels, title=title, loc="outside upper center", ncols=count)
        return
    across = max(1, min(len(labels), int(17 * _panel_width(part) // (max(map(len, labels)) + 3))))
    column[0].legend(
        keys, labels, title=title, ncols=across, loc="lower center", bbox_to_anchor=(0.5, 1.0)
    )


def _draw_levels(panel: Panel, sweep: Sweep, levels: list[Level], metric: str) -> None:
    axes, places = panel.axes, _places(sweep)
    mean, low, high = drawable([level.estimate(metric) for level in levels]).T
    if sweep.numbers:
        axes.plot(places, mean, color=GREY, linewidth=0.8)
    gap = np.diff(places).min()
    shades = colours(len(levels), bool(sweep.numbers))
    for place, level, shade, *ends in zip(places, levels, shades, low, high, strict=True):
        if (units := level.units(metric)) is not None and len(units) > 1:
            spread = place + gap * np.linspace(-0.14, 0.14, len(units))
            axes.plot(spread, drawable(units), ".", color=shade, ms=2.6, mew=0, alpha=0.45)
            panel.include(drawable(units), scaling=False)
        axes.plot([place, place], ends, color=INK, linewidth=0.9, zorder=3)
        if not level.records:
            axes.text(place, 0.5, level.status, transform=axes.get_xaxis_transform(), **STAMP)
    axes.scatter(places, mean, 20, shades, edgecolors="white", linewidths=0.6, zorder=4)
    bound = drawable([level.estimate(bound_name(metric)).mean for level in levels])
    axes.plot(places, bound, color=INK, marker="" if sweep.numbers else "_", **BOUND)
    panel.include(np.concatenate([mean, bound]))
    panel.has_bound = not np.isnan(bound).all()


def _is_geometric(sweep: Sweep) -> bool:
    return bool(sweep.numbers and sweep.numbers[-1] >= 4 * sweep.numbers[0] > 0)


def _places(sweep: Sweep) -> np.ndarray:
    if _is_geometric(sweep):
        return np.log10(sweep.numbers or [])
    return np.array(sweep.numbers or range(len(sweep.labels)), float)


def _level_axis(axes: Axes, sweep: Sweep, titled: bool) -> None:
    places, labels = _places(sweep), [short(label) for label in sweep.labels]
    margin = max(0.35 * np.diff(places).min(), 0.05 * np.ptp(places))
    ends = [places[0] - margin, places[-1] + margin]
    if sweep.advised:
        advised = np.log10(sweep.advised) if _is_geometric(sweep) else sweep.advised
        axes.axvline(advised, color=ACCENT, linewidth=0.9, zorder=1)
        ends = [min(ends[0], advised - margin), max(ends[1], advised + margin)]
    axes.set_xlim(*ends)
    axes.xaxis.set_minor_locator(NullLocator())
    crowded = sum(len(label) + 1 for label in labels) > 26
    if crowded and sweep.numbers:
        stride = -(-len(labels) // 5)
        axes.set_xticks(places, [text * (i % stride == 0) for i, text in enumerate(labels)])
    else:
        axes.set_xticks(places, labels, **(SLANT if crowded else {}))
    if titled and (sweep.numbers or not crowded):
        axes.set_xlabel(short(FACTORS.get(sweep.factor, sweep.factor)))
