"""A grid has evenly spaced levels. These functions choose its scales, and who shares them."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from kerf.core.quantized import integer_limits
from kerf.core.tensors import compiled
from kerf.nets.kernels import Layout
from kerf.refit.gptq import Rounded, gptq
from kerf.refit.statistics import Statistics, spans_of
from kerf.utils.arrays import Array

_CLIPS = np.geomspace(1, 0.15, 20, dtype=np.float32)
"""A grid may end at these shares of the largest weight. Only 2 bits want the smallest."""
_STRETCHES = (1.0, 0.88, 1.07, 1.15, 1.25, 1.4)
"""GPTQ widens the weights, so its best scale is seldom that of plain rounding."""
_SWEEPS = 3
_ROUNDING_WORK = 2048
"""Rounding a weight takes as long as this many multiplications in a matrix product."""
_AT_ONCE = 3_000_000
"""Rounding holds ten copies of its matrix, so a larger one goes a part of its columns at a time."""
_FUSED = 500_000
"""From this many weights on, XLA saves more time than it takes."""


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
    """Round to nearest, with no calibration."""
    run, (low, high) = matrix.shape[1] if run is None else run, integer_limits(bits)
    clips = _CLIPS[: 1 if bits == 8 else None]
    scales = _clipped_scales(matrix, Statistics.identity(matrix.shape), bits, run, clips)
    counts = matrix / scales
    return Rounded(np.clip(np.rint(counts, counts), low, high, counts).astype(np.int8), scales)


def fit_grid(
    matrix: Array,
    statistics: Statistics,
    bits: int,
    run: int,
    work: float,
    keep: Array | None = None,
) -> Rounded:
    """Search the clipping range, then round with GPTQ. `run` is that of `Sharing`.

    If that takes fewer multiplications than `work`, the rest goes to more scales and to descent.
    """
    if run and (count := min(matrix.size // _AT_ONCE, matrix.shape[2])) > 1:
        spans = spans_of([len(x) for x in np.array_split(np.arange(matrix.shape[2]), count)])
        parts = [
            fit_grid(
                matrix[..., x],
                statistics,
                bits,
                run,
                work / count,
                keep if keep is None else keep[..., x],
            )
            for x in spans
        ]
        arrays = zip(*((x.integers, x.scales, x.unrounded) for x in parts), strict=True)
        integers, scales, unrounded = (np.concatenate(each, axis=2) for each in arrays)
        return Rounded(integers, scales, unrounded)
    low, high = integer_limits(bits)
    allowed = np.arange(low, high + 1)
    scales = _clipped_scales(matrix, statistics, bits, run, _CLIPS[: 4 if bits > 6 else None])
    if not work or statistics.is_diagonal:
        return gptq(matrix, statistics, scales, allowed, keep=keep)
    affordable = work / (matrix.size * max(inputs := matrix.shape[1], _ROUNDING_WORK))
    if affordable >= 2:
        stretches = np.array(_STRETCHES[: int(affordable)], np.float32)
        found = _best_stretched(matrix, statistics, scales, stretches, allowed, keep, run)
    else:
        found = gptq(matrix, statistics, scales, allowed, _SWEEPS * (affordable > 1), keep)
    if run != inputs:
        return found
    assert found.unrounded is not None
    # Clipping shrinks an output's variance, and the loss compounds layer by layer.
    ratio = (statistics.energy(matrix) + 1e-30) / (statistics.energy(found.matrix()) + 1e-30)
    gain = np.clip(ratio[:, None, :] ** 0.5, 0.8, 1.25)
    return Rounded(found.integers, found.scales * gain, gain * found.unrounded)


def _best_stretched(
    matrix: Array,
    statistics: Statistics,
    scales: Array,
    stretches: Array,
    allowed: Array,
    keep: Array | None,
    run: int,
) -> Rounded:
    """The columns are independent, so all candidates are rounded side by side."""
    (groups, _, outputs), tiled = matrix.shape, np.tile(matrix, len(stretches))
    scales = np.broadcast_to(scales, (groups, scales.shape[1], outputs))
    candidates = np.concatenate([scales * stretch for stretch in stretches], axis=2)
    keep = None if keep is None else np.tile(keep, len(stretches))
    tried = gptq(tiled, statistics, candidates, allowed, _SWEEPS, keep)
    assert tried.unrounded is not None
    errors = statistics.energy(tried.matrix() - tiled).reshape(groups, -1, outputs)
    if not run:
        total = (errors * statistics.importance[:, None, :]).sum(axis=(0, 2), keepdims=True)
        errors = np.broadcast_to(total, errors.shape)
    columns = (errors.argmin(axis=1) * outputs + np.arange(outputs))[:, None, :]
    arrays = (tried.integers, candidates, tried.unrounded)
    return Rounded(*(np.take_along_axis(array, columns, axis=2) for array in arrays))


def _clipped_scales(
    matrix: Array, statistics: Statistics, bits: int, run: int, clips: Array
) -> Array:
    """Return the scales that round to nearest best, with each input weighted by its variance."""
    (groups, inputs, outputs), (low, high) = matrix.shape, integer_limits(bits)
    runs = matrix.reshape(groups, -1, run or inputs, outputs)
    weights = statistics.diagonal.reshape(groups, -1, run or inputs, 1)
    axes = (2,) if run else (0, 1, 2, 3)
    if not run:
        weights = weights * statistics.importance[:, None, None, :]
    scales = np.maximum(runs.max(axes, keepdims=True) / high, runs.min(axes, keepdims=True) / low)
    # A channel of zeros still needs a scale, and runtimes refuse those that are nearly zero.
    scales = np.maximum(scales, max(1e-6 * float(scales.max()), 1e-12))
    if len(clips) > 1:
        given = (runs, weights, scales, clips, np.array([low, high], np.float32))
        errors = _clipping_errors(*given, axes=axes, xla=matrix.size > _FUSED)
        scales *= clips[np.argmin(errors, axis=0)]
    return np.repeat(scales[:, :, 0], run, axis=1) if 0 < run < inputs else scales[:, :, 0]


@compiled
def _clipping_errors(
    runs: Any, weights: Any, widest: Any, clips: Any, limits: Any, axes: tuple[int, ...]
) -> Any:
    def error(clip: Any) -> Any:
        counts = tf.floor(runs / (widest * clip) + 0.5)
        missed = runs - tf.clip_by_value(counts, limits[0], limits[1]) * (widest * clip)
        return tf.reduce_sum(weights * tf.square(missed), axes, keepdims=True)

    return tf.map_fn(error, clips, parallel_iterations=1)
