"""A model that can't fit in memory is refused before any work."""

import os
from pathlib import Path

from kerf.core.errors import KerfError

_COPIES, _FOOTPRINT = 4, 700_000_000
"""Every run holds at least this many copies of the weights, beside TensorFlow's own bytes."""
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def check_size(parameters: int, name: str) -> None:
    size, memory = 4 * parameters, _memory()
    if (needed := _COPIES * size + _FOOTPRINT) > memory:
        raise KerfError(
            f"{name} has {size / 1e9:.1f} GB of weights, so a run needs at least "
            f"{needed / 1e9:.1f} GB of memory, and this machine has {memory / 1e9:.1f}. Use a "
            "larger machine, or a smaller model."
        )


def _memory() -> float:
    if not hasattr(os, "sysconf"):
        return float("inf")
    limit = _CONTAINER_LIMIT.read_text().strip() if _CONTAINER_LIMIT.is_file() else ""
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min(physical, int(limit)) if limit.isdigit() else physical
