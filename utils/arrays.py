"""These are the array type, seeded random draws and ragged tables."""

import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def generator(seed: int, purpose: str, step: int = 0) -> np.random.Generator:
    """Return a generator that depends on its arguments alone, and so on no earlier draw."""
    return np.random.default_rng([seed, zlib.crc32(purpose.encode()), step])


def padded(rows: Sequence[Any]) -> Array:
    """Return rows of any lengths as one table, in which each repeats its last value."""
    longest = max(map(len, rows), default=1)
    table = [np.pad(row, (0, longest - len(row)), "edge") for row in rows]
    return np.array(table).reshape(len(rows), longest)


def one_by_one(inputs: Sequence[Array]) -> list[list[Array]]:
    """Cut a batch of each input into batches of one sample."""
    return [[values[row : row + 1] for values in inputs] for row in range(len(inputs[0]))]
