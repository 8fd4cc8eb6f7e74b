"""An actor on the driver's node, through which workers reach the driver with no shared disk."""

import os
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray

from engine.core.arrays import Arrays
from engine.core.errors import InputError
from engine.training.checkpoints import CheckpointStorage
from engine.training.progress import Progress, ProgressCallback

PROGRESS_SECONDS = 0.25


class _Mailbox:
    def __init__(self) -> None:
        self._progress: list[Progress] = []
        self._worker_nodes: set[str] = set()
        # It has no name, so nothing of the users is left however this process ends.
        self._spool = tempfile.TemporaryFile()  # noqa: SIM115

    def add_progress(self, progress: Progress) -> None:
        self._progress.append(progress)

    def pop_progress(self) -> list[Progress]:
        pending, self._progress = self._progress, []
        return pending

    def store_part(self, content: bytes) -> range:
        """Append `content` to the spool file, and return its byte range."""
        start = self._spool.seek(0, os.SEEK_END)
        return range(start, start + self._spool.write(content))

    def read_part(self, byte_range: range) -> bytes:
        self._spool.seek(byte_range.start)
        return self._spool.read(len(byte_range))

    def write_file(self, path: Path, text: str) -> None:
        """Write `text` to `path` on the driver's disk."""
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)

    def call_function(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Return `function(*arguments)`, run on the driver's node."""
        return function(*arguments)

    def add_worker_node(self, node_id: str) -> None:
        """Record that a training worker started on this node."""
        self._worker_nodes.add(node_id)

    def get_worker_nodes(self) -> set[str]:
        """Return the id of every node that has run a training worker."""
        return self._worker_nodes


@dataclass(frozen=True)
class _RelayedStorage(CheckpointStorage):
    """A checkpoint directory that only the driver's node can reach. The mailbox does the I/O."""

    mailbox: Any = None

    def read_file(self, name: str) -> bytes:
        return self._call_on_driver(CheckpointStorage.read_file, name)

    def write_file(self, name: str, content: Arrays | bytes) -> bool:
        return self._call_on_driver(CheckpointStorage.write_file, name, content)

    def delete_file(self, name: str) -> None:
        self._call_on_driver(CheckpointStorage.delete_file, name)

    def get_url(self, name: str) -> str:
        return self._call_on_driver(CheckpointStorage.get_url, name)

    def _call_on_driver(self, method: Callable[..., Any], *arguments: Any) -> Any:
        storage = CheckpointStorage(self.url, self.run, self.token)
        try:
            return ray.get(self.mailbox.call_function.remote(method, storage, *arguments))
        except ray.exceptions.RayTaskError as error:
            raise error.cause from None


def connect_storage(storage: CheckpointStorage, mailbox: Any) -> CheckpointStorage:
    """Return `storage` if this worker sees the driver's directory, or else a relay through `mailbox`."""
    with suppress(OSError, InputError):
        if storage.has_marker():
            return storage
    return _RelayedStorage(storage.url, storage.run, storage.token, mailbox)


def create_mailbox() -> Any:
    """Return a handle to a new mailbox actor on the caller's node."""
    node_selector = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
    return ray.remote(num_cpus=0, label_selector=node_selector)(_Mailbox).remote()


@contextmanager
def relay_progress(mailbox: Any, watch: ProgressCallback) -> Iterator[None]:
    """Within the block, pass the progress that `mailbox` receives to the callback `watch`."""
    stopped = threading.Event()

    def relay() -> None:
        with suppress(ray.exceptions.RayError):
            while True:
                is_last = stopped.wait(PROGRESS_SECONDS)
                for progress in ray.get(mailbox.pop_progress.remote()):
                    watch(progress)
                if is_last:
                    return

    thread = threading.Thread(target=relay, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stopped.set()
        thread.join(5)
