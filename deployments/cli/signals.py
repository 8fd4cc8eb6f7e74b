"""A record of SIGINT and SIGTERM that does not depend on their handlers' exceptions."""

import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def record_stop_signals() -> Iterator[Callable[[], bool]]:
    """Yield a function that returns whether SIGINT or SIGTERM has arrived since its last call.

    Python discards a handler's exception if it is raised in a finalizer, and a library may catch it too.
    """
    read_descriptor, write_descriptor = os.pipe()
    os.set_blocking(read_descriptor, False)
    os.set_blocking(write_descriptor, False)
    with open(read_descriptor, "rb", buffering=0) as reader, open(write_descriptor, "wb"):
        previous_descriptor = signal.set_wakeup_fd(write_descriptor, warn_on_full_buffer=False)
        try:
            yield lambda: not {signal.SIGINT, signal.SIGTERM}.isdisjoint(reader.read() or b"")
        finally:
            signal.set_wakeup_fd(previous_descriptor)
