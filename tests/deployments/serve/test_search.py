"""The search and lookup handlers, on a model in this process."""

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from deployments.serve.schemas import LookupRequest, SearchRequest
from deployments.serve.search import handle_lookup, handle_search
from engine import Recommender, read_reviews, update
from engine.core.errors import UnknownIdError
from engine.inference.text import fold_text
from tests.planted import train_quickly

# `views` is the number of users who viewed the item. The last item is dropped.
ITEMS = pd.DataFrame(
    [
        ("a", "Opera Cedar Inn", "Zürich", "pool|bar", 9),
        ("b", "Inn at the Opera", "ZURICH", "bar", 7),
        ("c", "Opera Inn", "Washington, DC", None, 2),
        ("d", "El Rincón", "Rome", "spa", 7),
        ("inn", None, None, "bar", 1),
        ("gone", "Opera Inn Two", "Oslo", "gym", 8),
    ],
    columns=["item", "name", "city", "has", "views"],
)


@pytest.fixture(scope="module")
def small_model(tmp_path_factory):
    views = pd.DataFrame(
        [(f"u{index}", row.item) for row in ITEMS.itertuples() for index in range(row.views)],
        columns=["user", "item"],
    )
    directory = tmp_path_factory.mktemp("search")
    train_quickly(read_reviews(events=views, items=ITEMS.drop(columns="views")), "popular", out=directory)
    update(directory, drop_items="gone", forget_users="u8", force=True)
    return Recommender.load(directory)


def search_items(model, text, **options):
    return [record["item"] for record in handle_search(model, SearchRequest(q=text, **options))["items"]]


@pytest.mark.parametrize(
    ("text", "expected"),
    [("opera  INN", "c a b"), ("Rincon", "d"), ("RINCÓN", "d"), ("inn", "inn a b c"), ("opera rincon", "")],
)
def test_words_match_in_any_order_with_an_exact_id_or_name_first(small_model, text, expected):
    assert search_items(small_model, text) == expected.split()


@given(text=st.text("aeinoÓ pr.*", max_size=5), k=st.integers(1, 6))
def test_match_count_is_independent_of_k(small_model, text, k):
    live_items = ITEMS[:-1].fillna("")
    expected = {
        row.item
        for row in live_items.itertuples()
        if all(word in fold_text(f"{row.item} {row.name}") for word in fold_text(text).split())
    }
    response = handle_search(small_model, SearchRequest(q=text, k=k))
    assert response["matches"] == len(expected) and set(search_items(small_model, text)) == expected
    assert search_items(small_model, text, k=k) == search_items(small_model, text)[:k]


def test_column_values_and_tags_are_returned_with_counts(small_model):
    def search_values(column, text=""):
        response = handle_search(small_model, SearchRequest(q=text, among="values", column=column))
        return [(record["value"], record["items"]) for record in response["values"]]

    assert search_values("city") == [("Zürich", 2), ("Washington, DC", 1), ("Rome", 1)]
    assert search_values("city", "zur") == [("Zürich", 2)]
    assert search_values("has") == [("bar", 3), ("pool", 1), ("spa", 1)]
    with pytest.raises(UnknownIdError, match=r"no text column 'town'.*'city'"):
        search_values("town")


def test_lookup_omits_unknown_dropped_and_forgotten_ids(small_model):
    response = handle_lookup(
        small_model, LookupRequest(items=["d", "gone", "x", "a", "b"], users=["u8", "u0", "unknown"])
    )
    assert [(record["item"], record["popularity_rank"]) for record in response["items"]] == [
        ("d", 3),
        ("a", 1),
        ("b", 3),
    ]
    assert response["users"] == [{"user": "u0", "reviews": 0, "events": 6}]
    assert handle_lookup(small_model, LookupRequest()) == {"items": [], "users": []}
