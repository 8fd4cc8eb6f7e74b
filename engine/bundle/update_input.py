"""Reading an update's rows and ids with the column names and codes of the bundle's training data."""

import csv
import logging
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any
from uuid import UUID

import pyarrow as pa

from engine.core.errors import InputError, format_names
from engine.data.column_names import STANDARD_NAMES, normalize_name
from engine.data.diagnostics import log_excluded_rows
from engine.data.forgotten import ForgottenUsers
from engine.data.ids import parse_ids
from engine.data.layout import ROLES, read_first_batch
from engine.data.read import Reviews, parse_read_options, read_reviews
from engine.data.readers import FORMAT
from engine.data.readers.batches import Batch, read_batches
from engine.data.readers.files import File
from engine.data.readers.sources import Partition, Source, open_partitions
from engine.data.readers.times import infer_day_first
from engine.data.readers.values import normalize_ids
from engine.data.schema import Schema
from engine.data.summary import combine_summaries, summarise_block

if TYPE_CHECKING:
    import pandas as pd

log = logging.getLogger("multicrit")

type _IdsOrFile = str | int | UUID | os.PathLike[str] | pd.DataFrame | pa.Table
type IdSource = _IdsOrFile | Iterable[_IdsOrFile]

_TRAINING_ONLY_OPTIONS = {"criteria", "scale", "users", "event_weights"}


@dataclass(frozen=True)
class IdFile(os.PathLike[str]):
    """The path or URL of a file of ids. A plain string would be taken for an id."""

    location: str

    def __fspath__(self) -> str:
        return self.location


def read_update_rows(
    reviews: Source, events: Source, schema: Schema, forgotten: ForgottenUsers, options: Mapping[str, Any]
) -> pa.Table:
    """Read and clean new rows for a bundle.

    Args:
        reviews, events: the tables, of which one may be None.
        schema, forgotten: the bundle's.
        options: as for `read_reviews`, where these tables differ from the training data.

    Returns:
        The clean rows, unusable ones included, with the rating columns of `schema`.
    """
    options = {name: value for name, value in options.items() if value not in (None, (), [], {})}
    if fixed_options := options.keys() & _TRAINING_ONLY_OPTIONS:
        raise InputError(
            "A bundle keeps its criteria, scales, event weights and user table. "
            f"Train again to change {format_names(sorted(fixed_options))}."
        )
    for name in ("missing", "anonymous"):
        options[name] = (*getattr(schema, name), *parse_ids(options.get(name, ())))
    inputs = []
    if reviews is not None:
        event_options = () if events is None else ("event_col", "count_col")
        review_options = {name: value for name, value in options.items() if name not in event_options}
        inputs.append(_open_reviews(reviews, schema, review_options))
        options["format"] = None  # it describes the reviews alone
    if events is not None:
        options = _add_columns(events, schema, options, strict=reviews is None)
        inputs.append(read_reviews(events=events, **options))
    tables = Reviews(tuple(opened.tables[0] for opened in inputs), forgotten=forgotten)
    cleaners = [replace(cleaner, rating_count=len(schema.scales)) for cleaner in tables.create_cleaners()]
    blocks = [block for clean in cleaners for block in clean()]
    summary = combine_summaries(summarise_block(block, 0) for block in blocks)
    log_excluded_rows(summary.left_out, tables.partition_names)
    if not summary.row_count and not any(block["forgotten"].combine_chunks().true_count for block in blocks):
        raise InputError(f"No row can be used: each has {' or '.join(summary.left_out)}.")
    if reviews is not None and events is None and summary.kind_counts and schema.scales:
        log.warning(
            "%s rows have no overall rating, and count as events.", f"{summary.kind_counts.total():,}"
        )
    return pa.concat_tables(blocks)


def read_ids(source: IdSource, role: str, schema: Schema) -> list[str]:
    """Read the ids of users or items.

    Args:
        source: an id, a table, the path of a file, or a collection of these.
        role: "user" or "item".
        schema: the bundle's, whose column name for `role` is preferred.

    Returns:
        The distinct ids, in their canonical spelling.
    """
    column_names, ids = (getattr(schema, role), *STANDARD_NAMES[role], "id"), list[Any]()
    for element in source if isinstance(source, list | tuple) else [source]:
        if isinstance(element, os.PathLike) or hasattr(element, "columns"):
            for partition in open_partitions(element):
                ids += _read_partition_ids(partition, role, column_names)
        else:
            ids += element if isinstance(element, Iterable) and not isinstance(element, str) else [element]
    return normalize_ids(pa.array(filter(None, parse_ids(ids)), pa.string())).unique().to_pylist()


def _add_columns(source: Source, schema: Schema, options: dict[str, Any], strict: bool) -> dict[str, Any]:
    """Default each role to the bundle's column, if `source` has it. Unless `strict`, drop absent names."""
    sample, options = read_first_batch(open_partitions(source, parse_read_options(options))), dict(options)
    for role in ROLES:
        requested_column, stored_column = options.get(f"{role}_col"), getattr(schema, role)
        if requested_column and not strict and not sample.find_column(requested_column):
            del options[f"{role}_col"]
        if stored_column and sample.find_column(stored_column):
            options.setdefault(f"{role}_col", stored_column)
    has_ratings = options.get("overall_col") != ""
    options["criteria"] = list(filter(sample.find_column, schema.criteria)) if has_ratings else []
    if schema.day_first and infer_day_first(sample.get_column(options.get("time_col"))) is None:
        options.setdefault("day_first", True)
    return options


def _open_reviews(source: Source, schema: Schema, options: dict[str, Any]) -> Reviews:
    reviews = read_reviews(source, **_add_columns(source, schema, options, strict=True))
    layout, sample = reviews.layout, read_first_batch(reviews.partitions)
    if layout.overall and not schema.scales:
        raise InputError("This bundle learned from no ratings. Train again, or add these rows as --events.")
    if not layout.overall:
        if schema.scales and options.get("overall_col") != "":
            sample.require_column("overall", *STANDARD_NAMES["overall"])
        return reviews
    if absent := [name for name in schema.criteria if not sample.find_column(name)]:
        log.warning(
            "The new reviews have no column %s, so those criteria count as unrated.", format_names(absent)
        )
    columns = (layout.overall, *schema.criteria)
    scales = {name: (scale.low, scale.high) for name, scale in zip(columns, schema.scales, strict=True)}
    layout_options = layout.options.model_copy(update={"scale": scales, "criteria": schema.criteria})
    return reviews.replace_layout(criteria=schema.criteria, options=layout_options, has_fixed_scales=True)


def _read_partition_ids(partition: Partition, role: str, column_names: tuple[str, ...]) -> list[str]:
    """A one-column text file has an id on each line. Its first is a header if it is in `column_names`."""
    if isinstance(partition, File) and (cells := _read_single_column(partition)) is not None:
        has_header = bool(cells) and normalize_name(cells[0]) in map(normalize_name, column_names)
        table = pa.table({"id": pa.array(cells[has_header:], pa.string())})
        return Batch(table, partition.name, 0).read_ids("id").drop_null().to_pylist()
    columns = (batch.read_ids(batch.require_column(role, *column_names)) for batch in read_batches(partition))
    return [id_text for column in columns for id_text in column.drop_null().to_pylist()]


def _read_single_column(file: File) -> list[str] | None:
    """The cells of a text file whose first line has no delimiter; None for any other file."""
    with file.open() as (stream, metadata):
        if metadata[FORMAT] != "csv":
            return None
        lines = [line for line in file.decode(stream) if line.strip()]
    if lines and any(len(next(csv.reader(lines[:1], delimiter=delimiter))) > 1 for delimiter in ",;\t"):
        return None
    return [next(csv.reader([line]))[0] if line.startswith('"') else line.strip() for line in lines]
