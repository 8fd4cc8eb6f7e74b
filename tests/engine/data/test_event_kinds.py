"""The signed weights of event kinds."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine.data.event_kinds import MAX_DEFAULT_WEIGHT, compute_event_weights, infer_sign, normalize_kind
from tests.commands import run_cli

NAMES_BY_SIGN = {
    -1: "dislike, Disliked, not_interested, NotInterested, not interested, dismiss, dismissed, hide, hidden, "
    "hide_item, skip, skipped, track_skip, remove_from_cart, removeFromCart, remove-from-cart, cart_remove, "
    "cartRemoved, return, returned, returns, order_returned, refund, refunded, cancel, cancelled, canceled, "
    "cancellation, BookingCancelled, thumbs_down, downvote, swipe_left, unlike, unfavorite, block, reject",
    0: "impression, Impressions, ad_impression, shown, displayed, exposure, not_clicked, no_click",
    1: "view, click, purchase, like, event, return_visit, returning_user, skip_intro, skip_ad, unhide, "
    "view_return_policy, free_cancellation_click, not_skipped, banner_click, impression_click, show_phone, "
    "view_report, blockbuster, unlock, bookmark, pv, 4",
}


@pytest.mark.parametrize("sign", NAMES_BY_SIGN)
def test_a_name_gives_its_sign(sign):
    names = NAMES_BY_SIGN[sign].split(", ")
    assert [name for name in names if infer_sign(normalize_kind(name)) != sign] == []


def test_rarity_raises_only_kinds_that_are_known_to_show_intent():
    counts = {"impression": 10**6, "view": 20_000, "addtocart": 2000, "booking": 10, "mystery": 5, "hide": 9}
    weights, review_weight = compute_event_weights(counts | {"booking_failed": 3}, 5000, {})
    assert review_weight == 4
    assert weights == {
        "impression": 0,
        "view": 1,
        "addtocart": 10,
        "booking": MAX_DEFAULT_WEIGHT,
        "mystery": 1,
        "hide": -1,
        "booking_failed": 1,
    }


@given(
    st.dictionaries(st.sampled_from(["view", "buy", "skip", "shown", "x"]), st.integers(1, 10**6)),
    st.dictionaries(st.sampled_from(["view", "buy", "skip", "y"]), st.floats(-9, 9)),
)
def test_an_override_replaces_the_default_and_changes_no_other_sign(row_counts, overrides):
    weights, _ = compute_event_weights(row_counts, 0, overrides)
    assert weights.keys() == row_counts.keys() | overrides.keys()
    for kind, weight in weights.items():
        if kind in overrides:
            assert weight == overrides[kind]
        else:
            assert (weight > 0) - (weight < 0) == infer_sign(kind)


def test_inspect_shows_the_sign_and_weight_of_each_kind(tmp_path):
    kinds = ["view"] * 4 + ["impression"] * 3 + ["purchase"] * 2 + ["dislike", "meh"]
    (path := tmp_path / "events.csv").write_text("user,item,event\n" + "".join(f"a,b,{k}\n" for k in kinds))
    rows = [
        line.split() for line in run_cli("inspect", path, "--event-weight", "meh=-2.5").stdout.splitlines()
    ]
    assert rows[rows.index(["kind", "sign", "weight"]) :][2:7] == [
        ["view", "positive", "1"],
        ["impression", "neutral", "0"],
        ["purchase", "positive", "2"],
        ["dislike", "negative", "-1"],
        ["meh", "negative", "-2.5"],
    ]
