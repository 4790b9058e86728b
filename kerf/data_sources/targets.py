"""Targets are labels as the user has them, for an evaluation function. They may be ragged.

A ragged row travels as a line of text, so that it is split, spooled and compared like any other.
"""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from kerf.core.column import Column
from kerf.core.data import Samples
from kerf.utils.arrays import Array

_RAGGED = "\x1fragged "
"""It starts with a control character, so that no name of a class is taken for such a line."""


def is_ragged(value: Any) -> bool:
    if isinstance(value, tf.RaggedTensor):
        return True
    is_list = isinstance(value, list) or (isinstance(value, np.ndarray) and value.dtype == object)
    if not is_list or not all(isinstance(row, list | np.ndarray) for row in value):
        return False
    return len({len(row) for row in value}) > 1


def as_lines(value: Any) -> Any:
    """Return a ragged array as one text for each sample, and anything else as it is."""
    if not is_ragged(value):
        return value
    rows = map(np.asarray, value.numpy() if isinstance(value, tf.RaggedTensor) else value)
    return np.array([*map(as_line, rows)], object)


def as_line(row: Array) -> str:
    return _RAGGED + json.dumps((row.dtype.str, row.shape, row.ravel().tolist()), default=_plain)


def _plain(value: Any) -> Any:
    return value.decode() if isinstance(value, bytes) else value.tolist()


def holds_lines(column: Column) -> bool:
    first = column.read(np.zeros(1, int)).ravel()[0] if column.is_text else ""
    return (first.decode(errors="replace") if isinstance(first, bytes) else first).startswith(
        _RAGGED
    )


def targets_of(samples: Samples, positions: Array) -> Any:
    """Return them in the user's structure. A ragged one is a list with an array for each sample."""
    found: Mapping[str, Any] = {
        name: _restored(column, samples.rows[positions]) for name, column in samples.targets.items()
    }
    if [*found] == [str(place) for place in range(len(found))]:
        return [*found.values()] or None
    return found[""] if [*found] == [""] else found


def _restored(column: Column, rows: Array) -> Any:
    if not holds_lines(column):
        return column.read(rows)
    parts = (json.loads(line[len(_RAGGED) :]) for line in column.read(rows))
    return [np.array(values, dtype).reshape(shape) for dtype, shape, values in parts]
