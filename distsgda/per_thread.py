"""Replaces a library's functions for one thread, where the library has only process-wide state."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import ModuleType
from typing import Any


class Overrides:
    """Functions that a thread gets in place of a module's own, while it is within `applied`."""

    def __init__(self, module: ModuleType, functions: Mapping[str, Callable[..., Any]]) -> None:
        self._scope, self._thread = vars(module), 0
        self._shared = {name: self._scope[name] for name in functions}
        self._routed = {
            name: self._route(own, self._shared[name]) for name, own in functions.items()
        }

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Install the functions for this thread. Other threads still get the module's own."""
        self._thread = threading.get_ident()
        self._scope.update(self._routed)
        try:
            yield
        finally:
            self._scope.update(self._shared)
            self._thread = 0

    def _route(self, own: Callable[..., Any], shared: Callable[..., Any]) -> Callable[..., Any]:
        def routed(*args: Any, **kwargs: Any) -> Any:
            return (own if threading.get_ident() == self._thread else shared)(*args, **kwargs)

        return routed
