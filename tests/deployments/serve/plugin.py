"""The one module of a package that adds a rating model and a retriever. The tests install it."""

from dataclasses import dataclass

import numpy as np

from engine.core.arrays import Array
from engine.core.parameters import Parameters, stored_array
from engine.models.base import CriteriaPrediction, Model
from engine.retrieval.base import Retriever
from engine.training.closed_form import ClosedFormTrainer


@dataclass(frozen=True)
class AverageParameters(Parameters):
    z_score: Array = stored_array("z")


class Average(Model[AverageParameters]):
    """Predicts the mean rating for every pair."""

    name = "average"
    parameters_type = AverageParameters

    @classmethod
    def create_trainer(cls, settings, context):
        return ClosedFormTrainer(AverageParameters, lambda _: AverageParameters(np.zeros(1, np.float32)))

    def compute_user_profiles(self, users):
        return None

    def predict_pairs(self, profiles, user_indices, items):
        return CriteriaPrediction(
            np.empty((len(items), 0)), np.tile(self.parameters.z_score, (len(items), 1))
        )


@dataclass(frozen=True)
class LastFirstParameters(Parameters):
    item_weights: Array = stored_array("item.weight")


class LastFirst(Retriever[LastFirstParameters]):
    """Prefers the items that come last in the catalogue."""

    name = "last-first"
    parameters_type = LastFirstParameters

    @classmethod
    def create_trainer(cls, settings, context):
        parameters = LastFirstParameters(np.arange(1.0, context.shape.item_count + 1))
        return ClosedFormTrainer(LastFirstParameters, lambda _: parameters)

    def score_all_items(self, users):
        weights = self.parameters.item_weights
        return np.tile(weights / weights.sum(), (len(users), 1))
