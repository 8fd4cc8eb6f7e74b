"""Detection of the header among the first rows of a CSV file or a sheet."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from engine.data.column_names import STANDARD_NAMES, STANDARD_POSITIONS, normalize_name
from engine.data.readers import ABOVE_HEADER, HEADERLESS

HEADER_SEARCH_ROWS = 40
_KNOWN_NAMES = {name for role in STANDARD_POSITIONS for name in STANDARD_NAMES[role]} | {"id"}
_NUMBER = re.compile(r"\s*-?\d+([.,]\d+)?\s*")
Rows = Sequence[Sequence[str]]


@dataclass(frozen=True)
class Header:
    names: list[str]
    row_count: int  # the rows before the first data row, titles included
    metadata: dict[str, str]


def find_modal_width(rows: Rows) -> tuple[int, int]:
    """Return how many `rows` have the most frequent cell count above 1, and that cell count."""
    row_counts = Counter(len(row) for row in rows if len(row) > 1)
    return max(((count, width) for width, count in row_counts.items()), default=(0, 1))


def has_known_name(row: Sequence[str]) -> bool:
    """Return whether `row` has a standard column name."""
    return any(normalize_name(cell) in _KNOWN_NAMES for cell in row)


def find_header(rows: Rows) -> Header:
    """Return the header of `rows`: a row with no number that, unlike a title, fills most columns."""
    cell_counts = [sum(bool(cell.strip()) for cell in row) for row in rows]
    min_cell_count = max(min(2, max(cell_counts)), 0.6 * max(cell_counts))
    non_empty = [i for i, count in enumerate(cell_counts) if count]
    dense = [i for i in non_empty if cell_counts[i] >= min_cell_count]
    textual = [i for i in dense if not any(map(_NUMBER.fullmatch, rows[i]))]
    first_numeric = next((i for i in dense if i not in textual), len(rows))
    leading_textual = [i for i in textual if i < first_numeric]
    name_counts = {
        i: sum(normalize_name(cell) in _KNOWN_NAMES for cell in rows[i])
        for i in non_empty
        if cell_counts[i] > 1
    }
    named = [i for i, count in name_counts.items() if count > 1 or (count and i in leading_textual)]
    has_only_ids = first_numeric == len(rows) and all(re.search(r"\d", cell) for cell in rows[dense[0]])
    if named or (leading_textual and not has_only_ids) or _is_range_index(rows[dense[0]]):
        start = max(named, key=lambda i: min(name_counts[i], 2)) if named else dense[0]
        header = Header(list(rows[start]), start + 1, {})
    else:
        start = next(i for i in non_empty if cell_counts[i] > 1 or i == dense[0])
        header = Header([str(i + 1) for i in range(len(rows[start]))], start, {HEADERLESS: ""})
    if titles := [" ".join(rows[i]).strip() for i in non_empty if i < start]:
        header.metadata[ABOVE_HEADER] = f"{len(titles)} {titles[0]}"
    return header


def _is_range_index(row: Sequence[str]) -> bool:
    """Whether `row` is 0, 1, 2, ..., the default column names of pandas."""
    return len(row) > 2 and list(row) == [str(index) for index in range(len(row))]
