"""Figures of what runs were given and what they drew: graphs, shards and pictures."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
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
from distsgda.report.charts import linear_axis
from distsgda.report.labels import number, short
from distsgda.report.style import GREY, INK, PALETTE, Exhibit, flow
from distsgda.studies.record import Record

MOST_PANELS, MOST_NODES = 12, 256


def graphs(records: list[Record]) -> Iterator[Exhibit]:
    networks: dict[tuple[Any, ...], topology.Network] = {}
    for record in records:
        name, path, degree = (record.config[f"topology.{k}"] for k in ("name", "path", "degree"))
        workers, share = record.summary["layout"]["workers"], record.config["participation"]
        which = name, path, degree, workers, share
        if which not in networks and workers <= MOST_NODES and len(networks) < MOST_PANELS:
            with suppress(InputError):  # A topology file that has since been moved.
                config = TopologyConfig(name, path, degree)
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
    yield Exhibit("graph", caption, figure)


def label_mixes(records: list[Record]) -> Iterator[Exhibit]:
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
    yield Exhibit("shards", caption, figure)


def pictures(records: Mapping[str, Record], pattern: str, caption: str) -> Iterator[Exhibit]:
    """The runs' latest pictures, titled by the keys of `records`."""
    found = [
        (title or path.stem.replace(".S_prime", " on S′").replace(".S", " on S"), path)
        for title, record in records.items()
        for path in sorted((record.folder / "pictures").glob(pattern))
    ][:MOST_PANELS]
    if not found:
        return
    figure, panels = flow(len(found), 5 if len(found) % 5 == 0 else 6, 1.6, 1.65)
    for axes, (title, path) in zip(panels, found, strict=True):
        axes.imshow(imread(path), cmap="gray", vmin=0, vmax=1, interpolation="nearest")
        axes.set_title(short(title), fontsize=8)
        axes.set_axis_off()
    yield Exhibit("samples", caption, figure)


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
