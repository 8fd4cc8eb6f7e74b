import io
import json
import os
import pty
import re
import shlex
import shutil
import subprocess
import tomllib
from pathlib import Path

import pandas as pd
import pytest

from engine import Recommender, versions
from tests.commands import COMMAND, get_cli_error, read_cli_output, run_cli
from tests.planted import generate_planted_events

RATINGS = [
    "overall",
    "stars",
    "std",
    *(f"criteria.{name}" for name in ("value", "rooms", "location", "cleanliness", "service")),
]
STATUS = ["user_status", "item_status"]


def test_version_is_that_of_the_project():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert run_cli("--version").stdout == f"multicrit {project['version']}\n"


def test_train_logs_the_schema_and_takes_settings(hotels, tmp_path):
    (tmp_path / "settings.yaml").write_text("epochs: 2\nuser_shrink: 9\n")
    settings = ["--config", tmp_path / "settings.yaml", "--set", "user_shrink=1e-1"]
    result = run_cli(
        "train",
        hotels / "reviews.csv",
        "--out",
        tmp_path / "m",
        "--model",
        "bias",
        "--criteria",
        "value,rooms",
        *settings,
    )
    assert (result.returncode, result.stdout) == (0, "")
    assert "overall 'overall' (1 to 5 by 1)\nCriteria: value, rooms" in result.stderr
    used = Recommender.load(tmp_path / "m").describe()["settings"]
    assert (used["epochs"], used["user_shrink"]) == (2, 0.1)


@pytest.mark.parametrize(
    ("name", "read"),
    [
        ("o.csv.gz", pd.read_csv),
        ("o.parquet", pd.read_parquet),
        ("o.jsonl", lambda path: pd.read_json(path, lines=True)),
    ],
)
def test_predict_writes_one_row_for_each_pair_in_order(hotels, tmp_path, name, read):
    (tmp_path / "pairs.csv").write_text("item,user\nh0003,u00009\nh0001,new\nh0003,u00009\nnone,u00001\n")
    assert (
        run_cli("predict", hotels / "bundle", tmp_path / "pairs.csv", "--out", tmp_path / name).returncode
        == 0
    )
    rows = read(tmp_path / name)
    assert list(rows) == ["user", "item", *RATINGS, *STATUS]
    assert rows.user_status.tolist() == ["known", "cold", "known", "known"]
    assert rows.overall.tolist() == pytest.approx(
        Recommender.load(hotels / "bundle").predict(tmp_path / "pairs.csv").overall
    )


def test_recommend_takes_every_part_of_a_query(hotels, tmp_path):
    (tmp_path / "mine.csv").write_text("item,overall,rooms\nh0000,5,4\nh0006,2,\n")
    options = [
        "--filter",
        "city=Rome,Paris",
        "--filter",
        "price<=200",
        "--exclude",
        "h0001,h0012",
        "--weight",
        "rooms=2",
        "--min",
        "value=3",
    ]
    actual = read_cli_output(
        "recommend", hotels / "bundle", "--ratings", tmp_path / "mine.csv", "-k", 4, *options
    )
    query = {
        "filter": {"city": ["Rome", "Paris"], "price": {"<=": 200}},
        "exclude": ["h0001", "h0012"],
        "weights": {"rooms": 2},
        "min": {"value": 3},
    }
    expected = Recommender.load(hotels / "bundle").recommend(k=4, ratings=tmp_path / "mine.csv", **query)
    assert list(actual)[: 4 + len(RATINGS)] == ["user", "rank", "item", "score", *RATINGS]
    assert actual.item.tolist() == expected.item.tolist()


def test_a_cold_start_query_needs_no_user_and_warns_of_an_unknown_filter_value(hotels):
    options = ["--filter", "city!=rome,Pariss", "--boost", "h0001=50", "--max-per", "city=1"]
    result = run_cli("recommend", hotels / "bundle", *options)
    query = {"filter": {"city": {"!=": "Rome"}}, "boost": {"h0001": 50}, "max_per": {"city": 1}}
    actual, expected = (
        pd.read_csv(io.StringIO(result.stdout)),
        Recommender.load(hotels / "bundle").recommend(**query),
    )
    assert actual[["item", "boosted"]].equals(expected[["item", "boosted"]]) and actual.boosted[0]
    assert "No item has 'Pariss' in the column 'city'. The nearest are 'Paris'" in result.stderr


def test_recommend_all_lists_every_user(hotels):
    assert (
        read_cli_output("recommend", hotels / "bundle", "--all", "-k", 2).groupby("user").size().tolist()
        == [2] * 1500
    )


def test_a_terminal_gets_a_table_with_names(hotels):
    controller, terminal = pty.openpty()
    subprocess.run(
        [*COMMAND, "recommend", hotels / "bundle", "--user", "[red]x", "-k", "2"], stdout=terminal, check=True
    )
    screen = os.read(controller, 1 << 16).decode()
    best = Recommender.load(hotels / "bundle").recommend().item[0]
    assert "user: [red]x" in screen
    assert pd.read_csv(hotels / "hotels.csv").set_index("item").name[best] in screen


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train {0}/absent.csv --out {1}/m", "No such file"),
        ("train {0}/hotels.csv --out {1}/m", "no user column"),
        ("train {0}/reviews.csv --out {1}/m --model best", "no model 'best'"),
        ("train {0}/reviews.csv --out {1}/m --set epochs=many", "epochs: "),
        ("train {0}/reviews.csv --out {1}/m --scale 5", "--scale takes"),
        ("train {0}/reviews.csv --out {1}/m --workers 0", "workers must be at least 1, got 0"),
        ("train {0}/reviews.csv --out {0}/hotels.csv", "is a file, not a directory"),
        ("train --out {1}/m", "Give reviews, events or both"),
        ("predict {0}/bundle {0}/hotels.csv", "no user column"),
        ("recommend {1} --user a", "no bundle at"),
        ("recommend {0}/bundle --all --user a", "takes no --user"),
        ("recommend {0}/bundle --user a --filter price", "Cannot read the filter"),
        ("recommend {0}/bundle --user a --out {1}/list.doc", "Cannot write a file named"),
        ("recommend {0}/bundle --user a --weight view=2 --out {1}/list.csv", "no criterion 'view'"),
        ("serve {1}", "no bundle at"),
    ],
)
def test_bad_input_exits_with_2_and_writes_nothing(hotels, tmp_path, command, message):
    assert message in get_cli_error(*command.format(hotels, tmp_path).split())
    assert not list(tmp_path.iterdir())


def test_a_failed_run_leaves_the_bundle_as_it_was(hotels, tmp_path):
    (tmp_path / "bad.csv").write_text("user,item,overall\na,x,3\nb,x,five\n")
    before = {path: path.stat().st_mtime_ns for path in (hotels / "bundle").rglob("*")}
    assert "row 2: 'overall' is 'five'" in get_cli_error(
        "train", tmp_path / "bad.csv", "--out", hotels / "bundle"
    )
    assert {path: path.stat().st_mtime_ns for path in (hotels / "bundle").rglob("*")} == before


def test_evaluate_prints_a_table_and_writes_its_files(hotels, tmp_path):
    options = [
        "--model",
        "bias,popular",
        "--set",
        "bias.epochs=3",
        "--split",
        "time",
        "--workers",
        1,
        "--out",
        tmp_path,
    ]
    result = run_cli("evaluate", hotels / "reviews.csv", *options)
    results = json.loads((tmp_path / "results.json").read_text())
    assert results["about"]["settings"]["bias"]["epochs"] == 3
    assert (
        f"{results['results']['bias']['rmse']['mean']:.4f}" in result.stdout and "Folds won" in result.stdout
    )
    assert (tmp_path / "report.html").exists()


def test_the_lifecycle_of_a_bundle(hotels, tmp_path):
    bundle = shutil.copytree(hotels / "bundle", tmp_path / "bundle")
    (tmp_path / "new.csv").write_text("user,item,overall\nana,h0001,5\n")
    (tmp_path / "views.csv").write_text("user,item,event\nana,h0003,view\n")
    (tmp_path / "ids.txt").write_text("u00002\nnobody\n")
    rows = [
        "--reviews",
        tmp_path / "new.csv",
        "--events",
        tmp_path / "views.csv",
        "--items",
        hotels / "hotels.csv",
    ]
    removals = ["--drop-item", "h0002", "--forget-user", "u00001", "--forget-users", tmp_path / "ids.txt"]
    result = run_cli("update", bundle, *rows, *removals)
    assert result.returncode == 0 and "Forgot 2 user(s)" in result.stderr and "'nobody'" in result.stderr
    assert "Added 1 user, 1 review, 1 event" in result.stderr
    assert len(Recommender.load(bundle).recommend("ana", k=999)) == 117
    assert run_cli("rollback", bundle).returncode == 0
    assert not {"ana", "u00001", "u00002"} & set(Recommender.load(bundle).users)

    held = run_cli("train", tmp_path / "new.csv", "--model", "popular", "--out", bundle)
    assert held.returncode == 3 and "It has 1 user, and the live version has 1,498" in held.stderr
    listing = run_cli("versions", bundle).stdout
    assert re.findall("live|held|set aside", listing) == ["live", "set aside", "held"]
    assert run_cli(*shlex.split(held.stderr.rpartition("multicrit ")[2])).returncode == 0
    assert run_cli("prune", bundle, "--keep", 1).returncode == 0
    assert Recommender.load(bundle).users == ["ana"] and len(versions(bundle)) == 1


def test_events_alone_train_and_a_querys_events_give_recommendations(tmp_path):
    generate_planted_events().to_csv(tmp_path / "events.csv", index=False)
    (tmp_path / "visit.csv").write_text("item,event\ni1,view\ni3,purchase\n")
    result = run_cli("train", "--events", tmp_path / "events.csv", "--out", tmp_path / "m")
    assert result.returncode == 0 and "Events: view, purchase" in result.stderr
    expected = Recommender.load(tmp_path / "m").recommend(events=["i1", {"item": "i3", "kind": "purchase"}])
    assert read_cli_output("recommend", tmp_path / "m", "--events", tmp_path / "visit.csv").item.equals(
        expected.item
    )


def test_drivers_and_given_criteria_match_the_python_api(hotels):
    bundle, model = hotels / "bundle", Recommender.load(hotels / "bundle")
    result = run_cli("drivers", bundle, "--item", "h0001", "--peers", "city")
    assert "not causes" in result.stderr
    pd.testing.assert_frame_equal(
        pd.read_csv(io.StringIO(result.stdout)), model.drivers(item="h0001", peers="city")
    )
    actual = read_cli_output("predict", bundle, hotels / "reviews.csv", "--given-criteria")
    expected = model.predict(hotels / "reviews.csv", given_criteria=True)
    assert list(actual) == list(expected) and actual.overall.tolist() == pytest.approx(
        expected.overall.tolist()
    )
