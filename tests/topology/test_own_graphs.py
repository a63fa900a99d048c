"""Graphs as people have them: every form of one graph must give that graph's W."""

import gzip
import io
import re
import tracemalloc

import networkx as nx
import numpy as np
import pandas as pd
import pytest
import scipy.io

from distsgda.config.schema import TopologyConfig
from distsgda.errors import InputError
from distsgda.topology import from_python, read_graph

LINKS = [(0, 1), (0, 3), (0, 6), (1, 2), (2, 3), (2, 5), (3, 4), (4, 5), (5, 6)]
NAMES = ["Bad Ems", "Bonn", "Gießen", "Köln", "site 2", "site 10", "Ulm"]
NUMBERED = nx.empty_graph(7)
NUMBERED.add_edges_from(LINKS)
NAMED = nx.relabel_nodes(NUMBERED, dict(enumerate(NAMES)))
ADJACENCY = nx.to_pandas_adjacency(NAMED, dtype=int)
EDGES = nx.to_pandas_edgelist(NAMED)
FROM_0, FROM_1 = [*"0123456"], [*"1234567"]


def metropolis(graph):
    table = np.zeros((len(graph), len(graph)))
    for i, j in graph.edges:
        table[i, j] = table[j, i] = 1 / (1 + max(graph.degree[i], graph.degree[j]))
    return table + np.diag(1 - table.sum(axis=1))


W = metropolis(NUMBERED)


@pytest.fixture
def read(tmp_path):
    def read(content, format=None, name="graph.txt"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_graph(TopologyConfig("file", str(tmp_path / name), format=format))

    return read


def check(graph, nodes):
    assert graph.nodes == nodes
    assert graph.matrix.has_canonical_format
    np.testing.assert_allclose(graph.matrix.toarray(), W, atol=1e-12, rtol=0)


def listed(form, name=str):
    return "".join(form.format(name(u), name(v)) + "\n" for u, v in LINKS)


def from_1(node):
    return node + 1


def matrix_market(matrix, **options):
    scipy.io.mmwrite(file := io.BytesIO(), matrix, **options)
    return file.getvalue().decode()


def pandas_adjacency(order, **options):
    return nx.to_pandas_adjacency(NUMBERED, order, dtype=int).to_csv(**options)


VERTICES = "*Vertices 7\n" + "".join(f'{i} "{n}" 0.1 0.2 0.5\n' for i, n in enumerate(NAMES, 1))
LISTS = "".join(f"{u + 1} {' '.join(str(v + 1) for v in NUMBERED[u])}\n" for u in NUMBERED)
GRID = ADJACENCY.to_csv(sep=" ", header=False, index=False)
SPARSE = nx.to_scipy_sparse_array(NUMBERED)
FORMATS = {
    "gml": ("\n".join(nx.generate_gml(NAMED)), NAMES),
    "gml without labels": (
        'Creator "x 1"\ngraph\n[\n'
        + "".join(f"node [ id {i + 1} ]\n" for i in reversed(range(7)))
        + listed("edge [ source {} target {} ]", from_1) * 2
        + "]",
        FROM_1,
    ),
    "graphml": ("\n".join(nx.generate_graphml(NAMED)), NAMES),
    "pajek": ("\n".join(nx.generate_pajek(NAMED)), NAMES),
    "pajek with comments": (
        f"% a\n{VERTICES}*Arcs\n*Edges :1 x\n% b c\n" + listed("{} {} 1", from_1),
        NAMES,
    ),
    "pajek without labels": ("*Vertices 7\n*Arcs\n" + listed("{} {}", from_1), FROM_1),
    "pajek lists": (f"{VERTICES}*Edgeslist\n{LISTS}", NAMES),
    "pajek matrix": (f"{VERTICES}*Matrix\n{GRID}", NAMES),
    "mtx pattern": (matrix_market(SPARSE, field="pattern", symmetry="symmetric"), FROM_1),
    "mtx with one %": (matrix_market(SPARSE * 2.5)[1:], FROM_1),
    "mtx of W": (matrix_market(scipy.sparse.coo_array(W)), FROM_1),
    "mtx dense": (matrix_market(W), FROM_1),
}
TABLES = {
    "from 1": (listed("{} {}", from_1), FROM_1),
    "gaps": (
        "# Nodes: 7\n# From\tTo\n" + listed("{}\t{}", lambda i: i**3),
        [str(i**3) for i in range(7)],
    ),
    "ids that floats round": (
        listed("{} {}", lambda i: 2**60 + i),
        [str(2**60 + i) for i in range(7)],
    ),
    "weights and times": ("% sym\n% 9 7 7\n" + listed("{} {} 0.5 1700000000"), FROM_0),
    "remarks": (listed("{},{},checked"), FROM_0),
    "weights first": ("Weight,a,b\n" + listed("3,{},{}"), FROM_0),
    "decimal commas": ("a;b;w\n" + listed("{};{};0,5"), FROM_0),
    "aligned": (listed("  {:>3} {:>3}   2.5", lambda i: 8 + i), [str(8 + i) for i in range(7)]),
    "counts first": ("7 9\n" + listed("{} {}", from_1), FROM_1),
    "title": ("Network 3 of 2020\n" + listed("{} {}", from_1), FROM_1),
    "networkx's attributes": (listed("{} {} {{'weight': 2, 'kind': 'a b'}}"), FROM_0),
    "floats": (listed("{:e} {:.1f}", from_1), FROM_1),
    "pandas' index": (pd.DataFrame(LINKS).to_csv(), FROM_0),
    "R's row names": (
        '"V1" "V2"\n' + "".join(f'"{i}" {u} {v}\n' for i, (u, v) in enumerate(LINKS, 1)),
        FROM_0,
    ),
    "names": (EDGES.to_csv(index=False), NAMES),
    "names without a header": (EDGES.to_csv(index=False, header=False, sep="\t"), NAMES),
    "names under any header": (
        EDGES.set_axis(["Ort", "Nachbar"], axis=1).to_csv(index=False),
        NAMES,
    ),
    "names in later columns": (
        EDGES.assign(kind="fibre", km=3)[["kind", "target", "km", "source"]].to_csv(),
        NAMES,
    ),
    "adjacency": (GRID, FROM_0),
    "labelled": (ADJACENCY.to_csv(), NAMES),
    "labelled with a corner": (ADJACENCY.to_csv(index_label="site"), NAMES),
    "labelled columns": (ADJACENCY.to_csv(index=False), NAMES),
    "labelled rows": (ADJACENCY.to_csv(header=False), NAMES),
    "columns in another order": (ADJACENCY.iloc[:, ::-1].to_csv(), NAMES),
    "R's table": (
        ADJACENCY.rename(columns=lambda n: n.replace(" ", ".")).to_csv(index_label=False),
        NAMES,
    ),
    "blank for 0": (ADJACENCY.replace(0, "").to_csv(), NAMES),
    "upper triangle": (ADJACENCY.where(np.tri(7) == 0).to_csv(), NAMES),
    "lower triangle": (ADJACENCY.where(np.tri(7, k=-1) == 1).to_csv(), NAMES),
    "weighted": ((ADJACENCY * 0.7).to_csv(sep=";", decimal=","), NAMES),
    "totals": (
        pd.concat([ADJACENCY, ADJACENCY.sum().to_frame("Total").T]).assign(Total=3).to_csv(),
        NAMES,
    ),
    "numbered": (pandas_adjacency([3, 0, 6, 1, 2, 5, 4]), FROM_0),
    "numbered columns": (pandas_adjacency(range(7), index=False), FROM_0),
    "labelled W": (pd.DataFrame(W, NAMES, NAMES).to_csv(), NAMES),
}
SAVED = {
    "as it is": lambda text: text,
    "Windows": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "Unicode text": lambda text: text.encode("utf-16"),
    "ANSI": lambda text: text.encode("cp1252"),
    "old Mac": lambda text: text.replace("\n", "\r"),
    "blank lines": lambda text: "\n" + text.replace("\n", "\n  \n") + "\n\n",
    "trailing spaces": lambda text: text.replace("\n", " \n"),
}


@pytest.mark.parametrize("form", FORMATS | TABLES)
def test_every_form_gives_the_same_w_however_it_was_saved(read, form):
    text, nodes = (FORMATS | TABLES)[form]
    for save in SAVED.values():
        check(read(save(text)), nodes)


SHEETS = {
    "semicolons": lambda text: text.replace(",", ";"),
    "tabs": lambda text: text.replace(",", "\t"),
    "sep=": lambda text: "sep=;\n" + text.replace(",", ";"),
    "all quoted": lambda text: re.sub(r"[^,\n]+", r'"\g<0>"', text),
    "spaces": lambda text: text.replace(",", " , "),
    "no-break spaces": lambda text: text.replace("Bad Ems", "Bad\xa0Ems", 1),
    "macOS accents": lambda text: text.replace("ö", "o\u0308", 1),
    "an empty column": lambda text: text.replace("\n", ",\n") + ",,\n",
    "from column B": lambda text: re.sub("(?m)^(?=.)", ",", text),
    "a title": lambda text: "Our network, 2020\n\n" + text,
    "a note": lambda text: text + "\nSource: a survey\n",
    "a code fence": lambda text: f"```csv\n{text}```\n",
    "remarks": lambda text: text.replace("\n", ",checked\n").replace("checked", "Remarks", 1),
}


@pytest.mark.parametrize("form", ["names", "names under any header", "labelled"])
@pytest.mark.parametrize("saved", SHEETS)
def test_a_spreadsheet_gives_the_clean_result(read, form, saved):
    check(read(SHEETS[saved](TABLES[form][0])), NAMES)


def test_a_compressed_file(read):
    content = gzip.compress(TABLES["from 1"][0].encode())
    check(read(content, name="graph.txt.gz"), FROM_1)
    with pytest.raises(InputError, match="damaged archive"):
        read(content[:-12], name="graph.txt.gz")


def test_a_workbook(read):
    def workbook(*tables):
        with pd.ExcelWriter(file := io.BytesIO()) as book:
            for place, table in enumerate(tables):
                table.to_excel(book, sheet_name=str(place), startrow=2, startcol=1)
        return file.getvalue()

    numbered = nx.to_pandas_adjacency(NUMBERED)
    for table, nodes in ((EDGES, NAMES), (ADJACENCY, NAMES), (numbered, FROM_0)):
        check(read(workbook(pd.DataFrame(), table), name="graph.xlsx"), nodes)
    for content, cause in ((workbook(EDGES, EDGES), "2 sheets"), (b"0 1", "as a workbook")):
        with pytest.raises(InputError, match=cause):
            read(content, name="graph.xlsx")


def test_the_description_says_what_was_done(read):
    assert read("b,a,2\nc,a,1\nc,c,1\n").description == (
        "graph.txt, read as an edge list: 3 nodes, 2 links; Metropolis weights; "
        "1 self-loop left out; weights not used; “a” is worker 0, …, “c” is worker 2"
    )
    assert read(listed("{} {}")).description.endswith("7 nodes, 9 links; Metropolis weights")
    for form, note in {
        "networkx's attributes": "weights not used",
        "mtx with one %": "weights not used",
        "mtx of W": "its numbers are W",
        "upper triangle": "directions not used",
        "pajek without labels": "directions not used",
        "counts first": "“7, 9” taken for the numbers of nodes and links",
        "names under any header": "“Ort, Nachbar” taken for a heading",
        "totals": "the last row, “Total, ",
    }.items():
        assert note in read((FORMATS | TABLES)[form][0]).description
    assert "not used" not in read(FORMATS["pajek"][0]).description


def test_nodes_that_share_a_label_stay_apart(read):
    gml = FORMATS["gml"][0].replace("Bonn", "Ulm")
    check(read(gml), ["Bad Ems", "Ulm (1)", *NAMES[2:6], "Ulm (6)"])
    pajek = FORMATS["pajek lists"][0].replace("Bonn", "Ulm")
    check(read(pajek), ["Bad Ems", "Ulm (2)", *NAMES[2:6], "Ulm (7)"])


@pytest.mark.parametrize(
    ("text", "links"),
    [
        ("0 1\n1 0", [(0, 1)]),
        ("0 1 0.5\n1 2 0.5", [(0, 1), (1, 2)]),
        ("0 1 1\n1 0 0\n1 0 0", [(0, 1), (0, 2)]),
        ("0 2 3\n2 0 0\n3 0 0", [(0, 1), (0, 2)]),
        ("0 1 5\n1 2 5\n2 3 5", [(0, 1), (1, 2), (2, 3)]),
        ("0 1 2\n0 2 1\n0 3 1\n3 4 1", [(0, 1), (0, 2), (0, 3), (3, 4)]),
        ("0,1,2\n0,1,0\n1,0,1\n0,1,0", [(0, 1), (1, 2)]),
        (",0,1\n0,0,1\n1,1,0", [(0, 1)]),
        ("source,target,weight\n0,1,2\n1,2,3\n2,3,4", [(0, 1), (1, 2), (2, 3)]),
        ("hub,1,0.5\nhub,2,0.5", [(0, 2), (1, 2)]),
        ("Node 1,Node 2\nNode 2,Node 3", [(0, 1), (1, 2)]),
        ("a b", [(0, 1)]),
        ("2 1\n2 3", [(0, 1), (1, 2)]),
        (",a,b\n0,0,1\n1,2,1", [(0, 1), (1, 2)]),
        ("a,.5,.5\nb,.5,.5", [(0, 1)]),
    ],
)
def test_small_tables_are_told_apart(read, text, links):
    np.testing.assert_allclose(read(text).matrix.toarray(), metropolis(nx.Graph(links)))


@pytest.mark.parametrize(
    ("text", "cause", "advice"),
    [
        ("0 1 2\n1 2 3\n2 3 4", "could be 3 links with weights", {"edges": 4, "adjacency": 3}),
        ("1 0\n0 1", "could be a 2×2 matrix", {"edges": 2}),
        ("3 2\n2 1\n1 3", "could be a link, or the numbers", {"edges": 3}),
        ("0 1 1\n1 2 0", "the weight 0", {"edges": 3}),
        ("0 1\n1 2\n2 hub", "“hub” is not a whole number", {"edges": 4}),
        ("EU,NA\nNA,SA", "“NA” looks like a missing value", {"edges": 3}),
        ("Ulm,Bonn\nBonn,ulm", "also spelled “Ulm”", {"edges": 3}),
        ("a b,c\nc,a-b", "also spelled “a b”", {"edges": 3}),
        ("Site A\nSite B\nSite C", "one column of names", {"edges": 4}),
        ("a,b,fibre\nb,c,radio", "more than two nodes", {"edges": 3}),
        (".33 .33 .33\n" * 3, "sums to 0.99", {"adjacency": 3}),
        ("0 .33 .33 .33\n.33 0 .33 .33\n.33 .33 0 .33\n.33 .33 .33 0", "0.99", {"adjacency": 4}),
        (".5 .5 0\n0 .5 .5\n.5 0 .5", "make the matrix symmetric", {"adjacency": 3}),
    ],
)
def test_an_ambiguous_file_names_a_setting_that_works(read, text, cause, advice):
    with pytest.raises(InputError, match=cause) as refusal:
        read(text)
    formats = re.findall(r"topology\.format=(\w+)", str(refusal.value))
    assert {format: len(read(text, format).nodes) for format in formats} == advice


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "holds no graph"),
        ("source,target\n", "a header and no links"),
        (EDGES.to_csv(index=False) + "Bonn\n", "“Bonn” does not name two nodes"),
        (EDGES.to_csv(index=False) + "Bonn,\nUlm,Bonn\n", "does not name two nodes"),
        (EDGES.to_csv(index=False) + "Kiel,Jena\n", "no path joins the nodes “Bad Ems” and “Jena”"),
        (listed("Site {} Site {}"), "with a comma between its nodes"),
        ("\n".join(nx.generate_adjlist(NUMBERED)), "two nodes"),
        (GRID[:-14], "not a square matrix"),
        (ADJACENCY[:-1].to_csv(), "not a square matrix"),
        (ADJACENCY.iloc[:, :-1].to_csv(), "not a square matrix"),
        (ADJACENCY.replace(0, "").to_csv(header=False, index=False)[:-8], "square|empty cells"),
        (ADJACENCY.where(np.tri(7) == 0).to_csv(header=False, index=False), "empty cells"),
        (ADJACENCY.to_csv().replace("Bonn,1", "Bonn,#REF!"), "“#REF!” in the row of “Bonn”"),
        (ADJACENCY.iloc[:, ::-1].to_csv().replace("Bonn", "Bon", 1), "“Bonn” has no column"),
        (FORMATS["gml"][0][:-20], "cannot be read as GML"),
        (FORMATS["graphml"][0][:-20], "cannot be read as GraphML"),
        (FORMATS["mtx pattern"][0][:-8], "cannot be read as Matrix Market"),
        (VERTICES + "*Edges\n1 8", "“8”, which is no vertex"),
        ("*Vertices 99999999999\n*Edges\n1 2", "99,999,999,999 nodes"),
        ("%%MatrixMarket matrix coordinate real general\n2 2 99999999999\n", "lacks some"),
        (matrix_market(SPARSE[:5]), "5 × 7"),
    ],
    ids=lambda value: value[:30],
)
def test_a_damaged_file_is_not_taken_for_another_graph(read, text, cause):
    with pytest.raises(InputError, match=cause):
        read(text)


def test_a_networkx_graph_of_any_kind():
    check(from_python(NAMED), NAMES)
    check(from_python(nx.Graph(LINKS)), FROM_0)  # Its nodes are in the order 0, 1, 3, 6, …
    check(from_python(nx.MultiDiGraph(LINKS * 2)), FROM_0)
    assert "weights not used" in from_python(nx.karate_club_graph()).description
    assert from_python(nx.grid_2d_graph(2, 2)).nodes == ["(0, 0)", "(0, 1)", "(1, 0)", "(1, 1)"]
    for graph, cause in ((nx.Graph(), "0 nodes"), (nx.empty_graph(2), "no path"), (W, "ndarray")):
        with pytest.raises(InputError, match=cause):
            from_python(graph)


@pytest.mark.parametrize("form", ["names", "W"])
def test_a_sparse_graph_takes_memory_in_proportion_to_its_file(read, form):
    ring = from_python(nx.cycle_graph(5000)).matrix
    names = "".join(f"n{i},n{(i + 1) % 5000}\n" for i in range(5000))
    text = names if form == "names" else matrix_market(ring)
    read(TABLES["names"][0])  # Imports are not counted.
    tracemalloc.start()
    try:
        matrix = read(text).matrix
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert abs(matrix - ring).max() < 1e-15
    assert peak < 10e6  # A dense W has 200 MB.
