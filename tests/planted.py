"""Reviews with a known answer, and quick training on them."""

from dataclasses import dataclass
from functools import cache

import numpy as np
import pandas as pd

from engine import train
from engine.core.arrays import add_prefix
from engine.models.registry import MODELS
from engine.retrieval.registry import RETRIEVERS

CRITERIA = ["food", "service"]
MODEL_CLASSES = {**MODELS, **RETRIEVERS}  # every name that `--model` takes


@dataclass(frozen=True)
class PlantedSplit:
    train: pd.DataFrame
    test: pd.DataFrame


@cache
def generate_planted_reviews(user_count=240, item_count=40, seed=0):
    """Even users mostly choose even items, and odd users odd ones. Items rise in quality with their number,
    in food more than in service, and users differ in strictness."""
    rng = np.random.default_rng(seed)
    user, item = np.divmod(np.arange(user_count * item_count), item_count)
    is_observed = rng.random(len(user)) < np.where(user % 2 == item % 2, 0.6, 0.03)
    user, item = user[is_observed], item[is_observed]
    quality, user_bias = 2 * item / item_count - 1, rng.normal(0, 0.5, user_count)[user]
    food = 3 + 1.6 * quality + user_bias + rng.normal(0, 0.3, len(user))
    service = (
        3 + 0.6 * quality + np.where(item % 4 < 2, 0.7, -0.7) + user_bias + rng.normal(0, 0.3, len(user))
    )
    ratings = {"overall": 0.7 * food + 0.3 * service, "food": food, "service": service}
    frame = pd.DataFrame({"user": [f"u{index}" for index in user], "item": [f"i{index}" for index in item]})
    frame = frame.assign(**{name: values.round().clip(1, 5) for name, values in ratings.items()})
    is_test = rng.random(len(frame)) < 0.15
    return PlantedSplit(frame[~is_test].reset_index(drop=True), frame[is_test].reset_index(drop=True))


@cache
def generate_planted_events(user_count=240, item_count=40):
    """The same pairs with no ratings, in a random order of time. Each is a view, and a tenth are bought."""
    rng = np.random.default_rng(1)
    views = generate_planted_reviews(user_count, item_count).train[["user", "item"]].assign(event="view")
    views = views.assign(timestamp=1.7e9 + 60 * rng.permutation(len(views)))
    purchases = views[rng.random(len(views)) < 0.1]
    return pd.concat(
        [views, purchases.assign(event="purchase", timestamp=purchases.timestamp + 30)], ignore_index=True
    )


def train_quickly(reviews, name="bias", settings=None, short=True, **options):
    """Train with no progress output and, where quality is not the point, for two epochs at most."""
    epochs = {"epochs": min(2, MODEL_CLASSES[name].Settings().epochs)} if short else {}
    return train(reviews, name, epochs | (settings or {}), progress=False, **options)


def has_same_weights(first, second):
    first_arrays, second_arrays = (
        add_prefix("model", model.bundle.model.stored_arrays)
        | add_prefix("retriever", model.bundle.retriever.stored_arrays)
        for model in (first, second)
    )
    return first_arrays.keys() == second_arrays.keys() and all(
        np.array_equal(first_arrays[name], second_arrays[name]) for name in first_arrays
    )


def compute_test_rmse(model, test):
    return float(np.sqrt(((model.predict(test).overall - test.overall.to_numpy()) ** 2).mean()))
