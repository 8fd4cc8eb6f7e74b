"""A bundle's files on each kind of storage: verified reads, durable writes, and concurrency control."""

import errno
import logging
import os
import tempfile
import threading
import zlib
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property, partial
from pathlib import Path

from engine.bundle.records import StoredFile
from engine.core.errors import BundleError, CorruptBundleError
from engine.core.managed_files import LOCK_FILE, POINTER_FILE
from engine.core.s3 import get_http_status
from engine.core.storage import (
    Location,
    get_protocols,
    is_local,
    is_on_single_host_mount,
    is_s3,
    list_files,
    remove_file,
    replace_atomically,
    resolve_location,
    strip_cache_prefix,
    translate_storage_errors,
)

log = logging.getLogger("multicrit")

PointerToken = bytes | str | None  # identifies one content of the pointer; None if there is no pointer
_MAX_CONCURRENT_DOWNLOADS = 8


class DiskFullError(BundleError):
    """Raised when a write fails because the file system or the user's quota is full."""


class BundleStorage:
    """A bundle's directory at the fsspec URL `location`. Paths are relative to that directory.

    Attributes:
        is_writable: whether concurrent writers are safe here. Only subclasses can provide that.
        has_delayed_writes: whether a write that returned an error may still be applied later.
    """

    is_writable = has_delayed_writes = False

    def __init__(self, location: Location) -> None:
        self.location = os.fspath(location)
        # A cache would keep a stale pointer, and a forgotten user's files.
        self._fs, self._root = resolve_location(strip_cache_prefix(location))

    def read_file(self, path: str) -> bytes | None:
        """Return the content of `path`, or None if it does not exist."""
        with self._translate_read_errors():
            try:
                return bytes(self._fs.cat_file(self._resolve_path(path)))
            except (FileNotFoundError, NotADirectoryError):
                return None

    def has_pointer(self) -> bool:
        """Return whether the directory has a readable pointer file."""
        try:
            return self.read_file(POINTER_FILE) is not None
        except BundleError:
            return False

    def get_size(self, path: str) -> int:
        """Return the size of `path` in bytes."""
        with self._translate_read_errors():
            return int(self._fs.size(self._resolve_path(path)))

    def list_paths(self, directory: str) -> list[str]:
        """Return the paths of the files under `directory`."""
        with self._translate_read_errors():
            return [f"{directory}/{path}" for path in list_files(self._fs, self._resolve_path(directory))]

    @contextmanager
    def fetch_files(self, files: Mapping[str, StoredFile]) -> Iterator[dict[str, Path]]:
        """Verify the checksums of `files`, and yield their local paths by key. Mappings outlive them."""
        with self._create_download_directory() as download_directory:
            with ThreadPoolExecutor(_MAX_CONCURRENT_DOWNLOADS) as pool:
                paths = list(pool.map(partial(self._fetch_file, download_directory), files.values()))
            with self._translate_read_errors():
                yield dict(zip(files, paths, strict=True))

    @contextmanager
    def write_file(self, path: str) -> Iterator[Path]:
        """Yield a local temporary path, whose content then replaces `path`."""
        with (
            self._translate_write_errors(),
            replace_atomically(self._fs, self._resolve_path(path)) as temporary_path,
        ):
            yield temporary_path

    def delete_file(self, path: str) -> bool:
        """Delete `path`, if it exists. Return False if a versioned bucket retains its content."""
        with self._translate_write_errors():
            return remove_file(self._fs, self._resolve_path(path), self._root)

    @contextmanager
    def acquire_write_lock(self) -> Iterator[None]:
        """Exclude other writers, on storage that releases the lock of a writer that dies."""
        yield

    def read_pointer(self) -> tuple[bytes | None, PointerToken]:
        """Return the pointer's content, and its token for `swap_pointer`."""
        return (content := self.read_file(POINTER_FILE)), content

    def swap_pointer(self, token: PointerToken, content: bytes) -> bool:
        """Write `content` to the pointer unless that has changed since `token`. Return True if written."""
        if self.read_file(POINTER_FILE) != token:
            return False
        with self.write_file(POINTER_FILE) as temporary_path:
            temporary_path.write_bytes(content)
        return True

    def create_damaged_error(
        self, cause: str, fix: str = "Restore it, roll back, or train again"
    ) -> CorruptBundleError:
        """Return the error for a missing or corrupt file, with the clause `cause` and the sentence `fix`."""
        return CorruptBundleError(f"The bundle at {self.location} is damaged: {cause}. {fix}.")

    def create_write_error(self, cause: OSError | str) -> BundleError:
        """Return the error for a write that failed because of `cause`."""
        reason = str(getattr(cause, "strerror", None) or cause).rstrip(".")
        return BundleError(f"Cannot write a bundle at {self.location}: {reason}.")

    def _resolve_path(self, path: str) -> str:
        return f"{self._root}/{path}"

    def _create_download_directory(self) -> AbstractContextManager[str | None]:
        """A context that gives a temporary directory, or None where files are read in place."""
        return tempfile.TemporaryDirectory(ignore_cleanup_errors=True)

    def _fetch_file(self, download_directory: str | None, file: StoredFile) -> Path:
        with self._translate_read_errors():
            local_path = Path(self._resolve_path(file.path))
            if download_directory is not None:
                local_path = Path(download_directory, file.path.replace("/", "-"))
                self._download_file(file.path, local_path)
            if compute_crc32(local_path) != file.crc32:
                raise self.create_damaged_error(f"{file.path} fails its checksum")
        return local_path

    def _download_file(self, path: str, local_path: Path) -> None:
        try:
            self._fs.get_file(self._resolve_path(path), str(local_path))
        except OSError as error:
            if isinstance(error, FileNotFoundError) or error.errno == errno.ESTALE:  # deleted over NFS
                raise self.create_damaged_error(f"{path} is missing") from None
            raise

    @contextmanager
    def _translate_read_errors(self) -> Iterator[None]:
        try:
            with translate_storage_errors():
                yield
        except FileNotFoundError as error:
            raise self.create_damaged_error(f"{error.filename or error} is missing") from None
        except OSError as error:
            raise BundleError(f"Cannot read the bundle at {self.location}: {error}") from None

    @contextmanager
    def _translate_write_errors(self) -> Iterator[None]:
        try:
            with translate_storage_errors():
                yield
        except OSError as error:
            raise self.create_write_error(error) from None


class DiskStorage(BundleStorage):
    """Writers hold a file lock, which the operating system releases if their process dies."""

    is_writable = True

    @contextmanager
    def acquire_write_lock(self) -> Iterator[None]:
        """See `BundleStorage.acquire_write_lock`."""
        from filelock import FileLock, Timeout

        lock = FileLock(self._resolve_path(LOCK_FILE))
        with self._translate_write_errors():
            self._fs.makedirs(self._root, exist_ok=True)
            try:
                lock.acquire(timeout=2)
            except Timeout:
                log.warning("Waiting for another writer of %s", self.location)
                lock.acquire()
        try:
            yield
        finally:
            lock.release()

    def create_write_error(self, cause: OSError | str) -> BundleError:
        """Return a `DiskFullError` if `cause` is a full disk or quota, and otherwise a `BundleError`."""
        error = super().create_write_error(cause)
        is_full = isinstance(cause, OSError) and cause.errno in (errno.ENOSPC, errno.EDQUOT)
        return DiskFullError(str(error)) if is_full else error

    @cached_property
    def _can_map_directly(self) -> bool:
        """On a network file system, a process gets SIGBUS if another host deletes a file that it maps."""
        return is_on_single_host_mount(self._root)

    def _create_download_directory(self) -> AbstractContextManager[str | None]:
        return nullcontext() if self._can_map_directly else super()._create_download_directory()


class MemoryStorage(BundleStorage):
    """`memory://` is private to a process, so a lock between its threads serialises all writers."""

    is_writable = True
    _write_lock = threading.RLock()

    @contextmanager
    def acquire_write_lock(self) -> Iterator[None]:
        """See `BundleStorage.acquire_write_lock`."""
        with self._write_lock:
            yield

    def swap_pointer(self, token: PointerToken, content: bytes) -> bool:
        """See `BundleStorage.swap_pointer`."""
        if is_unchanged := self.read_file(POINTER_FILE) == token:
            self._fs.pipe_file(
                self._resolve_path(POINTER_FILE), content
            )  # atomic for readers, unlike `put_file`
        return is_unchanged


class S3Storage(BundleStorage):
    """Optimistic concurrency: the pointer's write is conditional on its ETag, and the loser retries."""

    is_writable = has_delayed_writes = True

    def read_file(self, path: str) -> bytes | None:
        """See `BundleStorage.read_file`."""
        try:
            return super().read_file(path)
        except BundleError:
            # Under a policy for one prefix, S3 may answer 403 for a key that does not exist.
            if self._fetch_etag(path) is None:
                return None
            raise

    def read_pointer(self) -> tuple[bytes | None, PointerToken]:
        """See `BundleStorage.read_pointer`."""
        etag = self._fetch_etag(POINTER_FILE)  # first, so that it is never newer than the content
        return self.read_file(POINTER_FILE) if etag else None, etag

    def swap_pointer(self, token: PointerToken, content: bytes) -> bool:
        """See `BundleStorage.swap_pointer`."""
        bucket, key, _ = self._fs.split_path(self._resolve_path(POINTER_FILE))
        condition = {"IfMatch": token} if token else {"IfNoneMatch": "*"}
        try:
            with translate_storage_errors():
                self._fs.call_s3("put_object", Bucket=bucket, Key=key, Body=content, **condition)
        except OSError as error:
            if isinstance(error, FileExistsError) or get_http_status(error) in (409, 412):
                return False
            raise self.create_write_error(error) from None
        return True

    def _fetch_etag(self, path: str) -> str | None:
        bucket, key, _ = self._fs.split_path(self._resolve_path(path))
        with self._translate_read_errors():
            try:
                response = self._fs.call_s3("list_objects_v2", Bucket=bucket, Prefix=key, MaxKeys=1)
            except FileNotFoundError:
                raise OSError(f"there is no bucket {bucket!r}") from None
        return next((entry["ETag"] for entry in response.get("Contents", ()) if entry["Key"] == key), None)


def open_storage(location: Location) -> BundleStorage:
    """Return the storage for the path or URL `location`."""
    fs, _ = resolve_location(strip_cache_prefix(location))
    if is_local(fs):
        return DiskStorage(location)
    if is_s3(fs):
        return S3Storage(location)
    return MemoryStorage(location) if "memory" in get_protocols(fs) else BundleStorage(location)


def compute_crc32(path: Path) -> int:
    """Return the CRC-32 of the local file `path`."""
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            checksum = zlib.crc32(block, checksum)
    return checksum
