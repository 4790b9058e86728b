"""The runtimes that read .tflite files differ in the integers that they take."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from kerf.core.ranges import affine
from kerf.targets.litert.integer import ops
from kerf.targets.litert.integer.flatbuffer import Type
from kerf.utils.arrays import Array

Affine = tuple[float, int]
"""This is a scale and a zero point."""


@dataclass(frozen=True)
class RuntimeSupport:
    """The defaults are LiteRT's."""

    activation_bits: int = 8
    integer_io: bool = False
    nibbles: frozenset[str] = frozenset(
        {"CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "DEQUANTIZE"}
    )
    """These ops take int4 weights."""
    one_dense_scale: bool = False
    embedded: bool = False
    """No op mixes floats with integers, and every kernel becomes int8 if it is not already."""
    only_8_bits: frozenset[str] = ops.ONLY_8_BITS
    keep_their_scale: frozenset[str] = frozenset()
    """These ops can't rescale in this runtime, as they do in LiteRT."""

    @property
    def type(self) -> int:
        return Type.INT8 if self.activation_bits == 8 else Type.INT16

    @property
    def dtype(self) -> Any:
        return np.dtype(f"int{self.activation_bits}")

    @property
    def bias(self) -> tuple[int, float]:
        """Return its type and its largest value, which leaves half of the sum's range free."""
        return (Type.INT32, 2.0**30) if self.activation_bits == 8 else (Type.INT64, 2.0**38)

    def lacks(self, name: str) -> bool:
        return self.activation_bits == 16 and name in self.only_8_bits

    def takes_nibbles(self, name: str) -> bool:
        return self.activation_bits == 8 and name in self.nibbles

    def affine(self, low: float, high: float) -> Affine:
        """A range in int16 is symmetric."""
        if self.activation_bits == 8:
            return affine(low, high)
        peak = max(-low, high)
        return float(np.float32((peak if peak > 1e-12 else 1) / 32767)), 0

    def fixed(self, name: str) -> Affine | None:
        found = ops.FIXED.get(name)
        return ops.FIXED_16 if found and self.activation_bits == 16 else found


def to_levels(values: Array, scale: float, zero_point: int, dtype: Any) -> Array:
    limits = np.iinfo(dtype)
    return np.clip(np.rint(values / scale) + zero_point, limits.min, limits.max).astype(dtype)
