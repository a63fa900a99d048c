"""Reading users' tensors, arrays and DataFrames as tables, without changing them."""

from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, TensorDataset

from distsgda._torch import pytree
from distsgda.data.checks import first_few, first_unusable
from distsgda.data.rows import Indices, Matrix, Table, is_sparse, table_of
from distsgda.errors import InputError

FORMS = "Give a tensor or an array, a tuple or dict of them, or a map-style Dataset."


def as_table(data: Any, name: str) -> Table:
    """A data object other than a Dataset as a `Table`. `name` is what errors call it."""
    table = table_of(as_matrices(data.tensors if type(data) is TensorDataset else data, name)[0])
    if table.count == 0:
        raise InputError(f"{name} has no rows.")
    return table


class ColumnOrder:
    """Puts the DataFrames of several data objects into the column order of the first."""

    def __init__(self) -> None:
        self.names: dict[int, list[str]] = {}
        """By the member's place in its data object."""

    def arrange(self, data: Any, what: str) -> Any:
        """The same data object, with its DataFrames' columns matched to the earlier ones."""
        members, structure = pytree.tree_flatten(data)
        if not any(map(column_names, members)):
            return data
        for place, member in enumerate(members):
            names = column_names(member)
            # A column of labels means the same under any name.
            if names and (place == 0 or len(names) > 1):
                members[place] = in_order(member, self.names.setdefault(place, names), what)
        return pytree.tree_unflatten(members, structure)


def is_dataset(data: Any) -> bool:
    """Whether the object gives its rows one at a time, and need not hold them in memory."""
    if type(data) is TensorDataset:
        return False
    if isinstance(data, Dataset):
        return True
    is_array = hasattr(data, "__array__") or is_sparse(data)
    is_nest = isinstance(data, tuple | list | dict | str)
    return hasattr(data, "__getitem__") and hasattr(data, "__len__") and not (is_array or is_nest)


def as_matrices(data: Any, name: str) -> tuple[Any, int]:
    """The same nest with NumPy or SciPy members, and its number of rows."""
    members, structure = pytree.tree_flatten(data)
    members = [as_matrix(member, name) for member in members]
    if not members or any(member.ndim == 0 for member in members):
        raise InputError(f"{name} has a member without rows. {FORMS}")
    counts = [member.shape[0] for member in members]
    if len(set(counts)) > 1:
        raise InputError(
            f"The members of {name} have {min(counts):,} and {max(counts):,} rows. "
            "Give each one entry a row."
        )
    return pytree.tree_unflatten(members, structure), counts[0]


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


def check_finite(nest: Any, name: str, dtype: str, rows: Indices | None = None) -> None:
    """Refuse rows with a value that is NaN, infinite or too large for `dtype`.

    `rows` has their numbers, if these do not count from 0.
    """
    for member in pytree.tree_leaves(nest):
        if cell := first_unusable(member, dtype):
            row = cell[0] if rows is None else rows[cell[0]]
            raise InputError(
                f"Row {row} of {name} has a value that is NaN, infinite or too "
                f"large for {dtype}. Mend or remove the row."
            )


def cast(member: Matrix, dtype: str) -> Matrix:
    """The matrix in the run's dtype if it holds floats. Integers stay."""
    return member.astype(dtype, copy=False) if member.dtype.kind == "f" else member


def column_names(member: Any) -> list[str] | None:
    """A DataFrame's column names, or None for anything else."""
    columns = getattr(member, "columns", None) if hasattr(member, "__array__") else None
    return None if columns is None else [str(name).strip() for name in columns]


def in_order(member: Any, wanted: list[str] | None, what: str) -> Any:
    """The columns of a DataFrame that `wanted` names. Without names, columns keep their places."""
    names = column_names(member)
    if not wanted or names is None or names == wanted:
        return member
    places = {name: place for place, name in enumerate(names)}
    if missing := [name for name in wanted if name not in places]:
        if _are_places(names) or _are_places(wanted):
            return member
        raise InputError(
            f"The rows of {what} lack the column {missing[0]!r}, which the training rows have. "
            f"Their columns are {first_few(map(repr, names))}: name them alike in both."
        )
    chosen = set(wanted)
    if len(chosen) < len(wanted) or sum(name in chosen for name in names) > len(wanted):
        raise InputError(f"The columns of {what} cannot be matched: a name repeats. Rename one.")
    labels = list(member.columns)
    return member[[labels[places[name]] for name in wanted]]


def as_matrix(member: Any, name: str) -> Matrix:
    """One member of a data object, as a NumPy array or a SciPy matrix."""
    if is_sparse(member):
        import scipy.sparse

        member = scipy.sparse.csr_array(member, copy=True)
        member.sum_duplicates()
        member.eliminate_zeros()
        return member
    if isinstance(member, torch.utils.data.DataLoader):
        raise InputError(
            f"{name} is a DataLoader, and workers draw their own batches: give its .dataset."
        )
    if isinstance(member, torch.Tensor):
        if member.layout != torch.strided:
            raise InputError(f"{name} holds a sparse tensor. Give a SciPy sparse matrix instead.")
        member = (member.float() if member.dtype == torch.bfloat16 else member).numpy(force=True)
    array = member.astype(float).filled(np.nan) if np.ma.is_masked(member) else np.asarray(member)
    if array.dtype.kind not in "biuf":
        raise InputError(
            f"{name} holds a {type(member).__name__} that is not real numbers: "
            f"encode text first, as in labels == 'yes'. {FORMS}"
        )
    return array


def _are_places(names: list[str]) -> bool:
    """Whether these are the 0, 1, 2, … of a frame that was made from an array."""
    return names == list(map(str, range(len(names))))
