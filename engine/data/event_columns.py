"""The kind and the count of each event, from columns of kinds, counts and 0/1 flags."""

import re
from collections.abc import Sequence
from functools import reduce

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from engine.core.arrays import Array
from engine.data.column_names import ACTION_COUNT_NAMES, normalize_name, to_words
from engine.data.event_kinds import infer_sign
from engine.data.readers.amounts import AMBIGUOUS_MARK_MESSAGE
from engine.data.readers.batches import Batch
from engine.data.readers.values import encode_texts, to_binary_ratings, to_numbers
from engine.data.schema import PLAIN_EVENT

_IMPRESSION, _RETURN = "impression", "return"
_MAX_COUNT = 1e15
_UNSIGNED_NAMES = ("count", "counts", *ACTION_COUNT_NAMES)  # a negative value is an error here, not a return
_SAMPLE_SIZE = 2_000
_MAX_DETECTED_KINDS = 20
_FLAG_NAME = "(?:is|has|was|did|user|item|product|ad)?(?:{})(?:flag|label|yn|item|product|ad)?"
_POSITIVE_FLAG = re.compile(
    _FLAG_NAME.format(
        r"(click|view|watch|play|read|listen|book|order|convert|engag|interact|install|download|follow|visit"
        r"|accept|select|lik|purchas|shar|sav|subscrib|favou?rit|forward|bookmark)(e|ed)?|clk|buy|bought"
        r"|conversion|interaction|clickthrough|(add(ed)?to)?cart|longview|recommended|votedup|label|target"
        r"|response"
    )
)
_NEGATIVE_FLAGS = {
    kind: re.compile(_FLAG_NAME.format(pattern))
    for kind, pattern in {
        "dislike": "disliked?|hated?",
        "dismiss": "dismiss(ed)?",
        "skip": "skip(ped)?",
        "cancel": "cancel(l?ed)?",
        "refund": "refund(ed)?",
        _RETURN: "return(ed)?",
    }.items()
}
_VIEW_KIND = re.compile(r"view|\bpv\b")
_POSITIVE_ACTION = re.compile(
    r"click|cart|wish|\b(purchas|buy|bought|order|checkout|transaction|book(ing|ed|mark)|reserv|like|love|fav"
    r"|star(red)?\b|read\b|play(s|ed)?\b|watch|listen|share|save|follow|comment|download|install|subscri|add"
    r"|sale|thumb|up ?vote)"
)


def find_flag_columns(batch: Batch, candidates: Sequence[str]) -> tuple[str, ...]:
    """Return the 0/1 columns of `batch` among `candidates` that are named for an action, as `clicked` is."""
    flags = []
    for name in candidates:
        if _POSITIVE_FLAG.fullmatch(normalize_name(name)) or _find_negative_kind(name):
            values, is_invalid = _read_flag(batch.get_column(name))
            is_flag = np.isin(values, (-1, 0, 1))
            other_count = np.count_nonzero(is_invalid | (np.isfinite(values) & ~is_flag))
            if is_flag.sum() > other_count and (other_count == is_invalid.sum() or (values == 0).any()):
                flags.append(name)
    return tuple(flags)


def find_kind_column(batch: Batch, item_name: str, candidates: Sequence[str], is_event: Array) -> str | None:
    """Find the event kinds in a table that has no standard name for them.

    Args:
        batch: the first N rows.
        item_name: the item column.
        candidates: the columns that have no role yet.
        is_event: (N,) a mask of the rows with no overall rating.

    Returns:
        A column whose values are mostly actions, such as `view` and `purchase`; or else one named `type` or
        `feedback`, unless it describes the items. None if there is neither.
    """
    rows = np.flatnonzero(is_event)[:_SAMPLE_SIZE]
    sample = Batch(batch.table.take(rows), batch.source_name, 0)
    fallback = None
    for name in candidates if len(rows) else ():
        has_kind_name = bool(
            re.search(r"(^|\.)(type|feedback|event kind|verb)$", name.lower().replace("_", " "))
        )
        if not has_kind_name and re.search(
            r"page|referr|source|section|button|widget|categor", normalize_name(name)
        ):
            continue
        kinds = sample.read_text(name).drop_null().unique()
        if not 0 < len(kinds) <= _MAX_DETECTED_KINDS or pc.max(pc.utf8_length(kinds)).as_py() > 40:
            continue
        known_count = sum(map(_is_known_kind, kinds.to_pylist()))
        if has_kind_name and 2 * known_count >= len(kinds):
            return name
        has_kind_values = known_count >= max(2, 0.6 * len(kinds))
        if (has_kind_values or (has_kind_name and is_event.all())) and not _depends_on_item(
            sample, name, item_name
        ):
            fallback = fallback or name
    return fallback


def read_kinds_and_counts(
    batch: Batch,
    kind_name: str | None,
    count_name: str | None,
    flag_names: Sequence[str],
    is_event: Array,
    has_options: bool = True,
) -> tuple[pa.Array, Array]:
    """Read the events among N rows.

    A row whose positive flags are all 0 is an impression. A negative quantity is a return.

    Args:
        batch: the rows.
        kind_name, count_name: the columns of kinds and counts; None where there is none.
        flag_names: from `find_flag_columns`.
        is_event: (N,) a mask of the rows with no overall rating.
        has_options: whether the command takes the options that an error would advise.

    Returns:
        (N,) kinds in lower case and NFC, null for a review; and (N,) float32 counts, 1 for a review.
    """
    if not is_event.any():
        return pa.nulls(len(batch), pa.string()), np.ones(len(batch), np.float32)
    texts, indices = encode_texts(batch.get_column(kind_name))
    kinds = pc.utf8_normalize(pc.utf8_lower(texts), "NFC").fill_null(PLAIN_EVENT).take(indices)
    counts = _read_counts(batch, count_name, is_event, has_options)
    flags = {}
    for name in filter(batch.find_column, flag_names):
        values, is_invalid = _read_flag(batch.get_column(name))
        batch.reject_rows(
            is_invalid & is_event,
            name,
            "not 0 or 1. Correct it" + ", or pass --event-col '' to ignore flags" * has_options,
        )
        flags[name] = values > 0
    positive_flags = [is_set for name, is_set in flags.items() if not _find_negative_kind(name)]
    if (
        positive_flags and normalize_name(count_name or "") not in ACTION_COUNT_NAMES
    ):  # a row with plays is not an impression
        has_click_flag = any(re.search("click|clk|view", normalize_name(name)) for name in flags)
        kinds = _apply_positive_flags(kinds, reduce(np.logical_or, positive_flags), has_click_flag)
    for name, is_set in flags.items():
        if kind := _find_negative_kind(name):
            kinds = pc.if_else(is_set, kind, kinds)
    if (counts < 0).any():
        kinds = pc.if_else(counts < 0, _RETURN, kinds)
    return pc.if_else(is_event, kinds, None), abs(counts)


def _read_counts(batch: Batch, name: str | None, is_event: Array, has_options: bool) -> Array:
    if name is None:
        return np.ones(len(batch), np.float32)
    problem = (
        "not a count. Correct it, or pass --count-col '' to count each row once"
        if has_options
        else "not a plain count"
    )
    counts, is_invalid, is_ambiguous = batch.read_amounts(name)
    if is_invalid.any():  # accounting exports write -1 as (1) or 1-
        signed = pc.replace_substring_regex(
            batch.read_text(name), r"^(?:\((.+)\)|(.+)-|\x{2212}(.+))$", r"-\1\2\3"
        )
        table = pa.table({name: signed}, metadata=batch.metadata)
        counts, is_invalid, is_ambiguous = Batch(table, batch.source_name, batch.start_row).read_amounts(name)
    batch.reject_rows(is_ambiguous, name, AMBIGUOUS_MARK_MESSAGE if has_options else problem)
    is_invalid = (
        is_invalid | (abs(counts) > _MAX_COUNT) | ((counts < 0) & (normalize_name(name) in _UNSIGNED_NAMES))
    )
    batch.reject_rows(is_event & is_invalid, name, problem)
    return np.where(is_event & np.isfinite(counts), counts, 1).astype(np.float32)


def _apply_positive_flags(kinds: pa.Array, is_set: Array, has_click_flag: bool) -> pa.Array:
    """A kind that names an action, such as `dislike` or `purchase`, outranks the flags.

    So does a view, unless a flag records clicks: a view that ends in no purchase still shows interest.
    """
    encoded = kinds.dictionary_encode()
    names, indices = encoded.dictionary.to_pylist(), encoded.indices.to_numpy()
    is_exposure = np.array([infer_sign(kind) == 0 for kind in names])[indices]
    is_action = np.array(list(map(_is_action if has_click_flag else _is_known_kind, names)))[indices]
    is_action &= ~is_exposure
    return pc.if_else(~is_set & ~is_action, _IMPRESSION, pc.if_else(is_exposure, PLAIN_EVENT, kinds))


def _is_action(kind: str) -> bool:
    sign = infer_sign(kind)
    return sign < 0 or (sign > 0 and bool(_POSITIVE_ACTION.search(to_words(kind))))


def _is_known_kind(kind: str) -> bool:
    return _is_action(kind) or infer_sign(kind) == 0 or bool(_VIEW_KIND.search(to_words(kind)))


def _read_flag(column: pa.Array) -> tuple[Array, Array]:
    """(N,) numbers, with words such as `yes` and `F` as 1 and 0; and a mask of the invalid values."""
    texts, indices = encode_texts(column)
    numbers, is_text = to_numbers(texts)
    letters = pc.index_in(pc.utf8_lower(texts), pa.array(list("nyft"))).to_numpy(zero_copy_only=False) % 2
    numbers = np.where(is_text, np.fmax(to_binary_ratings(texts), letters), numbers)
    return numbers[indices], (is_text & np.isnan(numbers))[indices]


def _find_negative_kind(name: str) -> str | None:
    return next(
        (kind for kind, pattern in _NEGATIVE_FLAGS.items() if pattern.fullmatch(normalize_name(name))), None
    )


def _depends_on_item(batch: Batch, name: str, item_name: str) -> bool:
    """Whether items repeat, and each always has the same value in the column `name`."""
    pairs = pa.table({"item": batch.read_text(item_name), "value": batch.read_text(name)}).drop_null()
    item_count = len(pairs["item"].unique())
    is_varied = len(pairs["value"].unique()) > 1
    return (
        is_varied
        and item_count < len(pairs)
        and len(pairs.group_by(["item", "value"]).aggregate([])) == item_count
    )
