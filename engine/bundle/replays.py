"""Separating an update's new undated events from those of a file that the bundle already holds."""

import numpy as np
import pyarrow as pa

from engine.bundle.merging import BundleData, encode_rows
from engine.core.arrays import Array, encode_pairs
from engine.data.clean import drop_excluded_rows, get_partition_index
from engine.data.interactions import REVIEW, Interactions
from engine.data.replays import find_undated_events, hash_events

_MIN_EVENTS_IN_EXPORT = 100  # fewer could all be genuine repeats


def remove_replayed_events(table: pa.Table, bundle: BundleData) -> tuple[pa.Table, int]:
    """Remove the undated events at the start of a file, if they are those of a file that was given before.

    Args:
        table: an update's clean rows in input order, unusable ones included.
        bundle: the version that the update is applied to.

    Returns:
        The remaining usable rows, and the number of rows that were removed. The rows gain two columns.
        `file_digest` is the digest of an undated event's file, and otherwise 0. `is_increment` marks the
        undated events whose count adds to a stored one. It is false in a file that is a full export.
    """
    undated_rows = np.flatnonzero(find_undated_events(table))
    file_indices = get_partition_index(table["order"].to_numpy()[undated_rows])
    file_digest, is_increment = np.zeros(len(table), np.uint64), np.zeros(len(table), bool)
    is_replayed = np.zeros(len(table), bool)
    for rows in (undated_rows[file_indices == index] for index in np.unique(file_indices)):
        events = table.take(rows)
        prefix_digests = hash_events(events).cumsum()
        replayed_count = np.flatnonzero(np.isin(prefix_digests, bundle.file_digests)).max(initial=-1) + 1
        is_replayed[rows[:replayed_count]], file_digest[rows] = True, prefix_digests[-1]
        is_increment[rows] = replayed_count or not _is_full_export(drop_excluded_rows(events), bundle)
    table = table.append_column("file_digest", [file_digest]).append_column("is_increment", [is_increment])
    return drop_excluded_rows(table.filter(~is_replayed)), int(is_replayed.sum())


def _is_full_export(events: pa.Table, bundle: BundleData) -> bool:
    """Whether the clean `events` include every undated event of the snapshot, with at least its count."""
    history = bundle.history
    is_undated = (history.kind != REVIEW) & np.isnan(history.time)
    if not _MIN_EVENTS_IN_EXPORT <= np.count_nonzero(is_undated) <= len(events):
        return False
    stored = history.select_rows(is_undated).to_interactions()
    new, _ = encode_rows(bundle, events)[-1].deduplicate()
    stored_keys, new_keys = _compute_keys(stored), _compute_keys(new)
    indices = new_keys.searchsorted(stored_keys).clip(max=len(new) - 1)
    return bool(((new_keys[indices] == stored_keys) & (new.count[indices] >= stored.count)).all())


def _compute_keys(rows: Interactions) -> Array:
    """(N,) a record for each row that sorts by user, item and kind."""
    return np.rec.fromarrays([encode_pairs(rows.user, rows.item), rows.kind])
