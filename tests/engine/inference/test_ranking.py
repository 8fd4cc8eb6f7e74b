"""`rank`, `boost` and `max_per`."""

import shutil
from collections import Counter

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine import InputError, Recommender, read_reviews, update
from tests.planted import generate_planted_reviews, train_quickly

USER = "u00007"
ITEMS = st.lists(st.sampled_from([f"h{n:04}" for n in range(0, 120, 5)] + ["new", "newer"]), max_size=30)


@pytest.fixture(scope="module")
def full_ranking(model):
    """The user's recommendations for the whole catalogue, indexed by item id."""
    return model.recommend(USER, k=120, include_rated=True).set_index("item")


@given(items=ITEMS)
def test_rank_returns_every_item_once_with_the_score_that_recommend_gives_it(model, full_ranking, items):
    result = model.rank(USER, items)
    assert sorted(result.item) == sorted(set(items))
    assert result.score.is_monotonic_decreasing and result["rank"].tolist() == list(range(1, len(result) + 1))
    known = result[result.item.isin(model.items)]
    assert known.score.tolist() == pytest.approx(full_ranking.score[known.item].tolist(), rel=1e-5)
    assert result.overall.tolist() == pytest.approx(
        model.predict(USER, result.item.tolist()).overall.tolist()
    )


def test_rank_keeps_rated_items_and_ranks_unknown_ones_as_cold_in_the_given_order(model, hotels, caplog):
    rated = pd.read_csv(hotels / "reviews.csv").query("user == @USER").item.tolist()
    result = model.rank(USER, ["z", *rated, "a"], explain=True).set_index("item")
    assert result.item_status[rated].eq("known").all() and result.item_status[["z", "a"]].eq("cold").all()
    assert result["rank"]["a"] == result["rank"]["z"] + 1 and result.because["z"] == []
    assert "ranked as cold" in caplog.text and "'z'" in caplog.text
    assert model.rank(USER, ["z", *rated], include_rated=False).item.tolist() == ["z"]


def test_rank_filters_only_on_request_and_puts_what_exceeds_max_per_last(model, catalogue):
    items = [*model.items[:30], "new"]
    in_rome = [item for item in items[:-1] if catalogue.city[item] == "Rome"]
    assert sorted(model.rank(USER, items, filter={"city": "Rome"}).item) == in_rome
    filled = model.rank(USER, items, filter={"city": "Rome"}, fill=True)
    assert len(filled) == len(items) and sorted(filled.item[: len(in_rome)]) == in_rome
    cities = catalogue.city[model.rank(USER, items[:-1], max_per={"city": 1}).item]
    assert len(cities) == 30 and cities[: cities.nunique()].is_unique


def test_rank_puts_a_dropped_item_last(hotels, model, tmp_path):
    best = model.rank(USER, model.items).item[0]
    update(directory := shutil.copytree(hotels / "bundle", tmp_path / "bundle"), drop_items=best)
    last = Recommender.load(directory).rank(USER, ["new", *model.items], boost={best: 100}).iloc[-1]
    assert (last["item"], last.score) == (best, 0)


def test_a_boost_multiplies_a_score_adds_a_candidate_and_is_marked(model, full_ranking):
    unboosted = model.recommend(USER, k=3)
    best, worst = unboosted.item[0], model.recommend(USER, k=120).item.iloc[-1]
    result = model.recommend(USER, k=3, boost={worst: 1e6, best: 1e-6})
    assert result.item.tolist()[:3] == [worst, *unboosted.item[1:]]
    assert result.boosted.tolist() == [True, False, False] and "boosted" not in unboosted
    assert result.score[0] == pytest.approx(1e6 * full_ranking.score[worst], rel=1e-5)
    assert result.overall[0] == pytest.approx(full_ranking.overall[worst])


def test_a_boost_overrides_no_filter_exclusion_or_history(model, catalogue):
    boost = {"h0001": 1e6}
    assert model.recommend(boost=boost).item[0] == "h0001"
    for query in (
        {"filter": {"city": {"!=": catalogue.city["h0001"]}}},
        {"exclude": ["h0001"]},
        {"events": ["h0001"]},
    ):
        assert "h0001" not in set(model.recommend(boost=boost, **query).item)


@given(k=st.integers(1, 20), limit=st.integers(1, 3), rank_by=st.sampled_from(["match", "rating"]))
def test_max_per_skips_what_would_exceed_it_and_still_returns_k_items(model, catalogue, k, limit, rank_by):
    city_counts, expected = Counter(), []
    for item in model.recommend(USER, k=120, rank_by=rank_by).item:
        city_counts[city := catalogue.city[item]] += 1
        expected += [item] * (city_counts[city] <= limit)
    assert model.recommend(USER, k=k, rank_by=rank_by, max_per={"city": limit}).item.tolist() == expected[:k]


def test_max_per_holds_for_each_column_and_does_not_limit_empty_cells():
    items = pd.DataFrame({"item": [f"i{n}" for n in range(40)], "chain": ["A", "a", "B", None] * 10})
    model = train_quickly(
        read_reviews(generate_planted_reviews().train, items=items.assign(street=list("xyzuv") * 8))
    )
    chains = items.set_index("item").chain.str.upper().fillna("none")
    result = model.recommend(k=40, max_per={"chain": 2}).item
    assert chains[result].value_counts().to_dict() == {"none": 10, "A": 2, "B": 2}
    limited_twice = model.recommend(k=40, max_per={"chain": 1, "street": 1}, rank_by="rating").item
    assert sorted(int(item[1:]) % 5 for item in limited_twice) == [0, 1, 2, 3, 4]
    assert chains[limited_twice][lambda chain: chain != "none"].is_unique


def test_peers_and_max_per_group_values_as_filters_do():
    cities = ["Zürich", "zurich", "ZURICH", "Rome", "rome", "Oslo", "Oslo", None] * 5
    items = pd.DataFrame({"item": [f"i{n}" for n in range(40)], "city": cities})
    model = train_quickly(read_reviews(generate_planted_reviews().train, items=items), "hybrid")
    for item, city, peer_count in (("i1", "Zürich", 14), ("i4", "ROME", 9)):
        peers = model.recommend(k=40, filter={"city": city}, exclude=[item])
        gaps = model.drivers(item=item, peers="city").set_index("criterion")
        assert gaps.peer_count.tolist() == [peer_count] * 2 == [len(peers)] * 2
        assert gaps.peers["food"] == pytest.approx(peers["criteria.food"].mean(), abs=1e-4)
    assert model.drivers(item="i1").peer_count.tolist() == [39, 39]
    assert len(model.recommend(k=40, max_per={"city": 1})) == 3 + 5  # five items have no city
    with pytest.raises(InputError, match="no value in the column 'city'"):
        model.drivers(item="i7", peers="city")


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ({"items": None}, "items: "),
        ({"boost": {"h0001": 0}}, "boost.h0001"),
        ({"max_per": {"city": 0}}, "max_per.city"),
        ({"max_per": {"town": 1}}, "max_per: .*no column 'town'.*'city'"),
    ],
)
def test_an_invalid_query_names_its_cause(model, query, message):
    with pytest.raises(InputError, match=message):
        model.rank(USER, **{"items": ["h0001"]} | query)
