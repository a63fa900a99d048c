"""The generators of torch, NumPy and Python that users' code draws from: seeded, and restored.

A run that has the process to itself seeds the global ones, and restores them at its end. Beside
other threads it leaves them alone, and users' code draws the same numbers from the run's own.
"""

import os
import random
import threading
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch

from distsgda import _torch
from distsgda._torch import pytree
from distsgda.per_thread import Overrides

Generator = torch.Generator | np.random.Generator | np.random.RandomState | random.Random
Generators = tuple[torch.Generator, np.random.RandomState, random.Random]
GLOBAL: Generators = (torch.default_generator, np.random.rand.__self__, random.random.__self__)  # type: ignore[attr-defined]
NEVER_DRAW = ("distsgda", "tensorboard", "rich", "tqdm", "ipykernel", "IPython")
"""Packages whose threads only run traced steps, write logs, show progress or serve a notebook."""


class _OwnGenerators(_torch.DispatchMode):
    """Generators that take the place of the global ones in one thread."""

    def __init__(self) -> None:
        super().__init__()
        self.generators: Generators = torch.Generator(), np.random.RandomState(), random.Random()
        self.gpu_draws, self.is_applied = 0, False
        own = self.generators[0]
        # Activation checkpointing and fork_rng rewind the generator through these.
        of_torch: dict[str, Any] = {
            "get_rng_state": own.get_state,
            "set_rng_state": own.set_state,
            "manual_seed": own.manual_seed,
            "initial_seed": own.initial_seed,
        }
        self.overrides = [Overrides(module, of_torch) for module in (torch, torch.random)]
        for module, shared, ours in zip(
            (np.random, random), GLOBAL[1:], self.generators[1:], strict=True
        ):
            names = [name for name in module.__all__ if callable(getattr(shared, name, None))]
            self.overrides.append(Overrides(module, {name: getattr(ours, name) for name in names}))

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Within it, this thread draws from these generators."""
        with ExitStack() as stack:
            for each in self.overrides:
                stack.enter_context(each.applied())
            stack.enter_context(self)
            self.is_applied = True
            stack.callback(setattr, self, "is_applied", False)
            yield

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded not in function.tags:
            return function(*args, **kwargs)
        given = pytree.tree_leaves((args, kwargs))
        devices = [getattr(value, "device", value) for value in given]
        if any(isinstance(device, torch.device) and device.type == "cuda" for device in devices):
            # Dropout on a GPU takes no generator, so the GPU's global one has to serve.
            earlier = _comparable(get_states(_gpu_generators()))
            result = function(*args, **kwargs)
            self.gpu_draws += _comparable(get_states(_gpu_generators())) != earlier
            return result
        overload = _torch.overload_with_generator(function)
        if overload is None:
            with self:  # In inference mode, dropout arrives before it is split into its parts.
                result = _torch.call_in_parts(function, args, kwargs)
            return function(*args, **kwargs) if result is NotImplemented else result
        if any(isinstance(value, torch.Generator) for value in given):
            return function(*args, **kwargs)
        return overload(*args, **kwargs | {"generator": self.generators[0]})


class _ThisThread(threading.local):
    """The generators of the run in the current thread."""

    own: _OwnGenerators | None = None
    """None while it uses the global ones."""


_this = _ThisThread()
_one_run = threading.RLock()
os.register_at_fork(after_in_child=lambda: globals().update(_one_run=threading.RLock()))


def other_threads() -> list[str]:
    """The names of the threads that might use the global generators too."""

    def is_known(thread: threading.Thread) -> bool:
        scope = getattr(getattr(thread, "_target", None), "__globals__", {})
        origins = thread.name, type(thread).__module__, scope.get("__package__") or ""
        return any(origin.partition(".")[0] in NEVER_DRAW for origin in origins)

    current = threading.current_thread()
    return [each.name for each in threading.enumerate() if not (each is current or is_known(each))]


def seed_globals(seed: int) -> None:
    """Seed the generators that users' code draws from within `run_generators`."""
    for_torch, for_numpy, for_python = _this.own.generators if _this.own else GLOBAL
    for_torch.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)
    for_numpy.seed(seed % 2**32)
    for_python.seed(seed)


def torch_generator() -> torch.Generator:
    """The generator that torch's random functions use on a CPU within `run_generators`."""
    return (_this.own.generators if _this.own else GLOBAL)[0]


@contextmanager
def run_generators() -> Iterator[None]:
    """The context for users' code, in which it draws from what `seed_globals` has seeded."""
    if _this.own is None or _this.own.is_applied:
        yield
    else:
        with _this.own.applied():
            yield


def global_state() -> tuple[object, ...]:
    """A value that changes whenever users' code draws from one of the run's generators."""
    if own := _this.own:
        return *_comparable(get_states(own.generators)), own.gpu_draws
    return _comparable(get_states([*GLOBAL, *_gpu_generators()]))


def is_isolated() -> bool:
    """Whether the run has generators of its own."""
    return _this.own is not None


def is_exposed() -> bool:
    """Whether another thread could change the numbers that the run draws."""
    return bool(other_threads()) and (_this.own is None or _this.own.gpu_draws > 0)


def use_global_generators() -> None:
    """End the run's isolation, for code that holds a global generator itself."""
    _this.own = None


@contextmanager
def preserved_globals() -> Iterator[None]:
    """The context of a run, which leaves the global generators as it found them.

    Runs in several threads take turns, since torch's tracer and settings are process-wide too.
    """
    with _one_run:
        of_gpu = torch.cuda.default_generators  # Of every GPU, since the run may pick another.
        states, gpu_states = get_states(GLOBAL), get_states(of_gpu)
        outer = _this.own
        _this.own = _OwnGenerators() if outer or other_threads() else None
        try:
            yield
        finally:
            if _this.own is None:  # Or it would make other threads repeat their draws.
                set_states(GLOBAL, states)
            set_states(of_gpu, gpu_states)
            _this.own = outer


def private_generators(objects: Iterable[Any]) -> list[Generator]:
    """The generators among the objects that users' code keeps for itself, and that take a seed."""
    return [
        value
        for value in objects
        if isinstance(value, Generator)
        and not isinstance(value, random.SystemRandom)
        and not any(value is shared for shared in GLOBAL)
    ]


@contextmanager
def following_torch(generators: Sequence[Generator]) -> Iterator[None]:
    """Seed private generators from torch's global one, which a draw from them then moves on.

    Otherwise one generator would serve all replicas in turn, and give twins different noise.
    """
    earlier = get_states(generators)
    seed = zlib.crc32(torch.get_rng_state().numpy().data)
    for place, generator in enumerate(generators):
        _seed(generator, (seed + place) % 2**32)
    seeded = _comparable(get_states(generators))
    try:
        yield
        if seeded != _comparable(get_states(generators)):
            torch.rand((), generator=torch_generator())  # Named, so that no key replaces it.
    finally:
        set_states(generators, earlier)


def get_states(generators: Iterable[Generator]) -> list[Any]:
    """A copy of each generator's state."""

    def get(each: Generator) -> Any:
        if isinstance(each, np.random.Generator):
            return each.bit_generator.state
        return each.getstate() if isinstance(each, random.Random) else each.get_state()

    return [*map(get, generators)]


def set_states(generators: Iterable[Generator], states: Iterable[Any]) -> None:
    """Put the generators back into the states that `get_states` gave."""
    for generator, state in zip(generators, states, strict=True):
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = state
        elif isinstance(generator, random.Random):
            generator.setstate(state)
        else:
            generator.set_state(state)


def _comparable(state: Any) -> Any:
    """States hold arrays and tensors, which `==` would compare entry by entry."""
    if isinstance(state, tuple) and isinstance(state[0], int):  # Python's, of 625 numbers.
        return state
    if isinstance(state, dict | tuple | list):
        return tuple(map(_comparable, state.values() if isinstance(state, dict) else state))
    return np.asarray(state).tobytes() if hasattr(state, "shape") else state


def _gpu_generators() -> list[torch.Generator]:
    """The current GPU's global generator, if CUDA is in use."""
    cuda = torch.cuda
    return [cuda.default_generators[cuda.current_device()]] if cuda.is_initialized() else []


def _seed(generator: Generator, seed: int) -> None:
    if isinstance(generator, np.random.Generator):
        set_states([generator], [type(generator.bit_generator)(seed).state])
    elif isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    else:
        generator.seed(seed)
