"""Workbooks, title rows, headerless files, ambiguous column names, and `inspect`."""

from datetime import datetime

import fsspec
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from openpyxl import Workbook

from engine import InputError, inspect, read_reviews
from tests.commands import run_cli
from tests.engine.data.test_reading import CLEAN, ROWS, load_interactions, read_rows
from tests.planted import generate_planted_reviews, train_quickly


def write_workbook(path, **sheets):
    book = Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def test_a_workbook_with_notes_a_title_and_typed_cells(tmp_path, caplog):
    rows = [[7 if user == "7" else user, *rest, datetime(2024, 2, 1)] for user, *rest in ROWS]
    table = [
        ["Reviews"],
        [],
        ["user", "item", "overall", "food", "date"],
        *rows,
        [],
        ["NA", "é", 4, 4, datetime(2023, 3, 2)],
    ]
    assert (
        read_rows(write_workbook(tmp_path / "r.xlsx", notes=[["By", "ana"], ["On", "Monday"]], data=table))
        == ROWS
    )
    assert "1 line(s) above the table" in caplog.text and "'Reviews'" in caplog.text
    with pytest.raises(InputError, match="'may', 'june' each hold a table"):
        load_interactions(write_workbook(tmp_path / "two.xlsx", may=table, june=table))
    (tmp_path / "r.csv").write_text(CLEAN)
    assert len(read_reviews(tmp_path).partitions) == 1


@pytest.mark.parametrize("separator", ["\t", "::", ","])
def test_movielens_files_need_no_option(tmp_path, separator):
    ratings = "1,10,4.5,978300760\n1,10,2,878300760\n2,11,3,978300761\n"
    (tmp_path / "u.data").write_text(ratings.replace(",", separator))
    (tmp_path / "movies.dat").write_text('10::"Heat", or not: 2 (1995)::Crime|Drama\n11::Up::Comedy\n')
    (tmp_path / "pairs.txt").write_text(f"2{separator}10\n{separator}\n1{separator}11\n")
    assert read_rows(tmp_path / "u.data") == [("1", "10", 4.5), ("2", "11", 3)]
    model = train_quickly(read_reviews(tmp_path / "u.data", items=tmp_path / "movies.dat"))
    assert model.bundle.catalogue["2"][0].as_py() == '"Heat", or not: 2 (1995)'
    assert model.predict(tmp_path / "pairs.txt").equals(model.predict([(2, 10), (1, 11)]))


def test_columns_of_a_headerless_file_are_named_by_position(tmp_path):
    (tmp_path / "1.csv").write_text("x,ana,4,5\n")
    assert read_rows(tmp_path, user_col="2", item_col="1", criteria=["4"]) == [("ana", "x", 4, 5)]
    (tmp_path / "0.csv").write_text(CLEAN)
    with pytest.raises(InputError, match="some have a header and some have none"):
        load_interactions(tmp_path)


IDS = st.sampled_from(
    ["007", "7", "NA", "1e5", "1234567890123456789", "é", "a;b", 'say "hi"', "x,y", "p|q", "a::b"]
)


@given(
    st.lists(st.tuples(IDS, IDS, st.sampled_from([1, 2.5, 5])), min_size=1),
    st.sampled_from(",;\t|"),
    st.booleans(),
)
def test_any_table_reads_the_same_with_any_separator_and_title(rows, separator, has_title):
    frame = pd.DataFrame(rows, columns=["user", "item", "overall"])
    text = (
        "Reviews: all, so far\n" * has_title + frame.to_csv(sep=separator, decimal=",", index=False)
        if separator != ","
        else frame.to_csv(index=False)
    )
    fsspec.filesystem("memory").pipe("/any.csv", text.encode())
    assert read_rows("memory://any.csv") == read_rows(frame)


def test_ids_that_are_numbers_in_one_shard_and_text_in_the_next(tmp_path):
    pd.DataFrame({"user": [7, 1234567890123456789], "item": 1, "overall": 3}).to_parquet(
        tmp_path / "0.parquet"
    )
    (tmp_path / "1.csv").write_text("user,item,overall\n7,1,5\n007,x,4\n")
    assert read_rows(tmp_path) == [("007", "x", 4), ("1234567890123456789", "1", 3), ("7", "1", 5)]


@pytest.mark.parametrize("name", ["item", "score", "time", "user"])
def test_a_criterion_may_have_the_name_of_a_role_or_an_output(name):
    reviews = (
        generate_planted_reviews()
        .train.rename(columns={"user": "guest", "item": "hotel"})
        .rename(columns={"food": name})
    )
    model = train_quickly(reviews, "hybrid")
    assert model.bundle.schema.criteria == (name, "service")
    recommendations = model.recommend("u1", weights={name: 2})
    assert (
        recommendations.item.str.startswith("i").all()
        and recommendations[f"criteria.{name}"].between(1, 5).all()
    )
    assert model.predict(reviews[:3]).item.tolist() == reviews.hotel[:3].tolist()


def test_zeros_in_every_column_are_codes_unless_they_come_with_poor_overall_ratings():
    reviews, rng = generate_planted_reviews().train, np.random.default_rng(0)
    with pytest.raises(InputError, match="--missing=0"):
        load_interactions(
            reviews.assign(**{n: reviews[n] * (rng.random(len(reviews)) < 0.9) for n in reviews.columns[2:]})
        )
    from_zero = reviews.assign(**{n: (reviews[n] - 1) * 2 for n in reviews.columns[2:]})
    assert load_interactions(from_zero)[0].schema.scales[1].low == 0


def test_an_uncorrelated_criterion_logs_a_warning(caplog):
    reviews = generate_planted_reviews().train
    load_interactions(reviews.assign(group=np.random.default_rng(0).integers(1, 6, len(reviews))))
    assert caplog.text.count("does not follow") == 1 and "'group'" in caplog.text


@pytest.mark.parametrize(
    ("line", "message"),
    [("[" * 65 + "]" * 65, "64 deep"), ("[" * 10**5, "64 deep"), (f'"{"x" * (5 << 20)}"', "4 MiB")],
    ids=range(3),
)
def test_json_past_a_limit_is_refused(tmp_path, line, message):
    (tmp_path / "r.jsonl").write_text(f'{{"user": 1, "item": 1, "overall": 3, "text": {line}}}')
    with pytest.raises(InputError, match=f"line 1 is .* {message}"):
        load_interactions(tmp_path / "r.jsonl")


def test_inspect_counts_kept_and_excluded_rows(tmp_path):
    (file := tmp_path / "r.csv").write_text(CLEAN + "7,b,3,\n7,a,3,3\n,a,2,2\nx,,1,1\n")
    inspection = inspect(file)
    assert inspection.columns[-1] == {
        "column": "food",
        "role": "criterion",
        "scale": "1 to 5 by 1",
        "missing": pytest.approx(2 / 7),
    }
    assert list(inspection.counts.values()) == [6, 1, 4, 3, 3, 0]
    assert [(row["rows"], row["example"]) for row in inspection.left_out] == [
        (1, f"row {n} of {file}") for n in (8, 2)
    ]
    process = run_cli("inspect", file)
    assert process.returncode == 0 and "28.6%" in process.stdout and "a later review" in process.stdout
    file.write_text(CLEAN + "x,y,-1,3\n")
    process = run_cli("inspect", file)
    assert process.returncode == 2 and "-1 to 5" in process.stdout and "--missing=-1" in process.stderr
