"""Random numbers as pure functions of what they are for.

A draw depends on (seed, stream, coordinates) alone. So any process can compute any worker's
draws, in any order, and a resumed run has no generator state to restore.
"""

from enum import IntEnum, unique
from itertools import zip_longest
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike, NDArray

if TYPE_CHECKING:
    from torch import Tensor

Keys = NDArray[np.uint64]

FACTORS = tuple(map(np.uint64, (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB)))
SHIFTS = tuple(map(np.uint64, (30, 27, 31)))
"""SplitMix64's constants."""
_SHUFFLE_ROUNDS, _SHORTEST_SIDE = 8, 4
"""With fewer rounds or a smaller square, the orders of a few rows are visibly uneven."""


@unique
class Stream(IntEnum):
    """What a draw is for. The values are part of every stored run: never change one."""

    SAMPLES = 1
    NOISE = 2
    RULE_NOISE = 3
    LOSS = 4
    START = 5
    EVALUATION = 6
    SHARDS = 7
    REPLACEMENT = 8
    HOLDOUT = 9
    SYNTHETIC = 10
    GRAPH = 11
    PARTICIPATION = 12
    SEARCH = 13
    HOOKS = 14
    EPOCHS = 15
    TORCH = 16


def keys(seed: int, stream: Stream, *coordinates: ArrayLike) -> Keys:
    """One 64-bit key for each combination of the coordinates, which broadcast together."""
    return fold(np.zeros(1, np.uint64), seed, stream, *coordinates)


def fold(parent: Keys, *coordinates: ArrayLike) -> Keys:
    """Derive keys from keys, by one SplitMix64 output for each coordinate."""
    for coordinate in coordinates:
        parent = parent + (np.array(coordinate, np.uint64, ndmin=1) + np.uint64(1)) * FACTORS[0]
        parent ^= parent >> SHIFTS[0]
        parent *= FACTORS[1]
        parent ^= parent >> SHIFTS[1]
        parent *= FACTORS[2]
        parent ^= parent >> SHIFTS[2]
    return parent


def fold_on_device(keys: "Tensor", coordinates: "Tensor") -> "Tensor":
    """`fold` in torch, whose integers have a sign that its shifts would copy."""
    golden, *factors = (int(factor.view(np.int64)) for factor in FACTORS)
    bits = keys + (coordinates + 1) * golden
    for shift, factor in zip_longest(map(int, SHIFTS), factors):
        bits ^= (bits >> shift) & (2 ** (64 - shift) - 1)
        if factor:
            bits *= factor
    return bits


def uniform(source: Keys) -> NDArray[np.float64]:
    """One number strictly between 0 and 1 for each key."""
    return ((source >> np.uint64(12)).view(np.int64) + 0.5) * 2.0**-52


def integers(source: Keys, bound: ArrayLike) -> NDArray[np.int64]:
    """One integer in [0, bound) for each key."""
    scaled = (source >> np.uint64(12)).view(np.int64) * (np.asarray(bound) * 2.0**-52)
    return scaled.astype(np.int64)


def shuffled(source: Keys, places: ArrayLike, size: ArrayLike) -> NDArray[np.int64]:
    """The entries at `places` of each key's random order of range(size), without forming it.

    A Feistel network permutes a square of at least `size` cells, and is applied again to whatever
    lands beyond the size (Black and Rogaway, 2002).
    """
    arrays = np.broadcast_arrays(source, places, size)
    source, found, sizes = (array.flatten() for array in arrays)
    sides = np.maximum(np.ceil(np.sqrt(sizes)).astype(np.int64), _SHORTEST_SIDE)
    waiting = np.arange(len(found))
    while len(waiting):
        own, side = source[waiting], sides[waiting]
        left, right = np.divmod(found[waiting], side)
        for round in range(_SHUFFLE_ROUNDS):
            left += integers(fold(own, right * _SHUFFLE_ROUNDS + round), side)
            left, right = right, left - side * (left >= side)
        found[waiting] = left * side + right
        waiting = waiting[found[waiting] >= sizes[waiting]]
    return found.reshape(arrays[0].shape)


def generator(seed: int, stream: Stream, *coordinates: int) -> np.random.Generator:
    """A NumPy generator for set-up work, such as a shuffle, that is not worth vectorising."""
    return np.random.default_rng(keys(seed, stream, *coordinates))
