"""Loading a file takes time and memory, which are measured in this process."""

import ctypes
import gc
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import tensorflow as tf


class Footprint(NamedTuple):
    milliseconds: float
    resident_bytes: int | None
    """This is None unless the C library is glibc 2.33 or later, which counts its allocations."""


class _MallocInfo(ctypes.Structure):
    _fields_ = (("counts", ctypes.c_size_t * 10),)


_MAPPED, _IN_USE = 4, 7
"""These are the places of `hblkhd` and `uordblks` in the struct that `mallinfo2` returns."""


def footprint(
    load: Callable[[], object], clock: Callable[[], float] = time.perf_counter
) -> Footprint:
    """Return the time that `load` takes, and the memory that dropping its result gives back.

    The process's own size would not tell, as a load reuses the pages that earlier work has freed.
    """
    start = clock()
    loaded = load()
    milliseconds, collecting = 1000 * (clock() - start), gc.isenabled()
    gc.disable()  # Earlier garbage must not be freed between the two readings.
    try:
        held = _allocated_bytes()
        del loaded
        left = _allocated_bytes()
    finally:
        if collecting:
            gc.enable()
    return Footprint(milliseconds, max(held - left, 0) if held else None)


def _allocated_bytes() -> int:
    read = getattr(ctypes.CDLL(None), "mallinfo2", None) if sys.platform == "linux" else None
    if read is None:
        return 0
    read.restype, pooled = _MallocInfo, 0
    with suppress(ValueError):  # Only with oneDNN do tensors come from a pool, which never shrinks.
        pooled = tf.config.experimental.get_memory_info("CPU:0")["current"]
    counts = read().counts
    return counts[_MAPPED] + counts[_IN_USE] + pooled
