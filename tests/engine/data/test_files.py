"""Encodings, compression, archives, lakehouse directories and URLs."""

import bz2
import csv
import gzip
import io
import json
import lzma
import pickle
import tarfile
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import fsspec
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine import InputError, Recommender, inspect, read_reviews
from engine.core.errors import redact_urls
from engine.data.readers import delimited
from engine.data.readers.sources import open_partitions
from tests.commands import get_cli_error
from tests.engine.data.test_reading import CLEAN, ROWS, load_interactions, read_rows
from tests.planted import train_quickly

FRAME = pd.DataFrame(ROWS, columns=["user", "item", "overall", "food"])
CSV, PARQUET = CLEAN.encode(), FRAME.to_parquet()


def make_zip(members):
    with zipfile.ZipFile(content := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in members.items():
            archive.writestr(name, text)
    return content.getvalue()


def make_tar(members):
    with tarfile.open(fileobj=(content := io.BytesIO()), mode="w:gz") as archive:
        for name, text in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(text.encode())
            archive.addfile(info, io.BytesIO(text.encode()))
    return content.getvalue()


def make_workbook():
    FRAME.to_excel(content := io.BytesIO(), index=False)
    return content.getvalue()


PARTS = {
    "set/1.csv": FRAME[:2].to_csv(index=False),
    "set/2.csv": FRAME[2:].to_csv(index=False),
    "set/README.txt": "Reviews, in two parts",
    "__MACOSX/set/._1.csv": "\0\5",
}
FILES = {
    "export": PARQUET,
    "r.parquet.gzip": FRAME.to_parquet(compression="gzip"),
    "r.parquet.gz": gzip.compress(PARQUET),
    "r.csv.zst": pa.compress(CSV, "zstd", asbytes=True),
    "r.csv.lz4": pa.compress(CSV, "lz4", asbytes=True),
    "r.csv.bz2": bz2.compress(CSV),
    "r.csv.xz": lzma.compress(CSV),
    "000.GZ": gzip.compress(CSV),
    "unpacked.csv.gz": CSV,
    "r.xlsm": make_workbook(),
    "r.zip": make_zip(PARTS),
    "r.tar.gz": make_tar(PARTS),
    "array.json": FRAME.to_json(orient="records", indent=1).encode(),
    "wrapped.json": json.dumps({"total": 4, "data": json.loads(FRAME.to_json(orient="records"))}).encode(),
    "western.csv": CLEAN.encode("cp1252"),
    "wide.csv": CLEAN.replace(",", "\t").encode("utf-16"),
    "spaces.txt": CLEAN.replace("2,\n", "2,NA\n").replace(",", "  ").encode(),
    "000000_0": CLEAN.replace("2,\n", "2,\\N\n").replace(",", "\x01").encode(),
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_every_file_format_gives_the_same_rows_before_and_after_pickling(write_file, name):
    file = write_file(FILES[name], name)
    assert read_rows(file) == ROWS
    cleaners = pickle.loads(pickle.dumps(read_reviews(file).create_cleaners()))
    assert sum(len(block) for cleaner in cleaners for block in cleaner()) == len(ROWS)


@pytest.mark.parametrize(
    "name", ["r.zip", "r.tar.gz", "r.csv.zst", "r.csv.xz", "r.xlsm", "export", "array.json"]
)
def test_a_truncated_file_is_refused_by_name(write_file, name):
    with pytest.raises(InputError, match=f"Cannot read .*{name}"):
        load_interactions(write_file(FILES[name][: len(FILES[name]) * 2 // 3], name))


@pytest.mark.parametrize(
    ("name", "encoding"), [("Müller", "cp1252"), ("Иван Петров", "cp1251"), ("山田ホテル", "cp932")]
)
def test_inspect_shows_the_detected_format(write_file, name, encoding):
    file = write_file(gzip.compress(f"user;item;overall\n{name};a;3\n".encode(encoding)))
    assert read_rows(file) == [(name, "a", 3)]
    detected = {"format": "csv", "compression": "gzip", "encoding": encoding, "separator": "';'"}
    assert inspect(file).files == [{"file": str(file), **detected}]


def test_options_override_the_encoding_and_the_format(write_file):
    polish = write_file("user,item,overall\nMichał,Łódź,3\n".encode("cp1250"), "r.json")
    assert read_rows(polish, encoding="cp1250", format="csv") == [("Michał", "Łódź", 3)]


@given(
    st.lists(st.lists(st.text('ab ,;"\n\té', max_size=9), min_size=2, max_size=2), min_size=1, max_size=30),
    st.sampled_from(",;\t"),
    st.integers(30, 80),
)
def test_rows_are_the_same_wherever_a_block_ends(cells, separator, size):
    if separator == "\t":  # lines within a cell that have a row's tabs are taken for rows
        cells = [[cell.replace("\t", "") if "\n" in cell else cell for cell in row] for row in cells]
    rows = [[f"u{n}", *row] for n, row in enumerate(cells)]
    header = [["user", "item", "text"], *[["u", "i", "t"]] * 40]
    csv.writer(text := io.StringIO(), delimiter=separator).writerows(header + rows)
    fsspec.filesystem("memory").pipe("/blocks.csv", text.getvalue().encode())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(delimited, "BLOCK_SIZE", size)
        table = pa.concat_tables(open_partitions("memory://blocks.csv")[0].read_tables())
    assert [list(row.values()) for row in table.to_pylist()[40:]] == rows


@pytest.mark.usefixtures("cluster")
def test_ray_data_reads_an_archive_of_partitions_as_this_process_does(write_file):
    from engine.workflows.sharding import shard_reviews

    parts = {
        "date=2024-05-02/0.csv": "user;item;overall\n7.0;Café;4,5\n8;b;1\n".encode("cp1252"),
        "date=2024-05-01/0.jsonl": '{"user": 7, "item": "Café", "overall": 2}',
    }
    encoding, rows = load_interactions(archive := write_file(make_zip(parts), "r.zip"))
    sharded_encoding, (shard,) = shard_reviews(read_reviews(archive), 1)
    assert (sharded_encoding.schema, sharded_encoding.users.ids, sharded_encoding.items.ids) == (
        encoding.schema,
        encoding.users.ids,
        encoding.items.ids,
    )
    latest = shard.to_pandas().sort_values("time").groupby("user").last()
    assert latest.r0.tolist() == rows.values[:, 0].tolist() == [4.5, 1]


def test_literal_and_escaped_quotes_are_preserved(write_file):
    tabs = 'user\titem\toverall\ttitle\na\t"Heat\t3\t5" tall\nb\t"Up"\t4\t"Fine" film\n'
    assert read_rows(write_file(tabs)) == [("a", '"Heat', 3), ("b", "Up", 4)]
    escaped = '"user";"item";"overall"\n"a";"The \\"Tin\\"; Spoon";"3"\n'
    assert read_rows(write_file(escaped)) == [("a", 'The "Tin"; Spoon', 3)]


def test_hive_partitions_are_columns_but_never_criteria(tmp_path):
    frame = pd.DataFrame({"user": "a", "item": "x/y", "overall": [5, 1], "batch": [1, 2]})
    frame.assign(date=["2024-05-02", "2024-05-01"]).to_parquet(
        tmp_path, partition_cols=["batch", "item", "date"]
    )
    assert read_rows(tmp_path) == read_rows(tmp_path / "**/*.parquet") == [("a", "x/y", 5)]


@pytest.mark.parametrize(
    ("log", "data", "kind"),
    [
        ("_delta_log/00000000000000000000.json", "date=2024-05-01/part-0.parquet", "Delta"),
        ("metadata/v1.metadata.json", "data/0.parquet", "Iceberg"),
        (".hoodie/hoodie.properties", "0.parquet", "Hudi"),
    ],
)
def test_a_lakehouse_table_is_refused_by_name(write_file, tmp_path, log, data, kind):
    write_file("{}", f"lake/{log}")
    part, archive = (
        write_file(PARQUET, f"lake/{data}"),
        write_file(make_zip({log: "{}", data: PARQUET}), "lake.zip"),
    )
    for source in (tmp_path / "lake", tmp_path / "lake/**/*.parquet", part.parent, archive):
        with pytest.raises(InputError, match=f"{kind} table.*live rows"):
            load_interactions(source)


class SignedUrlHandler(BaseHTTPRequestHandler):
    """Serves only GET requests that carry the signature with its original percent-encoding."""

    def do_GET(self):
        is_allowed = self.path.endswith("?X-Key=a%2Fb&X-Signature=SECRET")
        body = {"/r.parquet": PARQUET, "/r.csv.gz": gzip.compress(CSV)}.get(
            self.path.partition("?")[0], bytes(range(256))
        )
        self.send_response(200 if is_allowed and self.command == "GET" else 403)
        self.send_header("Content-Length", str(len(body) * is_allowed))
        self.end_headers()
        self.wfile.write(body * (is_allowed and self.command == "GET"))

    def do_HEAD(self):
        self.do_GET()

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def server_address():
    with ThreadingHTTPServer(("127.0.0.1", 0), SignedUrlHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize("name", ["r.parquet", "r.csv.gz"])
def test_a_presigned_url_is_read_and_its_signature_is_not_shown(server_address, name):
    assert read_rows(url := f"http://{server_address}/{name}?X-Key=a%2Fb&X-Signature=SECRET") == ROWS
    assert inspect(url).files[0]["file"] == f"http://{server_address}/{name}"


def test_an_access_error_contains_no_secret(server_address):
    for url in (
        f"http://{server_address}/r.csv?X-Signature=SECRET",
        f"http://ana:SECRET@{server_address}/r.csv",
    ):
        for call in (read_reviews, Recommender.load):
            with pytest.raises(InputError, match="access is refused") as error:
                call(url)
            assert "SECRET" not in str(error.value)
    message = get_cli_error("inspect", f"http://{server_address}/junk?X-Key=a%2Fb&X-Signature=SECRET")
    assert "Cannot read" in message and "SECRET" not in message


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("No such file: sftp://ana:p@ss/w@host/r.csv", "No such file: sftp://...@host/r.csv"),
        ("at https://host/b?sv=1&sig=x%3D: refused", "at https://host/b?...: refused"),
        ("https://token@host/r.csv", "https://...@host/r.csv"),
        ("s3://bucket/part-?.csv and s3://bucket/bundle@v1", None),
        ("http://host:8000/bundle@v1", None),
    ],
)
def test_only_passwords_and_queries_are_redacted(text, expected):
    assert redact_urls(text) == (expected or text)


def test_missing_cloud_credentials_raise_input_error(server_address, monkeypatch, tmp_path):
    import s3fs

    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_PROFILE", "AWS_WEB_IDENTITY_TOKEN_FILE"):
        monkeypatch.delenv(name, raising=False)
    for name in ("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI", "AWS_CONTAINER_CREDENTIALS_FULL_URI"):
        monkeypatch.delenv(name, raising=False)
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"):
        monkeypatch.setenv(name, str(tmp_path / "none"))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    for name in ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"):
        monkeypatch.setenv(name, f"http://{server_address}")
    monkeypatch.setattr(s3fs.S3FileSystem, "cachable", False)
    s3fs.S3FileSystem.clear_instance_cache()
    calls = (
        read_reviews,
        Recommender.load,
        lambda url: train_quickly(FRAME, out=url),
        lambda url: train_quickly(FRAME, checkpoints=url),
    )
    for call in calls:
        with pytest.raises(InputError, match=r"s3://bucket/x.*credentials"):
            call("s3://bucket/x")
