"""Writing results as CSV, Parquet or JSON Lines."""

import itertools
from collections.abc import Iterable
from typing import IO

import orjson
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq
from fsspec.compression import compr
from fsspec.utils import infer_compression

from engine.core.errors import InputError
from engine.core.storage import Location, replace_atomically, resolve_location
from engine.data.readers.files import get_extension, get_format
from engine.data.readers.values import escape_formulas


def write_tables(tables: Iterable[pa.Table], location: Location) -> None:
    """Write `tables` atomically to one file at `location`, in the format that its extension implies."""
    fs, path = resolve_location(location)
    file_format = get_format(path)
    is_compressed = path.lower().rpartition(".")[2] != get_extension(path)
    if file_format not in ("csv", "parquet", "json") or (is_compressed and not infer_compression(path)):
        raise InputError(f"Cannot write a file named {location}. End it in .csv, .parquet or .jsonl.")
    try:
        if fs.isdir(path):
            raise IsADirectoryError("it is a directory")
        with (
            replace_atomically(fs, path) as temporary_file,
            temporary_file.open("wb") as raw,
            compr[infer_compression(path)](raw, mode="wb") as file,
        ):
            if file_format == "csv":
                write_csv(tables, file, "\t" if ".tsv" in path.rpartition("/")[2].lower() else ",")
            else:
                (_write_parquet if file_format == "parquet" else _write_json_lines)(tables, file)
    except OSError as error:
        raise InputError(f"Cannot write {location}: {error.strerror or error}.") from None


def write_csv(tables: Iterable[pa.Table], file: IO[bytes], delimiter: str = ",") -> None:
    """Write `tables` to `file` with `delimiter`, joining lists with `|` and escaping spreadsheet formulas."""
    for index, table in enumerate(tables):
        columns = (
            pc.binary_join(column, "|") if pa.types.is_list(column.type) else column
            for column in table.columns
        )
        escaped = [
            escape_formulas(column) if pa.types.is_string(column.type) else column for column in columns
        ]
        options = pyarrow.csv.WriteOptions(include_header=index == 0, delimiter=delimiter)
        buffer = pa.BufferOutputStream()
        pyarrow.csv.write_csv(pa.table(escaped, table.column_names), buffer, options)
        file.write(buffer.getvalue())


def _write_parquet(tables: Iterable[pa.Table], file: IO[bytes]) -> None:
    first_table = next(tables := iter(tables))
    with pq.ParquetWriter(file, first_table.schema) as writer:
        for table in itertools.chain([first_table], tables):
            writer.write_table(table)


def _write_json_lines(tables: Iterable[pa.Table], file: IO[bytes]) -> None:
    for table in tables:
        file.write(b"".join(orjson.dumps(row, option=orjson.OPT_APPEND_NEWLINE) for row in table.to_pylist()))
