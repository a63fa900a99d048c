"""A table in consecutive pieces, for passes over all of its rows."""

from collections.abc import Iterator

import torch

from distsgda import trees
from distsgda.data.rows import PADDED_ENTRIES, Batch, Rows, take


def blocks(table: Rows, size: int) -> Iterator[Batch]:
    """Dense pieces are views, since copying a large test set would cost more than scoring it."""
    is_sparse, ragged = table.slots > 0, table.most_padded is not None
    if is_sparse and not ragged:
        size = min(size, max(1, PADDED_ENTRIES // table.slots))
    for first in range(0, table.count, size):
        span = slice(first, min(first + size, table.count))
        if is_sparse:
            yield take(table.columns, torch.arange(span.start, span.stop), ragged)
        else:
            yield trees.map(lambda column, span=span: column[span], table.columns)
