"""Atomic changes to a bundle: write new files, and then compare-and-swap the pointer."""

import json
import logging
import random
import time
import uuid
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from engine.bundle import snapshot
from engine.bundle.contents import Bundle
from engine.bundle.garbage_collection import collect_garbage
from engine.bundle.records import FORMAT, Manifest, Pointer, Removals, StoredFile, serialize_manifest
from engine.bundle.state import BundleState, get_manifest_path, parse_pointer
from engine.bundle.storage import BundleStorage, PointerToken, compute_crc32
from engine.bundle.store import BundleStore
from engine.core.errors import BundleError, CorruptBundleError, InputError
from engine.core.managed_files import POINTER_FILE
from engine.core.storage import Location, to_absolute_location

log = logging.getLogger("multicrit")

_MAX_ATTEMPTS = 30
_MAX_POINTER_WRITES = 20  # in one attempt, while S3 reports a conflict and the pointer stays unchanged
_MAX_COMMIT_IDS = 64


@dataclass
class _CommitContext:
    """The state that the attempts at one commit share."""

    commit_id: str = field(default_factory=lambda: uuid.uuid4().hex[:12])
    written_paths: set[str] = field(default_factory=set)
    referenced_paths: set[str] = field(default_factory=set)  # by a pointer that is, or may yet be, stored
    cache: dict[Hashable, tuple[Any, set[str]]] = field(default_factory=dict)  # results, with their files


class Transaction(BundleState):
    """One attempt at a commit. Its `pointer` is the one that it will write, and its reads follow that.

    Attributes:
        revision: the pointer's revision once this is committed.
        new_paths: the files that it has written, or reused from an earlier attempt.
        messages: the log level and text of each message to log once it is committed.
    """

    def __init__(self, storage: BundleStorage, pointer: Pointer, context: _CommitContext) -> None:
        super().__init__(storage, pointer)
        self.revision, self._epoch, self._context = pointer.revision + 1, pointer.epoch, context
        self.new_paths: set[str] = set()
        self.messages: list[tuple[int, str]] = []

    @property
    def is_collection_scheduled(self) -> bool:
        return self.pointer.epoch > self._epoch

    def schedule_garbage_collection(self) -> None:
        """Start a new epoch, so that unreferenced files are deleted after the commit."""
        self.pointer.epoch, self.pointer.unswept = self._epoch + 1, True

    def log_on_commit(self, message: str, level: int = logging.INFO) -> None:
        """Log `message` at `level` if this attempt is committed."""
        self.messages.append((level, message))

    def compute_once[T](self, key: Hashable, compute: Callable[[], T]) -> T:
        """Return the result of `compute`, which later attempts in the same epoch reuse by `key`."""
        cache = self._context.cache
        if (self._epoch, key) not in cache:
            previous_paths = set(self.new_paths)
            cache[self._epoch, key] = compute(), self.new_paths - previous_paths
        result, paths = cache[self._epoch, key]
        self.new_paths |= paths
        return result

    def _write_object(self, name: str, write: Callable[[Path], object]) -> StoredFile:
        """Return a new file whose path ends in `name`, and whose content `write` puts at a local path."""
        path = f"objects/{self._epoch}-{uuid.uuid4().hex[:16]}-{name}"
        with self._write_file(path) as local_path:
            write(local_path)
            return StoredFile(path=path, size=local_path.stat().st_size, crc32=compute_crc32(local_path))

    def write_table(self, name: str, table: pa.Table) -> StoredFile:
        """Return a new Parquet file that holds `table`, and whose path ends in `name`."""
        return self._write_object(name, lambda path: pq.write_table(table, path))

    def write_snapshot(self, bundle: Bundle) -> StoredFile:
        """Write the files of `bundle`, and return the one that describes them."""
        writers = snapshot.create_file_writers(bundle)
        files = {name: self._write_object(name, write).model_dump() for name, write in writers.items()}
        text = json.dumps(snapshot.describe_bundle(bundle) | {"files": files}, indent=1)
        return self._write_object("snapshot.json", lambda path: path.write_text(text))

    def write_removals(self, removals: Removals) -> None:
        """Replace the bundle's removals with `removals`."""
        text, self.removals = removals.model_dump_json(), removals
        self.pointer.removals = self._write_object("removals.json", lambda path: path.write_text(text))

    def add_version(self, manifest: Manifest, is_live: bool) -> str:
        """Save `manifest` as a version, which is held unless `is_live`. Return its name."""
        now = datetime.now(UTC)
        name = f"{now:%Y%m%dT%H%M%SZ}-{uuid.uuid4().hex[:8]}"
        fields = {"format": FORMAT, "saved": now, "revision": self.revision, "epoch": self._epoch}
        with self._write_file(get_manifest_path(name)) as local_path:
            local_path.write_bytes(serialize_manifest(manifest.model_copy(update=fields)))
        self.pointer.saved.append(name)
        (self.pointer.versions if is_live else self.pointer.held).append(name)
        return name

    def _write_file(self, path: str) -> AbstractContextManager[Path]:
        self._context.written_paths.add(path)
        self.new_paths.add(path)
        return self.storage.write_file(path)


def open_writable_store(location: Location) -> BundleStore:
    """Return the bundle at `location`, or raise InputError if that is a pinned version or read-only."""
    if (store := BundleStore(location)).pinned_version:
        raise InputError(f"A version never changes. Give the bundle's directory, {store.storage.location}.")
    if not store.storage.is_writable:
        raise store.storage.create_write_error(
            "multicrit has no conditional writes on this storage, so concurrent writers would lose changes. "
            "Write to a local path or an s3:// URL. A copy of that bundle can be read from any URL"
        )
    return store


def commit_change[T](location: Location, change: Callable[[Transaction], T], create: bool = False) -> T:
    """Apply a change to a bundle atomically.

    Args:
        location: the bundle's directory.
        change: has effects only through its transaction, since it runs again if another writer commits first.
        create: whether to create the bundle if it does not exist.

    Returns:
        The result of the call of `change` that was committed.
    """
    store, context = open_writable_store(location), _CommitContext()
    storage = store.storage
    if not create:
        store.read_state()
    with storage.acquire_write_lock():
        try:
            for attempt in range(_MAX_ATTEMPTS):
                if outcome := _attempt_commit(storage, context, change):
                    break
                _sleep_with_jitter(attempt)
            else:
                raise storage.create_write_error(
                    f"commit failed after {_MAX_ATTEMPTS} attempts: "
                    f"{POINTER_FILE} was modified concurrently. "
                    "Try again"
                )
        finally:
            for path in context.written_paths - context.referenced_paths:
                with suppress(BundleError):
                    storage.delete_file(path)
        transaction, result = outcome
        if transaction.is_collection_scheduled:
            try:
                store.read_with_retry(collect_garbage)
            except BundleError as error:
                raise BundleError(
                    f"The change is committed, but old files remain. {str(error).rstrip('.')}. "
                    "Repeat the command to delete them."
                ) from None
    for level, message in transaction.messages:
        log.log(level, "%s", message)
    return result


def _attempt_commit[T](
    storage: BundleStorage, context: _CommitContext, change: Callable[[Transaction], T]
) -> tuple[Transaction, T] | None:
    """The committed transaction and the result of `change`, or None if another writer committed first."""
    content, token = storage.read_pointer()
    pointer = Pointer(versions=[]) if content is None else parse_pointer(storage, content)
    transaction = Transaction(storage, pointer, context)
    try:
        if pointer.unswept:  # an earlier writer may have been killed before it deleted everything
            with suppress(BundleError):
                collect_garbage(transaction)
                pointer.unswept = False
        if not pointer.revision:
            _initialize_pointer(transaction)
        result = change(transaction)
    except CorruptBundleError:
        if storage.read_pointer()[0] != content:  # a concurrent commit deleted the files
            return None
        raise
    # A conflict that is detected before the write is sent is certain, however many commits have followed.
    if storage.has_delayed_writes and storage.read_pointer()[1] != token:
        return None
    pointer.revision = transaction.revision
    pointer.commits = [*pointer.commits, context.commit_id][-_MAX_COMMIT_IDS:]
    context.referenced_paths = transaction.new_paths
    is_committed, error = _write_pointer(storage, pointer, token)
    if is_committed:
        return transaction, result
    context.referenced_paths = set()
    if error:
        raise error
    return None


def _initialize_pointer(transaction: Transaction) -> None:
    """Fill in the fields that a new pointer, or one of format 1, lacks."""
    pointer = transaction.pointer
    pointer.saved, dropped_items = transaction.saved_versions, []
    if pointer.live:
        with suppress(CorruptBundleError):
            live = transaction.load_snapshot(transaction.read_manifest(pointer.live))
            dropped_items = live.items.names[live.dropped].tolist()
        location = to_absolute_location(transaction.storage.location)
        if "/" in location.rpartition("://")[2]:  # the sibling of a bucket would be another bucket
            pointer.checkpoints.append(f"{location}.checkpoints")
    transaction.write_removals(Removals(dropped=dict.fromkeys(dropped_items, True)))


def _write_pointer(
    storage: BundleStorage, pointer: Pointer, token: PointerToken
) -> tuple[bool, BundleError | None]:
    """Replace the stored pointer that `token` identifies with `pointer`.

    An error or a conflict does not show that the write failed: its response may have been lost, or an
    earlier request for it may be in flight. That request can be applied for as long as the stored pointer is
    unchanged. So the same write is repeated until the pointer changes, and the new one shows who won.

    Returns:
        Whether the write was applied; if not, it never will be. And the storage's error, unless the write
        was applied or another writer's was.

    Raises:
        BundleError: the outcome is unknown, so the transaction's files must stay.
    """
    content = pointer.model_dump_json(exclude_defaults=True).encode()
    for attempt in range(_MAX_POINTER_WRITES):
        write_error = None
        try:
            if storage.swap_pointer(token, content):
                return True, None
        except BundleError as error:
            write_error = error
        try:
            stored_content, stored_token = storage.read_pointer()
        except BundleError as error:
            raise _create_unknown_outcome_error(storage, write_error or error) from None
        if stored_token != token:
            return _has_commit(storage, stored_content, pointer), None
        if write_error and storage.has_delayed_writes:  # the client has already retried it
            raise _create_unknown_outcome_error(storage, write_error)
        if write_error:
            return False, write_error
        _sleep_with_jitter(attempt)
    cause = f"{_MAX_POINTER_WRITES} writes of {POINTER_FILE} conflicted with a pending request"
    raise _create_unknown_outcome_error(storage, storage.create_write_error(cause))


def _has_commit(storage: BundleStorage, stored_content: bytes | None, written_pointer: Pointer) -> bool:
    """Whether the pointer in `stored_content` is `written_pointer` or descends from it."""
    if stored_content is None:
        return False
    stored_pointer = parse_pointer(storage, stored_content)
    if written_pointer.commits[-1] in stored_pointer.commits:
        return True
    later_commit_count = stored_pointer.revision - written_pointer.revision
    if later_commit_count >= len(stored_pointer.commits):
        cause = f"{later_commit_count} commits followed an unconfirmed write of {POINTER_FILE}"
        raise _create_unknown_outcome_error(storage, storage.create_write_error(cause))
    return False


def _create_unknown_outcome_error(storage: BundleStorage, cause: BundleError) -> BundleError:
    return BundleError(
        f"{str(cause).rstrip('.')}. The outcome is unknown: the change is applied whole or not at all. Check "
        f"`multicrit versions {storage.location}` before repeating the command."
    )


def _sleep_with_jitter(attempt: int) -> None:
    time.sleep(random.uniform(0, 0.05 * (1 + attempt)))
