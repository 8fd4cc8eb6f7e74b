"""Synthetic rows in the layouts of public data sets, and the options that errors suggest."""

import json
import shlex

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from engine import InputError, inspect, read_reviews, update
from engine.core.errors import OptionsNeededError
from tests.commands import get_cli_error, run_cli
from tests.engine.data.test_files import make_tar, make_zip
from tests.engine.data.test_reading import load_interactions, read_rows
from tests.planted import generate_planted_reviews, train_quickly

ROWS = [(n % 4, n % 3, 1 + n % 5, 1_500_000_000 + 86400 * n) for n in range(12)]


def format_rows(header, line):
    """Format `ROWS` with `line`, whose placeholders are u(ser), i(tem), r(ating), t(ime) and a unique n."""
    return header + "".join(
        line % {"u": u, "i": i, "r": r, "t": t, "n": t % 997} + "\n" for u, i, r, t in ROWS
    )


def read_roles(source, **options):
    schema = load_interactions(source, **options)[0].schema
    return " ".join(
        filter(None, (schema.user, schema.item, schema.time, *schema.ratings, schema.event, schema.count))
    )


def capture_suggestion(source, **options):
    with pytest.raises(OptionsNeededError) as error:
        load_interactions(source, **options)
    return error.value


@pytest.mark.parametrize(
    ("header", "line", "expected"),
    [
        (
            "",
            '{"reviewerID": "A%(u)d", "asin": "B%(i)d", "helpful": [1], "overall": %(r)d, "verified": true, '
            '"vote": "1,200", "style": {"Size:": " 4"}, "reviewTime": "09 3, 2009", "unixReviewTime": %(t)d}',
            "reviewerID asin unixReviewTime overall",
        ),
        (
            "",
            '{"rating": %(r)d, "asin": "V%(n)d", "parent_asin": "P%(i)d", "user_id": %(u)d, "images": [{}]}',
            "user_id parent_asin rating",
        ),
        (
            "customer_id\tproduct_id\tproduct_parent\tstar_rating\ttotal_votes\treview_body\treview_date\n",
            '%(u)d\tB%(i)d\t55%(i)d123\t%(r)d\t2\t"Great\t2015-08-31',
            "customer_id product_id review_date star_rating",
        ),
        ('"User-ID";"ISBN";"Book-Rating"\n', '"%(u)d";"0%(i)dX";"%(r)d"', "User-ID ISBN Book-Rating"),
        (
            "airline_name,author,date,overall_rating,seat_comfort_rating,recommended\n",
            "air-%(i)d,P %(u)d,2015-04-10,%(r)d,%(r)d,0",
            "author airline_name date overall_rating seat_comfort_rating",
        ),
        (
            "user_id:token\titem_id:token\trating:float\ttimestamp:float\n",
            "%(u)d\t%(i)d\t%(r)d\t%(t)d",
            "user_id item_id timestamp rating",
        ),
        ("user_id,book_id,is_read,rating,is_reviewed\n", "%(u)d,%(i)d,1,%(r)d,0", "user_id book_id rating"),
        ("userid,itemid,rating,Time,Companion\n", "%(u)d,%(i)d,%(r)d,Weekday,Alone", "userid itemid rating"),
        ("user,item,rating,time\n", "%(u)d,%(i)d,%(r)d,18:30", "user item rating"),
        (
            "",
            '{"ratings": {"overall": %(r)d, "rooms": %(r)d}, "author": {"id": %(u)d, "n": 2}, "item": %(i)d}',
            "author.id item ratings.overall ratings.rooms",
        ),
        ("", "%(u)d %(i)d %(r)d %(t)d", "1 2 4 3"),
        ("", "u%(u)d,i%(i)d", "1 2"),
    ],
)
def test_a_public_layout_needs_no_option(write_file, header, line, expected):
    file = write_file(format_rows(header, line), "rows")
    assert read_roles(file) == expected
    assert len(load_interactions(file)[1]) == len(ROWS)


@pytest.mark.parametrize(
    ("header", "line", "initial_options", "expected"),
    [
        (
            "id,city,name,reviews.date,reviews.id,reviews.rating,reviews.text,reviews.username\n",
            "AV%(i)d,Rome,Inn %(i)d,2016-01-30T00:00:00Z,,%(r)d,Nice %(n)d,p%(u)d",
            {},
            "reviews.username id reviews.date reviews.rating",
        ),
        (
            "id,shop_code,food,cust_no,final_grade\n",
            "%(n)d,s%(i)d,%(r)d,c%(u)d,%(r)d",
            {},
            "cust_no shop_code final_grade food",
        ),
        ("", '%(u)d,"Game %(i)d",play,%(n)d.5,0', {}, "1 2 3 4"),
        ("", '%(u)d,"Game %(i)d",play,%(r)d,0', {"overall_col": "4"}, "1 2 4"),
        ("", "%(u)d,%(i)d,25207%(i)d,pv,%(t)d", {}, "1 2 5 4"),
        ("", "%(u)d,%(i)d,%(n)d00", {}, "1 2 3"),
        ("", "%(u)d,%(i)d,%(r)d,%(r)d,%(t)d", {}, "1 2 5 3 4"),
    ],
)
def test_one_message_gives_every_option_that_is_needed(write_file, header, line, initial_options, expected):
    file = write_file(format_rows(header, line))
    options = dict(capture_suggestion(file, **initial_options).options)
    if "criteria" in options:
        options["criteria"] = list(filter(None, options["criteria"].split(",")))
    assert read_roles(file, **initial_options, **options) == expected


def test_the_suggested_command_runs(write_file):
    file = write_file(format_rows("who,shop name,grade\n", "c%(u)d,s%(i)d,%(r)d"), "my reviews.csv")
    message = get_cli_error("inspect", file, "--missing=0")
    assert "no user column and no item column and no overall column" in message
    process = run_cli(*shlex.split(message.splitlines()[-1])[1:])
    assert process.returncode == 0 and "utf-8" in process.stdout and "1 to 5 by 1" in process.stdout


def test_swapped_user_and_item_columns_are_reported(write_file):
    file = write_file("".join(f"b{n % 3},p{n},4\n" for n in range(60)))
    assert len(load_interactions(file, **capture_suggestion(file).options)[0].users) == 60
    assert len(load_interactions(file, user_col="2")[0].users) == 60
    assert len(load_interactions(file, user_col="1", item_col="2")[0].users) == 3
    assert len(load_interactions(write_file(file.read_text().replace(",", "::")))[0].users) == 3
    assert (
        capture_suggestion(write_file(format_rows("", "B0%(i)d,A2ZZTESTUSER%(u)d,%(r)d"))).options["user_col"]
        == "2"
    )


MOVIELENS_LATEST = {
    "ml/links.csv": "movieId,imdbId\n0,01\n1,02\n2,03\n",
    "ml/movies.csv": "movieId,title\n0,A\n1,B\n2,C\n",
    "ml/ratings.csv": format_rows("userId,movieId,rating\n", "%(u)d,%(i)d,%(r)d"),
    "ml/tags.csv": format_rows("userId,movieId,tag\n", "%(u)d,%(i)d,a rather long tag"),
}
MOVIELENS_1M = {
    "ml/movies.dat": "0::A::Drama\n1::B::Drama\n2::C::Drama\n",
    "ml/ratings.dat": format_rows("", "%(u)d::%(i)d::%(r)d::%(t)d"),
    "ml/users.dat": "0::F::1\n1::M::56\n",
}
RECBOLE = {
    "ml/ml-1m.inter": format_rows("user_id:token\titem_id:token\trating:float\n", "%(u)d\t%(i)d\t%(r)d"),
    "ml/ml-1m.item": "item_id:token\ttitle:token\trating:float\n0\tA\t3\n1\tB\t3\n2\tC\t4\n",
}


@pytest.mark.parametrize("members", [MOVIELENS_LATEST, MOVIELENS_1M, RECBOLE])
def test_a_directory_or_archive_of_several_tables_suggests_an_option_for_each(write_file, tmp_path, members):
    for name, content in members.items():
        write_file(content, name)
    for source in (
        tmp_path / "ml",
        write_file(make_zip(members), "ml.zip"),
        write_file(make_tar(members), "ml.tgz"),
    ):
        error = capture_suggestion(source)
        encoding, rows = load_interactions(error.source[1], **error.options)
        assert rows.values[:, 0].sum() == sum(row[2] for row in ROWS)
        assert encoding.catalogue[0].to_pylist() == ["A", "B", "C"]
        assert ("users" in error.options) == (members is MOVIELENS_1M)


@pytest.mark.parametrize("words", [("True", "False"), ("like", "Dislike"), (True, False)])
def test_binary_words_are_ratings_of_1_and_0(words):
    frame = pd.DataFrame({"user": ["a", "b"], "item": "x", "rating": words, "seen": words})
    assert read_rows(frame) == [("a", "x", 1), ("b", "x", 0)]
    with pytest.raises(InputError, match="not a number"):
        load_interactions(frame.assign(rating=[words[0], "4"]))


def make_ratings(counts):
    ratings = np.repeat(list(counts), list(counts.values()))
    return pd.DataFrame({"user": range(len(ratings)), "item": "x", "rating": ratings})


@pytest.mark.parametrize(
    "counts",
    [
        {0: 15, 5: 30, 6: 30, 7: 30, 8: 30, 10: 9},
        {0: 700, 1: 2, 2: 3, 3: 6, 5: 50, 8: 100, 10: 80},
        {0: 540, 1: 10, 2: 30, 3: 100, 4: 170, 5: 150},
    ],
)
def test_inflated_zeros_are_refused_unless_an_option_defines_them(counts):
    with pytest.raises(InputError, match="--missing=0"):
        load_interactions(make_ratings(counts))
    assert inspect(read_reviews(make_ratings(counts), missing=0)).counts["events: event"] == counts[0]
    assert load_interactions(make_ratings(counts), scale=(0, 10))[0].schema.scales[0].low == 0


def test_a_few_zeros_in_a_criterion_are_a_code_if_their_reviews_are_ordinary():
    reviews = generate_planted_reviews(60, 20).train
    with pytest.raises(InputError, match=r"'food'.*--missing=0"):
        load_interactions(
            reviews.assign(food=reviews.food.mask(reviews.index % 20 == 0, 0), overall=2 * reviews.overall)[
                :190
            ]
        )


@pytest.mark.parametrize(
    "counts", [{3: 9, 58: 9, 197: 9, 300_000: 1}, {n: 900 // n**2 + 1 for n in range(1, 60)}]
)
def test_counts_are_not_ratings(counts):
    with pytest.raises(InputError, match="--overall-col '' --count-col rating"):
        load_interactions(make_ratings(counts))
    assert load_interactions(make_ratings(counts), overall_col="", count_col="rating")[1].count.max() == max(
        counts
    )


def test_a_scale_to_100_and_a_user_who_repeats_reviews_are_kept():
    assert load_interactions(make_ratings(dict.fromkeys(range(101), 3)))[0].schema.scales[0].high == 100
    repeats = pd.DataFrame({"user": "ana", "item": np.arange(300) % 50, "rating": 1 + np.arange(300) // 60})
    with pytest.raises(InputError, match="--keep-latest"):
        load_interactions(repeats)
    assert [row[::2] for row in read_rows(repeats, keep_latest=True)] == [("ana", 5)] * 50


def test_structs_are_columns_as_json_objects_are(write_file):
    records = [{"author": {"id": u, "visits": t}, "item": i, "rating": r} for u, i, r, t in ROWS]
    expected = read_rows(write_file("\n".join(map(json.dumps, records)), "r.jsonl"))
    assert read_rows(pa.Table.from_pylist(records)) == read_rows(pd.DataFrame(records)) == expected
    assert {row[0] for row in expected} == set("0123")


def test_advice_names_only_options_that_the_command_has(write_file, tmp_path):
    file = write_file(format_rows("", "%(u)d,%(i)d,%(r)d,%(r)d"))
    model = train_quickly(read_reviews(file, criteria="4"), retriever="popular", out=tmp_path / "bundle")
    update(tmp_path / "bundle", reviews=write_file("9,1,3,3\n", "new.csv"))
    with pytest.raises(InputError, match="outside the scale") as error:
        update(tmp_path / "bundle", reviews=write_file("9,1,7,3\n", "new.csv"))
    assert "--scale" not in str(error.value)
    for table in ("item,grade\n1,3\n", "item,overall\n1,good\n", "what,grade\n1,3\n"):
        with pytest.raises(InputError) as error:
            model.recommend(ratings=write_file(table, "mine.csv"))
        assert "--" not in str(error.value)
    with pytest.raises(InputError, match="no user column and no item column") as error:
        model.predict(write_file("who,what\na,b\n", "pairs.csv"))
    assert "--" not in str(error.value)
