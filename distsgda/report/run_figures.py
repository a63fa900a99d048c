"""One run's metrics over time."""

from collections.abc import Iterator

from matplotlib.axes import Axes

from distsgda.report.charts import LAYER, Panel, key, time_axis
from distsgda.report.curve_figures import PLAYERS, layers_of, player_names
from distsgda.report.labels import metric_label, short
from distsgda.report.style import INK, PALETTE, Exhibit, colours, flow
from distsgda.studies.comparison import is_magnitude
from distsgda.studies.record import Record, curve_of
from distsgda.theory.proved import bound_name

Charts = dict[str, dict[str, str]]
"""For each panel's title, its metrics by their labels in the legend."""

LAST, AVERAGE = "last iterate", "running average"
COLOURS = dict(zip((LAST, AVERAGE, "each worker"), PALETTE, strict=False))
COLOURS |= {"training": PALETTE[0], "test": PALETTE[1], "gap": INK}
STABILITY: Charts = {
    "twin distance": {
        LAST: "stability/argument",
        AVERAGE: "average/stability/argument",
        "each worker": "stability/worker",
    },
    "consensus error": {LAST: "consensus"},
    "distance from the start": {LAST: "distance_from_start"},
    "weak stability": {LAST: "stability/weak", AVERAGE: "average/stability/weak"},
}
MOST_LAYER_NAMES = 8


def run_curves(record: Record) -> Iterator[Exhibit]:
    note = (
        "Means over the replicates, with 95% intervals." if record.replicates > 1 else "One draw."
    )
    marked = f" {record.advice}".rstrip()
    captions = {
        "stability": (f"How far apart the models on S and S′ end up.{marked}", STABILITY),
        "learning": ("How well the worker average does.", _learning(record)),
        "risks": ("Risks, and the gaps between population and training data.", _risks(record)),
    }
    for name, (caption, charts) in captions.items():
        measured = {
            title: kept
            for title, metrics in charts.items()
            if (kept := {label: m for label, m in metrics.items() if m in record.names})
        }
        if measured:
            columns = 4 if len(measured) % 4 == 0 else 3
            figure, panels = flow(len(measured), columns, 7.8 / columns, 1.9)
            bounded = [
                _draw_chart(axes, record, title, metrics)
                for axes, (title, metrics) in zip(panels, measured.items(), strict=True)
            ]
            labels = list(dict.fromkeys(label for each in measured.values() for label in each))
            keys = [key(COLOURS[label]) for label in labels]
            figure.legend(keys, labels, loc="outside upper center", ncols=len(labels))
            dotted = " Dotted: proved bounds." * any(bounded)
            yield Exhibit(name, f"{caption} {note}{dotted}", figure)
        if name == "stability" and "stability/primal" in record.names:
            yield _layers(record, note)


def _learning(record: Record) -> Charts:
    names = [n.removesuffix("/train") for n in record.names if n.endswith("/train")]
    charts: Charts = {}
    for name in (name for name in names if not name.startswith("average/")):
        title = "AUC" if name == "auc" else name
        charts[title] = {"training": f"{name}/train", "test": f"{name}/test"}
        charts[f"{title} gap"] = {"gap": f"gap/{name}"}
    return charts


def _risks(record: Record) -> Charts:
    names = [name.removeprefix("average/") for name in record.names]
    is_gap = {name: f"{name.removeprefix('gap/')}/train" not in names for name in names}
    risks = [n for n in is_gap if n.startswith("risk/") or (n.startswith("gap/") and is_gap[n])]
    risks.sort(key=lambda name: (name.split("/")[1], name.startswith("gap/"), name))
    return {metric_label(n): {LAST: n, AVERAGE: f"average/{n}"} for n in risks}


def _draw_chart(axes: Axes, record: Record, title: str, metrics: dict[str, str]) -> bool:
    """Whether it shows a bound."""
    panel = Panel(axes, all(map(is_magnitude, metrics.values())))
    for label, metric in reversed(metrics.items()):
        if curve := curve_of([record], metric):
            panel.curve(curve, COLOURS[label])
        if bound := curve_of([record], bound_name(metric)):
            panel.bound(bound, COLOURS[label])
    panel.finish()
    time_axis(axes)
    axes.set_title(short(title), loc="left")
    return panel.has_bound


def _layers(record: Record, note: str) -> Exhibit:
    figure, panels = flow(len(PLAYERS), 2, 3.9, 1.9)
    for axes, title, (player, metric) in zip(
        panels, player_names(record), PLAYERS.items(), strict=True
    ):
        panel, layers = Panel(axes, magnitude=True), layers_of(record, player)
        layers = layers if len(layers) > 1 else []
        style, shades = LAYER | {"linewidth": 1.0}, colours(len(layers))
        if whole := curve_of([record], metric, power=2):
            panel.curve(whole, INK)
        for layer, colour in zip(layers, shades, strict=True):
            if curve := curve_of([record], layer, power=2):
                panel.curve(curve, colour, band=False, **style)
        panel.finish(logarithmic=True)
        time_axis(axes)
        axes.set_title(f"{title}: squared twin distance", loc="left")
        if 0 < len(layers) <= MOST_LAYER_NAMES:
            keys = [key(INK), *(key(colour, **style) for colour in shades)]
            labels = ["all", *(short(layer.partition(".")[2]) for layer in layers)]
            axes.legend(keys, labels, loc="center left", bbox_to_anchor=(1, 0.5), handlelength=1.6)
    return Exhibit("players", f"Each player’s share of the squared distance. {note}", figure)
