"""Kerf's integers and scales are found again in the constants that the converter wrote.

The converter transposes and reshapes kernels, and drops their names, so they are known by value.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from kerf.core.quantized import Integers
from kerf.utils.arrays import Array

_PEAKS = np.arange(1, 128)


class IntegerKernel(NamedTuple):
    values: Array
    scales: Array
    """There is one for each index along `axis`, or one in all."""
    axis: int


class ScaleMatcher:
    def __init__(self, weights: Iterable[Integers]) -> None:
        self._scales = np.unique(np.concatenate([form.scales.ravel() for form in weights]))

    def along(self, constant: Array, axis: int, rescaled: bool) -> IntegerKernel | None:
        """Match a scale to each channel. `rescaled` allows for a factor from the converter."""
        rows = np.moveaxis(constant, axis, 0).reshape(constant.shape[axis], -1)
        scales = np.zeros(len(rows), np.float32)
        for index, row in enumerate(rows):
            if row.any():
                scales[index] = self._scale(np.unique(np.abs(row)), rescaled)
                if not scales[index]:
                    return None
        scales[scales == 0] = scales.max() or self._scales[-1]
        shape = [-1 if other == axis else 1 for other in range(constant.ndim)]
        values = np.rint(constant / scales.reshape(shape)).astype(np.int8)
        return IntegerKernel(values, scales[:1] if len(set(scales)) == 1 else scales, axis)

    def anywhere(self, constant: Array) -> IntegerKernel | None:
        if constant.ndim < 2 or not constant.any():
            return None
        matches = (self.along(constant, axis, False) for axis in reversed(range(constant.ndim)))
        return next(filter(None, matches), None)

    def _scale(self, magnitudes: Array, rescaled: bool) -> float:
        """Return the scale of a channel with these distinct magnitudes, or 0 if it has none."""
        if len(magnitudes) > 128 or not np.isfinite(magnitudes[-1]):
            return 0.0
        guesses = magnitudes[-1].astype(float) / _PEAKS
        counts = magnitudes / guesses[:, None]
        guesses = guesses[np.abs(counts - np.rint(counts)).max(axis=1) < 1e-3]
        for guess in guesses:
            first, last = np.searchsorted(self._scales, [guess * (1 - 1e-6), guess * (1 + 1e-6)])
            for scale in self._scales[first:last]:
                if np.array_equal(np.rint(magnitudes / scale) * scale, magnitudes):
                    return float(scale)
        return float(guesses[0]) if rescaled and len(guesses) else 0.0
