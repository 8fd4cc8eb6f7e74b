"""Step 1, read: open tables of reviews and events, and infer their layout from their first rows."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import pyarrow as pa
from pydantic import ValidationError

from engine.core.errors import InputError, format_names, format_validation_error
from engine.data.clean import Cleaner
from engine.data.forgotten import ForgottenUsers
from engine.data.layout import ROLES, Layout, find_layout, read_first_batch
from engine.data.multiple_tables import reject_multiple_tables
from engine.data.options import ReadOptions
from engine.data.readers import lara, yelp
from engine.data.readers.files import File
from engine.data.readers.limits import check_memory_use
from engine.data.readers.sources import Partition, Source, open_partitions
from engine.data.side_tables import SideTable, read_side_table

log = logging.getLogger("multicrit")


@dataclass(frozen=True)
class Table:
    partitions: Sequence[Partition]
    layout: Layout


@dataclass(frozen=True)
class Reviews:
    """Reviews, events or both, with any item and user tables. The interactions are not yet loaded."""

    tables: tuple[Table, ...]  # only the first may have ratings
    items: SideTable | None = None
    users: SideTable | None = None
    deferred_users: Sequence[Partition] = ()  # a large user table, read once the active users are known
    forgotten: ForgottenUsers = field(default_factory=ForgottenUsers)

    def __repr__(self) -> str:
        columns = {role: name for role in ROLES if (name := getattr(self.layout, role))}
        fields = "".join(f", {role}={name!r}" for role, name in columns.items())
        return (
            f"Reviews({format_names(self.partition_names, 3)}{fields}, criteria={list(self.layout.criteria)})"
        )

    @property
    def layout(self) -> Layout:
        return self.tables[0].layout

    @property
    def partitions(self) -> list[Partition]:
        return [partition for table in self.tables for partition in table.partitions]

    @property
    def partition_names(self) -> list[str]:
        return [partition.name for partition in self.partitions]

    def drop_partitions(self) -> "Reviews":
        """Return a copy without partitions, small enough to send to workers that receive clean rows."""
        return replace(
            self, tables=tuple(Table((), table.layout) for table in self.tables), deferred_users=()
        )

    def replace_layout(self, **changes: Any) -> "Reviews":
        """Return a copy with `changes` applied to the fields of the first table's layout."""
        main_table = Table(self.tables[0].partitions, replace(self.layout, **changes))
        return replace(self, tables=(main_table, *self.tables[1:]))

    def add_events(self, events: Source, options: ReadOptions) -> "Reviews":
        """Return a copy with the table `events` appended, read under `options`."""
        return replace(self, tables=(*self.tables, _open_events(events, options.drop_format())))

    def create_cleaners(self, keep: Sequence[str] = ()) -> list[Cleaner]:
        """Return a `Cleaner` for each partition, which passes through the columns in `keep`."""
        pairs = [(partition, table.layout) for table in self.tables for partition in table.partitions]
        rating_column_count = len(self.layout.ratings)
        return [
            Cleaner(partition, index, layout, rating_column_count, self.forgotten, keep)
            for index, (partition, layout) in enumerate(pairs)
        ]

    def clean(self, keep: Sequence[str] = ()) -> list[pa.Table]:
        """Return all rows as clean tables, read in this process, with the extra columns in `keep`."""
        blocks, byte_count, row_count = [], 0, 0
        for cleaner in self.create_cleaners(keep):
            for block in cleaner():
                blocks.append(block)
                byte_count, row_count = byte_count + block.nbytes, row_count + len(block)
                check_memory_use(byte_count, cleaner.partition.name)
                if byte_count >> 30 > (byte_count - block.nbytes) >> 30:
                    log.info("Read %s rows so far, in %d GiB of memory.", f"{row_count:,}", byte_count >> 30)
        return blocks


def read_reviews(
    source: Source = None,
    *,
    events: Source = None,
    items: Source = None,
    users: Source = None,
    user_col: str | None = None,
    item_col: str | None = None,
    overall_col: str | None = None,
    time_col: str | None = None,
    event_col: str | None = None,
    count_col: str | None = None,
    criteria: Sequence[str] | None = None,
    scale: tuple[float, float] | Mapping[str, tuple[float, float]] | None = None,
    missing: float | Sequence[str | float] = (),
    anonymous: int | Sequence[str | int] = (),
    event_weights: Mapping[str, float] | None = None,
    day_first: bool | None = None,
    keep_latest: bool = False,
    top_states: int = 10,
    format: str | None = None,
    encoding: str | None = None,
    decimal: Literal[".", ","] | None = None,
) -> Reviews:
    """Open reviews, events or both, and infer their columns. An option that is None is inferred.

    Args:
        source: a file, directory or glob at any fsspec URL; a pandas or polars DataFrame, or any table with
            `__arrow_c_stream__`; a Ray Dataset; or a list of these. A row with no overall rating is an event.
        events: a table in the same forms, every row of which is an event.
        items, users: tables in the same forms, with an id column and any attributes.
        user_col, item_col: the names of the id columns.
        overall_col, time_col: the columns of the overall rating and of the time; "" for none.
        event_col, count_col: the columns of an event's kind and of its count; "" for none.
        criteria: the names of the criteria columns; [] for none.
        scale: the (lowest, highest) rating, for every rating column or by column name.
        missing: the values that mean "not rated", such as [-1, 0].
        anonymous: the user ids that stand for an anonymous user.
        event_weights: by event kind, from -1000 to 1000. 0 is neutral; a negative weight rejects the item.
        day_first: whether 03/04/2024 is in April.
        keep_latest: whether to accept user ids that review the same items many times as real users.
        top_states: for the Yelp Open Dataset, how many of the states with the most businesses to keep.
        format: an extension, such as "csv.gz", that overrides the detected format of the main table.
        encoding: the encoding of the files that are not UTF-8.
        decimal: the decimal mark of numbers that are stored as text.

    Returns:
        The input for `train`, `evaluate`, `tune` or `inspect`, which load its rows.

    Raises:
        InputError: if a source cannot be read, an option is invalid, or a column's role is ambiguous.
    """
    arguments = locals()
    options = parse_read_options({name: arguments[name] for name in ReadOptions.model_fields})
    if source is None and events is None:
        raise InputError("Give reviews, events or both.")
    if source is None:
        reviews = Reviews((_open_events(events, options, strict_roles=ROLES),))
    elif events is None:
        reviews = _open_reviews(source, options)
    else:  # event_col and count_col describe the event table
        reviews = _open_reviews(source, options.model_copy(update={"event_col": None, "count_col": None}))
        reviews = reviews.add_events(events, options)
    return _add_side_tables(reviews, items, users, options)


def to_reviews(
    source: Reviews | Source,
    events: Source = None,
    items: Source = None,
    users: Source = None,
    **options: Any,
) -> Reviews:
    """Open the data argument of a public function, which may already be the result of `read_reviews`.

    Args:
        source: opened reviews, or any source of them.
        events, items, users: tables to add.
        **options: those of `read_reviews`. Opened reviews take only `event_weights`.

    Returns:
        The opened tables.
    """
    if not isinstance(source, Reviews):
        return read_reviews(source, events=events, items=items, users=users, **options)
    if event_weights := options.pop("event_weights", None):
        fields = source.layout.options.model_dump()
        fields["event_weights"] |= event_weights
        source = source.replace_layout(options=parse_read_options(fields))
    if options:
        raise InputError(f"reviews is already opened, so pass {format_names(options)} to read_reviews.")
    if events is not None:
        source = source.add_events(events, source.layout.options)
    return _add_side_tables(source, items, users, source.layout.options)


def _add_side_tables(reviews: Reviews, items: Source, users: Source, options: ReadOptions) -> Reviews:
    def read(table: Source, role: str) -> SideTable:
        return read_side_table(table, role, reviews.layout.get_candidate_names(role)[0], options=options)

    if items is not None:
        reviews = replace(reviews, items=read(items, "item"))
    return reviews if users is None else replace(reviews, users=read(users, "user"), deferred_users=())


def parse_read_options(options: Mapping[str, Any]) -> ReadOptions:
    """Return the keyword arguments in `options`, validated, or raise InputError."""
    try:
        return ReadOptions(**options)
    except ValidationError as error:
        raise InputError(f"Invalid option for reading the data. {format_validation_error(error)}.") from None


def _open_events(
    source: Source, options: ReadOptions, strict_roles: Sequence[str] = ("event", "count")
) -> Table:
    """Open a table whose rows are all events, ignoring any ratings.

    The columns that `options` name for `strict_roles` must exist. Other roles fall back to the standard
    names, since `options` may also describe a table of reviews.
    """
    partitions = open_partitions(source, options)
    batch = read_first_batch(partitions)
    changes: dict[str, Any] = {"overall_col": "", "criteria": (), "scale": {}}
    for role in ROLES:
        if (
            role not in strict_roles
            and (name := options.get_column_name(role))
            and not batch.find_column(name)
        ):
            changes.setdefault(f"{role}_col", None)
    return Table(partitions, find_layout(partitions, batch, options.model_copy(update=changes)))


def _open_reviews(source: Source, options: ReadOptions) -> Reviews:
    partitions: Sequence[Partition] = open_partitions(source, options)
    files = [partition for partition in partitions if isinstance(partition, File)]
    items, user_partitions = None, list[yelp.JsonRange]()
    if yelp_tables := yelp.find_yelp_files(files):
        partitions, businesses, user_partitions = yelp.read_yelp(yelp_tables, options.top_states)
        items = read_side_table(businesses, "item", "business_id")
    elif hotels := lara.find_hotel_files(files):
        codes = {"missing": lara.MISSING + options.missing, "anonymous": lara.ANONYMOUS + options.anonymous}
        partitions, options = hotels, options.model_copy(update=codes)
    else:
        reject_multiple_tables(source, files, options)
    layout = find_layout(partitions, read_first_batch(partitions), options)
    return Reviews((Table(partitions, layout),), items, deferred_users=user_partitions)
