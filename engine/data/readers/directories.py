"""Discovery of a table's files in a directory, a glob or an archive."""

import os
import posixpath
import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace

import fsspec

from engine.core.errors import InputError
from engine.core.managed_files import LOCK_FILE, POINTER_FILE, find_managed_files
from engine.core.storage import Location, resolve_location, translate_storage_errors
from engine.data.readers import FORMAT
from engine.data.readers.files import (
    ARCHIVES,
    File,
    FileOptions,
    get_extension,
    get_format,
    list_members,
    translate_read_errors,
)

# Marker files such as _SUCCESS, hidden and temporary files, READMEs and licences.
_NOT_DATA = re.compile(r"(^|/)([._]|~\$|(readme|licen[cs]e)[^/]*$)", re.IGNORECASE)
_IN_ARCHIVE = re.compile(r"(.+\.(?:zip|tgz|tar|tar\.\w+))/(.+)", re.IGNORECASE)
# For each lakehouse table format, a path pattern that identifies it and the Python call that reads it.
_LAKEHOUSE_FORMATS = {
    "a Delta": (r"/_delta_log/", "deltalake.DeltaTable(path).to_pyarrow_table()"),
    "an Iceberg": (r"/metadata/[^/]*\.metadata\.json", "catalog.load_table(name).scan().to_arrow()"),
    "a Hudi": (r"/\.hoodie/", "ray.data.read_hudi(path)"),
}


def find_files(location: Location, options: FileOptions | None = None) -> list[File]:
    """Return the data files at `location`, sorted by name and with archives expanded, under `options`."""
    fs, path = resolve_location(location)
    with translate_read_errors(os.fspath(location)):
        if (match := _IN_ARCHIVE.fullmatch(path)) and fs.isfile(match[1]):
            members = _expand_archive(File(fs, match[1], fs.size(match[1]), options))
            if selected := [file for file in members if f"{file.member}/".startswith(f"{match[2]}/")]:
                return selected
        sizes = {path: fs.size(path)} if fs.isfile(path) else _list_file_sizes(fs, path, location)
    files = []
    for name, size in sorted(sizes.items()):
        file = File(fs, name, size or 0, options)
        may_be_archive = len(sizes) == 1 or name.endswith(".zip") or get_format(name) in ARCHIVES
        files += _expand_archive(file) if may_be_archive else [file]
    return files


def _list_file_sizes(fs: fsspec.AbstractFileSystem, path: str, location: Location) -> dict[str, int]:
    is_directory = fs.isdir(path)
    entries = fs.find(path, detail=True) if is_directory else fs.glob(path, detail=True)
    # A glob may match a bundle's pointer and not the files that identify it as one.
    roots = [
        name.removesuffix(POINTER_FILE) + "versions" for name in entries if name.endswith(f"/{POINTER_FILE}")
    ]
    product_files = find_managed_files({*entries, *(name for root in roots for name in fs.find(root))})
    names = [
        name
        for name in entries
        if fs.isfile(name) and name not in product_files and not name.endswith(LOCK_FILE)
    ]
    _reject_lakehouse_tables(location, [*names, *_list_transaction_logs(fs, names)])
    if is_directory:
        names = [path + name for name in _select_data_files(location, [name[len(path) :] for name in names])]
    if not names:
        with suppress(FileNotFoundError), translate_storage_errors():
            fs.info(path)  # unlike a listing, this raises if access is denied
        raise InputError(f"No such file: {location}")
    return {name: entries[name]["size"] for name in names}


def _expand_archive(file: File) -> list[File]:
    """Return the data files in an archive, or else the file itself."""
    with file.open() as (stream, metadata):
        if metadata[FORMAT] not in ARCHIVES:
            return [file]
        members = list_members(stream, metadata[FORMAT])
    _reject_lakehouse_tables(file.name, [f"/{name}" for name in members])
    names = list(members) if len(members) == 1 else _select_data_files(file.name, members)
    return [replace(file, member=name, size=members[name][0]) for name in sorted(names)]


def _select_data_files(location: Location, names: Collection[str]) -> list[str]:
    """Prefer plain data files to workbooks, and those to archives, which are often notes or copies.

    Data warehouses export numbered files with no extension, so those count as data.
    """
    ranks = {}
    for name in (name for name in names if not _NOT_DATA.search(name)):
        is_numbered = not get_extension(name) and re.search(r"\d", posixpath.basename(name))
        if (file_format := get_format(name)) or is_numbered:
            ranks[name] = 2 if file_format in ARCHIVES else 1 if file_format == "sheet" else 0
    if not ranks:
        raise InputError(f"{location} holds no CSV, Parquet or JSON file, and no workbook.")
    min_rank = min(ranks.values())
    return [name for name, rank in ranks.items() if rank == min_rank]


def _list_transaction_logs(fs: fsspec.AbstractFileSystem, names: Collection[str]) -> list[str]:
    """List the transaction log of the lakehouse table, if any, that contains the first of `names`."""
    roots = [re.sub(r"(/data)?(/[^/]+=[^/]*)*/[^/]*$", "", name) for name in list(names)[:1]]
    logs = (f"{root}/{log}" for root in roots for log in ("_delta_log", "metadata", ".hoodie"))
    return [name for log in logs if fs.isdir(log) for name in fs.ls(log, detail=False)]


def _reject_lakehouse_tables(location: Location, names: Collection[str]) -> None:
    for table_format, (pattern, call) in _LAKEHOUSE_FORMATS.items():
        if any(re.search(pattern, name) for name in names):
            raise InputError(
                f"{location} holds files of {table_format} table, which include deleted and replaced rows. "
                f"Export its live rows as Parquet, or in Python pass them, as {call} gives them."
            )
