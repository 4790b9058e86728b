"""The array type, and seeded random draws."""

import zlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def generator(seed: int, purpose: str, step: int = 0) -> np.random.Generator:
    """A generator that depends on its arguments alone, and so on no earlier draw."""
    return np.random.default_rng([seed, zlib.crc32(purpose.encode()), step])
