"""Rating prediction for user-item pairs."""

import logging
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from engine.bundle.contents import Bundle
from engine.core.arrays import argsort_integers, find_run_starts, put_rows, split_range
from engine.core.threads import map_parallel
from engine.data.readers.times import to_times
from engine.data.user_batches import UserBatch
from engine.inference.drivers import require_drivers
from engine.inference.inputs import Pairs
from engine.inference.output import Columns, RatingColumns, compute_user_statuses
from engine.inference.plans import encode_ratings
from engine.inference.query import Pair

log = logging.getLogger("multicrit")

_CHUNK_SIZE = 32_768


def predict_ratings(bundle: Bundle, pairs: Pairs, probabilities: bool = False) -> Columns:
    """Return the columns of `Recommender.predict` for `pairs` from `bundle`, optionally `probabilities`."""
    if pairs.criteria is not None:
        require_drivers(bundle)
    elif not bundle.capabilities["ratings"]:
        log.warning("%s predicts no ratings, so those columns are empty.", bundle.primary_model.name)
    model, ratings = bundle.model, RatingColumns(bundle, probabilities)
    id_columns = (bundle.users, pairs.users), (bundle.items, pairs.items)
    users, items = map_parallel(lambda column: column[0].encode(column[1]), id_columns, len(pairs.users))
    order = argsort_integers(users)  # so that each user's profile is computed once
    matrix, statuses = np.empty((len(order), ratings.width)), np.empty(len(order), np.int8)
    counts = {} if pairs.criteria is None else {"given_criteria": np.isfinite(pairs.criteria).sum(1)}

    def predict_chunk(chunk: slice) -> None:
        chunk_users, chunk_items = users[order[chunk]], items[order[chunk]]
        is_first = find_run_starts(chunk_users)
        batch = UserBatch.from_stored(chunk_users[is_first], bundle.history)
        by_item = argsort_integers(chunk_items)  # for cache locality in the item tables
        rows, user_indices = order[chunk][by_item], (is_first.cumsum() - 1)[by_item]
        chunk_items = chunk_items[by_item]
        if pairs.time is None:
            prediction = model.predict_criteria(batch, user_indices, chunk_items)
        else:
            prediction = model.predict_criteria_at_times(batch, user_indices, chunk_items, pairs.time[rows])
        put_rows(matrix, rows, ratings.build_matrix(prediction.criteria, model.aggregate(prediction)))
        statuses[rows] = compute_user_statuses(batch)[user_indices]
        if pairs.criteria is not None and (mask := counts["given_criteria"][rows] > 0).any():
            criteria = pairs.criteria[rows[mask]]
            conditional = model.aggregate_known_criteria(
                batch, user_indices[mask], chunk_items[mask], criteria
            )
            matrix[rows[mask]] = ratings.build_matrix(*conditional)

    list(map_parallel(predict_chunk, split_range(len(order), _CHUNK_SIZE)))
    return {
        "user": pairs.users,
        "item": pairs.items,
        **counts,
        **ratings.build_columns(matrix, items, statuses),
    }


def encode_request_pairs(bundle: Bundle, pairs: Sequence[Pair]) -> Pairs:
    """Return a request's `pairs` as columns, with their criteria validated against `bundle`."""
    times, criteria = None, None
    if any(pair.date is not None for pair in pairs):
        dates = [None if pair.date is None else str(pair.date) for pair in pairs]
        times = to_times(pa.array(dates, pa.string()))[0]
    if any(pair.criteria for pair in pairs):
        require_drivers(bundle)
        ratings = [encode_ratings(bundle.schema, pair.item, np.nan, pair.criteria) for pair in pairs]
        criteria = np.array(ratings)[:, 1:]
    users = pa.array([pair.user for pair in pairs], pa.string())
    return Pairs(users, pa.array([pair.item for pair in pairs], pa.string()), times, criteria)
