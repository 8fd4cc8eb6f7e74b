"""Tables with no ratings, with some, and beside a table of reviews."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine import InputError, inspect, read_reviews
from tests.engine.data.test_reading import load_interactions
from tests.planted import generate_planted_events, generate_planted_reviews, train_quickly


def read_interactions(source=None, **options):
    """User, item, kind and count; for a review, its overall rating in place of the last two."""
    encoding, rows = load_interactions(source, **options)
    users, kinds = [*encoding.users.names, None], [None, *encoding.schema.kinds]
    return [
        (users[user], encoding.items.names[item], *((kinds[kind], count) if kind else values[:1]))
        for user, item, kind, count, values in zip(
            rows.user, rows.item, rows.kind, rows.count, rows.values, strict=True
        )
    ]


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("user,item\na,x\na,x\n,x\n", {}, [(None, "x", "event", 1), ("a", "x", "event", 2)]),
        ("1\t7\t1500000000\n1\t7\t1500000001\n", {}, [("1", "7", "event", 1)] * 2),
        ("1,7\n2,7\n", {}, [("1", "7", "event", 1), ("2", "7", "event", 1)]),
        (
            "timestamp,visitorid,event,itemid,transactionid\n1500000000123,a,View,x,\n1500000000124,a,cart,x,77\n",
            {},
            [("a", "x", "cart", 1), ("a", "x", "view", 1)],
        ),
        (
            "user,item,plays,price\na,x,300000,3\nb,x,0,4\nc,x,,5\n",
            {},
            [("a", "x", "event", 3e5), ("c", "x", "event", 1)],
        ),
        ("user,item,rating\na,x,197\n", {"count_col": "rating"}, [("a", "x", "event", 197)]),
        (
            "user,item,did,grade\na,x,buy,3\nb,x,,4\n",
            {"event_col": "did", "overall_col": ""},
            [("a", "x", "buy", 1), ("b", "x", "event", 1)],
        ),
        ("user,item,overall,action\na,x,4,rate\na,x,,book\n", {}, [("a", "x", 4), ("a", "x", "book", 1)]),
        ("user,item,overall\na,x,\n", {}, [("a", "x", "event", 1)]),
    ],
)
def test_unrated_rows_are_events_with_their_kinds_and_counts(tmp_path, text, options, expected):
    (tmp_path / "rows.csv").write_text(text)
    assert read_interactions(tmp_path / "rows.csv", **options) == expected


def test_a_table_of_events_has_its_own_columns_and_never_replaces_a_review():
    reviews = pd.DataFrame({"who": ["a"], "hotel": "x", "rating": 4, "action": 2, "date": "2020-01-01"})
    events = pd.DataFrame({"user_id": ["a", "b"], "item_id": "x", "rating": 1, "did": "view", "time": 1.7e9})
    actual = read_interactions(reviews, events=events, user_col="who", event_col="did")
    assert actual == [("a", "x", 4), ("a", "x", "view", 1), ("b", "x", "view", 1)]
    assert load_interactions(reviews, events=events, user_col="who")[0].schema.criteria == ("action",)


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"grade": [3, 5]}, {}, "'grade' may hold ratings.*--overall-col ''"),
        ({"food": [3, 5], "view": [1, 2]}, {}, "'food', 'view' may hold ratings"),
        ({"count": [1, -2]}, {}, "row 2: 'count' is '-2', not a count"),
        ({}, {"event_col": "kind"}, "no column 'kind'"),
        ({"food": [3, 5]}, {"criteria": "food", "overall_col": ""}, "Criteria need an overall rating"),
    ],
)
def test_ambiguous_or_invalid_events_raise_an_error_that_names_the_cause(columns, options, message):
    with pytest.raises(InputError, match=message):
        load_interactions(pd.DataFrame({"user": ["a", "b"], "item": "x", **columns}), **options)


def test_a_free_text_column_is_refused_as_kinds():
    events = pd.DataFrame({"user": "a", "item": "x", "action": [f"went to page {n}" for n in range(65)]})
    with pytest.raises(InputError, match=r"more than 64 kinds.*--event-col ''"):
        load_interactions(events)
    assert read_interactions(events, event_col="") == [("a", "x", "event", 65)]


@given(
    st.lists(
        st.tuples(
            st.sampled_from(["a", "b", ""]),
            st.sampled_from("xy"),
            st.sampled_from([1, 5, None]),
            st.sampled_from(["view", "buy"]),
            st.sampled_from([1, 2, None]),
        ),
        min_size=1,
    )
)
def test_no_event_is_lost_and_the_latest_review_is_kept(rows):
    frame = pd.DataFrame(rows, columns=["user", "item", "overall", "event", "timestamp"])
    actual, events = read_interactions(frame), frame[frame.overall.isna()]
    totals = pd.DataFrame(
        [row for row in actual if len(row) == 4], columns=["user", "item", "event", "n"]
    ).fillna("")
    assert (
        totals.groupby(["user", "item", "event"]).n.sum().to_dict()
        == events.groupby(["user", "item", "event"]).size().to_dict()
    )
    reviews = frame[frame.overall.notna() & (frame.user != "")].sort_values(
        "timestamp", kind="stable", na_position="first"
    )
    assert {row[:2]: row[2] for row in actual if len(row) == 3 and row[0]} == reviews.groupby(
        ["user", "item"]
    ).overall.last().to_dict()


def test_inspect_counts_events_by_kind():
    events = generate_planted_events()
    inspection = inspect(generate_planted_reviews().test, events=events)
    assert inspection.counts["reviews"] == len(generate_planted_reviews().test)
    assert {
        name: inspection.counts[f"events: {name}"] for name in ("view", "purchase")
    } == events.event.value_counts().to_dict()
    assert {"column": "event", "role": "event kind"} in inspection.columns
    assert list(inspect(events=events).counts) == ["users", "items", "events: view", "events: purchase"]


@pytest.mark.parametrize("name", ["hybrid", "two-step", "bias"])
def test_events_improve_recommendations_and_change_no_rating(name):
    reviews = generate_planted_reviews().train.groupby("user").sample(1, random_state=1)
    assert reviews.item.nunique() == 40
    without_events, with_events = (
        train_quickly(reviews, name),
        train_quickly(read_reviews(reviews, events=generate_planted_events()), name),
    )
    np.testing.assert_allclose(
        with_events.predict(generate_planted_reviews().test).overall,
        without_events.predict(generate_planted_reviews().test).overall,
        atol=1e-6,
    )

    def compute_preferred_share(model):
        recommendations = model.recommend(model.users, k=3)
        return (
            recommendations.user.str[1:].astype(int) % 2 == recommendations.item.str[1:].astype(int) % 2
        ).mean()

    assert compute_preferred_share(with_events) > compute_preferred_share(without_events) + 0.2


def test_a_rating_model_on_unrated_rows_is_its_retriever_alone():
    model = train_quickly(generate_planted_events(60, 20), "hybrid")
    description = model.describe()
    assert (description["model"], description["scale"], description["has"]["ratings"]) == (
        "signals",
        None,
        False,
    )
    assert model.predict("u1", "i1").overall.isna().all()
    for query, message in (
        ({"ratings": [{"item": "i1", "overall": 5}]}, "as `events`"),
        ({"rank_by": "rating"}, "predicts no ratings"),
    ):
        with pytest.raises(InputError, match=message):
            model.recommend(**query)
    unknown_kind = model.recommend(events=[{"item": "i1", "kind": "click"}], k=3)
    assert len(unknown_kind) == 3 and "i1" not in set(unknown_kind.item)


def test_a_querys_events_come_in_any_form_and_change_no_rating(trained, caplog):
    model, viewed = trained("hybrid"), ["i1", "i3", "i5"]
    expected = model.recommend("u2", events=viewed)
    table = pd.DataFrame(
        {"item": viewed[::-1], "event": "view", "date": ["2024-01-03", "2024-01-02", "2024-01-01"]}
    )
    for events in (table, [{"item": item, "kind": "view"} for item in viewed], [*viewed, "absent"]):
        assert model.recommend("u2", events=events).equals(expected)
    assert "'absent'" in caplog.text and not expected.item.equals(model.recommend("u2").item)
    np.testing.assert_allclose(expected.overall, model.predict(expected).overall, atol=2e-6)
