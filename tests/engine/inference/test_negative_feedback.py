"""Negative events never raise an item, and neutral events change nothing."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pandas.testing import assert_frame_equal

from engine import InputError, Recommender, evaluate, read_reviews, update
from engine.retrieval.registry import RETRIEVERS
from tests.planted import generate_planted_events, generate_planted_reviews, train_quickly

LATEST_TIME = 1.8e9  # later than every planted event
ITEMS = pd.DataFrame({"item": [f"i{n}" for n in range(40)], "city": ["Rome", "Oslo"] * 20})


def create_events(users, item, kind, timestamp=LATEST_TIME):
    return pd.DataFrame({"user": users, "item": item, "event": kind, "timestamp": timestamp})


@cache
def train_on_planted_events(retriever):
    return train_quickly(read_reviews(generate_planted_events(), items=ITEMS), retriever)


def get_items(model, user=None, k=100, **query):
    return model.recommend(user, k, **query).item.tolist()


@pytest.mark.parametrize("retriever", RETRIEVERS)
@pytest.mark.parametrize("through_update", [False, True])
def test_rejections_lower_an_item_for_everyone(retriever, through_update, tmp_path):
    before = train_on_planted_events(retriever)
    item = get_items(before)[20]
    rejections = create_events([f"visitor{n}" for n in range(400)], item, "not_interested")
    if through_update:
        before.save(tmp_path)
        update(tmp_path, events=rejections)
        after = Recommender.load(tmp_path)
    else:
        after = train_quickly(
            read_reviews(pd.concat([generate_planted_events(), rejections]), items=ITEMS), retriever
        )
    assert get_items(after)[-1] == item
    for user in ("u0", "u1"):
        scores = [model.rank(user, [item]).score[0] for model in (before, after)]
        assert scores[1] < scores[0] / 2


@pytest.mark.parametrize("retriever", RETRIEVERS)
def test_impressions_change_nothing(retriever, tmp_path):
    before = train_on_planted_events(retriever)
    expected = before.recommend(["u0", "u1"])
    impressions = create_events(
        ["u0", "u1"] * 2500, expected.item[0], "impression", LATEST_TIME + np.arange(5000)
    )
    retrained = train_quickly(
        read_reviews(pd.concat([generate_planted_events(), impressions]), items=ITEMS), retriever
    )
    assert_frame_equal(retrained.recommend(["u0", "u1"]), expected)
    before.save(tmp_path)
    update(tmp_path, events=impressions)
    after = Recommender.load(tmp_path)
    assert_frame_equal(after.recommend(["u0", "u1"]), expected)
    with_query_events = after.recommend(
        ["u0", "u1"], events=[{"item": expected.item[0], "kind": "impression"}]
    )
    assert_frame_equal(with_query_events[["item", "score"]], expected[["item", "score"]])
    assert get_items(after, events=[expected.item[0]]) == get_items(before, events=[expected.item[0]])


@pytest.mark.parametrize(
    "query",
    [
        {},
        {"include_rated": True},
        {"boost": {"i2": 1000}},
        {"only": ["i2", "i4", "i6"], "include_rated": True},
        {"filter": {"city": "Rome"}, "fill": True, "include_rated": True},
        {"max_per": {"city": 20}},
    ],
    ids=str,
)
@pytest.mark.parametrize("k", [3, 100])
def test_a_rejected_item_is_never_recommended_or_cited(query, k):
    model = train_on_planted_events("signals")
    events = ["i2", "i8", {"item": "i2", "kind": "dismiss"}, {"item": "i4", "kind": "Hide"}]
    result = model.recommend(k=k, events=events, explain=True, **query)
    eligible_count = len(query.get("only", ITEMS)) - 2 - (not query.get("include_rated"))
    assert len(result) == min(k, eligible_count)
    assert not {"i2", "i4"} & {*result.item, *result.because.sum()}


def test_rejections_alone_give_the_cold_start_recommendations_without_those_items():
    model = train_on_planted_events("signals")
    expected = get_items(model)
    result = model.recommend(
        events=[{"item": item, "kind": "dislike"} for item in expected[:3]], explain=True
    )
    assert result.item.tolist() == expected[3:13]
    assert result.because.sum() == []


def test_rank_returns_a_rejected_item_last():
    model = train_on_planted_events("signals")
    best, *others = get_items(model, "u0", 3)
    result = model.rank("u0", [best, *others, "unknown"], events=[{"item": best, "kind": "skip"}])
    assert (len(result), result.item.iloc[-1], result.score.iloc[-1]) == (4, best, 0)


def test_a_batch_with_rejections_equals_single_calls():
    before, users = train_on_planted_events("signals"), ["u0", "u1", "u2", "u3"]
    best = [get_items(before, user, 1)[0] for user in users[::2]]
    model = train_quickly(
        pd.concat([generate_planted_events(), create_events(users[::2], best, "dismiss")]), "signals"
    )
    batch = model.recommend(users, 5, include_rated=True)
    singles = pd.concat([model.recommend(user, 5, include_rated=True) for user in users], ignore_index=True)
    assert_frame_equal(batch, singles)
    assert len(batch) == 20
    assert not set(zip(users[::2], best, strict=True)) & set(zip(batch.user, batch.item, strict=True))


@given(
    kinds=st.lists(st.sampled_from(["view", "dismiss", "impression", "booking"]), min_size=1, max_size=6),
    boundaries=st.lists(st.integers(0, 6), min_size=3, max_size=3).map(sorted),
    is_dated=st.booleans(),
)
def test_the_last_signed_event_decides(kinds, boundaries, is_dated, tmp_path_factory):
    """One pair's events are divided between training, two updates and a query."""
    bundle = tmp_path_factory.mktemp("bundle")
    events = create_events("ana", "i0", kinds, LATEST_TIME + np.arange(len(kinds)) if is_dated else np.nan)
    trained, first, second, queried = (events.iloc[rows] for rows in np.split(events.index, boundaries))
    train_quickly(pd.concat([create_events("bo", ["i0", "i1"], "view"), trained]), "popular", out=bundle)
    for index, rows in enumerate((first, second)):
        update(bundle, events=pd.concat([create_events([f"u{index}"], "i1", "view", np.nan), rows]))
    query = {"include_rated": True, "events": [{"item": "i0", "kind": kind} for kind in queried.event]}
    is_rejected = [kind for kind in kinds if kind != "impression"][-1:] == ["dismiss"]
    assert ("i0" not in get_items(Recommender.load(bundle), "ana", **query)) == is_rejected


def test_times_outrank_row_order_and_a_rejection_wins_a_tie():
    rows = [("a", "dismiss", 2), ("a", "view", 1), ("b", "view", 2), ("b", "dismiss", 1)]
    rows += [("c", "dismiss", 1), ("c", "view", 1)]
    items, kinds, times = zip(*rows, strict=True)
    model = train_quickly(create_events("ana", items, kinds, LATEST_TIME + np.array(times)), "popular")
    assert get_items(model, "ana", include_rated=True) == ["b"]


def test_only_a_new_positive_review_withdraws_a_rejection(tmp_path):
    train_quickly(generate_planted_reviews().train, out=tmp_path)

    def is_recommended_after(**rows):
        update(tmp_path, **rows)
        return "i3" in get_items(Recommender.load(tmp_path), "ana", include_rated=True)

    def create_review(overall):
        return pd.DataFrame({"user": ["ana"], "item": "i3", "overall": overall})

    assert is_recommended_after(reviews=create_review(5))
    assert not is_recommended_after(events=create_events(["ana"], "i3", "refund", np.nan))
    assert not is_recommended_after(reviews=create_review(5))
    assert not is_recommended_after(reviews=create_review(1))
    assert is_recommended_after(reviews=create_review(4))


def test_event_weights_override_the_names(tmp_path):
    events = pd.concat([generate_planted_events(), create_events("ana", ["i0", "i2"], ["meh", "return"])])
    train_quickly(events, "popular", out=tmp_path, event_weights={"Meh": -2, "return": 1, "later": -1})
    update(tmp_path, events=create_events(["ana"], "i4", "later"))
    items = get_items(Recommender.load(tmp_path), "ana", include_rated=True)
    assert set(ITEMS.item) - set(items) == {"i0", "i4"}
    with pytest.raises(InputError, match="keeps its criteria, scales, event weights"):
        update(tmp_path, events=events, event_weights={"meh": 1})


def test_a_weight_below_1_trains():
    model = train_quickly(generate_planted_events(), "signals", event_weights={"view": 0.01})
    assert np.isfinite(model.recommend("u0").score).all()


def test_data_with_no_positive_interaction_is_refused():
    with pytest.raises(InputError, match=r"no positive interaction.*--event-weight"):
        train_quickly(create_events(["ana", "bo"], "i0", ["dislike", "impression"]), "signals")


def test_an_update_never_makes_a_kind_invalid(tmp_path):
    train_quickly(generate_planted_reviews().train, out=tmp_path)
    events = [{"item": "i1", "kind": "preview"}, {"item": "i3", "kind": "dismiss"}]
    before = get_items(Recommender.load(tmp_path), events=events)
    update(tmp_path, events=create_events(["ana"], "i0", "view"))
    after = get_items(Recommender.load(tmp_path), events=events)
    assert set(before) == set(after) == set(ITEMS.item) - {"i1", "i3"}


def test_evaluate_counts_no_rejected_item_or_impression_as_relevant():
    events = generate_planted_events().assign(split="train")
    unseen = get_items(train_on_planted_events("popular"), "u0")
    relevant = create_events(["u0"], unseen[0], "view")
    others = create_events(
        "u0",
        unseen[-4:] + unseen[-1:],
        ["dislike", "impression", "skip", "view", "hide"],
        LATEST_TIME + np.arange(5),
    )
    shown_before = create_events(["u0"], unseen[0], "impression", 1e9).assign(split="train")
    table = pd.concat([events, shown_before, pd.concat([relevant, others]).assign(split="test")])
    results = evaluate(table, "popular", fold_col="split").results["popular"]
    assert results["ndcg"]["mean"] == results["recall"]["mean"] == 1
    with pytest.raises(InputError, match="'dislike' is neutral or negative"):
        evaluate(table, "popular", fold_col="split", event="dislike")
