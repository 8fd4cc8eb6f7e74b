"""Limits on the size of an input, checked before the memory is allocated."""

import io
from typing import IO, Any

import psutil

from engine.core.errors import InputError

MAX_COLUMNS = 2_000
MAX_COMPRESSION_RATIO = 100
UNCHECKED_EXPANDED_BYTES = 64 << 20  # up to this size, any ratio is accepted
MAX_MEMORY_SHARE = 0.25  # of the machine's memory, for one process's rows; training needs the rest


def check_column_count(column_count: int, origin: str = "") -> None:
    """Raise if `column_count` exceeds the limit. With no `origin`, the caller's handler names the file."""
    if column_count > MAX_COLUMNS:
        problem = f"has more than the limit of {MAX_COLUMNS:,} columns. Give one row for each interaction"
        advice = "and remove the columns that are not needed"
        raise (
            InputError(f"{origin} {problem}, {advice}.") if origin else ValueError(f"it {problem}, {advice}")
        )


def check_expanded_size(expanded_bytes: int, stored_bytes: int, advice: str = "Decompress it first") -> None:
    """Raise ValueError with `advice` if `expanded_bytes` exceeds the maximum ratio to `stored_bytes`."""
    if expanded_bytes > max(UNCHECKED_EXPANDED_BYTES, MAX_COMPRESSION_RATIO * stored_bytes):
        raise ValueError(
            f"it expands past the limit of {UNCHECKED_EXPANDED_BYTES >> 20} MiB and {MAX_COMPRESSION_RATIO} "
            f"times its compressed size. {advice}, if it is real data"
        )


def check_memory_use(byte_count: float, origin: str) -> None:
    """Raise InputError if the `byte_count` of the rows of `origin` exceeds `MAX_MEMORY_SHARE`."""
    max_bytes = MAX_MEMORY_SHARE * psutil.virtual_memory().total
    if byte_count > max_bytes:
        raise InputError(
            f"The rows of {origin} need more than {max_bytes / (1 << 30):.1f} GiB, the limit of "
            f"{MAX_MEMORY_SHARE:.0%} of this machine's memory. Use fewer rows, or train on a cluster with "
            "--workers."
        )


class RatioLimitedReader(io.RawIOBase):
    """A raw stream over a decompressor that raises once its output exceeds the maximum ratio to its input."""

    def __init__(self, decompressor: Any, compressed: IO[bytes], compressed_size: int) -> None:
        self._decompressor, self._compressed = decompressor, compressed
        self._compressed_size = compressed_size
        self._position = 0

    def readable(self) -> bool:
        """See `io.RawIOBase.readable`."""
        return True

    def seekable(self) -> bool:
        """See `io.RawIOBase.seekable`."""
        return bool(self._decompressor.seekable())

    def tell(self) -> int:
        """See `io.RawIOBase.tell`."""
        return self._position

    def readinto(self, buffer: Any) -> int:
        """See `io.RawIOBase.readinto`."""
        byte_count: int = self._decompressor.readinto(buffer)
        self._position += byte_count
        check_expanded_size(self._position, self._compressed.tell())
        return byte_count

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        """See `io.RawIOBase.seek`."""
        if whence == io.SEEK_END:  # the decompressor would read to the end unchecked
            while self.read(1 << 20):
                pass
        position = offset if whence == io.SEEK_SET else self._position + offset
        check_expanded_size(position, self._compressed_size)
        self._position = self._decompressor.seek(position)
        return self._position

    def close(self) -> None:
        """See `io.RawIOBase.close`."""
        self._decompressor.close()
        super().close()
