"""Dictionaries of NumPy arrays, their memory-mapped safetensors files, and indexing helpers."""

import json
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
from safetensors import SafetensorError
from safetensors.numpy import save_file

Array = npt.NDArray[Any]
Arrays = dict[str, Array]

_DTYPES = {"F32": "<f4", "F64": "<f8", "I32": "<i4", "I64": "<i8", "BOOL": "?"}
_DTYPES |= {"F16": "<f2", "I8": "i1", "I16": "<i2", "U8": "u1", "U16": "<u2", "U32": "<u4", "U64": "<u8"}


def write_arrays(arrays: Arrays, path: Path) -> None:
    """Write `arrays` to the safetensors file `path`."""
    path.touch()
    mode = path.stat().st_mode  # the library would leave the file readable by its owner alone
    try:
        save_file({name: np.asarray(array, order="C") for name, array in arrays.items()}, path)
    except SafetensorError as error:
        raise OSError(str(error)) from None
    path.chmod(mode)


def map_arrays(path: Path) -> Arrays:
    """Return read-only views of the safetensors file `path`. The library's own loader would copy them."""
    raw = np.asarray(np.memmap(path, mode="r"))
    start = 8 + int(raw[:8].view("<u8")[0])
    header = json.loads(raw[8:start].tobytes())
    header.pop("__metadata__", None)
    return {
        name: raw[start:][slice(*entry["data_offsets"])].view(_DTYPES[entry["dtype"]]).reshape(entry["shape"])
        for name, entry in header.items()
    }


def add_prefix(prefix: str, arrays: Arrays) -> Arrays:
    """Return `arrays` with `prefix` and a slash before each key."""
    return {f"{prefix}/{name}": array for name, array in arrays.items()}


def select_prefix(prefix: str, arrays: Arrays) -> Arrays:
    """Return the `arrays` whose keys start with `prefix` and a slash, without that start."""
    return {name.split("/", 1)[1]: array for name, array in arrays.items() if name.startswith(prefix + "/")}


def take_rows(table: Array, rows: Array) -> Array:
    """Return `table[rows]`, with zeros for index -1, which stands for an unknown id."""
    is_known = rows >= 0
    if np.count_nonzero(is_known) == len(rows):
        return table.take(rows, 0)
    result = np.zeros((len(rows), *table.shape[1:]), table.dtype)
    result[is_known] = table[rows[is_known]]
    return result


def put_rows(table: Array, rows: Array, values: Array) -> None:
    """Set `table[rows] = values`, moving each row as one element, since NumPy is slow along short rows."""
    whole_row = np.dtype((np.void, table.itemsize * table.shape[1]))
    table.view(whole_row)[:, 0][rows] = np.ascontiguousarray(values, table.dtype).view(whole_row)[:, 0]


def pad_rows(array: Array, row_count: int) -> Array:
    """Return `array` with rows of zeros added, up to `row_count`; the same object if it is long enough."""
    if len(array) >= row_count:
        return array
    return np.concatenate([array, np.zeros((row_count - len(array), *array.shape[1:]), array.dtype)])


def compute_offsets(lengths: Array | list[int]) -> Array:
    """Return (S + 1,) the start of each consecutive segment with these `lengths`, and the last end."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.add.accumulate(lengths, out=offsets[1:], dtype=np.int64)
    return offsets


def compute_segment_ids(offsets: Array) -> Array:
    """Return the index of the segment of each element, from the (S + 1,) `offsets`."""
    return np.arange(len(offsets) - 1).repeat(offsets[1:] - offsets[:-1])


def concatenate_ranges(starts: Array, lengths: Array) -> Array:
    """Return the concatenation of `range(start, start + length)` over `starts` and `lengths`."""
    offsets = compute_offsets(lengths)
    return (starts - offsets[:-1]).repeat(lengths) + np.arange(offsets[-1])


def split_range(count: int, size: int) -> list[slice]:
    """Return at least one slice of length `size`, which together cover `range(count)`."""
    return [slice(start, start + size) for start in range(0, max(count, 1), size)]


def split_segments(offsets: Array, size: int, segment_cost: int) -> list[tuple[int, int]]:
    """Group consecutive segments into ranges of about equal cost.

    Args:
        offsets: (S + 1,) the boundaries of the segments.
        size: the target cost of a range, in elements.
        segment_cost: the extra cost of each segment.

    Returns:
        The start and stop segment of each range.
    """
    cumulative_cost = offsets + segment_cost * np.arange(len(offsets))
    starts = cumulative_cost.searchsorted(np.arange(0, cumulative_cost[-1], size))
    return list(pairwise(np.unique([*starts, len(offsets) - 1]).tolist()))


def encode_pairs(user: Array, item: Array) -> Array:
    """Return an int64 key for each pair of `user` and `item`, which sorts by user and then by item."""
    return (user.astype(np.int64) << 32) + item


def find_run_starts(*keys: Array) -> Array:
    """Return a mask of the first row, and of the rows at which any of the columns `keys` changes."""
    starts = np.zeros(len(keys[0]), bool)
    starts[:1] = True
    for key in keys:
        starts[1:] |= key[1:] != key[:-1]
    return starts


def find_top_k(scores: Array, count: int) -> Array:
    """Return the ascending indices of the `count` highest `scores`. Of equal scores the first wins."""
    if count >= len(scores):
        return np.arange(len(scores))
    threshold = np.partition(scores, -count)[-count]
    indices = np.flatnonzero(scores >= threshold)
    if len(indices) > count:
        tied = np.flatnonzero(scores[indices] == threshold)
        indices = np.delete(indices, tied[count - len(indices) :])
    return indices


def argsort_integers(keys: Array) -> Array:
    """Return a stable `argsort` of `keys`, which are integers of at least -1.

    Where a key and an index fit in one int64, sorting those is several times faster.
    """
    bits = len(keys).bit_length()
    if int(keys.max(initial=0)).bit_length() + bits > 63:
        return keys.argsort(kind="stable")
    packed = np.left_shift(keys, bits, dtype=np.int64)
    packed += np.arange(len(keys))
    packed.sort()
    packed &= (1 << bits) - 1
    return packed


def hash_integers(values: Array) -> Array:
    """Return a hash of each of the uint64 `values`, by the SplitMix64 finaliser."""
    values = (values ^ (values >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> 27)) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> 31)
