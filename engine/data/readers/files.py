"""`File`: detection of its compression, format and encoding, and its rows as a stream of Arrow tables."""

import codecs
import io
import posixpath
import re
import tarfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import IO, Any, Literal
from urllib.parse import unquote

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
from fsspec.compression import compr
from fsspec.utils import infer_compression
from pydantic import BaseModel, ConfigDict, field_validator

from engine.core.errors import InputError, redact_urls
from engine.core.storage import get_protocols, is_local, translate_storage_errors
from engine.data.readers import BATCH_ROWS, COMPRESSION, DECIMAL, ENCODING, FORMAT, FROM_PATH, MAX_LINE_BYTES
from engine.data.readers.delimited import read_delimited
from engine.data.readers.json_records import read_json
from engine.data.readers.limits import RatioLimitedReader, check_column_count, check_expanded_size
from engine.data.readers.spreadsheet import read_spreadsheet

FORMATS = {
    **dict.fromkeys(("csv", "tsv", "txt", "dat", "data", "tab", "psv", "inter", "item", "user"), "csv"),
    **dict.fromkeys(("parquet", "pq"), "parquet"),
    **dict.fromkeys(("jsonl", "ndjson", "json"), "json"),
    **dict.fromkeys(("xlsx", "xlsm", "xlsb", "xls", "ods"), "sheet"),
    **{"zip": "zip", "tar": "tar", "tgz": "tar"},
}
ARCHIVES = ("zip", "tar")
_COMPRESSION_SUFFIX = re.compile(r"\.(gz|gzip|bz2|xz|lzma|lz4|zst|zstd|snappy)$|(?<=\.csv|\.tsv)\.zip$")
# Code pages of one script, such as cp1250 and cp1252, cannot be distinguished reliably, so one is listed.
_ENCODINGS = ("utf-8", "utf-16", "utf-16-le", "utf-32", "cp1252", "cp1251", "cp932", "cp949", "gb18030")
_MIN_ROW_BYTES = 8  # two 32-bit ids
_MAX_DOWNLOAD_BYTES = 64 << 20  # a larger file is read in ranges, which some web servers do not support


class FileOptions(BaseModel):
    """The options of `read_reviews` that describe files. None means that it is detected in each file."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    format: str | None = None  # the extension that the file should have had, such as "csv.gz"
    encoding: str | None = None  # of the files that are not UTF-8
    decimal: Literal[".", ","] | None = None

    @field_validator("format")
    @classmethod
    def _check_format(cls, name: str | None) -> str | None:
        if name and not get_format(f".{name}"):
            raise ValueError(f"must be an extension such as csv, csv.gz, json, parquet or xlsx, got {name!r}")
        return name

    @field_validator("encoding")
    @classmethod
    def _normalize_encoding(cls, name: str | None) -> str | None:
        try:
            return name and codecs.lookup(name).name
        except LookupError as error:
            raise ValueError(error) from None


def get_extension(name: str) -> str:
    """Return the extension of `name` without any compression suffix; empty if there is none."""
    return "".join(_COMPRESSION_SUFFIX.sub("", posixpath.basename(name).lower()).rsplit(".", 1)[1:])


def get_format(name: str) -> str | None:
    """Return the format that the extension of `name` implies, or None."""
    return FORMATS.get(get_extension(name))


@dataclass(frozen=True, eq=False)
class File:
    """A partition that is a file, or a member of an archive."""

    fs: fsspec.AbstractFileSystem
    path: str
    size: int
    options: FileOptions | None = None  # None if the command has no file options
    member: str = ""  # the path within the archive at `path`, if it is one

    @property
    def name(self) -> str:
        return redact_urls(self.path).removesuffix("?...") + (self.member and f"/{self.member}")

    @property
    def location(self) -> str:
        """The path or URL that a user would pass to read only this file."""
        url = self.path if is_local(self.fs) else self.fs.unstrip_protocol(self.path)
        return url + (self.member and f"/{self.member}")

    def read_tables(self) -> Iterator[pa.Table]:
        """See `Partition.read_tables`."""
        partition_values = _parse_hive_partitions(self.name)
        with self.open() as (file, metadata):
            if metadata[FORMAT] in ARCHIVES:
                raise ValueError("it is an archive within a directory or another archive. Extract it")
            if metadata[FORMAT] == "parquet":
                tables = _read_parquet(file)
            elif metadata[FORMAT] == "sheet":
                if file.read(2) == b"PK":  # a zip archive, whose expanded size this checks
                    list_members(file, "zip")
                file.seek(0)
                tables = read_spreadsheet(file)
            else:
                text = self.decode(file)
                metadata[ENCODING] = text.encoding.removesuffix("-sig")
                tables = read_json(text) if metadata[FORMAT] == "json" else read_delimited(text)
            if self.options and self.options.decimal and metadata[FORMAT] == "csv":
                metadata[DECIMAL] = self.options.decimal
            for table in tables:
                added_names = [name for name in partition_values if name not in table.column_names]
                for name in added_names:
                    table = table.append_column(name, pa.repeat(partition_values[name], len(table)))
                path_metadata = {FROM_PATH: "/".join(added_names)}
                yield table.replace_schema_metadata(
                    {**(table.schema.metadata or {}), **metadata, **path_metadata}
                )

    @contextmanager
    def open(self, name: str = "") -> Iterator[tuple[IO[bytes], dict[str, str]]]:
        """Yield the decompressed stream and its format and compression. Errors use `name`, if it is set."""
        with translate_read_errors(name or self.name, self.options), ExitStack() as stack:
            # A member's `size` is its own, not its archive's.
            stored_bytes = self.fs.size(self.path) if self.member else self.size
            if "https" in get_protocols(self.fs) and self.size <= _MAX_DOWNLOAD_BYTES:
                stored = io.BytesIO(self.fs.cat_file(self.path))
            else:
                stored = stack.enter_context(self.fs.open(self.path, "rb"))
            extension = (self.options and self.options.format) or ""
            file, metadata = _decompress(
                stored, redact_urls(self.path).removesuffix("?..."), extension, stored_bytes
            )
            stack.enter_context(file)  # a decompressor must close before the file that it reads
            if self.member:
                open_member = list_members(file, metadata[FORMAT])[self.member][1]
                member_extension = "" if get_format(f".{extension}") in ARCHIVES else extension
                file, metadata = _decompress(
                    stack.enter_context(open_member()), self.member, member_extension, self.size
                )
                stack.enter_context(file)
            yield file, metadata

    def decode(self, file: IO[bytes]) -> io.TextIOWrapper:
        """Return the binary `file` as text, in the `encoding` option or else the detected encoding."""
        import chardet

        buffered = io.BufferedReader(file, MAX_LINE_BYTES)  # type: ignore[type-var]
        head = buffered.peek()
        head = head[: head.rfind(b"\n") + 1] if len(head) == MAX_LINE_BYTES else head
        detected = chardet.detect(
            head, max_bytes=MAX_LINE_BYTES, include_encodings=("ascii", "utf-8-sig", *_ENCODINGS)
        )
        encoding = codecs.lookup(detected["encoding"] or "ascii").name
        if self.options and self.options.encoding and not (head and encoding.startswith("utf-8")):
            encoding = self.options.encoding
        elif not detected["encoding"] and b"\0" in head:
            raise ValueError("it is not CSV, JSON, Parquet or a workbook")
        return io.TextIOWrapper(
            buffered, "utf-8-sig" if encoding in ("ascii", "utf-8") else encoding, newline=""
        )


def _decompress(
    stored: Any, name: str, extension: str, stored_bytes: int
) -> tuple[IO[bytes], dict[str, str]]:
    """Return the stream and its metadata. The `extension` option outranks the content, and that the name."""
    import filetype

    file, metadata = io.BufferedReader(stored), {}
    compression = infer_compression(f"_.{extension}") or infer_compression(
        f"_.{filetype.guess_extension(file.peek())}"
    )
    if compression and compression != "zip":
        limited = RatioLimitedReader(compr[compression](file, mode="rb"), file, stored_bytes)
        file, metadata[COMPRESSION] = io.BufferedReader(limited), compression
    head, name_format, option_format = file.peek(), get_format(name), get_format(f".{extension}")
    content_format = FORMATS.get(filetype.guess_extension(head) or "")
    if head.startswith(b"PAR1\x15"):
        content_format = "parquet"
    elif re.match(rb'\s*(\{\s*"|\[\s*\{)', head.removeprefix(codecs.BOM_UTF8)):
        content_format = "json"
    elif content_format == "zip" and name_format == "sheet":
        content_format = name_format
    if content_format in ARCHIVES and option_format in ("csv", "json", "parquet"):  # it describes the members
        option_format = None
    return file, {FORMAT: option_format or content_format or name_format or "csv", **metadata}


def list_members(file: IO[bytes], archive_format: str) -> dict[str, tuple[int, Callable[[], Any]]]:
    """Return the size and an opener of each member of `file`, whose `archive_format` is zip or tar."""
    if archive_format == "zip":
        archive = zipfile.ZipFile(file)
        infos = [info for info in archive.infolist() if not info.is_dir()]
        expanded_bytes = sum(info.file_size for info in infos)
        check_expanded_size(expanded_bytes, file.seek(0, io.SEEK_END), "Extract it or save it as CSV first")
        return {info.filename: (info.file_size, partial(archive.open, info)) for info in infos}
    tar = tarfile.TarFile(fileobj=file)
    entries = {posixpath.normpath(entry.name): entry for entry in tar if entry.isfile()}
    return {name: (entry.size, partial(tar.extractfile, entry)) for name, entry in entries.items()}


@contextmanager
def translate_read_errors(name: str, options: FileOptions | None = None) -> Iterator[None]:
    """Convert any library's error about the file `name` to InputError. With `options`, advise --encoding."""
    try:
        with translate_storage_errors():
            yield
    except UnicodeDecodeError as error:
        advice = ", or name its encoding, as in --encoding cp1252" if options else ""
        raise InputError(
            f"Cannot read {name}: not all of it is {error.encoding}. Save it as UTF-8{advice}."
        ) from None
    except (InputError, MemoryError):
        raise
    except Exception as error:
        cause = "it is corrupt or truncated" if isinstance(error, zipfile.BadZipFile) else str(error)
        raise InputError(f"Cannot read {name}: {redact_urls(cause)[:300].rstrip('.')}.") from None


def _parse_hive_partitions(path: str) -> dict[str, pa.Scalar]:
    """Return the values of the directories such as `date=2024-05-01` that directly contain the file."""
    directories = re.findall(r"((?:/[^/=]+=[^/]*)*)/[^/]*$", f"/{path}")[0]
    values = {unquote(key): unquote(value) for key, value in re.findall(r"/([^=]+)=([^/]*)", directories)}
    if all(values.get(part, "").isdigit() for part in ("year", "month", "day")):
        values.setdefault("date", "{year}-{month:0>2}-{day:0>2}".format(**values))
    return {key: pa.scalar(value.replace("__HIVE_DEFAULT_PARTITION__", "")) for key, value in values.items()}


def _read_parquet(file: IO[bytes]) -> Iterator[pa.Table]:
    parquet = pq.ParquetFile(file, pre_buffer=False)
    check_column_count(parquet.metadata.num_columns)
    # Run-length encoding can store any number of rows in a few bytes.
    check_expanded_size(
        _MIN_ROW_BYTES * parquet.metadata.num_rows, file.seek(0, io.SEEK_END), "Save it as CSV"
    )
    for batch in parquet.iter_batches(BATCH_ROWS):
        yield pa.table(batch)
