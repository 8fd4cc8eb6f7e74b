"""Step 3, validate: check each rating column once, using the summary of all clean blocks."""

import shlex
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from engine.core.arrays import Array
from engine.core.errors import InputError, format_names
from engine.data.clean import describe_row, drop_excluded_rows
from engine.data.diagnostics import Diagnostics
from engine.data.read import Reviews
from engine.data.summary import ColumnSummary, Summary, combine_summaries, summarise_block
from engine.data.vocabulary import find_indices

# Applies a function to every clean block and yields its results, which are small, in any order.
Scan = Callable[[Callable[[pa.Table], Any]], Iterable[Any]]

MAX_KINDS = 64
_MIN_CORRELATION = 0.2
_LARGE_SAMPLE_SIZE = 200  # in a smaller sample, a rating level may be absent at random
_MIN_ZERO_COUNT = 10
_MAX_OUTLIER_SHARE = 0.005
_MIN_SAMPLE_SIZE = 30
_STANDARD_MAXIMA = (5, 10, 100)
_MIN_SHARED_ACCOUNT_REVIEWS = 200
_MAX_SCANNED_USERS = 100
_MAX_SHARED_ACCOUNTS = 10


def validate(reviews: Reviews, scan: Scan) -> tuple[Summary, Diagnostics]:
    """Return the summary of `reviews` and their diagnostics. `scan` maps a function over the clean blocks."""
    layout, options = reviews.layout, reviews.layout.options
    summary = combine_summaries(scan(partial(summarise_block, rating_count=len(layout.ratings))))
    diagnostics = Diagnostics(reviews.partition_names, summary.left_out)
    if not summary.row_count:
        raise InputError(f"No row can be used: each has {' or '.join(summary.left_out)}.")
    if layout.overall and summary.kind_counts and len(reviews.tables) == 1:
        diagnostics.warnings.append(
            f"{summary.kind_counts.total():,} rows have no overall rating, and count as events."
        )
    if summary.anonymous_event_count:
        diagnostics.warnings.append(_describe_anonymous_events(reviews, summary))
    if len(summary.kind_counts) > MAX_KINDS:
        diagnostics.problems.append(describe_too_many_kinds(summary.kind_counts))
    columns = dict(zip(layout.ratings, summary.columns, strict=True))
    for name in layout.criteria:
        column, overall = columns[name], summary.columns[0]
        is_inferred = options.criteria is None and not options.get_scale(name)
        if not column.count:
            diagnostics.rejected_criteria[name] = "it has no values"
        elif is_inferred and (reason := _explain_rejection(column, overall)):
            diagnostics.rejected_criteria[name] = reason
        elif is_inferred and _is_uncorrelated(column, overall):
            diagnostics.warnings.append(
                f"{name!r} is used as a criterion, but does not follow the overall rating; see --criteria."
            )
    used = {
        name: column
        for name, column in columns.items()
        if column.count and name not in diagnostics.rejected_criteria
    }
    unscaled_names = [name for name in used if not options.get_scale(name)]
    if layout.overall in unscaled_names and _is_count_like(overall := used[unscaled_names[0]]):
        diagnostics.problems.append(
            f"{layout.overall!r} runs from {overall.lowest[0]:g} to {overall.highest[0]:g}, like counts and "
            f"not ratings. If the rows are events, pass --overall-col '' --count-col "
            f"{shlex.quote(unscaled_names.pop(0))}; if they are ratings, pass --scale LOW:HIGH."
        )
    diagnostics.problems += _check_missing_codes(used, unscaled_names)
    for name in unscaled_names:
        diagnostics.problems += _check_outliers(name, used[name], reviews.partition_names)
    if summary.review_count and not options.keep_latest:
        diagnostics.problems += _check_shared_accounts(summary.users, scan)
    return summary, diagnostics


def _describe_anonymous_events(reviews: Reviews, summary: Summary) -> str:
    message = (
        f"{summary.anonymous_event_count:,} of {summary.kind_counts.total():,} events have no user, "
        "so they count only "
        "towards their items."
    )
    if name := reviews.tables[-1].layout.fallback_user:
        message += f" If {name!r} identifies their visitors, pass --user-col {shlex.quote(name)}."
    return message


def describe_too_many_kinds(kinds: Iterable[str]) -> str:
    """Return the error message for more than `MAX_KINDS` distinct `kinds`."""
    return (
        f"There are more than {MAX_KINDS} kinds of event, such as {format_names(kinds, 3)}. Name a column of "
        "kinds such as view and purchase with --event-col, or pass --event-col '' for none."
    )


def _explain_rejection(column: ColumnSummary, overall: ColumnSummary) -> str | None:
    """A criterion shares the overall rating's scale, or has another rating scale and correlates with it."""
    values, reference = _select_inliers(column), _select_inliers(overall)
    low, high = values[0], values[-1]
    if low >= reference[0] and high <= reference[-1] and (high > 1 or reference[-1] <= 1):
        return None
    if low == 0 and np.isin(values, (0, 1)).all():
        return "it is a flag, of 0 or 1"
    if not -100 <= low <= high <= 100:
        return f"its values, {low:g} to {high:g}, are not a rating scale"
    if column.count < _MIN_SAMPLE_SIZE or column.correlation >= _MIN_CORRELATION or high == reference[-1]:
        return None
    return f"its values, {low:g} to {high:g}, are on another scale and do not follow the overall rating"


def _is_count_like(column: ColumnSummary) -> bool:
    """Whether the values exceed any rating scale, or are mostly small with a long tail."""
    values = _select_inliers(column)
    has_long_tail = len(values) > 13 and values[-1] > max(13, 5 * column.means[0])
    return bool(values[0] >= 0 and (values[-1] > 100 or has_long_tail))


def _is_uncorrelated(column: ColumnSummary, overall: ColumnSummary) -> bool:
    return column.count >= _LARGE_SAMPLE_SIZE and len(overall.values) > 1 and abs(column.correlation) < 0.1


def _find_codes(values: Array) -> list[float]:
    """Find missing-value codes: one negative value below an asymmetric scale, or 9, 99, ... far above it."""
    codes = []
    if len(values) > 2 and values[0] < 0 <= values[1] and -values[0] != values[-1]:
        codes.append(float(values[0]))
    if (
        len(values) - len(codes) > 2
        and values[-1] in (9, 99, 999, 9999)
        and values[-1] >= 1.8 * values[-2] >= 9
    ):
        codes.append(float(values[-1]))
    return codes


def _select_inliers(column: ColumnSummary) -> Array:
    """Return the column's sorted distinct values, without missing-value codes and outliers."""
    is_kept = ~np.isin(column.values, _find_codes(column.values))
    values, counts = column.values[is_kept], column.counts[is_kept]
    max_tail_count = max(1, _MAX_OUTLIER_SHARE * column.count) if column.count >= _MIN_SAMPLE_SIZE else 0
    # Start from the values between the two tails, each of which holds at most `max_tail_count` rows.
    first = min(int(np.searchsorted(counts.cumsum(), max_tail_count, "right")), len(values) - 1)
    last = max(len(values) - 1 - int(np.searchsorted(counts[::-1].cumsum(), max_tail_count, "right")), first)
    max_gap = (values[last] - values[first]) / 2
    # Extend to rare values that are near, or within 0 to 5, but not past a well-used standard maximum.
    while first and (values[first - 1] >= 0 or values[first] - values[first - 1] < max_gap):
        first -= 1
    while last + 1 < len(values):
        is_past_maximum = values[last] in _STANDARD_MAXIMA and counts[last] > 20 * counts[last + 1 :].sum()
        if values[last + 1] > 5 and (is_past_maximum or values[last + 1] - values[last] >= max_gap):
            break
        last += 1
    return values[first : last + 1]


def _check_outliers(name: str, column: ColumnSummary, partition_names: list[str]) -> list[str]:
    inliers, codes = _select_inliers(column), _find_codes(column.values)
    low, high = inliers[0], inliers[-1]
    is_outlier = (column.values < low) | (column.values > high)
    for value, order in (column.highest, column.lowest):
        if value not in codes and not low <= value <= high:
            outliers = ",".join(f"{outlier:g}" for outlier in column.values[is_outlier][:10])
            scale = shlex.quote(f"{name}={column.values[0]:g}:{column.values[-1]:g}")
            return [
                f"In {describe_row(order, partition_names)}, "
                f"{name!r} is {value:g}, but all except {column.counts[is_outlier].sum():,.0f} of its "
                f"{column.count:,} values are from {low:g} to {high:g}. Correct it, pass "
                f"--missing={outliers} to count it as not rated, or pass --scale {scale} if it is a rating."
            ]
    return []


def _check_missing_codes(columns: dict[str, ColumnSummary], unscaled_names: list[str]) -> list[str]:
    """Report the values that look like a code for "not rated"."""
    inliers = {name: _select_inliers(column) for name, column in columns.items()}
    # On a scale of 5 or more, 0 is a code if a well-filled column with the same maximum starts at 1.
    one_based_maxima = {
        values[-1]
        for name, values in inliers.items()
        if columns[name].count >= _LARGE_SAMPLE_SIZE and values[0] == 1
    }
    codes_by_name = {}
    for name in unscaled_names:
        column, values = columns[name], inliers[name]
        codes = _find_codes(column.values)
        is_zero_based = values[0] == 0 and 5 <= values[-1] <= 13
        is_code = is_zero_based and (
            values[-1] in one_based_maxima or _is_zero_uninformative(column) or _is_zero_inflated(column)
        )
        if is_code or (values[0] == 0 and _is_zero_isolated(column)):
            codes.append(0.0)
        if codes:
            codes_by_name[name] = codes
    if not codes_by_name:
        return []
    all_codes = ",".join(f"{code:g}" for code in sorted(set().union(*codes_by_name.values())))
    return [
        f"The values {all_codes} in {format_names(codes_by_name)} look like codes among the ratings. If they "
        f"mean 'not rated', pass --missing={all_codes}; if they are ratings, pass --scale LOW:HIGH."
    ]


def _is_zero_uninformative(column: ColumnSummary) -> bool:
    """Whether a criterion correlates with the overall rating, but its zeros do not lower that rating."""
    nonzero, (zero_count, _, overall_sum) = column.exclude_zeros(), column.at_zero[0]
    if not zero_count or nonzero.count < _MIN_SAMPLE_SIZE or nonzero.correlation < 2 * _MIN_CORRELATION:
        return False
    expected_drop = nonzero.means[0] * nonzero.covariance[0, 1] / nonzero.covariance[0, 0]  # by regression
    observed_drop = nonzero.means[1] - overall_sum / zero_count
    margin = 3 * np.sqrt(nonzero.covariance[1, 1] / zero_count)  # three standard errors
    return bool(observed_drop < min(0.4 * expected_drop, expected_drop - margin))


def _is_zero_inflated(column: ColumnSummary) -> bool:
    """Whether zeros are far more frequent than the lowest rating, or a gap separates them from it."""
    values, counts = column.values[column.values > 0], column.counts[column.values > 0]
    zero_count = column.at_zero[0, 0]
    if zero_count < _MIN_ZERO_COUNT or len(values) < 3:
        return False
    has_gap = values[0] >= max(3, 3 * np.diff(values).min())
    return bool(has_gap or zero_count > 3 * counts[values <= max(values[0], 1)].sum() + _MIN_ZERO_COUNT)


def _is_zero_isolated(column: ColumnSummary) -> bool:
    """Whether the level above 0 never occurs, although 0 is the mode or outnumbers the next value."""
    values, counts = column.values[column.values > 0], column.counts[column.values > 0]
    zero_count = column.at_zero[0, 0]
    if len(values) < 3 or values[0] < max(1, 2 * np.diff(values).min()):
        return False
    is_mode = zero_count >= max(counts.max(), _MIN_ZERO_COUNT / 2)
    return bool(is_mode or (values[-1] <= 13 and zero_count >= max(counts[0], _MIN_ZERO_COUNT)))


def _check_shared_accounts(users: pa.Table, scan: Scan) -> list[str]:
    """Report ids that review the same items repeatedly. Only the most active users' rows are rescanned."""
    active = users.filter(pc.field("count") >= _MIN_SHARED_ACCOUNT_REVIEWS)
    active_ids = active.sort_by([("count", "descending"), ("id", "ascending")])["id"][:_MAX_SCANNED_USERS]
    if not len(active_ids):
        return []
    pairs = pa.concat_tables(scan(partial(_count_reviews_by_pair, users=active_ids.combine_chunks())))
    totals = pairs.group_by("user").aggregate([("count_all", "sum"), ("item", "count_distinct")])
    totals = totals.sort_by([("count_all_sum", "descending"), ("user", "ascending")])
    shared_counts = {
        row["user"]: row["count_all_sum"]
        for row in totals.to_pylist()
        if row["count_all_sum"] >= max(_MIN_SHARED_ACCOUNT_REVIEWS, 3 * row["item_count_distinct"])
    }
    # If many users repeat items, as at a canteen, repetition is normal for this data.
    if not 0 < len(shared_counts) <= _MAX_SHARED_ACCOUNTS:
        return []
    advice = " ".join(f"--anonymous {shlex.quote(user)}" for user in shared_counts)
    return [
        f"The user ids {format_names(shared_counts)} hold {sum(shared_counts.values()):,} reviews and "
        "repeat the "
        f"same items, like placeholders for anonymous reviews. If so, pass {advice}; if they are real users, "
        "--keep-latest counts only their latest review of each item."
    ]


def _count_reviews_by_pair(table: pa.Table, users: pa.Array) -> pa.Table:
    table = drop_excluded_rows(table)
    is_selected = (find_indices(table["user"], users) >= 0) & np.asarray(table["kind"].is_null())
    pairs = table.select(["user", "item"]).filter(is_selected)
    counts = pairs.group_by(["user", "item"]).aggregate([([], "count_all")])
    return counts.cast(pa.schema({"user": pa.string(), "item": pa.string(), "count_all": pa.int64()}))
