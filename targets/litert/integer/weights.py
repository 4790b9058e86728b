"""Finds Kerf's integers and steps again in the constants that the converter wrote.

The converter transposes and reshapes kernels, and drops their names, so they are known by value.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from kerf.core.quantized import Integers
from kerf.utils.arrays import Array

_PEAKS = np.arange(1, 128)


class Found(NamedTuple):
    values: Array
    steps: Array
    """One for each index along `axis`, or one in all."""
    axis: int


class Recogniser:
    def __init__(self, weights: Iterable[Integers]) -> None:
        self._steps = np.unique(np.concatenate([form.scales.ravel() for form in weights]))

    def along(self, constant: Array, axis: int, rescaled: bool) -> Found | None:
        """`rescaled` also accepts channels that the converter has multiplied a factor into."""
        rows = np.moveaxis(constant, axis, 0).reshape(constant.shape[axis], -1)
        steps = np.zeros(len(rows), np.float32)
        for index, row in enumerate(rows):
            if row.any():
                steps[index] = self._step(np.unique(np.abs(row)), rescaled)
                if not steps[index]:
                    return None
        steps[steps == 0] = steps.max() or self._steps[-1]
        shape = [-1 if other == axis else 1 for other in range(constant.ndim)]
        values = np.rint(constant / steps.reshape(shape)).astype(np.int8)
        return Found(values, steps[:1] if len(set(steps)) == 1 else steps, axis)

    def anywhere(self, constant: Array) -> Found | None:
        if constant.ndim < 2 or not constant.any():
            return None
        found = (self.along(constant, axis, False) for axis in reversed(range(constant.ndim)))
        return next(filter(None, found), None)

    def _step(self, sizes: Array, rescaled: bool) -> float:
        """The step of a channel with these distinct magnitudes, or 0 if they lie on no grid."""
        if len(sizes) > 128 or not np.isfinite(sizes[-1]):
            return 0.0
        guesses = sizes[-1].astype(float) / _PEAKS
        counts = sizes / guesses[:, None]
        guesses = guesses[np.abs(counts - np.rint(counts)).max(axis=1) < 1e-3]
        for guess in guesses:
            first, last = np.searchsorted(self._steps, [guess * (1 - 1e-6), guess * (1 + 1e-6)])
            for step in self._steps[first:last]:
                if np.array_equal(np.rint(sizes / step) * step, sizes):
                    return float(step)
        return float(guesses[0]) if rescaled and len(guesses) else 0.0
