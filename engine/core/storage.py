"""Local paths and URLs, through fsspec."""

import logging
import os
import re
import sys
import tempfile
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import fsspec
from fsspec.implementations.cached import CachingFileSystem
from fsspec.implementations.local import LocalFileSystem

from engine.core import s3
from engine.core.errors import InputError, redact_urls

Location = str | os.PathLike[str]

_OBJECT_STORES = {"s3", "gs", "abfs", "az", "oss", "memory"}
# By module, the base classes of the errors that fsspec does not translate. Each client is optional.
_CLIENT_ERRORS = {
    "aiohttp": ("ClientError",),
    "azure.core.exceptions": ("AzureError",),
    "botocore.exceptions": ("BotoCoreError", "ClientError"),
    "gcsfs.retry": ("HttpError", "ChecksumError"),
    "google.api_core.exceptions": ("GoogleAPIError",),
    "google.auth.exceptions": ("GoogleAuthError",),
    "paramiko": ("SSHException",),
}
_CACHE_PREFIXES = re.compile(r"^((simplecache|filecache|blockcache|cached)(://)?::)+")
_MAX_UPLOAD_ATTEMPTS = 3
# Types in the mount table. No other host can delete a file from one of these.
_SINGLE_HOST_FILE_SYSTEMS = {"apfs", "bcachefs", "btrfs", "erofs", "exfat", "ext2", "ext3", "ext4", "f2fs"}
_SINGLE_HOST_FILE_SYSTEMS |= {"hfs", "ntfs", "ntfs3", "overlay", "squashfs", "tmpfs", "vfat", "xfs", "zfs"}


def _redact_log_record(record: logging.LogRecord) -> bool:
    record.msg, record.args = redact_urls(record.getMessage()), ()
    return True


logging.getLogger("multicrit").addFilter(_redact_log_record)


@contextmanager
def translate_storage_errors() -> Iterator[None]:
    """Raise a storage client's credential, permission and connection errors as OSError."""
    try:
        yield
    except FileNotFoundError as error:
        # fsspec reports any HTTP failure as a missing file. A cause with a `response` is S3's own 404.
        cause = error.__cause__
        is_missing = getattr(cause, "status", None) == 404 or hasattr(cause, "response")
        if is_missing or not isinstance(cause, _get_client_errors()):
            raise
        raise _to_os_error(cause) from None
    except _get_client_errors() as error:
        raise _to_os_error(error) from None


def _get_client_errors() -> tuple[type[Exception], ...]:
    """A client that has not been imported cannot have raised an error."""
    return tuple(
        error_type
        for module, names in _CLIENT_ERRORS.items()
        for name in names
        if (error_type := getattr(sys.modules.get(module), name, None))
    )


def _to_os_error(error: Exception) -> OSError:
    if (status := getattr(error, "status", None)) in (401, 403):
        return OSError(f"access is refused (HTTP {status}). Check its credentials and expiry")
    return OSError(redact_urls(str(error)))


def resolve_location(location: Location) -> tuple[fsspec.AbstractFileSystem, str]:
    """Return the file system of `location`, with its listing cache cleared, and the absolute path in it."""
    url = os.fspath(location)
    is_signed = url.startswith(("http://", "https://")) and "?" in url  # quoting would break the signature
    try:
        with translate_storage_errors():
            fs, path = fsspec.url_to_fs(url, **({"encoded": True} if is_signed else {}))
    except (ImportError, OSError, ValueError) as error:
        raise InputError(f"Cannot open {location}: {error}") from None
    fs.invalidate_cache()
    return fs, path.rstrip("/") or "/"


def strip_cache_prefix(location: Location) -> str:
    """Return the target of a chained URL such as `simplecache::s3://bucket/key`, or else `location`."""
    return _CACHE_PREFIXES.sub("", os.fspath(location))


def to_absolute_location(location: Location) -> str:
    """Return a form of `location` that names the same files in any process: absolute, and with no cache."""
    fs, path = resolve_location(url := strip_cache_prefix(location))
    return path if is_local(fs) else url.rstrip("/")


def is_local(fs: fsspec.AbstractFileSystem) -> bool:
    """Return whether the paths of `fs` are the operating system's. `fs.local_file` is true of caches too."""
    return isinstance(fs, LocalFileSystem)


def is_s3(fs: fsspec.AbstractFileSystem) -> bool:
    """Return whether `fs` is S3 or an S3-compatible server."""
    return "s3" in get_protocols(fs)


def is_on_single_host_mount(path: str) -> bool:
    """Return whether the local `path` is on a file system that no other host can change, unlike NFS."""
    import psutil

    resolved_path = Path(path).resolve()
    types_by_mountpoint = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    for directory in (resolved_path, *resolved_path.parents):
        if directory in types_by_mountpoint:
            return types_by_mountpoint[directory].lower() in _SINGLE_HOST_FILE_SYSTEMS
    return False


def make_directory(fs: fsspec.AbstractFileSystem, path: str) -> None:
    """Create the directory `path` in `fs`, except in an object store, where that could create a bucket."""
    if isinstance(fs, CachingFileSystem):
        make_directory(fs.fs, path)
    elif not _OBJECT_STORES.intersection(get_protocols(fs)):
        fs.makedirs(path, exist_ok=True)


def get_protocols(fs: fsspec.AbstractFileSystem) -> tuple[str, ...]:
    """Return the URL schemes of `fs`."""
    return (fs.protocol,) if isinstance(fs.protocol, str) else tuple(fs.protocol)


@translate_storage_errors()
def list_files(fs: fsspec.AbstractFileSystem, directory: str) -> list[str]:
    """Return the paths under `directory` in `fs`, relative to it; none if it does not exist.

    On S3 they include those that remain only as a noncurrent version or an incomplete upload.
    """
    fs.invalidate_cache()
    paths = s3.list_retained_paths(fs, directory) if is_s3(fs) else set()
    with suppress(FileNotFoundError):
        paths.update(fs.find(directory))
    return sorted(path[len(directory) + 1 :] for path in paths if path.startswith(f"{directory}/"))


@translate_storage_errors()
def remove_file(fs: fsspec.AbstractFileSystem, path: str, root: str) -> bool:
    """Delete a file, if it exists.

    Args:
        fs, path: the file.
        root: the local directories below this one are deleted too, if they become empty.

    Returns:
        False if a versioned S3 bucket retains its content, because the policy does not allow erasing it.
    """
    with suppress(FileNotFoundError):
        if is_s3(fs):
            return s3.erase_object(fs, path)
        fs.rm_file(path)
    with suppress(OSError):
        while is_local(fs) and (path := path.rpartition("/")[0]).startswith(f"{root}/"):
            os.rmdir(path)
    return True


@translate_storage_errors()
def check_writable(directory: Location) -> None:
    """Raise OSError unless files can be written and deleted in `directory`, which need not exist yet."""
    fs, root = resolve_location(directory)
    if is_local(fs):
        ancestor = next(path for path in (Path(root), *Path(root).parents) if path.exists())
        if not ancestor.is_dir():
            raise FileExistsError(f"{ancestor} is a file, not a directory")
        tempfile.TemporaryFile(dir=ancestor).close()
    elif "https" in get_protocols(fs):
        raise OSError("files cannot be written over HTTP")
    else:
        make_directory(fs, root)
        fs.pipe_file(probe_path := f"{root}/.multicrit-{uuid.uuid4().hex}", b"")
        fs.rm_file(probe_path)


def write_files(directory: Location, files: Mapping[str, bytes]) -> None:
    """Check that `directory` is writable, and write each of `files`, by name, atomically."""
    fs, root = resolve_location(directory)
    try:
        check_writable(directory)
        for name, content in files.items():
            with replace_atomically(fs, f"{root}/{name}") as temporary_path:
                temporary_path.write_bytes(content)
    except OSError as error:
        raise InputError(f"Cannot write in {directory}: {error.strerror or error}.") from None


@contextmanager
def replace_atomically(fs: fsspec.AbstractFileSystem, path: str) -> Iterator[Path]:
    """Yield a local temporary path, whose content then replaces `path` in `fs`, atomically and durably."""
    directory = path.rpartition("/")[0] or "/"
    if not is_local(fs):
        with tempfile.TemporaryDirectory() as temporary_directory:
            yield (temporary_path := Path(temporary_directory, "upload"))
            with translate_storage_errors():
                make_directory(fs, directory)
                _upload_file(fs, temporary_path, path)
        return
    new_directories = [parent for parent in Path(path).parents if not parent.exists()]
    fs.makedirs(directory, exist_ok=True)
    temporary_path = Path(f"{path}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        yield temporary_path
        _sync_path(temporary_path)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
    if os.name == "posix":
        for changed_entry in (Path(path), *new_directories):
            _sync_path(changed_entry.parent)


def _upload_file(fs: fsspec.AbstractFileSystem, local_path: Path, path: str) -> None:
    """Retry on FileNotFoundError, which is how an upload ends if `remove_file` aborts it from elsewhere."""
    for _ in range(_MAX_UPLOAD_ATTEMPTS - 1):
        with suppress(FileNotFoundError):
            fs.put_file(str(local_path), path)
            return
    fs.put_file(str(local_path), path)


def _sync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
