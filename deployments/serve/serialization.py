"""Recommendations as JSON. They are most of the traffic, so they skip Pydantic validation."""

import numpy as np
import orjson
import pyarrow as pa

from deployments.serve.messages import SerializedRecommendations
from deployments.serve.schemas import Json
from engine.bundle.contents import Bundle
from engine.core.arrays import Array
from engine.inference.filters import ItemFilters
from engine.inference.formatting import to_records
from engine.inference.output import USER_STATUSES, build_recommendation_columns, compute_user_statuses
from engine.inference.payloads import RecommendationBatch


class RecommendationSerializer:
    def __init__(self, bundle: Bundle, filters: ItemFilters) -> None:
        self._bundle, self._filters = bundle, filters
        # (I + 1,) each item's attributes as JSON, cached on first use. Index -1 is for unknown items.
        self._attribute_cache = np.full(len(bundle.items) + 1, None)
        self._is_cached = np.zeros(len(self._attribute_cache), bool)

    def serialize_batch(self, batch: RecommendationBatch) -> list[SerializedRecommendations]:
        """Return one response for each user in `batch`, the output of the rank stage."""
        records, offsets = self._build_records(batch), batch.offsets.tolist()
        statuses = [USER_STATUSES[code] for code in compute_user_statuses(batch.user_batch).tolist()]
        responses = []
        for ranking, start, stop in batch.rankings:
            unknown_values = self._filters.suggest_values(ranking.unknown_values)
            for index in range(start, stop):
                fields = {
                    "user": batch.users[index],
                    "user_status": statuses[index],
                    "items": records[offsets[index] : offsets[index + 1]],
                    "unknown_items": ranking.unknown_items,
                    "unknown_values": unknown_values,
                    "version": self._bundle.version,
                }
                responses.append(SerializedRecommendations(statuses[index], orjson.dumps(fields)))
        return responses

    def _build_records(self, batch: RecommendationBatch) -> list[Json]:
        columns = build_recommendation_columns(self._bundle, batch)
        del columns["user"], columns["user_status"]
        if self._bundle.catalogue.num_columns:
            columns["attributes"] = self._serialize_attributes(np.maximum(batch.item, -1))
        records = to_records(columns)
        for (
            name
        ) in batch.optional_columns:  # omit optional fields that only other requests in the batch selected
            for record in records:
                if record[name] is None:
                    del record[name]
        return records

    def _serialize_attributes(self, item_indices: Array) -> Array:
        if len(uncached := item_indices[~self._is_cached[item_indices]]):
            rows = _get_attributes(self._bundle, uncached)
            self._attribute_cache[uncached] = [orjson.Fragment(orjson.dumps(row)) for row in rows]
            self._is_cached[uncached] = True
        return self._attribute_cache[item_indices]


def add_attributes(records: list[Json], bundle: Bundle, item_indices: Array) -> None:
    """Set `attributes` in N `records` to the rows of the item table of `bundle` at `item_indices`, (N,)."""
    if bundle.catalogue.num_columns:
        for record, attributes in zip(records, _get_attributes(bundle, item_indices), strict=True):
            record["attributes"] = attributes


def _get_attributes(bundle: Bundle, item_indices: Array) -> list[Json]:
    """Index -1 gives a row of nulls."""
    return bundle.catalogue.take(pa.array(item_indices, mask=item_indices < 0)).to_pylist()
