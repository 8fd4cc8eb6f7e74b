"""Outliers among ratings, and numbers that encode dates."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine import InputError
from engine.data.readers.times import to_times
from tests.engine.data.test_reading import load_interactions
from tests.planted import generate_planted_reviews

REVIEWS = generate_planted_reviews().train


def replace_values(column, *values):
    changed = REVIEWS.copy()
    changed.loc[range(700, 700 + len(values)), column] = values
    return changed


@pytest.mark.parametrize("column", ["overall", "food"])
@pytest.mark.parametrize("values", [(55,), (10,), (6,), (555, 44, 10), (-30, -4)])
def test_outliers_are_refused_with_the_row_and_the_options(column, values):
    reviews = replace_values(column, *values)
    with pytest.raises(
        InputError, match=f"row 701 of the table, '{column}' is {values[0]}.* from 1 to 5"
    ) as error:
        load_interactions(reviews)
    missing = str(error.value).split("--missing=")[1].split()[0].split(",")
    low, high = map(float, str(error.value).split(f"--scale {column}=")[1].split()[0].split(":"))
    assert {
        (scale.low, scale.high) for scale in load_interactions(reviews, missing=missing)[0].schema.scales
    } == {(1, 5)}
    assert (low, high) in {
        (s.low, s.high) for s in load_interactions(reviews, scale={column: (low, high)})[0].schema.scales
    }


@pytest.mark.parametrize(
    "counts",
    [
        {1: 1, 4: 300, 5: 3000},
        {1: 1, 8: 900, 9: 900, 10: 900},
        {1: 900, 2: 900, 3: 90, 5: 1},
        {1: 2, 2: 3, 10: 1},
        {n: 2000 // 2**n for n in range(1, 11)},
    ],
)
def test_a_rarely_used_end_of_a_scale_is_kept(counts):
    overall = np.repeat(list(counts), list(counts.values()))
    (scale,) = load_interactions(
        pd.DataFrame({"user": range(len(overall)), "item": "x", "overall": overall})
    )[0].schema.scales
    assert (scale.low, scale.high) == (min(counts), max(counts))


@given(
    st.lists(st.datetimes(pd.Timestamp("1980"), pd.Timestamp("2100")), min_size=1, max_size=5), st.booleans()
)
def test_numeric_dates_and_unix_times_in_any_unit_are_equal(dates, as_text):
    days = pd.DatetimeIndex(dates).normalize().as_unit("s")
    encodings = [
        days.strftime(date_format).astype("int64") for date_format in ("%Y%m%d", "%Y%m%d%H%M", "%Y%m%d%H%M%S")
    ]
    for numbers in (*encodings, *(days.asi8 * unit for unit in (1, 10**3, 10**6, 10**9))):
        column = pa.array(np.asarray(numbers))
        times, is_invalid = to_times(column.cast(pa.string()) if as_text else column)
        np.testing.assert_allclose(times, days.asi8, rtol=1e-12)
        assert not is_invalid.any()


def test_a_counter_keeps_its_order_and_an_invalid_numeric_date_is_refused():
    counter = np.arange(20_240_000, 20_250_000, 7)
    np.testing.assert_array_equal(to_times(pa.array(counter))[0], counter)
    with pytest.raises(InputError, match="row 10: 'date' is '20241301', not a date"):
        load_interactions(REVIEWS[:10].assign(date=[20241101] * 9 + [20241301]))
