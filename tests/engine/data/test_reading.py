import gzip
import json

import fsspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine import InputError, read_reviews
from engine.data.prepare import prepare_in_process
from engine.data.readers.output import write_tables

CLEAN = "user,item,overall,food\n007,a,4.5,3\n7,b,2,\nNA,é,1,5\n1e5,a,5,1\n"
ROWS = [("007", "a", 4.5, 3), ("1e5", "a", 5, 1), ("7", "b", 2, None), ("NA", "é", 1, 5)]


def load_interactions(source, **options):
    reviews = read_reviews(source, **options)
    encoding, loaded = prepare_in_process(reviews, reviews.clean())
    return encoding, loaded.rows


def read_rows(source, **options):
    encoding, rows = load_interactions(source, **options)
    users = [encoding.users.names[user] if user >= 0 else None for user in rows.user]
    values = [[None if np.isnan(value) else value for value in row] for row in rows.values.tolist()]
    return [(u, i, *v) for u, i, v in zip(users, encoding.items.names[rows.item], values, strict=True)]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(",", ";").replace("4.5", "4,5"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ", "),
        CLEAN.replace("\n7", "\n   \n7"),
        "\n" + CLEAN.replace("\n", "\n\n,,,\n"),
        CLEAN.replace("user,item,overall", " UserID,placeID,Rating"),
        CLEAN.replace("2,\n", "2,N/A\n").rstrip(),
        CLEAN.replace(",", "::"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", ",,\n"),
        "Hotel reviews, 2024\n\n" + CLEAN,
        '\ufeff"Reviews,\nall of them",,,\nExported,2024-05-01,by,ana\n,,,\n' + CLEAN,
        "sep=;\n" + CLEAN.replace(",", ";"),
        "".join(line + ',"Nice,\n""really"""\n' for line in CLEAN.splitlines()).replace(
            '"Nice,\n""really"""', "text", 1
        ),
    ],
)
def test_csv_dialects_give_the_same_rows(write_file, text):
    assert read_rows(write_file(text)) == ROWS


def test_every_kind_of_source_gives_the_same_rows(write_file, tmp_path):
    frame = pd.DataFrame(ROWS, columns=["user", "item", "overall", "food"])
    frame.to_parquet(tmp_path / "all.parquet")
    frame.to_json(tmp_path / "all.jsonl", orient="records", lines=True)
    fsspec.filesystem("memory").pipe("/reading/all.csv", CLEAN.encode())
    (tmp_path / "parts").mkdir()
    frame[:2].to_csv(tmp_path / "parts/1.csv", index=False)
    frame[2:][frame.columns[::-1]].to_parquet(tmp_path / "parts/2.parquet")
    sources = [
        tmp_path / "all.parquet",
        tmp_path / "all.jsonl",
        "memory://reading/all.csv",
        tmp_path / "parts/*",
    ]
    sources += [frame, frame.set_index(["user", "item"]), pa.table(frame), frame.astype({"item": "category"})]
    for source in [*sources, write_file(gzip.compress(CLEAN.encode()), "all [1].csv.gz")]:
        assert read_rows(source) == ROWS
    write_file("", "parts/_SUCCESS")
    assert read_rows(tmp_path / "parts") == ROWS


def test_json_numbers_and_strings_are_the_same_id(write_file):
    users = [42, "42", 42.0, 1234567890123456789012]
    lines = (json.dumps({"user": user, "item": n, "stars": 3}) for n, user in enumerate(users))
    assert load_interactions(write_file("\n".join(lines), "r.jsonl"))[0].users.names.tolist() == [
        "1234567890123456789012",
        "42",
    ]


@given(st.lists(st.text(min_size=1).map(str.strip).filter(bool), min_size=1, max_size=6, unique=True))
def test_any_id_round_trips_through_formula_escaping(ids):
    ids = [*{text for text in ids if "\x00" not in text and text[0] != "'"}, "=1+1", "-7", "@x", "+a"]
    write_tables([pa.table({"user": ids, "item": ids, "overall": [3] * len(ids)})], "memory://ids.csv")
    assert b'"\'=1+1"' in fsspec.filesystem("memory").cat("/ids.csv")
    assert set(load_interactions("memory://ids.csv")[0].users.names) == set(ids)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("", {}, "no rows"),
        ("user,item,overall\n", {}, "no rows"),
        ("who,item,overall\na,b,3\n", {}, "no user column.*'who'.*--user-col"),
        (CLEAN, {"overall_col": "grade"}, "no column 'grade'"),
        (CLEAN, {"criteria": ["view"]}, "--criteria names 'view'"),
        (CLEAN, {"criteria": ["overall"]}, "has two roles"),
        (CLEAN + "x,y,good,3\n", {}, "row 5: 'overall' is 'good', not a number"),
        (CLEAN + "x,y,3,inf\n", {}, "row 5: 'food' is 'inf', not a number"),
        (CLEAN, {"scale": (2, 5)}, "row 3: 'overall' is '1', outside the scale 2:5"),
        (CLEAN, {"scale": (5, 1)}, "LOW must be below HIGH"),
        (CLEAN + "x,y,3,3,3\n", {}, "Expected 4 columns, got 5"),
        (
            'user,item,overall,text\na,x,3,"nice\nb,x,4,fine\nc,x,5,good\n',
            {},
            "quote before 'nice.*not closed",
        ),
        (CLEAN.encode("cp1252"), {"encoding": "ascii"}, "Save it as UTF-8"),
        (CLEAN, {"encoding": "klingon"}, "unknown encoding"),
        (bytes(range(256)) * 9, {}, "not CSV, JSON, Parquet or a workbook"),
        pytest.param(CLEAN + "x" * (9 << 20) + ",y,3,3\n", {}, "longer than 4 MiB", id="long row"),
        pytest.param(
            CLEAN + "a,b,3,3\n" * 9000 + "x" * (9 << 20) + ",y,3,3\n", {}, "longer than 4 MiB", id="later"
        ),
        ("1,10,4,5,3\n2,10,3,3,3\n", {}, "no header.*--criteria 4,5"),
        ("1,10,881250949,5\n2,10,881250950,3\n", {}, "no header.*--time-col 3 --overall-col 4"),
        ("user,item,overall\na,,3\n", {}, "No row can be used: each has no item"),
        ("user,item,overall,overall\na,b,1,2\n", {}, "more than one column"),
        ("user,item,overall,date\na,b,1,soon\n", {}, "'soon', not a date"),
        ("user,item,overall,date\na,b,1,03/04/2024\n", {}, "--day-first or --month-first"),
        (CLEAN + "x,y,-1,3\n", {}, "--missing=-1"),
        (CLEAN + "x,y,3,99\n", {}, "--missing=99"),
    ],
)
def test_invalid_input_raises_an_error_that_names_the_cause(write_file, text, options, message):
    with pytest.raises(InputError, match=message):
        load_interactions(write_file(text), **options)


@pytest.mark.parametrize(
    ("name", "message"),
    [("r.parquet", "Cannot read"), ("r.xlsx", "Cannot read"), ("r.jsonl", "line 1 is not")],
)
def test_a_file_of_another_format_is_refused(write_file, name, message):
    with pytest.raises(InputError, match=message):
        load_interactions(write_file(CLEAN, name))


def test_missing_codes_are_masked_and_dropped_rows_are_counted(write_file, caplog):
    rows = read_rows(
        write_file("user,item,overall,food\na,x,0,2\nb,x,4,-1.0\nc,x,3,?\nd,,3,3\ne,x,2,2\n"),
        missing=[-1, 0, "?"],
    )
    assert rows == [("a", "x", None, None), ("b", "x", 4, None), ("c", "x", 3, None), ("e", "x", 2, 2)]
    assert "1 rows have no overall rating, and count as events" in caplog.text
    assert "1 rows with no item, such as row 4" in caplog.text


@pytest.mark.parametrize(
    "dates",
    [
        ("2024-02-01", "2023-12-31"),
        ("Feb 1, 2024", "Dec 31, 2023"),
        ("01/02/2024", "13/01/2024"),
        ("02/01/2024", "01/13/2024"),
        ("2024-01-01T10:00:00Z", "2024-01-01T11:00:00+02:00"),
        ("1700000000", "999999999"),
        ("2020-01-01", ""),
    ],
)
def test_the_later_date_wins_whatever_the_row_order(dates):
    frame = pd.DataFrame({"user": "a", "item": "x", "overall": [5, 1], "date": dates})
    assert read_rows(frame) == read_rows(frame[::-1]) == [("a", "x", 5)]


@given(
    st.lists(st.tuples(st.sampled_from(["a", "b", ""]), st.sampled_from("xy"), st.integers(1, 5)), min_size=1)
)
def test_with_no_dates_the_last_row_wins_and_anonymous_rows_all_stay(rows):
    latest_ratings = {(user, item): rating for user, item, rating in rows if user}
    expected = [(None, item, rating) for user, item, rating in rows if not user]
    expected += [(*pair, rating) for pair, rating in latest_ratings.items()]
    actual = read_rows(pd.DataFrame(rows, columns=["user", "item", "overall"]))
    assert sorted(map(str, ((u, i, int(r)) for u, i, r in actual))) == sorted(map(str, expected))


def test_numbers_that_are_not_ratings_are_not_criteria(caplog):
    rng = np.random.default_rng(0)
    overall = rng.integers(1, 6, 300)
    frame = pd.DataFrame(
        {"user": range(300), "item": 1, "overall": overall, "food": overall, "view": overall * 20}
    )
    noise = {
        "fold": rng.integers(5, size=300),
        "helpfulVotes": overall,
        "cost": 120.5,
        "stay": rng.integers(1, 15, 300),
    }
    assert load_interactions(frame.assign(**noise, spa=None, text="fine"))[0].schema.criteria == (
        "food",
        "view",
    )
    assert all(f"'{name}' is not used" in caplog.text for name in ("cost", "stay", "spa"))
    assert load_interactions(frame.assign(**noise), criteria=["stay"])[0].schema.criteria == ("stay",)


def test_a_criterion_that_only_a_later_file_has_is_reported(write_file):
    files = [
        write_file("user,item,overall\na,x,3\n", "1.csv"),
        write_file("user,item,overall,food\nb,x,4,5\n", "2.csv"),
    ]
    with pytest.raises(InputError, match="'food' that the first rows lack"):
        load_interactions(files)
    assert read_rows(files, criteria="food") == [("a", "x", 3, None), ("b", "x", 4, 5)]


def test_item_tables_may_lack_repeat_and_add_items(write_file, caplog):
    items = write_file("item,price,zip\na,10,01\na,20,02\nextra,Unknown,03\nb,5,04\n", "items.csv")
    reviews = read_reviews(write_file(CLEAN), items=items)
    vocabulary = prepare_in_process(reviews, reviews.clean())[0].items
    assert vocabulary.names.tolist() == ["a", "b", "extra", "é"]
    assert reviews.items.align_rows(vocabulary).to_pydict() == {
        "price": [20, 5, None, None],
        "zip": ["02", "04", "03", None],
    }
    assert "'Unknown'" in caplog.text and "repeat an id" in caplog.text
    with pytest.raises(InputError, match="none of the reviewed items"):
        load_interactions(write_file(CLEAN), items=write_file("item,price\nz,1\n", "other.csv"))


def test_raw_tripadvisor_data_requires_its_missing_codes_and_anonymous_ids(real_data):
    raw = real_data / "tripadvisor_raw.csv.gz"
    with pytest.raises(
        InputError, match=r"(?s)--missing=-1,0.*--anonymous 'A TripAdvisor Member' --anonymous lass="
    ):
        load_interactions(raw)
    _, rows = load_interactions(raw, missing=[-1, 0], anonymous=["A TripAdvisor Member", "lass="])
    assert np.nanmin(rows.values) == 1
    assert (rows.user < 0).sum() > 60_000


def test_zero_is_a_rating_where_the_scale_starts_there(real_data):
    schema = load_interactions(real_data / "restaurants.csv")[0].schema
    assert (schema.criteria, str(schema.scales[0])) == (("food_rating", "service_rating"), "0 to 2 by 1")
