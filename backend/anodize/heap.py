"""Gives memory back to Linux: what has been freed, and what a file still holds."""

import contextlib
import ctypes
import mmap
import os
import sys
from pathlib import Path

import numpy as np
from numpy.lib.array_utils import byte_bounds

_C_LIBRARY = ctypes.CDLL(None)
_PAGE_MAP = Path("/proc/self/pagemap")
# The flags in the last byte of a page's entry there.
_PRESENT = 1 << 7
_SWAPPED = 1 << 6
_IN_A_FILE = 1 << 5


def trim_heap() -> None:
    """glibc keeps freed blocks resident for as long as a block above them is in use."""
    if sys.platform == "linux":
        _C_LIBRARY.malloc_trim(0)


def release_array(array: np.ndarray) -> None:
    release_range(*byte_bounds(array))


def release_range(start: int, end: int) -> None:
    """Unmaps addresses that are read straight from a file. Their next use maps them again.

    Memory that was allocated or changed exists nowhere else, and is left alone.
    """
    first = -(-start // mmap.PAGESIZE)
    count = end // mmap.PAGESIZE - first
    if count <= 0:
        return
    # Only Linux has this file. macOS does not count a file's pages against a process.
    with contextlib.suppress(OSError), _PAGE_MAP.open("rb", buffering=0) as file:
        entries = os.pread(file.fileno(), 8 * count, 8 * first)
        used = [flags for flags in set(entries[7::8]) if flags & (_PRESENT | _SWAPPED)]
        if len(entries) == 8 * count and used and all(flags & _IN_A_FILE for flags in used):
            address = ctypes.c_void_p(first * mmap.PAGESIZE)
            _C_LIBRARY.madvise(address, ctypes.c_size_t(count * mmap.PAGESIZE), mmap.MADV_DONTNEED)
