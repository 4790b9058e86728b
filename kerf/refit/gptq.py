"""GPTQ rounds a kernel's matrix so that the layer's output changes least.

The error of a column is (q - w)^T H (q - w), where H is the Hessian.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import scipy.linalg

from kerf.refit.statistics import Statistics
from kerf.utils.arrays import Array

Snap = Callable[[Array], Array]
"""This maps values, divided by their scale, to the nearest allowed integers."""

_BATCH = 64
"""The errors of this many rows reach the others in one matrix product, which is far faster."""


@dataclass(frozen=True, eq=False)
class Rounded:
    """All arrays have the matrix's three axes: groups, inputs, outputs."""

    integers: Array
    scales: Array
    """These broadcast to the integers."""
    unrounded: Array
    """These weights round to the integers, and show how near each came to another."""
    table: Array | None = None
    """A codebook has these allowed integers, in ascending order."""

    def matrix(self) -> Array:
        return (self.integers * self.scales).astype(np.float32)


class GPTQ:
    """The inputs not yet rounded make up for each rounding error (Frantar et al., 2023).

    With H = L D L^T and L unit upper triangular, input i is rounded at
    w_i + sum over j < i of L_ji (w_j - q_j). The inputs of most variance go first.
    """

    def __init__(self, statistics: Statistics) -> None:
        self._spans = statistics.spans
        self._blocks = [] if statistics.is_diagonal else [*map(_Block, statistics.hessian)]

    def round(
        self, matrix: Array, scales: Array, snap: Snap, sweeps: int = 0, keep: Array | None = None
    ) -> Rounded:
        """Round, then make `sweeps` of coordinate descent, none of which can raise the error.

        Weights outside `keep` become zero, and the others make up for that too.
        """
        if not self._blocks:
            free = np.float32(1) if keep is None else keep
            return Rounded(snap(matrix / scales) * free, scales, matrix * free)
        each, (integers, unrounded) = (
            np.broadcast_to(scales, matrix.shape),
            (0 * matrix, 0 * matrix),
        )
        for block, span in zip(self._blocks, self._spans, strict=True):
            kept = None if keep is None else keep[:, span]
            found = block.round(matrix[:, span], each[:, span], snap, sweeps, kept)
            integers[:, span], unrounded[:, span] = found
        return Rounded(integers, scales, unrounded)


class _Block:
    def __init__(self, hessian: Array) -> None:
        self._order = np.argsort(-np.diagonal(hessian, axis1=1, axis2=2), axis=1, kind="stable")
        self._groups = np.arange(len(hessian))[:, None]
        pairs = zip(hessian, self._order, strict=True)
        self._hessian = np.stack([each.take(order, 0).take(order, 1) for each, order in pairs])
        factor = _cholesky(self._hessian[:, ::-1, ::-1].astype(float))[:, ::-1, ::-1]
        factor /= np.diagonal(factor, axis1=1, axis2=2)[:, None, :].copy()
        self._shares = np.tril(np.ascontiguousarray(factor.transpose(0, 2, 1), np.float32), -1)

    def round(
        self, matrix: Array, scales: Array, snap: Snap, sweeps: int, keep: Array | None
    ) -> tuple[Array, Array]:
        weights, scales = (array[self._groups, self._order] for array in (matrix, scales))
        free = None if keep is None else keep[self._groups, self._order]

        def snap_row(values: Array, row: int) -> Array:
            return snap(values) if free is None else snap(values) * free[:, row]

        integers, wanted = np.zeros_like(weights), np.zeros_like(weights)
        self._sweep(self._shares, weights, scales, snap_row, integers, wanted, 0 * weights)
        if sweeps:
            shares = self._hessian / np.diagonal(self._hessian, axis1=1, axis2=2)[:, :, None]
            np.einsum("gii->gi", shares)[:] = 0
            lost = weights - integers * scales
            for _ in range(sweeps):
                self._sweep(shares, weights, scales, snap_row, integers, wanted, lost)
        back = self._groups, np.argsort(self._order, axis=1)
        return integers[back], (wanted if free is None else wanted * free)[back]

    @staticmethod
    def _sweep(
        shares: Array,
        weights: Array,
        scales: Array,
        snap: Callable[[Array, int], Array],
        integers: Array,
        wanted: Array,
        lost: Array,
    ) -> None:
        """Round each row i in turn at w_i + shares_i . lost, and update the last three arrays."""
        for start in range(0, weights.shape[1], _BATCH):
            block = slice(start, start + _BATCH)
            inside = shares[:, block, block]
            outside = weights[:, block] + shares[:, block] @ lost - inside @ lost[:, block]
            for index in range(inside.shape[1]):
                row = start + index
                value = outside[:, index] + (inside[:, index, None] @ lost[:, block])[:, 0]
                wanted[:, row], integers[:, row] = value, snap(value / scales[:, row], row)
                lost[:, row] = weights[:, row] - integers[:, row] * scales[:, row]


def _cholesky(matrices: Array) -> Array:
    """Return the lower factors. One matrix is factored in place, where NumPy makes two copies."""
    if len(matrices) > 1:
        return np.linalg.cholesky(matrices)
    return scipy.linalg.cholesky(matrices[0].T, overwrite_a=True, check_finite=False).T[None]


def snap_between(low: int, high: int) -> Snap:
    return lambda values: np.minimum(np.maximum(np.rint(values), low), high)


def snap_to(table: Array) -> Snap:
    borders = (table[1:] + table[:-1]) / 2
    return lambda values: table[np.searchsorted(borders, values)]
