"""A grid has evenly spaced levels. These functions choose its scales, and who shares them."""

import math
from dataclasses import dataclass

import numpy as np

from kerf.core.quantized import integer_limits
from kerf.nets.kernels import Layout
from kerf.refit.gptq import GPTQ, Rounded, snap_between
from kerf.refit.statistics import Statistics
from kerf.utils.arrays import Array

_CLIPS = np.geomspace(1, 0.15, 20, dtype=np.float32)
"""A grid may end at these shares of the largest weight. Only 2 bits want the smallest."""
_STRETCHES = (1.0, 0.88, 1.07, 1.15, 1.25, 1.4)
"""GPTQ widens the weights, so its best scale is seldom that of plain rounding."""
_THOROUGH_WORK = 2e10
"""These multiplications are about a second, so a larger kernel tries fewer scales."""


@dataclass(frozen=True)
class Sharing:
    """This says which weights have one scale between them."""

    shape: tuple[int, ...]
    """The weight, reshaped so that each scale serves whole axes."""
    shared: tuple[int, ...]
    """Those axes."""
    run: int
    """In the matrix, how many consecutive inputs of a column share a scale. 0 is all of it."""

    @classmethod
    def of(cls, layout: Layout, granularity: str, bucket: int) -> "Sharing":
        if granularity == "tensor":
            return cls(layout.split, tuple(range(len(layout.split))), 0)
        run = 1
        shared: list[int] = []
        for axis in reversed(layout.inputs):
            size = layout.split[axis]
            if granularity == "bucket" and run * size > bucket:
                divisors = np.flatnonzero(size % np.arange(1, size + 1) == 0) + 1
                part = int(divisors[np.argmin(np.abs(np.log(run * divisors / bucket)))])
                shape = (*layout.split[:axis], size // part, part, *layout.split[axis + 1 :])
                later = [other + (other > axis) for other in shared]
                return cls(shape, (axis + 1, *later), run * part)
            run *= size
            shared.append(axis)
        return cls(layout.split, tuple(shared), run)

    @property
    def count(self) -> int:
        return math.prod(n for axis, n in enumerate(self.shape) if axis not in self.shared)

    def compact(self, scales: Array) -> Array:
        """Take a scale for each weight, in the weight's own shape, and return each scale once."""
        axes = range(len(self.shape))
        first = tuple(slice(1) if axis in self.shared else slice(None) for axis in axes)
        return np.ascontiguousarray(scales.reshape(self.shape)[first], np.float32)


def nearest_grid(matrix: Array, bits: int, run: int | None = None) -> Rounded:
    """Round to nearest, for when only the size of the result matters."""
    statistics = Statistics.identity(matrix.shape)
    run = matrix.shape[1] if run is None else run
    return fit_grid(matrix, statistics, GPTQ(statistics), bits, run, thorough=False)


def fit_grid(
    matrix: Array,
    statistics: Statistics,
    gptq: GPTQ,
    bits: int,
    run: int,
    thorough: bool,
    keep: Array | None = None,
) -> Rounded:
    """Search the clipping range, then round with GPTQ. `run` is that of `Sharing`."""
    low, high = integer_limits(bits)
    snap, scales = snap_between(low, high), _clipped_scales(matrix, statistics, low, high, run)
    if not thorough or statistics.is_diagonal:
        return gptq.round(matrix, scales, snap, keep=keep)
    affordable = _THOROUGH_WORK / (matrix.size * matrix.shape[1])
    stretches = np.array(_STRETCHES[: max(int(affordable), 1)], np.float32)
    groups, inputs, outputs = matrix.shape
    # The columns are independent, so all candidates are rounded side by side.
    tiled = np.tile(matrix, len(stretches))
    scales = np.broadcast_to(scales, (groups, scales.shape[1], outputs))
    candidates = np.concatenate([scales * stretch for stretch in stretches], axis=2)
    keep = None if keep is None else np.tile(keep, len(stretches))
    tried = gptq.round(tiled, candidates, snap, 3 if affordable > 1 else 0, keep)
    errors = statistics.energy(tried.matrix() - tiled).reshape(groups, -1, outputs)
    if not run:
        total = (errors * statistics.importance[:, None, :]).sum(axis=(0, 2), keepdims=True)
        errors = np.broadcast_to(total, errors.shape)
    columns = (errors.argmin(axis=1) * outputs + np.arange(outputs))[:, None, :]
    integers, scales, unrounded = (
        np.take_along_axis(array, columns, axis=2)
        for array in (tried.integers, candidates, tried.unrounded)
    )
    if run != inputs:
        return Rounded(integers, scales, unrounded)
    # Clipping shrinks an output's variance, and the loss compounds layer by layer.
    ratio = (statistics.energy(matrix) + 1e-30) / (statistics.energy(integers * scales) + 1e-30)
    gain = np.clip(ratio[:, None, :] ** 0.5, 0.8, 1.25)
    return Rounded(integers, scales * gain, unrounded * gain)


def _clipped_scales(matrix: Array, statistics: Statistics, low: int, high: int, run: int) -> Array:
    """Return the scales that round to nearest best, with each input weighted by its variance."""
    groups, inputs, outputs = matrix.shape
    runs = matrix.reshape(groups, -1, run or inputs, outputs)
    weights = statistics.diagonal.reshape(groups, -1, run or inputs, 1)
    axes = (2,) if run else (0, 1, 2, 3)
    if not run:
        weights = weights * statistics.importance[:, None, None, :]
    widest = np.maximum(runs / high, runs / low).max(axis=axes, keepdims=True)
    # A channel of zeros still needs a scale, and runtimes refuse those that are nearly zero.
    widest = np.maximum(widest, max(1e-6 * float(widest.max()), 1e-12))
    snap, errors = snap_between(low, high), []
    for clip in _CLIPS[: 4 if high > 31 else None]:
        missed = runs - snap(runs / (widest * clip)) * (widest * clip)
        errors.append((weights * np.square(missed)).sum(axis=axes, keepdims=True))
    scales = (widest * _CLIPS[np.argmin(errors, axis=0)])[:, :, 0]
    return np.repeat(scales, run, axis=1) if 0 < run < inputs else scales
