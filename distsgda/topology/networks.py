"""`Network`, the mixing matrices of a run: `build`, and the static, varying and partial kinds.

A partial network mixes only the workers that `participation` samples. Rounds draw independently,
so E‖Wv‖² = vᵀE[W²]v gives the mixing rate exactly; `docs/topologies.md` lists the formulas.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from distsgda import randomness
from distsgda.config.schema import FROM_PYTHON, TopologyConfig
from distsgda.errors import InputError
from distsgda.topology import graphs, spectrum
from distsgda.topology.own_graph import OwnGraph

if TYPE_CHECKING:
    from scipy.sparse import csr_array


def build(
    config: TopologyConfig,
    workers: int,
    participation: float = 1.0,
    seed: int = 0,
    graph: OwnGraph | None = None,
) -> Network:
    """The checked network. `participation` is the share of the workers who mix in a round.

    `graph` is the one from Python, or that of `topology.path` if it has been read already.
    """
    _refuse_stray_options(config)
    graph = graph or read_graph(config)
    network = _network(config, ParticipantSampler(workers, participation, seed), seed, graph)
    network.graph = graph
    return network


def _network(
    config: TopologyConfig, sampler: ParticipantSampler, seed: int, graph: OwnGraph | None
) -> Network:
    name, workers = config.name, sampler.workers
    if name == "one_peer" and workers > 2:
        return OnePeerNetwork(name, sampler)
    if name == "matching" and workers > 2:
        return RandomGroupsNetwork(name, sampler, size=2)
    if name not in ("complete", "one_peer", "matching"):
        if workers > graphs.MOST_WORKERS:
            raise InputError(
                f"topology={name} takes at most {graphs.MOST_WORKERS:,} workers, not "
                f"{workers:,}: use fewer, or topology=complete, one_peer or matching."
            )
        matrix = _static_matrix(config, workers, seed, graph)
        if spectral := spectrum.of_square(lambda v: matrix @ (matrix @ v), workers):
            static = StaticNetwork(name, matrix, spectral)
            return static if sampler.is_full else PartialStaticNetwork(static, sampler)
    if sampler.is_full:
        return CompleteNetwork(name, workers)
    return RandomGroupsNetwork(name, sampler, size=sampler.count)


def read_graph(config: TopologyConfig) -> OwnGraph | None:
    """The graph of `topology=file`, or None for a named graph."""
    if config.name == FROM_PYTHON:
        raise InputError("This run's topology came from Python: pass it to distsgda.train again.")
    if config.name != "file":
        return None
    if config.path is None:
        raise InputError("topology=file needs a file that holds a graph: set topology.path=FILE.")
    from distsgda.topology import graph_file

    return graph_file.read(Path(config.path).expanduser(), config.format)


def count_workers(config: TopologyConfig) -> int | None:
    """The number of workers in the topology file, or None if the graph fits any number."""
    return len(graph.nodes) if (graph := read_graph(config)) else None


class Network(ABC):
    """A sequence of symmetric, nonnegative, doubly stochastic matrices W, one for each round.

    `spectral` is λ = ‖W − 11ᵀ/m‖₂ if W never changes. Otherwise it is the factor by which
    disagreement shrinks in a round: in root mean square, from the worst start, over a period.
    """

    is_complete = False
    """W = 11ᵀ/m in every round, so the plain average can stand in for the matrix."""
    period: int | None = None
    """The number of rounds after which the matrices repeat; None if they are random."""
    graph: OwnGraph | None = None
    """The file's or the networkx graph that the network was made from, if any."""

    def __init__(self, name: str, workers: int, spectral: float, detail: str = "") -> None:
        if not spectral < 1 - spectrum.RESOLUTION:
            raise InputError(
                f"topology={name} has λ = 1, so the workers would never agree: "
                "give them some weight on themselves, and more on the weakest links."
            )
        self.name = name
        self.workers = workers
        self.spectral = spectral
        self._detail = detail

    @abstractmethod
    def matrix(self, round: int) -> csr_array:
        """W in a round (from 1): float64, sorted indices, no stored zeros. Do not edit it."""

    @property
    def is_static(self) -> bool:
        return self.period == 1

    @property
    def description(self) -> str:
        """The network in one line, such as "ring, λ = 0.9493"."""
        # Four decimals would show a slow graph as 1.
        value = f"{self.spectral:.4g}" if self.spectral < 0.9999 else f"1 − {1 - self.spectral:.1e}"
        rate = f"λ = {value}" if self.is_static else f"λ = {value} a round"
        text = ", ".join(filter(None, (self.name, self._detail, rate)))
        return f"{text} ({self.graph.description})" if self.graph else text


class CompleteNetwork(Network):
    """The complete graph: every round takes the exact average."""

    is_complete = True
    period = 1

    def __init__(self, name: str, workers: int) -> None:
        super().__init__(name, workers, 0.0)

    def matrix(self, round: int) -> csr_array:
        return graphs.group_averages(np.arange(self.workers)[None], self.workers)


class StaticNetwork(Network):
    """A graph with the same W in every round."""

    period = 1

    def __init__(self, name: str, matrix: csr_array, spectral: float) -> None:
        super().__init__(name, matrix.shape[0], spectral)
        self._matrix = matrix

    def matrix(self, round: int) -> csr_array:
        return self._matrix


class ParticipantSampler:
    """Draws the workers that take part in each round's mixing, always the same number."""

    def __init__(self, workers: int, share: float, seed: int) -> None:
        self.workers = workers
        self.count = workers if workers == 1 else math.floor(share * workers + 0.5)
        self.is_full = self.count == workers
        if self.count < 2 and not self.is_full:
            raise InputError(
                f"participation={share} leaves {self.count} of {workers} workers in a round, "
                "and mixing takes two: raise participation or workers."
            )
        self.detail = "" if self.is_full else f"{self.count} of {workers} workers mixing"
        self._key = randomness.keys(seed, randomness.Stream.PARTICIPATION)

    def draw(self, round: int) -> NDArray[np.int64]:
        """The participants, in random order."""
        keys = randomness.fold(self._key, round, np.arange(self.workers))
        return keys.argsort()[: self.count]

    def mask(self, round: int) -> NDArray[np.bool_]:
        """For each worker, whether it takes part."""
        present = np.zeros(self.workers, bool)
        present[self.draw(round)] = True
        return present

    def probability(self, size: int) -> float:
        """The probability that `size` given workers all take part."""
        return math.perm(self.count, size) / max(math.perm(self.workers, size), 1)


class RandomGroupsNetwork(Network):
    """The participants average in random groups of `size`, and any that remain are left out.

    The groups are pairs for `topology=matching`. On the complete graph, all form one group.
    """

    def __init__(self, name: str, sampler: ParticipantSampler, size: int) -> None:
        if size > (most := math.isqrt(graphs.MOST_ENTRIES)):
            raise InputError(
                f"{size:,} workers would average in each round, and with participation "
                f"the limit is {most:,}: lower participation or workers, or use topology=matching."
            )
        self._sampler, self._size, self._groups = sampler, size, sampler.count // size
        # W is a projection that removes this many of the m − 1 directions of disagreement.
        removed = self._groups * (size - 1)
        rate = math.sqrt(1 - removed / (sampler.workers - 1))
        super().__init__(name, sampler.workers, rate, sampler.detail)

    def matrix(self, round: int) -> csr_array:
        members = self._sampler.draw(round)[: self._groups * self._size]
        return graphs.group_averages(members.reshape(-1, self._size), self.workers)


class OnePeerNetwork(Network):
    """`topology=one_peer`: in round t, i averages with i XOR 2^(t mod log₂m), if both take part."""

    def __init__(self, name: str, sampler: ParticipantSampler) -> None:
        self._sampler = sampler
        workers = sampler.workers
        self._pairings = [
            graphs.across_bit(workers, bit) for bit in range(graphs.count_bits(name, workers))
        ]
        self.period = len(self._pairings) if sampler.is_full else None
        detail = sampler.detail or f"exact average every {self.period} rounds"
        super().__init__(name, workers, self._rate(), detail)

    def matrix(self, round: int) -> csr_array:
        pairs = self._pairings[round % len(self._pairings)]
        if not self._sampler.is_full:
            pairs = pairs[self._sampler.mask(round)[pairs].all(axis=1)]
        return graphs.group_averages(pairs, self.workers)

    def _rate(self) -> float:
        # With Π the product over a period, E[ΠᵀΠ] is diagonal in the Walsh basis. A round acts
        # on the basis vectors that differ across its pairs: it damps them and spreads the rest.
        one_pair, two_pairs = self._sampler.probability(2), self._sampler.probability(4)
        energy = np.ones(self._sampler.workers)
        for pairs in self._pairings:
            touched = energy[pairs[:, 1]]
            damped = (1 - 2 * one_pair + two_pairs) * touched
            energy[pairs[:, 1]] = damped + (one_pair - two_pairs) * touched.mean()
        return float(energy[1:].max() ** (0.5 / len(self._pairings)))


class PartialStaticNetwork(Network):
    """A static graph on which a link works if both ends take part; else each keeps its weight."""

    def __init__(self, graph: StaticNetwork, sampler: ParticipantSampler) -> None:
        self._sampler = sampler
        self._whole = graph.matrix(1)
        self._rows, self._columns, self._values = graphs.entries_with_diagonal(self._whole)
        self._diagonal = np.flatnonzero(self._rows == self._columns)
        super().__init__(graph.name, graph.workers, self._rate(), sampler.detail)

    def matrix(self, round: int) -> csr_array:
        present = self._sampler.mask(round)
        values = self._values * (present[self._rows] & present[self._columns])
        values[self._diagonal] += np.bincount(self._rows, self._values - values)
        values[self._diagonal[~present]] = 1  # not a rounded sum of its weights
        kept = values.nonzero()
        lengths = np.bincount(self._rows[kept], minlength=self.workers)
        return graphs.compressed(values[kept], self._columns[kept], lengths)

    def _rate(self) -> float:
        # In E[W²], a link meets itself if 2 workers take part, and an adjacent link if 3 do.
        two, three = self._sampler.probability(2), self._sampler.probability(3)
        links, squares = graphs.laplacian(self._whole), graphs.laplacian(self._whole.power(2))
        linear = 2 * two * links - 2 * (two - three) * squares
        return spectrum.of_square(
            lambda v: v - linear @ v + three * (links @ (links @ v)), self._sampler.workers
        )


def _refuse_stray_options(config: TopologyConfig) -> None:
    for option, owner in (("path", "file"), ("format", "file"), ("degree", "random_regular")):
        if getattr(config, option) is not None and config.name != owner:
            raise InputError(
                f"topology={config.name} has no {option}: "
                f"set topology={owner}, or leave topology.{option} out."
            )


def _static_matrix(
    config: TopologyConfig, workers: int, seed: int, graph: OwnGraph | None
) -> csr_array:
    if config.name == "random_regular":
        return graphs.metropolis(graphs.random_regular(workers, config.degree, seed), workers)
    if graph is None:
        return graphs.metropolis(graphs.BY_NAME[config.name](workers), workers)
    if (count := len(graph.nodes)) != workers:
        raise InputError(
            f"{config.path or 'The networkx graph'} describes {count} workers, not {workers}: "
            f"set workers={count}, or use another graph."
        )
    return graph.matrix
