"""Finds the side-table columns that were computed from the interactions, such as an average rating.

Such a column holds the ratings that a model is later tested on, so it is not used as a feature. It is
recognised by its name, or by comparing its values with per-id statistics of the interactions.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from engine.core.arrays import Array
from engine.data.clean import drop_excluded_rows, get_rating_column
from engine.data.column_names import normalize_name, strip_type_suffix, to_words
from engine.data.readers.values import to_numbers
from engine.data.schema import DerivedColumn, Schema
from engine.data.validate import Scan
from engine.data.vocabulary import find_indices

_RATING = r"(ratings?|reviews?|scores?|votes?)"
_INTERACTIONS = (
    r"(review|reviewer|rating|vote|view|click|purchase|order|booking|play|sale|like|interaction|checkin)s?"
)
_AGGREGATE_NAME = re.compile(
    rf"\b(avg|average|mean|median) ?((user|guest|customer|overall|star) )?({_RATING}|stars?|overall)\b"
    rf"|\b({_RATING}|stars?|overall) ?(avg|average|mean|median)\b"
    rf"|\b(n|nb|num|number|no|count|total) ?(of )?(user )?{_INTERACTIONS}(?<=s)$"
    rf"|\b{_INTERACTIONS} ?(count|cnt)\b"
    r"|^(ratings? number|reviews|ratings|votes|reviews per \w+|review scores? \w+)$"
)
# Ambiguous alone: a `rating` may be an age rating or an energy class.
_SUGGESTIVE_NAME = re.compile(rf"((user|guest|customer|overall|review) )?({_RATING}|popularity|count)")

_MAX_SAMPLE_SIZE, _MIN_SAMPLE_SIZE = 5000, 10  # ids
_MAX_LABELS = 12
_MIN_CORRELATION, _NEAR_PERFECT_CORRELATION = 0.65, 0.96
_MAX_RESIDUAL_RATIO = 0.6  # to the sampling variance; it is at least 1 for an independent attribute
_P_VALUE = 1e-4
_UNIT_FACTORS = np.array([1, 2, 10, 20, 1 / 2, 1 / 10, 1 / 20])  # between scales of 5, 10 and 100 points


@dataclass(frozen=True)
class _Statistic:
    """One aggregate of the interactions, for K ids.

    Attributes:
        values: (K,) a mean rating, NaN where there is none; or the square root of a count.
        variance: (K,) the sampling variance of each value.
        weight: (K,) its relative precision.
        rating_name: the rating column of a mean; None for a count.
    """

    description: str
    values: Array
    variance: Array
    weight: Array
    rating_name: str | None = None


def find_derived_columns(
    role: str,
    table: pa.Table,
    ids: pa.Array,
    rows: Array,
    schema: Schema,
    columns: tuple[int, ...],
    scan: Scan,
) -> tuple[DerivedColumn, ...]:
    """Return the columns of a side table that were computed from the interactions.

    Args:
        role: "item" or "user".
        table, ids: the side table, and the id of each of its rows.
        rows: (R,) the sorted indices of the ids that have interactions.
        schema, columns: the schema, and the clean column of each of its ratings.
        scan: over the clean blocks. It is called once at most, and only if a column can be compared.
    """
    reasons = {name: "its name is that of an aggregate" for name in table.column_names if _is_aggregate(name)}
    if names := [name for name in table.column_names if name not in reasons]:
        rows = rows[np.any([np.asarray(table[name].is_valid()) for name in names], axis=0)[rows]]
        rows = rows[:: 1 + len(rows) // _MAX_SAMPLE_SIZE]
        parsed = {name: _parse_column(table[name].take(rows).combine_chunks()) for name in names}
        if candidates := {name: column for name, column in parsed.items() if column}:
            totals = sum(scan(partial(_sum_by_id, role, ids.take(rows), schema.kinds, columns)))
            statistics = list(_compute_statistics(np.asarray(totals), schema))
            for name, column in candidates.items():
                scores = [_score_match(name, *column, statistic) for statistic in statistics]
                if any(scores):
                    reasons[name] = f"it matches each {role}'s {statistics[np.argmax(scores)].description}"
    return tuple(DerivedColumn(role, name, reasons[name]) for name in table.column_names if name in reasons)


def drop_derived_columns(item_table: pa.Table, schema: Schema) -> pa.Table:
    """Return an updated `item_table` without the derived columns of `schema`.

    Text columns that are named as aggregates are dropped too, since a new text column would become tags.
    """
    excluded = {normalize_name(name) for name in schema.get_derived_names("item")}
    return item_table.drop_columns(
        [
            field.name
            for field in item_table.schema
            if normalize_name(field.name) in excluded
            or (pa.types.is_string(field.type) and _is_aggregate(field.name))
        ]
    )


def _is_aggregate(name: str) -> bool:
    return bool(_AGGREGATE_NAME.search(to_words(strip_type_suffix(name).replace("#", " num "))))


def _parse_column(column: pa.Array) -> tuple[Array, bool] | None:
    """Return (K,) numbers with NaN where missing, and whether they only index labels such as "Excellent".

    Text such as "4.5 stars" or "1,234 reviews" gives its first number. Returns None for free text.
    """
    value_count = len(column) - column.null_count
    if value_count < _MIN_SAMPLE_SIZE:
        return None
    if pa.types.is_floating(column.type):
        return to_numbers(column)[0], False
    ungrouped = pc.replace_substring_regex(column, r"[,.' ](\d{3})\b", r"\1")
    first_number = pc.extract_regex(ungrouped, r"^\D{0,20}(?P<number>\d+(?:[.,]\d+)?)")
    numbers = to_numbers(pc.struct_field(first_number, "number"), decimal_comma=True)[0]
    if np.isfinite(numbers).sum() > value_count / 2:
        return numbers, False
    labels = column.dictionary_encode()
    if len(labels.dictionary) <= min(_MAX_LABELS, value_count / _MIN_SAMPLE_SIZE):
        return to_numbers(labels.indices)[0], True
    return None


def _sum_by_id(
    role: str, ids: pa.Array, kinds: tuple[str, ...], columns: tuple[int, ...], block: pa.Table
) -> Array:
    """Return (1 + kinds + 3 * columns, K) sums over a clean block: the row count, each kind's event count,
    and for each rating column the count, sum and sum of squares."""
    block = drop_excluded_rows(block)
    index = find_indices(block[role], ids)
    block, index = block.filter(index >= 0), index[index >= 0]
    kind, count = find_indices(block["kind"], pa.array(kinds, pa.string())), block["count"].to_numpy()
    sum_weights = partial(np.bincount, index, minlength=len(ids))
    sums = [sum_weights(), *(sum_weights(count * (kind == number)) for number in range(len(kinds)))]
    for column in columns:
        ratings = get_rating_column(block, column).astype(np.float64)
        sums += [sum_weights(np.where(np.isfinite(ratings), ratings**power, 0)) for power in range(3)]
    return np.array(sums, np.float64)


def _compute_statistics(totals: Array, schema: Schema) -> Iterator[_Statistic]:
    """From the totals of `_sum_by_id` over all blocks."""
    event_counts, moments = np.split(totals[1:], [len(schema.kinds)])
    counts = {"row count": totals[0]}
    if schema.kinds:
        counts |= {f"count of {kind!r}": row for kind, row in zip(schema.kinds, event_counts, strict=True)}
        counts |= {"review count": moments[0]} if schema.ratings else {}
    for description, count in counts.items():  # the square root of a Poisson count has variance 1/4
        yield _Statistic(description, np.sqrt(count), np.full(len(count), 0.25), np.ones(len(count)))
    for index, name in enumerate(schema.ratings):
        count, total, squares = moments[3 * index : 3 * index + 3]
        count = np.where(count > 0, count, np.nan)
        pooled_variance = np.nansum(squares - total**2 / count) / max(np.nansum(count - 1), 1)
        yield _Statistic(f"mean {name!r}", total / count, pooled_variance / count, count, name)


def _score_match(name: str, values: Array, is_label: bool, statistic: _Statistic) -> float:
    """Return the correlation of a column's (K,) values with the statistic if they derive from it, else 0."""
    from scipy.special import chdtr, stdtr

    valid = np.isfinite(values) & np.isfinite(statistic.values)
    if statistic.rating_name and np.nanmin(statistic.values, initial=1) > 0:
        valid &= is_label | (values != 0)  # 0 stands for "not rated yet"
    values, target = values[valid], statistic.values[valid]
    variance, weight = statistic.variance[valid], statistic.weight[valid]
    if len(values) < _MIN_SAMPLE_SIZE or not np.ptp(values) or not np.ptp(target):
        return 0
    if is_label:
        label = np.unique(values, return_inverse=True)[1]
        predictor = (np.bincount(label, weight * target) / np.bincount(label, weight))[label]
    else:
        predictor = values if statistic.rating_name else np.sqrt(np.abs(values))
    degrees_of_freedom = len(values) - (label.max() + 1 if is_label else 2)
    correlation = _correlate(predictor, target, weight)
    rank_correlation = 0 if is_label else _correlate(_rank(values), _rank(target), np.ones(len(values)))
    strongest = max(correlation, rank_correlation)
    t_value = strongest * np.sqrt(degrees_of_freedom / max(1 - strongest**2, 1e-12))
    if strongest < _MIN_CORRELATION or stdtr(degrees_of_freedom, -t_value) > _P_VALUE:
        return 0

    # An independent attribute can predict an id's expected value, but not the sampling error around it.
    target_variance = np.cov(target, aweights=weight, ddof=0)
    sampling_variance = min(np.average(variance, weights=weight), target_variance)
    residual_ratio = (1 - correlation**2) * target_variance / max(sampling_variance, 1e-12)
    predicts_noise = (
        residual_ratio < _MAX_RESIDUAL_RATIO
        and chdtr(degrees_of_freedom, residual_ratio * len(values)) < _P_VALUE
    )
    is_copy = not is_label and (
        _equals_mean(values, target, variance, weight)
        if statistic.rating_name
        else _is_nested_count(values, np.round(target**2))
    )
    is_match = (
        predicts_noise
        or _SUGGESTIVE_NAME.fullmatch(to_words(strip_type_suffix(name)))
        or rank_correlation > _NEAR_PERFECT_CORRELATION
        or is_copy
    )
    return strongest if is_match else 0


def _equals_mean(values: Array, means: Array, variance: Array, weight: Array) -> bool:
    """Whether the (K,) values differ from the means by no more than rounding and sampling explain."""
    factor = _UNIT_FACTORS[np.argmin(np.abs(_UNIT_FACTORS * values.mean() - means.mean()))]
    step = factor * min(np.diff(np.unique(values)).min(), 1)
    expected_error = step**2 / 12 + np.average(variance, weights=weight)
    return bool(np.average((factor * values - means) ** 2, weights=weight) < 1.3 * expected_error)


def _is_nested_count(values: Array, counts: Array) -> bool:
    """Whether the (K,) values could count a subset or a superset of the rows, of a similar size."""
    is_one_sided = max(np.mean(values >= counts), np.mean(values <= counts)) >= 0.98
    return bool(is_one_sided and 0.3 < values.sum() / counts.sum() < 2)


def _correlate(first: Array, second: Array, weight: Array) -> float:
    """Return the absolute weighted correlation of two (K,) arrays; 0 if either is constant."""
    covariance = np.cov(first / np.abs(first).max(initial=1), second, aweights=weight, ddof=0)
    scale = np.sqrt(covariance[0, 0] * covariance[1, 1])
    return min(float(abs(covariance[0, 1]) / scale), 1) if scale else 0


def _rank(values: Array) -> Array:
    """Return (K,) ranks, averaged over ties."""
    _, index, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (counts.cumsum() - counts / 2)[index]
