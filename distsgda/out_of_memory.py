"""Tells running out of memory from other errors, so that no fallback hides it."""

import errno
import re

_ALLOCATORS = re.compile(
    "can't allocate memory|cannot allocate memory|not enough memory|out of memory|bad_alloc"
    "|ALLOC_FAILED",
    re.IGNORECASE,
)
"""torch reports most failed allocations as a plain RuntimeError."""


def raise_if_out_of_memory(error: BaseException) -> None:
    """Raise the failed allocation that is this error or led to it, if there is one."""
    cause: BaseException | None = error
    seen = set()
    while cause is not None and id(cause) not in seen:
        if (
            isinstance(cause, MemoryError)
            or (isinstance(cause, OSError) and cause.errno == errno.ENOMEM)
            or (isinstance(cause, RuntimeError) and _ALLOCATORS.search(str(cause)))
        ):
            raise cause
        seen.add(id(cause))
        cause = cause.__cause__ or cause.__context__
