"""Computing λ = ‖W − 11ᵀ/m‖₂, the most that mixing leaves of a vector whose entries sum to 0."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from distsgda import randomness
from distsgda.errors import InputError

Vectors = NDArray[np.float64]
Operator = Callable[[Vectors], Vectors]

RESOLUTION = 1e-12
"""A λ this close to 0 or 1 is taken for it."""
_DENSE_UP_TO = 256
_RESIDUAL = 1e-11


def of_square(square: Operator, workers: int) -> float:
    """λ, given the product with W² or with its expectation."""

    def centred(vectors: Vectors) -> Vectors:
        return _centre(square(vectors))

    if workers <= _DENSE_UP_TO:
        # Centring on both sides keeps rounding along 1 out of a λ² near 0.
        dense = _centre(centred(_centre(np.eye(workers))).T)
        largest = np.linalg.eigvalsh(dense)[-1]
    else:
        largest = _lanczos(centred, workers)
    spectral = math.sqrt(max(largest, 0.0))
    return spectral if spectral >= RESOLUTION else 0.0


def _centre(vectors: Vectors) -> Vectors:
    return vectors - vectors.sum(axis=0) / len(vectors)


def _lanczos(operator: Operator, size: int) -> float:
    """The largest eigenvalue, by the three-term recurrence.

    Restarts, as in SciPy's `eigsh`, stall on the close eigenvalues of a long ring. Without them
    the basis loses orthogonality, which repeats converged eigenvalues but does not move them.
    """
    from scipy.linalg import eigh_tridiagonal

    keys = randomness.keys(0, randomness.Stream.GRAPH, np.arange(size))
    following, current = _centre(randomness.uniform(keys)), np.zeros(size)
    norm = math.sqrt(_dot(following, following))
    diagonal: list[float] = []
    norms: list[float] = []
    next_check = 1
    for step in range(1, 20 * size):
        previous, current = current, following / norm
        following = operator(current) - norm * previous
        diagonal.append(_dot(following, current))
        following -= diagonal[-1] * current
        norm = math.sqrt(_dot(following, following))
        if step >= next_check or norm < _RESIDUAL:
            (value,), vector = eigh_tridiagonal(
                diagonal, norms, select="i", select_range=(step - 1, step - 1)
            )
            if norm * abs(vector[-1, 0]) <= _RESIDUAL * value + RESOLUTION**2:
                return float(value)
            next_check = step + 1 + step // 8
        norms.append(norm)
    raise InputError("W mixes too slowly for its λ to be found: strengthen its weakest links.")


def _dot(these: Vectors, those: Vectors) -> float:
    # BLAS would round differently for each thread count.
    return float(np.einsum("i,i", these, those))
