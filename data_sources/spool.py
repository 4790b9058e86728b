"""This module keeps rows in a nameless temporary file, so that memory stays flat."""

import math
import tempfile
import weakref
from itertools import pairwise
from typing import Any

import numpy as np

from kerf.core.column import Column
from kerf.core.errors import KerfError
from kerf.utils.arrays import Array


class Spool:
    """A spool is a file of rows. It is read, not mapped, as mapped pages count as memory."""

    def __init__(self, title: str) -> None:
        self._title = title
        self._file = tempfile.TemporaryFile(prefix="kerf-")  # noqa: SIM115
        weakref.finalize(self, self._file.raw.close)
        self._count = 0
        self._shape: tuple[int, ...] = ()
        self._dtype: np.dtype[Any] = np.dtype(np.int32)
        self._codes: dict[Any, int] = {}

    def add(self, rows: Array) -> None:
        if rows.dtype.kind in "OSU":
            codes = [self._codes.setdefault(text, len(self._codes)) for text in rows.ravel()]
            rows = np.array(codes, np.int32).reshape(rows.shape)
        if not self._count:
            self._shape, self._dtype = rows.shape[1:], rows.dtype
        if rows.shape[1:] != self._shape:
            raise KerfError(
                f"In {self._title}, sample {self._count} has shape {rows.shape[1:]} and the "
                f"earlier ones {self._shape}. Pad or resize all samples to one shape."
            )
        if not np.can_cast(rows.dtype, self._dtype, "same_kind"):
            raise KerfError(
                f"In {self._title}, sample {self._count} is {rows.dtype} and the earlier ones "
                f"{self._dtype}. Cast all samples to one type."
            )
        try:
            self._file.write(rows.astype(self._dtype, copy=False).tobytes())
            self._file.flush()
        except OSError as error:
            raise KerfError(
                f"Can't keep {self._title} in {tempfile.gettempdir()}: {error.strerror}. Set "
                "TMPDIR to a folder with more room, or give fewer samples."
            ) from error
        self._count += len(rows)

    def column(self) -> Column:
        column = Column(self._read, self._count)
        texts = np.array(list(self._codes), object)
        return column.mapped(texts.__getitem__) if self._codes else column

    def _read(self, rows: Array) -> Array:
        width = math.prod(self._shape) * self._dtype.itemsize
        raw = np.empty((len(rows), width), np.uint8)
        starts = np.flatnonzero(np.diff(rows, prepend=-2) != 1)
        for start, end in pairwise([*starts, len(rows)]):
            self._file.raw.seek(int(rows[start]) * width)
            self._file.raw.readinto(raw[start:end].data)
        return raw.view(self._dtype).reshape(len(rows), *self._shape)
