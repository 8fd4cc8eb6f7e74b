"""Time zones in date text.

They are removed before the text is parsed, since dateutil inverts the sign of `GMT-0700` as POSIX does, and
knows no abbreviations.
"""

import re
from collections.abc import Collection
from datetime import UTC, timedelta, timezone, tzinfo
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

_NORTH_AMERICAN_OFFSET_HOURS = {
    **{"EST": -5, "EDT": -4, "CDT": -5, "MST": -7, "MDT": -6, "PST": -8, "PDT": -7},
    **{"AKST": -9, "AKDT": -8, "HST": -10, "ADT": -3, "NST": -3.5, "NDT": -2.5},
}
_OFFSET_HOURS = {
    **_NORTH_AMERICAN_OFFSET_HOURS,
    **{"UTC": 0, "UT": 0, "GMT": 0, "WET": 0, "WEST": 1, "BST": 1, "CET": 1, "CEST": 2, "MET": 1, "MEST": 2},
    **{"MEZ": 1, "MESZ": 2, "EET": 2, "EEST": 3, "MSK": 3, "TRT": 3, "IDT": 3, "WAT": 1, "CAT": 2, "EAT": 3},
    **{"SAST": 2, "PKT": 5, "NPT": 5.75, "ICT": 7, "WIB": 7, "WITA": 8, "WIT": 9, "HKT": 8, "SGT": 8},
    **{"MYT": 8, "PHT": 8, "JST": 9, "KST": 9, "AWST": 8, "ACST": 9.5, "ACDT": 10.5, "AEST": 10, "AEDT": 11},
    **{"NZST": 12, "NZDT": 13, "BRT": -3, "BRST": -2, "ART": -3, "COT": -5, "PET": -5, "CLT": -4, "CLST": -3},
}
_REGION_NAMES = {"ET": "US/Eastern", "CT": "US/Central", "MT": "US/Mountain", "PT": "US/Pacific"}
AMBIGUOUS_ZONE = re.compile(r"\b(CST|IST|AST|GST|SST)\b")  # CST is both UTC-6 and UTC+8
_NAME = re.compile(
    r"[(\[]?(?<![A-Za-z])(?P<name>[A-Z][A-Za-z]+(?:/[A-Z][\w+-]+)+|"
    rf"{'|'.join((*_OFFSET_HOURS, *_REGION_NAMES, 'CST'))}|(?<=[\d ])Z)(?![\w+-])[)\]]?"
)
_OFFSET = re.compile(
    r"(?:(?P<clock>\d:\d\d(?:[.,]\d+)?(?:\s*[AP]M)?)"
    r"|\(?(?<![A-Z/])(?:GMT|UTC?|(?<=\d )[A-Z]{2,4}T(?=[-+])))\s*"
    r"(?P<sign>[-+\N{MINUS SIGN}])(?P<hours>\d\d?)(?::?(?P<minutes>[0-5]\d))?(?![\d:/.-])\)?"
    r"(?:\s*(?:\(.*\)|\[.*\]|(?:[A-Z]{3,5}|[-+]\d+)$))?",  # a name after the offset is redundant
    re.IGNORECASE,
)
_MAX_OFFSET = timedelta(hours=18)


def split_zones(texts: Collection[str]) -> list[tuple[str, tzinfo | None]]:
    """Return the local time and the zone of each of `texts`; the whole text and None if it has no zone.

    `CST` is North American only if another value's zone is.
    """
    offset_hours = _OFFSET_HOURS
    if "CST" in (joined := " ".join(texts)) and _NORTH_AMERICAN_OFFSET_HOURS.keys() & set(joined.split()):
        offset_hours = offset_hours | {"CST": -6}
    return [_split_zone(text, offset_hours) for text in texts]


def _split_zone(text: str, offset_hours: dict[str, float]) -> tuple[str, tzinfo | None]:
    zone: tzinfo | None = None
    clock = ""
    if match := _OFFSET.search(text):
        offset = timedelta(hours=int(match["hours"]), minutes=int(match["minutes"] or 0))
        if offset > _MAX_OFFSET:
            return "", None
        zone, clock = timezone(offset if match["sign"] == "+" else -offset), match["clock"] or ""
    elif match := _NAME.search(text):
        zone = _find_zone(match["name"], offset_hours)
    if match is None or zone is None:
        return text, None
    return f"{text[: match.start()]}{clock}{text[match.end() :]}".strip(), zone


def _find_zone(name: str, offset_hours: dict[str, float]) -> tzinfo | None:
    if name == "Z":
        return UTC
    if name in offset_hours:
        return timezone(timedelta(hours=offset_hours[name]))
    try:
        return ZoneInfo(_REGION_NAMES.get(name, name))
    except (ZoneInfoNotFoundError, ValueError, OSError):
        return None
