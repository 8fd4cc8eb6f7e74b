"""Adding reviews, events and items with no retraining."""

import time

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pandas.testing import assert_frame_equal

from engine import InputError, Recommender, read_reviews, rollback, update, versions
from engine.bundle import update_commit
from engine.bundle.snapshot import count_contents
from engine.data.synthetic import generate_hotel_reviews
from engine.models.registry import MODELS
from tests.engine.bundle.stored_files import get_total_size, read_all_files
from tests.planted import MODEL_CLASSES, generate_planted_events, generate_planted_reviews, train_quickly

for_bayesian_models = pytest.mark.parametrize("name", ["hybrid", "matchbox"])
NEW_REVIEWS = pd.DataFrame(
    {
        "user": ["harsh"] * 6 + ["u1", "u2", ""],
        "item": [f"i{n}" for n in range(21, 33, 2)] + ["opened"] * 3,
        "overall": [1] * 6 + [5] * 3,
    }
)
ITEMS = pd.DataFrame({"item": [f"i{n}" for n in range(40)], "class": ["plain"] * 20 + ["fine"] * 20})


def read_user_ratings(location, user):
    bundle = Recommender.load(location).bundle
    history = bundle.history.select_users(bundle.users.get_indices([user])).select_reviews()
    return dict(zip(bundle.items.names[history.item], history.values[:, 0], strict=True))


@pytest.mark.parametrize("name", MODEL_CLASSES)
def test_added_reviews_make_users_known_and_items_recommendable(trained, name, tmp_path):
    before = trained(name)
    first = before.save(tmp_path)
    update(tmp_path, reviews=NEW_REVIEWS)
    after = Recommender.load(tmp_path)
    recommendations = after.recommend("harsh", k=99)
    assert set(recommendations.item) == {*before.items, "opened"} - set(NEW_REVIEWS.item[:6])
    assert set(recommendations.user_status) == set(recommendations.item_status) == {"known"}
    if name in MODELS:
        assert_frame_equal(after.predict("u9", "i4"), before.predict("u9", "i4"), atol=0.05)
    if name in MODELS and MODELS[name].has_fold_in:
        assert after.predict("harsh", "i35").overall[0] < after.predict("new", "i35").overall[0] - 0.5
    if name in ("hybrid", "matchbox"):
        assert after.predict("new", "opened").overall[0] > after.predict("new", "absent").overall[0] + 0.3
    assert rollback(tmp_path) == first
    assert Recommender.load(tmp_path).recommend("u1").equals(before.recommend("u1"))


@pytest.mark.parametrize("name", MODELS)
def test_events_change_no_rating_and_replace_no_review(trained, name, tmp_path):
    trained(name).save(tmp_path)
    ratings = read_user_ratings(tmp_path, "u1")
    update(
        tmp_path,
        events=pd.DataFrame({"user": ["u1", "u1", "ana"], "item": [min(ratings), "i0", "i1"], "overall": 1}),
    )
    model, pairs = Recommender.load(tmp_path), [("u1", "i9"), ("u2", "i0"), ("ana", "i9")]
    assert read_user_ratings(tmp_path, "u1") == ratings and "i0" not in set(model.recommend("u1", k=99).item)
    np.testing.assert_allclose(model.predict(pairs).overall, trained(name).predict(pairs).overall, atol=1e-5)


def test_new_reviews_are_read_as_the_first_ones_were(tmp_path):
    names = {"user": "who", "item": "what", "overall": "grade"}
    options = {f"{role}_col": name for role, name in names.items()}
    train_quickly(
        read_reviews(
            generate_planted_reviews().train.rename(columns=names), missing=-1, anonymous="guest", **options
        ),
        out=tmp_path,
    )
    update(
        tmp_path,
        reviews=pd.DataFrame({"who": ["guest", "ana"], "what": "i1", "grade": 4, "food": -1, "service": 2}),
    )
    bundle = Recommender.load(tmp_path).bundle
    assert bundle.users.get_index("guest") == -1
    np.testing.assert_array_equal(
        bundle.history.select_users(bundle.users.get_indices(["ana"])).values, [[4, np.nan, 2]]
    )


@for_bayesian_models
@pytest.mark.parametrize("reviewers", ["known", "new"])
def test_corrections_reach_the_item_as_training_on_them_does(name, reviewers, tmp_path):
    users = [f"{'u' if reviewers == 'known' else 'x'}{n}" for n in range(100)]
    wrong = pd.DataFrame({"user": users, "item": "inn", "overall": 1, "food": 1, "service": 1})
    corrected = wrong.assign(overall=5, food=5, service=5)
    before = train_quickly(
        pd.concat([generate_planted_reviews().train, wrong]), name, short=False, out=tmp_path
    )
    retrained = train_quickly(pd.concat([generate_planted_reviews().train, corrected]), name, short=False)
    update(tmp_path, reviews=corrected)
    after = Recommender.load(tmp_path)
    old, updated, expected = (model.predict("new", "inn").overall[0] for model in (before, after, retrained))
    assert old < 2 and updated == pytest.approx(expected, abs=0.12 * (expected - old))
    np.testing.assert_array_equal(after.bundle.reviews_per_item, before.bundle.reviews_per_item)


@pytest.mark.parametrize("dated", [False, True])
def test_replaying_a_file_or_one_that_has_grown_adds_only_what_is_new(tmp_path, dated):
    rows = pd.concat(
        [generate_planted_reviews(60, 20).train, pd.DataFrame({"user": "", "item": ["i1"] * 5, "overall": 5})]
    )
    rows = rows.assign(date="2024-01-01") if dated else rows
    first = train_quickly(rows, "hybrid", out=tmp_path)
    update(tmp_path, reviews=rows.sample(frac=1, random_state=0) if dated else rows)
    assert_frame_equal(
        Recommender.load(tmp_path).recommend(first.users), first.recommend(first.users), check_exact=True
    )
    for _ in range(2):
        update(tmp_path, reviews=pd.concat([rows, rows[-2:]]))
    assert [version.reviews - len(rows) for version in versions(tmp_path)] == [0, 0, 2, 2]
    assert Recommender.load(tmp_path).bundle.reviews_per_item.sum() == len(rows) + 2


def test_old_reviews_do_not_count_as_recent(tmp_path):
    rng, day = np.random.default_rng(0), np.arange(4000)
    item = np.where(rng.random(4000) < 0.6, day // 500 * 3 + day % 3, rng.integers(40, size=4000))
    reviews = pd.DataFrame({"user": day, "item": item, "overall": 4, "timestamp": 1.5e9 + 3600 * day})
    ranks = []
    for date in ("2001-01-01", "2018-01-01"):
        train_quickly(reviews, out=tmp_path / date)
        update(
            tmp_path / date,
            reviews=pd.DataFrame({"user": -1 - day[:60], "item": 39, "overall": 4, "date": date}),
        )
        ranks.append(Recommender.load(tmp_path / date).recommend(k=40).item.tolist().index("39"))
    assert ranks[0] > 5 and ranks[1] < 4


@pytest.mark.parametrize("is_compacted", [False, True])
def test_the_latest_review_is_kept_despite_a_mistyped_future_date(tmp_path, monkeypatch, is_compacted):
    if is_compacted:
        monkeypatch.setattr(update_commit, "_MAX_PENDING_UPDATES", 0)
    future_review = pd.DataFrame({"user": ["bo"], "item": "i1", "overall": 1, "date": "2204-01-01"})
    train_quickly(
        pd.concat([generate_planted_reviews(60, 20).train.assign(date="2024-01-01"), future_review]),
        out=tmp_path,
    )
    steps = [("ana", 2, None, 2), ("ana", 3, 20240601, 3), ("ana", 4, "2001-01-01", 3), ("ana", 5, None, 5)]
    for user, overall, date, expected in [*steps, ("bo", 2, "2001-01-01", 1), ("bo", 3, "2024-07-01", 3)]:
        update(
            tmp_path, reviews=pd.DataFrame({"user": [user], "item": "i1", "overall": overall, "date": date})
        )
        assert read_user_ratings(tmp_path, user) == {"i1": expected}
    assert Recommender.load(tmp_path).bundle.history.time.max() < time.time()


ROWS = st.lists(
    st.tuples(
        st.sampled_from(["u0", "ana", ""]),
        st.sampled_from(["i0", "inn"]),
        st.sampled_from([1, 5, None]),
        st.sampled_from([1.7e9, 1.71e9, None]),
    ),
    min_size=1,
    max_size=5,
)


@given(batches=st.lists(ROWS, min_size=1, max_size=3))
def test_counts_agree_with_the_opened_version_and_a_replay_changes_none(tmp_path_factory, batches):
    train_quickly(
        generate_planted_reviews(60, 20).train,
        retriever="popular",
        out=(directory := tmp_path_factory.mktemp("bundle")),
    )
    frames = [pd.DataFrame(rows, columns=["user", "item", "overall", "timestamp"]) for rows in batches]
    for frame in [*frames, frames[0]]:
        update(directory, reviews=frame, force=True)
    *_, before_replay, after_replay = versions(directory)
    for name, count in count_contents(Recommender.load(directory).bundle):
        assert getattr(before_replay, name) == getattr(after_replay, name) == count


def test_an_update_stores_little_more_than_its_own_rows(tmp_path):
    reviews, hotels = generate_hotel_reviews()
    train_quickly(read_reviews(reviews[:-1000], items=hotels), retriever="popular", out=tmp_path)
    before = get_total_size(tmp_path)
    for n in range(10):
        update(tmp_path, reviews=reviews[-1000:][20 * n : 20 * n + 20])
    assert get_total_size(tmp_path) - before < 10 * 6000 and versions(tmp_path)[-1].added_size < before / 200


def test_many_updates_are_compacted_into_a_snapshot_with_the_same_answers(trained, tmp_path, monkeypatch):
    for directory, max_pending_updates in ((tmp_path / "pending", 250), (tmp_path / "compacted", 1)):
        monkeypatch.setattr(update_commit, "_MAX_PENDING_UPDATES", max_pending_updates)
        trained("hybrid").save(directory)
        update(directory, reviews=NEW_REVIEWS)
        update(directory, events=generate_planted_events()[::50])
    pending, compacted = (Recommender.load(tmp_path / name) for name in ("pending", "compacted"))
    assert_frame_equal(
        compacted.recommend(compacted.users), pending.recommend(pending.users), check_exact=True
    )
    assert (
        versions(tmp_path / "compacted")[-1].added_size > 10 * versions(tmp_path / "pending")[-1].added_size
    )


def test_an_item_table_adds_and_changes_rows_unless_it_replaces(tmp_path):
    train_quickly(
        read_reviews(generate_planted_reviews().train, items=ITEMS.assign(zip="01", price=5)), out=tmp_path
    )
    update(
        tmp_path,
        items=pd.DataFrame({"item": ["i0", "inn"], "Zip": [20, 30], "price": [None, 9], "city": "Rome"}),
    )
    update(tmp_path, items=pd.DataFrame({"item": ["manor"], "class": "fine"}))
    bundle = Recommender.load(tmp_path).bundle
    rows = dict(
        zip(bundle.items.names, (list(row.values()) for row in bundle.catalogue.to_pylist()), strict=True)
    )
    assert [rows[item] for item in ("i0", "i1", "inn", "manor")] == [
        ["plain", "20", None, "Rome"],
        ["plain", "01", 5, None],
        [None, "30", 9, "Rome"],
        ["fine", None, None, None],
    ]
    update(tmp_path, items=ITEMS[:2], replace_items=True, force=True)
    model = Recommender.load(tmp_path)
    assert model.describe()["item_columns"] == ["class"] and len(model.items) == 42
    assert set(model.recommend(k=99, filter={"class": ["plain", "fine"]}).item) == {"i0", "i1"}


@for_bayesian_models
@pytest.mark.parametrize("features", [True, False])
def test_new_items_are_predicted_from_features_only_where_the_model_uses_them(tmp_path, name, features):
    train_quickly(
        read_reviews(generate_planted_reviews().train, items=ITEMS),
        name,
        {"features": features},
        short=False,
        out=tmp_path,
    )
    update(tmp_path, items=pd.DataFrame({"item": ["inn", "manor"], "class": "plain"}))
    update(tmp_path, items=pd.DataFrame({"item": ["manor"], "class": "fine"}))
    inn, manor, unknown = Recommender.load(tmp_path).predict("new", ["inn", "manor", "absent"]).overall
    assert manor > inn + 0.5 if features else inn == manor == pytest.approx(unknown, abs=1e-4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({}, "Nothing to update"),
        ({"reviews": NEW_REVIEWS.assign(overall=9)}, "outside the scale 1:5"),
        ({"reviews": NEW_REVIEWS.drop(columns="overall")}, "no overall column"),
        ({"reviews": NEW_REVIEWS.assign(item=None)}, "No row can be used"),
        (
            {"events": NEW_REVIEWS[:1].reindex(range(65), method="pad").assign(event=range(65))},
            "more than 64 kinds",
        ),
        (
            {"items": pd.DataFrame({"item": ["i1"], "price": "cheap"})},
            "'cheap', but that column has held numbers",
        ),
        ({"replace_items": True, "drop_items": "i1"}, "needs --items"),
        ({"drop_items": "i1", "restore_items": "i1"}, "both dropped and restored"),
        ({"forget_users": "u1", "reviews": NEW_REVIEWS.assign(overall=9)}, "outside the scale"),
    ],
)
def test_a_bad_update_changes_nothing(tmp_path, change, message):
    train_quickly(
        read_reviews(generate_planted_reviews(60, 20).train, items=ITEMS.assign(price=5)),
        "popular",
        out=tmp_path,
    )
    before = read_all_files(tmp_path)
    with pytest.raises(InputError, match=message):
        update(tmp_path, **change)
    with pytest.raises(InputError, match="no earlier version"):
        rollback(tmp_path)
    assert read_all_files(tmp_path) == before
