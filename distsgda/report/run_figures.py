"""Figures of runs: metrics over time, communication graphs, shards and generated pictures."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from io import BytesIO
from typing import Any

import networkx as nx
import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.image import imread
from matplotlib.ticker import PercentFormatter

from distsgda import topology
from distsgda.config.schema import TopologyConfig
from distsgda.errors import InputError
from distsgda.report.charts import (
    GREY,
    INK,
    LAYER,
    PALETTE,
    Panel,
    ReportFigure,
    colours,
    flow,
    key,
    linear_axis,
    metric_label,
    number,
    short,
    time_axis,
)
from distsgda.studies.comparison import is_magnitude
from distsgda.studies.record import Record, curve_of
from distsgda.theory.proved import bound_name

Charts = dict[str, dict[str, str]]
"""For each panel's title, its metrics by their labels in the legend."""
LAST, AVERAGE = "last iterate", "running average"
COLOURS = dict(zip((LAST, AVERAGE, "each worker"), PALETTE, strict=False))
COLOURS |= {"training": PALETTE[0], "test": PALETTE[1], "validation": PALETTE[2], "gap": INK}
STABILITY: Charts = {
    "twin distance": {
        LAST: "stability/argument",
        AVERAGE: "average/stability/argument",
        "each worker": "stability/worker",
    },
    "largest loss difference": {LAST: "stability/loss"},
    "mean score difference": {LAST: "stability/prediction"},
    "consensus error": {LAST: "consensus"},
    "distance from the start": {LAST: "distance_from_start"},
    "weak stability": {LAST: "stability/weak", AVERAGE: "average/stability/weak"},
}
MOST_LAYER_NAMES = 8
PLAYERS = {"x": "stability/primal", "y": "stability/dual"}
GENERATORS = ("gan", "wgan", "wgan_gp")
MOST_PANELS, MOST_NODES = 12, 256


def run_curves(record: Record) -> Iterator[ReportFigure]:
    """One run's stability, learning and risks over time."""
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
            yield ReportFigure(name, f"{caption} {note}{dotted}", figure)
        if name == "stability" and "stability/primal" in record.names:
            yield _layers(record, note)


def layers_of(record: Record, player: str) -> list[str]:
    """The names of a player's per-layer stability metrics."""
    return [name for name in record.names if name.startswith(f"stability/layer/{player}.")]


def player_names(record: Record) -> Sequence[str]:
    """What figures call x and y."""
    is_gan = record.config["problem.name"] in GENERATORS
    return ("generator", "discriminator") if is_gan else tuple(PLAYERS)


def graphs(records: list[Record]) -> Iterator[ReportFigure]:
    """The distinct communication graphs of these runs."""
    networks: dict[tuple[Any, ...], topology.Network] = {}
    for record in records:
        name, path, degree = (record.config[f"topology.{k}"] for k in ("name", "path", "degree"))
        workers, share = record.summary["layout"]["workers"], record.config["participation"]
        which = name, path, degree, workers, share
        if which not in networks and workers <= MOST_NODES and len(networks) < MOST_PANELS:
            with suppress(InputError):  # A topology file that has since been moved.
                config = TopologyConfig(name, path, record.config.get("topology.format"), degree)
                network = topology.build(config, workers, share, record.config["seed"])
                if np.isclose(network.spectral, record.summary["lambda"]):  # Or been edited.
                    networks[which] = network
    if not networks:
        return
    figure, panels = flow(len(networks), 6, 1.4, 1.4)
    by_size = sorted(networks.items(), key=lambda pair: pair[1].workers)
    for axes, ((*_, share), network) in zip(panels, by_size, strict=True):
        _draw_graph(axes, network, share)
    caption = "Who mixes with whom. The smaller λ is, the sooner the workers agree."
    if not all(network.is_static for network in networks.values()):
        caption += " A graph that changes is shown in its first round."
    yield ReportFigure("graph", caption, figure)


def label_mixes(records: list[Record]) -> Iterator[ReportFigure]:
    """Each worker's share of positive rows, for each partition."""
    mixes = {_partition(r): r.summary["shards"] for r in records[::-1]}
    mixes = {title: shards for title, shards in mixes.items() if "positives" in shards}
    if not mixes:
        return
    shown = list(mixes.items())[::-1][:MOST_PANELS]
    figure, panels = flow(len(shown), 3, 2.6, 1.4)
    for axes, (title, shards) in zip(panels, shown, strict=True):
        sizes, positives = np.array(shards["sizes"]), np.array(shards["positives"])
        axes.bar(np.arange(len(sizes)), positives / sizes, 0.8, color=PALETTE[0], linewidth=0)
        axes.axhline(positives.sum() / sizes.sum(), color=INK, linewidth=0.7, linestyle="--")
        rows = " to ".join(f"{size:,}" for size in sorted({sizes.min(), sizes.max()}))
        axes.set(title=f"{title}: {rows} rows each", xlabel="worker", ylabel="positive rows")
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.set_xlim(-0.7, len(sizes) - 0.3)
        linear_axis(axes, "x", integer=True)
    caption = "The label mix of each shard in the first data construction. Dashed: all shards."
    yield ReportFigure("shards", caption, figure)


def pictures(records: Mapping[str, Record], pattern: str, caption: str) -> Iterator[ReportFigure]:
    """The runs' latest pictures, titled by the keys of `records`."""
    found = [
        (title or name.replace(".S_prime", " on S′").replace(".S", " on S"), png)
        for title, record in records.items()
        for name, png in record.files.pictures(pattern).items()
    ][:MOST_PANELS]
    if not found:
        return
    figure, panels = flow(len(found), 5 if len(found) % 5 == 0 else 6, 1.6, 1.65)
    for axes, (title, png) in zip(panels, found, strict=True):
        axes.imshow(imread(BytesIO(png)), cmap="gray", vmin=0, vmax=1, interpolation="nearest")
        axes.set_title(short(title), fontsize=8)
        axes.set_axis_off()
    yield ReportFigure("samples", caption, figure)


def _learning(record: Record) -> Charts:
    names = [n.removesuffix("/train") for n in record.names if n.endswith("/train")]
    charts: Charts = {}
    for name in (name for name in names if not name.startswith("average/")):
        title = "AUC" if name == "auc" else name
        charts[title] = {"training": f"{name}/train"}
        charts[title] |= {part: f"{name}/{part}" for part in ("validation", "test")}
        charts[f"{title} gap"] = {"gap": f"gap/{name}"}
    return charts


def _risks(record: Record) -> Charts:
    names = [name.removeprefix("average/") for name in record.names]
    is_gap = {name: f"{name.removeprefix('gap/')}/train" not in names for name in names}
    risks = [n for n in is_gap if n.startswith("risk/") or (n.startswith("gap/") and is_gap[n])]
    risks.sort(key=lambda name: (name.split("/")[1], name.startswith("gap/"), name))
    return {metric_label(n): {LAST: n, AVERAGE: f"average/{n}"} for n in risks}


def _draw_chart(axes: Axes, record: Record, title: str, metrics: dict[str, str]) -> bool:
    """Draw one panel, and return whether it shows a bound."""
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


def _layers(record: Record, note: str) -> ReportFigure:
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
    return ReportFigure("players", f"Each player’s share of the squared distance. {note}", figure)


def _partition(record: Record) -> str:
    name = record.config["data.partition"]
    return f"{name} {record.config['data.alpha']:g}" if name == "dirichlet" else name


def _places(graph: nx.Graph, name: str) -> dict[int, np.ndarray]:
    if name == "star":
        return nx.shell_layout(graph, [[0], list(graph)[1:]], scale=2)
    if name == "meshgrid" and graph.degree[0] == 2:
        columns = max(graph[0])  # Workers fill the grid row by row.
        return nx.rescale_layout_dict({i: (float(i % columns), -(i // columns)) for i in graph})
    if name == "file":
        return nx.kamada_kawai_layout(graph, weight=None)
    return nx.circular_layout(graph)


def _draw_graph(axes: Axes, network: topology.Network, share: float) -> None:
    graph = nx.from_scipy_sparse_array(network.matrix(1))
    graph.remove_edges_from(list(nx.selfloop_edges(graph)))
    places = _places(graph, network.name)
    links = [(places[a], places[b]) for a, b in graph.edges]
    width = np.clip(5 / np.sqrt(len(links) + 1), 0.05, 0.9)
    axes.add_collection(LineCollection(links, colors=GREY, linewidths=width, zorder=1))
    size = np.clip(300 / network.workers, 3, 30)
    x, y = np.transpose(list(places.values()))
    axes.scatter(x, y, size, PALETTE[0], edgecolors="white", linewidths=0.5, zorder=2)
    title = f"{network.name}, m = {network.workers}\nλ = {number(network.spectral)}"
    title += f", {share:.0%} mix" * (share < 1)
    axes.set(title=title, aspect="equal", xlim=(-1.15, 1.15), ylim=(-1.15, 1.15))
    axes.set_axis_off()
