"""A study's metrics over time: a line for each level of a factor."""

from collections.abc import Iterator, Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from distsgda.report.charts import LAYER, Panel, finish_alike, key, time_axis
from distsgda.report.labels import factor_label, metric_label, short
from distsgda.report.style import Exhibit, colours, flow, grid
from distsgda.studies.comparison import Level, Part, is_magnitude
from distsgda.studies.manifest import Sweep
from distsgda.studies.record import TIME_UNITS, Curve, Record, curve_of
from distsgda.theory.proved import bound_name

MOST_BANDS = 6
PLAYERS = {"x": "stability/primal", "y": "stability/dual"}
GENERATORS = ("gan", "wgan", "wgan_gp")


def curves(part: Part) -> Iterator[Exhibit]:
    figure, columns = arrange(part, len(part.metrics))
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
    label_rows(figure, columns, [metric_label(metric) for metric in part.metrics])
    banded = any(len(levels) <= MOST_BANDS for _, levels in part.sweeps)
    caption = (
        "Means over the replicates during training" + banded * ", with 95% bands or bars" + "."
    )
    yield Exhibit("curves", caption + bounded * " Dotted: proved bounds.", figure)


def players(part: Part) -> Iterator[Exhibit]:
    """As the paper's Figure 1, if both players are networks."""
    first = part.records[0]
    if any(len(layers_of(first, player)) < 2 for player in PLAYERS):
        return
    figure, columns = arrange(part, len(PLAYERS), height=1.75)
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
    label_rows(figure, columns, [f"{name}\nsquared distance" for name in player_names(first)])
    caption = "The squared distance between the twins for each player. Dashed: single layers."
    yield Exhibit("players", caption, figure)


def layers_of(record: Record, player: str) -> list[str]:
    return [name for name in record.names if name.startswith(f"stability/layer/{player}.")]


def player_names(record: Record) -> Sequence[str]:
    is_gan = record.config["problem.name"] in GENERATORS
    return ("generator", "discriminator") if is_gan else tuple(PLAYERS)


def arrange(part: Part, rows: int, height: float = 1.45) -> tuple[Figure, list[list[Axes]]]:
    """For each factor a column of panels. Those of a single factor stand side by side."""
    if len(part.sweeps) > 1:
        figure, panels = grid(rows, len(part.sweeps), _panel_width(part), height)
        return figure, panels.T.tolist()
    [(sweep, levels)] = part.sweeps
    if len(levels) > MOST_BANDS and not sweep.numbers:
        figure, column = flow(rows, 2, 3.9, 2.3)
    else:
        figure, column = flow(rows, 4, *((1.95, 1.6) if rows == 4 else (2.6, 1.85)))
    return figure, [column]


def label_rows(figure: Figure, columns: list[list[Axes]], labels: list[str]) -> None:
    for axes, label in zip(columns[0], labels, strict=True):
        axes.set_ylabel(label)
    figure.align_ylabels()


def _panel_width(part: Part) -> float:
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
    figure: Figure, part: Part, sweep: Sweep, levels: list[Level], column: list[Axes]
) -> None:
    alone = len(part.sweeps) == 1
    for axes in column:
        time_axis(axes, _time_unit(levels) if alone or axes is column[-1] else "")
    keys = [key(colour, linewidth=1.8) for colour in colours(len(levels), bool(sweep.numbers))]
    labels = [short(e.label) + ("" if e.records else f" ({e.status})") for e in levels]
    title = short(factor_label(sweep.factor))
    if alone:
        count = len(labels) if len(labels) <= 8 else 7
        figure.legend(keys, labels, title=title, loc="outside upper center", ncols=count)
        return
    across = max(1, min(len(labels), int(17 * _panel_width(part) // (max(map(len, labels)) + 3))))
    column[0].legend(
        keys, labels, title=title, ncols=across, loc="lower center", bbox_to_anchor=(0.5, 1.0)
    )
