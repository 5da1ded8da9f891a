"""Making an arena NumPy's allocator for a while."""

import contextlib
import importlib
import os
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from . import _native

# NumPy's table of functions, and the handler from before the outermost `with`. NumPy keeps its handler in a context
# variable too.
_outside: ContextVar[tuple[Any, Any] | None] = ContextVar("rdma_heap.outside", default=None)


def _table() -> Any:
    version = importlib.import_module("numpy").__version__
    release = tuple(int(part) for part in version.split(".")[:2])
    if release < (1, 22):
        raise RuntimeError(f"NumPy {version} cannot change its allocator. Install 1.22 or later.")
    core = "numpy._core" if release >= (2, 0) else "numpy.core"
    return importlib.import_module(f"{core}._multiarray_umath")._ARRAY_API


@contextlib.contextmanager
def allocating_from(pool: _native.Pool) -> Iterator[None]:
    table = _table()
    before = _native.set_numpy_handler(table, _native.numpy_handler(pool))
    token = _outside.set(_outside.get() or (table, before))
    try:
        yield
    finally:
        _outside.reset(token)
        _native.set_numpy_handler(table, before)


def _leave_arenas() -> None:
    """A worker that is forked inside the `with` cannot allocate from a shared arena, and has no use for a private one."""
    if outside := _outside.get():
        _native.set_numpy_handler(*outside)


os.register_at_fork(after_in_child=_leave_arenas)
