"""Setting Hydra's global state and `sys.path` for one call, and restoring them after it."""

import copy
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.singleton import Singleton
from hydra.core.utils import JobRuntime, setup_globals
from hydra.version import VersionBase
from omegaconf.basecontainer import BaseContainer

_HYDRA_LOCK = threading.RLock()
_calls: list[object] = []
"""The calls that are under way, which may be nested or on several threads."""
_added: list[str] = []
"""What they have added to `sys.path`."""


@contextmanager
def own_hydra() -> Iterator[None]:
    """A Hydra for this block alone, since the caller may be a Hydra application itself.

    The caller's stored configs, plugins and resolvers stay in sight.
    """
    instances: dict[type, Any] = Singleton._instances
    kinds = GlobalHydra, VersionBase, JobRuntime, HydraConfig
    with _HYDRA_LOCK:
        outer: dict[type, Any] = {kind: instances.pop(kind) for kind in kinds if kind in instances}
        resolvers = dict(BaseContainer._resolvers)
        try:
            if HydraConfig in outer:  # For a setting such as out="${hydra:runtime.output_dir}".
                instances[HydraConfig] = copy.copy(outer[HydraConfig])
            setup_globals()
            yield
        finally:
            for kind in kinds:
                instances.pop(kind, None)
            instances.update(outer)
            for name in ("now", "hydra", "python_version"):  # Those that Hydra registers.
                BaseContainer._resolvers.pop(name, None)
                if name in resolvers:
                    BaseContainer._resolvers[name] = resolvers[name]


def import_from_current_folder() -> None:
    """Put the current folder on `sys.path`, until the outermost `restoring_import_path` ends."""
    if (folder := str(Path.cwd())) not in sys.path:
        sys.path.append(folder)
        _added.append(folder)


@contextmanager
def restoring_import_path() -> Iterator[None]:
    """Undo `import_from_current_folder` when the outermost such block ends, and no sooner.

    Until then, a user's module may import its siblings at any time.
    """
    _calls.append(call := object())
    try:
        yield
    finally:
        _calls.remove(call)
        while _added and not _calls:
            with suppress(ValueError):
                sys.path.remove(_added.pop())
