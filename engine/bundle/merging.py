"""Encoding the rows of updates for a bundle, and discarding those that it already holds."""

from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
import pyarrow as pa

from engine.bundle.histories import merge_histories
from engine.core.arrays import Array, find_run_starts
from engine.data.encode import encode_block, fingerprint_anonymous_rows, to_unsorted_interactions
from engine.data.feedback import FeedbackRules
from engine.data.interactions import Histories, Interactions, count_rows_by_item
from engine.data.schema import Schema
from engine.data.user_batches import HistoryChange
from engine.data.vocabulary import Vocabulary


class BundleData(Protocol):
    """The attributes of a `Bundle` that merging reads. `VersionMetadata` has them too."""

    @property
    def schema(self) -> Schema: ...
    @property
    def users(self) -> Vocabulary: ...
    @property
    def items(self) -> Vocabulary: ...
    @property
    def history(self) -> Histories: ...
    @property
    def anonymous(self) -> Array: ...
    @property
    def file_digests(self) -> Array: ...


@dataclass(frozen=True)
class UpdateBatch:
    """One update's clean `rows`, and the Unix time at which it was made."""

    rows: pa.Table
    update_time: float


@dataclass(frozen=True)
class MergeResult:
    """The new values of five attributes of a `Bundle`, and the `change` to its histories."""

    schema: Schema
    users: Vocabulary
    items: Vocabulary
    anonymous: Array
    file_digests: Array
    change: HistoryChange

    def count_added_rows(self) -> Array:
        """Return (2, I) int64: the net number of new reviews and of new events, by item."""
        item_count = len(self.items)
        return count_rows_by_item(self.change.after, item_count) - count_rows_by_item(
            self.change.before, item_count
        )


def merge_updates(bundle: BundleData, batches: list[UpdateBatch]) -> MergeResult:
    """Return the effect on `bundle` of applying `batches`, of which there is at least one, in order."""
    table = pa.concat_tables(batch.rows for batch in batches)
    schema, users, items, rows = encode_rows(bundle, table)
    batch_indices = np.arange(len(batches)).repeat([len(batch.rows) for batch in batches])
    is_increment, file_digests = table["is_increment"].to_numpy(), table["file_digest"].to_numpy()
    is_anonymous, hashes = rows.user < 0, fingerprint_anonymous_rows(rows, table["order"].to_numpy())
    is_new = ~is_anonymous
    is_new[is_anonymous] = _find_new_hashes(hashes, batch_indices[is_anonymous], bundle.anonymous)
    # An update that was carried over to a training run may be of a file that the run read.
    is_new = (is_new | is_increment) & ~np.isin(file_digests, bundle.file_digests)

    updates, kept_indices = [], []
    for batch_index, batch in enumerate(batches):
        indices = np.flatnonzero(is_new & (batch_indices == batch_index))
        distinct_rows, distinct_indices = rows.select_rows(indices).deduplicate()
        updates.append((distinct_rows, batch.update_time))
        kept_indices.append(indices[distinct_indices])
    sequence, feedback = np.concatenate(kept_indices), FeedbackRules.from_schema(schema)
    return MergeResult(
        schema,
        users,
        items,
        anonymous=np.sort(np.append(bundle.anonymous, hashes[is_new[is_anonymous]])),
        file_digests=np.union1d(bundle.file_digests, file_digests[file_digests > 0]),
        change=merge_histories(bundle.history, updates, sequence, is_increment[sequence], feedback),
    )


def encode_rows(bundle: BundleData, table: pa.Table) -> tuple[Schema, Vocabulary, Vocabulary, Interactions]:
    """Encode the usable clean rows in `table` with the ids and event kinds of `bundle`.

    Returns:
        The bundle's schema, users and items, each with the new values appended; and the rows in input order.
    """
    users, items = bundle.users.extend(table["user"]), bundle.items.extend(table["item"])
    kinds = Vocabulary(pa.array(bundle.schema.kinds, pa.string())).extend(table["kind"]).names
    schema = replace(bundle.schema, kinds=tuple(kinds))
    encoded = encode_block(table, users, items, schema.kinds, range(len(schema.scales)))
    return schema, users, items, to_unsorted_interactions(encoded, range(len(users)))


def _find_new_hashes(hashes: Array, batch_indices: Array, stored_hashes: Array) -> Array:
    """(N,) mask of a multiset union: a hash's n-th copy in a batch is new if no n-th copy came earlier."""
    order = np.lexsort((batch_indices, hashes))
    positions, copy_numbers = np.arange(len(order)), np.empty(len(order), np.int64)
    is_run_start = find_run_starts(hashes[order], batch_indices[order])
    copy_numbers[order] = positions - np.maximum.accumulate(positions * is_run_start)
    order, is_first = np.lexsort((batch_indices, copy_numbers, hashes)), np.empty(len(order), bool)
    is_first[order] = find_run_starts(hashes[order], copy_numbers[order])
    stored_counts = stored_hashes.searchsorted(hashes, "right") - stored_hashes.searchsorted(hashes, "left")
    return is_first & (copy_numbers >= stored_counts)
