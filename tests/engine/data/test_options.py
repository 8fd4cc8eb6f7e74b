"""The signatures of `read_reviews` and `inspect`."""

from inspect import signature
from typing import get_type_hints

import pandas as pd
import pytest

from engine import InputError, inspect, read_reviews
from engine.data.options import ReadOptionArguments, ReadOptions
from tests.planted import generate_planted_reviews, train_quickly

REVIEWS = pd.DataFrame({"user": ["a", "b", "c"], "item": "x", "overall": [4, 2, 3], "food": [5, 1, -1]})


def test_the_signature_the_typed_dict_and_the_validator_have_the_same_options():
    types = get_type_hints(read_reviews)
    for name in ("source", "events", "items", "users", "return"):
        del types[name]
    assert types == get_type_hints(ReadOptionArguments)
    assert types.keys() == ReadOptions.model_fields.keys()
    assert read_reviews(REVIEWS).layout.options == ReadOptions()


@pytest.mark.parametrize("function", [read_reviews, inspect])
def test_the_docstring_names_every_parameter(function):
    names = {*signature(function).parameters, *ReadOptions.model_fields}
    assert [name for name in names if name not in function.__doc__] == []


@pytest.mark.parametrize("function", [read_reviews, inspect])
def test_a_misspelt_option_is_an_error_that_suggests_the_name(function):
    with pytest.raises(TypeError, match=r"'usercol'.*'user_col'"):
        function(REVIEWS, usercol="user")


def test_inspect_takes_the_options_of_read_reviews_unless_the_reviews_are_open():
    arguments = {"missing": -1, "items": pd.DataFrame({"item": ["x"], "price": [5]})}
    assert inspect(REVIEWS, **arguments) == inspect(read_reviews(REVIEWS, **arguments)) != inspect(REVIEWS)
    with pytest.raises(InputError, match="already opened"):
        inspect(read_reviews(REVIEWS), missing=-1)


def test_the_repr_of_reviews_shows_the_source_and_the_columns():
    expected = "Reviews('the table', user='user', item='item', overall='overall', criteria=['food'])"
    assert repr(read_reviews(REVIEWS)) == expected


@pytest.mark.parametrize("is_opened", [False, True])
def test_train_takes_item_and_user_tables(is_opened):
    reviews = generate_planted_reviews().train
    items = pd.DataFrame({"item": reviews.item.unique()}).assign(price=lambda table: table.index * 1.5)
    users = pd.DataFrame({"user": ["not yet active", "u0"], "age": [30, 40]})
    model = train_quickly(
        read_reviews(reviews) if is_opened else reviews, "popular", items=items, users=users
    )
    assert model.recommend(filter={"price": {"<": 1}}).item.tolist() == [items.item[0]]
    assert "not yet active" in model.users
