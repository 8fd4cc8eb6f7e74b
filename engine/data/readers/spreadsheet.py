"""The reader of Excel and OpenDocument workbooks."""

from collections.abc import Iterator
from typing import IO, Any

import pyarrow as pa

from engine.data.readers.header import HEADER_SEARCH_ROWS, find_header, has_known_name
from engine.data.readers.limits import check_column_count
from engine.data.readers.values import format_value


def read_spreadsheet(file: IO[bytes]) -> Iterator[pa.Table]:
    """Yield the one table in the workbook `file`, preferring a sheet with standard column names."""
    from python_calamine import CalamineWorkbook

    workbook, tables = CalamineWorkbook.from_filelike(file), {}
    for name in workbook.sheet_names:
        rows = workbook.get_sheet_by_name(name, load_merged_cells=False).to_python()
        if len(rows) > 1 and len(rows[0]) > 1:
            tables[name] = _convert_sheet(rows)
    tables = {name: table for name, table in tables.items() if has_known_name(table.column_names)} or tables
    if len(tables) > 1:
        raise ValueError(f"the sheets {', '.join(map(repr, tables))} each hold a table. Save one as a file")
    yield from tables.values()


def _convert_sheet(rows: list[list[Any]]) -> pa.Table:
    check_column_count(len(rows[0]))
    header = find_header([[format_value(cell) or "" for cell in row] for row in rows[:HEADER_SEARCH_ROWS]])
    columns = (
        [format_value(row[index]) for row in rows[header.row_count :]] for index in range(len(header.names))
    )
    return pa.table(
        [pa.array(cells, pa.string()) for cells in columns], header.names, metadata=header.metadata
    )
