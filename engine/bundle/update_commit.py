"""Storing an update as a new version, which shares the live version's snapshot."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial

import pyarrow as pa

from engine.bundle.guard import check_update
from engine.bundle.merging import UpdateBatch
from engine.bundle.pending_updates import from_stored_rows, has_events, to_stored_items, to_stored_rows
from engine.bundle.records import Counts, Manifest, Update
from engine.bundle.removals import clear_checkpoints, forget_users, update_dropped_items
from engine.bundle.replays import remove_replayed_events
from engine.bundle.saving import SavedVersion
from engine.bundle.transaction import Transaction, commit_change
from engine.core.errors import InputError, format_count
from engine.core.storage import Location
from engine.data.forgotten import ForgottenUsers
from engine.data.schema import Schema
from engine.data.side_tables import SideTable
from engine.data.validate import MAX_KINDS, describe_too_many_kinds

# Past either limit, the updates are compacted into a new snapshot, so that a version stays fast to load.
_MAX_PENDING_ROWS, _MAX_PENDING_UPDATES = 200_000, 250


@dataclass(frozen=True)
class UpdateRequest:
    """The arguments of `engine.update`. Tables are read in the transaction, since they depend on its state.

    Attributes:
        read_rows: returns clean rows, given the live schema and the forgotten users; None for no rows.
        read_items: returns an item table, given the live schema and the column types to keep; None for none.
    """

    read_rows: Callable[[Schema, ForgottenUsers], pa.Table] | None
    read_items: Callable[[Schema, pa.Schema | None], SideTable] | None
    replace_items: bool
    drop_items: list[str]
    restore_items: list[str]
    forget_users: list[str]
    hold: bool
    force: bool

    @property
    def has_tables(self) -> bool:
        return bool(self.read_rows or self.read_items)


def commit_update(location: Location, request: UpdateRequest) -> SavedVersion:
    """Apply `request` to the bundle at `location` atomically, and return the new version."""

    def apply_request(transaction: Transaction) -> tuple[SavedVersion, list[str]]:
        pointer = transaction.pointer
        if request.forget_users:
            forget_users(transaction, request.forget_users)
        if pointer.live or request.has_tables:
            return _add_updated_version(transaction, request), pointer.checkpoints
        update_dropped_items(transaction, request.drop_items, request.restore_items, None)
        return SavedVersion(transaction.storage.location, pointer.saved[-1], False, []), pointer.checkpoints

    saved, checkpoint_directories = commit_change(location, apply_request)
    if request.forget_users:
        clear_checkpoints(saved.location, checkpoint_directories)
    return saved


def _add_updated_version(transaction: Transaction, request: UpdateRequest) -> SavedVersion:
    live = transaction.read_manifest(transaction.live_version)
    schema, forgotten = transaction.read_schema(live), transaction.removals.forgotten
    pending = transaction.read_updates(live.updates, schema)
    now = datetime.now(UTC)
    update = Update(revision=transaction.revision, made=now, replace_items=request.replace_items)
    rows = None
    if request.read_rows:
        rows = transaction.compute_once(schema, partial(request.read_rows, schema, forgotten))
    include_times = pending.has_events or (rows is not None and has_events(rows))
    snapshot_metadata = transaction.read_snapshot_metadata(live, include_times)
    before = snapshot_metadata.apply_updates(pending)

    if rows is not None:
        rows, replayed_count = remove_replayed_events(rows, before)
        if replayed_count:
            transaction.log_on_commit(f"Left out {replayed_count:,} undated event(s) of a replayed file.")
        table = to_stored_rows(rows, schema)
        if len(rows := from_stored_rows(table, schema)):
            update.rows = transaction.write_table("rows.parquet", table)
            update.n_rows = len(rows)
            pending.batches.append(UpdateBatch(rows, now.timestamp()))
    if request.read_items:
        items = request.read_items(schema, None if request.replace_items else before.catalogue.schema)
        update.items = transaction.write_table("items.parquet", to_stored_items(items))
        pending.item_tables.append((items, request.replace_items))
    after = snapshot_metadata.apply_updates(pending)
    if len(after.schema.kinds) > MAX_KINDS:
        raise InputError(describe_too_many_kinds(after.schema.kinds[::-1]))
    update_dropped_items(transaction, request.drop_items, request.restore_items, after.items)
    if request.has_tables:
        transaction.log_on_commit(_describe_additions(before.counts, after.counts, update.n_rows))

    objections = [] if request.force else list(check_update(before, after, rows))
    fields = {
        "action": "update",
        "counts": after.counts,
        "as_of": transaction.pointer.revision,
        "updates": [*live.updates, update] if update.rows or update.items else live.updates,
        "objections": objections,
    }
    is_live = not (request.hold or objections)
    manifest = _compact_if_needed(transaction, live.model_copy(update=fields))
    version = transaction.add_version(manifest, is_live)
    return SavedVersion(transaction.storage.location, version, is_live, objections)


def _compact_if_needed(transaction: Transaction, manifest: Manifest) -> Manifest:
    """Format 1 is always compacted, since its snapshot is in a version's directory, which may be deleted."""
    updates = manifest.updates
    row_count = sum(update.n_rows for update in updates)
    if len(updates) <= _MAX_PENDING_UPDATES and row_count <= _MAX_PENDING_ROWS and manifest.format > 1:
        return manifest
    snapshot = transaction.write_snapshot(transaction.load_version(manifest))
    last_revision = max([manifest.folded, *(update.revision for update in updates)])
    return manifest.model_copy(update={"snapshot": snapshot, "updates": [], "folded": last_revision})


def _describe_additions(before: Counts, after: Counts, row_count: int) -> str:
    added = {name: count - getattr(before, name) for name, count in after}
    phrases = [format_count(count, name) for name, count in added.items() if count]
    sentences = [f"Added {', '.join(phrases)}."] if phrases else []
    if repeated_count := row_count - added["reviews"] - added["events"]:
        sentences.append(f"{repeated_count:,} row(s) correct or repeat an earlier one.")
    return " ".join(sentences) or "Added no user, item or row."
