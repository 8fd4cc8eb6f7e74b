"""Merging new interactions into stored histories. This runs at load, so it is part of the format."""

from dataclasses import replace
from itertools import chain

import numpy as np

from engine.core.arrays import Array, compute_offsets, encode_pairs, find_run_starts
from engine.data.feedback import FeedbackRules
from engine.data.interactions import INTERACTION_COLUMNS, REVIEW, Histories, Interactions
from engine.data.user_batches import HistoryChange

_MAX_CLOCK_SKEW_SECONDS = 2 * 86400  # a date this far ahead may be today's in another time zone


def merge_histories(
    history: Histories,
    updates: list[tuple[Interactions, float]],
    sequence: Array,
    is_increment: Array,
    feedback: FeedbackRules,
) -> HistoryChange:
    """Keep the latest review of each user and item, and of equal events the largest count plus increments.

    Args:
        history: the stored histories of all users.
        updates: each update's deduplicated rows, N in all, and the Unix time at which it was made.
        sequence: (N,) the input order of those rows.
        is_increment: (N,) bool, the events whose count adds to a stored one.
        feedback: the signs of the event kinds.

    Returns:
        The change to the users whose histories differ afterwards.
    """
    new = Interactions.concatenate(*(rows for rows, _ in updates))
    is_anonymous = new.user < 0  # each anonymous row is a user of its own
    user_keys = np.where(is_anonymous, -is_anonymous.cumsum(dtype=np.int32), new.user)
    distinct_keys, local_users = np.unique(user_keys, return_inverse=True)
    users = distinct_keys.clip(min=-1)
    before = history.select_users(np.where(users < len(history), users, -1))
    old = before.to_interactions()
    rows = Interactions.concatenate(
        old, replace(new, user=local_users.astype(np.int32), user_count=len(users))
    )

    stored_times, effective_times = _resolve_review_times(history, old, updates)
    increments = rows.count * np.append(np.zeros(len(old)), is_increment).astype(np.float32)
    merged, kept = replace(rows, time=effective_times, count=rows.count - increments).deduplicate(np.maximum)
    if is_increment.any():
        merged.count[:] += replace(rows, time=effective_times, count=increments).deduplicate()[0].count
    times = stored_times[kept]
    is_removed, is_added = old.kind == REVIEW, (kept >= len(old)) & (merged.kind == REVIEW)
    is_removed[kept[kept < len(old)]] = False

    # A review that repeats the stored one changes nothing.
    merged = replace(merged, time=rows.time[kept])
    old_indices, merged_indices = _find_repeated_reviews(old, np.flatnonzero(is_removed), merged)
    is_removed[old_indices] = is_added[merged_indices] = False
    times[merged_indices] = old.time[old_indices]

    if feedback.has_non_positive_events(merged):
        sequence = _backdate_replayed_rows(rows, np.append(np.full(len(old), -1), sequence))
        merged = feedback.mark_withdrawn(merged, sequence[kept])
    after = replace(merged, time=times, user_count=len(users)).to_histories()
    is_changed = after.select_rows(is_added).lengths > 0
    is_changed |= _sum_counts(before) != _sum_counts(after)
    return HistoryChange(users, before, after, is_removed, is_added).select_users(is_changed)


def splice_histories(history: Histories, users: Array, replacements: Histories, user_count: int) -> Histories:
    """Replace the histories of some users.

    Args:
        history: the histories of all stored users.
        users: (U,) ascending indices, which may include new users.
        replacements: their U histories.
        user_count: the number of users, including new ones.

    Returns:
        The histories of `user_count` users.
    """
    offsets = np.append(history.offsets, np.full(user_count - len(history), history.offsets[-1]))
    lengths = np.diff(offsets)
    lengths[users] = replacements.lengths
    starts, stops = np.append(0, offsets[users + 1]), np.append(offsets[users], offsets[-1])
    unchanged_slices = list(map(slice, starts.tolist(), stops.tolist()))
    columns = {}
    for name in INTERACTION_COLUMNS:
        old_column = getattr(history, name)
        old_parts = (old_column[rows] for rows in unchanged_slices)
        new_parts = np.split(getattr(replacements, name), replacements.offsets[1:])
        columns[name] = np.concatenate(list(chain.from_iterable(zip(old_parts, new_parts, strict=True))))
    return Histories(**columns, offsets=compute_offsets(lengths))


def _resolve_review_times(
    history: Histories, old: Interactions, updates: list[tuple[Interactions, float]]
) -> tuple[Array, Array]:
    """The times to store and the times to compare, for the rows of `old` and then of `updates`.

    A new undated review takes the latest time so far, and so replaces any earlier one. A future date is
    stored, but compares as that latest time too, so that a mistyped year cannot block a correction.
    """
    first_update_time = updates[0][1]
    latest_time = _find_latest_time(history.time, first_update_time)
    stored_times = [old.time]
    effective_times = [np.where(_is_future_review(old, first_update_time), latest_time, old.time)]
    for rows, update_time in updates:
        latest_time = np.fmax(latest_time, _find_latest_time(rows.time, update_time))
        stored_times.append(np.where((rows.kind == REVIEW) & np.isnan(rows.time), latest_time, rows.time))
        effective_times.append(np.where(_is_future_review(rows, update_time), latest_time, stored_times[-1]))
    return np.concatenate(stored_times), np.concatenate(effective_times)


def _find_latest_time(times: Array, now: float) -> float:
    """The latest of `times` that is not in the future; NaN if there is none."""
    return float(np.fmax.reduce(times, where=times <= now + _MAX_CLOCK_SKEW_SECONDS, initial=np.nan))


def _is_future_review(rows: Interactions, now: float) -> Array:
    return (rows.kind == REVIEW) & (rows.time > now + _MAX_CLOCK_SKEW_SECONDS)


def _find_repeated_reviews(old: Interactions, replaced: Array, merged: Interactions) -> tuple[Array, Array]:
    """The indices in `old` and in `merged` of the `replaced` reviews whose replacement is the same review."""
    replaced_keys = encode_pairs(old.user[replaced], old.item[replaced])
    replacements = encode_pairs(merged.user, merged.item).searchsorted(replaced_keys)
    is_repeated = np.isclose(old.values[replaced], merged.values[replacements], 0, 0, equal_nan=True).all(1)
    is_repeated &= np.isnan(merged.time[replacements]) | (merged.time[replacements] == old.time[replaced])
    return replaced[is_repeated], replacements[is_repeated]


def _backdate_replayed_rows(rows: Interactions, sequence: Array) -> Array:
    """The (N,) `sequence`, in which a review or dated event that is given again keeps its first index."""
    is_review = rows.kind == REVIEW
    order = np.lexsort((sequence, np.where(is_review, 0, rows.time), rows.kind, rows.item, rows.user))
    rows = rows.select_rows(order)
    is_first = find_run_starts(rows.user, rows.item, rows.kind, *np.nan_to_num(rows.values, nan=np.inf).T)
    is_first |= find_run_starts(rows.time) & ~(is_review[order] & np.isnan(rows.time))
    backdated = np.empty_like(sequence)
    backdated[order] = sequence[order][is_first][is_first.cumsum() - 1]
    return backdated


def _sum_counts(histories: Histories) -> Array:
    return np.bincount(histories.user_index, histories.count, len(histories))
