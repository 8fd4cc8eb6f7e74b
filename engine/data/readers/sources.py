"""Conversion of any supported source to partitions, which can be read independently in any process."""

import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol
from weakref import WeakKeyDictionary

import pyarrow as pa

from engine.core.errors import InputError
from engine.data.readers.directories import find_files
from engine.data.readers.files import FileOptions
from engine.data.readers.limits import check_column_count
from engine.data.readers.nested import build_table, to_text_columns

# A path, URL or glob, or a list of them; a Ray Dataset; a pandas DataFrame, or any table with
# `__arrow_c_stream__`, such as those of Arrow, polars and DuckDB.
Source = Any

_tables_by_reader: WeakKeyDictionary[pa.RecordBatchReader, pa.Table] = WeakKeyDictionary()


class Partition(Protocol):
    """An independently readable part of a table. `name` identifies it in messages."""

    @property
    def name(self) -> str: ...

    @property
    def size(self) -> int:
        """The stored size in bytes."""

    def read_tables(self) -> Iterator[pa.Table]:
        """Yield the partition's rows, in order."""


@dataclass(frozen=True)
class InMemoryPartition:
    table: pa.Table
    name: str = "the table"

    @property
    def size(self) -> int:
        return int(self.table.nbytes)

    def read_tables(self) -> Iterator[pa.Table]:
        """See `Partition.read_tables`."""
        yield self.table


@dataclass(frozen=True)
class RayBlock:
    """One block of a Ray Dataset, left in the object store until it is read."""

    ref: Any
    name: str
    size: int = 0

    def read_tables(self) -> Iterator[pa.Table]:
        """See `Partition.read_tables`."""
        import ray

        yield ray.get(self.ref)


def open_partitions(source: Source, options: FileOptions | None = None) -> list[Partition]:
    """Return the partitions of `source`. Files are read under `options`."""
    if isinstance(source, str | os.PathLike):
        return [*find_files(source, options)]
    if isinstance(source, list | tuple):
        return [partition for part in source for partition in open_partitions(part, options)]
    if _is_instance(source, "pandas", "DataFrame"):
        return [InMemoryPartition(_from_pandas(source))]
    if _is_instance(source, "ray.data", "Dataset"):
        return [
            RayBlock(ref, f"block {index} of the Dataset")
            for index, ref in enumerate(_get_ordered_blocks(source))
        ]
    if _is_instance(source, "polars", "LazyFrame"):
        source = source.collect()
    if hasattr(source, "__arrow_c_stream__"):
        with suppress(pa.ArrowInvalid):  # raised for a single column, such as a Series
            return [InMemoryPartition(_read_arrow_stream(source))]
    raise InputError(
        f"Cannot read a {type(source).__name__}: pass a path or URL, a pandas or polars DataFrame, an Arrow "
        "table or a Ray Dataset."
    )


def _read_arrow_stream(source: Any) -> pa.Table:
    if isinstance(source, pa.RecordBatchReader):  # it can be read once, and callers open a source repeatedly
        if source not in _tables_by_reader:
            _tables_by_reader[source] = source.read_all()
        source = _tables_by_reader[source]
    table = source if isinstance(source, pa.Table) else pa.table(source)
    schema = pa.schema(map(_replace_view_types, table.schema), table.schema.metadata)
    return table if schema == table.schema else table.cast(schema)


def _replace_view_types(field: pa.Field) -> pa.Field:
    """polars exports text as `string_view`, which most of Arrow's kernels do not accept."""
    data_type = field.type
    if pa.types.is_dictionary(data_type):
        value_type = _replace_view_types(field.with_type(data_type.value_type)).type
        return field.with_type(pa.dictionary(data_type.index_type, value_type, data_type.ordered))
    if pa.types.is_struct(data_type):
        return field.with_type(pa.struct(map(_replace_view_types, data_type)))
    if pa.types.is_large_list(data_type) or pa.types.is_fixed_size_list(data_type):
        return field.with_type(pa.large_list(_replace_view_types(data_type.value_field)))
    replacements = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}
    return field.with_type(next((new for old, new in replacements.items() if old == data_type), data_type))


def _get_ordered_blocks(dataset: Any) -> list[Any]:
    """Row order decides between undated duplicates, and Ray preserves it only on request."""
    options = dataset.context.execution_options
    previous, options.preserve_order = options.preserve_order, True
    try:
        return list(dataset.to_arrow_refs())
    finally:
        options.preserve_order = previous


def _is_instance(value: object, module: str, name: str) -> bool:
    """`isinstance`, without importing a library that the caller has not imported."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))


def _from_pandas(frame: Any) -> pa.Table:
    if any(name is not None and name not in frame.columns for name in frame.index.names):
        frame = frame.reset_index()
    columns: list[tuple[str, pa.Array]] = []
    check_column_count(len(frame.columns), "The DataFrame")
    for name, series in frame.items():
        if hasattr(series, "sparse"):
            series = series.sparse.to_dense()
        if series.dtype != object:  # which may mix numbers and strings
            with suppress(pa.ArrowException):  # as may categories
                columns.append((str(name), pa.array(series)))
                continue
        columns += to_text_columns(
            str(name), series.astype(object).where(series.notna(), None).tolist()
        ).items()
    return build_table(columns)
