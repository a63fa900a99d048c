"""GML, GraphML and Pajek through networkx, and Matrix Market through SciPy.

Each is known by its content. Where published files depart from what its library expects, the text
is brought into line first.
"""

import io
import re
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING

from distsgda.errors import InputError, raise_if_out_of_memory
from distsgda.topology import own_graph
from distsgda.topology.own_graph import OwnGraph

if TYPE_CHECKING:
    import networkx

Reader = Callable[[str, str | None], OwnGraph]
"""From the text and `topology.format`, which says how to take a table or a matrix."""

_GML_START = r"^[ \t]*graph\s*\["


def read_known_format(text: str, format: str | None) -> tuple[str, OwnGraph] | None:
    """The format's name and the graph, or None if the text is in none of these formats."""
    for name, (sign, reader) in _FORMATS.items():
        if not re.search(sign, text[: 2**16], re.IGNORECASE | re.MULTILINE):
            continue
        try:
            with warnings.catch_warnings(action="ignore"):  # They are about attributes and ports.
                return name, reader(text, format)
        except InputError:
            raise
        except Exception as error:  # The parsers raise whatever a damaged file leads them to.
            raise_if_out_of_memory(error)
            cause = " ".join(str(error).split())[:200] or "it ends too early"
            raise InputError(f"cannot be read as {name} ({cause}): export it again.") from None
    return None


def _gml(text: str, format: str | None) -> OwnGraph:
    import networkx

    # The Topology Zoo's files repeat links and labels, and do not declare it.
    text = re.sub(_GML_START, r"\g<0> multigraph 1 ", text, count=1, flags=re.MULTILINE)
    return _labelled(networkx.parse_gml([line.strip() for line in _lines(text)], label="id"))


def _graphml(text: str, format: str | None) -> OwnGraph:
    import networkx

    return _labelled(networkx.parse_graphml(text.lstrip(), force_multigraph=True))


def _pajek(text: str, format: str | None) -> OwnGraph:
    import networkx

    parts = re.split(r"^[ \t]*\*(\w+)(.*)", text, flags=re.MULTILINE)[1:]
    labels: dict[str, str] = {}
    sections: dict[str, list[str]] = {"edges": [], "arcs": []}
    for kind, rest, body in zip(map(str.lower, parts[::3]), parts[1::3], parts[2::3], strict=True):
        rows = [line.split() for line in _lines(body) if not line.lstrip().startswith("%")]
        if kind == "vertices" and not labels:  # Vertices without labels need not be listed.
            own_graph.require_size(count := int(rest.split()[0]))
            labels = {str(number): str(number) for number in range(1, count + 1)}
            for number, quoted, bare in re.findall(
                r'^[ \t]*(\d+)[ \t]+(?:"(.*?)"|(\S+))', body, re.M
            ):
                labels[number] = quoted or bare
        elif kind in sections:
            sections[kind] += (f"{u} {v} {' '.join(more[:1])}" for u, v, *more in rows)
        elif kind in ("edgeslist", "arcslist"):
            sections[kind[:-4]] += (f"{u} {v}" for u, *others in rows for v in others)
        elif kind == "matrix":
            cells = ((u, v, w) for u, row in enumerate(rows, 1) for v, w in enumerate(row, 1))
            sections["arcs"] += (f"{u} {v} {w}" for u, v, w in cells if float(w))
    # networkx reads one section of links, and would merge the vertices that share a label.
    lines = [f"*vertices {len(labels)}", *(f"{number} {number}" for number in labels)]
    lines += ["*arcs" if sections["arcs"] else "*edges", *sections["arcs"], *sections["edges"]]
    graph = networkx.parse_pajek(lines)
    if unknown := next((node for node in graph if node not in labels), None):
        raise ValueError(f"a link names {own_graph.quoted(unknown)}, which is no vertex")
    networkx.set_node_attributes(graph, labels, "label")
    return _labelled(graph)


def _matrix_market(text: str, format: str | None) -> OwnGraph:
    from scipy.io import mminfo, mmread
    from scipy.sparse import csr_array

    banner, *lines = (" ".join(line.split()) for line in _lines(text))
    # The Network Repository's files begin with a single %.
    lines = [f"%%{banner.lstrip('%')}", *(line for line in lines if not line.startswith("%")), ""]
    content = "\n".join(lines).encode()
    rows, columns, entries, _, field, _ = mminfo(io.BytesIO(content))
    own_graph.require_size(rows)
    if rows != columns or field == "complex":
        raise InputError(f"is a {field} matrix of {rows} × {columns}: give a real, square one.")
    if entries > 2 * len(content) or b"\0" in content:
        raise ValueError("it lacks some of the entries that it declares")
    matrix = csr_array(mmread(io.BytesIO(content)), dtype=float)
    return own_graph.from_square(matrix, [str(row + 1) for row in range(rows)], format)


def _lines(text: str) -> list[str]:
    return [line for line in text.split("\n") if line.strip()]


def _labelled(graph: "networkx.Graph") -> OwnGraph:
    labels = [data.get("label", data.get("name")) for _, data in graph.nodes(data=True)]
    return own_graph.from_networkx(graph, own_graph.distinct_names(list(graph), labels))


_FORMATS: dict[str, tuple[str, Reader]] = {
    "Matrix Market": (r"\A\s*%+MatrixMarket\s", _matrix_market),
    "GraphML": (r"\A\s*<(?:\?xml|!--|!DOCTYPE|graphml)", _graphml),
    "GML": (_GML_START, _gml),
    "Pajek": (r"^[ \t]*\*vertices\s", _pajek),
}
