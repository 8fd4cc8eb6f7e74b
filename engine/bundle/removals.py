"""Removals, which apply to every version: forgetting users, and dropping and restoring items."""

import logging
import time
from collections.abc import Sequence
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from engine.bundle import snapshot
from engine.bundle.changes import remove_users
from engine.bundle.garbage_collection import unlist_damaged_versions
from engine.bundle.records import Manifest, StoredFile
from engine.bundle.saving import get_default_checkpoint_directory
from engine.bundle.transaction import Transaction
from engine.core.errors import CorruptBundleError, InputError, format_names
from engine.data.readers.values import normalize_ids
from engine.data.vocabulary import Vocabulary
from engine.training.checkpoints import remove_checkpoints

log = logging.getLogger("multicrit")

# A copy of a file without some users and, by user id, the time of their latest row in the original.
_RewrittenFile = tuple[StoredFile, dict[str, float]]


def forget_users(transaction: Transaction, user_ids: Sequence[str]) -> None:
    """Erase `user_ids` from every file in `transaction`. The versions keep their names."""
    pointer, ids = transaction.pointer, pa.array(user_ids, pa.string())
    cutoffs, erased_ids = dict.fromkeys(user_ids, time.time()), set[str]()
    damaged_versions, visited_paths = unlist_damaged_versions(transaction), set[str]()
    for version in pointer.saved:
        manifest = transaction.read_manifest(version)
        rewriters = {manifest.snapshot.path: partial(_rewrite_snapshot, transaction, manifest, ids)}
        for file in filter(None, (update.rows for update in manifest.updates)):
            rewriters[file.path] = partial(_rewrite_rows, transaction, file, ids)
        try:
            for path in rewriters.keys() - visited_paths:
                if rewritten := transaction.compute_once(path, rewriters[path]):
                    pointer.rewritten[path], latest_times = rewritten
                    erased_ids |= latest_times.keys()
                    # The request covers every stored row, even one that is dated in the future.
                    for user_id, latest_time in latest_times.items():
                        cutoffs[user_id] = float(np.fmax(cutoffs[user_id], latest_time))
                visited_paths.add(path)
        except CorruptBundleError:  # it cannot be rewritten, and it may hold these users
            if version == pointer.live:
                raise
            damaged_versions.append(version)
    pointer.remove_versions(set(damaged_versions))
    removals = transaction.removals
    transaction.write_removals(
        removals.model_copy(update={"forgotten": removals.forgotten.add_users(cutoffs)})
    )
    transaction.schedule_garbage_collection()
    # This is repeated after the commit. Doing it now too leaves no checkpoint if the process is killed then.
    clear_checkpoints(transaction.storage.location, pointer.checkpoints)

    transaction.log_on_commit(f"Forgot {len(erased_ids):,} user(s) in every version.")
    if absent := [user_id for user_id in user_ids if user_id not in erased_ids]:
        message = (
            f"{len(absent):,} user(s) were in no version, or already forgotten: {format_names(absent, 5)}."
        )
        transaction.log_on_commit(f"{message} Their rows up to now will still be excluded.", logging.WARNING)
    if damaged_versions:
        message = f"Removed the deleted or damaged version(s) {format_names(damaged_versions)}."
        transaction.log_on_commit(message, logging.WARNING)


def clear_checkpoints(location: str, other_directories: Sequence[str]) -> None:
    """Delete the checkpoints in the bundle at `location` and in `other_directories`, or log a warning.

    They hold per-user parameters by index, so one user cannot be erased from them.
    """
    for directory in (get_default_checkpoint_directory(location), *other_directories):
        try:
            if retained_paths := remove_checkpoints(directory):
                raise PermissionError(
                    f"the bucket retains versions of {len(retained_paths)} file(s). "
                    "Allow s3:ListBucketVersions and s3:DeleteObjectVersion"
                )
        except (OSError, InputError) as error:
            log.warning("Delete the checkpoints in %s, which may hold these users: %s", directory, error)


def update_dropped_items(
    transaction: Transaction, drop_ids: list[str], restore_ids: list[str], items: Vocabulary | None
) -> None:
    """Drop and restore items.

    Args:
        transaction: records the change.
        drop_ids, restore_ids: the ids of the items.
        items: the catalogue's ids, to warn of unknown ones; None if no version is live.
    """
    if not drop_ids and not restore_ids:
        return
    removals = transaction.removals
    stored_ids = normalize_ids(pa.array(list(removals.dropped), pa.string())).to_pylist()
    dropped = dict(zip(stored_ids, removals.dropped.values(), strict=True))
    dropped |= dict.fromkeys(drop_ids, True) | dict.fromkeys(restore_ids, False)
    transaction.write_removals(removals.model_copy(update={"dropped": dropped}))

    for verb, ids in (("Dropped", drop_ids), ("Restored", restore_ids)):
        if ids:
            transaction.log_on_commit(f"{verb} {len(ids):,} item(s).")
    drop_column = pa.array(drop_ids, pa.string())
    unknown_ids = [] if items is None else drop_column.filter(items.encode(drop_column) < 0).to_pylist()
    ids_by_warning = {
        "were already dropped": [item for item in drop_ids if removals.dropped.get(item)],
        "are not in the catalogue, and will stay dropped if they join it": unknown_ids,
        "were not dropped": [item for item in restore_ids if not removals.dropped.get(item)],
    }
    for warning, ids in ids_by_warning.items():
        if ids:
            transaction.log_on_commit(
                f"{len(ids):,} item(s) {warning}: {format_names(ids, 5)}.", logging.WARNING
            )


def _rewrite_snapshot(transaction: Transaction, manifest: Manifest, ids: pa.Array) -> _RewrittenFile | None:
    """Write the snapshot without the users `ids`; None if it has none of them."""
    (table,) = transaction.read_tables([transaction.read_description(manifest)["files"][snapshot.USERS_FILE]])
    stored_ids = normalize_ids(table["id"].combine_chunks())
    users = np.flatnonzero(np.asarray(pc.is_in(stored_ids, ids)))
    if not len(users):
        return None
    bundle = transaction.load_snapshot(manifest)
    history, latest_times = bundle.history.select_users(users), np.full(len(users), np.nan)
    np.fmax.at(latest_times, history.user_index, history.time)
    file = transaction.write_snapshot(remove_users(bundle, users))
    return file, dict(zip(stored_ids.take(users).to_pylist(), latest_times.tolist(), strict=True))


def _rewrite_rows(transaction: Transaction, file: StoredFile, ids: pa.Array) -> _RewrittenFile | None:
    """Write an update's rows without the users `ids`; None if it has none of them."""
    (table,) = transaction.read_tables([transaction.resolve_file(file)])
    stored_ids = normalize_ids(table["user"].combine_chunks())
    is_erased = pc.is_in(stored_ids, ids)
    if not is_erased.true_count:
        return None
    erased_rows = pa.table({"user": stored_ids, "time": table["time"]}).filter(is_erased)
    latest = erased_rows.group_by("user").aggregate([("time", "max")]).to_pydict()
    file = transaction.write_table("rows.parquet", table.filter(pc.invert(is_erased)))
    return file, dict(zip(latest["user"], latest["time_max"], strict=True))
