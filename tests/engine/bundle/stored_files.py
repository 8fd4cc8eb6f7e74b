"""Inspecting a bundle's files without the code under test."""

import io

import fsspec
import pyarrow.parquet as pq


def read_all_files(location):
    """Return the content of every file under `location`, by relative path."""
    fs, root = fsspec.url_to_fs(str(location))
    fs.invalidate_cache()
    return {path[len(root) + 1 :]: fs.cat_file(path) for path in fs.find(root)}


def get_total_size(location):
    """Return the bytes of all files under `location`."""
    return sum(map(len, read_all_files(location).values()))


def find_files_with_ids(location, *user_ids):
    """Return the files under `location` that hold any of `user_ids`, compressed or not."""
    paths = []
    for path, content in read_all_files(location).items():
        if ".parquet" in path and content.endswith(b"PAR1") and len(content) > 8:
            content += repr(pq.read_table(io.BytesIO(content)).to_pydict()).encode()
        if any(user_id.encode() in content for user_id in user_ids):
            paths.append(path)
    return paths
