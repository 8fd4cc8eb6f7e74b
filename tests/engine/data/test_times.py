"""Time zones, partial dates, and the choice of the time column."""

import time
from dataclasses import replace
from datetime import UTC, datetime, timedelta, timezone

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine import InputError, inspect, read_reviews
from engine.data.forgotten import ForgottenUsers
from engine.data.readers.times import to_times
from engine.data.schema import Schema
from engine.evaluation.splits import make_folds
from engine.inference.inputs import read_events


def make_events(**columns):
    row_count = len(next(iter(columns.values())))
    return pd.DataFrame({"user": "ana", "item": [f"i{n}" for n in range(row_count)], **columns})


def read_times(source, **options):
    seconds = pa.concat_tables(read_reviews(source, **options).clean())["time"].to_numpy()
    return [str(timestamp) for timestamp in pd.to_datetime(seconds, unit="s")]


@pytest.mark.parametrize(
    "text",
    [
        "Wed May 01 2024 09:00:00 GMT-0700",
        "Wed May 01 2024 09:00:00 GMT-0700 (Pacific Daylight Time)",
        "Wed May 01 2024 18:00:00 GMT+0200 (Mitteleuropäische Sommerzeit)",
        "2024-05-02 01:00:00 UTC+09:00",
        "2024-05-02 01:00 (UTC+9)",
        "May 1, 2024, 9:30 PM GMT+5:30",
        "2024/05/01 9:00:00 AM GMT-7",
        "2024-05-01 09:00 UTC\N{MINUS SIGN}07:00",
        "2024-05-01 18:00:00 CEST",
        "Wed May 01 09:00:00 PDT 2024",
        "Wed May 01 09:00:00 -0700 2024",
        "Wed, 01 May 2024 16:00:00 GMT",
        "2024-05-01 16:00:00.000000 UTC",
        "2024-05-01 09:00:00 -0700 PDT",
        "2024-05-01T18:00:00+02:00[Europe/Paris]",
        "2024-05-01 12:00:00 America/New_York",
        "2024-05-01 09:00:00 Etc/GMT+7",
        "2024-05-01 12:00 ET",
        "2024-05-01 11:00 EST-5",
        "01/May/2024:09:00:00 -0700",
        "2024-05-01T16:00:00Z",
        "2024-05-01 09:00:00-07",
    ],
)
@pytest.mark.parametrize("day_first", [False, True])
def test_a_time_with_a_zone_is_converted_to_utc(text, day_first):
    assert read_times(make_events(date=[text]), day_first=day_first) == ["2024-05-01 16:00:00"]


@given(
    st.datetimes(datetime(1975, 1, 1), datetime(2060, 1, 1)),
    st.integers(-48, 56),
    st.sampled_from(["%a %b %d %Y %H:%M:%S GMT%z", "%Y-%m-%d %H:%M:%S UTC%:z", "%d %B %Y %I:%M:%S %p %z"]),
)
def test_any_offset_round_trips(local, quarter_hours, date_format):
    instant = local.replace(microsecond=0, tzinfo=timezone(timedelta(minutes=15 * quarter_hours)))
    assert to_times(pa.array([instant.strftime(date_format)]))[0].tolist() == [instant.timestamp()]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Jan-24", "may be a day or a year"),
        ("May 12", "may be a day or a year"),
        ("24-Jan", "not a date"),
        ("01/24", "not a date"),
        ("18:40", "not a date"),
        ("now", "not a date"),
        ("2024-05-01 09:00 IST", "IST has several meanings"),
        ("Wed May 01 09:00:00 CST 2024", "CST has several meanings"),
        ("2024-05-01 09:00 GMT+25", "not a date"),
        ("2024-05-01 09:00 Mars/Olympus", "not a date"),
    ],
)
def test_a_date_with_no_year_or_an_ambiguous_zone_is_refused(text, message):
    with pytest.raises(InputError, match=f"row 2: 'date' is .*{message}"):
        read_times(make_events(date=["2024-05-01", text]))


def test_other_values_disambiguate_a_short_year_and_a_zone():
    assert read_times(make_events(date=["Jan-24", "Dec-99"])) == [
        "2024-01-01 00:00:00",
        "1999-12-01 00:00:00",
    ]
    zoned = make_events(date=["2024-01-01 09:00 CST", "2024-07-01 09:00 CDT"])
    assert read_times(zoned) == ["2024-01-01 15:00:00", "2024-07-01 14:00:00"]


DAYS = ["2024-05-01", "2024-05-01"]
TIMESTAMPS = ["2024-05-01 18:00:00", "2024-05-01 09:00:00"]


@pytest.mark.parametrize(
    "columns",
    [
        {"date": DAYS, "time": ["18:00:00", "09:00:00"]},
        {"Time": ["6:00 PM", "9:00 AM"], "Date": ["May 1, 2024"] * 2},
        {"date": DAYS, "time": [datetime.fromisoformat(timestamp).time() for timestamp in TIMESTAMPS]},
        {"date": DAYS, "timestamp": ["18:00", "09:00"]},
        {"date": [20240501] * 2, "hour": [18, 9]},
        {"date": [45413] * 2, "time": [0.75, 0.375]},
        {"order_date": DAYS, "order_time": ["18:00", "09:00"]},
        {"order_date": DAYS, "order_time": TIMESTAMPS},
        {"date": DAYS, "event_time": TIMESTAMPS},
        {"date": DAYS, "time_ms": [1714586400000, 1714554000000]},
        {"timestamp": [45413.75, 45413.375]},
        {"InvoiceDate": TIMESTAMPS},
        {"t_dat": TIMESTAMPS},
        {"wann": pd.to_datetime(TIMESTAMPS)},
        {"reviewed_at": [1714586400, 1714554000]},
        {"updated_at": TIMESTAMPS, "birth_date": ["1990-01-01"] * 2},
        {"ship_date": ["2024-06-01"] * 2, "order_date": TIMESTAMPS},
    ],
)
def test_the_finest_time_column_is_used_whatever_its_name(columns):
    assert read_times(make_events(**columns)) == TIMESTAMPS
    schema = Schema("user", "item", None, None, (), ())
    assert [event["item"] for event in read_events(make_events(**columns), schema)] == ["i1", "i0"]


def test_the_time_of_day_is_added_to_a_named_date_column():
    assert read_times(make_events(day=DAYS, time=["18:00", "09:00"]), time_col="day") == TIMESTAMPS


@pytest.mark.parametrize(
    "columns", [{"watch_time": ["03:45", "10:00"]}, {"loaded_at": ["2025-01-01 03:00"] * 2}]
)
def test_an_unrelated_time_does_not_replace_the_date(columns):
    assert read_times(make_events(date=DAYS, **columns)) == ["2024-05-01 00:00:00"] * 2


@pytest.mark.parametrize(
    "columns",
    [
        {"release_date": DAYS},
        {"phone": [1714586400, 1714554000]},
        {"version": ["1.2.10", "1.3.11"]},
        {"title": ["May 18", "March 22"]},
        {"watch_time": [45000, 52000]},
    ],
)
def test_a_column_that_does_not_date_the_rows_is_not_the_time(columns):
    assert read_reviews(make_events(**columns)).layout.time is None


def test_several_equally_likely_date_columns_are_named(caplog):
    assert read_reviews(make_events(first=DAYS, second=["2024-06-01"] * 2)).layout.time is None
    assert "'first', 'second' all hold dates" in caplog.text


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"timestamp": [45352, 45376]}, "2024-03-01 to 2024-03-25"),
        ({"time": [45352, 45376]}, "45352 to 45376, an order and not dates"),
        ({"timestamp": [1, 2]}, "1 to 2, an order and not dates"),
        ({"timestamp": [8e9, 9e9]}, "8000000000 to 9000000000, an order and not dates"),
    ],
)
def test_inspect_shows_the_range_of_times(columns, expected):
    (row,) = (row for row in inspect(make_events(**columns)).columns if row["role"] == "time")
    assert row["scale"] == expected


REQUEST = datetime(2024, 5, 1, 12, tzinfo=UTC).timestamp()


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("2024-05-02 02:00:00", "2024-05-02 02:00:01"),
        ("May 2, 2024 1:59 AM", "May 2, 2024 2:01 AM"),
        (pd.Timestamp("2024-05-02 02:00"), pd.Timestamp("2024-05-02 02:01")),
        (datetime(2024, 5, 2).date(), datetime(2024, 5, 3).date()),
        ("2024-05-02", "2024-05-03"),
        (20240502, 20240503),
        (20240502020000, 20240502020100),
        (45414.08, 45414.09),
        ("2024-05-01T20:59:00+09:00", "2024-05-01T21:01:00+09:00"),
        ("2024-05-01T11:59:00Z", "2024-05-01T12:01:00Z"),
        ("2024-05-01 20:59 JST", "2024-05-01 21:01 JST"),
        ("2024-05-01 20:59", "2024-05-01 12:01 UTC"),
        (pd.Timestamp("2024-05-01 11:59Z"), pd.Timestamp("2024-05-01 12:01Z")),
        (REQUEST, REQUEST + 1),
        (str(int(REQUEST * 1000)), str(int(REQUEST * 1000) + 1000)),
        ("9999-12-31", "2024-06-01"),
        pytest.param(9e9, time.time(), id="far future"),
        (5, REQUEST + 1),
    ],
)
def test_a_forgotten_users_row_counts_only_if_it_is_certainly_later(before, after):
    events = make_events(date=[before, after, before]).assign(user=["ana", "ana", "bo"])
    reviews = replace(read_reviews(events), forgotten=ForgottenUsers().add_users({"ana": REQUEST}))
    assert pa.concat_tables(reviews.clean())["forgotten"].to_pylist() == [True, False, False]


def test_a_last_date_larger_than_the_test_share_is_the_test():
    days = np.repeat(["2024-05-01", "2024-05-02", "2024-05-03"], 5)
    folds = make_folds(read_reviews(make_events(date=days)), "time")
    assert (folds.fold == 0).tolist() == (days == "2024-05-03").tolist()
    assert folds.method == "by time, the last 33% as test, after 2024-05-02"
    with pytest.raises(InputError, match="two or more distinct times"):
        make_folds(read_reviews(make_events(date=DAYS)), "time")
