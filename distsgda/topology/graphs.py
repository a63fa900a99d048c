"""The named graphs as lists of links, and the sparse mixing matrices W that are made of links.

A link may repeat, or join a worker to itself. SciPy loads only when a matrix is asked for.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from distsgda import randomness
from distsgda.errors import InputError

if TYPE_CHECKING:
    from scipy.sparse import csr_array

Links = NDArray[np.int64]
"""Pairs of workers, in the shape [links, 2]."""
Indices = NDArray[np.int64]
Values = NDArray[np.float64]

MOST_WORKERS = 2**17
"""The limit on a fixed graph: finding λ for a ring takes time that grows as m²."""
MOST_LINK_ENDS = 2**24
"""The limit on workers × degree in a random graph, which networkx holds as Python objects."""
MOST_ENTRIES = 2**27
"""The most entries of a matrix W that is stored whole."""


def ring(workers: int) -> Links:
    """Each worker is linked to the one before it and the one after."""
    return _around(np.arange(workers), distance=1)


def exponential(workers: int) -> Links:
    """Links at the distances ±1, ±2, ±4, … below m, around a cycle."""
    powers = range(max((workers - 1).bit_length(), 1))
    return np.concatenate([_around(np.arange(workers), 2**power) for power in powers])


def star(workers: int) -> Links:
    """Every worker is linked to worker 0."""
    return _join(np.zeros(workers, np.int64), np.arange(workers))


def meshgrid(workers: int) -> Links:
    """A rectangular grid, without links around its edges."""
    grid = _grid(workers)
    return np.concatenate([_join(lines[:-1], lines[1:]) for lines in (grid, grid.T)])


def torus(workers: int) -> Links:
    """A grid whose rows and columns are rings."""
    grid = _grid(workers)
    return np.concatenate([_around(lines, distance=1) for lines in (grid, grid.T)])


def hypercube(workers: int) -> Links:
    """Workers are linked if their indices differ in one bit."""
    bits = range(count_bits("hypercube", workers))
    return np.array([across_bit(workers, bit) for bit in bits], np.int64).reshape(-1, 2)


def random_regular(workers: int, degree: int | None, seed: int) -> Links:
    """A connected graph in which every worker has `degree` links."""
    import networkx

    degree = min(4, workers - 1) if degree is None else degree
    fewest = min(2, workers - 1)
    if not fewest <= degree < workers or workers * degree % 2:
        kind = "an even" if workers % 2 else "a"
        raise InputError(
            f"No connected graph gives each of {workers} workers {degree} links: "
            f"use {kind} topology.degree from {fewest} to {workers - 1}, or leave it out."
        )
    if degree > (most := MOST_LINK_ENDS // workers):
        raise InputError(
            f"topology.degree={degree} is too large for {workers:,} workers: use at most {most:,}."
        )
    rng = randomness.generator(seed, randomness.Stream.GRAPH)
    # The sampler stalls on dense graphs, so there it draws the links that are missing.
    drawn = min(degree, workers - 1 - degree)
    while True:
        graph = networkx.random_regular_graph(drawn, workers, seed=int(rng.integers(2**63)))
        if drawn != degree:
            graph = networkx.complement(graph)
        if networkx.is_connected(graph):
            return np.array(graph.edges, np.int64).reshape(-1, 2)


def count_bits(name: str, workers: int) -> int:
    """log₂m, for a graph that links workers whose numbers differ in one bit."""
    bits = workers.bit_length() - 1
    if workers != 2**bits:
        raise InputError(
            f"topology={name} links workers whose numbers differ in one bit, so it needs a power "
            f"of two, not {workers}: use workers={2**bits} or {2 ** (bits + 1)}, "
            "or topology=exponential or matching."
        )
    return bits


def across_bit(workers: int, bit: int) -> Links:
    """Links between the workers whose numbers differ in this bit alone."""
    halves = np.arange(workers).reshape(-1, 2, 2**bit)
    return _join(halves[:, 0], halves[:, 1])


def metropolis(links: Links, workers: int) -> csr_array:
    """W with Metropolis weights: 1/(1 + the larger degree) a link, and the rest on the diagonal."""
    loops = np.arange(workers).repeat(2).reshape(-1, 2)
    entries = np.concatenate([links, links[:, ::-1], loops])
    rows, columns = np.divmod(np.unique(entries[:, 0] * workers + entries[:, 1]), workers)
    lengths = np.bincount(rows)
    values = 1 / np.maximum(lengths[rows], lengths[columns])
    # Summing what each link falls short by keeps a regular graph's weights all equal.
    values[rows == columns] += np.bincount(rows, 1 / lengths[rows] - values)
    return compressed(values, columns, lengths)


def group_averages(groups: Indices, workers: int) -> csr_array:
    """W in which the workers in each row of `groups` average, and the others keep their models."""
    size = groups.shape[1]
    members = np.sort(groups, axis=1)
    lengths = np.ones(workers, np.int64)
    lengths[members] = size
    columns = np.arange(workers).repeat(lengths)
    starts = lengths.cumsum() - lengths
    columns[starts[members][:, :, None] + np.arange(size)] = members[:, None, :]
    return compressed((1 / lengths).repeat(lengths), columns, lengths)


def compressed(values: Values, columns: Indices, lengths: Indices) -> csr_array:
    """The square matrix whose rows have the given numbers of entries."""
    from scipy.sparse import csr_array

    starts = np.concatenate(([0], lengths.cumsum()))
    return csr_array((values, columns, starts), shape=(len(lengths), len(lengths)))


def entries_with_diagonal(matrix: csr_array) -> tuple[Indices, Indices, Values]:
    """Rows, columns and values, in order, with a place for each diagonal entry even if it is 0."""
    from scipy.sparse import eye_array

    places = (matrix + eye_array(matrix.shape[0], format="csr")).sorted_indices().tocoo()
    rows, columns = places.row.astype(np.int64), places.col.astype(np.int64)
    return rows, columns, matrix[rows, columns]


def laplacian(matrix: csr_array) -> csr_array:
    """The Laplacian of the graph with these link weights. The diagonal of `matrix` cancels."""
    from scipy.sparse import diags_array

    return diags_array(matrix.sum(axis=1), format="csr") - matrix


BY_NAME: dict[str, Callable[[int], Links]] = {
    graph.__name__: graph for graph in (ring, exponential, star, meshgrid, torus, hypercube)
}


def _grid(workers: int) -> NDArray[np.int64]:
    """The workers, row by row, in the full rectangle closest to a square."""
    rows = max(count for count in range(1, math.isqrt(workers) + 1) if workers % count == 0)
    return np.arange(workers).reshape(rows, -1)


def _around(cycle: NDArray[np.int64], distance: int) -> Links:
    return _join(cycle, np.roll(cycle, distance, axis=0))


def _join(these: NDArray[np.int64], those: NDArray[np.int64]) -> Links:
    return np.stack([these.ravel(), those.ravel()], axis=1)
