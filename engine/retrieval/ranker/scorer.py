"""Scoring: a softmax over each user's shortlist, whose logits are a linear blend plus a small network."""

import threading
from dataclasses import replace

import numpy as np

from engine.core.arrays import Array, argsort_integers, find_top_k
from engine.core.jit import as_readonly_array
from engine.retrieval.base import RetrievalRequest
from engine.retrieval.ranker import kernels
from engine.retrieval.ranker.features import CONTEXT_FEATURES, FeatureSet, Weighting
from engine.retrieval.ranker.history import BLEND_BASIS_SIZE, WeightedHistories, compute_blend_basis
from engine.retrieval.ranker.kernel_inputs import (
    CandidateFeatures,
    Embeddings,
    FeatureLayout,
    Graphs,
    HistoryBatch,
    NetworkWeights,
    Shortlist,
    Tags,
    Workspace,
    stack_weights,
    to_indices,
)
from engine.retrieval.ranker.parameters import Network, RankerParameters
from engine.retrieval.ranker.sparse_table import EMPTY_TABLE

_QUERY_SHORTLIST_FACTOR = 2  # relative to the default shortlist, for a query with its own prior
_UNLIMITED_BUDGET = 2**30
_EMPTY_NETWORK = Network({}, {}, {}, np.zeros(0, np.float32), np.zeros(0, np.float32))


class Scorer:
    """Runs the kernels on one ranker's parameters. It is thread-safe.

    Attributes:
        parameters: the ranker's.
        features: its feature set.
        sparse_tables: the CSR arrays of each sparse table, with a row for every item.
        cold_start_logits: (I,) the logits of a user with no history.
    """

    def __init__(self, parameters: RankerParameters) -> None:
        self.parameters = parameters
        self.features = features = FeatureSet.from_names(parameters.blend.coefficients)
        self._item_count = item_count = len(parameters.statistics.popularity)
        self.sparse_tables = {
            name: (table or EMPTY_TABLE).to_csr_arrays(item_count)
            for name, table in parameters.get_sparse_tables().items()
        }
        budget = _UNLIMITED_BUDGET if parameters.entry_budget is None else int(parameters.entry_budget[0])
        self._graphs = Graphs.from_tables(self.sparse_tables, features, budget)
        self._embeddings = Embeddings.from_parameters(parameters, features)
        self._tags = Tags.from_tables(self.sparse_tables, features)
        self._layout = FeatureLayout.from_parameters(parameters, features)
        self._thread_local = threading.local()

        self._coefficients = stack_weights(parameters.blend.coefficients, features.names, BLEND_BASIS_SIZE)
        constant_weights = self._coefficients[0, : len(features.attributes)]
        self.cold_start_logits = (self._layout.attributes * constant_weights).sum(1)
        network = parameters.network or _EMPTY_NETWORK
        self._network = NetworkWeights.from_network(network, features)
        self._hidden_biases, unit_count = network.hidden_biases, len(network.hidden_biases)
        self._context_weights = stack_weights(network.context_weights, CONTEXT_FEATURES, unit_count).T.copy()

        graph_count = item_count if parameters.shortlist_size is None else int(parameters.shortlist_size[0])
        flat_prior = as_readonly_array(np.zeros(item_count), np.float32)
        fallback_items = self._rank_by_cold_start_score(flat_prior, item_count)
        self._shortlist = Shortlist(
            graph_count, graph_count + 1 + graph_count // 4, fallback_items, flat_prior
        )

    def retrieve_top_k(self, histories: WeightedHistories, request: RetrievalRequest) -> tuple[Array, Array]:
        """Return the result of `Retriever.retrieve` for these `histories` and this `request`."""
        log_prior = as_readonly_array(request.log_prior, np.float32)
        if (
            request.has_default_prior
            and request.exclude_history
            and 2 * request.count <= self._shortlist.graph_count
        ):
            default_only = self._shortlist._replace(size=0, log_prior=log_prior)
            items, probabilities = self._search(histories, default_only, request)
            # The prior may have excluded too much of a default shortlist.
            incomplete = np.flatnonzero(items[:, -1:].min(1, initial=0) < 0)
            if len(incomplete):
                items[incomplete], probabilities[incomplete] = self.retrieve_top_k(
                    histories.select(incomplete), replace(request, has_default_prior=False)
                )
            return items, probabilities
        graph_count = max(_QUERY_SHORTLIST_FACTOR * self._shortlist.graph_count, 2 * request.count)
        size = 2 * graph_count
        fallback_items = self._rank_by_cold_start_score(log_prior, size + histories.lengths.max(initial=0))
        return self._search(histories, Shortlist(graph_count, size, fallback_items, log_prior), request)

    def compute_candidate_features(
        self, histories: WeightedHistories, extra_items: Array
    ) -> CandidateFeatures:
        """Compute the features that training learns from.

        Args:
            histories: U of them.
            extra_items: (U, at most `MAX_EXTRA_ITEMS`), which get features whether shortlisted or not.

        Returns:
            The features of the extra items, and of each shortlist without the history's own items.
        """
        history_count, extra_count = extra_items.shape
        shape = history_count, extra_count + min(self._shortlist.size, self._item_count)
        result = CandidateFeatures(
            items=np.full(shape, -1, np.int64),
            shortlist_scores=np.zeros(shape, np.float32),
            features=np.zeros((*shape, len(self.features.names)), np.float32),
            log_scales=np.zeros((history_count, len(self.features.groups)), np.float32),
        )
        result.items[:, :extra_count] = extra_items
        kernels.compute_candidate_features(
            self._graphs,
            self._embeddings,
            self._tags,
            self._layout,
            self._get_workspace(),
            HistoryBatch.from_histories(histories),
            self._shortlist,
            extra_count,
            result,
        )
        return result

    def _search(
        self, histories: WeightedHistories, shortlist: Shortlist, request: RetrievalRequest
    ) -> tuple[Array, Array]:
        lengths, context = histories.lengths, histories.context
        items = np.full((len(lengths), request.count), -1, np.int64)
        probabilities = np.zeros(items.shape)
        # Not matrix products, whose rounding would depend on the batch size.
        linear_weights = (compute_blend_basis(lengths, context)[:, :, None] * self._coefficients).sum(1)
        hidden_biases = (context[:, :, None] * self._context_weights).sum(1) + self._hidden_biases
        kernels.retrieve_top_k(
            self._graphs,
            self._embeddings,
            self._tags,
            self._layout,
            self._network,
            self._get_workspace(),
            HistoryBatch.from_histories(histories),
            histories.get_weights(Weighting.DISLIKED) > 0,
            linear_weights,
            hidden_biases,
            self._shortlist,
            shortlist,
            request.exclude_history,
            items,
            probabilities,
        )
        return items, probabilities

    def _rank_by_cold_start_score(self, log_prior: Array, count: int) -> Array:
        """Return the `count` allowed items with the highest cold-start logit plus `log_prior`, best first."""
        allowed_items = np.flatnonzero(log_prior > -np.inf)
        scores = (self.cold_start_logits + log_prior).take(allowed_items)
        best = find_top_k(scores, count)
        gaps = (scores.max(initial=-np.inf) - scores[best]).astype(np.float32)
        # The bit patterns of non-negative floats sort as their values do, and integers sort faster.
        return to_indices(allowed_items[best[argsort_integers(gaps.view(np.int32))]])

    def _get_workspace(self) -> Workspace:
        if not hasattr(self._thread_local, "workspace"):
            self._thread_local.workspace = Workspace.allocate(self._layout, self._tags)
        return self._thread_local.workspace
