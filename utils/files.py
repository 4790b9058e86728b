"""Sizes of files, the cache folder, and writes that leave no half-written file."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def cache_dir() -> Path:
    if chosen := os.environ.get("KERF_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kerf"


def size_on_disk(path: Path) -> int:
    """The bytes of a file, or of all the files in a folder."""
    if path.is_file():
        return path.stat().st_size
    return sum(item.stat().st_size for item in path.rglob("*") if item.is_file())


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a path to write to. It becomes `path` only if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".kerf-") as folder:
        draft = Path(folder) / path.name
        yield draft
        draft.replace(path)
