"""Sparse mixing matrices from links and groups. SciPy loads only when one is asked for."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from distsgda.topology.graphs import Links

if TYPE_CHECKING:
    from scipy.sparse import csr_array

Indices = NDArray[np.int64]
Values = NDArray[np.float64]

MOST_ENTRIES = 2**27
"""Of a matrix W that is stored whole."""


def metropolis(links: Links, workers: int) -> csr_array:
    """Each link weighs 1/(1 + the larger degree of its ends), and each worker keeps the rest."""
    loops = np.arange(workers).repeat(2).reshape(-1, 2)
    entries = np.concatenate([links, links[:, ::-1], loops])
    rows, columns = np.divmod(np.unique(entries[:, 0] * workers + entries[:, 1]), workers)
    lengths = np.bincount(rows)
    values = 1 / np.maximum(lengths[rows], lengths[columns])
    # Summing what each link falls short by keeps a regular graph's weights all equal.
    values[rows == columns] += np.bincount(rows, 1 / lengths[rows] - values)
    return compressed(values, columns, lengths)


def group_averages(groups: Indices, workers: int) -> csr_array:
    """The workers in each row of `groups` take their average, and the others keep their models."""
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
    """Of the graph with these link weights. The diagonal of `matrix` cancels."""
    from scipy.sparse import diags_array

    return diags_array(matrix.sum(axis=1), format="csr") - matrix
