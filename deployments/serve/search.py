"""Text search over items, users and a column's values, and lookup by id."""

from dataclasses import dataclass
from functools import cached_property
from weakref import WeakKeyDictionary

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from deployments.serve.schemas import Json, LookupRequest, SearchRequest
from deployments.serve.serialization import add_attributes
from engine.bundle.contents import Bundle
from engine.core.arrays import Array, find_top_k
from engine.core.errors import UnknownIdError, format_names
from engine.data.readers.values import to_tags
from engine.inference.formatting import to_records
from engine.inference.recommender import Recommender
from engine.inference.text import fold_text


@dataclass(frozen=True)
class _Entries:
    """N searchable entries."""

    texts: list[pa.Array]  # each (N,): ids, names or values, with case and accents folded
    counts: Array  # (N,) frequencies; negative excludes an entry


class _SearchIndex:
    """The searchable entries of one bundle, built on first use."""

    def __init__(self, bundle: Bundle) -> None:
        self._bundle = bundle
        self._values_by_column: dict[str, tuple[pa.Array, _Entries]] = {}

    @cached_property
    def users(self) -> _Entries:
        lengths = self._bundle.history.lengths
        return _Entries([_fold_column(self._bundle.users.ids)], np.where(lengths > 0, lengths, -1))

    @cached_property
    def items(self) -> _Entries:
        bundle = self._bundle
        names = [bundle.catalogue[bundle.name_column].combine_chunks()] if bundle.name_column else []
        return _Entries([_fold_column(column) for column in (bundle.items.ids, *names)], self._item_counts)

    def get_column_values(self, name: str) -> tuple[pa.Array, _Entries]:
        """Return the distinct values or tags of the text column `name`, and their entries."""
        catalogue = self._bundle.catalogue
        if name not in self._values_by_column:
            names = [field.name for field in catalogue.schema if not pa.types.is_floating(field.type)]
            if name not in names:
                raise UnknownIdError(
                    f"The item table has no text column {format_names([name])}. Text columns: "
                    f"{format_names(names)}."
                )
            cells = catalogue[name].filter(~self._bundle.dropped).combine_chunks()
            values = to_tags(cells)[1] if has_tags(catalogue[name]) else cells
            self._values_by_column[name] = _deduplicate_values(values.filter(pc.not_equal(values, "")))
        return self._values_by_column[name]

    def build_user_records(self, user_indices: Array) -> list[Json]:
        """Return a `UserRecord` for each of `user_indices`, (N,)."""
        bundle = self._bundle
        review_counts = bundle.history.select_users(user_indices).select_reviews().lengths
        counts = {
            "reviews": review_counts,
            "events": bundle.history.get_lengths(user_indices) - review_counts,
        }
        return to_records({"user": bundle.users.ids.take(user_indices), **counts})

    def build_item_records(self, item_indices: Array) -> list[Json]:
        """Return an `ItemRecord` for each of `item_indices`, (N,)."""
        bundle, sorted_counts = self._bundle, self._sorted_item_counts
        columns = {
            "item": bundle.items.ids.take(item_indices),
            "reviews": bundle.reviews_per_item[item_indices],
            "events": bundle.events_per_item[item_indices],
            "popularity_rank": len(sorted_counts)
            - np.searchsorted(sorted_counts, self._item_counts[item_indices]),
        }
        records = to_records(columns)
        add_attributes(records, bundle, item_indices)
        return records

    @cached_property
    def _item_counts(self) -> Array:
        bundle = self._bundle
        return np.where(bundle.dropped, -1, bundle.reviews_per_item + bundle.events_per_item)

    @cached_property
    def _sorted_item_counts(self) -> Array:
        return np.sort(self._item_counts)


_SEARCH_INDEXES: WeakKeyDictionary[Recommender, _SearchIndex] = WeakKeyDictionary()  # freed with the release


def handle_search(model: Recommender, request: SearchRequest) -> Json:
    """Return the items, users or values of `model` that match `request`, and the total number of matches."""
    bundle, search_index, text = model.bundle, _get_search_index(model), request.q.strip()
    if request.among == "users":
        indices, match_count = _find_matches(
            search_index.users, text, request.k, bundle.users.get_index(text)
        )
        records = search_index.build_user_records(indices)
    elif request.among == "items":
        indices, match_count = _find_matches(
            search_index.items, text, request.k, bundle.items.get_index(text)
        )
        records = search_index.build_item_records(indices)
    else:
        values, entries = search_index.get_column_values(request.column)
        indices, match_count = _find_matches(entries, text, request.k)
        records = to_records({"value": values.take(indices), "items": entries.counts[indices]})
    return {request.among: records, "matches": match_count}


def handle_lookup(model: Recommender, request: LookupRequest) -> Json:
    """Return the records of `model` for the ids in `request`, omitting unknown and removed ones."""
    bundle, search_index = model.bundle, _get_search_index(model)
    item_indices, user_indices = (
        bundle.items.get_indices(request.items),
        bundle.users.get_indices(request.users),
    )
    item_indices = item_indices[item_indices >= 0]
    return {
        "items": search_index.build_item_records(item_indices[~bundle.dropped[item_indices]]),
        "users": search_index.build_user_records(user_indices[bundle.history.get_lengths(user_indices) > 0]),
    }


def has_tags(column: pa.ChunkedArray) -> bool:
    """Return whether `column` holds `|`-separated tags. A comma is no evidence, as in "Washington, DC"."""
    return bool(pc.any(pc.match_substring(column, "|")).as_py())


def _get_search_index(model: Recommender) -> _SearchIndex:
    return _SEARCH_INDEXES.setdefault(model, _SearchIndex(model.bundle))


def _find_matches(entries: _Entries, text: str, k: int, id_match_index: int = -1) -> tuple[Array, int]:
    """Return the top-k indices of the entries that contain every word of `text`, and the number that do.

    `id_match_index` ranks first, then exact matches, then the most frequent entries.
    """
    words, indices = fold_text(text).split(), np.flatnonzero(entries.counts >= 0)
    texts = [column.take(indices) for column in entries.texts]
    for word in dict.fromkeys(words):
        is_match = np.any([np.asarray(pc.match_substring(column, word)) for column in texts], 0)
        indices, texts = indices[is_match], [column.filter(is_match) for column in texts]
    is_exact = np.any([np.asarray(pc.equal(column, " ".join(words))) for column in texts], 0) & bool(words)
    precedence = is_exact + 2 * (indices == id_match_index)
    scores = entries.counts[indices] + precedence * (entries.counts.max(initial=0) + 1)
    top_indices = find_top_k(scores, k)
    return indices[top_indices[np.argsort(-scores[top_indices], kind="stable")]], len(indices)


def _deduplicate_values(values: pa.Array) -> tuple[pa.Array, _Entries]:
    """Merge spellings that a filter treats as equal, keeping the first."""
    encoded = _fold_column(values).dictionary_encode()
    _, first_indices, counts = np.unique(encoded.indices.to_numpy(), return_index=True, return_counts=True)
    return values.take(first_indices), _Entries([encoded.dictionary], counts)


def _fold_column(column: pa.Array) -> pa.Array:
    """Fold case and accents, with "" for null. ASCII cells take a much faster path through Arrow."""
    column = column.fill_null("")
    is_non_ascii = pc.invert(pc.string_is_ascii(column))
    replacements = pa.array(
        [fold_text(text) for text in column.filter(is_non_ascii).to_pylist()], column.type
    )
    return pc.replace_with_mask(pc.ascii_lower(column), is_non_ascii, replacements)
