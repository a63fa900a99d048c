"""The named graphs, as lists of links. A link may repeat, or join a worker to itself."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from distsgda import randomness
from distsgda.errors import InputError

Links = NDArray[np.int64]
"""Pairs of workers, in the shape [links, 2]."""

MOST_LINK_ENDS = 2**24
"""Of workers × degree in a random graph, which networkx holds as Python objects."""


def ring(workers: int) -> Links:
    return _around(np.arange(workers), distance=1)


def exponential(workers: int) -> Links:
    """Links at the distances ±1, ±2, ±4, … below m, around a cycle."""
    powers = range(max((workers - 1).bit_length(), 1))
    return np.concatenate([_around(np.arange(workers), 2**power) for power in powers])


def star(workers: int) -> Links:
    return _join(np.zeros(workers, np.int64), np.arange(workers))


def meshgrid(workers: int) -> Links:
    grid = _grid(workers)
    return np.concatenate([_join(lines[:-1], lines[1:]) for lines in (grid, grid.T)])


def torus(workers: int) -> Links:
    grid = _grid(workers)
    return np.concatenate([_around(lines, distance=1) for lines in (grid, grid.T)])


def hypercube(workers: int) -> Links:
    bits = range(count_bits("hypercube", workers))
    return np.array([across_bit(workers, bit) for bit in bits], np.int64).reshape(-1, 2)


BY_NAME: dict[str, Callable[[int], Links]] = {
    graph.__name__: graph for graph in (ring, exponential, star, meshgrid, torus, hypercube)
}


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
    """Each worker with that bit clear, and the one that has it set."""
    halves = np.arange(workers).reshape(-1, 2, 2**bit)
    return _join(halves[:, 0], halves[:, 1])


def _grid(workers: int) -> NDArray[np.int64]:
    """The workers, row by row, in the full rectangle closest to a square."""
    rows = max(count for count in range(1, math.isqrt(workers) + 1) if workers % count == 0)
    return np.arange(workers).reshape(rows, -1)


def _around(cycle: NDArray[np.int64], distance: int) -> Links:
    return _join(cycle, np.roll(cycle, distance, axis=0))


def _join(these: NDArray[np.int64], those: NDArray[np.int64]) -> Links:
    return np.stack([these.ravel(), those.ravel()], axis=1)
