"""A quantizer hands its weights to the exporters as integers and scales."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from kerf.utils.arrays import Array

FLOAT_BITS = 32
_Predict = Callable[[Sequence[Array]], list[Array]]


class Tolerance(Protocol):
    """This says how far a file's answers may be from those of the model that it holds."""

    @property
    def batches(self) -> Sequence[Sequence[Array]]:
        """Return the inputs that they are compared on."""

    def excess(self, predict: _Predict, reference: _Predict) -> float:
        """Return the error as a multiple of what is allowed."""


@dataclass(frozen=True, eq=False)
class Integers:
    """This is a weight that equals `values * scales`, bit for bit, once reshaped."""

    values: Array
    """These are int8."""
    scales: Array
    """These are float32, with the rank of `values` and a size of 1 on shared axes."""

    @property
    def fits_nibbles(self) -> bool:
        return fits_nibbles(self.values)

    def floats(self) -> Array:
        return self.values.astype(np.float32) * self.scales


@dataclass(frozen=True, eq=False)
class Quantized:
    """A file needs this besides the float model. By default, nothing is quantized."""

    weights: Mapping[str, Integers] = field(default_factory=dict)
    """The keys are weight paths."""
    ranges: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    """These are the ranges of the 8-bit outputs that the model was trained with, by layer path."""
    calibration: Sequence[Sequence[Array]] = ()
    """These batches give the other tensors' ranges. Without any, activations are float."""
    training: Callable[[], Iterable[Sequence[Array]]] | None = None
    """It yields all training and validation inputs, for the ranges that must cover them."""
    unbounded: frozenset[int] = frozenset()
    """The inputs at these places have no natural limits, as pixels have."""
    demanded: bool = True
    """The user or the target wants calibrated integers, even for what is unbounded."""
    tolerance: Tolerance | None = None
    """Activations are made finer until the file is within it."""
    regresses: bool = False
    """An output's value is the answer itself, so that clipping it would be an error."""
    dynamic: Mapping[str, Sequence[int]] | None = None
    """These kernels round each row of inputs by its own range, but for the inputs listed."""
    activation_bits: int = 8
    """Calibrated activations have this many."""
    unrounded: frozenset[str] = frozenset()
    """The user wants the layers of these kernels, by path, to compute with float activations."""


def fits_nibbles(values: Array) -> bool:
    return bool(values.min() >= -8 and values.max() <= 7)


def bits_used(values: Array) -> int:
    """Return the fewest bits of two's complement, from 2 on, that hold these integers."""
    return 1 + max(int(values.max()), -1 - int(values.min()), 1).bit_length()


def integer_limits(bits: int) -> tuple[int, int]:
    """Return the ends of two's complement, but for -128, which LiteRT forbids in weights."""
    return max(-(2 ** (bits - 1)), -127), 2 ** (bits - 1) - 1


def entropy_bits(values: Array) -> float:
    """Return the bits that these values take in all under the best code for single values."""
    counts = np.unique(values, return_counts=True)[1]
    return float(-(counts * np.log2(counts / values.size)).sum())
