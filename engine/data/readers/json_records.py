"""The reader of JSON Lines, and of JSON documents that hold an array of records."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import IO, Any

import pyarrow as pa

from engine.data.readers import BATCH_ROWS, MAX_LINE_BYTES
from engine.data.readers.header import has_known_name
from engine.data.readers.limits import check_column_count
from engine.data.readers.nested import to_text_columns

_MAX_DEPTH = 64
_MAX_DOCUMENT_BYTES = 256 << 20
_decode = json.JSONDecoder(parse_int=str).decode  # so that no long id is ever a float
# The first line of an array, or of an object on several lines.
_DOCUMENT = re.compile(r"\s*(\[|\{(.*[\[{,])?\s*[\r\n])")


def read_json(file: IO[str]) -> Iterator[pa.Table]:
    """Yield the records of `file` as tables of text."""
    records = read_records(file)
    while batch := list(itertools.islice(records, BATCH_ROWS)):
        yield convert_records(batch)


def read_records(file: IO[str]) -> Iterator[dict[str, Any]]:
    """Yield each record of `file`, detecting whether it is one document or JSON Lines."""
    numbered = enumerate(iter(lambda: file.readline(MAX_LINE_BYTES), ""), 1)
    lines = ((number, line) for number, line in numbered if not line.isspace())
    for number, line in itertools.islice(lines, 1):
        if _DOCUMENT.match(line):
            yield from _extract_records(
                _parse_json("it", line + file.read(_MAX_DOCUMENT_BYTES), _MAX_DOCUMENT_BYTES)
            )
        elif next_lines := list(itertools.islice(lines, 1)):
            yield from itertools.starmap(_parse_record, itertools.chain([(number, line)], next_lines, lines))
        else:
            yield from _extract_records(_parse_record(number, line))


def convert_records(records: list[dict[str, Any]]) -> pa.Table:
    """Return `records` as a table of text, since a key may hold both numbers and strings."""
    columns: dict[str, pa.Array] = {}
    names = dict.fromkeys(itertools.chain.from_iterable(records))
    check_column_count(len(names))
    for name in names:
        columns |= to_text_columns(name, [record.get(name) for record in records])
        check_column_count(len(columns))
    return pa.table(columns)


def _extract_records(document: Any) -> list[dict[str, Any]]:
    """Accept a list of records, an object that wraps one such list, or a single record."""
    if isinstance(document, dict):
        lists = [value for value in document.values() if isinstance(value, list)]
        document = lists[0] if len(lists) == 1 and not has_known_name(list(document)) else [document]
    if not isinstance(document, list) or not all(isinstance(record, dict) for record in document):
        raise ValueError("it is not a list of JSON objects, with one for each row")
    return document


def _parse_record(number: int, line: str) -> dict[str, Any]:
    if not isinstance(record := _parse_json(f"line {number}", line, MAX_LINE_BYTES), dict):
        raise ValueError(f"line {number} is not a JSON object; JSON Lines has one whole object on each line")
    return record


def _parse_json(subject: str, text: str, max_length: int) -> Any:
    if len(text) >= max_length:
        raise ValueError(
            f"{subject} is longer than {max_length >> 20} MiB; JSON Lines has a line for each row"
        )
    try:
        value = _decode(text)
        is_too_deep = text.count("[") + text.count("{") > _MAX_DEPTH and _compute_depth(value) > _MAX_DEPTH
    except ValueError as error:
        raise ValueError(f"{subject} is not JSON ({str(error).replace('line 1 ', '')})") from None
    except RecursionError:
        is_too_deep = True
    if is_too_deep:
        raise ValueError(f"{subject} is nested more than {_MAX_DEPTH} deep")
    return value


def _compute_depth(value: Any) -> int:
    children = list(value.values()) if isinstance(value, dict) else value
    return 1 + max(map(_compute_depth, children), default=0) if isinstance(children, list) else 0
