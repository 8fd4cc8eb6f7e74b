"""Step 4, encode: from clean blocks to vocabularies, scales and arrays of indices."""

import logging
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from engine.core.arrays import Array, compute_offsets, hash_integers
from engine.core.errors import InputError, format_names
from engine.core.threads import map_parallel
from engine.data.clean import drop_excluded_rows, get_row_index
from engine.data.diagnostics import Diagnostics, count_superseded_reviews
from engine.data.event_kinds import compute_event_weights
from engine.data.features import FeatureEncoder
from engine.data.feedback import FeedbackRules
from engine.data.interactions import REVIEW, Interactions
from engine.data.read import Reviews
from engine.data.readers.sources import Partition
from engine.data.scale import Scale
from engine.data.schema import Schema
from engine.data.side_tables import SideTable, read_side_table
from engine.data.summary import ExcludedRows, Summary
from engine.data.vocabulary import Vocabulary, find_indices

log = logging.getLogger("multicrit")

PartitionReader = Callable[[Sequence[Partition]], Iterable[pa.Table]]

_ROWS_PER_USER_COST = 4  # training spends about as long on a user as on this many rows


def read_in_process(partitions: Sequence[Partition]) -> Iterable[pa.Table]:
    """Return the batches of `partitions`, read in this process."""
    return (table for partition in partitions for table in partition.read_tables())


@dataclass(frozen=True)
class Encoding:
    """How clean blocks become numbers, for U users and I items."""

    schema: Schema
    users: Vocabulary
    items: Vocabulary
    rating_columns: tuple[int, ...]  # the clean rating columns in use
    rows_per_user: Array  # (U,)
    row_count: int
    catalogue: pa.Table  # the item table's columns, I rows; it may have no columns
    user_table: pa.Table  # likewise, U rows
    file_digests: Array  # uint64, of the files that have undated events

    @classmethod
    def from_summary(
        cls,
        reviews: Reviews,
        summary: Summary,
        diagnostics: Diagnostics,
        read: PartitionReader = read_in_process,
    ) -> "Encoding":
        """Build the encoding of a data set.

        Args:
            reviews: the opened tables.
            summary, diagnostics: the results of validating them.
            read: reads a user table that is too large to load whole.

        Returns:
            The encoding.
        """
        names = reviews.layout.ratings if summary.review_count else ()
        columns = tuple(
            index for index, name in enumerate(names) if name not in diagnostics.rejected_criteria
        )
        item_table, user_table = reviews.items, _read_user_table(reviews, summary, read)
        users = Vocabulary.from_columns(
            *summary.users["id"].chunks, *([user_table.ids] if user_table else [])
        )
        items = Vocabulary.from_columns(summary.items, *([item_table.ids] if item_table else []))
        if item_table and len(items) == len(summary.items) + len(item_table.ids):
            raise InputError(
                "The item table has none of the reviewed items: its ids are "
                f"{format_names(item_table.ids[:4], 3)} and the reviews have "
                f"{format_names(summary.items[:4], 3)}."
            )
        rows_per_user = np.zeros(len(users), np.int64)
        rows_per_user[users.encode(summary.users["id"])] = summary.users["count"].to_numpy()
        return cls(
            schema=_build_schema(reviews, summary, columns),
            users=users,
            items=items,
            rating_columns=columns,
            rows_per_user=rows_per_user,
            row_count=summary.row_count,
            catalogue=item_table.align_rows(items) if item_table else pa.table({}),
            user_table=user_table.align_rows(users) if user_table else pa.table({}),
            file_digests=np.array([total % 2**64 for total in summary.event_hash_sums.values()], np.uint64),
        )

    @property
    def learnable_catalogue(self) -> pa.Table:
        return self.catalogue.drop_columns(self.schema.get_derived_names("item"))

    @cached_property
    def item_features(self) -> FeatureEncoder:
        return FeatureEncoder.from_table(self.learnable_catalogue)

    @cached_property
    def user_features(self) -> FeatureEncoder:
        return FeatureEncoder.from_table(self.user_table.drop_columns(self.schema.get_derived_names("user")))

    def encode(self, table: pa.Table) -> pa.Table:
        """Return the clean block `table` as `encode_block` encodes it."""
        return encode_block(table, self.users, self.items, self.schema.kinds, self.rating_columns)

    def split_users(self, shard_count: int) -> list[range]:
        """Return `shard_count` ranges of consecutive users, with about equal work in each."""
        offsets = compute_offsets(self.rows_per_user + _ROWS_PER_USER_COST)
        boundaries = [
            0,
            *np.searchsorted(offsets, offsets[-1] * np.arange(1, shard_count) / shard_count),
            len(self.users),
        ]
        return [range(boundaries[index], boundaries[index + 1]) for index in range(shard_count)]


def _build_schema(reviews: Reviews, summary: Summary, columns: tuple[int, ...]) -> Schema:
    layout, event_layout, options = reviews.layout, reviews.tables[-1].layout, reviews.layout.options
    names = [layout.ratings[index] for index in columns]
    values = [summary.columns[index].values for index in columns]
    scales = [
        np.append(levels, options.get_scale(name) or ()) for levels, name in zip(values, names, strict=True)
    ]
    day_first = event_layout.day_first if layout.day_first is None else layout.day_first
    weights, review_weight = compute_event_weights(
        summary.kind_counts, summary.review_count, options.event_weights
    )
    if absent_kinds := [kind for kind in options.event_weights if kind not in summary.kind_counts]:
        log.warning("No event has the kind %s that --event-weight names.", format_names(absent_kinds))
    return Schema(
        user=layout.user,
        item=layout.item,
        overall=names[0] if names else None,
        time=layout.time or event_layout.time,
        criteria=tuple(names[1:]),
        scales=tuple(map(Scale.from_values, scales)),
        missing=options.missing,
        anonymous=options.anonymous,
        event=event_layout.event if summary.kind_counts else None,
        count=event_layout.count,
        kinds=tuple(sorted(summary.kind_counts, key=lambda kind: (-summary.kind_counts[kind], kind))),
        day_first=bool(day_first),
        any_date_order=day_first is None,
        event_weights=tuple(sorted(weights.items())),
        review_weight=review_weight,
    )


def _read_user_table(reviews: Reviews, summary: Summary, read: PartitionReader) -> SideTable | None:
    """The user table without forgotten users, unless they have new rows."""
    table, active = reviews.users, summary.users["id"]
    if reviews.deferred_users:
        column = reviews.layout.user
        kept = [block.filter(pc.is_in(block[column], active)) for block in read(reviews.deferred_users)]
        return read_side_table(kept, "user", column)
    if table and reviews.forgotten.until:
        forgotten = np.isfinite(reviews.forgotten.get_column_cutoffs(table.ids))
        allowed = ~forgotten | np.asarray(pc.is_in(table.ids, active))
        return SideTable(table.ids.filter(allowed), table.columns.filter(allowed))
    return table


def encode_block(
    table: pa.Table, users: Vocabulary, items: Vocabulary, kinds: Sequence[str], columns: Iterable[int]
) -> pa.Table:
    """Encode the usable rows of a clean block.

    Args:
        table: the block.
        users, items, kinds: the vocabularies.
        columns: the rating columns to keep.

    Returns:
        The rows, with indices for `user`, `item` and `kind`.
    """
    table = drop_excluded_rows(table)
    jobs: dict[str, Callable[[], Array]] = {
        "user": partial(users.encode, table["user"]),
        "item": partial(items.encode, table["item"]),
        "kind": lambda: (find_indices(table["kind"], pa.array(kinds, pa.string())) + 1).astype(np.uint8),
    }
    jobs |= {f"r{index}": partial(table[f"r{index}"].cast, pa.float32(), safe=False) for index in columns}
    encoded = dict(zip(jobs, map_parallel(operator.call, jobs.values(), len(table)), strict=True))
    return pa.table(encoded | {name: table[name] for name in ("time", "count", "order")})


def to_unsorted_interactions(encoded: pa.Table, users: range) -> Interactions:
    """Return the rows of `encoded` in input order, with the range `users` indexed from 0."""
    columns = {name: encoded[name].to_numpy() for name in ("item", "time", "kind", "count")}
    ratings = [encoded[name].to_numpy() for name in encoded.column_names if name[0] == "r"]
    values = np.column_stack(ratings) if ratings else np.zeros((len(encoded), 0), np.float32)
    user = encoded["user"].to_numpy()
    if users.start:
        user = np.where(user < 0, -1, user - users.start)
    withdrawn = np.zeros(len(encoded), bool)
    return Interactions(**columns, values=values, withdrawn=withdrawn, user=user, user_count=len(users))


def fingerprint_anonymous_rows(rows: Interactions, order: Array) -> Array:
    """Hash the anonymous rows, so that they are recognised when they are given again.

    Args:
        rows: N rows. The hash covers the item, kind, count, ratings and time.
        order: (N,) their clean `order`. With no time, a row's position in its file is hashed instead.

    Returns:
        A uint64 for each anonymous row.
    """
    anonymous = rows.user < 0
    rows, order = rows.select_rows(anonymous), order[anonymous]
    timestamp = np.where(np.isnan(rows.time), -0.5 - get_row_index(order), rows.time)
    hashes = np.zeros(len(rows), np.uint64)
    for column in (rows.item, rows.kind, rows.count, timestamp, *rows.values.T):
        bits = np.nan_to_num(column.astype(np.float64), nan=np.inf).view(np.uint64)
        hashes = hash_integers(hashes + np.uint64(1)) ^ bits
    return hash_integers(hashes)


@dataclass(frozen=True)
class LoadedShard:
    """One shard's rows, ready to train on."""

    rows: Interactions
    anonymous: Array  # the fingerprints of its anonymous rows
    left_out: ExcludedRows  # the reviews that later ones replaced

    @classmethod
    def from_blocks(cls, blocks: Sequence[pa.Table], users: range, schema: Schema) -> "LoadedShard":
        """Sort and deduplicate one shard.

        Args:
            blocks: its encoded blocks, in any order.
            users: its range of users.
            schema: of the encoding.

        Returns:
            The shard.
        """
        table = (
            pa.concat_tables(filter(len, blocks)) if any(blocks) else _create_empty_block(len(schema.scales))
        )
        order = table["order"].to_numpy()
        if (np.diff(order) < 0).any():
            table = table.take(np.argsort(order, kind="stable"))
            order = np.sort(order)
        input_rows = to_unsorted_interactions(table, users)
        rows, kept = input_rows.deduplicate()
        rows = FeedbackRules.from_schema(schema).mark_withdrawn(rows, kept)
        return cls(
            rows,
            fingerprint_anonymous_rows(input_rows, order),
            count_superseded_reviews(order[find_replaced_reviews(input_rows, kept)]),
        )


def find_replaced_reviews(input_rows: Interactions, kept: Array) -> Array:
    """Return a mask of the reviews in `input_rows` that are not at the indices `kept`."""
    replaced = input_rows.kind == REVIEW
    replaced[kept] = False
    return replaced


def _create_empty_block(rating_count: int) -> pa.Table:
    types = {"user": "i4", "item": "i4", "kind": "u1", "time": "f8", "count": "f4", "order": "i8"}
    types |= {f"r{index}": "f4" for index in range(rating_count)}
    return pa.table({name: np.zeros(0, dtype) for name, dtype in types.items()})
