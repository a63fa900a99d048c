"""Reading the items of a map-style `Dataset` under seeds, and noticing whether they are random."""

import gc
import zlib
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset

from distsgda import randomness, seeding
from distsgda._torch import pytree
from distsgda.data.python_objects import FORMS, as_matrix, cast, check_finite
from distsgda.data.rows import Indices, Matrix, Table
from distsgda.errors import InputError, raise_if_out_of_memory
from distsgda.randomness import Stream

UNREPEATABLE = (
    "so it would pass for instability. Draw from the global generators of torch, NumPy or Python, "
    "keep no counter, and change no stored tensor in place."
)
_MOST_OBJECTS, _LONGEST_CONTAINER = 10_000, 200
_ENTRY_POINTS = ("__getitem__", "__call__", "forward")


class DatasetReader:
    """Reads a Dataset's items. What a transform draws follows from the item's seed alone."""

    def __init__(self, dataset: Any, name: str, dtype: str) -> None:
        """`name` is what errors call the Dataset."""
        if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
            raise InputError(f"{name} is a Dataset without random access or a length. {FORMS}")
        if len(dataset) == 0:
            raise InputError(f"{name} has no rows.")
        self.dataset, self.name, self.dtype, self.count = dataset, name, dtype, len(dataset)
        self.is_random = False
        """Whether any item so far has used a generator, even if that left the item as it was."""
        self.is_streamed = False
        """Whether the items are too many to hold."""
        self._generators = _generators_within(dataset)
        with self._own_draws(), self._following():
            seeding.seed_globals(0)
            first, self._structure = pytree.tree_flatten(self._get(0))
        if not first:
            raise InputError(f"The items of {name} are empty. {FORMS}")
        self._first = [as_matrix(member, name)[None].copy() for member in first]
        self.size: int = self.count * sum(cast(member, dtype).nbytes for member in self._first)
        """In bytes and in the run's dtype, judged by the first item."""

    @property
    def table(self) -> Table:
        """The items as rows."""
        return Table(self.count, self.take, self.take_anew)

    def take(self, index: Indices) -> Any:
        """The items under one fixed seed each, which is the same in every run and process."""
        items = self._unseeded(index) if len(index) and not self.is_random else None
        if items is None:
            keys = randomness.keys(0, Stream.SYNTHETIC, index)
            items = self._seeded(index, randomness.integers(keys, 2**32))
        found, earlier = np.array([*map(checksum, items)]), self._checksums[index]
        if len(changed := index[(earlier != 0) & (earlier != found)]):
            raise InputError(
                f"Item {changed[0]} of {self.name} differs between two reads under one seed, "
                + UNREPEATABLE
            )
        self._checksums[index] = found
        return self._joined(items, index)

    def take_anew(self, index: Indices, seeds: Indices) -> Any:
        """The items under these seeds."""
        return self._joined(self._seeded(index, seeds), index)

    def try_out(self, count: int) -> None:
        """Read so many items twice, which refuses those that no seed can repeat."""
        spread = np.unique(np.linspace(0, self.count - 1, count).astype(np.int64))
        for row in spread[:, None]:
            self.take(row)
            # A transform within `fork_rng` leaves no trace in the generators.
            if not self.is_random and checksum(*self._seeded(row, row + 1)) != self._checksums[row]:
                self._note_randomness()
                self.take(row)
            self.take(row)

    @cached_property
    def _checksums(self) -> Indices:
        """Of each item when `take` last read it, or 0."""
        return np.zeros(self.count, np.int64)

    def _note_randomness(self) -> None:
        self.is_random = True
        self._checksums[:] = 0  # The items are read with one thread from now on.

    def _unseeded(self, index: Indices) -> list[list[Matrix]] | None:
        """The items, if none of them draws. Seeding each would take longer than reading most."""
        with self._own_draws():
            seeding.seed_globals(0)
            before = seeding.global_state()
            with self._following():
                items = [*map(self._item, index.tolist())]
            if seeding.global_state() == before:
                return items
        self._note_randomness()
        return None

    def _seeded(self, index: Indices, seeds: Indices) -> list[list[Matrix]]:
        items = []
        with self._own_draws() if len(index) else nullcontext():
            for row, seed in zip(index.tolist(), seeds.tolist(), strict=True):
                seeding.seed_globals(seed)
                # Under one seed, NumPy's `randint` would give the numbers that torch's gives.
                np.random.seed((seed + 1) % 2**32)
                with self._following():
                    items.append(self._item(row))
        return items

    @contextmanager
    def _own_draws(self) -> Iterator[None]:
        """The context of the Dataset's code, which leaves the generators as the loss had them."""
        threads = torch.get_num_threads()
        # As many as a reading process has, since other counts round differently.
        alone = threads > 1 and (self.is_random or self.is_streamed)
        with seeding.preserved_globals(), seeding.run_generators(), torch.inference_mode(False):
            if alone:
                torch.set_num_threads(1)
            try:
                yield
            finally:
                if alone:
                    torch.set_num_threads(threads)

    def _following(self) -> AbstractContextManager[None]:
        return seeding.following_torch(self._generators) if self._generators else nullcontext()

    def _get(self, row: int) -> Any:
        try:
            return self.dataset[row]
        except Exception as error:
            raise_if_out_of_memory(error)
            raise InputError(
                f"Item {row} of {self.name} cannot be read: {type(error).__name__}: {error}"
            ) from error

    def _item(self, row: int) -> list[Matrix]:
        item = self._get(row)
        try:
            members = self._structure.flatten_up_to(item)
        except ValueError:
            members = []
        # A copy, since a Dataset may fill one buffer again and again.
        members = [as_matrix(member, self.name)[None].copy() for member in members]
        if [member.shape for member in members] != [member.shape for member in self._first]:
            raise InputError(
                f"The items 0 and {row} of {self.name} differ in shape. Pad them to one shape."
            )
        for member, first in zip(members, self._first, strict=True):
            is_wider = member.dtype != first.dtype and first.dtype.kind != "f"
            if is_wider and (member != member.astype(first.dtype)).any():
                raise InputError(
                    f"Item {row} of {self.name} holds {member.dtype} where item 0 holds "
                    f"{first.dtype}. Give all items one type."
                )
        return members

    def _joined(self, items: list[list[Matrix]], index: Indices) -> Any:
        blank = [member[:0] for member in self._first]
        members = [np.concatenate(parts) for parts in zip(blank, *items, strict=True)]
        check_finite(members, self.name, self.dtype, index)
        return pytree.tree_unflatten(members, self._structure)


def checksum(members: Iterable[Matrix]) -> int:
    """A number above 0 that follows from the content of one item's arrays."""
    total = 0
    for member in members:
        total = zlib.crc32(member, total)
    return total + 1


def _generators_within(dataset: Any) -> list[seeding.Generator]:
    """The generators that a Dataset and its transforms hold, or that their code names."""
    found, waiting = {id(dataset): dataset}, deque([dataset])
    while waiting and len(found) < _MOST_OBJECTS:
        for each in _reached_from(waiting.popleft()):
            if id(each) not in found and not isinstance(each, str | int | float | type):
                found[id(each)] = each
                waiting.append(each)
    held = [each for each in seeding.GLOBAL[1:] if id(each) in found]
    return [*seeding.private_generators(found.values()), *held]


def _reached_from(value: Any) -> Iterable[Any]:
    if isinstance(value, ModuleType | torch.Tensor | np.ndarray | seeding.Generator):
        return ()
    if isinstance(value, FunctionType):
        named = map(value.__globals__.get, value.__code__.co_names)
        return [*named, value.__closure__, value.__defaults__, value.__kwdefaults__]
    if isinstance(value, list | tuple | dict | set):
        members = value.values() if isinstance(value, dict) else value
        # A set has no fixed order, and a long container holds the data itself.
        return () if isinstance(value, set) or len(value) > _LONGEST_CONTAINER else members
    methods = [getattr(type(value), name, None) for name in _ENTRY_POINTS]
    return [*gc.get_referents(value), *methods]
