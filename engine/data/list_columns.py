"""Tables of interactions whose cells hold lists, such as a session's events or a basket's items."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from engine.core.arrays import Array
from engine.data.column_names import ID_PATTERNS, list_element_aliases, normalize_name
from engine.data.readers import EXPLODED
from engine.data.readers.batches import Batch, read_batches
from engine.data.readers.limits import check_memory_use
from engine.data.readers.nested import is_list_type
from engine.data.readers.sources import Partition
from engine.data.readers.values import to_text

_BRACKETED_LIST = r"""^\[\s*(["'\d].*)?\]$"""
_COLLECTION_NAME = re.compile(r"(?<!s)s$|(basket|cart|history|list|sequence)$")
_USERS_NAME = re.compile(rf"({ID_PATTERNS['user']})(id)?s$")  # their ids may contain a bar, as in `auth0|42`


def read_exploded_batches(partition: Partition, id_names: Sequence[Sequence[str]]) -> Iterator[Batch]:
    """Yield the batches of `partition`, renumbered after `explode_id_lists` with `id_names`."""
    start = 0
    for batch in read_batches(partition):
        exploded = Batch(explode_id_lists(batch, id_names).table, batch.source_name, start)
        start += len(exploded)
        yield exploded


def explode_id_lists(batch: Batch, id_names: Sequence[Sequence[str]]) -> Batch:
    """Give each element of a list of ids its own row.

    Args:
        batch: rows of reviews or events.
        id_names: for each id role, the names that its column may have, in order of priority.

    Returns:
        `batch` itself if no id column holds lists. Otherwise the lists of the same lengths as the ids, such
        as their times, are exploded with them, and the other columns are repeated.
    """
    for names in id_names:
        name = batch.find_column(*names) or _find_list_column(batch, names)
        if name:
            _reject_serialized_objects(batch, name)
        if name and (lists := _parse_lists(batch, name)) is not None:
            return _explode(batch, _compute_lengths(lists))
    return batch


def _reject_serialized_objects(batch: Batch, name: str) -> None:
    values = batch.get_exact_column(name)[:100].combine_chunks()
    if not is_list_type(values.type):
        is_serialized = pc.match_substring_regex(to_text(values), r"""^\[\s*\{["']""").fill_null(False)
        problem = (
            "a list of objects written as text. Save the table as JSON Lines or Parquet, with real lists"
        )
        batch.reject_rows(np.asarray(is_serialized), name, problem)


def _find_list_column(batch: Batch, names: Sequence[str]) -> str | None:
    """The column of lists whose elements have the first of `names`, if there is one."""
    by_alias = {alias: name for name in reversed(batch.column_names) for alias in list_element_aliases(name)}
    candidates = (by_alias[normalize_name(name)] for name in names if normalize_name(name) in by_alias)
    return next((name for name in candidates if _parse_lists(batch, name) is not None), None)


def list_nested_columns(batch: Batch) -> list[str]:
    """Return the names of the columns of `batch` that have a list type."""
    return [
        name
        for name, field in zip(batch.column_names, batch.table.schema, strict=True)
        if is_list_type(field.type)
    ]


def _parse_lists(batch: Batch, name: str) -> pa.Array | None:
    """The column as lists: its own, or from text such as `[1, 2]` or, under a plural name, `a|b`."""
    column = batch.get_exact_column(name)
    if is_list_type(column.type):
        return column.combine_chunks()
    if column.type not in (pa.string(), pa.large_string()):
        return None
    sample = pc.utf8_trim_whitespace(column[:100])
    if pc.any(pc.starts_with(sample, "[")).as_py():
        text = batch.read_text(name)
        if pc.all(pc.match_substring_regex(text, _BRACKETED_LIST)).as_py():
            # NumPy separates the elements with spaces, and JSON and Python with commas.
            inner = pc.replace_substring_regex(text, r"""^\[\s*["']?|["']?\s*\]$""", "")
            is_quoted = pc.any(pc.match_substring_regex(text, r"""^\[\s*["']""")).as_py()
            return pc.split_pattern_regex(inner, r"""["'][\s,]+["']""" if is_quoted else r"[\s,]+")
    if _COLLECTION_NAME.search(normalize_name(name)) and not _USERS_NAME.search(normalize_name(name)):
        text = batch.read_text(name)
        has_titles = (
            not normalize_name(name).endswith("ids")
            and pc.any(pc.match_substring_regex(text, r"[^,;] ")).as_py()
        )
        has_bars = pc.any(pc.match_substring(text, "|")).as_py()
        return pc.split_pattern_regex(text, r"\|" if has_titles or has_bars else r"[\s,;]+")
    return None


def _compute_lengths(lists: pa.Array) -> Array:
    return np.asarray(pc.list_value_length(lists).fill_null(0), np.int64)


def _is_parallel(lengths: Array, id_lengths: Array) -> bool:
    """Whether each list is as long as its row's ids, or empty."""
    return bool(((lengths == id_lengths) | (lengths == 0)).all())


def _explode(batch: Batch, lengths: Array) -> Batch:
    """An empty list gives one row of nulls, which is later dropped as having no id."""
    row_counts = np.maximum(lengths, 1)
    source_rows = np.repeat(np.arange(len(batch)), row_counts)
    positions = np.arange(len(source_rows)) - np.repeat(np.cumsum(row_counts) - row_counts, row_counts)
    columns, exploded_names, repeated_bytes = [], [], 0.0
    for name, column in zip(batch.column_names, batch.table.columns, strict=True):
        lists = _parse_lists(batch, name)
        list_lengths = None if lists is None else _compute_lengths(lists)
        if list_lengths is not None and _is_parallel(list_lengths, lengths):
            starts = (np.cumsum(list_lengths) - list_lengths)[source_rows]
            indices = pa.array(starts + positions, mask=list_lengths[source_rows] == 0)
            columns.append(pc.list_flatten(lists).take(indices))
            exploded_names += [name] * bool(list_lengths.any() or not lengths.any())
        elif is_list_type(column.type):  # large when repeated; reading this placeholder raises an error
            columns.append(pa.repeat(pa.scalar(["a list of another length than the ids"]), len(source_rows)))
            exploded_names += [name] * ("." not in name)
        else:
            repeated_bytes += column.nbytes * row_counts.mean()
            check_memory_use(repeated_bytes, batch.source_name)
            columns.append(column.take(source_rows))
    metadata = batch.metadata | {EXPLODED: json.dumps(exploded_names)}
    return replace(batch, table=pa.table(columns, batch.table.column_names, metadata=metadata))
