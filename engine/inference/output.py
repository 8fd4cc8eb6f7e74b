"""Stage outputs as result columns. Strings are Arrow arrays, and all other columns are NumPy arrays."""

from typing import Any

import numpy as np
import pyarrow as pa

from engine.bundle.contents import Bundle
from engine.core.arrays import Array, compute_segment_ids, take_rows
from engine.core.errors import InputError
from engine.data.user_batches import UserBatch
from engine.inference.payloads import RecommendationBatch
from engine.models.base import Estimate
from engine.models.levels import compute_level_centres

CRITERION_PREFIX = "criteria."
PROBABILITY_PREFIX = "probability."
USER_STATUSES = ("cold", "known", "folded-in")
Columns = dict[str, Any]

_STATUS_NAMES = np.array(USER_STATUSES, object)
_MIN_ARROW_TAKE_SIZE = 200  # for fewer rows, converting Python strings is faster than calling Arrow's `take`


class RatingColumns:
    """The columns that `predict` and `recommend` share. `probabilities` adds one for each rating level."""

    def __init__(self, bundle: Bundle, probabilities: bool = False) -> None:
        if probabilities and not bundle.model.has_distributions:
            raise InputError(f"The model {bundle.primary_model.name} predicts no distribution over ratings.")
        self._bundle = bundle
        criterion_names = [CRITERION_PREFIX + name for name in bundle.schema.criteria]
        self._rating_names = ["overall", "stars", "std", *criterion_names]
        levels = compute_level_centres(bundle.schema.scales[0]) if probabilities else ()
        self._probability_names = [f"{PROBABILITY_PREFIX}{level:g}" for level in levels]
        self.width = len(self._rating_names) + len(self._probability_names)

    def build_matrix(self, criteria: Array, estimate: Estimate) -> Array:
        """Return (P, width) values from (P, C) `criteria` and their `estimate`; NaN where not predicted."""
        matrix = np.full((self.width, len(criteria)), np.nan)
        matrix[0] = estimate.overall
        if scales := self._bundle.schema.scales:
            matrix[1] = scales[0].snap(estimate.overall) if estimate.median is None else estimate.median
        if estimate.std is not None:
            matrix[2] = estimate.std
        matrix[3 : 3 + criteria.shape[1]] = criteria.T
        matrix.round(6, out=matrix)
        if self._probability_names and estimate.probabilities is not None:
            matrix[len(self._rating_names) :] = estimate.probabilities.T
        return matrix.T

    def build_columns(self, matrix: Array, items: Array, statuses: Array) -> Columns:
        """Return the named columns of `matrix`, and the status columns for (P,) `items` and `statuses`."""
        is_known = (
            take_rows(self._bundle.reviews_per_item, items) + take_rows(self._bundle.events_per_item, items)
            > 0
        )
        return {
            **dict(zip(self._rating_names, matrix.T, strict=False)),
            "user_status": _take_strings(_STATUS_NAMES, statuses),
            "item_status": _take_strings(_STATUS_NAMES, is_known.view(np.int8)),
            **dict(zip(self._probability_names, matrix.T[len(self._rating_names) :], strict=True)),
        }


def compute_user_statuses(users: UserBatch) -> Array:
    """Return the (U,) status of each of `users`, as an index into USER_STATUSES."""
    return np.where(users.is_changed, 2, users.history.lengths > 0)


def build_recommendation_columns(bundle: Bundle, result: RecommendationBatch) -> Columns:
    """Return the columns of `Recommender.recommend` for `result`, which was computed from `bundle`."""
    user_indices, ratings = compute_segment_ids(result.offsets), RatingColumns(bundle)
    matrix = ratings.build_matrix(result.criteria, result.estimate)
    return {
        "user": _take_strings(np.array(result.users, object), user_indices),
        "rank": np.arange(1, len(user_indices) + 1) - result.offsets[user_indices],
        "item": _decode_items(bundle, result),
        "score": result.score,
        **ratings.build_columns(matrix, result.item, compute_user_statuses(result.user_batch)[user_indices]),
        **result.optional_columns,
    }


def _take_strings(strings: Array, indices: Array) -> pa.Array:
    if len(indices) < _MIN_ARROW_TAKE_SIZE:
        return pa.array(strings[indices], pa.large_string())
    return pa.array(strings, pa.large_string()).take(indices)


def _decode_items(bundle: Bundle, result: RecommendationBatch) -> pa.Array:
    """Return the item ids, always as `large_string`, so that batches can be concatenated."""
    items, has_unknown = result.item, result.item.min(initial=0) < 0
    if len(items) >= _MIN_ARROW_TAKE_SIZE and not has_unknown:
        return bundle.items.ids.take(items).cast(pa.large_string())
    ids = bundle.items.names[np.maximum(items, 0)]
    for ranking, start, stop in result.rankings if has_unknown else ():
        for index in range(result.offsets[start], result.offsets[stop]):
            if items[index] < 0:
                ids[index] = ranking.unknown_items[~items[index]]
    return pa.array(ids, pa.large_string())
