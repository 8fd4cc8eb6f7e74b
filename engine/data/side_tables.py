"""Side tables: the attributes of items or users, as an id column and columns of numbers or text."""

import logging
import re
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from engine.core.errors import InputError, format_names
from engine.data.column_names import STANDARD_NAMES, normalize_name, strip_type_suffix, to_words
from engine.data.options import ReadOptions
from engine.data.readers import DECIMAL
from engine.data.readers.amounts import AMBIGUOUS_MARK_MESSAGE
from engine.data.readers.batches import Batch, log_read_warnings, read_batches
from engine.data.readers.sources import Source, open_partitions
from engine.data.readers.values import is_mostly_numeric, to_numbers, to_text
from engine.data.vocabulary import Vocabulary

log = logging.getLogger("multicrit")

_ID = ""  # the id column's name while a table is read; no attribute has it
_TOTAL = r"(?i)^((grand |sub-?)?totals?|sum):?$"
_CODE_WORDS = re.compile(r"\b(isbn|asin|sku|ean|upc|gtin|zip|zipcode|postcode|postal|phone)\b")


@dataclass(frozen=True)
class SideTable:
    ids: pa.Array
    columns: pa.Table
    file_info: dict[str, str] = field(default_factory=dict)  # of its last file, as in `Batch.file_info`

    def align_rows(self, vocabulary: Vocabulary) -> pa.Table:
        """Return the columns with one row for each id of `vocabulary`, null where this table has none."""
        if not self.columns.num_columns:
            return pa.table({})
        return self.columns.take(self._find_rows(vocabulary))

    def upsert(self, newer: "SideTable") -> "SideTable":
        """Return this table with the rows of `newer` upserted. Columns that `newer` lacks are unchanged."""
        ids = Vocabulary(self.ids).extend(newer.ids)
        old, new = self.align_rows(ids), newer.align_rows(ids)
        columns = dict(zip(old.column_names, old.columns, strict=True))
        is_in_newer = newer._find_rows(ids).is_valid()
        for name in new.column_names:
            if name not in columns:
                columns[name] = new[name]
            else:
                columns[name] = pc.if_else(is_in_newer, _cast(new[name], old[name].type), old[name])
        return SideTable(ids.ids, pa.table(columns))

    def _find_rows(self, vocabulary: Vocabulary) -> pa.Array:
        return pc.index_in(np.arange(len(vocabulary)), pa.array(vocabulary.encode(self.ids), pa.int64()))


def _cast(column: pa.ChunkedArray, data_type: pa.DataType) -> pa.Array:
    values = column.combine_chunks()
    return to_text(values) if data_type == pa.string() else pa.array(to_numbers(values)[0], from_pandas=True)


def read_side_table(
    source: Source,
    role: str,
    id_name: str,
    schema: pa.Schema | None = None,
    options: ReadOptions | None = None,
) -> SideTable:
    """Return the item or user table in `source`, with the last row of each id.

    Args:
        role: "item" or "user".
        id_name: the name of that id in the reviews, which is tried first.
        schema: that of an earlier table. Matching columns take their names and types from it.
        options: the file options; None if the command has none.
    """
    id_names = [*STANDARD_NAMES[role], "id"]
    if normalize_name(id_name).endswith(
        "id"
    ):  # then `id` is more probable than `hotel`, which may hold names
        id_names.sort(key=lambda name: not name.endswith("id"))
    tables = []
    for batch in read_batches(*open_partitions(source, options and options.drop_format())):
        log_read_warnings(batch)
        id_column = (
            batch.column_names[0]
            if batch.headerless
            else batch.require_column(role, id_name, role, *id_names)
        )
        texts = {
            strip_type_suffix(name): _read_cells(batch, name)
            for name in batch.table.column_names
            if normalize_name(name)
        }
        texts.pop(id_column, None)
        tables.append(pa.table({_ID: batch.read_ids(id_column)} | texts))
    if not tables:
        raise InputError(f"The {role} table has no rows.")
    table = _deduplicate(_drop_totals(pa.concat_tables(tables, promote_options="default"), role), role)
    metadata = batch.metadata | ({DECIMAL: options.decimal} if options and options.decimal else {})
    attributes = Batch(table.drop_columns(_ID).replace_schema_metadata(metadata), f"the {role} table", 0)
    fields_by_key = {normalize_name(column.name): column for column in schema or ()}
    columns = {}
    for name in attributes.column_names:
        earlier = (
            schema.field(name) if schema and name in schema.names else fields_by_key.get(normalize_name(name))
        )
        columns[earlier.name if earlier else name] = _convert_column(
            attributes, name, earlier and earlier.type
        )
    return SideTable(table[_ID].combine_chunks(), pa.table(columns), batch.file_info)


def _read_cells(batch: Batch, name: str) -> pa.Array:
    """RecBole separates both tags and the words of titles with spaces."""
    has_tags = name.endswith(":token_seq") and not re.search("title|name", name)
    return (
        pc.replace_substring(batch.read_text(name), " ", "|")
        if has_tags
        else batch.read_text(strip_type_suffix(name))
    )


def _drop_totals(table: pa.Table, role: str) -> pa.Table:
    """A totals row has no text but its label, unlike an item named "Total"."""
    is_total = pc.match_substring_regex(table[_ID], _TOTAL).fill_null(False)
    if not pc.any(is_total).as_py():
        return table
    for column in table.columns[1:]:
        is_total = pc.and_not(is_total, pc.match_substring_regex(column, r"\pL{4}|^\pL+$").fill_null(False))
    if labels := table[_ID].filter(is_total).to_pylist():
        log.warning(
            "Left out the row %s of the %s table, which sums up others.", format_names(labels, 3), role
        )
    return table.filter(pc.invert(is_total))


def _deduplicate(table: pa.Table, role: str) -> pa.Table:
    if null_count := table[_ID].null_count:
        row = pc.index(table[_ID].is_null(), True).as_py() + 1
        log.warning("Left out %d rows of the %s table with no id, such as row %d.", null_count, role, row)
        table = table.filter(table[_ID].is_valid())
    rows = pa.table({"id": table[_ID], "row": np.arange(table.num_rows)})
    last_rows = np.sort(rows.group_by("id").aggregate([("row", "max")])["row_max"].to_numpy())
    if len(last_rows) < table.num_rows:
        duplicates = np.setdiff1d(np.arange(table.num_rows), last_rows)
        example = format_names([table[_ID][duplicates[0]].as_py()])
        log.warning(
            "%d rows of the %s table repeat an id, such as %s; the last counts.",
            len(duplicates),
            role,
            example,
        )
    return table.take(last_rows)


def _convert_column(batch: Batch, name: str, data_type: pa.DataType | None) -> pa.Array:
    """Return numbers if `data_type` is numeric or most values are. Codes and lists of numbers stay text."""
    text = batch.read_text(name)
    if data_type == pa.string() or (data_type is None and _CODE_WORDS.search(to_words(name))):
        return text
    numbers, is_invalid, is_ambiguous = batch.read_amounts(name)
    is_numeric = is_mostly_numeric(numbers, is_invalid)
    if data_type is None and (
        np.isnan(numbers).all() or not is_numeric or _has_codes(text, text.filter(is_invalid))
    ):
        return text
    batch.reject_rows(is_ambiguous, name, AMBIGUOUS_MARK_MESSAGE)
    if not is_numeric:
        batch.reject_rows(is_invalid, name, "but that column has held numbers so far")
    if is_invalid.any():
        example = format_names([text[int(is_invalid.argmax())].as_py()])
        log.warning(
            "In %s, %d values of %r such as %s count as missing.",
            batch.source_name,
            is_invalid.sum(),
            name,
            example,
        )
    return pa.array(numbers, from_pandas=True)


def _has_codes(text: pa.Array, invalid_text: pa.Array) -> bool:
    """Whether there are leading zeros, more digits than a float holds, or values like `3333X` or `1,2,3`."""
    checks = (
        (text, r"^(0\d+|\d{16,})$"),
        (invalid_text, r"^(\d{4,}[A-Z]|[A-Z]+\d{4,}|([A-Z]\d){2}\w+|\d+(,\d+){2,})$"),
    )
    return any(pc.any(pc.match_substring_regex(values, pattern)).as_py() for values, pattern in checks)
