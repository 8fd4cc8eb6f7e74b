"""The reader of the Yelp Open Dataset's business, review and user files.

Large files are split into byte ranges that are read independently, and only the needed fields are parsed.
Yelp's averages (a business's `stars`, a user's `average_stars`) are dropped, since they leak the ratings.
"""

import ast
import logging
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json
from fsspec.utils import read_block

from engine.core.errors import InputError
from engine.data.readers.files import File
from engine.data.readers.json_records import convert_records, read_records
from engine.data.readers.values import split_list

log = logging.getLogger("multicrit")

GROUPS = ("Hotels & Travel", "Restaurants", "Nightlife")
RANGE_BYTES = 64 << 20
_FILE = re.compile(r"(?:/|/yelp_academic_dataset_)(business|review|user)\.json(?:\.\w+)?$")
_REVIEW = pa.schema(
    {"user_id": pa.string(), "business_id": pa.string(), "stars": pa.float64(), "date": pa.string()}
)
_USER = pa.schema({"user_id": pa.string(), "review_count": pa.float64(), "fans": pa.float64()})


@dataclass(frozen=True)
class JsonRange:
    """A partition of the JSON lines that start within a byte range of a file."""

    file: File
    start: int
    size: int
    fields: pa.Schema
    businesses: pa.Array | None = None  # if set, only the rows of these business ids are kept

    @property
    def name(self) -> str:
        return self.file.name + (f" after byte {self.start}" if self.start else "")

    def read_tables(self) -> Iterator[pa.Table]:
        """See `Partition.read_tables`."""
        options = pyarrow.json.ParseOptions(self.fields, unexpected_field_behavior="ignore")
        with self.file.open(self.name) as (file, _):
            if self.size == self.file.size:
                blocks = iter(lambda: file.read(RANGE_BYTES) + file.readline(), b"")
            else:
                blocks = iter([read_block(file, self.start, self.size, b"\n")])
            for block in filter(bytes.strip, blocks):
                content = pa.BufferReader(pa.scalar(block).as_buffer())
                table = pyarrow.json.read_json(content, parse_options=options)
                if self.businesses:
                    table = table.filter(pc.is_in(table["business_id"], self.businesses))
                yield table


def find_yelp_files(files: Sequence[File]) -> dict[str, File]:
    """Return Yelp's `files` by table name; empty unless they include its businesses and reviews."""
    files_by_table = {match[1]: file for file in files if (match := _FILE.search(file.name))}
    return files_by_table if {"business", "review"} <= files_by_table.keys() else {}


def read_yelp(files: dict[str, File], top_states: int) -> tuple[list[JsonRange], pa.Table, list[JsonRange]]:
    """Read the businesses in `files`, and keep those in `GROUPS` and in the `top_states` largest states.

    Returns:
        The partitions of those businesses' reviews, the business table, and the partitions of the users.
    """
    source, state_counts, records = files["business"], Counter[str](), []
    with source.open() as (file, _):
        for business in read_records(source.decode(file)):
            state_counts[business.get("state") or ""] += 1
            categories = split_list(str(business.get("categories") or ""))
            if groups := [group for group in GROUPS if group in categories]:
                fields = {name: business.get(name) for name in ("business_id", "name", "city", "state")}
                attributes = dict(_flatten_attribute("attributes", business.get("attributes")))
                records.append({**fields, "groups": groups, "categories": categories, **attributes})
    states = sorted(filter(None, state_counts), key=lambda state: (-state_counts[state], state))[:top_states]
    records = [business for business in records if business["state"] in states]
    if not records:
        raise InputError(
            f"{source.name} has no business in {', '.join(GROUPS)} in its top {top_states} states."
        )
    log.info(
        "Kept %d of %d businesses: %s in %s",
        len(records),
        state_counts.total(),
        ", ".join(GROUPS),
        ", ".join(states),
    )
    table = convert_records(records)
    reviews = _split_ranges(files["review"], _REVIEW, table["business_id"].combine_chunks())
    return reviews, table, _split_ranges(files["user"], _USER) if "user" in files else []


def _split_ranges(file: File, fields: pa.Schema, businesses: pa.Array | None = None) -> list[JsonRange]:
    step = max(file.size, 1) if file.member or not file.name.endswith(".json") else RANGE_BYTES
    return [
        JsonRange(file, start, min(step, file.size - start), fields, businesses)
        for start in range(0, file.size, step)
    ]


def _flatten_attribute(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Attributes are JSON values, or Python literals in strings, as in "{'lot': True}" and "u'free'"."""
    if isinstance(value, str):
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            value = ast.literal_eval(value) if value[:1] in "{'u" or value == "None" else value
    if isinstance(value, dict):
        for key, child in value.items():
            yield from _flatten_attribute(f"{name}.{key}", child)
    elif value is not None:
        yield name, value
