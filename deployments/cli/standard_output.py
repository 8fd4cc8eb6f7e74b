"""Standard output for every command: a failed write is one error, and text has no control characters."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any

from engine.core.errors import escape_control_characters


class OutputError(Exception):
    """A write to standard output failed. It is no OSError, so no handler for a file's errors takes it."""


class _GuardedStream:
    """A proxy for a text or binary stream. Bytes, which are data or already styled, pass unchanged."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    @property
    def buffer(self) -> _GuardedStream:
        return _GuardedStream(self._stream.buffer)

    def write(self, data: Any) -> int:
        with self._translate_errors():
            self._stream.write(escape_control_characters(data) if isinstance(data, str) else data)
        return len(data)

    def flush(self) -> None:
        with self._translate_errors():
            self._stream.flush()

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise OutputError(f"Cannot write to standard output: {error.strerror or error}.") from error


@contextmanager
def guard_standard_output() -> Iterator[None]:
    """Replace `sys.stdout` within the block, and flush it at the end.

    Raises:
        OutputError: a write failed. What remains in the buffer is then discarded.
    """
    if sys.stdout is None:  # the descriptor was closed when the process started
        yield
        return
    stream: Any = _GuardedStream(sys.stdout)
    try:
        with redirect_stdout(stream):
            try:
                yield
            finally:
                stream.flush()
    except OutputError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())  # Python flushes again as it exits
        raise
