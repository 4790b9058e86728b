"""Kerf's integers and scales are found again in the constants that the converter wrote.

The converter transposes and reshapes kernels, and drops their names, so they are known by value.
"""

import hashlib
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

    def floats(self) -> Array:
        return self.values * _along(self.scales, self.axis, self.values.ndim)


def nearest(constant: Array, axis: int, one_scale: bool) -> IntegerKernel:
    """Round to int8, with each scale set by the largest weight that it serves."""
    peaks = np.abs(np.moveaxis(constant, axis, 0)).reshape(constant.shape[axis], -1).max(axis=1)
    peaks = peaks.max(keepdims=True) if one_scale else peaks
    scales = (np.maximum(peaks, max(1e-6 * peaks.max(), 1e-12)) / 127).astype(np.float32)
    values = np.rint(constant / _along(scales, axis, constant.ndim)).astype(np.int8)
    return IntegerKernel(values, scales, axis)


def error_with_one_scale(kernel: IntegerKernel) -> float:
    """Return the relative error that one scale for all would add to the worst channel."""
    floats = kernel.floats()
    rows, missed = (
        np.linalg.norm(np.moveaxis(x, kernel.axis, 0).reshape(len(kernel.scales), -1), axis=1)
        for x in (floats, nearest(floats, kernel.axis, True).floats() - floats)
    )
    return float(np.max(missed / np.maximum(rows, 1e-30)))


def with_room(kernel: IntegerKernel, least: Array) -> IntegerKernel:
    """Widen the scale of each channel whose bias would overflow. That channel is all bias."""
    least = least.max(keepdims=True) if len(kernel.scales) == 1 else least
    if (kernel.scales >= least).all():
        return kernel
    scales = np.maximum(kernel.scales, least).astype(np.float32)
    values = np.rint(
        kernel.values * _along(kernel.scales / scales, kernel.axis, kernel.values.ndim)
    )
    return IntegerKernel(values.astype(np.int8), scales, kernel.axis)


def _along(scales: Array, axis: int, rank: int) -> Array:
    return scales.reshape([-1 if other == axis else 1 for other in range(rank)])


class ScaleMatcher:
    def __init__(self, weights: Iterable[Integers]) -> None:
        self._scales = np.unique(np.concatenate([[], *(form.scales.ravel() for form in weights)]))
        self._scales = self._scales.astype(np.float32)
        self._found: dict[tuple[object, ...], IntegerKernel | None] = {}

    def along(self, constant: Array, axis: int, rescaled: bool) -> IntegerKernel | None:
        """Match a scale to each channel. `rescaled` allows for a factor from the converter."""
        content = hashlib.sha1(np.ascontiguousarray(constant).data, usedforsecurity=False).digest()
        if (key := (content, constant.shape, axis, rescaled)) not in self._found:
            self._found[key] = self._match(constant, axis, rescaled)
        return self._found[key]

    def _match(self, constant: Array, axis: int, rescaled: bool) -> IntegerKernel | None:
        rows = np.moveaxis(constant, axis, 0).reshape(constant.shape[axis], -1)
        scales = np.zeros(len(rows), np.float32)
        for index, row in enumerate(rows):
            if row.any():
                scales[index] = self._scale(np.unique(np.abs(row)), rescaled)
                if not scales[index]:
                    return None
        scales[scales == 0] = scales.max() or self._scales.max(initial=1e-6)
        values = np.rint(constant / _along(scales, axis, constant.ndim)).astype(np.int8)
        return IntegerKernel(values, scales[:1] if len(set(scales)) == 1 else scales, axis)

    def whole(self, constant: Array, axis: int) -> IntegerKernel:
        """Match one scale to the whole kernel. If there is none, round it again."""
        found = self.along(constant.reshape(1, -1), 0, True)
        if found is None:
            return nearest(constant, axis, True)
        return IntegerKernel(found.values.reshape(constant.shape), found.scales, axis)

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
