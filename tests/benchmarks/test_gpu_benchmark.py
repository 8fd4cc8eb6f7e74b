import os
import signal
import time
from functools import partial

import pandas as pd

from benchmarks.gpu import load_split
from benchmarks.runner import run_part, run_parts


def test_parts_after_an_exception_and_a_crash_still_run_and_the_status_is_nonzero(capfd):
    parts = {
        "raises": partial(int, "x"),
        "crashes": partial(signal.raise_signal, signal.SIGKILL),
        "measures": partial(dict, RMSE=0.5),
    }
    assert run_parts(parts, timeout=600) == 1
    progress, summary = capfd.readouterr().out.split("== Summary")
    for output in (progress, summary):
        assert "ValueError: invalid literal" in output and "exited with code -9" in output
        assert "measures passed" in output and "0.5000" in output


def test_a_hung_part_is_killed_at_its_timeout():
    result = run_part(partial(time.sleep, 600), timeout=1)
    assert (result["status"], result["reason"]) == ("failed", "timed out after 1 s")


def test_the_status_is_zero_when_every_part_passes():
    assert run_parts({"measures": dict}, timeout=600) == 0


def test_beeradvocate_is_read_from_a_subdirectory_and_otherwise_generated(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    name, train_rows, _ = load_split(None, 3000)
    assert (name, len(train_rows)) == ("generated", 3000) and "not found" in capsys.readouterr().out
    os.mkdir(".data")
    reviews = pd.DataFrame({"user": list("abc"), "item": "x", "overall": 3, "fold": [0, 1, 2]})
    reviews.to_csv(".data/beeradvocate.csv.gz", index=False)
    name, train_rows, test_rows = load_split(None, 3000)
    assert (name, list(train_rows.user), list(test_rows.user)) == ("beeradvocate", ["b", "c"], ["a"])
    assert "fold" not in train_rows
