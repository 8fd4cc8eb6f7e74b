"""Id normalization, and the amounts and codes in item tables."""

from dataclasses import replace
from decimal import Decimal
from uuid import UUID

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine import InputError, Recommender, inspect, read_reviews, update
from engine.data.forgotten import ForgottenUsers
from engine.data.readers.amounts import to_amounts
from engine.data.vocabulary import Vocabulary
from tests.engine.data.test_reading import CLEAN, load_interactions
from tests.planted import train_quickly

ID = UUID("7c9e6679-7425-40de-944b-e07fc1f90ae7")


def make_reviews(users):
    return pa.table({"user": users, "item": ["x"] * len(users), "overall": [3] * len(users)})


@pytest.mark.parametrize(
    ("users", "expected"),
    [
        (["10399.0", "10399", "100.000000000", "\\N"], ["100", "10399"]),
        (["1.1", "1.10", "007.0", "007", "v1.0"], ["007", "007.0", "1.1", "1.10", "v1.0"]),
        (pa.array([Decimal(100), Decimal(0), None], pa.decimal128(38, 9)), ["0", "100"]),
        (pa.array([10399, None], pa.float32()), ["10399"]),
        (pa.array([ID.bytes, None], pa.binary(16)), [str(ID)]),
        (pa.array([ID.bytes], pa.uuid()), [str(ID)]),
        (pa.array([b"ana"]), ["ana"]),
    ],
)
def test_ids_are_normalized(users, expected):
    assert load_interactions(make_reviews(users))[0].users.names.tolist() == expected


@pytest.mark.parametrize(
    "users",
    [[2.0**53], pa.array([2**24], pa.float32()), ["1.23457E+18"], ["1234567890123456768.0"]],
)
def test_a_float_id_that_has_lost_digits_is_refused(users):
    with pytest.raises(InputError, match=r"row 1: 'user'.*last digits"):
        load_interactions(make_reviews(users))


@pytest.mark.parametrize("user", [ID, ID.bytes, np.float32(7), Decimal("7.00"), "7.0"])
def test_queries_accept_every_id_type_that_train_accepts(user):
    model = train_quickly(
        pd.DataFrame({"user": [user, "bo"], "item": ["x", "y"], "overall": [3, 4]}), retriever="popular"
    )
    assert (
        model.recommend(user).user_status.tolist()
        == model.predict(user, "y").user_status.tolist()
        == ["known"]
    )
    with pytest.raises(InputError, match="last digits"):
        model.predict(2.0**60, "y")


def test_updates_and_removals_normalize_ids(tmp_path):
    train_quickly(
        pd.DataFrame({"user": [1, 2, 3], "item": [7, 8, 9], "overall": 3}), retriever="popular", out=tmp_path
    )
    update(tmp_path, reviews=pd.DataFrame({"user": ["1.0", "2.00"], "item": "9.0", "overall": 3}))
    update(tmp_path, forget_users=["1", "2.0"], drop_items="8.0")
    model = Recommender.load(tmp_path)
    assert (model.users, model.items, model.recommend("3").item.tolist()) == (["3"], ["7", "8", "9"], ["7"])


def test_unnormalized_ids_of_an_older_bundle_still_match_and_can_be_forgotten():
    old_vocabulary = Vocabulary(pa.array(["1.0", "2.5"]))
    assert old_vocabulary.get_indices(["1", "1.0", "2"]).tolist() == [0, 0, -1]
    assert old_vocabulary.extend(pa.array(["1", "3"])).names.tolist() == ["1.0", "2.5", "3"]
    reviews = replace(
        read_reviews(make_reviews(["1.0", "2.0"])), forgotten=ForgottenUsers().add_users({"1.0": 0})
    )
    assert reviews.clean()[0]["forgotten"].to_pylist() == [True, False]


@pytest.fixture
def read_item_columns(write_file):
    def read(text, **options):
        table = read_reviews(write_file(CLEAN), items=write_file(text, "items"), **options).items
        return {"": table.ids.to_pylist()} | table.columns.to_pydict()

    return read


@pytest.mark.parametrize(
    ("separator", "values", "expected"),
    [
        (",", ["$120", '"$1,250.50"', "$9"], [120, 1250.5, 9]),
        (",", ["120", '"1,250"'], [120, 1250]),
        (",", ["1.250", "45.123"], [1.25, 45.123]),
        (";", ["120,5", "1.250"], [120.5, 1250]),
        (";", ["1 250,50 €", "9 €"], [1250.5, 9]),
        ("\t", ["1,250", "2.5"], [1250, 2.5]),
        (",", ["$5", "€5"], None),
        (",", ["111111111", "222222222", "33333333X"], None),
        (";", ["1", "2", "1,2,3"], None),
    ],
)
def test_amounts_are_numbers_and_codes_are_text(read_item_columns, separator, values, expected):
    rows = "".join(f"i{n}{separator}{value}\n" for n, value in enumerate(values))
    assert read_item_columns(f"item{separator}value\n{rows}")["value"] == (expected or values)


@given(st.lists(st.integers(0, 10**9), min_size=1), st.sampled_from([",.", ".,", " ,", "'."]))
def test_any_price_with_cents_is_read_in_any_style(cents, marks):
    texts = [f"${n / 100:,.2f}".translate(str.maketrans(",.", marks)) for n in cents]
    numbers, is_invalid, is_ambiguous = to_amounts(pa.array(texts), None, True)
    assert numbers.tolist() == [n / 100 for n in cents] and not (is_invalid | is_ambiguous).any()


def test_an_ambiguous_decimal_mark_requires_the_option(read_item_columns, write_file):
    with pytest.raises(InputError, match=r"'1\.250'.*--decimal"):
        read_item_columns(text := "item;price\na;1.250\nb;89\n")
    assert [read_item_columns(text, decimal=mark)["price"][0] for mark in ".,"] == [1.25, 1250]
    frame = pd.DataFrame({"item": ["a", "b"], "price": ["1.250 €", "89 €"], "km": [1.125, 2]})
    table = read_reviews(write_file(CLEAN), items=frame, decimal=",").items.columns
    assert table.to_pydict() == {"price": [1250, 89], "km": [1.125, 2]}
    plays = write_file("user\titem\tplays\na\tx\t1,250\n")
    with pytest.raises(InputError, match="--decimal"):
        load_interactions(plays)
    assert load_interactions(plays, decimal=".")[1].count.tolist() == [1250]


def test_a_totals_row_is_excluded(read_item_columns, caplog):
    assert (
        read_item_columns("item,name,price\na,Inn,$5\nTotal,,$5\n")[""] == ["a"] and "'Total'" in caplog.text
    )
    assert read_item_columns("item,name,price\na,Inn,5\nTotal,Petrol,5\n")[""] == ["a", "Total"]


def test_item_tables_of_public_sets(read_item_columns, write_file):
    recbole = "item_id:token\tmovie_title:token_seq\tclass:token_seq\na\tToy Story\tAnimation Comedy\n"
    assert read_item_columns(recbole) == {
        "": ["a"],
        "movie_title": ["Toy Story"],
        "class": ["Animation|Comedy"],
    }
    movielens = (
        "1|Café (1995)|01-Jan-1995||http://x/M?Caf%E9|0|1\n2|Up (2009)|01-Jan-2009||http://x/M?Up|1|0\n"
    )
    assert read_item_columns(movielens.encode("latin1"))["2"] == ["Café (1995)", "Up (2009)"]
    amazon = '{"parent_asin": "a", "price": null, "details": {"Brand": "Z"}, "categories": ["A", "B"]}\n' * 2
    assert read_item_columns(amazon) == {
        "": ["a"],
        "price": [None],
        "details.Brand": ["Z"],
        "categories": ["A|B"],
    }
    inspection = inspect(
        read_reviews(write_file(CLEAN), items=write_file("item,price\na,$5\nb,$9\n", "items.csv"))
    )
    assert inspection.columns[-1] == {
        "column": "price",
        "role": "item table: numbers",
        "missing": 0,
        "scale": "5 to 9",
    }
