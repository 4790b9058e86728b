"""Loading a file takes time and memory, which are measured in this process."""

import ctypes
import gc
import platform
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

_MEASURES_MEMORY = platform.libc_ver()[0] == "glibc"
"""Only its allocator can be told to give free memory back, which a load would otherwise reuse."""


class Footprint(NamedTuple):
    milliseconds: float
    resident_bytes: int | None


def footprint(load: Callable[[], object]) -> Footprint:
    """Return the time that `load` takes, and the memory that stays while its result lives."""
    collecting = gc.isenabled()
    gc.disable()  # Earlier garbage must not be freed between the two readings.
    try:
        before, start = _resident_bytes(), time.perf_counter()
        loaded = load()
        seconds, grown = time.perf_counter() - start, _resident_bytes() - before
        del loaded
    finally:
        if collecting:
            gc.enable()
    return Footprint(1000 * seconds, max(grown, 0) if _MEASURES_MEMORY else None)


def _resident_bytes() -> int:
    """Count the process's own pages, and not those of the libraries that it has mapped."""
    if not _MEASURES_MEMORY:
        return 0
    ctypes.CDLL(None).malloc_trim(0)
    status = Path("/proc/self/status").read_text()
    return 1024 * int(re.findall(r"^RssAnon:\s*(\d+)", status, re.MULTILINE)[0])
