"""Inference of the role of each column in a table of reviews or events."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from engine.core.errors import InputError, OptionsNeededError, format_names
from engine.data import column_heuristics
from engine.data.column_heuristics import find_levels, has_time_values, is_criterion_candidate, is_rating_like
from engine.data.column_names import STANDARD_NAMES, STANDARD_POSITIONS, normalize_name
from engine.data.event_columns import find_flag_columns, find_kind_column
from engine.data.list_columns import explode_id_lists, list_nested_columns
from engine.data.options import ReadOptions
from engine.data.readers import SEPARATOR
from engine.data.readers.batches import Batch, log_read_warnings, read_batches
from engine.data.readers.sources import Partition
from engine.data.readers.times import has_ambiguous_date, infer_day_first
from engine.data.readers.values import is_mostly_numeric, to_binary_ratings
from engine.data.time_columns import TimeFormat, find_time_column

ROLES = ("user", "item", "overall", "time", "event", "count")


@dataclass(frozen=True)
class Layout:
    """The column of each role in a table, and how its values are parsed."""

    user: str
    item: str
    overall: str | None
    time: str | None
    event: str | None  # the column of event kinds
    count: str | None
    criteria: tuple[str, ...]  # without the `criteria` option, candidates that validation may reject
    unused_columns: tuple[str, ...]  # the columns with no role
    day_first: bool | None  # None if the first rows have no date such as 03/04/2024
    headerless: bool
    options: ReadOptions
    has_fixed_scales: bool = False  # whether the scales come from an existing bundle
    time_format: TimeFormat = field(default_factory=TimeFormat)
    flags: tuple[str, ...] = ()  # columns of 0 and 1 that give events their kinds, such as `clicked`
    fallback_user: str | None = None  # a column that identifies rows with no user, such as `anonymous_id`

    @property
    def ratings(self) -> tuple[str, ...]:
        return (self.overall, *self.criteria) if self.overall else ()

    def get_candidate_names(self, role: str) -> tuple[str, ...]:
        """Return the names that the column of `role` may have in any partition; empty if there is none."""
        if explicit_name := self.options.get_column_name(role):
            return (explicit_name,)
        return (name, *STANDARD_NAMES[role]) if (name := getattr(self, role)) else ()


def read_first_batch(partitions: Sequence[Partition]) -> Batch:
    """Return the first non-empty batch of `partitions`, or raise InputError."""
    for batch in read_batches(*partitions):
        return batch
    raise InputError(f"There are no rows in {format_names(partition.name for partition in partitions)}.")


def find_layout(partitions: Sequence[Partition], batch: Batch, options: ReadOptions) -> Layout:
    """Return the layout of `partitions`, inferred from their first `batch` where `options` do not set it."""
    log_read_warnings(batch)
    batch = _explode_first_batch(batch, options)
    roles = _assign_roles(batch, options)
    flags = _assign_event_columns(batch, roles, options)
    reserved, overall, time = [name for name in roles.values() if name], roles["overall"], roles["time"]
    named_criteria = filter(None, map(batch.find_column, options.criteria or ()))
    time_format = TimeFormat.from_batch(batch, time, [*reserved, *named_criteria])
    reserved += filter(None, [time_format.clock, *(() if overall else flags)])
    if options.criteria is not None:
        criteria = [_find_criterion(partitions, name) for name in options.criteria]
    else:
        unassigned = (name for name in batch.column_names if name not in reserved)
        criteria = [name for name in unassigned if is_criterion_candidate(batch, name, options.missing)]
    if options.criteria and options.overall_col == "":
        raise InputError("Criteria need an overall rating. Name its column with --overall-col.")
    _check_required_roles(batch, roles, criteria, options)
    criteria = criteria if overall else []
    used, ratings = reserved + criteria, [overall, *criteria] if overall else []
    if duplicates := [name for name in used if used.count(name) > 1]:
        raise InputError(f"The column {duplicates[0]!r} has two roles. Give each role its own column.")
    if unknown_names := [
        name for name in options.scale if name and normalize_name(name) not in map(normalize_name, ratings)
    ]:
        raise InputError(
            f"--scale names {format_names(unknown_names)}, but the ratings are {format_names(ratings)}."
        )
    day_first = infer_day_first(batch.get_column(time)) if options.day_first is None else options.day_first
    if day_first is None and has_ambiguous_date(batch.get_column(time)):
        raise InputError(
            f"{batch.source_name}: dates in {time!r} such as "
            f"{batch.read_text(time).drop_null()[0].as_py()!r} could "
            "have the day or the month first. Pass --day-first or --month-first."
        )
    unused = tuple(name for name in batch.column_names if name not in used)
    return Layout(
        **roles,
        criteria=tuple(criteria),
        unused_columns=unused,
        day_first=day_first,
        headerless=batch.headerless,
        options=options,
        time_format=time_format,
        flags=flags,
        fallback_user=column_heuristics.find_fallback_user(batch, roles["user"], unused),
    )


def _explode_first_batch(batch: Batch, options: ReadOptions) -> Batch:
    """If the item column is not recognised, any list is exploded, so that its elements can be suggested."""
    explicit = {"item": options.item_col, "user": options.user_col}
    id_names = [[name] if name else STANDARD_NAMES[role] for role, name in explicit.items()]
    if not options.item_col and not batch.find_column(*STANDARD_NAMES["item"]):
        id_names.append(list_nested_columns(batch))
    return explode_id_lists(batch, id_names)


def _assign_event_columns(batch: Batch, roles: dict[str, Any], options: ReadOptions) -> tuple[str, ...]:
    """Infer the `event` entry of `roles` from the values if no name matches, and return the flag columns."""
    if options.event_col == "" or not roles["item"]:
        return ()
    reserved = {name for role, name in roles.items() if role != "event"}
    candidates = [
        name for name, count in Counter(batch.column_names).items() if count == 1 and name not in reserved
    ]
    flags = find_flag_columns(batch, candidates)
    if roles["event"] in flags:
        roles["event"] = None
    if not roles["event"] and not options.event_col and not batch.headerless:
        is_event = np.ones(len(batch), bool)
        if roles["overall"]:
            ratings, is_text = batch.read_numbers(roles["overall"], options.missing)
            is_event = np.isnan(ratings) & ~is_text
        candidates = [name for name in candidates if name not in flags]
        roles["event"] = find_kind_column(batch, roles["item"], candidates, is_event)
    return flags


def _assign_roles(batch: Batch, options: ReadOptions) -> dict[str, Any]:
    """Return each role's column, or None."""
    explicit = {role: [name] for role in ROLES if (name := options.get_column_name(role))}
    roles: dict[str, Any] = dict(zip(explicit, batch.require_columns(explicit), strict=True))
    inferred_roles = [role for role in ROLES if options.get_column_name(role) is None]

    def find_standard_columns(role: str) -> list[str]:
        matches = filter(None, map(batch.find_column, STANDARD_NAMES[role])) if role in inferred_roles else ()
        return sorted((name for name in matches if name not in roles.values()), key=batch.is_from_path)

    if names := find_standard_columns("overall"):
        roles["overall"] = names[0]
    overall = roles.get("overall")
    for role in ("user", "item"):
        if names := find_standard_columns(role):
            ids = (name for name in names if not _is_rating_column(batch, name, overall, options))
            roles[role] = next(ids, names[0])
    for name in find_standard_columns("time"):
        is_criterion = normalize_name(name) == "time" and _is_rating_column(batch, name, overall, options)
        if "time" not in roles and not is_criterion and column_heuristics.is_time_candidate(batch, name):
            roles["time"] = name
    open_roles = [role for role in inferred_roles if role not in roles]
    if batch.headerless:
        roles |= _assign_roles_by_position(batch, options, roles, open_roles)
    else:
        if "user" in open_roles and (session := column_heuristics.find_session_column(batch)):
            roles["user"] = session
        if "time" in inferred_roles:
            reserved = {*roles.values(), *map(batch.find_column, options.criteria or ())}
            unassigned = [name for name in batch.column_names if name not in reserved]
            roles["time"] = find_time_column(batch, roles.get("time"), unassigned)
    # In a table with ratings, a numeric `action` is a criterion, and `views` is not the row's count.
    for name in find_standard_columns("event"):
        if not (overall and is_criterion_candidate(batch, name, options.missing)):
            roles.setdefault("event", name)
    for name in () if overall else find_standard_columns("count"):
        if is_mostly_numeric(*batch.read_amounts(name)[:2]):
            roles.setdefault("count", name)
    return dict.fromkeys(ROLES) | roles


def _is_rating_column(batch: Batch, name: str, overall: str | None, options: ReadOptions) -> bool:
    """Whether a column named `item`, `user` or `time` is a criterion, judging by its values."""
    if options.criteria is not None or name.lower().endswith("id") or not overall:
        return normalize_name(name) in map(normalize_name, options.criteria or ())
    values, is_invalid = batch.read_numbers(name, options.missing)
    ratings = batch.read_numbers(overall, options.missing)[0]
    values, ratings = values[np.isfinite(values)], ratings[np.isfinite(ratings)]
    if is_invalid.any() or not len(ratings) or not 0 < 2 * len(np.unique(values)) <= len(values):
        return False
    return bool(values.min() >= min(ratings.min(), 0) and values.max() <= max(ratings.max(), 5))


def _assign_roles_by_position(
    batch: Batch, options: ReadOptions, roles: dict[str, str], inferred_roles: list[str]
) -> dict[str, str]:
    """Assign a headerless file's roles in MovieLens's order: user, item, optional rating, optional time.

    Any other order raises OptionsNeededError, with the best guess.
    """
    unassigned = [
        name for name in batch.column_names if name not in {*roles.values(), *(options.criteria or ())}
    ]
    positions = (name for name in ("1", "2") if name in unassigned)
    id_roles = [role for role in ("user", "item") if role not in roles]
    assigned: dict[str, str] = dict(zip(id_roles, positions, strict=False))
    if (
        len(assigned) == 2
        and batch.metadata.get(SEPARATOR) != "'::'"
        and column_heuristics.has_items_first(batch)
    ):
        raise OptionsNeededError.from_options(
            f"{batch.source_name} has no header, "
            "and its second column looks more like users than its first. For "
            "users and then items, pass --user-col 1 --item-col 2. They appear to be swapped.",
            {"user_col": "2", "item_col": "1"},
        )
    unassigned = [name for name in unassigned if name not in assigned.values()]
    times = [name for name in unassigned if has_time_values(batch, name)] if "time" in inferred_roles else []
    if times and (times[0] in (unassigned[0], STANDARD_POSITIONS["time"])):
        assigned["time"] = times[0]
    unassigned = [name for name in unassigned if name != assigned.get("time")]
    if options.overall_col == "":
        return assigned
    numeric = [name for name in unassigned if len(find_levels(batch, name, options.missing))]
    if "overall" in inferred_roles and (position := STANDARD_POSITIONS["overall"]) in unassigned:
        assigned["overall"], levels = position, abs(find_levels(batch, position, options.missing))
        if len(levels):
            is_standard = bool(levels.max() <= 100)
        else:
            is_standard = bool(np.isfinite(to_binary_ratings(batch.get_column(position))).any())
    else:
        is_standard = "overall" not in inferred_roles or "count" in roles or not numeric
    if is_standard and (options.criteria is not None or set(numeric) <= {assigned.get("overall")}):
        return assigned
    guess = {"time_col": times[0]} if times else {}
    unassigned = [name for name in unassigned if name not in times]
    guess |= _suggest_options(batch, options, unassigned, "overall" in inferred_roles)
    problem = f"{batch.source_name} has no header, and its columns are not just user, item, rating and time."
    raise OptionsNeededError.from_options(f"{problem} Add a header, or give their numbers.", guess)


def _suggest_options(
    batch: Batch, options: ReadOptions, unassigned: list[str], infers_overall: bool
) -> dict[str, str]:
    """Suggest options: numbers up to 100 are ratings, unless a categorical column suggests event kinds."""
    levels = {name: find_levels(batch, name, options.missing) for name in unassigned}
    numeric = [name for name in unassigned if len(levels[name]) > 1 or levels[name].any()]
    ratings = [name for name in numeric if abs(levels[name]).max() <= 100]
    textual = [name for name in unassigned if not len(levels[name])]
    categorical = [name for name in textual if len(batch.read_text(name).unique()) <= min(len(batch) / 2, 9)]
    kinds = [name for name in categorical if name == unassigned[0] or not ratings]
    if infers_overall and (kinds or not ratings or options.count_col):
        start = unassigned.index(kinds[0]) if kinds else 0
        counts = [name for name in unassigned[start:] if name in numeric]
        candidates = {"event_col": kinds, "count_col": [] if options.count_col else counts}
        return {"overall_col": ""} | {option: names[0] for option, names in candidates.items() if names}
    guess = {"overall_col": ratings.pop(0)} if infers_overall else {}
    return guess | ({"criteria": ",".join(ratings)} if options.criteria is None else {})


def _check_required_roles(
    batch: Batch, roles: dict[str, Any], numeric: list[str], options: ReadOptions
) -> None:
    """Raise if an id column is unrecognised, or if there is no overall rating but a column resembles one."""
    missing_roles, guess = [role for role in ("user", "item") if not roles[role]], dict[str, Any]()
    reserved = {*roles.values(), *(options.criteria or ())}
    unassigned = [name for name in batch.column_names if normalize_name(name) and name not in reserved]
    for role in missing_roles:
        guess[f"{role}_col"] = id_name = column_heuristics.guess_id_column(batch, role, unassigned)
        unassigned = [name for name in unassigned if name != id_name]
    candidates = unassigned if options.criteria else [name for name in numeric if name not in guess.values()]
    rating_like = [name for name in candidates if is_rating_like(batch, name, options.missing)]
    advice = ""
    if not roles["overall"] and options.overall_col is None and (rating_like or options.criteria):
        missing_roles.append("overall")
        guess["overall_col"] = min(rating_like, key=column_heuristics.rank_overall_name, default=None)
        advice = (
            f" {format_names(rating_like)} may hold ratings; if the rows are events, pass --overall-col ''."
        )
    if not all(guess.values()):
        flags = " and ".join(f"--{role}-col" for role in missing_roles)
        raise InputError(f"{batch.describe_missing_roles(missing_roles)} Give {flags}.")
    if guess:
        raise OptionsNeededError.from_options(batch.describe_missing_roles(missing_roles) + advice, guess)


def _find_criterion(partitions: Sequence[Partition], name: str) -> str:
    seen_names: dict[str, None] = {}
    for batch in read_batches(*partitions):
        if match := batch.find_column(name):
            return match
        seen_names |= dict.fromkeys(batch.column_names)
    raise InputError(f"--criteria names {name!r}, but the columns are {format_names(seen_names)}.")
