"""Estimating a request's work before it runs, in approximate CPU microseconds.

A heavy request would cause head-of-line blocking in the three stages, so it goes to the `heavy` deployment.
Only the ratios of these constants matter.
"""

from deployments.serve.schemas import PredictRequest, SearchRequest
from engine.bundle.contents import Bundle
from engine.inference.explain import MAX_ABLATED_ITEMS
from engine.inference.filters import MAX_SUGGESTED_VALUES
from engine.inference.payloads import QueryPlan
from engine.inference.query import SimilarQuery
from engine.inference.recommender import Recommender

MAX_BATCH_WORK = 30_000
_MAX_LIGHT_WORK = 3000
_MAX_LIGHT_SCANS = 4  # so that weights and three filters are light at any catalogue size
_MAX_LIGHT_BODY_BYTES, _MAX_LIGHT_BODY_VALUES = 64 << 10, 600

_PAIR_COST = 0.7  # to retrieve and predict a user-item pair
_RECORD_COST = 6  # to serialize a record of the response
_STORED_ROW_COST, _POSTED_ROW_COST = 1.2, 10  # per interaction in a user's history
_PARETO_COST = 20  # per candidate
_RETRIEVAL_COST = 400  # to retrieve or score once more
_SCAN_COST = 0.005  # per item, in one scan of the catalogue


def is_large_body(body: bytes) -> bool:
    """Return whether even parsing `body` is heavy."""
    return len(body) > _MAX_LIGHT_BODY_BYTES or body.count(b",") > _MAX_LIGHT_BODY_VALUES


def is_heavy(bundle: Bundle, work: float) -> bool:
    """Return whether the estimated `work` is above the threshold for `bundle`."""
    return work > _MAX_LIGHT_WORK + _estimate_scans(bundle, _MAX_LIGHT_SCANS)


def estimate_recommend(model: Recommender, plan: QueryPlan) -> float:
    """Return the work for `model` to execute the single-user `plan`."""
    bundle, query, pair_count = model.bundle, plan.query, model.criteria_stage.count_candidates(plan)
    result_count = min(query.k, pair_count)
    user_index, offsets = plan.user_indices.item(), bundle.history.offsets
    stored_count = offsets.item(user_index + 1) - offsets.item(user_index) if user_index >= 0 else 0
    posted_count = len(query.ratings) + len(query.events)
    work = _PAIR_COST * pair_count + _RECORD_COST * (result_count + len(query.boost))
    work += _STORED_ROW_COST * stored_count + _POSTED_ROW_COST * posted_count
    scan_count = bool(query.weights) + len(query.filter) * (4 if query.fill else 1) + len(query.max_per)
    work += _estimate_scans(
        bundle, scan_count + 10 * min(len(plan.ranking.unknown_values), MAX_SUGGESTED_VALUES)
    )
    if query.max_per and plan.items_to_rank is None and pair_count < len(bundle.items):
        retrieval_count = query.k // (2 * min(query.max_per.values()))  # if each yields only a few groups
        work += retrieval_count * (_RETRIEVAL_COST + _PAIR_COST * pair_count + _estimate_scans(bundle, 1))
    if query.rank_by == "pareto":
        work += _PARETO_COST * pair_count
    if query.explain:
        history_length = stored_count + posted_count
        ablation_cost = _RETRIEVAL_COST + _STORED_ROW_COST * history_length + 3 * _PAIR_COST * result_count
        work += min(history_length, MAX_ABLATED_ITEMS) * ablation_cost
    return work


def estimate_predict(bundle: Bundle, request: PredictRequest) -> float:
    """Return the work of `request` on `bundle`."""
    user_indices = bundle.users.get_indices(list({pair.user for pair in request.pairs}))
    stored_count = bundle.history.get_lengths(user_indices).sum()
    return (_POSTED_ROW_COST + _RECORD_COST) * len(request.pairs) + _STORED_ROW_COST * stored_count


def estimate_similar(bundle: Bundle, request: SimilarQuery) -> float:
    """Return the work of `request` on `bundle`. Comparing users may scan every interaction."""
    if request.item is None:
        return _RECORD_COST * request.k + 4 * _SCAN_COST * len(bundle.history.item)
    return _RECORD_COST * request.k + _estimate_scans(bundle, 20 + 10 * len(request.filter))


def estimate_search(bundle: Bundle, request: SearchRequest) -> float:
    """Return the work of `request` on `bundle`."""
    entry_count = len(bundle.users if request.among == "users" else bundle.items)
    return _RECORD_COST * request.k + 25 * _SCAN_COST * entry_count * max(len(request.q.split()), 1)


def _estimate_scans(bundle: Bundle, scan_count: int) -> float:
    return scan_count * _SCAN_COST * len(bundle.items)
