"""Distributed training of the default retriever, including its folds and its network."""

import pandas as pd
import pytest

from benchmarks.common import compute_next_item_metrics
from benchmarks.synthetic import generate_sequences
from engine import read_reviews
from tests.planted import train_quickly


@pytest.mark.slow
@pytest.mark.usefixtures("cluster")
def test_two_workers_agree_and_match_the_quality_of_one():
    table = generate_sequences(300, 300, 20)
    train_rows, test_rows = table[table.time < 19], table[table.time == 19]
    reviews = read_reviews(train_rows, items=pd.DataFrame({"item": range(300), "shelf": list("abc") * 100}))
    settings = {"ease_block": 100, "least_gain": 0, "folds": 2, "held_out": 0.2}
    single, distributed = (
        train_quickly(reviews, "signals", settings, **options) for options in ({}, {"workers": 2})
    )
    first, second = distributed.describe()["training"]["workers"]
    assert first["shared_weights"] == second["shared_weights"]
    single_ndcg, distributed_ndcg = (
        compute_next_item_metrics(model.recommend(model.users), test_rows)["ndcg"]
        for model in (single, distributed)
    )
    assert distributed_ndcg > 0.85 * single_ndcg > 0.08
