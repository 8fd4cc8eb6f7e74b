"""Whether recommendations are plausible, and how cold-start items fare."""

from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.common import (
    compute_next_item_metrics,
    evaluate_variants,
    load_dataset,
    print_results,
    split_train_test,
)
from engine import read_reviews, train


def check_hotels(data_directory: Path) -> None:
    """Print the means of several checks over every fourth hotel with a city, in `data_directory`."""
    hotels = data_directory / "tripadvisor_hotels.csv"
    train_rows, _ = split_train_test(load_dataset(data_directory, "dated_hotels"))
    model = train(read_reviews(train_rows, items=hotels), progress=False)
    city, rows = pd.read_csv(hotels, dtype={"item": str}).set_index("item").city.dropna(), []
    for hotel in city.index[::4]:
        after_1, after_5 = (
            model.recommend(ratings=[{"item": hotel, "overall": rating}], explain=True) for rating in (1, 5)
        )
        rows.append(
            {
                "overlap after a 1 and a 5": after_1.item.isin(after_5.item).sum(),
                "explanations that cite a 1": after_1.because.map(len).gt(0).mean(),
                "similar items in its city": (city.reindex(model.similar(hotel).item) == city[hotel]).mean(),
            }
        )
    recommendations = model.recommend(model.users)
    top_item_share = recommendations.item.value_counts().iloc[0] / recommendations.user.nunique()
    print_results("Hotels", [pd.DataFrame(rows).mean().to_dict() | {"top_item_share": top_item_share}], 2)


def evaluate_cold_start_items(data_directory: Path) -> None:
    """Print ranking metrics for next_beauty in `data_directory`, when a fifth of the items have only tags."""
    table = load_dataset(data_directory, "next_beauty").drop(columns="split")
    items = data_directory / "next_beauty_items.csv.gz"
    reviews = read_reviews(table, items=items)
    rows = evaluate_variants(reviews, {"signals": {}}, ("ndcg", "recall"), split="items", workers=1)
    print_results("--split items: cold-start items, ranked among all items", rows)

    ids = table.item.drop_duplicates()
    new_items = ids[np.random.default_rng(0).random(len(ids)) < 0.2].tolist()
    test_rows = table[table.item.isin(new_items)].drop_duplicates("user")
    reviews, rows = read_reviews(table[~table.item.isin(new_items)], items=items), []
    for name in ("signals", "popular"):
        model = train(reviews, name, progress=False)
        recommendations = model.recommend(test_rows.user.tolist(), only=new_items)
        rows.append({"model": name, **compute_next_item_metrics(recommendations, test_rows)})
    print_results("One cold-start item for each user, ranked among the cold-start items", rows)
