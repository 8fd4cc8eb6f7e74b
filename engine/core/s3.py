"""The data that S3 keeps outside an ordinary listing: noncurrent versions and incomplete multipart uploads.

Paths are fsspec's, `BUCKET/KEY`.
"""

import logging
from functools import cache
from typing import Any

import fsspec

log = logging.getLogger("multicrit")

# The policy lacks the permission, or an S3-compatible server lacks the operation.
_UNAVAILABLE_STATUSES = {403, 405, 501}
_PAGINATION_MARKERS = "KeyMarker", "VersionIdMarker", "UploadIdMarker"


def get_http_status(error: OSError) -> int | None:
    """Return the status of the response that made s3fs raise `error`, or None if there was no response."""
    return getattr(error.__cause__, "response", {}).get("ResponseMetadata", {}).get("HTTPStatusCode")


def list_retained_paths(fs: fsspec.AbstractFileSystem, directory: str) -> set[str]:
    """Return the paths under `directory` in `fs` that have a version, delete marker or incomplete upload.

    A listing that the policy denies contributes no path.
    """
    bucket, prefix, _ = fs.split_path(f"{directory}/")
    entries = (_list_versions(fs, bucket, prefix) or []) + (_list_uploads(fs, bucket, prefix) or [])
    return {f"{bucket}/{entry['Key']}" for entry in entries}


def erase_object(fs: fsspec.AbstractFileSystem, path: str) -> bool:
    """Delete the object at `path` in `fs` with all its versions, and abort its incomplete uploads.

    Returns:
        False if the bucket is versioned and the policy does not allow deleting versions. The object then
        has a delete marker, and `list_retained_paths` finds it once the policy allows that.
    """
    bucket, key, _ = fs.split_path(path)
    fs.invalidate_cache(path)
    response = fs.call_s3("delete_object", Bucket=bucket, Key=key)
    if not _delete_entries(fs, "abort_multipart_upload", "UploadId", path, _list_uploads(fs, bucket, key)):
        _warn_of_retained_uploads(bucket)
    if not response.get("DeleteMarker"):  # versioning has never been enabled
        return True
    return _delete_entries(fs, "delete_object", "VersionId", path, _list_versions(fs, bucket, key))


def _delete_entries(
    fs: fsspec.AbstractFileSystem,
    operation: str,
    id_field: str,
    path: str,
    entries: list[dict[str, Any]] | None,
) -> bool:
    """Call `operation` for the `entries` at `path`. Return False if it or the listing is denied."""
    bucket, key, _ = fs.split_path(path)
    return entries is not None and all(
        _call_if_available(fs, operation, Bucket=bucket, Key=key, **{id_field: entry[id_field]}) is not None
        for entry in entries
        if entry["Key"] == key
    )


@cache  # once for each bucket
def _warn_of_retained_uploads(bucket: str) -> None:
    log.warning(
        "Cannot abort incomplete multipart uploads in bucket %r, so the parts of a killed upload stay there. "
        "Allow s3:ListBucketMultipartUploads and s3:AbortMultipartUpload.",
        bucket,
    )


def _list_versions(fs: fsspec.AbstractFileSystem, bucket: str, prefix: str) -> list[dict[str, Any]] | None:
    """Delete markers come last, since deleting one first would make an old version current again."""
    return _list_all_pages(fs, "list_object_versions", ("Versions", "DeleteMarkers"), bucket, prefix)


def _list_uploads(fs: fsspec.AbstractFileSystem, bucket: str, prefix: str) -> list[dict[str, Any]] | None:
    return _list_all_pages(fs, "list_multipart_uploads", ("Uploads",), bucket, prefix)


def _list_all_pages(
    fs: fsspec.AbstractFileSystem, operation: str, fields: tuple[str, ...], bucket: str, prefix: str
) -> list[dict[str, Any]] | None:
    """Return the entries of each of `fields` in turn, or None if `operation` is unavailable."""
    pages, markers = [], dict[str, str]()
    while (page := _call_if_available(fs, operation, Bucket=bucket, Prefix=prefix, **markers)) is not None:
        pages.append(page)
        if not page.get("IsTruncated"):
            return [entry for field in fields for page in pages for entry in page.get(field, ())]
        markers = {name: page[f"Next{name}"] for name in _PAGINATION_MARKERS if page.get(f"Next{name}")}
    return None


def _call_if_available(
    fs: fsspec.AbstractFileSystem, operation: str, **parameters: str
) -> dict[str, Any] | None:
    """Return the response, which is empty if the target no longer exists, or None if it is unavailable."""
    try:
        return fs.call_s3(operation, **parameters)
    except FileNotFoundError:
        return {}
    except OSError as error:
        if get_http_status(error) in _UNAVAILABLE_STATUSES:
            return None
        raise
