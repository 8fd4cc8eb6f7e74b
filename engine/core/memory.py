"""Returning freed memory to the operating system."""

import ctypes
import platform

import pyarrow as pa

HAS_GLIBC = platform.libc_ver()[0] == "glibc"


def release_unused_memory() -> None:
    """Trim the heaps, between steps whose allocation sizes are too different to reuse freed blocks."""
    pa.default_memory_pool().release_unused()
    if HAS_GLIBC:  # its heap, which NumPy and torch use, keeps every freed page below one that is in use
        ctypes.CDLL(None).malloc_trim(0)
