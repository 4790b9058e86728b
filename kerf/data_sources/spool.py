"""This module keeps rows in a nameless temporary file, so that memory stays flat."""

import math
import os
import tempfile
import threading
import weakref
from itertools import pairwise
from typing import Any

import numpy as np

from kerf.core.column import Column, as_bytes
from kerf.core.errors import KerfError
from kerf.utils.arrays import Array


class Spool:
    """A spool is a file of rows. It is read, not mapped, as mapped pages count as memory."""

    def __init__(self, title: str) -> None:
        self._title = title
        self._file = self._temporary_file()
        self._text: Any = None
        """Text goes to a second file, and the rows hold where each one starts and ends."""
        self._lock = threading.Lock()
        """A file has one position, and test passes read beside an export."""
        self._count = 0
        self._shape: tuple[int, ...] = ()
        self._dtype: np.dtype[Any] = np.dtype(np.int32)

    def add(self, rows: Array) -> None:
        if rows.dtype.kind in "OSU":
            rows = rows.astype(object)
        if not self._count:
            self._shape, self._dtype = rows.shape[1:], rows.dtype
        if rows.shape[1:] != self._shape:
            raise KerfError(
                f"In {self._title}, sample {self._count} has shape {rows.shape[1:]} and the "
                f"earlier ones {self._shape}. Pad or resize all samples to one shape."
            )
        castable = np.can_cast(rows.dtype, self._dtype, "same_kind")
        if not castable or rows.dtype.hasobject != self._dtype.hasobject:
            raise KerfError(
                f"In {self._title}, sample {self._count} is {rows.dtype} and the earlier ones "
                f"{self._dtype}. Cast all samples to one type."
            )
        try:
            stored = self._spans(rows) if rows.dtype.hasobject else rows.astype(self._dtype)
            self._file.write(stored.tobytes())
            self._file.flush()
        except OSError as error:
            raise KerfError(
                f"Can't keep {self._title} in {tempfile.gettempdir()}: {error.strerror}. Set "
                "TMPDIR to a folder with more room, or give fewer samples."
            ) from error
        self._count += len(rows)

    def column(self) -> Column:
        return Column(self._read_text if self._dtype.hasobject else self._read_numbers, self._count)

    def _temporary_file(self) -> Any:
        file = tempfile.TemporaryFile(prefix="kerf-")  # noqa: SIM115
        weakref.finalize(self, file.raw.close)
        return file

    def _spans(self, rows: Array) -> Array:
        """Write the text, and return where each one starts and ends."""
        for position, value in enumerate(rows.flat):
            if not isinstance(value, str | bytes):
                raise KerfError(
                    f"In {self._title}, sample {self._count + position // rows[0].size} holds "
                    f"{value!r} where text should be. Fill or drop such samples."
                )
        self._text = self._text or self._temporary_file()
        texts = as_bytes(rows).ravel()
        ends = np.cumsum([self._text.seek(0, os.SEEK_END), *map(len, texts)], dtype=np.int64)
        self._text.write(b"".join(texts))
        self._text.flush()
        return np.column_stack([ends[:-1], ends[1:]])

    def _read_text(self, rows: Array) -> Array:
        texts = []
        for start, end in self._read(rows, 16).view(np.int64).reshape(-1, 2).tolist():
            with self._lock:
                self._text.seek(start)
                texts.append(self._text.read(end - start))
        return np.array(texts, object).reshape(len(rows), *self._shape)

    def _read_numbers(self, rows: Array) -> Array:
        raw = self._read(rows, self._dtype.itemsize)
        return raw.view(self._dtype).reshape(len(rows), *self._shape)

    def _read(self, rows: Array, item_size: int) -> Array:
        width = math.prod(self._shape) * item_size
        raw = np.empty((len(rows), width), np.uint8)
        starts = np.flatnonzero(np.diff(rows, prepend=-2) != 1)
        for start, end in pairwise([*starts, len(rows)]):
            with self._lock:
                self._file.raw.seek(int(rows[start]) * width)
                self._file.raw.readinto(raw[start:end].data)
        return raw
