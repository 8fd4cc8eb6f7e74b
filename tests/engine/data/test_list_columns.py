"""Lists within cells, and tables from other libraries."""

import json

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from engine import InputError, inspect, read_reviews
from engine.core.errors import OptionsNeededError
from engine.data.side_tables import read_side_table

EXPECTED = [("ana", "p0", 1, "view"), ("ana", "p1", 2, "order"), ("bo", "p1", 3, "view")]


def read_rows(source, columns=("user", "item", "time", "kind"), **options):
    table = pa.concat_tables(read_reviews(source, **options).clean())
    return [tuple(row.values()) for row in table.select(list(columns)).to_pylist()]


@pytest.fixture(params=["json", "parquet", "pandas", "polars"])
def make_source(request, write_file, tmp_path):
    def make(records):
        if request.param == "json":
            return write_file("".join(json.dumps(record) + "\n" for record in records), "events.jsonl")
        if request.param == "parquet":
            pq.write_table(pa.Table.from_pylist(records), tmp_path / "events.parquet")
            return tmp_path / "events.parquet"
        return pd.DataFrame(records) if request.param == "pandas" else pl.DataFrame(records)

    return make


def test_a_list_of_events_gives_a_row_for_each(make_source):
    source = make_source(
        [
            {
                "session": user,
                "events": [{"aid": i, "ts": t, "type": k} for u, i, t, k in EXPECTED if u == user],
            }
            for user in ("ana", "bo")
        ]
    )
    assert read_rows(source) == EXPECTED
    assert read_rows(source, item_col="aid") == read_rows(source, item_col="events.aid") == EXPECTED


@pytest.mark.parametrize("name", ["item", "items", "product_ids"])
def test_lists_of_the_same_lengths_as_the_ids_are_exploded_with_them(make_source, name):
    records = [
        {"user": "ana", name: ["p0", "p1"], "timestamps": [1, 2], "event": ["view", "order"], "tags": ["x"]},
        {"user": "bo", name: ["p1"], "timestamps": [3], "event": ["view"], "tags": ["x", "y"]},
    ]
    assert read_rows(make_source(records)) == EXPECTED


def test_an_items_list_of_reviews_gives_a_row_for_each(make_source):
    reviews = [{"author": {"id": "ana"}, "rating": 5}, {"author": {"id": "bo"}, "rating": 2}]
    source = make_source([{"hotel_id": "h0", "reviews": reviews}, {"hotel_id": "h1", "reviews": reviews[:1]}])
    assert read_rows(source, ("user", "item", "r0")) == [("ana", "h0", 5), ("bo", "h0", 2), ("ana", "h1", 5)]


def test_a_list_that_holds_no_id_adds_no_rows_and_no_criterion(make_source):
    records = [{"user": "ana", "item": f"p{n}", "rating": 5, "images": [{"size": 3}] * n} for n in (1, 2)]
    assert read_rows(make_source(records), ("item",)) == [("p1",), ("p2",)]
    assert read_reviews(make_source(records)).layout.criteria == ()


def test_a_list_of_ratings_may_be_absent_but_not_of_another_length(make_source):
    records = [{"user": "ana", "items": ["p0", "p1"], "ratings": ratings} for ratings in ([5, 2], None, [4])]
    assert read_rows(make_source(records[:2]), ("kind",)) == [(None,), (None,), ("event",), ("event",)]
    with pytest.raises(InputError, match="a list of another length"):
        read_rows(make_source(records))


def test_objects_written_as_text_are_refused_as_an_id(write_file):
    with pytest.raises(InputError, match="list of objects written as text"):
        read_reviews(write_file('user,events\nana,"[{""aid"": 1}]"\n'), item_col="events")


def test_an_empty_list_is_counted_as_a_row_with_no_item(make_source):
    inspection = inspect(make_source([{"user": "ana", "items": ["p0", "p1"]}, {"user": "bo", "items": []}]))
    assert inspection.counts["events: event"] == 2
    assert [(row["rows"], row["why"]) for row in inspection.left_out] == [(1, "no item")]


def test_a_list_under_an_unusual_name_is_suggested_and_then_exploded(make_source):
    source = make_source([{"user": f"u{n}", "seen": ["p0", f"p{n}"]} for n in range(1, 7)])
    with pytest.raises(OptionsNeededError) as error:
        read_reviews(source)
    assert read_rows(source, ("item",), **error.value.options)[:3] == [("p0",), ("p1",), ("p0",)]


@pytest.mark.parametrize(
    ("name", "cell", "expected"),
    [
        ("item", "['p 0', 'p1']", ["p 0", "p1"]),
        ("item", '["p0","p1"]', ["p0", "p1"]),
        ("item_id", "[10, 11]", ["10", "11"]),
        ("items", "[10 11]", ["10", "11"]),
        ("items", "p0|p1", ["p0", "p1"]),
        ("products", "p0, p1", ["p0", "p1"]),
        ("item_ids", "10 11", ["10", "11"]),
        ("movies", "Me, Myself and Irene", ["Me, Myself and Irene"]),
        ("item", "shop|p1", ["shop|p1"]),
        ("item", "[REC]", ["[REC]"]),
    ],
)
def test_a_list_written_as_text_is_exploded(write_file, name, cell, expected):
    path = write_file(pd.DataFrame({"user": ["ana"], name: [cell]}).to_csv(index=False))
    assert read_rows(path, ("item",)) == [(item,) for item in expected]


def test_an_item_tables_lists_stay_tags(make_source):
    source = make_source([{"item": "p0", "tags": ["a", "b"]}, {"item": "p1", "tags": []}])
    assert read_side_table(source, "item", "item").columns["tags"].to_pylist() == ["a|b", None]


FRAME = pd.DataFrame(EXPECTED, columns=["user", "item", "time", "event"])


class StreamOnly:
    def __arrow_c_stream__(self, requested_schema=None):
        return pa.table(FRAME).__arrow_c_stream__(requested_schema)


@pytest.mark.parametrize(
    "source",
    [
        pl.from_pandas(FRAME),
        pl.from_pandas(FRAME).lazy(),
        pl.from_pandas(FRAME).cast({"user": pl.Categorical, "event": pl.Enum(["view", "order"])}),
        StreamOnly(),
        pa.table(FRAME).to_reader(1),
        pa.record_batch(FRAME),
        FRAME.astype({"time": pd.SparseDtype(float, np.nan), "event": pd.SparseDtype(object, "view")}),
    ],
    ids=["polars", "lazy", "categorical", "stream", "reader", "batch", "sparse"],
)
def test_any_arrow_stream_and_sparse_columns_are_read_repeatedly(source):
    assert read_rows(source) == read_rows(source) == EXPECTED


@pytest.mark.parametrize("source", [pd.Series([1]), pl.Series([1]), 5])
def test_a_single_column_is_refused(source):
    with pytest.raises(InputError, match="pass a path or URL"):
        read_reviews(source)
