"""A checkpoint keeps what an unfinished run has worked out, so that --resume needn't repeat it.

A run is a function of its flags, model and data. So a resumed run starts from the top, and only
looks up the results that were slow to get or came from a timing. docs/long-runs.md has the format.
"""

import json
import sqlite3
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, TypeVar

from kerf.utils.bundles import pack, unpack
from kerf.utils.files import atomic, flush_to_disk

T = TypeVar("T")
FORMAT = "kerf-checkpoint"
VERSION = 2
FOLDER = "kerf-checkpoint"
SCRATCH = ".kerf-unfinished-"
"""Temporary folders in a run folder begin so, and the next run there clears them away."""
EARLIER_PLANS = "earlier-plans"
"""Under this name a migration saves the plans that a finished search had scored, best first."""

_JOURNAL = "journal.sqlite"
_LONGEST = 999_000_000  # SQLite holds no longer value.
_BYTES_A_SECOND = 50e6
"""A result that is quicker to compute than to write at this rate is not kept."""


class Checkpoint:
    def __init__(
        self,
        folder: Path | None = None,
        first_files: Mapping[str, str] | None = None,
        warn: Callable[[str], None] = print,
    ) -> None:
        """With no folder nothing is kept. The folder is made when there is something to keep."""
        self._folder = folder
        self._first_files = first_files or {}
        self._warn = warn
        self._writes = True
        self._lock = threading.Lock()

    def remember(self, key: object, compute: Callable[[], T], always: bool = False) -> T:
        """`key` must tell the result from any other in this run. Tuples come back as lists."""
        if self._folder is None:
            return compute()
        name = json.dumps(key)
        with suppress(sqlite3.Error):  # There is no journal yet, or a damaged one.
            for (content,) in self._execute(
                "rw", "SELECT content FROM journal WHERE key = ?", name
            ):
                return unpack(content)
        start = time.perf_counter()
        value = compute()
        took, content = time.perf_counter() - start, pack(value)
        if always or len(content) < min(1000 + took * _BYTES_A_SECOND, _LONGEST):
            self._write(
                lambda: self._execute("rwc", "REPLACE INTO journal VALUES (?, ?)", name, content)
            )
        return value

    def _execute(self, mode: str, statement: str, *values: object) -> list[Any]:
        """It is closed each time, since a mounted drive uploads a file when it is closed.

        The run folder has a lock already, and many network drives lack those that SQLite takes.
        """
        assert self._folder is not None
        address = f"{(self._folder / _JOURNAL).absolute().as_uri()}?mode={mode}&nolock=1"
        with self._lock, closing(sqlite3.connect(address, uri=True)) as journal, journal:
            journal.execute("CREATE TABLE IF NOT EXISTS journal (key TEXT PRIMARY KEY, content)")
            return journal.execute(statement, values).fetchall()

    def save(self, name: str, value: Any) -> None:
        """Keep a state of which only the latest matters."""

        def write() -> None:
            assert self._folder is not None
            with atomic(self._folder / f"{name}.weights") as draft:
                draft.write_bytes(pack(value))

        self._write(write)

    def load(self, name: str) -> Any:
        with suppress(OSError, ValueError):  # Training starts again without a whole one.
            return self._folder and unpack((self._folder / f"{name}.weights").read_bytes())
        return None

    def close(self, keep: bool) -> None:
        if self._folder is not None and keep:
            self._write(lambda: None)
        elif self._folder is not None:
            discard(self._folder)
        self._folder = None

    def _write(self, write: Callable[[], object]) -> None:
        if self._folder is None or not self._writes:
            return
        try:
            if not self._folder.exists():
                self._create(self._folder)
            write()
        except (OSError, sqlite3.Error) as error:
            self._writes = False
            self._warn(
                f"Can't write {self._folder}: {getattr(error, 'strerror', error)}. The run goes "
                "on, but --resume would repeat everything from here."
            )

    def _create(self, folder: Path) -> None:
        with tempfile.TemporaryDirectory(dir=folder.parent, prefix=SCRATCH) as scratch:
            (draft := Path(scratch) / FOLDER).mkdir()
            for name, text in self._first_files.items():
                (draft / name).write_text(text, "utf-8")
            flush_to_disk(draft)
            draft.rename(folder)


class Section(Checkpoint):
    """A section has keys and names of its own, for a part of a run such as a chain's stage."""

    def __init__(self, whole: Checkpoint, name: str) -> None:
        super().__init__()
        self._whole, self._name = whole, name

    def remember(self, key: object, compute: Callable[[], T], always: bool = False) -> T:
        return self._whole.remember((self._name, key), compute, always)

    def save(self, name: str, value: Any) -> None:
        self._whole.save(f"{self._name}-{name}", value)

    def load(self, name: str) -> Any:
        return self._whole.load(f"{self._name}-{name}")


def is_checkpoint(folder: Path) -> bool:
    return (folder / "checkpoint.json").is_file()


def discard(folder: Path) -> None:
    """Remove a checkpoint in one step, so that no half of it is ever resumed."""
    if folder.exists():
        with tempfile.TemporaryDirectory(dir=folder.parent, prefix=SCRATCH) as scratch:
            folder.rename(Path(scratch) / FOLDER)
