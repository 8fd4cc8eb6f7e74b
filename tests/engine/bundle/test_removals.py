"""Forgotten users and dropped items stay out of every version, and of whatever comes later."""

import pickle
import shutil
import sys
from contextlib import nullcontext
from itertools import count

import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

from engine import HeldBackError, InputError, Recommender, promote, read_reviews, rollback, update, versions
from engine.bundle import update_commit
from engine.training.checkpoints import Checkpoints, list_checkpoint_files
from engine.workflows import train
from tests.engine.bundle.stored_files import find_files_with_ids, read_all_files
from tests.planted import MODEL_CLASSES, generate_planted_reviews, has_same_weights, train_quickly

for_every_model = pytest.mark.parametrize("name", MODEL_CLASSES)
REVIEWS = (
    generate_planted_reviews(60, 20).train.replace({"user": {"u1": "private"}}).assign(date="2024-01-01")
)
PRIVATE_REVIEWS = REVIEWS[REVIEWS.user == "private"]
OTHER_REVIEWS = REVIEWS[REVIEWS.user != "private"]


def format_time_from_now(offset):
    return str(pd.Timestamp.now("UTC") + pd.Timedelta(offset))


def get_recommended_items(location, version=None):
    return set(Recommender.load(location, version).recommend(k=99).item)


@for_every_model
def test_a_dropped_item_is_never_recommended_until_it_is_restored(trained, name, tmp_path):
    trained(name).save(tmp_path)
    best, *rest = trained(name).recommend("u1").item
    update(tmp_path, drop_items=best)
    model = Recommender.load(tmp_path)
    assert model.recommend("u1", k=9).item.tolist() == rest
    assert model.recommend(only=best).empty and best not in set(model.similar(rest[0], k=99).item)
    update(tmp_path, restore_items=best)
    assert_frame_equal(Recommender.load(tmp_path).recommend("u1"), trained(name).recommend("u1"))


def test_a_drop_persists_through_training_rollbacks_promotions_and_copies(tmp_path):
    train_quickly(REVIEWS, out=(bundle := tmp_path / "bundle"))
    train_quickly(REVIEWS, out=bundle, hold=True)
    update(bundle, drop_items=["i3", "to come"])
    update(bundle, reviews=pd.concat([REVIEWS, PRIVATE_REVIEWS.assign(item="to come")]))
    expected = set(REVIEWS.item) - {"i3"}
    assert set(train_quickly(REVIEWS, out=bundle).recommend(k=99).item) == expected
    assert all(get_recommended_items(bundle, version.name) == expected for version in versions(bundle))
    Recommender.load(bundle).save(tmp_path / "copy")
    train_quickly(REVIEWS, out=tmp_path / "copy")
    assert get_recommended_items(tmp_path / "copy") == expected


@for_every_model
def test_a_forgotten_user_leaves_every_version_and_no_version_is_renamed(trained, name, tmp_path):
    trained(name).save(tmp_path)
    update(tmp_path, reviews=pd.DataFrame({"user": ["u11", "ana"], "item": "i0", "overall": 5}))
    rollback(tmp_path)
    before = [version.name for version in versions(tmp_path)]
    last = update(tmp_path, forget_users=["u11"])
    assert [version.name for version in versions(tmp_path)] == [*before, last]
    for version in before:
        assert "u11" not in Recommender.load(tmp_path, version).users
    assert "ana" in Recommender.load(tmp_path, before[1]).users and rollback(tmp_path) == before[0]
    model = Recommender.load(tmp_path)
    assert len(model.bundle.history.item) == (generate_planted_reviews().train.user != "u11").sum()
    assert set(model.recommend("u11").user_status) == {"cold"}
    assert_frame_equal(model.recommend(["u0", "u2"]), trained(name).recommend(["u0", "u2"]))


def test_no_training_replay_or_copy_brings_a_forgotten_user_back(tmp_path, caplog):
    bundle, users = tmp_path / "bundle", pd.DataFrame({"user": ["private", "u2"], "age": [30, 40]})
    earlier = train_quickly(
        pd.concat([REVIEWS, PRIVATE_REVIEWS[:1].assign(item="i0", date="2204-01-01")]), out=bundle
    )
    update(bundle, events=PRIVATE_REVIEWS)
    assert len(find_files_with_ids(bundle, "private")) == 2
    update(bundle, forget_users="private")
    update(bundle, reviews=PRIVATE_REVIEWS, events=PRIVATE_REVIEWS.drop(columns="date"))
    update(bundle, reviews=PRIVATE_REVIEWS[:1].assign(item="i0", date="2204-01-01"))
    earlier.save(bundle)
    retrained = train_quickly(read_reviews(REVIEWS, users=users), "hybrid", out=bundle)
    assert f"Left out {len(PRIVATE_REVIEWS)} rows with a user who asked to be forgotten" in caplog.text
    assert retrained.describe()["training"]["reviews"] == len(REVIEWS) - len(PRIVATE_REVIEWS)
    Recommender.load(bundle).save(tmp_path / "copy")
    train_quickly(REVIEWS, out=tmp_path / "copy")
    assert find_files_with_ids(tmp_path, "private") == []


@pytest.mark.parametrize("command", ["update", "train", "save"])
def test_a_review_dated_after_the_request_counts_again(tmp_path, command):
    train_quickly(REVIEWS, out=tmp_path)
    update(tmp_path, forget_users="private")
    later = PRIVATE_REVIEWS[:1].assign(date=str(pd.Timestamp.now("UTC") + pd.Timedelta("1h")))
    all_reviews = pd.concat([REVIEWS, later])
    if command == "update":
        update(tmp_path, reviews=all_reviews)
    elif command == "train":
        train_quickly(all_reviews, out=tmp_path)
    else:
        train_quickly(all_reviews, "hybrid").save(tmp_path)
    update(tmp_path, forget_users="u2")
    assert get_recommended_items(tmp_path) - set(
        Recommender.load(tmp_path).recommend("private", k=99).item
    ) == set(later.item)


@pytest.fixture
def destination(tmp_path):
    """A bundle that has forgotten the user `private`."""
    train_quickly(REVIEWS, retriever="popular", out=(bundle := tmp_path / "bundle"))
    update(bundle, forget_users="private")
    return bundle


@pytest.mark.parametrize("name", ["bias", "hybrid", "implicit-mf"])
def test_saving_a_trained_model_stores_one_that_never_saw_a_forgotten_user(destination, name, caplog):
    def train_model(reviews):
        anonymous, users = REVIEWS[:5].assign(user=""), reviews[["user"]].drop_duplicates()
        tables = read_reviews(pd.concat([reviews, anonymous]), users=users.assign(age=users.index % 7))
        return train_quickly(tables, name, retriever=None if name == "implicit-mf" else "popular")

    train_model(REVIEWS).save(destination)
    saved, expected = Recommender.load(destination), train_model(OTHER_REVIEWS)
    assert has_same_weights(saved, expected) and saved.users == expected.users
    assert (saved.bundle.reviews_per_item == expected.bundle.reviews_per_item).all()
    assert "1 user" in caplog.text and find_files_with_ids(destination, "private") == []


def test_a_model_that_never_saw_a_forgotten_user_is_saved_without_retraining(destination, monkeypatch):
    update(destination, reviews=PRIVATE_REVIEWS[:1].assign(date=format_time_from_now("1h")))
    models = train_quickly(OTHER_REVIEWS, retriever="popular"), Recommender.load(destination)
    monkeypatch.setattr(train, "train_in_process", None)
    for model in models:
        version = model.save(destination)
        assert Recommender.load(destination, version).users == model.users
    assert "private" in model.users


def test_retraining_keeps_the_removals_of_the_bundle_that_a_model_was_trained_for(destination, tmp_path):
    train_quickly(REVIEWS, retriever="popular", out=(first := tmp_path / "first"))
    update(first, forget_users="u2", drop_items="i3")
    train_quickly(REVIEWS, retriever="popular", out=first).save(destination)
    expected = train_quickly(OTHER_REVIEWS[OTHER_REVIEWS.user != "u2"], retriever="popular")
    assert has_same_weights(Recommender.load(destination), expected) and "i3" not in get_recommended_items(
        destination
    )


@pytest.mark.parametrize("origin", ["loaded", "pickled", "deleted file", "changed file"])
def test_a_model_that_cannot_be_retrained_is_refused_and_nothing_is_written(destination, tmp_path, origin):
    REVIEWS.to_csv(path := tmp_path / "reviews.csv", index=False)
    model = train_quickly(path, retriever="popular", out=tmp_path / "source")
    if origin == "loaded":
        model = Recommender.load(tmp_path / "source")
    elif origin == "pickled":
        model = pickle.loads(pickle.dumps(model))
    elif origin == "deleted file":
        path.unlink()
    else:
        REVIEWS.assign(overall=6 - REVIEWS.overall).to_csv(path, index=False)
    before = read_all_files(destination)
    with pytest.raises(InputError, match=r"1 user.*train\(\.\.\., out=") as error:
        model.save(destination, force=True)
    assert read_all_files(destination) == before and "'private'" not in str(error.value)


@pytest.mark.parametrize(("offset", "is_refused"), [("13h", True), ("15h", False), ("400D", True)])
def test_a_stored_time_counts_as_covered_unless_it_is_certainly_after_the_request(
    destination, tmp_path, offset, is_refused
):
    reviews = pd.concat([OTHER_REVIEWS, PRIVATE_REVIEWS.assign(date=format_time_from_now(offset))])
    train_quickly(reviews, retriever="popular", out=tmp_path / "source")
    with pytest.raises(InputError, match="forgotten") if is_refused else nullcontext():
        Recommender.load(tmp_path / "source").save(destination)
    assert ("private" in Recommender.load(destination).users) != is_refused


def test_a_copy_receives_users_that_its_source_forgets_later(destination, tmp_path, caplog):
    Recommender.load(destination).save(copy := tmp_path / "copy")
    update(destination, forget_users="u2")
    Recommender.load(destination).save(copy)
    assert not {"private", "u2"} & set(train_quickly(REVIEWS, retriever="popular", out=copy).users)
    train_quickly(REVIEWS, retriever="popular", out=(unrelated := tmp_path / "unrelated"))
    update(unrelated, forget_users="u2")
    assert "cannot be copied" not in caplog.text
    Recommender.load(destination).save(unrelated)
    assert "cannot be copied" in caplog.text


def forget_during_training(monkeypatch, bundle, users):
    """Forget the next of `users` at the end of each training run."""
    assemble, remaining_users = train.assemble_bundle, list(users)

    def forget_and_assemble(*arguments):
        if remaining_users:
            update(bundle, forget_users=remaining_users.pop(0))
        return assemble(*arguments)

    monkeypatch.setattr(train, "assemble_bundle", forget_and_assemble)


def test_a_user_who_is_forgotten_during_training_is_not_learned_from(tmp_path, monkeypatch):
    expected = train_quickly(OTHER_REVIEWS, retriever="popular")
    train_quickly(REVIEWS, retriever="popular", out=tmp_path)
    forget_during_training(monkeypatch, tmp_path, ["private"])
    returned = train_quickly(REVIEWS, retriever="popular", out=tmp_path)
    assert has_same_weights(returned, expected) and has_same_weights(Recommender.load(tmp_path), expected)


def test_training_stops_if_users_are_forgotten_during_every_attempt(tmp_path, monkeypatch):
    train_quickly(REVIEWS, retriever="popular", out=tmp_path)
    forget_during_training(monkeypatch, tmp_path, ["u2", "u3", "u4"])
    with pytest.raises(InputError, match=r"each of 3 training runs.*--forget-users"):
        train_quickly(REVIEWS, retriever="popular", out=tmp_path)
    assert [version.action for version in versions(tmp_path)] == ["train", "update", "update", "update"]


@pytest.mark.parametrize("times", [[20240101], [1704067200000], [1.7040672e18], [5]])
def test_no_unit_of_time_makes_an_old_review_look_new(tmp_path, times):
    train_quickly(REVIEWS[REVIEWS.user != "private"], out=tmp_path)
    update(tmp_path, forget_users="private")
    assert "private" not in train_quickly(REVIEWS.assign(date=times[0]), out=tmp_path).users


def test_unknown_and_repeated_ids_succeed_and_are_named(tmp_path, caplog):
    train_quickly(REVIEWS, out=tmp_path)
    for _ in range(2):
        caplog.clear()
        update(
            tmp_path, forget_users=["no user", "private"], drop_items=["no item", "i3"], restore_items="i4"
        )
        assert all(f"'{id_text}'" in caplog.text for id_text in ("no user", "no item", "i4"))
        assert "private" not in Recommender.load(tmp_path).users and "i3" not in get_recommended_items(
            tmp_path
        )
    assert (
        "already forgotten: 'no user', 'private'" in caplog.text
        and "2 item(s) were already dropped" in caplog.text
    )


@pytest.mark.parametrize(
    "text",
    [
        "private\nu2\n",
        "\ufeffuser_id\r\nprivate\r\n\r\n u2 \r\n",
        '"private"\n"u2"',
        "when,user\n2024-01-01,private\n2024-01-02,u2\n",
    ],
)
def test_ids_come_from_a_file_with_or_without_a_header(tmp_path, text):
    before = train_quickly(REVIEWS, "popular", out=tmp_path / "bundle")
    (tmp_path / "ids.txt").write_bytes(text.encode())
    update(tmp_path / "bundle", forget_users=tmp_path / "ids.txt")
    assert set(before.users) - set(Recommender.load(tmp_path / "bundle").users) == {"private", "u2"}


def test_a_file_of_ids_may_be_empty_but_must_not_be_ambiguous(tmp_path):
    train_quickly(REVIEWS, "popular", out=(bundle := tmp_path / "bundle"))
    (file := tmp_path / "ids.csv").write_text("")
    assert update(bundle, forget_users=file) == versions(bundle)[-1].name
    file.write_text("email,reason\nprivate,asked\n")
    with pytest.raises(InputError, match="no user column"):
        update(bundle, forget_users=file)


@pytest.mark.parametrize("damage", ["deleted", "damaged"])
def test_forgetting_works_after_an_old_version_is_lost(tmp_path, caplog, damage):
    train_quickly(REVIEWS, out=tmp_path)
    first, model_file = versions(tmp_path)[0].name, next(tmp_path.rglob("*model.safetensors"))
    train_quickly(REVIEWS, out=tmp_path)
    shutil.rmtree(tmp_path / "versions" / first) if damage == "deleted" else model_file.write_bytes(
        b"truncated"
    )
    update(tmp_path, forget_users="private")
    assert first in caplog.text and first not in [version.name for version in versions(tmp_path)]
    assert find_files_with_ids(tmp_path, "private") == [] and get_recommended_items(tmp_path)


def test_removals_apply_even_if_their_update_is_held_back(tmp_path):
    train_quickly(REVIEWS, out=tmp_path, hold=True)
    update(tmp_path, forget_users="u2")
    promote(tmp_path)
    with pytest.raises(HeldBackError):
        update(
            tmp_path,
            reviews=REVIEWS.assign(item=REVIEWS.item.str.upper()),
            forget_users="private",
            drop_items="i3",
        )
    assert not {"u2", "private"} & set(
        Recommender.load(tmp_path).users
    ) and "i3" not in get_recommended_items(tmp_path)
    assert find_files_with_ids(tmp_path, "private") == []


@pytest.mark.parametrize("is_killed", [False, True])
@pytest.mark.parametrize("directory", ["bundle/checkpoints", "elsewhere"])
def test_forgetting_deletes_the_checkpoints_of_a_run_that_stopped(
    tmp_path, monkeypatch, directory, is_killed
):
    train_quickly(REVIEWS, out=tmp_path / "bundle")
    monkeypatch.setattr(train, "assemble_bundle", None)
    with pytest.raises(TypeError):
        train_quickly(
            REVIEWS, "mf", out=tmp_path / "bundle", checkpoints=tmp_path / directory, checkpoint_seconds=0
        )
    assert read_all_files(tmp_path / directory)
    commit_change = update_commit.commit_change
    if is_killed:  # right after the pointer is written
        monkeypatch.setattr(
            update_commit, "commit_change", lambda *arguments: sys.exit(commit_change(*arguments))
        )
    with pytest.raises(SystemExit) if is_killed else nullcontext():
        update(tmp_path / "bundle", forget_users="private")
    assert "private" not in Recommender.load(tmp_path / "bundle").users and not read_all_files(
        tmp_path / directory
    )


def test_checkpoints_that_a_versioned_bucket_retains_are_reported(bucket, tmp_path, caplog):
    bucket.enable_versioning()
    train_quickly(REVIEWS, retriever="popular", out=tmp_path, checkpoints="s3://bucket/checkpoints")
    bucket.fs.pipe(f"bucket/checkpoints/{'0' * 20}/1-worker0.safetensors", b"private")
    bucket.refusal = lambda method, path, query: "version" in query and (403, "AccessDenied")
    update(tmp_path, forget_users="private")
    assert "s3://bucket/checkpoints" in caplog.text and "s3:DeleteObjectVersion" in caplog.text


@pytest.mark.parametrize("forget_before_save", [1, 2])
def test_a_running_training_writes_no_checkpoint_after_a_forget(tmp_path, monkeypatch, forget_before_save):
    train_quickly(REVIEWS, retriever="popular", out=tmp_path)
    save, save_numbers, directory = Checkpoints.save, count(1), str(tmp_path / "checkpoints")

    def forget_and_save(*arguments):
        if next(save_numbers) == forget_before_save:
            update(tmp_path, forget_users="private")
        return save(*arguments)

    monkeypatch.setattr(Checkpoints, "save", forget_and_save)
    monkeypatch.setattr(train, "assemble_bundle", lambda *arguments: sys.exit())
    with pytest.raises(SystemExit):
        train_quickly(
            REVIEWS, "mf", retriever="popular", out=tmp_path, checkpoints=directory, checkpoint_seconds=0
        )
    assert next(save_numbers) > 3 and list_checkpoint_files(directory) == []


@pytest.mark.usefixtures("cluster")
@pytest.mark.slow
def test_removals_and_events_apply_through_ray_data(tmp_path):
    train_quickly(REVIEWS, out=tmp_path)
    update(tmp_path, forget_users="private")
    events = pd.concat([REVIEWS, REVIEWS[:40], REVIEWS[:9].assign(user="")]).assign(event="view")
    distributed = train_quickly(REVIEWS, events=events, retriever="popular", workers=2, out=tmp_path)
    local = train_quickly(REVIEWS, events=events, retriever="popular", out=tmp_path)
    assert distributed.users == local.users and "private" not in distributed.users
    assert (
        distributed.bundle.history.count.max() == 2
        and (distributed.bundle.anonymous == local.bundle.anonymous).all()
    )
    assert_frame_equal(distributed.recommend(distributed.users), local.recommend(local.users), atol=1e-4)
