"""Heuristics that infer a column's role from its name and its values in the first batch."""

import re
from collections.abc import Sequence

import numpy as np
import pyarrow.compute as pc

from engine.core.arrays import Array
from engine.data.column_names import DATE_NAMES, ID_PATTERNS, ITEM_NOUNS, USER_NOUNS, normalize_name, to_words
from engine.data.readers import EXPLODED
from engine.data.readers.batches import Batch
from engine.data.readers.nested import is_list_type
from engine.data.readers.times import CLOCK_PATTERN, to_times
from engine.data.readers.values import is_mostly_numeric, to_text

_MIN_TIME_SECONDS = 1e7  # seconds since 1970
_SAMPLE_SIZE = 500
_MIN_ROWS_FOR_UNIQUENESS = 5  # in fewer rows, ids may be distinct by chance
_ROW_ID_NAME = re.compile(
    r"(review|rating|event|interaction|row|record|comment|feedback|line)(id|no|number|key)"
)
# A numeric column with one of these words in its name is a criterion only if --criteria says so.
_NOT_CRITERIA = re.compile(
    r"\b(id|idx|index|unnamed|row|fold|split|price|helpful|helpfulness|useful|funny|cool|votes?|likes|count"
    r"|num|timestamp|date|year|month|day|age|nights|lat|latitude|lon|longitude|zip|postal|abv|verified|flag)\b"
    r"|^(is|has|was|n) "
)
# The same holds for a field of an object that describes the user or item, such as `style.size`.
_ATTRIBUTE_PREFIXES = tuple(
    f"{name}." for name in (*USER_NOUNS, *ITEM_NOUNS, "style", "details", "meta", "metadata")
)
_RATING_WORDS = re.compile(r"rating|stars|score|grade|overall")


def is_criterion_candidate(batch: Batch, name: str, missing: Sequence[str]) -> bool:
    """Return whether column `name` of `batch` is numeric, `missing` aside, and its name fits a criterion."""
    words = to_words(name)
    if not normalize_name(name) or (
        _NOT_CRITERIA.search(words) and not re.search(r"\b(rating|score)\b", words)
    ):
        return False
    is_attribute = batch.is_from_path(name) or name.lower().startswith(_ATTRIBUTE_PREFIXES)
    if is_attribute or is_list_type(batch.get_exact_column(name).type):
        return False
    return is_mostly_numeric(*batch.read_numbers(name, missing))


def find_levels(batch: Batch, name: str, missing: Sequence[str] = ()) -> Array:
    """Return the sorted distinct numbers in column `name` of `batch`, less `missing`; none if it is text."""
    numbers, is_invalid = batch.read_numbers(name, missing)
    return np.unique(numbers[np.isfinite(numbers) & is_mostly_numeric(numbers, is_invalid)])


def is_rating_like(batch: Batch, name: str, missing: Sequence[str] = ()) -> bool:
    """Return whether column `name` of `batch` has a rating's range or name, `missing` codes aside."""
    levels = find_levels(batch, name, missing)
    has_rating_range = len(levels) > 1 and -10 <= levels[0] <= levels[-1] <= 13 and levels[-1] > 1
    return bool(len(levels) and (has_rating_range or _RATING_WORDS.search(normalize_name(name))))


def rank_overall_name(name: str) -> tuple[bool, bool]:
    """Return a sort key for `name` that is lowest for the most probable name of an overall rating."""
    return not re.search("overall|total|general", normalize_name(name)), not _RATING_WORDS.search(
        normalize_name(name)
    )


def has_time_values(batch: Batch, name: str) -> bool:
    """Return whether column `name` of `batch` holds times, judging only by its values."""
    times, is_invalid = to_times(batch.get_column(name)[:_SAMPLE_SIZE], allow_any_order=True)
    return bool(not is_invalid.any() and (times > _MIN_TIME_SECONDS).any() and not (abs(times) <= 100).any())


def is_time_candidate(batch: Batch, name: str) -> bool:
    """Return whether the time-named column `name` of `batch` holds times, and not "Weekday" or "18:30"."""
    values = batch.get_column(name)[:_SAMPLE_SIZE]
    is_clock = pc.match_substring_regex(to_text(values), CLOCK_PATTERN)
    if normalize_name(name) in DATE_NAMES:
        return is_clock.true_count <= is_clock.false_count
    return not is_clock.true_count and is_mostly_numeric(*to_times(values, allow_any_order=True))


def guess_id_column(batch: Batch, role: str, names: Sequence[str]) -> str | None:
    """Return the column of `batch` among `names` that most resembles the ids of `role`, or None.

    A column that identifies rows, by its name or by having no repeated value, is never chosen.
    """
    other_role = "item" if role == "user" else "user"
    scores = {}
    for name in names:
        text, normalized_name = batch.read_text(name).drop_null(), normalize_name(name)
        distinct_count = len(text.unique())
        is_unique = distinct_count == len(text) >= _MIN_ROWS_FOR_UNIQUENESS
        is_prose = bool(len(text)) and pc.mean(pc.utf8_length(text)).as_py() > 100
        if 2 * len(text) < len(batch) or is_prose or is_unique or _ROW_ID_NAME.fullmatch(normalized_name):
            continue
        role_score = bool(re.search(ID_PATTERNS[role], normalized_name)) - bool(
            re.search(ID_PATTERNS[other_role], normalized_name)
        )
        name_score = 1.5 * normalized_name.endswith("id") + normalized_name.endswith(("name", "code", "key"))
        is_row_number = distinct_count == len(batch) and not (role_score > 0 and role == "user")
        is_unlikely = is_row_number or distinct_count == 1 or is_rating_like(batch, name)
        scores[name] = 2 * role_score + name_score - 2.5 * is_unlikely
    return max(scores, key=scores.__getitem__, default=None)


def find_session_column(batch: Batch) -> str | None:
    """Return the session id column of an exploded `batch` that has no other user identifier, or None."""
    user_like_names = [
        name for name in batch.column_names if re.search(ID_PATTERNS["user"], normalize_name(name))
    ]
    return (
        batch.find_column("sessionid", "session")
        if len(user_like_names) == 1 and EXPLODED in batch.metadata
        else None
    )


def find_fallback_user(batch: Batch, user_name: str, names: Sequence[str]) -> str | None:
    """Return a column among `names`, such as `anonymous_id`, that `batch` fills where `user_name` is null."""
    for pattern in ("anon", "pseudo|visitor|cookie|device|client|distinct", "session"):
        for name in names:
            if re.fullmatch(rf".*({pattern})(user)?(ymous)?(id|key|uuid)?", normalize_name(name)):
                values = batch.read_text(name).filter(batch.read_text(user_name).is_null())
                if 2 * values.null_count <= len(values):
                    return name
    return None


def has_items_first(batch: Batch) -> bool:
    """Return whether column 2 of `batch` looks like users: far more ids than column 1, mostly seen once."""
    first, second = batch.read_text("1"), batch.read_text("2")
    counts = second.value_counts().field("counts").to_numpy()
    has_amazon_user_ids = pc.all(pc.match_substring_regex(second[:_SAMPLE_SIZE], "^A[0-9A-Z]{10,}$")).as_py()
    return bool(
        has_amazon_user_ids
        or (len(counts) >= max(30, 3 * len(first.unique())) and (counts == 1).mean() > 0.75)
    )
