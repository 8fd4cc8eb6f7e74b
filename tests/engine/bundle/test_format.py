"""Bundles that a release saved. They are never regenerated: a change that breaks them needs a migration."""

import shutil
from pathlib import Path

import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

from engine import Recommender, prune, update, versions
from tests.engine.bundle.stored_files import find_files_with_ids

RELEASED_BUNDLES = sorted(Path(__file__).parent.glob("format*/*/"))


def test_the_released_bundles_are_present():
    assert len(RELEASED_BUNDLES) >= 19


@pytest.mark.parametrize("directory", RELEASED_BUNDLES, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_a_released_bundle_loads_and_gives_its_stored_answers(directory):
    model, expected = Recommender.load(directory), pd.read_parquet(directory / "answers.parquet")
    ratings = [{"item": "i3", "overall": 5, "criteria": {"food": 4}}]
    # The answers of formats 1 to 3 do not demote predicted dislikes, and a boost disables that.
    options = {"boost": dict.fromkeys(model.items, 1 + 1e-9)} if directory.parent.name < "format4" else {}
    actual = (
        model.recommend(["u1", "u2", "new"], k=3, **options),
        model.recommend("u4", 3, ratings=ratings, filter={"city": "Rome"}, **options),
    )
    assert_frame_equal(
        pd.concat(actual, ignore_index=True)[list(expected)], expected, atol=1e-4, check_dtype=False
    )


@pytest.mark.parametrize("name", ["hybrid", "implicit-mf"])
def test_a_bundle_of_format_1_accepts_every_change_and_keeps_its_versions(name, tmp_path):
    bundle = shutil.copytree(Path(__file__).parent / "format1" / name, tmp_path / "bundle")
    (bundle / "answers.parquet").unlink()
    (first,) = (bundle / "versions").iterdir()
    rolled_back = shutil.copytree(first, first.with_name("20270102T120000Z-0123abcd"))
    (checkpoint := tmp_path / "bundle.checkpoints" / ("0" * 20) / "1-worker0.safetensors").parent.mkdir(
        parents=True
    )
    checkpoint.touch()
    before = Recommender.load(bundle)
    assert [(version.status, version.users) for version in versions(bundle)] == [
        (status, len(before.users)) for status in ("live", "set aside")
    ]
    update(bundle, reviews=pd.DataFrame({"user": ["ana"], "item": "i1", "overall": 5}), drop_items="i19")
    update(bundle, forget_users="u13", restore_items="i19")
    assert (
        find_files_with_ids(bundle, "u13") == []
        and not checkpoint.exists()
        and "ana" in Recommender.load(bundle).users
    )
    for version_directory in (first, rolled_back):
        assert_frame_equal(
            Recommender.load(bundle, version_directory.name).recommend("u1"), before.recommend("u1")
        )
    shutil.rmtree(first)
    assert len(prune(bundle, 1)) == 3 and len(Recommender.load(bundle).users) == len(before.users)


@pytest.mark.parametrize("format_number", [2, 3, 4])
def test_a_released_hybrid_keeps_its_drift_and_its_given_criteria(format_number):
    directory = Path(__file__).parent / f"format{format_number}" / "hybrid"
    model, pairs = Recommender.load(directory), pd.read_parquet(directory / "pairs.parquet")
    actual = model.predict(pairs, given_criteria=True).overall
    assert actual.tolist() == pytest.approx(pairs.expected.tolist(), abs=1e-4)


def test_a_bundle_of_format_2_keeps_its_removals_and_answers_through_changes(tmp_path):
    bundle = shutil.copytree(Path(__file__).parent / "format2" / "hybrid", tmp_path / "bundle")
    pairs, before = pd.read_parquet(bundle / "pairs.parquet"), Recommender.load(bundle)
    update(bundle, events=pd.DataFrame({"user": ["bo"], "item": "i1"}))
    update(bundle, forget_users="u114")
    model = Recommender.load(bundle)
    assert_frame_equal(model.predict(pairs, given_criteria=True), before.predict(pairs, given_criteria=True))
    assert "bo" in model.users and find_files_with_ids(bundle, "u114") == []
    assert "ana" in model.users and "u13" not in model.users and model.recommend(only=["i19"]).empty


@pytest.mark.parametrize("is_rewritten", [False, True])
def test_the_negative_events_of_a_format_3_bundle_get_their_sign(tmp_path, is_rewritten):
    """Its 40 `not_interested` events ranked i7 fifth of 20. It holds one undated update twice."""
    bundle = shutil.copytree(Path(__file__).parent / "negative_events_format3", tmp_path / "bundle")
    if is_rewritten:
        update(bundle, forget_users="v0")
    model = Recommender.load(bundle)
    assert model.bundle.history.count.sum() == 418 - is_rewritten
    assert model.recommend(k=20).item.iloc[-1] == "i7"
    for user, rejected_item in (("ana", "i4"), ("bo", "i3"), ("v1", "i7")):
        actual = model.recommend(user, 20, include_rated=True, explain=True)
        assert set(model.items) - set(actual.item) == {rejected_item}
        assert rejected_item not in actual.because.sum()
