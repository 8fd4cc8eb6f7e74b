"""Conversion of nested objects and lists to flat columns and list columns."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from engine.data.readers.values import format_value

_MAX_KEYS = 256  # an object with more is a free-form map, and stays JSON
_LIST_TYPES = frozenset({list, tuple, set, frozenset, np.ndarray})


def is_list_type(data_type: pa.DataType) -> bool:
    """Return whether `data_type` is a list of variable or fixed size."""
    return isinstance(data_type, pa.ListType | pa.LargeListType | pa.FixedSizeListType) and not (
        pa.types.is_map(data_type)
    )


def to_text_columns(name: str, values: list[Any]) -> dict[str, pa.Array]:
    """Return the Python `values` of the column `name` as columns of text, or of lists of text.

    Objects give a column for each key, such as `author.id`, and lists of objects a list column for each key.
    """
    value_types = set(map(type, values))
    if dict in value_types:
        keys = dict.fromkeys(itertools.chain.from_iterable(value for value in values if type(value) is dict))
        if 0 < len(keys) <= _MAX_KEYS:
            columns = to_text_columns(name, [None if type(value) is dict else value for value in values])
            for key in keys:
                fields = [value.get(key) if type(value) is dict else None for value in values]
                columns |= to_text_columns(f"{name}.{key}", fields)
            return {path: column for path, column in columns.items() if column.null_count < len(column)}
    elif value_types & _LIST_TYPES:
        lists = [
            value if type(value) in _LIST_TYPES else [] if value is None else [value] for value in values
        ]
        offsets = pa.array([0, *itertools.accumulate(map(len, lists))], pa.int32())
        is_null = pa.array([value is None for value in values])
        elements = to_text_columns(name, list(itertools.chain.from_iterable(lists)))
        return {
            path: pa.ListArray.from_arrays(offsets, column, mask=is_null) for path, column in elements.items()
        }
    return {name: pa.array([format_value(value) for value in values], pa.string())}


def flatten_structs(table: pa.Table) -> pa.Table:
    """Return `table` with a column for each field of a struct, or of a list of structs."""
    while any(pa.types.is_struct(field.type) or _is_struct_list(field.type) for field in table.schema):
        table = table.flatten()
        pairs = itertools.chain.from_iterable(map(_split_struct_list, table.column_names, table.columns))
        table = build_table(list(pairs)).replace_schema_metadata(table.schema.metadata)
    return table


def build_table(columns: list[tuple[str, pa.Array]]) -> pa.Table:
    """Return a table of the (name, values) pairs in `columns`, whose names may repeat."""
    return pa.table([values for _, values in columns], [name for name, _ in columns])


def _is_struct_list(data_type: pa.DataType) -> bool:
    return is_list_type(data_type) and pa.types.is_struct(data_type.value_type)


def _split_struct_list(
    name: str, column: pa.ChunkedArray
) -> Iterator[tuple[str, pa.Array | pa.ChunkedArray]]:
    if not _is_struct_list(column.type):
        yield name, column
        return
    lists = column.combine_chunks()
    offsets = np.append(0, np.cumsum(pc.list_value_length(lists).fill_null(0).to_numpy()))
    for field, elements in zip(lists.type.value_type, lists.flatten().flatten(), strict=True):
        yield f"{name}.{field.name}", pa.LargeListArray.from_arrays(offsets, elements, mask=lists.is_null())
