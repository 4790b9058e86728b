"""GPTQ rounds a kernel's matrix so that the layer's output changes least.

The error of a column is (q - w)^T H (q - w), where H is the Hessian.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from kerf.core.tensors import compiled
from kerf.refit.statistics import Factor, Statistics, reordered
from kerf.utils.arrays import Array

_BATCH = 32
"""This many rows are rounded in one loop. Their errors reach the others in matrix products."""
_WIDE = 256
"""The columns are padded to a power of two, or to a multiple of this if that is less."""
_HALVES = np.arange(-256, 256) / 2
"""Every border between two allowed integers is one of these."""


@dataclass(frozen=True, eq=False)
class Rounded:
    """All arrays have the matrix's three axes: groups, inputs, outputs."""

    integers: Array
    scales: Array
    """Each serves an equal run of inputs, and they broadcast along the other axes."""
    unrounded: Array | None = None
    """These weights round to the integers, and show how near each came to another."""
    table: Array | None = None
    """A codebook has these allowed integers, in ascending order."""

    def matrix(self) -> Array:
        return self.integers * self.spread_scales()

    def spread_scales(self) -> Array:
        """Return scales that broadcast to the integers."""
        scales, inputs = self.scales.astype(np.float32, copy=False), self.integers.shape[1]
        run = inputs // scales.shape[1]
        return np.repeat(scales, run, 1) if 1 < run < inputs else scales


def gptq(
    matrix: Array,
    statistics: Statistics,
    scales: Array,
    allowed: Array,
    sweeps: int = 0,
    keep: Array | None = None,
) -> Rounded:
    """The inputs not yet rounded make up for each rounding error (Frantar et al., 2023).

    With H = L D L^T and L unit upper triangular, input i is rounded at
    w_i + sum over j < i of L_ji (w_j - q_j). The inputs of most variance go first. Then come
    `sweeps` of coordinate descent, none of which can raise the error.

    `allowed` lists the integers in ascending order. Weights outside `keep` become zero, and the
    others make up for that too.
    """
    table = allowed[np.searchsorted((allowed[1:] + allowed[:-1]) / 2, _HALVES, "right")]
    table, scales = table.astype(np.float32), scales.astype(np.float32, copy=False)
    free = np.ones((1, 1, 1), np.float32) if keep is None else keep.astype(np.float32)
    if statistics.is_diagonal:
        integers = _nearest(matrix / scales, table).numpy() * free
        return Rounded(integers.astype(np.int8), scales, matrix if keep is None else matrix * free)
    parts = []
    for block, factor, span in zip(
        statistics.hessian, statistics.factors, statistics.spans, strict=True
    ):
        arrays = (x[:, span] if x.shape[1] > 1 else x for x in (matrix, scales, free))
        parts.append(_rounded(block, factor, table, sweeps, *arrays))
    integers, unrounded = (np.concatenate(each, axis=1) for each in zip(*parts, strict=True))
    return Rounded(integers, scales, unrounded)


def _rounded(
    hessian: Array, factor: Factor, table: Array, sweeps: int, *arrays: Array
) -> tuple[Any, Any]:
    """Return the integers of one block of the Hessian, and the weights that round to them."""
    order, shape = factor.order[:, ::-1], arrays[0].shape
    weights, scales, free = (reordered(tf.broadcast_to(x, shape), order) for x in arrays)
    lower = factor.lower / tf.linalg.diag_part(factor.lower)[:, None, :]
    shares = tf.reverse(tf.linalg.matrix_transpose(lower), (1, 2))
    integers, wanted = _sweep(shares, table, weights, weights, scales, free)
    if sweeps:
        shares = reordered(hessian, order, both=True)
        diagonal = tf.linalg.diag_part(shares)
        shares = tf.linalg.set_diag(shares / diagonal[:, :, None], 0 * diagonal)
    for _ in range(sweeps):
        current = integers * scales
        start = weights + shares @ (weights - current)
        integers, wanted = _sweep(shares, table, start, current, scales, free)
    integers = tf.cast(integers, tf.int8)
    return reordered(integers, order.argsort()), reordered(wanted * free, order.argsort())


def _sweep(shares: Any, table: Array, values: Any, *arrays: Any) -> tuple[Any, Any]:
    """Round each row in turn, and add its `shares` of that change to the later rows' values."""
    (groups, inputs, outputs), found = values.shape, list[list[Any]]()
    # XLA compiles each shape anew, so all are padded to a few.
    height, depth = _BATCH if groups == 1 else 16, 1 << (groups - 1).bit_length()
    rows = -(-inputs // height) * height
    width = min(max(1 << (outputs - 1).bit_length(), height), -(-outputs // _WIDE) * _WIDE)

    def padded(x: Any, width: int) -> Any:
        missing = [(0, a - b) for a, b in zip((depth, rows, width), x.shape, strict=True)]
        return tf.pad(x, missing) if np.any(missing) else x

    def changed(start: int, values: Any, shares: Any) -> Any:
        """Round the rows from `start` on. The first half reaches the second in one product."""
        if (count := values.shape[1]) == height:
            own = (each[start // height] for each in batches)
            *rounded, changes = _rows(shares, table, values, *own, xla=True)
            found.append(rounded)
            return changes
        half = -(-count // (2 * height)) * height
        (early, late), (upper, lower) = (tf.split(x, [half, -1], 1) for x in (values, shares))
        between, later = tf.split(lower, [half, -1], 2)
        first = changed(start, early, tf.slice(upper, (0, 0, 0), (-1, -1, half)))
        return tf.concat([first, changed(start + half, late + between @ first, later)], 1)

    batches = [tf.split(padded(x, width), rows // height, 1) for x in arrays]
    changed(0, padded(values, width), padded(shares, rows))
    joined = (tf.concat(each, 1) for each in zip(*found, strict=True))
    integers, wanted = (x[:groups, :inputs, :outputs] for x in joined)
    return integers, wanted


@compiled
def _rows(shares: Any, table: Any, values: Any, current: Any, scales: Any, free: Any) -> Any:
    """Return the integers of a few rows, the values that they stand for, and the rows' changes."""

    def rounded(row: Any, changes: Any, wanted: Any) -> tuple[Any, ...]:
        own, value, before, scale, kept = (
            tf.gather(x, row) for x in (shares, values, current, scales, free)
        )
        value += tf.matmul(own[:, None], tf.transpose(changes, (1, 0, 2)))[:, 0]
        change = before - _snapped(tf.math.divide_no_nan(value, scale), table) * kept * scale
        pairs = ((changes, change), (wanted, value))
        return row + 1, *(tf.tensor_scatter_nd_update(x, [[row]], new[None]) for x, new in pairs)

    shares, values, current, scales, free = (
        tf.transpose(x, (1, 0, 2)) for x in (shares, values, current, scales, free)
    )
    start = (0, tf.zeros_like(values), values)
    _, changes, wanted = tf.while_loop(lambda row, *_: row < tf.shape(values)[0], rounded, start)
    integers = tf.round(tf.math.divide_no_nan(current - changes, scales))
    return [tf.transpose(x, (1, 0, 2)) for x in (integers, wanted, changes)]


def _snapped(counts: Any, table: Any) -> Any:
    """The second clip is for NaN, whose place could be any integer."""
    places = tf.cast(tf.clip_by_value(2 * counts + 256, 0, 511), tf.int32)
    return tf.gather(table, tf.clip_by_value(places, 0, 511))


_nearest = compiled(_snapped)
