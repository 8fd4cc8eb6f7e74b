"""`inspect`: a report of how a table of reviews or events is interpreted."""

from dataclasses import dataclass, field
from itertools import islice
from typing import Any, Unpack

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from engine.core.arrays import Array
from engine.data.clean import describe_row, get_partition_index
from engine.data.diagnostics import Diagnostics
from engine.data.encode import Encoding
from engine.data.event_kinds import describe_sign
from engine.data.interactions import Interactions
from engine.data.options import ReadOptionArguments
from engine.data.prepare import concatenate_blocks, create_local_scan, load_in_process, mark_derived_columns
from engine.data.read import Reviews, to_reviews
from engine.data.readers.batches import read_batches
from engine.data.readers.sources import Source
from engine.data.readers.times import MAX_UNIX_SECONDS, MIN_UNIX_SECONDS
from engine.data.schema import Schema
from engine.data.summary import Summary
from engine.data.validate import validate

_MAX_FILES = 5  # described for each table


@dataclass(frozen=True)
class Inspection:
    """The result of `inspect`. The comments give the keys of each list's dicts."""

    columns: list[dict[str, Any]]  # `column`, `role` and, for a rating or the time, `scale` and `missing`
    counts: dict[str, int]
    left_out: list[dict[str, Any]]  # `rows`, `why` and an `example`
    problems: list[str]  # the errors that training would raise
    files: list[dict[str, str]]  # of the first few: `file`, `format`, `compression`, `encoding`, `separator`
    warnings: list[str] = field(default_factory=list)  # that training would log
    event_kinds: list[dict[str, Any]] = field(default_factory=list)  # `kind`, `sign` and `weight`


def inspect(
    reviews: Reviews | Source = None,
    *,
    events: Source = None,
    items: Source = None,
    users: Source = None,
    **options: Unpack[ReadOptionArguments],
) -> Inspection:
    """Read and validate the data as `train` would, in this process, and report how it is interpreted.

    Args:
        reviews: the result of `read_reviews`, or any source that it accepts, such as a path or a DataFrame.
        events: a table every row of which is an event.
        items, users: tables with an id column and any attributes.
        **options: those of `read_reviews`, which explains each: the columns (`user_col`, `item_col`,
            `overall_col`, `time_col`, `event_col`, `count_col`, `criteria`), their values (`scale`,
            `missing`, `anonymous`, `event_weights`, `day_first`, `keep_latest`), and the files (`format`,
            `encoding`, `decimal`, `top_states`).

    Returns:
        Each column's role and scale, the counts of rows, users and items, the excluded rows, and the
        problems for which training would reject the data.
    """
    reviews = to_reviews(reviews, events, items, users, **options)
    table = concatenate_blocks(reviews.clean())
    summary, diagnostics = validate(reviews, create_local_scan([table]))
    encoding = mark_derived_columns(
        Encoding.from_summary(reviews, summary, diagnostics), summary, create_local_scan([table])
    )
    loaded, schema = load_in_process(encoding, table), encoding.schema
    columns = _describe_columns(reviews, table, summary, encoding, diagnostics)
    partitions = (partition for source in reviews.tables for partition in source.partitions[:_MAX_FILES])
    files = [batch.file_info for partition in partitions for batch in islice(read_batches(partition), 1)]
    for role, side_table in (("item", reviews.items), ("user", reviews.users)):
        if side_table:
            files.append(side_table.file_info)
            columns += _describe_side_table(role, side_table.columns, schema)
    excluded_rows = [
        {"rows": count, "why": reason, "example": describe_row(first_order, reviews.partition_names)}
        for reason, (count, first_order) in (summary.left_out | loaded.left_out).items()
    ]
    event_kinds = [
        {"kind": kind, "sign": describe_sign(weight), "weight": round(weight, 2)}
        for kind, weight in zip(schema.kinds, schema.kind_weights[1:], strict=True)
    ]
    counts = _compute_counts(encoding, loaded.rows)
    return Inspection(
        columns, counts, excluded_rows, diagnostics.problems, files, diagnostics.warnings, event_kinds
    )


def _describe_columns(
    reviews: Reviews, table: pa.Table, summary: Summary, encoding: Encoding, diagnostics: Diagnostics
) -> list[dict[str, Any]]:
    """Describe the columns of the reviews and events, whose clean rows are `table`."""
    labels = {"user": "user", "item": "item", "time": "time"}
    if summary.kind_counts:
        labels |= {"event": "event kind", "count": "event count"}
    layouts = [source.layout for source in reviews.tables]
    roles = {
        name: label for layout in layouts for role, label in labels.items() if (name := getattr(layout, role))
    }
    for layout in layouts:
        roles |= dict.fromkeys(filter(None, [layout.time_format.clock]), "time of day")
        roles |= dict.fromkeys(layout.flags if summary.kind_counts else (), "event flag")
    columns: list[dict[str, Any]] = [{"column": name, "role": role} for name, role in roles.items()]
    partition_counts = [len(source.partitions) for source in reviews.tables]
    table_indices = np.repeat(np.arange(len(layouts)), partition_counts)[
        get_partition_index(table["order"].to_numpy())
    ]
    for index, layout in enumerate(layouts):
        if layout.time:
            times = table["time"].to_numpy()[table_indices == index]
            columns[list(roles).index(layout.time)] |= _describe_times(times)
    for index, scale in zip(encoding.rating_columns, encoding.schema.scales, strict=True):
        name, role = reviews.layout.ratings[index], "criterion" if index else "overall"
        missing = 1 - summary.columns[index].count / (summary.review_count if index else summary.row_count)
        columns.append({"column": name, "role": role, "scale": str(scale), "missing": missing})
    unused = {name: f"not used: {reason}" for name, reason in diagnostics.rejected_criteria.items()}
    unused |= {name: "not used" for layout in layouts for name in layout.unused_columns if name}
    return columns + [{"column": name, "role": role} for name, role in unused.items() if name not in roles]


def _describe_times(times: Array) -> dict[str, Any]:
    """Return the range of (N,) `times`, as UTC dates if they are plausible ones, and the missing share."""
    finite_times = times[np.isfinite(times)]
    if not len(finite_times):
        return {"missing": 1.0}
    first, last = finite_times.min(), finite_times.max()
    scale = f"{first:.10g} to {last:.10g}, an order and not dates"
    if abs(finite_times).max() >= MIN_UNIX_SECONDS and np.median(finite_times) < MAX_UNIX_SECONDS:
        scale = " to ".join(str(np.datetime64(int(end), "s").astype("M8[D]")) for end in (first, last))
    return {"scale": scale, "missing": 1 - len(finite_times) / len(times)}


def _describe_side_table(role: str, table: pa.Table, schema: Schema) -> list[dict[str, Any]]:
    columns = {}
    for name, values in zip(table.column_names, table.columns, strict=True):
        missing = values.null_count / max(len(values), 1)
        columns[name] = {"column": name, "role": f"{role} table: text", "missing": missing}
        if pa.types.is_floating(values.type):
            scale = "{min:.10g} to {max:.10g}".format(**pc.min_max(values).as_py())
            columns[name] |= {"role": f"{role} table: numbers", "scale": scale}
    for derived in schema.derived_columns:
        if derived.role == role:
            columns[derived.name]["role"] += f", not learned from: {derived.reason}"
    return list(columns.values())


def _compute_counts(encoding: Encoding, rows: Interactions) -> dict[str, int]:
    reviews, item_count = rows.select_reviews(), len(encoding.items)
    counts = {
        "reviews": len(reviews),
        "anonymous reviews": int((reviews.user < 0).sum()),
        "users": int((rows.to_histories().lengths > 0).sum()),
        "users with one review": int((reviews.to_histories().lengths == 1).sum()),
        "items": item_count,
        "items with no review": item_count - len(np.unique(reviews.item)),
    }
    if not len(reviews):
        counts = {name: counts[name] for name in ("users", "items")}
    if anonymous_event_count := int((rows.user < 0).sum() - (reviews.user < 0).sum()):
        counts["anonymous events"] = anonymous_event_count
    kind_totals = np.bincount(rows.kind, rows.count)[1:]
    kinds = zip(encoding.schema.kinds, kind_totals, strict=True)
    return counts | {f"events: {kind}": round(total) for kind, total in kinds}
