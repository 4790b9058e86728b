"""A quantizer hands its weights to the exporters as integers and scales."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from kerf.utils.arrays import Array

FLOAT_BITS = 32


@dataclass(frozen=True, eq=False)
class Integers:
    """A weight that equals `values * scales`, bit for bit, once reshaped."""

    values: Array
    """int8."""
    scales: Array
    """Positive float32, with the rank of `values`, and a size of 1 along the axes they share."""

    @property
    def fits_nibbles(self) -> bool:
        return fits_nibbles(self.values)

    def floats(self) -> Array:
        return self.values.astype(np.float32) * self.scales


@dataclass(frozen=True, eq=False)
class Quantized:
    """What a file needs besides the float model. The default is a model with nothing quantized."""

    weights: Mapping[str, Integers] = field(default_factory=dict)
    """By weight path."""
    ranges: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    """By layer path: the range of the 8-bit output that the model was trained with."""
    calibration: Sequence[Sequence[Array]] = ()
    """Batches of inputs, for the other tensors' ranges. Without any, activations are float."""
    regresses: bool = False
    """Whether an output's value is the answer itself, so that clipping it would be an error."""


def fits_nibbles(values: Array) -> bool:
    return bool(values.min() >= -8 and values.max() <= 7)


def integer_limits(bits: int) -> tuple[int, int]:
    """Two's complement, but for -128, which LiteRT's kernels forbid in weights."""
    return max(-(2 ** (bits - 1)), -127), 2 ** (bits - 1) - 1


def entropy_bits(values: Array) -> float:
    """The bits that these values take in all under the best code for single values."""
    counts = np.unique(values, return_counts=True)[1]
    return float(-(counts * np.log2(counts / values.size)).sum())
