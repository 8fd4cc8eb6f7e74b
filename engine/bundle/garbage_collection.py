"""Deleting the files that multicrit wrote in a bundle's directory, and that no version references."""

from engine.bundle.state import BundleState, get_manifest_path
from engine.core.errors import BundleError, CorruptBundleError
from engine.core.managed_files import OBJECT_PATTERN, VERSION_FILE_PATTERN


def collect_garbage(state: BundleState) -> None:
    """Delete the files that `state` does not reference, except those of its epoch, which may yet commit.

    Raises:
        BundleError: a versioned bucket retains deleted files, because the policy does not allow erasing them.
    """
    pointer, storage = state.pointer, state.storage
    referenced = {get_manifest_path(name) for name in pointer.saved}
    for name in pointer.saved:
        referenced.update(file.path for file in state.list_files(state.read_manifest(name)))
    referenced |= {pointer.removals.path} if pointer.removals else set()
    # Manifests go first, so that a version is absent rather than incomplete if the process is killed.
    garbage_paths = [
        match[0]
        for match in filter(None, map(VERSION_FILE_PATTERN.fullmatch, storage.list_paths("versions")))
        if match[0] not in referenced and _read_epoch(state, match["version"]) < pointer.epoch
    ]
    garbage_paths += [
        match[0]
        for match in filter(None, map(OBJECT_PATTERN.fullmatch, storage.list_paths("objects")))
        if match[0] not in referenced and int(match["epoch"]) < pointer.epoch
    ]
    if retained_paths := [path for path in garbage_paths if not storage.delete_file(path)]:
        raise BundleError(
            f"The versioned bucket of {storage.location} retains {len(retained_paths):,} deleted file(s) as "
            "noncurrent versions. Allow s3:ListBucketVersions and s3:DeleteObjectVersion."
        )


def unlist_damaged_versions(state: BundleState) -> list[str]:
    """Remove from the pointer of `state`, and return, the versions with no valid manifest or description."""
    damaged_versions = []
    for name in state.pointer.saved:
        try:
            state.read_description(state.read_manifest(name))
        except CorruptBundleError:
            if name == state.pointer.live:
                raise
            damaged_versions.append(name)
    state.pointer.remove_versions(set(damaged_versions))
    return damaged_versions


def _read_epoch(state: BundleState, version: str) -> int:
    manifest = state.find_manifest(version)
    return manifest.epoch if manifest else -1
