"""This module defines a column: one array of the data, which need not be in memory."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from kerf.utils.arrays import Array

CHUNK_VALUES = 500_000
"""A pass over a column holds this many values at once: 4 MB of float64, small beside a model."""


class Extent(NamedTuple):
    low: float
    high: float
    whole: bool


@dataclass(frozen=True, eq=False)
class Column:
    read: Callable[[Array], Array]
    """It takes row numbers and returns those rows."""
    count: int
    classes: tuple[str, ...] = ()
    """For labels that came as names, these are the names of the numbers."""
    stripped: "Column | None" = None
    """For a table's text, these are the cells as they were read, without spaces around them."""

    @classmethod
    def of(cls, array: Array) -> "Column":
        return cls(array.__getitem__, len(array))

    @cached_property
    def _first(self) -> Array:
        return self.read(np.zeros(1, int))

    @property
    def shape(self) -> tuple[int, ...]:
        """Return the shape of one row."""
        return self._first.shape[1:]

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._first.dtype

    @property
    def is_text(self) -> bool:
        return self.dtype.kind in "OSU"

    def mapped(self, change: Callable[[Array], Array]) -> "Column":
        return dataclasses.replace(self, read=lambda rows: change(self.read(rows)))

    def reshaped(self, shape: tuple[int, ...]) -> "Column":
        return self if shape == self.shape else self.mapped(lambda x: x.reshape(len(x), *shape))

    def chunks(self) -> Iterator[tuple[int, Array]]:
        """Yield all rows, a chunk at a time, each chunk with the number of its first row."""
        size = rows_per_chunk(self.shape)
        for start in range(0, self.count, size):
            yield start, self.read(np.arange(start, min(start + size, self.count)))

    def first_row(self, test: Callable[[Array], Array]) -> int | None:
        """Return the first row in which the test is true of any value."""
        for start, values in self.chunks():
            hits = test(values).reshape(len(values), -1).any(axis=1)
            if hits.any():
                return start + int(hits.argmax())
        return None

    @cached_property
    def extent(self) -> Extent:
        low, high, whole = math.inf, -math.inf, True
        for _, values in self.chunks():
            low, high = min(low, float(values.min())), max(high, float(values.max()))
            whole = whole and (values.dtype.kind != "f" or bool((values % 1 == 0).all()))
        return Extent(low, high, whole)

    @cached_property
    def is_one_hot(self) -> bool:
        if not self.shape or self.shape[-1] < 2 or self.extent != (0, 1, True):
            return False
        return self.first_row(lambda values: values.sum(axis=-1) != 1) is None


def as_bytes(text: Array) -> Array:
    """Return text as TensorFlow holds it: an object array of bytes, in UTF-8."""
    encoded = [v.encode(errors="surrogateescape") if isinstance(v, str) else v for v in text.flat]
    return np.array([bytes(value) for value in encoded], object).reshape(text.shape)


def rows_per_chunk(shape: tuple[int, ...]) -> int:
    return int(np.clip(CHUNK_VALUES // max(math.prod(shape), 1), 1, 4096))
