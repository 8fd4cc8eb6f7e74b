"""What goes live: the guard, holding, promoting, pruning and comparing."""

import pandas as pd
import pytest

from engine import (
    HeldBackError,
    InputError,
    Recommender,
    evaluate,
    promote,
    prune,
    read_reviews,
    rollback,
    update,
    versions,
)
from engine.bundle import update_commit
from engine.workflows import train
from tests.engine.bundle.stored_files import get_total_size, read_all_files
from tests.planted import generate_planted_reviews, train_quickly

REVIEWS, NEW_REVIEWS = generate_planted_reviews().train, generate_planted_reviews().test
ITEMS = pd.DataFrame({"item": [f"i{n}" for n in range(40)], "city": "Rome", "price": range(40)})
ANA_REVIEW = pd.DataFrame({"user": ["ana"], "item": "i1", "overall": 5})


def train_bundle(location, reviews=REVIEWS, items=ITEMS, settings=None, **options):
    train_quickly(
        read_reviews(reviews, items=items), settings=settings, retriever="popular", out=location, **options
    )
    return versions(location)[-1].name


def list_statuses(location):
    return [version.status for version in versions(location)]


@pytest.mark.parametrize(
    ("reviews", "items", "objection"),
    [
        (REVIEWS[:3], ITEMS, "It has 1 user, and the live version has 240"),
        (REVIEWS[::2], ITEMS, "reviews, and the live version has"),
        (REVIEWS[["user", "item"]], ITEMS, "It has 0 reviews"),
        (REVIEWS.assign(user=REVIEWS.user.str.upper()), ITEMS, "Only 0 of its 240 users are among"),
        (REVIEWS.drop(columns="food"), ITEMS, "lacks the criteria 'food'"),
        (REVIEWS.assign(overall=REVIEWS.overall * 2), ITEMS, "runs from 2 to 10"),
        (REVIEWS, None, "lacks the item columns 'city', 'price'"),
        (REVIEWS, ITEMS.assign(price="low"), "'price' changed between numbers and text"),
        (REVIEWS, ITEMS[:2], "Only 2 of its items have a 'city'"),
    ],
)
def test_a_training_that_looks_broken_is_saved_but_held_back(tmp_path, reviews, items, objection):
    first = train_bundle(tmp_path)
    with pytest.raises(HeldBackError, match=f"(?s){objection}.*multicrit promote") as held:
        train_bundle(tmp_path, reviews, items)
    assert Recommender.load(tmp_path).bundle.version == first and list_statuses(tmp_path) == ["live", "held"]
    assert promote(tmp_path) == held.value.version and rollback(tmp_path) == first
    assert train_bundle(tmp_path, reviews, items, force=True) == Recommender.load(tmp_path).bundle.version


@pytest.mark.parametrize(
    ("change", "objection"),
    [
        ({"reviews": NEW_REVIEWS.rename(columns={"user": "item", "item": "user"})}, "grows from 40 items to"),
        ({"reviews": NEW_REVIEWS[:2].rename(columns={"user": "item", "item": "user"})}, "columns swapped"),
        (
            {"events": NEW_REVIEWS[:2].assign(item=NEW_REVIEWS.item.str.upper())},
            "new items differ from known ones by case",
        ),
        (
            {"reviews": NEW_REVIEWS.assign(user=NEW_REVIEWS.user.str.upper())},
            "new users differ from known ones by case",
        ),
        ({"items": ITEMS.assign(item=ITEMS.item.str.upper())}, "grows from 40 items to 80"),
        ({"items": ITEMS[["item", "city"]], "replace_items": True}, "lacks the item columns 'price'"),
    ],
)
def test_the_same_guard_covers_updates(tmp_path, change, objection):
    train_bundle(tmp_path)
    with pytest.raises(HeldBackError, match=objection):
        update(tmp_path, **change)
    update(tmp_path, reviews=ANA_REVIEW)
    assert len(Recommender.load(tmp_path).items) == 40 and list_statuses(tmp_path) == [
        "earlier",
        "held",
        "live",
    ]
    assert update(tmp_path, **change, force=True) == Recommender.load(tmp_path).bundle.version


def test_an_ordinary_change_goes_live(tmp_path):
    train_bundle(tmp_path)
    train_bundle(tmp_path, REVIEWS.sample(frac=0.8, random_state=0), ITEMS.assign(stars=3))
    update(tmp_path, reviews=REVIEWS.assign(user=REVIEWS.user + " again"))
    update(
        tmp_path,
        reviews=ANA_REVIEW.assign(item="opened"),
        items=pd.DataFrame({"item": ["inn"], "city": "Paris"}),
    )
    assert list_statuses(tmp_path) == ["earlier"] * 3 + ["live"]


def test_versions_lists_the_effects_of_hold_promote_and_rollback(tmp_path):
    first = train_bundle(tmp_path, hold=True)
    with pytest.raises(InputError, match="is live yet"):
        Recommender.load(tmp_path)
    assert promote(tmp_path) == first
    with pytest.raises(InputError, match="is waiting"):
        promote(tmp_path)
    second = update(tmp_path, reviews=ANA_REVIEW, hold=True)
    assert Recommender.load(f"{tmp_path}@next").bundle.version == promote(tmp_path) == second
    assert promote(tmp_path, first) == first and rollback(tmp_path) == second and rollback(tmp_path) == first
    assert list_statuses(tmp_path) == ["live", "set aside"] and promote(tmp_path) == second
    old, new = versions(tmp_path)
    assert (old.users, old.items, old.reviews, old.action, old.live) == (
        240,
        40,
        len(REVIEWS),
        "train",
        False,
    )
    assert (new.users, new.reviews, new.action, new.model, new.live) == (
        241,
        len(REVIEWS) + 1,
        "update",
        "bias",
        True,
    )
    assert new.size == old.size + new.added_size and old.age > new.age
    assert 0.9 * get_total_size(tmp_path) < new.size < get_total_size(tmp_path)


def test_a_damaged_version_is_not_promoted(tmp_path):
    first, files = train_bundle(tmp_path), set(tmp_path.rglob("*model.safetensors"))
    train_bundle(tmp_path, hold=True)
    (set(tmp_path.rglob("*model.safetensors")) - files).pop().write_bytes(b"truncated")
    with pytest.raises(InputError, match="fails its checksum"):
        promote(tmp_path)
    assert Recommender.load(tmp_path).bundle.version == first


def test_a_held_training_receives_the_updates_made_while_it_was_held(tmp_path):
    train_bundle(tmp_path)
    held = train_bundle(tmp_path, settings={"user_shrink": 9}, hold=True)
    update(tmp_path, reviews=ANA_REVIEW, items=pd.DataFrame({"item": ["i1"], "city": "Paris"}))
    with pytest.raises(HeldBackError):
        update(tmp_path, reviews=NEW_REVIEWS.assign(item=NEW_REVIEWS.item.str.upper()))
    with pytest.raises(InputError, match="Several versions are held"):
        promote(tmp_path)
    promote(tmp_path, held)
    model = Recommender.load(tmp_path)
    assert (
        model.describe()["settings"]["user_shrink"] == 9 and "ana" in model.users and len(model.items) == 40
    )
    assert model.recommend(filter={"city": "Paris"}).item.tolist() == ["i1"]


def run_during_training(monkeypatch, action):
    assemble = train.assemble_bundle

    def run_action_and_assemble(*arguments):
        monkeypatch.undo()
        action()
        return assemble(*arguments)

    monkeypatch.setattr(train, "assemble_bundle", run_action_and_assemble)


def test_updates_made_during_training_are_kept(tmp_path, monkeypatch):
    train_bundle(tmp_path, REVIEWS.drop(columns="service"))
    run_during_training(
        monkeypatch,
        lambda: update(tmp_path, reviews=ANA_REVIEW.assign(food=2), forget_users="u1", drop_items="i2"),
    )
    train_bundle(tmp_path)
    model = Recommender.load(tmp_path)
    assert model.bundle.history.select_users(model.bundle.users.get_indices(["ana"])).values[
        0, :2
    ].tolist() == [5, 2]
    assert (
        "u1" not in model.users
        and model.recommend(only="i2").empty
        and len(model.describe()["criteria"]) == 2
    )


@pytest.mark.parametrize("concurrent_change", ["training", "large update"])
def test_a_training_that_would_undo_a_later_change_is_held_back(tmp_path, monkeypatch, concurrent_change):
    def commit_concurrent_change():
        monkeypatch.setattr(update_commit, "_MAX_PENDING_ROWS", 0)
        return (
            train_bundle(tmp_path)
            if concurrent_change == "training"
            else update(tmp_path, reviews=ANA_REVIEW)
        )

    train_bundle(tmp_path)
    run_during_training(monkeypatch, commit_concurrent_change)
    with pytest.raises(HeldBackError, match="went live with changes that it lacks") as held:
        train_bundle(tmp_path)
    if concurrent_change == "large update":
        with pytest.raises(InputError, match="would lose them"):
            promote(tmp_path, held.value.version)
    assert promote(tmp_path, held.value.version, force=True) == held.value.version


def test_pruning_keeps_the_live_version_and_what_it_needs(tmp_path):
    saved = [
        train_bundle(tmp_path),
        update(tmp_path, reviews=ANA_REVIEW),
        train_bundle(tmp_path),
        train_bundle(tmp_path),
    ]
    promote(tmp_path, saved[1])
    expected, original_size = Recommender.load(tmp_path).recommend("ana"), get_total_size(tmp_path)
    assert prune(tmp_path, 9) == [] and prune(tmp_path, 2) == [saved[0], saved[2]]
    assert (
        Recommender.load(tmp_path).recommend("ana").equals(expected)
        and get_total_size(tmp_path) < 0.75 * original_size
    )
    assert {path.split("/")[1] for path in read_all_files(tmp_path) if path.startswith("versions/")} == {
        *saved[1::2]
    }
    assert rollback(tmp_path) == saved[3]
    with pytest.raises(InputError, match="at least 1"):
        prune(tmp_path, 0)


def test_saved_versions_are_compared_on_rows_that_none_has_learned(tmp_path, caplog):
    train_bundle(bundle := tmp_path / "bundle", settings={"user_shrink": 1e6})
    train_bundle(bundle, pd.concat([REVIEWS, NEW_REVIEWS[:100]]), hold=True)
    names, unseen = [str(bundle), f"{bundle}@next"], NEW_REVIEWS[100:]
    result = evaluate(NEW_REVIEWS, bundles=names, out=tmp_path / "report")
    assert "Left out 100 rows" in caplog.text and result.about["reviews"] == len(unseen)
    for name in names:
        errors = Recommender.load(name).predict(unseen).overall - unseen.overall.to_numpy()
        assert result.results[name]["mae"]["mean"] == pytest.approx(errors.abs().mean())
    metrics = result.results[names[1]]
    assert (metrics["rmse"]["won"], metrics["rmse"]["p"] < 1e-6) == (1, True) and 0 < metrics["ndcg"][
        "p"
    ] <= 1
    assert "@next" in (tmp_path / "report" / "report.html").read_text()
    with pytest.raises(InputError, match="learned from every one"):
        evaluate(REVIEWS, bundles=names)
