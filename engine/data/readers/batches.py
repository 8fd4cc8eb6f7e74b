"""`Batch`: column lookup by name, and typed reads whose errors give the source and the row."""

import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa

from engine.core.arrays import Array
from engine.core.errors import InputError, format_names
from engine.data.column_names import (
    STANDARD_POSITIONS,
    list_element_aliases,
    normalize_name,
    strip_type_suffix,
)
from engine.data.readers import (
    ABOVE_HEADER,
    DECIMAL,
    DETECTED_KEYS,
    ENCODING,
    EXPLODED,
    FROM_PATH,
    HEADERLESS,
    SEPARATOR,
)
from engine.data.readers.amounts import to_amounts
from engine.data.readers.limits import check_column_count
from engine.data.readers.nested import flatten_structs, is_list_type
from engine.data.readers.sources import Partition
from engine.data.readers.times import convert_serial_dates, explain_invalid_date, to_times
from engine.data.readers.values import to_binary_ratings, to_ids, to_numbers, to_text

log = logging.getLogger("multicrit")


@dataclass(frozen=True)
class Batch:
    """Consecutive rows of one partition. `origin` is its name, and `start` the index of the first row.

    Methods take their `advice` from the caller, which knows what options the command has.
    """

    table: pa.Table
    source_name: str
    start_row: int

    def __len__(self) -> int:
        return int(self.table.num_rows)

    @cached_property
    def column_names(self) -> list[str]:
        return [strip_type_suffix(name) for name in self.table.column_names]

    @cached_property
    def metadata(self) -> dict[str, str]:
        """The reader's schema metadata."""
        metadata = self.table.schema.metadata or {}
        return {name.decode(): metadata[name].decode() for name in metadata if name.startswith(b"multicrit.")}

    @property
    def file_info(self) -> dict[str, str]:
        """The file's name and its detected format, compression, encoding and separator."""
        detected = {
            name.partition(".")[2]: self.metadata[name] for name in DETECTED_KEYS if name in self.metadata
        }
        return {"file": self.source_name, **detected}

    @property
    def headerless(self) -> bool:
        return HEADERLESS in self.metadata

    def is_from_path(self, name: str) -> bool:
        """Return whether `name` is a Hive partition column."""
        return name in self.metadata.get(FROM_PATH, "").split("/")

    def find_column(self, *candidates: str) -> str | None:
        """Return the column for the first of `candidates` to match exactly, normalized or by alias."""
        for name in candidates:
            similar_names = self._names_by_key.get(normalize_name(name), [])
            matches = [other for other in similar_names if other == name] or similar_names
            if len(matches) > 1:
                raise InputError(f"{self.source_name} has more than one column named {name!r}. Rename one.")
            if matches:
                return matches[0]
        return None

    @cached_property
    def _names_by_key(self) -> dict[str, list[str]]:
        names_by_key: dict[str, list[str]] = {}
        for name in self.column_names:
            names_by_key.setdefault(normalize_name(name), []).append(name)
        for name in json.loads(self.metadata.get(EXPLODED, "[]")):
            for alias in list_element_aliases(name):
                names_by_key.setdefault(alias, [name])
        return names_by_key

    def require_column(self, role: str, *candidates: str) -> str:
        """Return the column for `role` among `candidates`, as `require_columns` does."""
        return self.require_columns({role: candidates})[0]

    def require_columns(self, candidates: Mapping[str, Sequence[str]]) -> list[str]:
        """Return a column for each role in `candidates`, which lists its accepted names, or raise InputError.

        A single name is explicit. With several, a headerless file falls back to the role's standard position.
        """
        columns = {role: self.find_column(*names) for role, names in candidates.items()}
        for role, position in STANDARD_POSITIONS.items():
            if self.headerless and len(candidates.get(role, ())) > 1:
                columns[role] = columns[role] or self.find_column(position)
        missing_roles = [role for role, name in columns.items() if name is None]
        if explicit := [candidates[role][0] for role in missing_roles if len(candidates[role]) == 1]:
            raise InputError(
                f"{self.source_name} has no column {format_names(explicit)}, "
                f"only {format_names(self.column_names, 40)}."
            )
        if missing_roles:
            problem = self.describe_missing_roles(missing_roles)
            names = " and one named ".join(repr(candidates[role][0]) for role in missing_roles)
            raise InputError(f"{problem} Its header needs a column named {names}.")
        return list(filter(None, columns.values()))

    def describe_missing_roles(self, roles: Sequence[str]) -> str:
        """Return the message that the batch has no column for `roles`."""
        missing = " and ".join(f"no {role} column" for role in roles)
        return f"{self.source_name} has {missing}. Its columns are {format_names(self.column_names, 40)}."

    def get_exact_column(self, name: str) -> pa.ChunkedArray:
        """Return the first column that is spelled exactly `name`, without copying it."""
        return self.table.column(self.column_names.index(name))

    def get_column(self, name: str | None) -> pa.Array:
        """Return the column that matches `name`; all null if there is none."""
        if name and (match := self.find_column(name)) is not None:
            return self.get_exact_column(match).combine_chunks()
        return pa.nulls(len(self), pa.string())

    def read_text(self, name: str | None) -> pa.Array:
        """Return the column `name` as `to_text` does."""
        return to_text(self.get_column(name))

    def read_ids(self, name: str | None) -> pa.Array:
        """Return the column `name` as normalized ids. Lists and rounded floats are errors."""
        if is_list_type(self.get_column(name).type):
            problem = "a list where one id is expected. Give each id its own row"
            self.reject_rows(np.asarray(self.get_column(name).is_valid()), name, problem)
        ids, is_rounded = to_ids(self.get_column(name))
        problem = "a float that has lost an id's last digits. Export the ids as text or as integers"
        self.reject_rows(is_rounded, name, problem)
        return ids

    def read_numbers(self, name: str, missing: Sequence[str] = ()) -> tuple[Array, Array]:
        """Return the column `name` as `to_numbers` does, with the `missing` codes as NaN."""
        decimal = self.metadata.get(DECIMAL, "." if self._prefers_point else ",")
        return to_numbers(self.get_column(name), missing, decimal == ",")

    def read_amounts(self, name: str | None) -> tuple[Array, Array, Array]:
        """Return the column `name` as `to_amounts` does."""
        is_typed = SEPARATOR not in self.metadata
        return to_amounts(self.get_column(name), self.metadata.get(DECIMAL), self._prefers_point, is_typed)

    def read_ratings(self, name: str, missing: Sequence[str] = (), advice: str = "") -> Array:
        """Return (N,) ratings from `name`, NaN for blanks and `missing` codes. `advice` ends an error."""
        numbers, is_invalid = self.read_numbers(name, missing)
        if is_invalid.any() and np.isnan(numbers).all():
            numbers = to_binary_ratings(self.get_column(name))
            is_invalid &= np.isnan(numbers)
        self.reject_rows(is_invalid, name, f"not a number. Correct it{advice}")
        return numbers

    def read_times(self, name: str | None, day_first: bool | None, advice: str = "") -> Array:
        """Return (N,) times from `name`, as `to_times` does with `day_first`. `advice` ends an error."""
        times, is_invalid = to_times(self.get_column(name), day_first)
        if is_invalid.any():
            self.reject_rows(
                is_invalid,
                name,
                explain_invalid_date(self.get_column(name).filter(is_invalid)[:1], day_first) + advice,
            )
        return convert_serial_dates(times) if "date" in normalize_name(name or "") else times

    def reject_rows(self, mask: Array, name: str | None, problem: str) -> None:
        """Raise InputError with `problem` and the value of `name` in the first row that `mask` marks."""
        if mask.any():
            row = int(np.argmax(mask))
            value = format_names([self.get_column(name)[row].as_py()])
            raise InputError(
                f"{self.source_name}, row {self.start_row + row + 1}: {name!r} is {value}, {problem}."
            )

    @property
    def _prefers_point(self) -> bool:
        return self.metadata.get(SEPARATOR, "','") == "','"


def log_read_warnings(batch: Batch) -> None:
    """Warn of a legacy encoding and of skipped title rows, if `batch` is the first of its partition."""
    if batch.start_row == 0 and not batch.metadata.get(ENCODING, "utf").startswith("utf"):
        log.warning("%s is not UTF-8, and is read as %s.", batch.source_name, batch.metadata[ENCODING])
    if batch.start_row == 0 and ABOVE_HEADER in batch.metadata:
        count, first_row = batch.metadata[ABOVE_HEADER].split(" ", 1)
        log.warning(
            "Left out %s line(s) above the table in %s, such as %s.",
            count,
            batch.source_name,
            format_names([first_row]),
        )


def read_batches(*partitions: Partition) -> Iterator[Batch]:
    """Yield the non-empty batches of `partitions`, with a column for each field of a struct."""
    for partition in partitions:
        start = 0
        for table in partition.read_tables():
            table = flatten_structs(table)
            check_column_count(table.num_columns, partition.name)
            if table.num_rows:
                yield Batch(table, partition.name, start)
            start += table.num_rows
