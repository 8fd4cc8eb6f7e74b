"""Event kinds from flags, quantities and unusual columns; ids that are absent or must be guessed."""

import unicodedata

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from engine import InputError, inspect, read_reviews
from engine.core.errors import OptionsNeededError
from engine.data.schema import Schema
from engine.inference.inputs import read_events
from tests.engine.data.test_times import make_events


def read_kinds(source, **options):
    return pa.concat_tables(read_reviews(source, **options).clean())["kind"].to_pylist()


@pytest.mark.parametrize(
    "name", ["clicked", "click", "is_click", "Purchased", "converted", "label", "interaction"]
)
@pytest.mark.parametrize("values", [[0, 1], [False, True], ["no", "Yes"], ["f", "t"], [-1, 1], [None, 1.0]])
def test_a_row_whose_flag_is_zero_is_an_impression(name, values):
    assert read_kinds(make_events(**{name: values})) == ["impression", "event"]


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"clicked": [0, 1, 1], "purchased": [0, 0, 1]}, ["impression", "event", "event"]),
        ({"is_click": [1, 1, 0], "is_hate": [0, 1, 0]}, ["event", "dislike", "impression"]),
        ({"is_canceled": [0, 1]}, ["event", "cancel"]),
        (
            {"event": ["impression", "impression", "dislike", "purchase"], "clicked": [0, 1, 0, 0]},
            ["impression", "event", "dislike", "purchase"],
        ),
        ({"rating": [5, None, None], "clicked": [0, 0, 1]}, [None, "impression", "event"]),
        ({"event": ["view", "view"], "purchased": [0, 1]}, ["view", "view"]),
        ({"event": ["view", "view"], "clicked": [0, 1]}, ["impression", "view"]),
        ({"click": [0, 1, 3]}, ["impression", "event", "event"]),
        ({"quantity": [*"222", "(1)", "1-", "\N{MINUS SIGN}1"]}, ["event"] * 3 + ["return"] * 3),
        ({"plays": [5, 2], "liked": [0, 1]}, ["event", "event"]),
        ({"verified_purchase": [0, 1], "is_mobile": [0, 1]}, ["event", "event"]),
        ({"FeedbackType": ["read", "star"]}, ["read", "star"]),
        ({"type": ["clicks", "orders"]}, ["clicks", "orders"]),
        ({"type": ["vue", "achat"]}, ["vue", "achat"]),
        ({"what": ["View", "Purchase"]}, ["view", "purchase"]),
        ({"rating": [5, None], "type": ["review", "dislike"]}, [None, "dislike"]),
        ({"type": ["TV", "Movie", "TV"], "item": ["a", "b", "a"]}, ["event"] * 3),
        ({"device": ["phone", "desktop"]}, ["event"] * 2),
        ({"event": [unicodedata.normalize(form, "Réservé") for form in ("NFC", "NFD")]}, ["réservé"] * 2),
    ],
)
def test_kinds_are_read_from_flags_and_from_columns_of_any_name(columns, expected):
    assert read_kinds(make_events(**columns)) == expected


@pytest.mark.parametrize("value", ["#REF!", "inf", "about 1"])
def test_an_unreadable_flag_is_refused(value):
    with pytest.raises(InputError, match=r"row 3: 'clicked' is .*not 0 or 1"):
        read_kinds(make_events(clicked=["0", "1", value]))


def test_an_empty_event_column_option_turns_flags_off():
    assert read_kinds(make_events(clicked=[0, 1]), event_col="") == ["event", "event"]


def test_a_negative_quantity_is_a_return():
    inspection = inspect(make_events(Quantity=[6, -2, -1]))
    assert (inspection.counts["events: event"], inspection.counts["events: return"]) == (6, 3)


def test_a_querys_events_are_read_as_the_training_events_are():
    events = make_events(quantity=[2, -1, 1], purchased=[1, 1, 0])
    assert read_events(events, Schema("user", "item", None, None, (), ())) == [
        {"item": "i0", "kind": None, "count": 2},
        {"item": "i1", "kind": "return", "count": 1},
        {"item": "i2", "kind": "impression", "count": 1},
    ]


@pytest.mark.parametrize(
    ("counts", "is_refused"),
    [
        ({0: 60, 2: 35, 3: 25, 4: 40, 5: 40}, True),
        ({0: 30, 2: 10, 3: 25, 4: 80, 5: 90}, True),
        ({0: 90, 50: 20, 60: 25, 70: 40, 80: 30, 90: 30, 100: 9}, True),
        ({0: 30, 1: 30, 2: 35, 3: 25, 4: 40, 5: 40}, False),
        ({0: 50, 2: 35, 4: 25, 6: 40, 8: 40, 10: 40}, False),
        ({0: 2, 2: 9, 3: 25, 4: 40, 5: 40}, False),
    ],
)
def test_common_zeros_below_an_unused_level_are_refused(counts, is_refused):
    problems = inspect(make_events(rating=np.repeat(list(counts), list(counts.values())))).problems
    assert ["--missing=0" in problem for problem in problems] == [True] * is_refused


def test_events_with_no_user_are_counted_and_another_id_is_suggested():
    events = make_events(anonymous_id=["a", "b", "c"], session_id="s").assign(user=["ana", None, None])
    inspection = inspect(events)
    assert inspection.counts["anonymous events"] == 2
    (warning,) = inspection.warnings
    assert warning.startswith("2 of 3 events have no user") and "--user-col anonymous_id" in warning


@pytest.mark.parametrize("row_ids", [{"Review ID": [0, 1, 2] * 2}, {"uuid": range(100, 106)}])
def test_a_column_that_identifies_rows_is_never_suggested(row_ids):
    table = pd.DataFrame(
        {**row_ids, "Rating": 4, "Shopper": list("abc") * 2, "Company Domain": "shop.example"}
    )
    with pytest.raises(OptionsNeededError) as error:
        read_reviews(table)
    assert error.value.options == {"user_col": "Shopper", "item_col": "Company Domain"}
    with pytest.raises(InputError, match="Give --item-col"):
        read_reviews(pd.DataFrame({**row_ids, "user": "ana"}))
