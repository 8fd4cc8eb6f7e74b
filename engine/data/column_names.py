"""Standard column names for each role, and the normalization by which names are compared."""

import re
from functools import lru_cache

USER_NOUNS = ("user", "reviewer", "author", "customer", "member", "guest", "visitor")
ITEM_NOUNS = ("item", "hotel", "movie", "film", "beer", "place", "restaurant", "product", "book", "listing")
# These match only with the suffix "id", since a column such as `artist` is often an item attribute.
_ID_NOUNS = (
    "song",
    "track",
    "artist",
    "game",
    "anime",
    "recipe",
    "article",
    "video",
    "course",
    "venue",
    "gmap",
)
_EVENT_NOUNS = ("event", "action", "interaction", "behavior", "behaviour", "activity")
DATE_NAMES = ("timestamp", "datetime", "date", "unixreviewtime", "reviewdate", "reviewtime", "createdat")
ACTION_COUNT_NAMES = ("playcount", "plays", "clicks", "views", "visits")  # counts of an action itself
_QUANTITY_NAMES = ("quantity", "qty", "units", "orderquantity", "orderqty", "quantityordered")
# Each role's normalized names, in order of priority.
STANDARD_NAMES = {
    "user": (
        *(name + suffix for name in USER_NOUNS for suffix in ("id", "")),
        *("username", "uid", "reviewprofilename", "reviewsusername", "consumerid"),
    ),
    "item": (
        *(name + suffix for name in ITEM_NOUNS for suffix in ("id", "")),
        *("businessid", "parentasin", "asin", "beerbeerid", "isbn", *(name + "id" for name in _ID_NOUNS)),
        *("sku", "loungename", "airlinename", "airportname", "airline", "stockcode", "aid"),
    ),
    "overall": (
        *("overall", "overallrating", "ratingoverall", "reviewoverall", "rating", "stars", "score"),
        *("ratingsoverall", "reviewsrating", "reviewrating", "reviewscore", "bookrating", "starrating"),
    ),
    "time": (*DATE_NAMES, "eventtime", "time", "reviewsdate", "eventtimestamp", "eventdate", "ts", "dt"),
    "event": (
        *(name + suffix for name in _EVENT_NOUNS for suffix in ("type", "name", "")),
        "kind",
        "feedbacktype",
    ),
    "count": ("count", "counts", *ACTION_COUNT_NAMES, *_QUANTITY_NAMES, "weight"),
}
# Substrings of a column's or file's name that suggest the role of its ids.
ID_PATTERNS = {
    "user": "|".join((*USER_NOUNS, "person|client|cust|consumer|shopper|buyer|account|session")),
    "item": "|".join((*ITEM_NOUNS, "company|business")),
}
# The column order of MovieLens, which is assumed in a headerless file, whose columns are named 1, 2, ...
STANDARD_POSITIONS = {"user": "1", "item": "2", "overall": "3", "time": "4"}


def strip_type_suffix(name: str) -> str:
    """Return the column `name` without RecBole's type suffix, as in `rating:float`."""
    return re.sub(r":(token|float)(_seq)?$", "", name.strip())


@lru_cache(8192)
def normalize_name(name: str) -> str:
    """Return the column `name` without case, spaces or punctuation."""
    return "".join(filter(str.isalnum, strip_type_suffix(name))).casefold()


def list_element_aliases(name: str) -> list[str]:
    """Return the aliases of the exploded list column `name`: `item` for `items`, `ts` for `events.ts`."""
    *parents, leaf = map(normalize_name, name.split("."))
    singular = re.sub("(s|list)$", "", leaf)
    return [leaf, singular, *(parent.removesuffix("s") + leaf for parent in parents[-1:])]


def to_words(name: str) -> str:
    """Return the lower-case words of `name`: "helpful votes" for `helpfulVotes_2`."""
    return re.sub(r"[\W_\d]+", " ", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)).lower().strip()
