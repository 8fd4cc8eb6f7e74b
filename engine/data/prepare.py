"""Validating and encoding clean blocks, in this process or through a scan on Ray."""

import logging
from dataclasses import replace

import numpy as np
import pyarrow as pa

from engine.core.errors import format_names
from engine.core.threads import map_parallel
from engine.data.diagnostics import log_excluded_rows
from engine.data.encode import Encoding, LoadedShard, PartitionReader, read_in_process
from engine.data.leakage import find_derived_columns
from engine.data.read import Reviews
from engine.data.summary import Summary
from engine.data.validate import Scan, validate

log = logging.getLogger("multicrit")


def find_encoding(reviews: Reviews, scan: Scan, read: PartitionReader = read_in_process) -> Encoding:
    """Validate a data set, refuse suspect values, and log how the rest is interpreted.

    Args:
        reviews: the opened tables.
        scan: applies a function to each of their clean blocks.
        read: reads a user table that is too large to load whole.

    Returns:
        The encoding.
    """
    summary, diagnostics = validate(reviews, scan)
    diagnostics.report()
    encoding = mark_derived_columns(Encoding.from_summary(reviews, summary, diagnostics, read), summary, scan)
    for column in encoding.schema.derived_columns:
        log.warning(
            "The %s column %r is not learned from, since it would leak the interactions: %s.",
            column.role,
            column.name,
            column.reason,
        )
    layout = reviews.layout
    if layout.unused_columns and layout.options.criteria is None:
        log.info(
            "Not used: %s%s",
            format_names(layout.unused_columns),
            " (--criteria names the criteria)" * bool(layout.overall),
        )
    log.info("%s", encoding.schema)
    counts = {
        "reviews": summary.review_count,
        "events": summary.kind_counts.total(),
        "users": summary.users.num_rows,
        "items": len(encoding.items),
    }
    log.info("%s", ", ".join(f"{count:,} {name}" for name, count in counts.items() if count))
    return encoding


def mark_derived_columns(encoding: Encoding, summary: Summary, scan: Scan) -> Encoding:
    """Return `encoding` with `Schema.derived_columns` found from the blocks of `summary` and `scan`."""
    schema = encoding.schema
    for role, table, vocabulary, active_ids in (
        ("item", encoding.catalogue, encoding.items, summary.items),
        ("user", encoding.user_table, encoding.users, summary.users["id"]),
    ):
        if table.num_columns:
            rows = np.sort(vocabulary.encode(active_ids))
            derived = find_derived_columns(
                role, table, vocabulary.ids, rows, schema, encoding.rating_columns, scan
            )
            schema = replace(schema, derived_columns=schema.derived_columns + derived)
    return replace(encoding, schema=schema)


def prepare_in_process(reviews: Reviews, blocks: list[pa.Table]) -> tuple[Encoding, LoadedShard]:
    """Return the encoding of the clean `blocks` of `reviews`, and all their rows as one shard."""
    table = concatenate_blocks(blocks)
    encoding = find_encoding(reviews, create_local_scan([table]))
    loaded = load_in_process(encoding, table)
    log_excluded_rows(loaded.left_out, reviews.partition_names)
    return encoding, loaded


def concatenate_blocks(blocks: list[pa.Table]) -> pa.Table:
    """Return clean `blocks` as one table, with dictionary-encoded ids so that each id is hashed once."""
    table = pa.concat_tables(blocks)
    user, item = map_parallel(
        lambda name: table[name].dictionary_encode().combine_chunks(), ("user", "item"), len(table)
    )
    return table.drop_columns(["user", "item"]).append_column("user", user).append_column("item", item)


def load_in_process(encoding: Encoding, table: pa.Table) -> LoadedShard:
    """Return the clean `table`, under `encoding`, as one shard."""
    return LoadedShard.from_blocks([encoding.encode(table)], range(len(encoding.users)), encoding.schema)


def create_local_scan(blocks: list[pa.Table]) -> Scan:
    """Return a scan that applies a function to each of `blocks` in this process."""
    return lambda function: map(function, blocks)
