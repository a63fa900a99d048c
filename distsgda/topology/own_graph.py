"""`OwnGraph`: a user's graph as a checked W, with the node that each worker stands for."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from distsgda.errors import InputError
from distsgda.topology import graphs

if TYPE_CHECKING:
    import networkx
    from scipy.sparse import csr_array

UNUSED_WEIGHTS = "weights not used"
_ROUNDING = 1e-5
"""How far a matrix may be from symmetric and stochastic: enough for float32 or six decimals."""
_ROUGHLY = 0.05
"""A matrix whose rows sum this close to 1 was meant as W."""
_LINKS_ONLY = "To use only its links, with Metropolis weights, set topology.format=adjacency."


@dataclass(frozen=True)
class OwnGraph:
    """A connected graph from a file or from networkx."""

    matrix: csr_array
    nodes: list[str]
    """The name of each worker's node."""
    notes: tuple[str, ...]
    """How W was made, and what the source has that was not used."""
    source: str = ""

    @property
    def description(self) -> str:
        """What was done with the source, in one line."""
        count = len(self.nodes)
        links = int(self.matrix.nnz - np.count_nonzero(self.matrix.diagonal())) // 2
        parts = [f"{self.source}: {counted(count, 'node')}, {counted(links, 'link')}", *self.notes]
        if self.nodes != [str(worker) for worker in range(count)]:
            first, last = quoted(self.nodes[0]), quoted(self.nodes[-1])
            parts.append(f"{first} is worker 0, …, {last} is worker {count - 1}")
        return "; ".join(parts)

    def noting(self, *notes: str) -> OwnGraph:
        """The same graph with further notes."""
        return replace(self, notes=(*self.notes, *notes))


def from_links(links: graphs.Links, nodes: Sequence[str], is_directed: bool = False) -> OwnGraph:
    """The graph with Metropolis weights. `links` holds positions in `nodes`."""
    require_size(len(nodes))
    notes = ["Metropolis weights"]
    if is_directed:
        pairs, reversed_pairs = links @ [len(nodes), 1], links @ [1, len(nodes)]
        notes += ["directions not used"] * (not np.isin(pairs, reversed_pairs).all())
    if loops := int((links[:, 0] == links[:, 1]).sum()):
        notes.append(f"{counted(loops, 'self-loop')} left out")
    order = _worker_order(nodes)
    matrix = graphs.metropolis(order.argsort()[links], len(nodes))
    return _connected(OwnGraph(matrix, [nodes[i] for i in order], tuple(notes)))


def from_square(table: Any, nodes: Sequence[str], format: str | None) -> OwnGraph:
    """The graph of a dense or a sparse square table, which is W itself or an adjacency matrix."""
    from scipy.sparse import coo_array

    require_size(len(nodes))
    if format == "edges":
        raise InputError("is a matrix, and no edge list: leave topology.format out.")
    entries = coo_array(table)
    entries.eliminate_zeros()
    if not np.isfinite(entries.data).all():
        raise InputError("holds nan or inf: use finite numbers, and 0 for no link.")
    if format == "adjacency" or _is_adjacency(entries):
        links = np.stack([entries.row, entries.col], axis=1).astype(np.int64)
        graph = from_links(links, nodes, is_directed=True)
        return graph.noting(UNUSED_WEIGHTS) if (entries.data != 1).any() else graph
    _check_mixing_matrix(entries.tocsr())
    order = _worker_order(nodes)
    matrix = _without_rounding(table)[order][:, order].sorted_indices()
    return _connected(OwnGraph(matrix, [nodes[i] for i in order], ("its numbers are W",)))


def from_networkx(graph: networkx.Graph, names: Sequence[str] | None = None) -> OwnGraph:
    """The links of any kind of networkx graph. `names` are by default the nodes themselves."""
    positions: dict[Hashable, int] = {node: position for position, node in enumerate(graph)}
    ends = np.fromiter((positions[end] for link in graph.edges() for end in link), np.int64)
    own = from_links(ends.reshape(-1, 2), names or [*map(str, graph)], graph.is_directed())
    # Newman's GML files call a weight `value`.
    weights = (data.get("weight", data.get("value", 1)) for *_, data in graph.edges(data=True))
    return own.noting(UNUSED_WEIGHTS) if any(weight != 1 for weight in weights) else own


def from_python(graph: object) -> OwnGraph:
    """The graph that was passed as `topology=`."""
    import networkx

    if not isinstance(graph, networkx.Graph):
        raise InputError(
            f"topology must be a name or a networkx graph, not {type(graph).__name__}. "
            "A file is given as topology={'name': 'file', 'path': FILE}."
        )
    try:
        return replace(from_networkx(graph), source="a networkx graph")
    except InputError as error:
        raise InputError(f"The networkx graph: {error}") from None


def distinct_names(ids: Sequence[object], labels: Sequence[object]) -> list[str]:
    """Each node's label, with its id if others have that label too, or the id for want of one."""
    names = [
        str(id if label in (None, "") else label) for id, label in zip(ids, labels, strict=True)
    ]
    counts = Counter(names)
    return [
        f"{name} ({id})" if counts[name] > 1 else name for id, name in zip(ids, names, strict=True)
    ]


def require_size(nodes: int) -> None:
    """Refuse a number of nodes that no run can have, before memory is taken for them."""
    if not 1 <= nodes <= graphs.MOST_WORKERS:
        raise InputError(f"has {nodes:,} nodes: use from 1 to {graphs.MOST_WORKERS:,}.")


def counted(number: int, noun: str) -> str:
    """A count with its noun, as in "1 link" and "2 links"."""
    return f"{number:,} {noun}{'s' * (number != 1)}"


def quoted(text: str) -> str:
    """A file's text as a message shows it: short, and without control characters."""
    return f"“{repr(text[:40])[1:-1]}”"


def _worker_order(nodes: Sequence[str]) -> graphs.Indices:
    """The nodes' positions by worker: ascending if all are numbered, or else as they are."""
    try:
        numbers = [int(node) for node in nodes]
    except ValueError:
        return np.arange(len(nodes))
    return np.array(sorted(range(len(nodes)), key=numbers.__getitem__))


def _is_adjacency(entries: Any) -> bool:
    """Whether the matrix cannot have been meant as W, not even as one with a mistake in it."""
    if (entries.data == entries.data.round()).all():
        return bool(entries.shape[0] > 1)
    sums_to_one = (abs(np.median(entries.sum(axis=axis)) - 1) < _ROUGHLY for axis in (0, 1))
    return not (entries.diagonal().any() or any(sums_to_one))


def _check_mixing_matrix(matrix: csr_array) -> None:
    i, j = divmod(matrix.argmin(), matrix.shape[0])
    if matrix[i, j] < 0:
        raise InputError(
            f"W[{i}, {j}] is {matrix[i, j]:g}: use weights of 0 or more. {_LINKS_ONLY}"
        )
    i, j = divmod((matrix - matrix.T).argmax(), matrix.shape[0])
    if matrix[i, j] - matrix[j, i] > _ROUNDING:
        raise InputError(
            f"W[{i}, {j}] is {matrix[i, j]:g} but W[{j}, {i}] is {matrix[j, i]:g}: "
            f"make the matrix symmetric. {_LINKS_ONLY}"
        )
    sums = matrix.sum(axis=1)
    i = abs(sums - 1).argmax()
    if abs(sums[i] - 1) > _ROUNDING:
        raise InputError(
            f"row {i} of W sums to {sums[i]:g}: make each row sum to 1 (fractions such as 1/3 "
            f"are read). {_LINKS_ONLY}"
        )


def _without_rounding(table: NDArray[np.float64] | csr_array) -> csr_array:
    """Rounding that is left in would scale the workers' average in every round."""
    from scipy.sparse import csr_array, diags_array

    table = (table + table.T) / 2
    table /= max(table.sum(axis=1).max(), 1)
    return csr_array(table) + diags_array((1 - table.sum(axis=1)).clip(min=0), format="csr")


def _connected(graph: OwnGraph) -> OwnGraph:
    from scipy.sparse.csgraph import connected_components

    count, parts = connected_components(graph.matrix, directed=False)
    if count > 1:
        largest = parts == np.bincount(parts).argmax()
        inside, outside = (quoted(graph.nodes[i]) for i in (largest.argmax(), largest.argmin()))
        raise InputError(
            f"no path joins the nodes {inside} and {outside}, so λ = 1 and their workers would "
            f"never agree: link the graph's {count:,} parts, or keep only one."
        )
    return graph
