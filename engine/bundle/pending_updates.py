"""Stored updates: the format of their files, and their effect on a snapshot."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from engine.bundle.changes import add_interactions, replace_catalogue
from engine.bundle.contents import Bundle
from engine.bundle.merging import UpdateBatch
from engine.data.schema import PLAIN_EVENT, Schema
from engine.data.side_tables import SideTable
from engine.data.vocabulary import Vocabulary

_BASE_COLUMNS = ("user", "item", "time", "order", "kind", "count")
# The columns that `remove_replayed_events` adds, with their values in an update from before format 4.
_REPLAY_COLUMNS = {"file_digest": np.uint64(0), "is_increment": np.False_}
_ID_COLUMN = ""  # no column of an item table has this name


@dataclass(frozen=True)
class PendingUpdates:
    """Updates that have been read but not applied, in order.

    Attributes:
        batches: their interactions.
        item_tables: their item tables, each with whether it replaces the catalogue.
    """

    batches: list[UpdateBatch] = field(default_factory=list)
    item_tables: list[tuple[SideTable, bool]] = field(default_factory=list)

    @property
    def has_events(self) -> bool:
        return any(has_events(batch.rows) for batch in self.batches)

    def apply_to_catalogue(self, items: Vocabulary, catalogue: pa.Table) -> tuple[Vocabulary, pa.Table]:
        """Return the updated `items` and `catalogue`. Items that a replacement omits stay, with nulls."""
        table = SideTable(items.ids, catalogue)
        for new_table, is_replacement in self.item_tables:
            table = (SideTable(table.ids, pa.table({})) if is_replacement else table).upsert(new_table)
        return Vocabulary(table.ids), table.columns

    def apply_to_bundle(self, bundle: Bundle) -> Bundle:
        """Return the updated `bundle`."""
        if self.item_tables:
            bundle = replace_catalogue(bundle, *self.apply_to_catalogue(bundle.items, bundle.catalogue))
        return add_interactions(bundle, self.batches) if self.batches else bundle


def has_events(rows: pa.Table) -> bool:
    """Return whether any of the clean `rows` is an event."""
    return bool(rows["kind"].null_count < len(rows))


def to_stored_rows(rows: pa.Table, schema: Schema) -> pa.Table:
    """Return clean `rows` with their ratings named as in `schema`, since later training may reorder them."""
    ratings = {name: rows[f"r{index}"] for index, name in enumerate(_list_rating_columns(schema))}
    return pa.table(_select_unrated_columns(rows) | ratings)


def from_stored_rows(table: pa.Table, schema: Schema) -> pa.Table:
    """Return the clean rows of `table`, a result of `to_stored_rows`, for a snapshot with `schema`."""
    columns = _select_unrated_columns(table) | {"forgotten": np.zeros(len(table), bool)}
    if not schema.scales:
        columns["kind"] = table["kind"].fill_null(PLAIN_EVENT)
    for index, (name, scale) in enumerate(zip(_list_rating_columns(schema), schema.scales, strict=True)):
        values = table[name].to_numpy() if name in table.column_names else np.full(len(table), np.nan)
        columns[f"r{index}"] = scale.clip(values)
    return pa.table(columns)


def to_stored_items(items: SideTable) -> pa.Table:
    """Return the ids and columns of `items` as one table."""
    return pa.table([items.ids, *items.columns.columns], [_ID_COLUMN, *items.columns.column_names])


def from_stored_items(table: pa.Table) -> SideTable:
    """Return the item table in `table`, a result of `to_stored_items`."""
    return SideTable(table[_ID_COLUMN].combine_chunks(), table.drop_columns([_ID_COLUMN]))


def _select_unrated_columns(table: pa.Table) -> dict[str, Any]:
    return {name: table[name] for name in _BASE_COLUMNS} | {
        name: table[name] if name in table.column_names else np.full(len(table), default)
        for name, default in _REPLAY_COLUMNS.items()
    }


def _list_rating_columns(schema: Schema) -> list[str]:
    return ["overall", *(f"criteria.{name}" for name in schema.criteria)][: len(schema.scales)]
