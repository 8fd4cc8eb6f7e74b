"""Trains the ranker.

Trial tables are built without some held-out interactions. With those as targets, training selects feature
groups and fits the blend and the network. The selected tables are then rebuilt from all rows.
"""

from dataclasses import replace

import numpy as np

from engine.core.arrays import Array
from engine.retrieval.base import RetrievalRequest
from engine.retrieval.ranker.blend import fit_blend, select_feature_groups
from engine.retrieval.ranker.examples import Examples, create_examples
from engine.retrieval.ranker.feature_proposal import (
    create_prior_coefficients,
    fit_history_encoding,
    propose_features,
)
from engine.retrieval.ranker.features import FeatureGroup, FeatureSet, Table, Weighting
from engine.retrieval.ranker.history import weight_histories
from engine.retrieval.ranker.network import fit_network
from engine.retrieval.ranker.parameters import Blend, HistoryEncoding, Network, RankerParameters
from engine.retrieval.ranker.queries import create_queries, split_fold
from engine.retrieval.ranker.recency import right_align_sequences
from engine.retrieval.ranker.scorer import Scorer
from engine.retrieval.ranker.settings import RankerSettings, RankerStream
from engine.retrieval.ranker.tables import build_tables
from engine.training.base import TrainContext

_MIN_SELECTION_EXAMPLES = 250  # with fewer, every group that has a prior weight is kept
_MIN_FOLD_EXAMPLES = 500  # a smaller fold is not repeated
_MIN_TOTAL_GAIN = 4.0  # in log-likelihood; an uninformative group gains about 3 by overfitting
_FINE_GAIN_DIVISOR = 3  # next to the fine embeddings, a group adds that much less to the relative latency
_TAG_SHORTLIST_WEIGHT = 0.3  # low, since many items have the same tags
_TRIAL_SHORTLIST_SIZE = 300
_SHORTLIST_SIZES = (64, 80, 96, 128, 160, 192, 256, 384, 512)
_REFERENCE_SHORTLIST_SIZE = 1024
_MAX_EXHAUSTIVE_ITEMS = 256  # a catalogue up to this size is scored in full
_SHORTLIST_SAMPLE_USERS = 500


def fit_ranker(settings: RankerSettings, context: TrainContext) -> RankerParameters:
    """Return the parameters, the same on every worker, trained with these `settings` on `context.rows`."""
    rows = replace(context.rows, values=context.rows.values[:, :1])  # so that folds copy no criteria
    aligned_context = replace(context, rows=right_align_sequences(rows, context.communicator))
    encoding = fit_history_encoding(aligned_context)
    blend, network = _fit_scoring_model(encoding, settings, aligned_context)
    parameters = build_tables(aligned_context.rows, encoding, blend, settings, aligned_context)
    return _tune_shortlist_size(replace(parameters, network=network), settings, context)


def _fit_scoring_model(
    encoding: HistoryEncoding, settings: RankerSettings, context: TrainContext
) -> tuple[Blend, Network | None]:
    proposed = propose_features(encoding, settings, context)
    examples = _collect_examples(proposed, encoding, settings, context)
    selected, coefficients = _select_features(examples, proposed, settings, context)
    examples = examples.select_features(proposed, selected)
    prior = create_prior_coefficients(selected)
    coefficients = fit_blend(examples, prior, coefficients, context.communicator).coefficients
    return _create_blend(selected, coefficients), fit_network(
        examples, coefficients, selected, settings, context
    )


def _collect_examples(
    features: FeatureSet, encoding: HistoryEncoding, settings: RankerSettings, context: TrainContext
) -> Examples:
    """Use one fold, or more while examples are scarce. In ordered data, each fold precedes the last one."""
    prior_blend = _create_blend(features, create_prior_coefficients(features))
    batches: list[Examples] = []
    for _ in range(settings.folds):
        fold = split_fold(encoding.is_ordered, settings.held_out, context)
        trial = build_tables(fold.table_rows, encoding, prior_blend, settings, context)
        trial = replace(trial, shortlist_size=np.array([_TRIAL_SHORTLIST_SIZE]))
        batches += create_examples(
            create_queries(fold, trial, settings.examples, context), fold, trial, context
        )
        if not _MIN_FOLD_EXAMPLES <= context.communicator.sum(sum(map(len, batches))) < settings.examples / 3:
            break
        seed = int(context.create_shared_rng(RankerStream.FOLD_SEED).integers(2**31))
        context = replace(context, rows=fold.remaining_rows if fold.is_ordered else context.rows, seed=seed)
    return Examples.concatenate(batches)


def _select_features(
    examples: Examples, proposed: FeatureSet, settings: RankerSettings, context: TrainContext
) -> tuple[FeatureSet, Array]:
    """Return the selected features, and their (4, F) coefficients in a blend of all `proposed` ones."""
    prior, is_warm = create_prior_coefficients(proposed), examples.history_lengths > 0
    fit = fit_blend(examples, prior, prior, context.communicator)
    warm_count, warm_weight = context.communicator.sum([is_warm.sum(), examples.weights[is_warm].sum()])
    # Some graph must generate candidates, and tags are all that is known of a new item.
    required = {FeatureGroup(Table.EASE, Weighting.ALL), FeatureGroup(Table.TAGS, Weighting.ALL)}
    required |= {group for group in proposed.groups if group.table == Table.TAG_HOLDERS}
    if warm_count < _MIN_SELECTION_EXAMPLES:
        required |= {
            group for group in proposed.groups if prior[:, proposed.get_indices(group.feature_names)].any()
        }
    min_gain = settings.least_gain
    if settings.compute_fine_rank(context.shape.item_count):
        min_gain /= _FINE_GAIN_DIVISOR
    groups = select_feature_groups(fit, proposed, max(min_gain * warm_weight, _MIN_TOTAL_GAIN), required)
    selected = replace(proposed, groups=groups)
    return selected, fit.coefficients[:, proposed.get_indices(selected.names)]


def _create_blend(features: FeatureSet, coefficients: Array) -> Blend:
    shortlist_weights = {}
    for group in features.graph_groups:
        weight = _TAG_SHORTLIST_WEIGHT if group.table == Table.TAG_HOLDERS else 1
        shortlist_weights[group.name] = np.array(
            [0 if group.weighting == Weighting.DISLIKED else weight], np.float32
        )
    return Blend(
        dict(zip(features.names, coefficients.T.astype(np.float32, "C"), strict=True)), shortlist_weights
    )


def _tune_shortlist_size(
    parameters: RankerParameters, settings: RankerSettings, context: TrainContext
) -> RankerParameters:
    """Return the `parameters` with the smallest shortlist size that reaches `shortlist_recall`."""
    item_count, communicator, histories = (
        context.shape.item_count,
        context.communicator,
        context.rows.to_histories(),
    )
    if item_count <= _MAX_EXHAUSTIVE_ITEMS:
        return parameters
    users = context.create_worker_rng(RankerStream.SHORTLIST_USERS).permutation(
        np.flatnonzero(histories.lengths)
    )
    users = users[: _SHORTLIST_SAMPLE_USERS // communicator.size + 1]
    sample = weight_histories(histories.select_users(users), parameters.encoding)
    request = RetrievalRequest(10, np.zeros(item_count, np.float32), has_default_prior=True)

    def set_size(size: int) -> RankerParameters:
        return replace(parameters, shortlist_size=np.array([size], np.int32))

    reference_items, _ = Scorer(set_size(_REFERENCE_SHORTLIST_SIZE)).retrieve_top_k(sample, request)
    for size in _SHORTLIST_SIZES:
        items, _ = Scorer(set_size(size)).retrieve_top_k(sample, request)
        is_hit = (reference_items[:, :, None] == items[:, None]).any(2)
        hit_count, total_count = communicator.sum([is_hit.sum(), is_hit.size])
        if hit_count >= settings.shortlist_recall * total_count:
            break
    return set_size(size)
