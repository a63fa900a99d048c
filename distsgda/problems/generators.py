"""Random generators that users' code keeps for itself.

One generator would serve all replicas in turn, and so give twins different noise. For the length
of a call it is therefore seeded from torch's global generator, which twins share.
"""

import random
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from distsgda.seeding import GLOBAL

Generator = torch.Generator | np.random.Generator | np.random.RandomState | random.Random


def private_generators(objects: Iterable[Any]) -> list[Generator]:
    return [
        value
        for value in objects
        if isinstance(value, Generator)
        and not isinstance(value, random.SystemRandom)
        and not any(value is shared for shared in GLOBAL)
    ]


@contextmanager
def following_torch(generators: Sequence[Generator]) -> Iterator[None]:
    """A draw from one of them moves torch's generator on. They end as they began."""
    earlier = [_state(generator) for generator in generators]
    seed = zlib.crc32(torch.get_rng_state().numpy().data)
    for place, generator in enumerate(generators):
        _seed(generator, (seed + place) % 2**32)
    seeded = [_mark(generator) for generator in generators]
    try:
        yield
        if seeded != [_mark(generator) for generator in generators]:
            torch.rand(())
    finally:
        for generator, state in zip(generators, earlier, strict=True):
            _restore(generator, state)


def _state(generator: Generator) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def _mark(generator: Generator) -> Any:
    """The state in a form that can be compared."""

    def plain(value: Any) -> Any:
        if isinstance(value, dict | tuple):
            return [*map(plain, value.values() if isinstance(value, dict) else value)]
        return np.asarray(value).tobytes() if hasattr(value, "shape") else value

    return plain(_state(generator))


def _restore(generator: Generator, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def _seed(generator: Generator, seed: int) -> None:
    if isinstance(generator, np.random.Generator):
        _restore(generator, type(generator.bit_generator)(seed).state)
    elif isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    else:
        generator.seed(seed)
