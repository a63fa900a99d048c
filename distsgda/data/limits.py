"""What is refused for its size: more bytes than memory holds, and numbers beyond the dtype."""

import numpy as np
import psutil

from distsgda.config import Config
from distsgda.config.schema import DataConfig
from distsgda.data.tables import Matrix, is_sparse
from distsgda.errors import InputError


def require_memory(data: DataConfig, needed: float, what: str, remedy: str) -> None:
    limit = psutil.virtual_memory().available if data.max_gb is None else data.max_gb * 1e9
    if needed > limit:
        bound = "is free" if data.max_gb is None else "is allowed by data.max_gb"
        raise InputError(
            f"{what} needs about {needed / 1e9:,.3g} GB of memory, and {limit / 1e9:,.3g} GB "
            f"{bound}. {remedy}, or set data.max_gb higher to try anyway."
        )


def require_features(config: Config, width: int, filled: int) -> None:
    """Refuse sparse features that are too many, or that are to be `filled` in as so many cells."""
    # Even with sparse rows, a model and its gradient have one number a feature.
    needed = np.dtype(config.dtype).itemsize * max(8 * width, 2 * filled)
    remedy = "Set data.sparse=true" if filled > 4 * width else "Number the features without gaps"
    require_memory(config.data, needed, f"Holding {width:,} features a row", remedy)


def first_unusable(matrix: Matrix, dtype: str) -> tuple[int, int] | None:
    """The row and column of the first value that is missing, infinite or too large to square."""
    values = matrix.data if is_sparse(matrix) else matrix
    if values.dtype.kind != "f" or values.size == 0:
        return None
    limit = np.float64(min(float(np.finfo(dtype).max), 1e150))
    if -limit <= values.min() and values.max() <= limit:
        return None
    place = int(np.argmin(np.abs(values) <= limit))
    if is_sparse(matrix):
        return int(np.searchsorted(matrix.indptr, place, "right")) - 1, int(matrix.indices[place])
    return divmod(place, values.size // len(values))
