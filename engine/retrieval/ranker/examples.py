"""Training examples for a sampled softmax: the features of each query's targets and of sampled negatives."""

from dataclasses import dataclass, replace

import numpy as np

from engine.core.arrays import Array, encode_pairs, split_range
from engine.core.threads import map_parallel
from engine.retrieval.ranker.features import FeatureSet
from engine.retrieval.ranker.history import weight_histories
from engine.retrieval.ranker.kernel_inputs import MAX_EXTRA_ITEMS, CandidateFeatures
from engine.retrieval.ranker.parameters import RankerParameters
from engine.retrieval.ranker.queries import MAX_TARGETS, Fold, TrainingQueries
from engine.retrieval.ranker.scorer import Scorer
from engine.retrieval.ranker.settings import RankerStream
from engine.training.base import TrainContext

_SHORTLIST_NEGATIVE_COUNT = 64
_RANDOM_NEGATIVE_COUNT = MAX_EXTRA_ITEMS - MAX_TARGETS  # uniform over the catalogue
_OFF_SHORTLIST_WEIGHT = 0.02  # low, since recommendations come from the shortlist
_UNSEEN_ITEM_WEIGHT = 0.1  # an item with no interaction was more likely unavailable than rejected
_MIN_EXAMPLE_WEIGHT = 0.1  # lighter examples are subsampled, and raised to this weight
_QUERY_BATCH_SIZE = 256
_PADDING_LOG_WEIGHT = -60.0


@dataclass(frozen=True)
class Examples:
    """E queries with M items each, over which a softmax estimates the one over the catalogue.

    Attributes:
        features: (E, M, F).
        logit_offsets: (E, M) the logarithm of each item's importance weight.
        labels: (E, M) the target distribution.
        weights: (E,) sample weights.
        history_lengths: (E,).
        context: (E, context features).
        log_scales: (E, G), as in `CandidateFeatures`.
    """

    features: Array
    logit_offsets: Array
    labels: Array
    weights: Array
    history_lengths: Array
    context: Array
    log_scales: Array

    def __len__(self) -> int:
        return len(self.weights)

    @classmethod
    def concatenate(cls, parts: list["Examples"]) -> "Examples":
        """Return the examples of all `parts`. A single part is not copied."""
        if len(parts) == 1:
            return parts[0]
        return cls(*map(np.concatenate, zip(*(vars(part).values() for part in parts), strict=True)))

    def select(self, rows: slice) -> "Examples":
        """Return a view of these `rows`."""
        return Examples(*(column[rows] for column in vars(self).values()))

    def select_features(self, current: FeatureSet, subset: FeatureSet) -> "Examples":
        """Return the examples, which have the `current` features, with only the `subset`."""
        group_indices = [current.groups.index(group) for group in subset.groups]
        features = self.features.take(current.get_indices(subset.names), 2)
        return replace(self, features=features, log_scales=self.log_scales[:, group_indices])


def create_examples(
    queries: TrainingQueries, fold: Fold, parameters: RankerParameters, context: TrainContext
) -> list[Examples]:
    """Sample negatives and compute features.

    Args:
        queries: this worker's.
        fold: the split that they come from.
        parameters: built from its `table_rows`.
        context: gives the seed.

    Returns:
        The examples, in batches.
    """
    scorer = Scorer(parameters)

    def process_batch(rows: slice) -> Examples:
        rng = context.create_worker_rng(RankerStream.NEGATIVES, rows.start)
        return _create_batch(queries.select(rows), fold, scorer, rng)

    return list(map_parallel(process_batch, split_range(len(queries), _QUERY_BATCH_SIZE)))


def _create_batch(queries: TrainingQueries, fold: Fold, scorer: Scorer, rng: np.random.Generator) -> Examples:
    """An example's M items are its targets, its random negatives, and its shortlist negatives."""
    query_count, item_count, targets = len(queries), len(fold.is_unseen), queries.targets
    visible_histories, full_histories = queries.build_histories(fold.histories, rng)
    histories = weight_histories(visible_histories, scorer.parameters.encoding)
    random_negatives = rng.integers(item_count, size=(query_count, _RANDOM_NEGATIVE_COUNT))
    extra_items = np.hstack([targets.clip(min=0), random_negatives])
    candidates = scorer.compute_candidate_features(histories, extra_items)
    is_shortlisted = (extra_items[:, :, None] == candidates.items[:, None, MAX_EXTRA_ITEMS:]).any(2)
    sampled_columns, stratum_sizes = _sample_shortlist(candidates, rng)
    columns = np.hstack([np.tile(np.arange(MAX_EXTRA_ITEMS), (query_count, 1)), sampled_columns])

    target_importance = np.where(is_shortlisted[:, :MAX_TARGETS], 1, _OFF_SHORTLIST_WEIGHT) * (targets >= 0)
    random_importance = (
        ~is_shortlisted[:, MAX_TARGETS:] * _OFF_SHORTLIST_WEIGHT * item_count / _RANDOM_NEGATIVE_COUNT
    )
    negative_importance = np.hstack([random_importance, np.tile(stratum_sizes, (query_count, 1))])
    negatives = np.take_along_axis(candidates.items, columns[:, MAX_TARGETS:], 1)
    history_keys = encode_pairs(full_histories.user_index, full_histories.item)
    is_in_history = np.isin(encode_pairs(np.arange(query_count)[:, None], negatives), history_keys)
    is_target = (negatives[:, :, None] == targets[:, None]).any(2)
    negative_importance *= (negatives >= 0) & ~is_in_history & ~is_target
    negative_importance *= np.where(fold.is_unseen[negatives], _UNSEEN_ITEM_WEIGHT, 1)
    importance = np.hstack([target_importance, negative_importance])
    labels = np.hstack([target_importance * queries.target_weights, np.zeros(negatives.shape)])

    weights = labels.sum(1)
    rows = np.flatnonzero(rng.random(query_count) * _MIN_EXAMPLE_WEIGHT < weights)
    return Examples(
        features=candidates.features[rows[:, None], columns[rows]],
        logit_offsets=np.log(importance[rows] + np.exp(_PADDING_LOG_WEIGHT)).astype(np.float32),
        labels=(labels[rows] / weights[rows, None]).astype(np.float32),
        weights=weights[rows].clip(min=_MIN_EXAMPLE_WEIGHT).astype(np.float32),
        history_lengths=histories.lengths[rows],
        context=histories.context[rows],
        log_scales=candidates.log_scales[rows],
    )


def _sample_shortlist(candidates: CandidateFeatures, rng: np.random.Generator) -> tuple[Array, Array]:
    """Sample each shortlist, stratified by rank. The strata start with one item each, and grow cubically.

    Returns:
        The (U, strata) sampled columns of `candidates`, and the (strata,) sizes.
    """
    sort_keys = np.where(candidates.items < 0, np.inf, -candidates.shortlist_scores)[:, MAX_EXTRA_ITEMS:]
    query_count, length = sort_keys.shape
    stratum_count = min(length, _SHORTLIST_NEGATIVE_COUNT)
    steps = np.arange(stratum_count + 1)
    edges = steps + np.rint((length - stratum_count) * (steps / stratum_count) ** 3).astype(np.int64)
    sizes = np.diff(edges)
    ranks = edges[:-1] + (rng.random((query_count, stratum_count)) * sizes).astype(np.int64)
    return MAX_EXTRA_ITEMS + np.take_along_axis(sort_keys.argsort(1, kind="stable"), ranks, 1), sizes
