"""Results on standard output: a table on a terminal, CSV in a pipe."""

import itertools
import logging
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pyarrow as pa

from engine.bundle.contents import Bundle
from engine.core.errors import escape_control_characters
from engine.data.readers.output import write_csv, write_tables
from engine.inference.output import CRITERION_PREFIX

log = logging.getLogger("multicrit")

_MAX_PREVIEW_ROWS = 200


def write_results(parts: Iterable[pa.Table], out: str | None, bundle: Bundle) -> None:
    """Write the tables `parts` to the file `out`, or else print them, with item names from `bundle`."""
    if out:
        write_tables(parts, out)
        log.info("Wrote %s", out)
    elif sys.stdout.isatty():
        _print_preview(parts, bundle)
    else:
        write_csv(parts, sys.stdout.buffer)


def print_table(columns: Mapping[str, Sequence[Any]], title: str | None = None, digits: int = 2) -> None:
    """Print `columns` under `title`, with `digits` decimals and at any width. No cell is read as markup."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    def format_cell(value: Any) -> Text:
        if value is None or value != value:
            return Text("")
        text = f"{value:.{digits}f}" if isinstance(value, float) else str(value)
        return Text(escape_control_characters(re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", text)))

    table = Table(box=box.SIMPLE_HEAD, padding=0, title=title and format_cell(title), title_justify="left")
    for name, values in columns.items():
        is_numeric = any(isinstance(value, int | float) for value in values)
        table.add_column(format_cell(name), justify="right" if is_numeric else "left")
    for row in zip(*columns.values(), strict=True):
        table.add_row(*map(format_cell, row))
    console = Console(width=10_000)
    with console.capture() as capture:
        console.print(table)
    # As bytes, since the guard on standard output would escape the table's own styles.
    sys.stdout.flush()
    sys.stdout.buffer.write(capture.get().encode(console.encoding, "backslashreplace"))
    sys.stdout.flush()


def print_rows(rows: Sequence[Mapping[str, Any]], title: str | None = None, digits: int = 2) -> None:
    """Print `rows` of values by column name, as `print_table` does with `title` and `digits`."""
    names = dict.fromkeys(name for row in rows for name in row)
    print_table({name: [row.get(name) for row in rows] for name in names}, title, digits)


def _print_preview(parts: Iterable[pa.Table], bundle: Bundle) -> None:
    rows = (
        row for part in parts for batch in part.to_batches(_MAX_PREVIEW_ROWS) for row in batch.to_pylist()
    )
    preview_rows = list(itertools.islice(rows, _MAX_PREVIEW_ROWS))
    if not preview_rows:
        log.info("There are no results.")
        return
    names = bundle.catalogue[bundle.name_column] if bundle.name_column else None
    columns: dict[str, list[Any]] = {}
    constant_columns = []
    for name in preview_rows[0]:
        values = [", ".join(row[name]) if isinstance(row[name], list) else row[name] for row in preview_rows]
        if all(value is None or value != value for value in values):
            continue
        if name.startswith(("user", "item_")) and len(preview_rows[0]) > 3 and len(set(values)) == 1:
            constant_columns.append(f"{name}: {values[0]}")
        else:
            label = (
                name
                if name.removeprefix(CRITERION_PREFIX) in preview_rows[0]
                else name.removeprefix(CRITERION_PREFIX)
            )
            columns[label] = [f"{value:.3g}" for value in values] if name in ("score", "stars") else values
        if name == "item" and names is not None:
            columns["(name)"] = [
                names[row].as_py() if row >= 0 else None for row in bundle.items.get_indices(values)
            ]
    print_table(columns, "   ".join(constant_columns))
    if next(rows, None):
        log.info("These are the first %d rows. --out FILE writes them all.", _MAX_PREVIEW_ROWS)
