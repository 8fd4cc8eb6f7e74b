"""Undated events: a file that is given again counts once, and a repeated action counts each time."""

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from engine import Recommender, promote, rollback, update
from engine.bundle import update_commit
from tests.planted import generate_planted_events, train_quickly

VIEWS = generate_planted_events().drop(columns="timestamp")


def create_views(*pairs):
    return pd.DataFrame(pairs, columns=["user", "item"]).assign(event="view")


def count_events(bundle):
    """Return the events in `bundle`, including repeats and anonymous rows."""
    loaded = Recommender.load(bundle).bundle
    return int(loaded.history.count.sum()) + len(loaded.anonymous)


@pytest.mark.parametrize("max_pending_updates", [0, 250])
def test_repeats_add_up_and_replays_do_not(tmp_path, monkeypatch, max_pending_updates):
    monkeypatch.setattr(update_commit, "_MAX_PENDING_UPDATES", max_pending_updates)
    train_quickly(VIEWS, "popular", out=tmp_path)
    monday = create_views(("ana", "i1"), (None, "i2"), ("bo", "i3"))
    tuesday = create_views(("ana", "i1"), (None, "i2"), ("bo", "i4"))
    grown = pd.concat([tuesday, create_views(("ana", "i1"))])
    steps = [(monday, 3), (monday, 3), (tuesday, 6), (monday[::-1], 6), (grown, 7), (tuesday, 7), (VIEWS, 7)]
    for events, expected_increase in steps:
        update(tmp_path, events=events)
        assert count_events(tmp_path) == len(VIEWS) + expected_increase


def test_each_file_of_a_training_is_recognised_even_after_a_user_is_forgotten(tmp_path):
    (logs := tmp_path / "logs").mkdir()
    VIEWS[:1000].to_csv(logs / "1.csv", index=False)
    VIEWS[1000:].to_csv(logs / "2.csv", index=False)
    train_quickly(logs, "popular", out=(bundle := tmp_path / "bundle"))
    update(bundle, forget_users=VIEWS.user[1000])
    expected = count_events(bundle)
    create_views(("u0", "i0"), ("u0", "i0")).to_csv(logs / "3.csv", index=False)
    update(bundle, events=logs)
    assert count_events(bundle) == expected + 2


def test_a_full_export_of_cumulative_counts_replaces_the_smaller_counts(tmp_path):
    plays = VIEWS[VIEWS.event == "view"].assign(plays=2)
    train_quickly(plays, "popular", out=tmp_path)
    update(tmp_path, events=plays.assign(plays=3)[::-1])
    assert count_events(tmp_path) == 3 * len(plays)


def test_a_file_that_was_rolled_back_counts_when_it_is_given_again(tmp_path):
    train_quickly(VIEWS, "popular", out=tmp_path)
    update(tmp_path, events=VIEWS[5:8])
    rollback(tmp_path)
    update(tmp_path, events=VIEWS[5:8])
    assert count_events(tmp_path) == len(VIEWS) + 3


def test_an_update_that_carries_over_to_a_training_of_the_same_file_counts_once(tmp_path):
    train_quickly(VIEWS, "popular", out=tmp_path)
    train_quickly([VIEWS, VIEWS[5:8]], "popular", out=tmp_path, hold=True)
    update(tmp_path, events=VIEWS[5:8])
    promote(tmp_path)
    assert count_events(tmp_path) == len(VIEWS) + 3


@settings(max_examples=15)
@given(
    st.lists(st.sampled_from(["i1", "i2"]), min_size=1, max_size=8), st.lists(st.integers(1, 8), max_size=3)
)
def test_a_growing_file_counts_each_row_once(tmp_path_factory, items, lengths):
    bundle, log = tmp_path_factory.mktemp("bundle"), create_views(*(("ana", item) for item in items))
    train_quickly(create_views(("bo", "i1"), ("bo", "i2")), "popular", out=bundle)
    for length in [*sorted(lengths), len(log)]:
        update(bundle, events=log[:length])
    assert count_events(bundle) == 2 + len(log)
