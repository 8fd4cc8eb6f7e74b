"""A version without its ratings or its model: the small part that updates and the guard read."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa

from engine.bundle import snapshot
from engine.bundle.contents import Bundle
from engine.bundle.merging import merge_updates
from engine.bundle.pending_updates import PendingUpdates
from engine.bundle.records import Counts
from engine.core.arrays import Array, map_arrays
from engine.data.interactions import Histories
from engine.data.schema import Schema
from engine.data.side_tables import SideTable
from engine.data.vocabulary import Vocabulary


@dataclass(frozen=True)
class VersionMetadata:
    """See `Bundle`. `history` and `anonymous` are the snapshot's, whose ratings and times may be NaN."""

    schema: Schema
    users: Vocabulary
    items: Vocabulary
    catalogue: pa.Table
    counts: Counts
    history: Histories
    anonymous: Array
    file_digests: Array

    @classmethod
    def from_bundle(cls, bundle: Bundle) -> Self:
        """Return the metadata of `bundle`."""
        return cls(
            bundle.schema,
            bundle.users,
            bundle.items,
            bundle.catalogue,
            snapshot.count_contents(bundle),
            bundle.history,
            bundle.anonymous,
            bundle.file_digests,
        )

    @classmethod
    def from_files(cls, description: dict[str, Any], paths: Mapping[str, Path]) -> Self:
        """Return the metadata of the snapshot with `description`, from the local `paths` of its files."""
        schema, pairs = snapshot.parse_schema(description), map_arrays(paths[snapshot.PAIRS_FILE])
        anonymous, row_count = pairs.pop("anonymous"), len(pairs["item"])
        file_digests = pairs.pop("file_digests", np.zeros(0, np.uint64))  # absent before format 4
        placeholders = {
            "values": np.broadcast_to(np.float32(np.nan), (row_count, len(schema.scales))),
            "time": np.broadcast_to(np.nan, row_count),
            "count": np.broadcast_to(np.float32(1), row_count),
            "withdrawn": np.broadcast_to(False, row_count),
        }
        times = map_arrays(paths[snapshot.TIMES_FILE]) if snapshot.TIMES_FILE in paths else {}
        return cls(
            schema,
            snapshot.read_vocabulary(paths[snapshot.USERS_FILE]),
            snapshot.read_vocabulary(paths[snapshot.ITEMS_FILE]),
            snapshot.read_table(paths[snapshot.CATALOGUE_FILE]),
            Counts(**description["counts"]),
            Histories(**(placeholders | pairs | times)),
            anonymous,
            file_digests,
        )

    def apply_updates(self, updates: PendingUpdates) -> Self:
        """Return a snapshot's metadata after `updates`, which must be all of those since the snapshot."""
        items, catalogue = updates.apply_to_catalogue(self.items, self.catalogue)
        counts = self.counts.model_copy(update={"items": len(items)})
        metadata = replace(self, items=items, catalogue=catalogue, counts=counts)
        if not updates.batches:
            return metadata
        merged = merge_updates(metadata, updates.batches)
        added_reviews, added_events = merged.count_added_rows().sum(1).tolist()
        reviews, events = counts.reviews + added_reviews, counts.events + added_events
        return replace(
            metadata,
            schema=merged.schema,
            users=merged.users,
            items=merged.items,
            catalogue=SideTable(items.ids, catalogue).align_rows(merged.items),
            counts=Counts(users=len(merged.users), items=len(merged.items), reviews=reviews, events=events),
            file_digests=merged.file_digests,
        )
