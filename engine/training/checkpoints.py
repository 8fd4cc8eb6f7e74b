"""Checkpoints on any fsspec URL. Each worker writes its own file; a pointer to them is written last."""

import hashlib
import json
import time
import uuid
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load, save

from engine.core.arrays import Arrays, write_arrays
from engine.core.communicator import Communicator
from engine.core.errors import InputError
from engine.core.managed_files import CHECKPOINT_PATTERN
from engine.core.storage import (
    is_local,
    list_files,
    make_directory,
    remove_file,
    replace_atomically,
    resolve_location,
    translate_storage_errors,
    write_files,
)

_MARKER_NAME = "parts-wanted"


@dataclass(frozen=True)
class CheckpointStorage:
    """The files of a checkpoint directory, by their paths relative to it.

    A run writes only while its marker file holds its token. The marker is absent from the disks of other
    nodes, and forgetting a user deletes it, so no user's parameters are written where no forget finds them.

    Attributes:
        url: of the directory.
        run: the subdirectory of the marker; None to write unconditionally.
        token: the content of the marker.
    """

    url: str
    run: str | None = None
    token: bytes = b""

    def has_marker(self) -> bool:
        """Return whether this process sees the run's marker. Raises OSError if the storage fails."""
        try:
            return self.run is None or self.read_file(f"{self.run}/{_MARKER_NAME}") == self.token
        except FileNotFoundError:
            return False

    def read_file(self, name: str) -> bytes:
        """Return the content of the file `name`."""
        fs, root = resolve_location(self.url)
        with translate_storage_errors():
            return fs.cat_file(f"{root}/{name}")

    def write_file(self, name: str, content: Arrays | bytes) -> bool:
        """Write `content` to the file `name`. Return False, and leave no file, if the marker is gone."""
        if not self.has_marker():
            return False
        try:
            self._write_content(name, content)
        except OSError:
            if self.has_marker():  # otherwise a forget deleted the temporary file
                raise
        if self.has_marker():
            return True
        self.delete_file(name)
        return False

    def delete_file(self, name: str) -> None:
        """Delete the file `name`, if it exists."""
        fs, root = resolve_location(self.url)
        remove_file(fs, f"{root}/{name}", root)

    def get_url(self, name: str) -> str:
        """Return the URL of the file `name`, with its protocol."""
        fs, root = resolve_location(self.url)
        return fs.unstrip_protocol(f"{root}/{name}")

    def _write_content(self, name: str, content: Arrays | bytes) -> None:
        fs, root = resolve_location(self.url)
        path = f"{root}/{name}"
        if is_local(fs):
            with replace_atomically(fs, path) as temporary_path:
                if isinstance(content, bytes):
                    temporary_path.write_bytes(content)
                else:
                    write_arrays(content, temporary_path)
            return
        with (
            translate_storage_errors()
        ):  # from memory: a killed worker would leave a temporary file on its own disk
            make_directory(fs, path.rpartition("/")[0])
            fs.pipe_file(path, content if isinstance(content, bytes) else serialize_arrays(content))


_active_storage: ContextVar[CheckpointStorage | None] = ContextVar("checkpoint_storage", default=None)


@contextmanager
def use_checkpoint_storage(storage: CheckpointStorage | None) -> Iterator[None]:
    """Make each `Checkpoints` that is created inside the block read and write through `storage`."""
    token = _active_storage.set(storage)
    try:
        yield
    finally:
        _active_storage.reset(token)


@contextmanager
def open_checkpoint_storage(url: str | None, run: str) -> Iterator[CheckpointStorage | None]:
    """Write a run's marker, and use its storage inside the block.

    Args:
        url: the checkpoint directory; None for a run that has none, which yields None.
        run: a fingerprint of the job. At the end its subdirectory is deleted, with the workers' results and
            any that a lost driver left. Checkpoints have other subdirectories, and stay.
    """
    if url is None:
        yield None
        return
    write_files(url, {})
    fs, root = resolve_location(url)
    storage, marker = CheckpointStorage(url, run, uuid.uuid4().bytes), f"{root}/{run}/{_MARKER_NAME}"
    # Empty directories below this one are deleted with the marker, so only those that this run creates.
    cleanup_root = str(next(filter(Path.exists, Path(marker).parents[1:]))) if is_local(fs) else root
    try:
        with (
            suppress(FileNotFoundError),
            translate_storage_errors(),
        ):  # a concurrent command may clear the directory
            make_directory(fs, f"{root}/{run}")
            fs.pipe_file(marker, storage.token)
    except OSError as error:
        raise InputError(f"Cannot write in {url}: {error.strerror or error}.") from None
    try:
        with use_checkpoint_storage(storage):
            yield storage
        cleanup_root = max(cleanup_root, root.rpartition("/")[0], key=len)  # the parent may be the new bundle
    finally:
        with suppress(OSError):
            remove_file(fs, marker, cleanup_root)
            remove_checkpoints(url, [run])


def serialize_arrays(arrays: Arrays) -> bytes:
    """Return `arrays` as the content of a safetensors file."""
    return save({name: np.asarray(array, order="C") for name, array in arrays.items()})


class Checkpoints:
    """The periodic checkpoints of one training run. Every method is a collective."""

    def __init__(self, url: str, fingerprint: str, communicator: Communicator, interval: float) -> None:
        """`fingerprint` identifies the data and settings, so no other run's checkpoint is ever loaded."""
        self._storage = _active_storage.get() or CheckpointStorage(url)
        self._fingerprint, self._communicator, self._interval = fingerprint, communicator, interval
        self._pointer = f"{fingerprint}/latest.json"
        self._saved_at, self._number = time.monotonic(), 0

    def is_due(self) -> bool:
        """Return whether the interval has passed on worker 0."""
        return self._communicator.all_gather(time.monotonic() - self._saved_at >= self._interval)[0]

    def save(self, state: dict[str, Any], arrays: Arrays) -> list[str] | None:
        """Write a checkpoint, and delete the previous one.

        Args:
            state: the loop's state, as JSON.
            arrays: this worker's arrays.

        Returns:
            The URL of each worker's file, or None if the directory was cleared during this run.
        """
        number = self._number + 1
        pointer = json.dumps({"number": number, "position": state}).encode()
        is_saved = self._write_collectively(self._get_file_name(number), arrays) and self._write_collectively(
            self._pointer, None if self._communicator.rank else pointer
        )
        self._saved_at = time.monotonic()
        if not is_saved:
            return None
        self._storage.delete_file(self._get_file_name(self._number))
        self._number = number
        return self._communicator.all_gather(self._storage.get_url(self._get_file_name(number)))

    def load(self) -> tuple[dict[str, Any], Arrays] | None:
        """Return the state and arrays of the last checkpoint, or None if any worker cannot read its file."""
        checkpoint = None
        with suppress(OSError, ValueError, KeyError, SafetensorError):
            pointer = json.loads(self._storage.read_file(self._pointer))
            checkpoint = (
                pointer["position"],
                load(self._storage.read_file(self._get_file_name(pointer["number"]))),
            )
        if not all(self._communicator.all_gather(checkpoint is not None)):
            return None
        self._number = pointer["number"]
        return checkpoint

    def _write_collectively(self, name: str, content: Arrays | bytes | None) -> bool:
        """Whether every worker that has `content` wrote it. A failure of one is raised by all."""
        outcome: bool | OSError
        try:
            outcome = content is None or self._storage.write_file(name, content)
        except OSError as error:
            outcome = error
        outcomes = self._communicator.all_gather(outcome)
        if failure := next((outcome for outcome in outcomes if isinstance(outcome, OSError)), None):
            raise InputError(
                f"Cannot write a checkpoint in {self._storage.url}: {failure}. --checkpoints moves them."
            )
        return all(outcomes)

    def _get_file_name(self, number: int) -> str:
        return f"{self._fingerprint}/{number}-worker{self._communicator.rank}.safetensors"


def compute_fingerprint(*inputs: object) -> str:
    """Return a digest of `inputs`, which names a run's subdirectory."""
    return hashlib.sha256(repr(inputs).encode()).hexdigest()[:20]


def list_checkpoint_files(url: str, runs: Collection[str] | None = None) -> list[str]:
    """Return the checkpoint paths under `url`: of the fingerprints `runs`, or by default of all runs."""
    fs, root = resolve_location(url)
    matches = filter(None, map(CHECKPOINT_PATTERN.fullmatch, list_files(fs, root)))
    return [f"{root}/{match[0]}" for match in matches if runs is None or match["run"] in runs]


def remove_checkpoints(url: str, runs: Collection[str] | None = None) -> list[str]:
    """Delete checkpoints, and their directory if it holds nothing else.

    Args:
        url: the checkpoint directory.
        runs: the fingerprints of the runs; by default, all.

    Returns:
        The paths whose content a versioned bucket retains, because its policy forbids erasing versions.
    """
    fs, root = resolve_location(url)
    paths = list_checkpoint_files(url, runs)
    # Markers go first, and the rest is listed again: a running job deletes what it writes after that.
    if markers := [path for path in paths if path.endswith(f"/{_MARKER_NAME}")]:
        for marker in markers:
            remove_file(fs, marker, root.rpartition("/")[0])
        paths = list_checkpoint_files(url, runs)
    return [path for path in paths if not remove_file(fs, path, root.rpartition("/")[0])]
