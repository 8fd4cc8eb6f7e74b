"""The signed weight of each kind of event, from its name, its frequency and the user's overrides.

A positive weight shows interest, 0 is neutral, and a negative weight is a rejection of the item.
"""

import re
import unicodedata
from collections.abc import Mapping
from functools import lru_cache

from engine.data.column_names import to_words

MAX_DEFAULT_WEIGHT = 50  # so that a few rows cannot outweigh the rest
MAX_EVENT_WEIGHT = 1000


def _compile_stems(stems: str) -> re.Pattern[str]:
    """Match any of these at the start of a word, or after a noun in a name such as `ordercancelled`."""
    return re.compile(rf"\b(item|product|order|booking|user|cart)?({stems})")


_NEGATIVE = _compile_stems(
    r"dislik|not? ?interest|(un|dis)interest|not ?(like|relevant|for ?me|useful|helpful)|irrelevant"
    r"|(do ?not|don ?t) ?(like|show|recommend)|(show|see) ?(less|fewer)|dismiss|hid(e|den|ing|\b)|skip"
    r"|remov|delet|return|refund|charge ?back|cancel|reject|block(s|ed)?\b|mute|ban(ned)?\b|hat(e[sd]?)\b"
    r"|un ?(lik(e|ed)\b|fav|follow|subscrib|sav|bookmark|star)|thumbs? ?down|down ?vot|vote ?down"
    r"|swiped? ?left|left ?swipe|negative|spam|^report(ed)?$|report ?(abuse|item|content)"
)
# Names with a negative stem that do not reject the item, such as `return_visit` and `skip_intro`.
_NOT_A_REJECTION = re.compile(
    r"\b(return(ing)?|refund|cancel+ation) ?(visit|user|customer|view|flight|trip|ticket|polic)"
    r"|\bskip\w* ?(intro|recap|credits|ads?\b|forward|back)"
    r"|\b(not?|non|un|undo|free|cancel\w*) (skip|return|refund|cancel|hid|dislik|dismiss|block|mute)"
    r"|\bremov\w* (dislik|block|filter)|refundable|returnable"
)
_NEUTRAL = _compile_stems(
    r"(impression|shown\b|^show$|display|served\b|expos(e|ure)|render)(?!.*\bclick)"
    r"|(not?|non|un) ?click|ignore|neutral"
)
_HIGH_INTENT = _compile_stems(
    r"purchas|buy|bought|order|transact|check ?out|book(ed|ings?)?\b|reserv|conver(t|sion)|pa(y|id)|rent"
    r"|(add(ed)? ?(to ?)?)?(cart|basket|bag\b|wish ?list|watch ?list|playlist|fav)|like[ds]?\b|love|save"
    r"|bookmark|share|subscri|follow|download|install|appl(y|i)|thumbs? ?up|up ?vot|swiped? ?right|complet"
    r"|finish|enrol|sale\b"
)
_INCOMPLETE_ACTION = _compile_stems(r"view|fail|error|abandon|declin|expir|not?\b")


def normalize_kind(name: str) -> str:
    """Return `name` as a bundle stores a kind: trimmed, in lower case and in Unicode NFC."""
    return unicodedata.normalize("NFC", name.strip().lower())


@lru_cache(1024)
def infer_sign(kind: str) -> int:
    """Return -1 if the name `kind` means a rejection, 0 for an impression, and 1 otherwise."""
    words = to_words(kind)
    if _NEGATIVE.search(words) and not _NOT_A_REJECTION.search(words):
        return -1
    return 0 if _NEUTRAL.search(words) else 1


def compute_event_weights(
    row_counts: Mapping[str, int], review_count: int, overrides: Mapping[str, float]
) -> tuple[dict[str, float], float]:
    """Compute the weight of each kind of event, and of a review.

    Reviews and the kinds that are known to show high intent, such as purchases, are weighted by inverse
    frequency among the positive rows. Any other kind has its sign as its weight.

    Args:
        row_counts: the number of rows of each kind.
        review_count: the number of reviews.
        overrides: weights that replace the defaults, by normalized kind. They may name absent kinds.

    Returns:
        The weights of the kinds in `row_counts` and `overrides`, and the weight of a review.
    """
    weights = {kind: float(infer_sign(kind)) for kind in row_counts} | dict(overrides)
    max_count = max([review_count, *(count for kind, count in row_counts.items() if weights[kind] > 0)])

    def compute_inverse_frequency(count: int) -> float:
        return min(max_count / count, MAX_DEFAULT_WEIGHT) if count else 1.0

    for kind, count in row_counts.items():
        if kind not in overrides and weights[kind] > 0 and _shows_high_intent(kind):
            weights[kind] = compute_inverse_frequency(count)
    return weights, compute_inverse_frequency(review_count)


def describe_sign(weight: float) -> str:
    """Return "positive", "neutral" or "negative" for `weight`."""
    return "positive" if weight > 0 else "negative" if weight < 0 else "neutral"


def _shows_high_intent(kind: str) -> bool:
    words = to_words(kind)
    return bool(_HIGH_INTENT.search(words)) and not _INCOMPLETE_ACTION.search(words)
