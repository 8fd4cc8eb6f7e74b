"""The effect of negative events on recommendations: for the user who gave them, and for all users."""

from engine.bundle.contents import Bundle
from engine.core.arrays import Array
from engine.data.interactions import Histories

_PRIOR_PREFERENCE_COUNT = 2  # a pseudo-count, so that one rejection does not rule out a new item


def compute_acceptance_rates(bundle: Bundle) -> Array | None:
    """Return (I,) preferences / (preferences + weighted rejections) in `bundle`; None if all are 1."""
    if not bundle.rejections_per_item.any():
        return None
    preferences = bundle.preferences_per_item + _PRIOR_PREFERENCE_COUNT
    return preferences / (preferences + bundle.rejections_per_item)


def select_rejections(bundle: Bundle, history: Histories) -> Histories | None:
    """Return the rows of `history` that reject an item under the rules of `bundle`; None if none does."""
    if not history.kind.any() or not (is_rejection := bundle.feedback.find_rejections(history)).any():
        return None
    return history.select_rows(is_rejection)
