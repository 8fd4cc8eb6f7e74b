"""The checks that stop a broken version from going live. Each objection is a sentence with its figures."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from engine.bundle.metadata import VersionMetadata
from engine.core.errors import format_count, format_names
from engine.data.vocabulary import Vocabulary

_MAX_LOST_FRACTION = 0.3  # of the users, items, reviews or events
_MIN_SHARED_FRACTION = 0.5  # of the smaller set of ids
_MAX_CATALOGUE_GROWTH = 0.3  # in one update
_ALLOWED_NEW_ITEM_COUNT = 10  # however small the catalogue is
_MAX_SCALE_SHIFT = 0.25  # of either end of the overall scale, as a fraction of its length


def check_training(live: VersionMetadata, new: VersionMetadata) -> Iterator[str]:
    """Yield the objections to replacing the `live` version with the `new`, trained one."""
    for name, live_count in live.counts:
        if (new_count := getattr(new.counts, name)) < (1 - _MAX_LOST_FRACTION) * live_count:
            yield f"It has {format_count(new_count, name)}, and the live version has {live_count:,}."
    for side, live_ids, new_ids in (("users", live.users, new.users), ("items", live.items, new.items)):
        shared_count = np.count_nonzero(live_ids.encode(new_ids.ids) >= 0)
        if shared_count < _MIN_SHARED_FRACTION * min(len(live_ids), len(new_ids)):
            yield (
                f"Only {shared_count:,} of its {len(new_ids):,} {side} are among the live version's "
                f"{len(live_ids):,}."
            )
    if lost_criteria := [name for name in live.schema.criteria if name not in new.schema.criteria]:
        yield f"It lacks the criteria {format_names(lost_criteria)}, so queries that name them would fail."
    if live.schema.scales and new.schema.scales:
        live_scale, new_scale = live.schema.scales[0], new.schema.scales[0]
        shift = max(abs(new_scale.low - live_scale.low), abs(new_scale.high - live_scale.high))
        if shift > _MAX_SCALE_SHIFT * (live_scale.high - live_scale.low):
            yield f"Its overall rating runs from {new_scale}, and the live version's from {live_scale}."
    yield from _check_item_columns(live.catalogue.schema, new.catalogue.schema)
    for name in (name for name in live.catalogue.column_names if name in new.catalogue.column_names):
        live_count, new_count = len(live.catalogue[name].drop_null()), len(new.catalogue[name].drop_null())
        if new_count / len(new.items) < live_count / len(live.items) / 2 and new_count < live_count:
            yield f"Only {new_count:,} of its items have a {name!r}, against {live_count:,} live items."


def check_update(live: VersionMetadata, new: VersionMetadata, rows: pa.Table | None) -> Iterator[str]:
    """Yield the objections to an update that turns `live` into `new`, and whose clean rows are `rows`."""
    max_added_count = max(_MAX_CATALOGUE_GROWTH * len(live.items), _ALLOWED_NEW_ITEM_COUNT)
    if len(new.items) - len(live.items) > max_added_count:
        examples = format_names(_find_added_ids(live.items, new.items)[:3])
        yield f"The catalogue grows from {len(live.items):,} items to {len(new.items):,}, as with {examples}."
    yield from _check_id_case("users", live.users, new.users)
    yield from _check_id_case("items", live.items, new.items)
    if rows is not None and len(rows):
        has_known_id = (live.items.encode(rows["item"]) >= 0) | (live.users.encode(rows["user"]) >= 0)
        swapped_count = np.count_nonzero(~has_known_id & (live.items.encode(rows["user"]) >= 0))
        if swapped_count > len(rows) / 2:
            yield f"In {swapped_count:,} of {len(rows):,} rows the user is an item. Are the columns swapped?"
    yield from _check_item_columns(live.catalogue.schema, new.catalogue.schema)


def _find_added_ids(live: Vocabulary, new: Vocabulary) -> pa.Array:
    """Both start with the ids of one snapshot, so the common prefix needs no lookup."""
    is_different = np.asarray(pc.not_equal(live.ids, new.ids[: len(live)]))
    start = int(np.append(is_different, True).argmax())
    return new.ids[start:].filter(pc.invert(pc.is_in(new.ids[start:], live.ids[start:])))


def _check_id_case(side: str, live: Vocabulary, new: Vocabulary) -> Iterator[str]:
    """Distinct ids may differ by case alone, but not the majority of the added ones."""
    if len(added_ids := _find_added_ids(live, new)):
        added_lowercase, live_lowercase = pc.utf8_lower(added_ids), pc.utf8_lower(live.ids)
        shared_lowercase = live_lowercase.filter(pc.is_in(live_lowercase, added_lowercase))
        variants = added_ids.filter(pc.is_in(added_lowercase, shared_lowercase))
        if len(variants) > len(added_ids) / 2:
            yield (
                f"{len(variants):,} of its {len(added_ids):,} new {side} differ from known ones by case: "
                f"{format_names(variants[:3])}."
            )


def _check_item_columns(live: pa.Schema, new: pa.Schema) -> Iterator[str]:
    new_types = dict(zip(new.names, new.types, strict=True))
    if lost := [name for name in live.names if name not in new_types]:
        yield f"It lacks the item columns {format_names(lost)}, so filters on them would fail. See --items."
    if changed := [column.name for column in live if new_types.get(column.name, column.type) != column.type]:
        yield f"Item columns {format_names(changed)} changed between numbers and text, which breaks filters."
