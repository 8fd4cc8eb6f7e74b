"""Files of pairs, ratings and events: the order of day and month, and memory use."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from engine import InputError, Recommender, update
from engine.inference.inputs import read_events, read_pairs, read_ratings
from tests.engine.data.test_reading import load_interactions
from tests.planted import train_quickly

MARCH_4, APRIL_3 = (pd.Timestamp(day).timestamp() for day in ("2024-03-04", "2024-04-03"))


def create_reviews(*dates):
    return pd.DataFrame({"user": "a", "item": list("xyz")[: len(dates)], "overall": 3, "date": dates})


def infer_schema(*dates):
    return load_interactions(create_reviews(*dates))[0].schema


@pytest.mark.parametrize(
    ("review_date", "order", "time"), [("13/01/2024", "yx", APRIL_3), ("01/13/2024", "xy", MARCH_4)]
)
def test_the_reviews_determine_the_order_of_day_and_month(review_date, order, time):
    schema, table = infer_schema(review_date), create_reviews("03/04/2024", "04/03/2024")
    for read in (read_events, read_ratings):
        assert "".join(row["item"] for row in read(table, schema)) == order
    assert read_pairs(table, schema, dated=True).time[0] == time


def test_a_tables_date_order_takes_precedence_from_any_partition():
    parts = [create_reviews("03/04/2024", "04/03/2024"), create_reviews("13/12/2024")]
    schema = infer_schema("01/13/2024")
    assert [row["item"] for row in read_events(parts, schema)] == ["y", "x", "x"]
    assert read_pairs(parts, schema, dated=True).time[0] == APRIL_3


def test_an_ambiguous_or_inconsistent_date_order_is_refused():
    with pytest.raises(InputError, match="either order"):
        read_pairs(create_reviews("03/04/2024"), infer_schema("2024-01-13"), dated=True)
    with pytest.raises(InputError, match="either order"):
        load_interactions([create_reviews("2024-01-13"), create_reviews("03/04/2024")])
    with pytest.raises(InputError, match="another order"):
        load_interactions([create_reviews("13/01/2024"), create_reviews("01/13/2024", "03/04/2024")])


def test_a_spreadsheets_serial_numbers_are_dates():
    pairs = read_pairs(create_reviews("45385"), infer_schema("2024-01-13"), dated=True)
    assert pairs.time.tolist() == [APRIL_3]
    assert load_interactions(create_reviews(45385))[1].time.tolist() == [APRIL_3]


def test_an_update_keeps_the_day_first(tmp_path):
    train_quickly(create_reviews("13/01/2024", "14/01/2024"), retriever="popular", out=tmp_path)
    update(tmp_path, reviews=create_reviews("03/04/2024"))
    assert Recommender.load(tmp_path).bundle.history.time.max() == APRIL_3


def test_a_time_of_day_among_events_is_not_a_date():
    table = pd.DataFrame({"item": ["y", "x"], "time": ["Weekend", "Weekday"]})
    assert [row["item"] for row in read_events(table, infer_schema("2024-01-13"))] == ["y", "x"]


def test_pairs_do_not_retain_unused_columns(tmp_path, monkeypatch):
    for n in range(20):
        create_reviews("2024-04-03").assign(text="x" * 100_000).to_csv(tmp_path / f"{n}.csv", index=False)
    schema, allocated_bytes, concatenate = infer_schema("2024-01-13"), [], np.concatenate
    monkeypatch.setattr(
        np,
        "concatenate",
        lambda parts: allocated_bytes.append(pa.total_allocated_bytes()) or concatenate(parts),
    )
    before = pa.total_allocated_bytes()
    assert read_pairs(tmp_path, schema, dated=True).time.tolist() == [APRIL_3] * 20
    assert allocated_bytes[-1] - before < 500_000
