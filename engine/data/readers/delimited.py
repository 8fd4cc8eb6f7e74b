"""The CSV reader: it detects the separator and the header, and parses blocks of whole rows with Arrow."""

import csv
import io
import itertools
import re
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from engine.data.readers import MAX_LINE_BYTES, SEPARATOR
from engine.data.readers.header import HEADER_SEARCH_ROWS, find_header, find_modal_width
from engine.data.readers.limits import check_column_count

BLOCK_SIZE = MAX_LINE_BYTES
_DOUBLE_COLON = "\x1f"  # replaces "::", since CSV parsers take a one-character delimiter
_SEPARATORS = ("\t", ";", _DOUBLE_COLON, ",", "|", "\x01")  # the last is Hive's
_DIGITS = r"-?\d+(?:\.\d+)?"
_LONE_QUOTE = re.compile(rb'"(?<![^\t\n]")(?!(?:[^"\t\n]|"")*+"(?:[\t\r\n]|\Z))[^\t\r\n]*')
_MAX_CHECKED_CELLS = 200  # multiline cells per column and block
_LONG_ROW_MESSAGE = f"a row is longer than {MAX_LINE_BYTES >> 20} MiB, or a quote is not closed"
_UNCLOSED_QUOTE_MESSAGE = "the quote before {!r} is not closed, so later rows are inside it"


def read_delimited(file: IO[str]) -> Iterator[pa.Table]:
    """Yield a table of text for each block of `file`."""
    first_block = _read_lines(file, BLOCK_SIZE)
    has_escapes = _has_escaped_quotes(first_block)
    sample = first_block[: csv.field_size_limit()]
    sample = _double_escaped_quotes(sample) if has_escapes else sample
    samples = {separator: _parse_sample(sample, separator) for separator in (*_SEPARATORS, " ")}
    separator = max(_SEPARATORS, key=lambda candidate: find_modal_width(samples[candidate][0]))
    if find_modal_width(samples[" "][0])[0] > 2 * find_modal_width(samples[separator][0])[0]:
        separator = " "
    rows, line_offsets = samples[separator]
    if not any(cell.strip() for row in rows for cell in row):
        return
    check_column_count(max(map(len, rows)) if len(rows) < 3 else find_modal_width(rows)[1])
    header = find_header(rows)
    lines = io.StringIO(first_block[: 2 * len(sample)], newline="")
    header_length = sum(map(len, itertools.islice(lines, line_offsets[header.row_count])))
    metadata = header.metadata | {SEPARATOR: repr(separator.replace(_DOUBLE_COLON, "::"))}
    later_blocks = iter(lambda: _read_lines(file, BLOCK_SIZE), "")
    for block in itertools.chain([first_block[header_length:]], later_blocks):
        has_escapes = has_escapes or _has_escaped_quotes(block)
        table = _read_rows(block, file, separator, header.names, has_escapes)
        for batch in table.to_batches():
            _check_unclosed_quotes(batch, separator)
        yield table.replace_schema_metadata(metadata)


def _read_lines(file: IO[str], size: int) -> str:
    """Read `size` characters and the rest of the last line."""
    text, rest = file.read(size), file.readline(MAX_LINE_BYTES)
    if len(rest) == MAX_LINE_BYTES:
        raise ValueError(_LONG_ROW_MESSAGE)
    return text + rest


def _has_escaped_quotes(text: str) -> bool:
    """Whether a backslash comes before a quote that cannot end a cell."""
    return "\\" in text and bool(re.search(r'\\"[^"\t;,|\r\n]', text))


def _double_escaped_quotes(text: str) -> str:
    return re.sub(r'\\(\\)|\\(")', r"\1\2\2", text)


def _normalize_separator(text: str, separator: str) -> str:
    """Rewrite `::` and runs of spaces as one-character delimiters."""
    if separator == " ":
        return re.sub(r"(?<![^ \r\n]) +| +(?![^\r\n])", "", re.sub("  +", " ", text))
    return text.replace("::", _DOUBLE_COLON) if separator == _DOUBLE_COLON else text


def _parse_sample(sample: str, separator: str) -> tuple[list[list[str]], list[int]]:
    """Return the first rows, and the line offset of each row and of the end."""
    lines = (_normalize_separator(line, separator) for line in io.StringIO(sample, ""))
    quoting = csv.QUOTE_NONE if separator == _DOUBLE_COLON else csv.QUOTE_MINIMAL
    reader = csv.reader(lines, delimiter=separator, quoting=quoting)  # type: ignore[arg-type]
    parsed = [(row, reader.line_num) for row in itertools.islice(reader, HEADER_SEARCH_ROWS)]
    return [row for row, _ in parsed], [0, *(end for _, end in parsed)]


def _read_rows(block: str, file: IO[str], separator: str, names: list[str], has_escapes: bool) -> pa.Table:
    """Parse the rows that start in `block`, reading on from `file` if it ends within a quoted cell."""

    def normalize(text: str) -> str:
        return _normalize_separator(_double_escaped_quotes(text) if has_escapes else text, separator)

    def read_to_next_quote() -> str:
        lines = io.StringIO(newline="")
        while lines.tell() < MAX_LINE_BYTES // 8 and (line := normalize(_read_lines(file, 0))):
            lines.write(line)
            if line.count('"') % 2:
                break
        return lines.getvalue()

    content = normalize(block).encode()
    max_length = len(content) + MAX_LINE_BYTES
    if b'"' in content and np.count_nonzero(np.frombuffer(content, np.uint8) == ord('"')) % 2:
        content += read_to_next_quote().encode()  # which nearly always avoids a second parse
    if separator == "\t" and not content.startswith(b'"'):
        content = _escape_lone_quotes(content, len(names))
    while (table := _parse_block(content, separator, names)) is None:
        if not (rest := read_to_next_quote()):
            cell = content.decode().rpartition(f'{separator}"')[2]
            raise ValueError(_UNCLOSED_QUOTE_MESSAGE.format(cell[:30]))
        if len(content := content + rest.encode()) > max_length:
            raise ValueError(_LONG_ROW_MESSAGE)
    return table


def _escape_lone_quotes(content: bytes, column_count: int) -> bytes:
    """Many TSV writers do not quote. If every line is a whole row, an unclosed quote is literal text."""
    if b'\t"' not in content or {line.count(b"\t") for line in content.splitlines()} != {column_count - 1}:
        return content
    return _LONE_QUOTE.sub(lambda cell: b'"' + cell[0].replace(b'"', b'""') + b'"', content)


def _parse_block(block: bytes, separator: str, names: list[str]) -> pa.Table | None:
    """Return None if `block` ends within a quoted cell, which a sentinel row appended to it detects."""
    sentinel, sentinel_matches = "\0" + separator * len(names), []

    def handle_invalid_row(row: Any) -> str:
        sentinel_matches.append(row.text == sentinel)
        return "skip" if sentinel in row.text or not row.text.strip(' \t,;|"' + _DOUBLE_COLON) else "error"

    content = pa.BufferOutputStream()
    content.writelines([block, f"\n{sentinel}".encode()])
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(buffer := content.getvalue()),
            pyarrow.csv.ReadOptions(use_threads=False, block_size=buffer.size + 1, column_names=names),
            pyarrow.csv.ParseOptions(
                delimiter=separator,
                quote_char=separator != _DOUBLE_COLON and '"',
                newlines_in_values=True,
                invalid_row_handler=handle_invalid_row,
            ),
            pyarrow.csv.ConvertOptions(check_utf8=False, column_types=dict.fromkeys(names, pa.string())),
        )
    except pa.ArrowInvalid as error:
        cause = re.sub(r"Row #\d+: ", "", str(error))[:200].replace(_DOUBLE_COLON, "::")  # block-relative
        raise ValueError(f"{cause}. Every row must have as many cells as the header") from None
    return table if any(sentinel_matches) else None


def _check_unclosed_quotes(batch: pa.RecordBatch, delimiter: str) -> None:
    """Detect an unclosed quote, which is valid CSV but merges the following rows into one cell.

    Such a cell contains a line that has numbers in the same columns as the cell's own row.
    """
    for column in batch.columns:
        if b"\n" not in column.buffers()[2].to_pybytes():
            continue
        rows = np.flatnonzero(pc.match_substring(column, "\n"))[:_MAX_CHECKED_CELLS]
        is_suspect = pc.match_substring_regex(column.take(rows), rf"\n.*\d[{delimiter}]")
        for row in batch.take(rows).filter(is_suspect).to_struct_array():
            cells = [cell.as_py() for cell in row.values()]
            patterns = [_DIGITS if re.fullmatch(_DIGITS, cell) else f"[^{delimiter}\n]*" for cell in cells]
            row_pattern = "\n" + re.escape(delimiter).join(patterns[:-1]) + re.escape(delimiter)
            merged = [cell for cell in cells if _DIGITS in patterns[:-1] and re.search(row_pattern, cell)]
            if merged:
                raise ValueError(_UNCLOSED_QUOTE_MESSAGE.format(merged[0][:30]))
