"""The `signals` retriever. It has no per-user parameters, so a new history needs no training."""

from dataclasses import replace
from functools import cached_property
from typing import ClassVar

import numpy as np
import pyarrow as pa

from engine.core.arrays import Array
from engine.data.interactions import Histories
from engine.data.user_batches import HistoryChange, UserBatch
from engine.retrieval.base import RetrievalRequest, Retriever
from engine.retrieval.ranker import relations
from engine.retrieval.ranker.attributes import count_interactions
from engine.retrieval.ranker.content import build_item_content
from engine.retrieval.ranker.history import weight_histories
from engine.retrieval.ranker.parameters import RankerParameters
from engine.retrieval.ranker.scorer import Scorer
from engine.retrieval.ranker.settings import RankerSettings
from engine.training.base import TrainContext, Trainer, create_log_range
from engine.training.closed_form import ClosedFormTrainer


class SignalRanker(Retriever[RankerParameters]):
    name = "signals"
    Settings = RankerSettings
    parameters_type = RankerParameters
    search_space: ClassVar = {
        "neighbours": create_log_range(30, 400),
        "rank": create_log_range(16, 256),
        "ease_ridge": create_log_range(2, 50),
    }
    has_fold_in = True

    @classmethod
    def create_trainer(cls, settings: RankerSettings, context: TrainContext) -> Trainer:
        """See `Trainable.create_trainer`."""
        from engine.retrieval.ranker.training import fit_ranker  # imports torch, which serving must not

        return ClosedFormTrainer(RankerParameters, lambda _: fit_ranker(settings, context))

    def retrieve(self, users: UserBatch, request: RetrievalRequest) -> tuple[Array, Array]:
        """See `Retriever.retrieve`."""
        return self._scorer.retrieve_top_k(weight_histories(users.history, self.parameters.encoding), request)

    def compute_attributions(self, history: Histories, items: Array) -> Array:
        """See `Retriever.compute_attributions`."""
        weighted_history = weight_histories(history, self.parameters.encoding)
        return relations.attribute_scores(self._scorer, weighted_history, items)

    def score_substitutes(self, item: int, count: int, allowed: Array) -> Array:
        """See `Retriever.score_substitutes`."""
        return relations.score_substitutes(self._scorer, item, count, allowed)

    def apply_history_change(self, change: HistoryChange) -> RankerParameters:
        """See `Trainable.apply_history_change`. Only the popularity counts change."""
        encoding, statistics = self.parameters.encoding, self.parameters.statistics
        before, after = (
            count_interactions(history, encoding, statistics.counts, self.shape.item_count)
            for history in (change.before, change.after)
        )
        counts = {
            name: (count + (after[name] - before[name])).clip(min=0).astype(np.float32)
            for name, count in statistics.counts.items()
        }
        return replace(self.parameters, statistics=replace(statistics, counts=counts))

    def apply_item_table(self, table: pa.Table) -> RankerParameters:
        """See `Retriever.apply_item_table`. A ranker that was trained without an item table ignores it."""
        parameters = self.parameters
        if parameters.content is None:
            return parameters
        content = build_item_content(
            table,
            parameters.content.numeric_scales,
            parameters.statistics.popularity,
            self.settings.neighbours,
        )
        return replace(parameters, content=content)

    @cached_property
    def _scorer(self) -> Scorer:
        return Scorer(self.parameters)
