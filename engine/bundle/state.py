"""Reading a bundle's directory as one revision of its pointer describes it."""

import io
import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from engine.bundle import snapshot
from engine.bundle.contents import Bundle
from engine.bundle.merging import UpdateBatch
from engine.bundle.metadata import VersionMetadata
from engine.bundle.pending_updates import PendingUpdates, from_stored_items, from_stored_rows
from engine.bundle.records import (
    FORMAT,
    Counts,
    Manifest,
    Pointer,
    Removals,
    StoredFile,
    Update,
    compute_manifest_checksum,
)
from engine.bundle.storage import BundleStorage
from engine.core.errors import BundleError, CorruptBundleError, InputError, format_names
from engine.core.managed_files import POINTER_FILE, VERSION_FILE_PATTERN
from engine.data.readers.values import normalize_ids
from engine.data.schema import Schema


def parse_pointer(storage: BundleStorage, content: bytes) -> Pointer:
    """Return the pointer in `content`, or raise the DamagedError of `storage`."""
    with suppress(ValueError):
        pointer = Pointer.model_validate_json(content)
        pointer.saved = pointer.saved or list(dict.fromkeys(pointer.versions))
        if pointer.saved:
            return pointer
    fix = "Restore that file, or train into another directory"
    raise storage.create_damaged_error(f"{POINTER_FILE} names no version", fix)


def get_manifest_path(version: str) -> str:
    """Return the path of the manifest of `version`, relative to the bundle's directory."""
    return f"versions/{version}/manifest.json"


class BundleState:
    """The versions in `storage`, as `pointer` lists them. Reading a corrupt file raises DamagedError."""

    def __init__(self, storage: BundleStorage, pointer: Pointer) -> None:
        self.storage, self.pointer = storage, pointer
        self._manifests: dict[str, Manifest] = {}
        self._descriptions: dict[str, dict[str, Any]] = {}  # by path

    @property
    def live_version(self) -> str:
        if self.pointer.live is None:
            raise BundleError(f"No version of {self.storage.location} is live yet. Promote one.")
        return self.pointer.live

    @cached_property
    def saved_versions(self) -> list[str]:
        """Every version, oldest first. A pointer of format 1 omits those that were rolled back."""
        if self.pointer.revision:
            return self.pointer.saved
        matches = map(VERSION_FILE_PATTERN.fullmatch, self.storage.list_paths("versions"))
        unlisted = {match["version"] for match in matches if match} - set(self.pointer.saved)
        manifests = {name: self.find_manifest(name) for name in unlisted}
        rolled_back = [name for name, manifest in manifests.items() if manifest and manifest.format == 1]
        return sorted([*self.pointer.saved, *rolled_back], key=lambda name: name.partition("-")[0])

    @cached_property
    def removals(self) -> Removals:
        file = self.pointer.removals
        return Removals.model_validate_json(self._read_file(file)) if file else Removals()

    def require_version(self, version: str) -> str:
        """Return `version`, or raise InputError if the bundle does not have it."""
        if version not in self.pointer.saved and version not in self.saved_versions:
            raise InputError(
                f"The bundle at {self.storage.location} has no version {format_names([version])}. "
                f"Its latest are {format_names(self.saved_versions[::-1], 5)}."
            )
        return version

    def read_manifest(self, version: str) -> Manifest:
        """Return the manifest of `version`."""
        if version not in self._manifests:
            self._manifests[version] = self._parse_manifest(version)
        return self._manifests[version]

    def find_manifest(self, version: str | None) -> Manifest | None:
        """Return the manifest of `version`, or None if that is None or its manifest is damaged."""
        try:
            return self.read_manifest(version) if version else None
        except CorruptBundleError:
            return None

    def resolve_file(self, file: StoredFile) -> StoredFile:
        """Return the file that replaced a manifest's `file` when a user was forgotten, or else `file`."""
        return self.pointer.rewritten.get(file.path, file)

    def read_description(self, manifest: Manifest) -> dict[str, Any]:
        """Return the description of the snapshot of `manifest`. Its `files` maps names to `StoredFile`s."""
        file = self.resolve_file(manifest.snapshot)
        if file.path not in self._descriptions:
            description = json.loads(self._read_file(file))
            files = {name: StoredFile(**fields) for name, fields in description["files"].items()}
            self._descriptions[file.path] = description | {"files": files}
        return self._descriptions[file.path]

    def list_files(self, manifest: Manifest) -> list[StoredFile]:
        """Return every file that `manifest` references."""
        update_files = [file for update in manifest.updates for file in (update.rows, update.items) if file]
        snapshot_files = self.read_description(manifest)["files"].values()
        return [*map(self.resolve_file, [manifest.snapshot, *update_files]), *snapshot_files]

    def read_schema(self, manifest: Manifest) -> Schema:
        """Return the schema of the snapshot of `manifest`."""
        return snapshot.parse_schema(self.read_description(manifest))

    def read_tables(self, files: Sequence[StoredFile]) -> list[pa.Table]:
        """Return the table in each of the Parquet `files`."""
        with self.storage.fetch_files({file.path: file for file in files}) as paths:
            return [snapshot.read_table(paths[file.path]) for file in files]

    def read_updates(self, updates: Sequence[Update], schema: Schema) -> PendingUpdates:
        """Return the contents of `updates`, with the rating columns of `schema`."""
        row_files = {self.resolve_file(update.rows): update.made for update in updates if update.rows}
        item_files = {update.items: update.replace_items for update in updates if update.items}
        row_tables = [from_stored_rows(table, schema) for table in self.read_tables(list(row_files))]
        item_tables = map(from_stored_items, self.read_tables(list(item_files)))
        times = (made.timestamp() for made in row_files.values())
        batches = [batch for batch in map(UpdateBatch, row_tables, times) if len(batch.rows)]
        return PendingUpdates(batches, list(zip(item_tables, item_files.values(), strict=True)))

    def load_snapshot(self, manifest: Manifest) -> Bundle:
        """Return the snapshot of `manifest`, without its updates."""
        description = self.read_description(manifest)
        with self.storage.fetch_files(description["files"]) as paths:
            return snapshot.read_snapshot(description, paths)

    def load_version(self, manifest: Manifest) -> Bundle:
        """Return the snapshot of `manifest`, with its updates and the bundle's removals applied."""
        bundle = self.load_snapshot(manifest)
        return self.apply_removals(self.read_updates(manifest.updates, bundle.schema).apply_to_bundle(bundle))

    def read_snapshot_metadata(self, manifest: Manifest, include_times: bool) -> VersionMetadata:
        """Return the metadata of the snapshot of `manifest`. Merging events into it needs `include_times`."""
        description = self.read_description(manifest)
        if description["format"] == 1:
            return VersionMetadata.from_bundle(self.load_snapshot(manifest))
        names = [*snapshot.METADATA_FILES, snapshot.TIMES_FILE] if include_times else snapshot.METADATA_FILES
        with self.storage.fetch_files({name: description["files"][name] for name in names}) as paths:
            return VersionMetadata.from_files(description, paths)

    def read_version_metadata(self, manifest: Manifest) -> VersionMetadata:
        """Return the metadata of the snapshot of `manifest`, with its updates applied."""
        updates = self.read_updates(manifest.updates, self.read_schema(manifest))
        return self.read_snapshot_metadata(manifest, updates.has_events).apply_updates(updates)

    def apply_removals(self, bundle: Bundle) -> Bundle:
        """Return `bundle` with this directory's dropped items and forgotten users."""
        if self.pointer.removals is None:  # format 1 stored dropped items in each version
            return bundle
        dropped = self.removals.dropped
        ids = pa.array([item for item in dropped if dropped[item]], pa.string())
        is_dropped = np.asarray(pc.is_in(normalize_ids(bundle.items.ids), normalize_ids(ids)))
        return replace(bundle, dropped=is_dropped, forgotten=self.removals.forgotten)

    def _read_file(self, file: StoredFile) -> bytes:
        with self.storage.fetch_files({file.path: file}) as paths:
            return paths[file.path].read_bytes()

    def _parse_manifest(self, version: str) -> Manifest:
        path = get_manifest_path(version)
        if (content := self.storage.read_file(path)) is None:
            raise self.storage.create_damaged_error(f"{path} is missing")
        try:
            fields = json.loads(content)
            if fields["format"] > FORMAT:
                raise BundleError(
                    f"The bundle at {self.storage.location} has format {fields['format']}, and this "
                    f"multicrit reads up to {FORMAT}. Upgrade multicrit."
                )
            if fields.pop("checksum") == compute_manifest_checksum(fields):
                return self._parse_format_1(version, fields) if fields["format"] == 1 else Manifest(**fields)
        except BundleError:
            raise
        except (ValueError, KeyError, TypeError):
            pass
        raise self.storage.create_damaged_error(f"{path} is modified or truncated")

    def _parse_format_1(self, version: str, fields: dict[str, Any]) -> Manifest:
        """Format 1 stored a snapshot in each version's directory, with the manifest as its description."""
        description_file = StoredFile(path=get_manifest_path(version), size=0, crc32=0)
        counts = Counts(users=0, items=fields["shape"]["n_items"], reviews=fields["training"]["reviews"])
        manifest = Manifest(
            format=1,
            saved=fields["saved"],
            action="save",
            model=fields["model"],
            counts=counts,
            snapshot=description_file,
        )
        if description_file.path in self.pointer.rewritten:
            return manifest.model_copy(update={"counts": Counts(**self.read_description(manifest)["counts"])})
        files = {}
        for name, crc32 in fields["files"].items():
            path = f"versions/{version}/{name}"
            files[name] = StoredFile(path=path, size=self.storage.get_size(path), crc32=crc32)
        self._descriptions[description_file.path] = fields | {"files": files}
        counts.users = pq.read_metadata(io.BytesIO(self._read_file(files[snapshot.USERS_FILE]))).num_rows
        return manifest
