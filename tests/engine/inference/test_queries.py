from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine import InputError, Recommender
from engine.core.arrays import find_top_k
from engine.inference.ordering import sort_by_pareto_front
from engine.inference.output import build_recommendation_columns
from engine.inference.payloads import PAIRS_PER_BATCH
from engine.inference.query import Query, RankQuery
from engine.workflows.batch_recommendations import recommend_on_ray, recommend_user_range
from tests.planted import MODEL_CLASSES, generate_planted_reviews


def test_candidate_retrieval_keeps_the_exhaustive_top_ten(model):
    users = model.users[:300]
    exhaustive = model.recommend(users, min={"overall": 1})[["user", "item"]]
    assert len(exhaustive.merge(model.recommend(users))) >= 0.99 * len(exhaustive)


def test_a_short_last_batch_is_concatenated_with_the_full_ones(model):
    users_per_batch = 1 + PAIRS_PER_BATCH // model.criteria_stage.plan_query(Query()).candidate_count
    users = model.users[: users_per_batch + 1]
    assert model.recommend(users).item[-10:].tolist() == model.recommend(users[-1]).item.tolist()


def test_rank_by_rating_orders_the_whole_catalogue(model):
    predictions = model.predict("new", model.items)
    assert (
        model.recommend("new", rank_by="rating").overall.tolist() == predictions.overall.nlargest(10).tolist()
    )


def test_lower_bounds_hold_and_lose_no_eligible_item(model):
    predictions = model.predict("new", model.items)
    eligible = predictions.item[(predictions["criteria.value"] >= 4.1) & (predictions.overall >= 3.9)]
    assert 0 < len(eligible) < 100
    assert set(model.recommend("new", k=100, min={"Value": 4.1, "overall": 3.9}).item) == set(eligible)


def test_raising_a_weight_raises_that_criterion(model):
    means = [
        model.recommend(model.users[:50], weights={"value": w})["criteria.value"].mean() for w in (0, 1, 2, 5)
    ]
    assert means == sorted(set(means))
    assert model.recommend("new", weights={"value": 1}).equals(model.recommend("new"))


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 4), st.integers(0, 2)), max_size=25))
def test_pareto_fronts_match_their_definition(points):
    remaining, expected = list(range(len(points))), []
    while remaining:
        front = [
            a
            for a in remaining
            if not any(
                points[b] != points[a] and min(np.subtract(points[b], points[a])) >= 0 for b in remaining
            )
        ]
        expected, remaining = expected + front, [a for a in remaining if a not in front]
    assert sort_by_pareto_front(np.array(points).reshape(-1, 3), len(points)).tolist() == expected


@given(st.lists(st.integers(0, 5)), st.integers(1, 9))
def test_top_breaks_ties_by_position(scores, count):
    assert find_top_k(np.array(scores), count).tolist() == sorted(
        np.argsort(-np.array(scores), kind="stable")[:count]
    )


def test_query_ratings_personalise_recommendations_and_replace_older_ones(trained):
    model = trained("bias")
    ratings = [{"item": f"i{n}", "overall": 1, "criteria": {"food": 1}} for n in (21, 23, 25, 27)]
    result = model.recommend(ratings=ratings, k=5)
    assert set(result.user_status) == {"folded-in"}
    assert all(int(item[1:]) % 2 and item not in ("i21", "i23", "i25", "i27") for item in result.item)
    assert (result.overall < model.predict("new", result.item).overall).all()
    stored_ratings = generate_planted_reviews().train.query("user == 'u3'")
    np.testing.assert_allclose(
        model.recommend("u3", ratings=stored_ratings).overall, model.recommend("u3").overall, atol=1e-5
    )


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ({"k": 0}, "k: "),
        ({"k": "ten"}, "k: "),
        ({"k": None}, "k: "),
        ({"weights": {"view": 2}}, "no criterion 'view'.*'cleanliness'"),
        ({"weights": {"value": float("nan")}}, "weights.value"),
        ({"filter": {"town": "Rome"}}, "filter: .*no column 'town'.*'city'"),
        ({"filter": {"city": {"<": 3}}}, "holds text"),
        ({"filter": {"price": "low"}}, "holds numbers"),
        ({"rank_by": "luck"}, "rank_by"),
        ({"ratings": [{"item": "h0001", "overall": 11}]}, "outside the scale 1 to 5"),
    ],
)
def test_an_invalid_query_names_its_cause(model, query, message):
    with pytest.raises(InputError, match=message):
        model.recommend("new", **query)


def test_predict_takes_pairs_in_any_form(model):
    expected = model.predict([("u00002", "h0001"), ("u00002", "h0000")])
    assert expected.item.tolist() == ["h0001", "h0000"]
    assert model.predict("u00002", ["h0001", "h0000"]).equals(expected)
    assert model.predict(expected).equals(expected)
    assert model.predict([]).empty and model.recommend([]).empty


def test_near_misses_follow_the_matches_and_name_the_filter_they_fail(model, catalogue):
    filters = {"city": "Rome", "price": {"<=": catalogue.price[catalogue.city == "Rome"].nsmallest(3).max()}}
    strict, filled = model.recommend(filter=filters), model.recommend(filter=filters, fill=True)
    assert (len(strict), len(filled)) == (3, 10)
    assert filled.item[:3].tolist() == strict.item.tolist()
    for row in filled.join(catalogue, on="item").itertuples():
        assert row.misses == ["city"] * (row.city != "Rome") + ["price"] * bool(
            row.price > filters["price"]["<="]
        )
    assert filled.item[3] == catalogue.price[catalogue.city == "Rome"].nsmallest(4).index[-1]


@pytest.mark.parametrize("name", ["hybrid", "two-step", "implicit-mf"])
def test_removing_a_cited_item_from_the_history_lowers_the_score(trained, name):
    model, history = (
        trained(name),
        generate_planted_reviews().train.query("user == 'u4' and overall >= 3")[:6],
    )
    result = model.recommend(ratings=history, k=5, explain=True)
    is_raised = result.item.str[1:].astype(int) % 2 == 0  # u4 interacts with the even items
    assert is_raised.sum() >= 3 and result.because.map(len).gt(0).tolist() == is_raised.tolist()
    for row in result.itertuples():
        for cited in row.because:
            assert model.recommend(ratings=history[history.item != cited], only=row.item).score[0] < row.score
    cited_items = model.recommend("u4", explain=True).because.explode().dropna()
    assert len(cited_items) and set(cited_items) <= set(
        generate_planted_reviews().train.query("user == 'u4'").item
    )


def test_lifts_and_lowers_name_an_items_strong_and_weak_criteria(trained):
    result = trained("hybrid").recommend(only=["i27", "i12"], explain=True).set_index("item")
    assert (result.lifts["i27"], result.lowers["i27"]) == (["food"], ["service"])
    assert (result.lifts["i12"], result.lowers["i12"], result.because["i12"]) == (["service"], ["food"], [])


@pytest.mark.parametrize("name", ["hybrid", "bias"])
@pytest.mark.parametrize("rating", [1, 5])
def test_lifts_and_lowers_compare_with_the_same_users_other_predictions(trained, name, rating):
    model, criteria = trained(name), ["food", "service"]
    ratings = [
        {"item": f"i{n}", "overall": rating, "criteria": dict.fromkeys(criteria, rating)}
        for n in range(16, 24)
    ]
    ranked = model.rank(None, model.items, ratings=ratings, explain=True)
    for criterion, std in zip(criteria, model.bundle.model.shape.rating_stds[1:], strict=True):
        predicted = ranked[f"criteria.{criterion}"]
        deviation = (predicted - predicted.mean()) / std
        for column, signed_deviation in (("lifts", deviation), ("lowers", -deviation)):
            is_named = np.array([criterion in names for names in ranked[column]])
            assert is_named.any() and (signed_deviation[is_named] > 0.05).all()
            assert is_named[signed_deviation > 0.15].all()


@pytest.mark.parametrize("name", MODEL_CLASSES)
def test_similar_items_and_users(trained, name):
    model, reviews = trained(name), generate_planted_reviews().train
    items, users = model.similar("i30", k=4), model.similar(user="u4", k=8)
    assert "i30" not in set(items.item) and "u4" not in set(users.user)
    assert items.score.is_monotonic_decreasing and (len(items), len(users)) == (4, 8)
    item_numbers, mean_ratings = items.item.str[1:].astype(int), reviews.groupby("user").overall.mean()
    if name in ("hybrid", "matchbox", "mf"):  # similar ratings
        assert (item_numbers - 30).abs().median() < 7
        assert (mean_ratings[users.user] - mean_ratings["u4"]).abs().mean() < 0.7 * (
            mean_ratings - mean_ratings["u4"]
        ).abs().mean()
    else:  # similar interactions
        assert (item_numbers % 2 == 0).all() and (users.user.str[1:].astype(int) % 2 == 0).all()
    with pytest.raises(InputError, match="no item 'absent'"):
        model.similar("absent")


@pytest.mark.usefixtures("cluster")
def test_batch_recommendations_are_the_same_through_ray_data(model):
    query = Query(k=2, filter={"city": "Rome"})
    local, distributed = (
        recommend_user_range(model, query, 0, len(model.users)),
        recommend_on_ray(model, query, 2, users_per_task=400),
    )
    assert pa.concat_tables(distributed).equals(pa.concat_tables(local))


NAMES = st.sampled_from(["food", "service", "overall", "city", "price", "tags", ""])
IDS = st.sampled_from(["i0", "i1", "i7", "u1", "absent", "", 3])
NUMBERS = st.sampled_from([0, 1, 3, 4.5, 100, -1, 1e308])
CONDITIONS = st.one_of(
    IDS,
    st.lists(IDS),
    st.dictionaries(st.sampled_from(["<", ">=", "has", "=", "!="]), st.one_of(NUMBERS, IDS), max_size=2),
)
RATINGS = st.fixed_dictionaries(
    {"item": IDS, "overall": st.sampled_from([1, 3, 5])},
    optional={"criteria": st.just({"food": None, "service": 2})},
)
QUERIES = st.fixed_dictionaries(
    {},
    optional={
        "user": IDS,
        "k": st.sampled_from([1, 3, 1000]),
        "ratings": st.lists(RATINGS, max_size=3),
        "filter": st.dictionaries(st.sampled_from(["city", "price"]), CONDITIONS, max_size=2),
        "weights": st.dictionaries(st.sampled_from(["food", "service"]), NUMBERS, max_size=1),
        "min": st.dictionaries(NAMES, NUMBERS, max_size=1),
        "only": st.lists(IDS),
        "exclude": st.lists(IDS),
        "items": st.lists(IDS),
        "boost": st.dictionaries(IDS, st.sampled_from([0.1, 3]), max_size=2),
        "max_per": st.dictionaries(st.sampled_from(["city", "price"]), st.integers(1, 2)),
        **dict.fromkeys(["fill", "explain", "include_rated"], st.booleans()),
        "rank_by": st.sampled_from(["match", "match", "rating", "pareto"]),
    },
)


@pytest.mark.parametrize("name", [name for name in MODEL_CLASSES if name != "signals"])
@given(queries=st.lists(QUERIES, min_size=1, max_size=6))
def test_any_batch_of_valid_queries_equals_single_calls(name, queries):
    model, valid_queries, expected = load_stored_model(name), [], []
    for query in queries:
        with suppress(InputError):
            query_type, method = (RankQuery, model.rank) if "items" in query else (Query, model.recommend)
            expected += method(**query).item.tolist()
            valid_queries.append(query_type(**query))
    result = model.run_stages(
        [model.criteria_stage.plan_query(query) for query in [*valid_queries, Query(only=[])]]
    )
    assert build_recommendation_columns(model.bundle, result)["item"].tolist() == expected
    assert np.isfinite(result.score).all()


def test_queries_that_share_a_retriever_call_equal_single_calls(model):
    options = [{}, {}, {"k": 3}, {"k": 3, "events": ["h0001"]}, {"k": 3, "include_rated": True}, {}]
    queries = [{"user": user, **option} for user, option in zip(model.users, options, strict=False)]
    result = model.run_stages([model.criteria_stage.plan_query(Query(**query)) for query in queries])
    expected = pd.concat([model.recommend(**query) for query in queries])
    assert model.bundle.items.names[result.item].tolist() == expected.item.tolist()
    assert result.score.tolist() == pytest.approx(expected.score.tolist())


@cache
def load_stored_model(name):
    return Recommender.load(Path(__file__).parents[1] / "bundle/format1" / name)
