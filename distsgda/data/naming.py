"""Matching the columns of DataFrames by name."""

from typing import Any

from distsgda._torch import pytree
from distsgda.data.messages import some
from distsgda.errors import InputError


def column_names(member: Any) -> list[str] | None:
    """A DataFrame's column names, or None for anything else."""
    columns = getattr(member, "columns", None) if hasattr(member, "__array__") else None
    return None if columns is None else [str(name).strip() for name in columns]


def _are_places(names: list[str]) -> bool:
    """Whether these are the 0, 1, 2, … of a frame that was made from an array."""
    return names == list(map(str, range(len(names))))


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
            f"Their columns are {some(map(repr, names))}: name them alike in both."
        )
    chosen = set(wanted)
    if len(chosen) < len(wanted) or sum(name in chosen for name in names) > len(wanted):
        raise InputError(f"The columns of {what} cannot be matched: a name repeats. Rename one.")
    labels = list(member.columns)
    return member[[labels[places[name]] for name in wanted]]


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
