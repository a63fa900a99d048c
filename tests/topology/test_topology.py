import itertools
import math
import subprocess
import sys
from functools import reduce
from pathlib import Path

import networkx
import numpy as np
import pytest
from omegaconf import OmegaConf

from distsgda.config.fields import check_fields
from distsgda.config.schema import TopologyConfig
from distsgda.errors import InputError
from distsgda.topology import build, count_workers
from distsgda.topology.networks import ParticipantSampler

GROUP = sorted((Path(__file__).parents[2] / "conf" / "topology").glob("*.yaml"))
NAMES = [path.stem for path in GROUP if path.stem != "file"]
POWERS_OF_TWO_ONLY = ("hypercube", "one_peer")


def make(name, workers, participation=1.0, seed=0, **options):
    return build(TopologyConfig(name, **options), workers, participation, seed)


def from_file(path, participation=1.0):
    config = TopologyConfig("file", str(path))
    return build(config, count_workers(config), participation)


def from_text(tmp_path, text, participation=1.0):
    (tmp_path / "graph.txt").write_text(text, encoding="utf-8")
    return from_file(tmp_path / "graph.txt", participation)


def dense(network, round=1):
    """W, once it has passed everything that the trainer relies on."""
    matrix = network.matrix(round)
    assert matrix.dtype == np.float64
    assert matrix.has_canonical_format
    assert (matrix.data > 0).all()
    table = matrix.toarray()
    assert (table == table.T).all()
    assert abs(table.sum(axis=1) - 1).max() < 1e-14
    return table


def disagreement_left(table):
    return np.linalg.norm(table - 1 / len(table), 2)


def metropolis(graph):
    graph = networkx.convert_node_labels_to_integers(graph, ordering="sorted")
    table = np.zeros((len(graph), len(graph)))
    for i, j in graph.edges:
        table[i, j] = table[j, i] = 1 / (1 + max(graph.degree[i], graph.degree[j]))
    return table + np.diag(1 - table.sum(axis=1))


@pytest.mark.parametrize("path", GROUP, ids=lambda path: path.stem)
def test_each_option_of_the_group_fits_the_schema(path):
    config = TopologyConfig(**OmegaConf.load(path))
    check_fields(config)
    assert config.name == path.stem


@pytest.mark.parametrize("name", NAMES)
def test_every_size_gives_a_mixing_matrix_and_its_lambda(name):
    for workers in [1, 2, 4, 8, 32] if name in POWERS_OF_TWO_ONLY else [*range(1, 14), 31]:
        network = make(name, workers)
        left = disagreement_left(dense(network))
        assert (network.name, network.workers) == (name, workers)
        assert network.is_complete == (left < 1e-12)
        assert 0 <= network.spectral < 1
        if network.is_static:
            assert network.spectral == pytest.approx(left, abs=1e-14)


@pytest.mark.parametrize(
    ("name", "graph"),
    [
        ("ring", networkx.cycle_graph(7)),
        ("star", networkx.star_graph(5)),
        ("exponential", networkx.circulant_graph(11, [1, 2, 4, 8])),
        ("exponential", networkx.circulant_graph(16, [1, 2, 4, 8])),
        ("meshgrid", networkx.grid_2d_graph(3, 4)),
        ("meshgrid", networkx.path_graph(7)),
        ("torus", networkx.grid_2d_graph(3, 5, periodic=True)),
        ("torus", networkx.grid_2d_graph(2, 4, periodic=True)),
        ("hypercube", networkx.hypercube_graph(4)),
    ],
)
def test_named_graphs_match_networkx(name, graph):
    np.testing.assert_allclose(dense(make(name, len(graph))), metropolis(graph), atol=1e-15)


@pytest.mark.parametrize(
    ("workers", "expected"),
    [
        (8, [0, 0.3333, 0.8047, 0.8536, 0.8750]),
        (16, [0, 0.5000, 0.9493, 0.8686, 0.9375]),
        (64, [0, 0.6667, 0.9968, 0.9677, 0.9844]),
    ],
)
def test_lambda_of_the_papers_graphs(workers, expected):
    names = ["complete", "exponential", "ring", "meshgrid", "star"]
    assert [make(name, workers).spectral for name in names] == pytest.approx(expected, abs=5e-5)


@pytest.mark.parametrize(
    ("name", "workers", "expected"),
    [
        ("ring", 4096, (1 + 2 * math.cos(2 * math.pi / 4096)) / 3),
        ("meshgrid", 1021, (1 + 2 * math.cos(math.pi / 1021)) / 3),
        ("torus", 4096, (3 + 2 * math.cos(2 * math.pi / 64)) / 5),
        ("star", 4096, 1 - 1 / 4096),
        ("exponential", 4096, 1 - 4 / 24),
        ("hypercube", 4096, 1 - 2 / 13),
    ],
)
def test_lambda_of_large_graphs_matches_closed_forms(name, workers, expected):
    assert make(name, workers).spectral == pytest.approx(expected, abs=1e-13)


@pytest.mark.parametrize("name", ["meshgrid", "exponential", "random_regular"])
def test_iterated_lambda_matches_a_dense_solve_and_repeats(name):
    network = make(name, 300)
    assert network.spectral == pytest.approx(disagreement_left(dense(network)), abs=1e-13)
    assert network.spectral == make(name, 300).spectral


def test_descriptions():
    assert make("ring", 16).description == "ring, λ = 0.9493"
    assert make("ring", 3).description == "ring, λ = 0"
    assert make("ring", 512).description == "ring, λ = 1 − 5.0e-05"
    assert make("complete", 9, 0.5).description == (
        "complete, 5 of 9 workers mixing, λ = 0.7071 a round"
    )


def test_libraries_load_only_when_needed():
    script = """
import sys
from distsgda.config.schema import TopologyConfig
from distsgda.topology import build
assert build(TopologyConfig(), 10**9).is_complete
assert not {"scipy", "networkx", "torch"} & set(sys.modules)
build(TopologyConfig("ring"), 16)
assert not {"scipy.linalg", "networkx", "torch"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(("workers", "degree"), [(20, 2), (20, 3), (21, 4), (20, 17)])
def test_random_regular_has_its_degree_and_follows_the_seed(workers, degree):
    first, again, other = (
        dense(make("random_regular", workers, seed=seed, degree=degree)) for seed in (1, 1, 2)
    )
    assert ((first > 0).sum(axis=1) == degree + 1).all()
    assert (first == again).all()
    assert (first != other).any()


@pytest.mark.parametrize("bits", [2, 3, 6])
def test_one_peer_averages_exactly_in_any_period(bits):
    network, everyone = make("one_peer", 2**bits), np.arange(2**bits)
    assert (network.period, network.spectral, network.is_static) == (bits, 0, False)
    for start in (1, 2):
        tables = {t: dense(network, t) for t in range(start, start + bits)}
        for t, table in tables.items():
            assert (table[everyone, everyone ^ 2 ** (t % bits)] == 0.5).all()
        assert (reduce(np.matmul, tables.values()) == 2.0**-bits).all()


@pytest.mark.parametrize("name", NAMES)
def test_random_sequences_depend_on_seed_and_round_alone(name):
    network, again, other = (make(name, 16, 0.5, seed) for seed in (1, 1, 2))
    assert (network.period, network.is_static, network.is_complete) == (None, False, False)
    tables = np.array([dense(network, t) for t in range(1, 9)])
    assert (tables[::-1] == [dense(again, t) for t in range(8, 0, -1)]).all()
    assert (tables != [dense(other, t) for t in range(1, 9)]).any()
    assert 0 < (tables.diagonal(axis1=1, axis2=2) < 1).sum(axis=1).max() <= 8


def test_participants_keep_their_links_and_average_on_the_complete_graph():
    present = ParticipantSampler(12, 0.5, seed=0).mask(3)
    both, off_diagonal = np.outer(present, present), 1 - np.eye(12)
    assert (dense(make("complete", 12, 0.5), 3) == both / 6 + np.diag(~present)).all()
    partial, whole = dense(make("meshgrid", 12, 0.5), 3), dense(make("meshgrid", 12))
    assert (partial * off_diagonal == whole * both * off_diagonal).all()


def test_all_pairs_are_matched_equally_often():
    network = make("matching", 5)
    shares = sum(network.matrix(t).toarray() for t in range(1, 2001)) * 2 / 2000
    assert abs(shares[np.triu_indices(5, 1)] - 1 / 5).max() < 0.035  # four standard errors


def rate_over_every_draw(network, count, rounds, monkeypatch):
    choose = itertools.permutations if network.name == "matching" else itertools.combinations
    energy = np.eye(network.workers) - 1 / network.workers
    for round in range(rounds, 0, -1):
        tables = []
        for drawn in choose(range(network.workers), count):
            monkeypatch.setattr(ParticipantSampler, "draw", lambda *_, drawn=drawn: np.array(drawn))
            tables.append(dense(network, round))
        energy = np.mean([table @ energy @ table for table in tables], axis=0)
    return np.linalg.norm(energy, 2) ** (0.5 / rounds)


@pytest.mark.parametrize(
    ("name", "workers", "count", "rounds"),
    [
        ("complete", 6, 3, 1),
        ("matching", 5, 5, 1),
        ("matching", 6, 3, 1),
        ("ring", 7, 2, 1),
        ("star", 6, 4, 1),
        ("meshgrid", 8, 5, 1),
        ("one_peer", 4, 3, 2),
        ("one_peer", 8, 5, 3),
    ],
)
def test_the_mixing_rate_is_the_mean_over_every_draw(name, workers, count, rounds, monkeypatch):
    network = make(name, workers, count / workers)
    expected = rate_over_every_draw(network, count, rounds, monkeypatch)
    assert network.spectral == pytest.approx(expected, abs=1e-13)


def test_participation_on_a_matrix_with_an_empty_diagonal(tmp_path, monkeypatch):
    network = from_text(tmp_path, "0 .5 .5\n.5 0 .5\n.5 .5 0", participation=2 / 3)
    assert network.spectral == pytest.approx(rate_over_every_draw(network, 2, 1, monkeypatch))


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (("one_peer", 6), {}, "power of two, not 6: use workers=4 or 8"),
        (("hypercube", 3), {}, "power of two"),
        (("ring", 8, 0.1), {}, "leaves 1 of 8 workers"),
        (("random_regular", 7), {"degree": 3}, "an even topology.degree from 2 to 6"),
        (("random_regular", 8), {"degree": 1}, "from 2 to 7"),
        (("random_regular", 8), {"degree": 8}, "from 2 to 7"),
        (("ring", 8), {"degree": 3}, "set topology=random_regular"),
        (("complete", 8), {"path": "w.csv"}, "set topology=file"),
        (("file", 8), {}, "set topology.path"),
        (("file", 8), {"path": "absent.csv"}, "absent.csv: No such file"),
    ],
)
def test_bad_settings_are_refused(arguments, options, message):
    with pytest.raises(InputError, match=message):
        make(*arguments, **options)


@pytest.mark.parametrize(
    "text",
    [
        "0 1\n1 2\n",
        "\ufeffsource,target\r\n0,1\r\n\r\n2,1\r\n1,0\r\n2,2\r\n",
        "# a path\n0 1 {}\n1 2 {}  # from networkx",
        "0.0e+00\t1.0e+00\n1.0e+00\t2.0e+00",
        "2/3 1/3 0\n1/3 1/3 1/3\n0 1/3 2/3",
        '"0.666667","0.333333","0"\n0.333333,0.333333,0.333333\n0,0.333333,0.666667',
        "0,666667;0,333333;0\n0,333333;0,333333;0,333333\n0;0,333333;0,666667",
    ],
)
def test_a_path_of_three_in_every_spelling(tmp_path, text):
    expected = metropolis(networkx.path_graph(3))
    np.testing.assert_allclose(dense(from_text(tmp_path, text)), expected, atol=2e-6)


@pytest.mark.parametrize("text", ["1", "0 1", "0.5 0.5\n0.5 0.5", "0 1\n1 2\n2 0"])
def test_a_file_can_be_the_complete_graph(tmp_path, text):
    assert from_text(tmp_path, text).is_complete


def test_arrays_from_numpy(tmp_path):
    path, graph = tmp_path / "graph.npy", networkx.star_graph(4)
    for array in (np.array(graph.edges), metropolis(graph), metropolis(graph).astype("float32")):
        np.save(path, array)
        np.testing.assert_allclose(dense(from_file(path)), metropolis(graph), atol=1e-7)
    with pytest.raises(InputError, match="describes 5 workers, not 4"):
        make("file", 4, path=str(path))
    np.save(path, np.full((300, 300), 1 / 300))
    assert from_file(path).is_complete
    np.save(path, np.array([[1.0]], object))
    with pytest.raises(InputError, match="cannot be read"):
        from_file(path)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("# nothing", "holds no graph"),
        ("0 1\n1 two", "“two” is not a whole number"),
        ("source,target\n#N/A,1\n0,2\n1,2", "“#N/A” looks like a missing value"),
        ("0 1\n\n1 2 3", "“1, 2, 3” has more than two nodes"),
        ("1 0\n0 1", "could be a 2×2 matrix"),
        ("0 1\n1 -1", "“-1” is not a whole number from 0 up"),
        ("0 1\n2 3", "no path joins the nodes “0” and “2”"),
        (".5 .5\n.5 nan", "“nan” in the row of “1”"),
        ("1.5 -.5\n-.5 1.5", r"W\[0, 1\] is -0.5"),
        (".5 .5 0\n0 .5 .5\n.5 0 .5", "make the matrix symmetric"),
        (".5 .5 0\n.5 .5 .5\n0 .5 .5", "row 1 of W sums to 1.5"),
        (".33 .33 .33\n" * 3, "sums to 0.99"),
        ("0 .5 0 .5\n.5 0 .5 0\n" * 2, "λ = 1"),
    ],
)
def test_bad_files_are_refused(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        from_text(tmp_path, text)
