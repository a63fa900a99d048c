"""Users' data objects as tables, without changing them."""

from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset, TensorDataset

from distsgda import randomness
from distsgda._torch import pytree
from distsgda.data.limits import first_unusable
from distsgda.data.shards import Indices
from distsgda.data.tables import Matrix, Table, concatenate, is_sparse, table_of
from distsgda.errors import InputError
from distsgda.randomness import Stream
from distsgda.seeding import preserved_globals, run_generators, seed_globals

_FORMS = "Give a tensor or an array, a tuple or dict of them, or a map-style Dataset."


def as_table(data: Any, name: str) -> Table:
    if type(data) is TensorDataset:
        data = data.tensors
    if isinstance(data, IterableDataset) or (
        isinstance(data, Dataset) and not hasattr(data, "__len__")
    ):
        raise InputError(f"{name} is a Dataset without random access or a length. {_FORMS}")
    if is_dataset(data):
        table = Table(len(data), lambda index: _read_items(data, index, name))
    else:
        table = table_of(as_matrices(data, name)[0])
    if table.count == 0:
        raise InputError(f"{name} has no rows.")
    return table


def is_dataset(data: Any) -> bool:
    """Whether the object gives its rows one at a time, and need not hold them in memory."""
    if type(data) is TensorDataset:
        return False
    is_array = hasattr(data, "__array__") or is_sparse(data)
    is_nest = isinstance(data, tuple | list | dict | str)
    return hasattr(data, "__getitem__") and hasattr(data, "__len__") and not (is_array or is_nest)


def as_matrices(data: Any, name: str) -> tuple[Any, int]:
    """The same nest with NumPy or SciPy members, and its number of rows."""
    members, structure = pytree.tree_flatten(data)
    members = [_as_matrix(member, name) for member in members]
    if not members or any(member.ndim == 0 for member in members):
        raise InputError(f"{name} has a member without rows. {_FORMS}")
    counts = [member.shape[0] for member in members]
    if len(set(counts)) > 1:
        raise InputError(
            f"The members of {name} have {min(counts):,} and {max(counts):,} rows. "
            "Give each one entry a row."
        )
    return pytree.tree_unflatten(members, structure), counts[0]


def _as_matrix(member: Any, name: str) -> Matrix:
    if is_sparse(member):
        import scipy.sparse

        member = scipy.sparse.csr_array(member, copy=True)
        member.sum_duplicates()
        member.eliminate_zeros()
        return member
    if isinstance(member, torch.Tensor):
        if member.layout != torch.strided:
            raise InputError(f"{name} holds a sparse tensor. Give a SciPy sparse matrix instead.")
        member = (member.float() if member.dtype == torch.bfloat16 else member).numpy(force=True)
    array = member.astype(float).filled(np.nan) if np.ma.is_masked(member) else np.asarray(member)
    if array.dtype.kind not in "biuf":
        raise InputError(
            f"{name} holds a {type(member).__name__} that is not real numbers: "
            f"encode text first, as in labels == 'yes'. {_FORMS}"
        )
    return array


def _read_items(dataset: Any, index: Indices, name: str) -> Any:
    """Each item is read under a seed of its own, so random transforms agree between processes."""
    wanted = index if len(index) else np.zeros(1, np.int64)
    seeds = randomness.integers(randomness.keys(0, Stream.SYNTHETIC, wanted), 2**32)
    items = []
    with preserved_globals(), run_generators():
        for row, seed in zip(wanted.tolist(), seeds.tolist(), strict=True):
            seed_globals(seed)
            items.append(
                pytree.tree_map(lambda part: _as_matrix(part, name)[None].copy(), dataset[row])
            )
    try:
        return pytree.tree_map(lambda member: member[: len(index)], concatenate(items))
    except ValueError:
        raise InputError(f"The items of {name} differ in shape. Pad them to one shape.") from None


def features_and_labels(nest: Any) -> tuple[Matrix | None, Matrix | None]:
    """The feature matrix of a bare matrix or a pair, and the pair's labels, where they exist."""
    labels: Matrix
    features, labels = nest if isinstance(nest, tuple | list) and len(nest) == 2 else (nest, None)
    one_a_row = isinstance(labels, np.ndarray) and labels.shape[1:] in ((), (1,))
    return (
        features if getattr(features, "ndim", 0) == 2 else None,
        labels.ravel() if one_a_row else None,
    )


def with_label_type(pairs: Table, labels: Matrix, dtype: np.dtype[Any]) -> Table:
    """The pairs with their `labels` in this type, as 1 for True, unless that would change one."""
    with np.errstate(invalid="ignore"):
        if labels.dtype == dtype or (labels.astype(dtype) != labels).any():
            return pairs

    def retyped(pair: Any) -> Any:
        members, structure = pytree.tree_flatten(pair)
        return pytree.tree_unflatten([*members[:-1], members[-1].astype(dtype)], structure)

    return pairs.map(retyped)


def check_finite(nest: Any, name: str, dtype: str, first_row: int = 0) -> None:
    for member in pytree.tree_leaves(nest):
        if cell := first_unusable(member, dtype):
            raise InputError(
                f"Row {first_row + cell[0]} of {name} has a value that is NaN, infinite or too "
                f"large for {dtype}. Mend or remove the row."
            )


def cast(member: Matrix, dtype: str) -> Matrix:
    """Floats take the run's dtype, and integers stay."""
    return member.astype(dtype, copy=False) if member.dtype.kind == "f" else member
