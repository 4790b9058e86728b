"""This module sizes and opens files, finds the cache folder, and writes files atomically."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO


def cache_dir() -> Path:
    if chosen := os.environ.get("KERF_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kerf"


def size_on_disk(path: Path) -> int:
    """Return the bytes of a file, or of all the files in a folder."""
    if path.is_file():
        return path.stat().st_size
    return sum(item.stat().st_size for item in path.rglob("*") if item.is_file())


def open_text(path: Path, encoding: str | None = None, errors: str = "strict") -> TextIO:
    """Open a file in this encoding, or as UTF-8, or as UTF-16 where a byte-order mark says so."""
    with path.open("rb") as file:
        wide = file.read(2) in (b"\xff\xfe", b"\xfe\xff")
    encoding = encoding or ("utf-16" if wide else "utf-8-sig")
    return path.open(encoding=encoding, errors=errors, newline="")


def flush_to_disk(path: Path) -> None:
    """Flush a file or a folder's files, or a power cut could keep a name and lose its content."""
    for item in [path] if path.is_file() else filter(Path.is_file, path.rglob("*")):
        with item.open("rb+") as file:
            os.fsync(file.fileno())


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a path to write to. It becomes `path` only if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".kerf-") as folder:
        draft = Path(folder) / path.name
        yield draft
        flush_to_disk(draft)
        draft.replace(path)
