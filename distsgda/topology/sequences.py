"""Networks whose matrix changes from round to round.

Rounds draw independently, so E‖Wv‖² = vᵀE[W²]v gives each one's mixing rate exactly, whatever
the seed. `docs/topologies.md` lists the formulas.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from distsgda import randomness
from distsgda.errors import InputError
from distsgda.topology import graphs, spectrum, weights
from distsgda.topology.network import Network, Static

if TYPE_CHECKING:
    from scipy.sparse import csr_array


class Attendance:
    """Which workers take part in each round's mixing: the same number, drawn anew."""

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
        present = np.zeros(self.workers, bool)
        present[self.draw(round)] = True
        return present

    def chance(self, size: int) -> float:
        """The probability that `size` given workers all take part."""
        return math.perm(self.count, size) / max(math.perm(self.workers, size), 1)


class Gathering(Network):
    """The complete graph, on which the participants average among themselves."""

    def __init__(self, name: str, attendance: Attendance) -> None:
        if attendance.count > (most := math.isqrt(weights.MOST_ENTRIES)):
            raise InputError(
                f"{attendance.count:,} workers would average in each round, and with participation "
                f"the limit is {most:,}: lower participation or workers, or use topology=matching."
            )
        rate = _exchangeable_rate(attendance.workers, removed=attendance.count - 1)
        super().__init__(name, attendance.workers, rate, attendance.detail)
        self._attendance = attendance

    def matrix(self, round: int) -> csr_array:
        return weights.group_averages(self._attendance.draw(round)[None], self.workers)


class Matchings(Network):
    """The participants pair up at random. Of an odd number, one sits out."""

    def __init__(self, name: str, attendance: Attendance) -> None:
        self._pairs = attendance.count // 2
        rate = _exchangeable_rate(attendance.workers, removed=self._pairs)
        super().__init__(name, attendance.workers, rate, attendance.detail)
        self._attendance = attendance

    def matrix(self, round: int) -> csr_array:
        pairs = self._attendance.draw(round)[: 2 * self._pairs].reshape(-1, 2)
        return weights.group_averages(pairs, self.workers)


class OnePeer(Network):
    """In round t, worker i averages with i XOR 2^(t mod log₂m), if both take part."""

    def __init__(self, name: str, attendance: Attendance) -> None:
        self._attendance = attendance
        workers = attendance.workers
        self._pairings = [
            graphs.across_bit(workers, bit) for bit in range(graphs.count_bits(name, workers))
        ]
        self.period = len(self._pairings) if attendance.is_full else None
        detail = attendance.detail or f"exact average every {self.period} rounds"
        super().__init__(name, workers, self._rate(), detail)

    def matrix(self, round: int) -> csr_array:
        pairs = self._pairings[round % len(self._pairings)]
        if not self._attendance.is_full:
            pairs = pairs[self._attendance.mask(round)[pairs].all(axis=1)]
        return weights.group_averages(pairs, self.workers)

    def _rate(self) -> float:
        # With Π the product over a period, E[ΠᵀΠ] is diagonal in the Walsh basis. A round acts
        # on the basis vectors that differ across its pairs: it damps them and spreads the rest.
        one_pair, two_pairs = self._attendance.chance(2), self._attendance.chance(4)
        energy = np.ones(self._attendance.workers)
        for pairs in self._pairings:
            touched = energy[pairs[:, 1]]
            damped = (1 - 2 * one_pair + two_pairs) * touched
            energy[pairs[:, 1]] = damped + (one_pair - two_pairs) * touched.mean()
        return float(energy[1:].max() ** (0.5 / len(self._pairings)))


class Thinned(Network):
    """A static graph on which a link works if both ends take part; else each keeps its weight."""

    def __init__(self, graph: Static, attendance: Attendance) -> None:
        self._attendance = attendance
        self._whole = graph.matrix(1)
        self._rows, self._columns, self._values = weights.entries_with_diagonal(self._whole)
        self._diagonal = np.flatnonzero(self._rows == self._columns)
        super().__init__(graph.name, graph.workers, self._rate(), attendance.detail)

    def matrix(self, round: int) -> csr_array:
        present = self._attendance.mask(round)
        values = self._values * (present[self._rows] & present[self._columns])
        values[self._diagonal] += np.bincount(self._rows, self._values - values)
        values[self._diagonal[~present]] = 1  # not a rounded sum of its weights
        kept = values.nonzero()
        lengths = np.bincount(self._rows[kept], minlength=self.workers)
        return weights.compressed(values[kept], self._columns[kept], lengths)

    def _rate(self) -> float:
        # In E[W²], a link meets itself if 2 workers take part, and an adjacent link if 3 do.
        two, three = self._attendance.chance(2), self._attendance.chance(3)
        links, squares = weights.laplacian(self._whole), weights.laplacian(self._whole.power(2))
        linear = 2 * two * links - 2 * (two - three) * squares
        return spectrum.of_square(
            lambda v: v - linear @ v + three * (links @ (links @ v)), self._attendance.workers
        )


def _exchangeable_rate(workers: int, removed: int) -> float:
    """The rate of a projection that removes that many of the m − 1 directions of disagreement."""
    return math.sqrt(1 - removed / (workers - 1))
