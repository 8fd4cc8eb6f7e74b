"""Scoring one trained model on a test set."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from engine.core.arrays import Array, encode_pairs
from engine.data.clean import get_rating_column
from engine.data.encode import encode_block, to_unsorted_interactions
from engine.data.feedback import FeedbackRules
from engine.data.schema import Schema
from engine.data.vocabulary import Vocabulary
from engine.evaluation import metrics
from engine.evaluation.glossary import RANKING_METRICS
from engine.evaluation.relevance import RankingProtocol
from engine.inference.inputs import Pairs
from engine.inference.output import CRITERION_PREFIX, PROBABILITY_PREFIX
from engine.inference.predict import predict_ratings
from engine.inference.query import Query
from engine.inference.recommender import Recommender
from engine.models.levels import find_nearest_levels


@dataclass(frozen=True)
class TestSet:
    table: pa.Table  # clean rows
    criteria: tuple[str, ...]  # the names of the columns `r1`, `r2`, ...
    schema: Schema
    users: Vocabulary  # gives a user the same index under every model, for paired tests


@dataclass
class Scores:
    """One model's metrics on one test set.

    Attributes:
        values, counts: by metric, its value and its sample size in reviews or users.
        terms: by metric, (N,) user indices and the (N,) terms of its mean, for paired tests.
        calibration: from `metrics.compute_calibration_bins`, if the model predicts distributions.
        derived_columns: by (role, name) of a column computed from the interactions, whether it was excluded.
    """

    values: dict[str, float] = field(default_factory=dict)
    counts: dict[str, int] = field(default_factory=dict)
    terms: dict[str, tuple[Array, Array]] = field(default_factory=dict)
    calibration: Array | None = None
    derived_columns: dict[tuple[str, str], bool] = field(default_factory=dict)

    def add(self, count: int | np.integer, values: Mapping[str, float]) -> None:
        """Record `values`, by metric, which share the sample size `count`."""
        self.values |= values
        self.counts |= dict.fromkeys(values, int(count))


def score_model(model: Recommender, test: TestSet, protocol: RankingProtocol) -> Scores:
    """Return every metric of `model` that is defined on `test`, with relevance as `protocol` defines it."""
    scores = Scores()
    if test.table["kind"].null_count and model.bundle.capabilities["ratings"]:
        _score_ratings(scores, model, test, protocol)
    if protocol.k:
        _score_rankings(scores, model, test, protocol)
    return scores


def _score_ratings(scores: Scores, model: Recommender, test: TestSet, protocol: RankingProtocol) -> None:
    bundle, reviews = model.bundle, test.table.filter(test.table["kind"].is_null())
    pairs = Pairs(
        reviews["user"].combine_chunks(), reviews["item"].combine_chunks(), reviews["time"].to_numpy()
    )
    columns = predict_ratings(bundle, pairs, bundle.model.has_distributions)
    actual, overall, stars = get_rating_column(reviews, 0), columns["overall"], columns["stars"]
    users = test.users.encode(reviews["user"])
    users = np.where(users < 0, -1 - reviews["order"].to_numpy(), users)  # each anonymous review is one user
    is_known = np.asarray(pc.equal(columns["user_status"], "known"))
    for suffix, rows in (("", slice(None)), ("_new", ~is_known), ("_returning", is_known)):
        errors = {
            "rmse" + suffix: metrics.compute_rmse(actual[rows], overall[rows]),
            "mae" + suffix: metrics.compute_mae(actual[rows], overall[rows]),
            "mae_stars" + suffix: metrics.compute_mae(actual[rows], stars[rows]),
        }
        scores.add(len(actual[rows]), errors)
    for index, name in enumerate(test.criteria, 1):
        if (predicted := columns.get(CRITERION_PREFIX + name)) is not None:
            ratings = get_rating_column(reviews, index)
            rmse, mae = metrics.compute_rmse(ratings, predicted), metrics.compute_mae(ratings, predicted)
            scores.add(np.isfinite(ratings - predicted).sum(), {f"rmse.{name}": rmse, f"mae.{name}": mae})
    scores.add(_count_comparable_reviews(users, actual), {"fcp": metrics.compute_fcp(users, actual, overall)})
    for beta in (1, 2):
        f_score = metrics.compute_f_score(actual >= protocol.liked, stars >= protocol.liked, beta)
        scores.add(len(actual), {f"f{beta}": f_score})
    losses = {"rmse": (actual - overall) ** 2, "mae": abs(actual - overall), "mae_stars": abs(actual - stars)}
    scores.terms |= {name: (users, terms) for name, terms in losses.items()}
    if bundle.model.has_distributions:
        probabilities = np.column_stack(
            [columns[name] for name in columns if name.startswith(PROBABILITY_PREFIX)]
        )
        levels = find_nearest_levels(bundle.schema.scales[0], actual)
        scores.calibration = metrics.compute_calibration_bins(levels, probabilities)
        ece = metrics.compute_calibration_error(scores.calibration)
        scores.add(len(actual), {"log_loss": metrics.compute_log_loss(levels, probabilities), "ece": ece})


def _count_comparable_reviews(users: Array, ratings: Array) -> int:
    """Return the sample size of `fcp`: the number of reviews by users whose ratings are not all equal."""
    _, first_rows, user_indices = np.unique(users, return_index=True, return_inverse=True)
    has_unequal_ratings = np.bincount(user_indices, ratings != ratings[first_rows][user_indices]) > 0
    return int(has_unequal_ratings[user_indices].sum())


def _score_rankings(scores: Scores, model: Recommender, test: TestSet, protocol: RankingProtocol) -> None:
    """Rank the whole catalogue. A user's training items and rejected items are never relevant."""
    bundle, row_users = model.bundle, test.users.encode(test.table["user"])
    relevance = protocol.find_relevant(test.table, test.schema)
    selected = (row_users >= 0) & np.any(list(relevance.values()), axis=0)
    users, user_indices = np.unique(row_users[selected], return_inverse=True)
    if not len(users):
        return
    bundle_users = bundle.users.encode(test.users.ids.take(users))
    distinct_users, inverse = np.unique(bundle_users, return_inverse=True)  # cold-start users are all -1
    top_items = model.recommend_item_indices(distinct_users, Query(k=protocol.k))
    recommended_keys = encode_pairs(np.arange(len(users))[:, None], top_items[inverse])
    history = bundle.history.select_users(bundle_users)
    preferences = bundle.feedback.select_preferences(history)
    rejections = history.select_rows(bundle.feedback.find_rejections(history))
    items = bundle.items.extend(test.table["item"])
    test_items = items.encode(test.table["item"])[selected]
    test_keys = encode_pairs(user_indices, test_items)
    is_rejected = np.isin(encode_pairs(row_users[selected], test_items), _find_rejected_pairs(test, items))
    training_keys = [encode_pairs(rows.user_index, rows.item) for rows in (preferences, rejections)]
    excluded_keys = np.concatenate([*training_keys, test_keys[is_rejected]])
    for suffix, is_relevant in relevance.items():
        relevant_keys = np.setdiff1d(test_keys[is_relevant[selected]], excluded_keys)
        relevant_counts = np.bincount(relevant_keys >> 32, minlength=len(users))
        per_user = metrics.compute_ranking_metrics(np.isin(recommended_keys, relevant_keys), relevant_counts)
        per_user["ndcg_returning"] = np.where(preferences.lengths > 0, per_user["ndcg"], np.nan)
        for name, terms in per_user.items():
            if name + suffix in RANKING_METRICS:
                scores.add(np.isfinite(terms).sum(), {name + suffix: metrics.compute_mean(terms)})
                scores.terms[name + suffix] = users, terms
    scores.add(
        len(top_items), metrics.compute_exposure_metrics(top_items, test_items, bundle.preferences_per_item)
    )


def _find_rejected_pairs(test: TestSet, items: Vocabulary) -> Array:
    """Return the keys of the pairs of `test.users` and `items` that the test rows leave rejected."""
    schema, feedback = test.schema, FeedbackRules.from_schema(test.schema)
    if min(schema.kind_weights) >= 0:
        return np.zeros(0, np.int64)
    encoded = encode_block(test.table, test.users, items, schema.kinds, range(len(schema.scales[:1])))
    rows = feedback.mark_withdrawn(*to_unsorted_interactions(encoded, range(len(test.users))).deduplicate())
    return encode_pairs(rows.user, rows.item)[feedback.find_rejections(rows)]
