"""The limits on columns, expansion and memory; control characters in output; and a full disk."""

import bz2
import gzip
import itertools
import json
import lzma
import os
import pty
import re
import subprocess

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from engine import InputError, inspect, read_reviews
from engine.data.readers import limits
from tests.commands import COMMAND, get_cli_error
from tests.engine.data.test_files import make_tar, make_zip

REPETITIVE = b"user,item\n" + b"ana,p0\nbo,p1\n" * 200_000


COMPRESSORS = {
    "csv.gz": gzip.compress,
    "csv.xz": lzma.compress,
    "zip": lambda content: make_zip({"events.csv": content}),
    "tar.gz": lambda content: make_tar({"events.csv": content.decode()}),
}


@pytest.fixture
def low_expansion_limit(monkeypatch):
    monkeypatch.setattr(limits, "UNCHECKED_EXPANDED_BYTES", 1 << 16)


@pytest.mark.parametrize(("extension", "compress"), [*COMPRESSORS.items(), ("xlsx", COMPRESSORS["zip"])])
def test_a_file_past_the_maximum_ratio_is_refused(write_file, low_expansion_limit, extension, compress):
    with pytest.raises(InputError, match="100 times its compressed size"):
        inspect(write_file(compress(REPETITIVE), f"events.{extension}"))


@pytest.mark.parametrize(("extension", "compress"), [*COMPRESSORS.items(), ("csv.bz2", bz2.compress)])
def test_a_file_within_the_maximum_ratio_is_read_at_any_size(
    write_file, low_expansion_limit, extension, compress
):
    events = pd.DataFrame(np.random.default_rng(0).integers(1000, size=(30_000, 2)), columns=["user", "item"])
    path = write_file(compress(events.to_csv(index=False).encode()), f"events.{extension}")
    assert inspect(path).counts["events: event"] == len(events)


def test_parquet_with_too_many_rows_for_its_size_is_refused(tmp_path, low_expansion_limit):
    pq.write_table(
        pa.table({name: pa.repeat("a", 500_000) for name in ("user", "item")}), tmp_path / "a.parquet"
    )
    with pytest.raises(InputError, match="100 times its compressed size"):
        read_reviews(tmp_path / "a.parquet")


def test_rows_past_the_memory_limit_are_refused(write_file, monkeypatch):
    monkeypatch.setattr(limits, "MAX_MEMORY_SHARE", 1e-9)
    with pytest.raises(InputError, match=r"of this machine's memory.*--workers"):
        inspect(write_file(REPETITIVE))


@pytest.mark.parametrize(
    ("file_format", "column_count"),
    [("csv", 2_000), *itertools.product(["csv", "jsonl", "parquet", "arrow"], [2_001, 30_000])],
)
def test_columns_are_read_up_to_the_limit(write_file, tmp_path, file_format, column_count):
    record = {"user": "ana", "item": "p0"} | {f"column{n}": "x" for n in range(column_count - 2)}
    if file_format == "csv":
        source = write_file("\n".join(map(",".join, [record, record.values()])))
    elif file_format == "jsonl":
        source = write_file(json.dumps(record), "events.jsonl")
    else:
        source = pa.table([pa.array(["x"])] * column_count, list(record))
    if file_format == "parquet":
        pq.write_table(source, source := tmp_path / "events.parquet")
    if column_count <= limits.MAX_COLUMNS:
        assert len(inspect(source).columns) == column_count
    else:
        with pytest.raises(InputError, match="limit of 2,000 columns"):
            read_reviews(source)


ESCAPE = "\x1b]0;title\x07\x9b"


def test_control_characters_reach_no_error_or_log(write_file, caplog):
    path = write_file(f"user,sku{ESCAPE}\n" + "ana,p0\nbo,p0\n", f"{ESCAPE}.csv")
    message = get_cli_error("inspect", path)
    assert "--item-col" in message and message.replace("\n", "").isprintable()
    path = write_file(f"Export {ESCAPE}\nuser,item,rating\nana,p0,{ESCAPE}\n", f"{ESCAPE}.csv")
    with pytest.raises(InputError) as error:
        inspect(path)
    assert str(error.value).isprintable() and r"\x1b]0;title" in str(error.value)
    assert [message.isprintable() for message in caplog.messages] == [True]


def test_a_terminal_gets_a_tables_styles_and_no_control_character_of_the_file(write_file):
    path = write_file(f"user,item,event,a{ESCAPE}\nana,p0,view{ESCAPE}x,b\n", f"{ESCAPE}.csv")
    controller, terminal = pty.openpty()
    with open(controller, "rb", buffering=0) as screen:
        environment = os.environ | {"TERM": "xterm"}
        process = subprocess.Popen(
            [*COMMAND, "inspect", path], stdout=terminal, stderr=terminal, env=environment
        )
        os.close(terminal)
        output = b""
        with pytest.raises(OSError):  # EIO, once the process has exited
            while True:
                output += screen.read(1 << 16)
    assert process.wait() == 0 and b"\x1b[1m" in output
    assert re.sub(r"\x1b\[\d+m|\r\n", "", output.decode()).isprintable()


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
@pytest.mark.parametrize("command", ["--help", "inspect", "recommend"])
def test_a_full_disk_behind_standard_output_is_one_error(write_file, tmp_path, trained, command):
    arguments = [write_file("user,item\nana,p0\n")] if command == "inspect" else []
    if command == "recommend":
        trained("bias").save(tmp_path / "bundle")
        arguments = [tmp_path / "bundle", "--user", "u0"]
    with open("/dev/full", "w") as full:
        process = subprocess.run(
            [*COMMAND, command, *arguments], stdout=full, stderr=subprocess.PIPE, text=True
        )
    assert (process.returncode, process.stderr) == (
        1,
        "Error: Cannot write to standard output: No space left on device.\n",
    )
