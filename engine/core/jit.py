"""Loops that Numba compiles. Numba is imported at the first call, and keeps the machine code on disk."""

import hashlib
import json
import pickle
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from numbers import Number
from pathlib import Path
from typing import Any

_OPTIONS: dict[str, Any] = {
    "fastmath": {"reassoc", "contract", "nnan", "nsz", "arcp"},
    "error_model": "numpy",
}
# Raised by a failed read or write of the disk cache, or by a truncated file in it; never by machine code.
_CACHE_ERRORS = (OSError, EOFError, pickle.UnpicklingError)
_pending_subroutines: list[Callable[..., Any]] = []
_lock = threading.Lock()


def register_subroutine[F: Callable[..., Any]](function: F) -> F:
    """Return `function`, marked as callable from the kernels in its file. The cache tracks only that file."""
    _pending_subroutines.append(function)
    return function


class Kernel:
    """A loop over arrays. It releases the GIL, and its result for one row never depends on the others."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        # Read at import, since an upgrade may replace the file before the first call.
        self._source_digest = hashlib.sha256(Path(function.__code__.co_filename).read_bytes()).hexdigest()

    def __call__(self, *args: Any) -> Any:
        try:
            return self._dispatcher(*args)
        except _CACHE_ERRORS:
            self._delete_cache_files()
        # After a failed write the machine code is in memory. After a failed read this rebuilds the cache.
        with suppress(*_CACHE_ERRORS):
            return self._dispatcher(*args)
        self._dispatcher = self._create_uncached_dispatcher()
        return self._dispatcher(*args)

    @cached_property
    def _dispatcher(self) -> Any:
        import numba

        # Numba names cache files by `__qualname__`, and writes the index before the machine code. If two
        # releases shared a name, a write that stopped in between would pair the new index with the old code.
        module = self._function.__globals__  # its constants are compiled in, including imported ones
        constants = {name: value for name, value in module.items() if isinstance(value, Number)}
        build = self._source_digest, constants, numba.__version__, json.dumps(_OPTIONS, default=sorted)
        digest = hashlib.sha256(repr(build).encode()).hexdigest()[:16]
        self._function.__qualname__ = f"{self._function.__name__}_{digest}"
        dispatcher = self._create_uncached_dispatcher()
        with suppress(RuntimeError, OSError):  # with nowhere to write, as in a read-only container
            dispatcher.enable_caching()
        return dispatcher

    def _create_uncached_dispatcher(self) -> Any:
        import numba.extending

        with _lock:
            while _pending_subroutines:
                numba.extending.register_jitable(**_OPTIONS)(_pending_subroutines.pop())
        return numba.njit(self._function, nogil=True, **_OPTIONS)

    def _delete_cache_files(self) -> None:
        if cache_directory := self._dispatcher.stats.cache_path:
            with suppress(OSError):
                for path in Path(cache_directory).glob(f"*.{self._function.__qualname__}-*.nb[ic]"):
                    path.unlink(missing_ok=True)


def as_readonly_array(array: Any, dtype: type) -> Any:
    """Return `array` as contiguous, read-only `dtype`. Numba compiles again for each other array type."""
    view = array.astype(dtype, order="C", copy=False).view()
    view.setflags(write=False)
    return view
