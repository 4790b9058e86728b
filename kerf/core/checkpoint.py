"""A checkpoint keeps what an unfinished run has worked out, so that --resume needn't repeat it.

A run is a function of its flags, model and data. So a resumed run starts from the top, and only
looks up the results that were slow to get or came from a timing. docs/long-runs.md has the format.
"""

import json
import os
import struct
import tempfile
import time
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from kerf.utils.bundles import pack, unpack
from kerf.utils.files import atomic, flush_to_disk

T = TypeVar("T")
FORMAT = "kerf-checkpoint"
VERSION = 1
FOLDER = "kerf-checkpoint"
SCRATCH = ".kerf-unfinished-"
"""Temporary folders in a run folder begin so, and the next run there clears them away."""

_HEADER = struct.Struct("<IQI")
"""A header has the lengths of a record's key and of its content, and the CRC-32 of both."""
_BYTES_A_SECOND = 50e6
"""A result that is quicker to compute than to write at this rate is not kept."""
_SYNC_SECONDS = 10  # Flushing each record would take longer than most roll-outs.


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
        self._offsets: dict[str, int] = {}
        self._end = 0
        self._synced = time.perf_counter()
        if folder and (folder / "journal").is_file():
            with (folder / "journal").open("rb") as file:
                # What follows a torn or damaged record is worked out again.
                while record := _read_record(file):
                    self._offsets[record[0]], self._end = self._end, file.tell()

    def remember(self, key: object, compute: Callable[[], T]) -> T:
        """`key` must tell the result from any other in this run. Tuples come back as lists."""
        if self._folder is None:
            return compute()
        name, journal = json.dumps(key), self._folder / "journal"
        if name in self._offsets:
            with journal.open("rb") as file:
                file.seek(self._offsets[name])
                if record := _read_record(file):
                    return unpack(record[1])
        start = time.perf_counter()
        value = compute()
        took, content = time.perf_counter() - start, pack(value)
        if len(content) < 1000 + took * _BYTES_A_SECOND:
            self._write(lambda: self._append(journal, name, content))
        return value

    def save(self, name: str, value: Any) -> None:
        """Keep a state of which only the latest matters."""

        def write() -> None:
            assert self._folder is not None
            with atomic(self._folder / f"{name}.state") as draft:
                draft.write_bytes(_record(name, pack(value)))

        self._write(write)

    def load(self, name: str) -> Any:
        if self._folder is None or not (path := self._folder / f"{name}.state").is_file():
            return None
        with path.open("rb") as file:
            record = _read_record(file)
        return record and unpack(record[1])

    def close(self, keep: bool) -> None:
        if self._folder is not None and keep:
            self._write(lambda: None)
        elif self._folder is not None:
            discard(self._folder)
        self._folder = None

    def _write(self, write: Callable[[], None]) -> None:
        if self._folder is None or not self._writes:
            return
        try:
            if not self._folder.exists():
                self._create(self._folder)
            write()
        except OSError as error:
            self._writes = False
            self._warn(
                f"Can't write {self._folder}: {error.strerror}. The run goes on, but --resume "
                "would repeat everything from here."
            )

    def _create(self, folder: Path) -> None:
        with tempfile.TemporaryDirectory(dir=folder.parent, prefix=SCRATCH) as scratch:
            (draft := Path(scratch) / FOLDER).mkdir()
            for name, text in self._first_files.items():
                (draft / name).write_text(text, "utf-8")
            flush_to_disk(draft)
            draft.rename(folder)

    def _append(self, journal: Path, name: str, content: bytes) -> None:
        record = _record(name, content)
        try:
            # Closed each time, since a mounted drive uploads a file when it is closed.
            with journal.open("ab") as file:
                file.truncate(self._end)
                file.write(record)
        except OSError:
            os.truncate(journal, self._end)
            raise
        self._offsets[name], self._end = self._end, self._end + len(record)
        if time.perf_counter() - self._synced > _SYNC_SECONDS:
            flush_to_disk(journal)
            self._synced = time.perf_counter()


class Section(Checkpoint):
    """A section has keys and names of its own, for a part of a run such as a chain's stage."""

    def __init__(self, whole: Checkpoint, name: str) -> None:
        super().__init__()
        self._whole, self._name = whole, name

    def remember(self, key: object, compute: Callable[[], T]) -> T:
        return self._whole.remember((self._name, key), compute)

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


def _record(name: str, content: bytes) -> bytes:
    key = name.encode()
    return (
        _HEADER.pack(len(key), len(content), zlib.crc32(content, zlib.crc32(key))) + key + content
    )


def _read_record(file: BinaryIO) -> tuple[str, bytes] | None:
    header = file.read(_HEADER.size)
    if len(header) < _HEADER.size:
        return None
    key_length, length, checksum = _HEADER.unpack(header)
    if not key_length or key_length + length > os.fstat(file.fileno()).st_size:
        return None
    key, content = file.read(key_length), file.read(length)
    return (key.decode(), content) if zlib.crc32(content, zlib.crc32(key)) == checksum else None
