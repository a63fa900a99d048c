"""Files that lie with different processes, and the aggregates that those exchange about them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

Gather = Callable[[Any], list[Any]]
Part = TypeVar("Part")

COMMON = -1
"""In place of a worker, the key of a file that every process reads."""


@dataclass(frozen=True)
class Federation:
    """Everything that leaves a process passes through here. Without `gather`, nothing does."""

    gather: Gather | None = None

    def survey(self, parts: Mapping[int, Part], measure: Callable[[Part], Any]) -> list[Any]:
        """`measure` of every process's parts, in the order of the workers, whatever the layout."""
        values = [[key, measure(part)] for key, part in parts.items()]
        if self.gather:
            values = [pair for theirs in self.gather(values) for pair in theirs]
        # Two processes hold each worker when the shadow is a group of its own.
        by_key = {pair[0]: pair[1] for pair in values}
        return [by_key[key] for key in sorted(by_key)]
