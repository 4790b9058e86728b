"""Rounds a kernel's matrix so that the layer's output changes least. Pure functions on arrays.

The error of a column is (q - w)^T H (q - w), where H is the covariance of the layer's inputs.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from kerf.refit.statistics import Statistics
from kerf.utils.arrays import Array

Snap = Callable[[Array], Array]
"""From values, counted in steps, to the nearest allowed integers."""

_BLOCK = 64


@dataclass(frozen=True, eq=False)
class Rounded:
    """All arrays have the matrix's three axes: groups, inputs, outputs."""

    integers: Array
    steps: Array
    """Broadcasts to the integers."""
    unrounded: Array
    """Weights that round to these integers, and show how near each came to another."""
    table: Array | None = None
    """For a codebook, the allowed integers in ascending order."""

    def matrix(self) -> Array:
        return (self.integers * self.steps).astype(np.float32)


class GPTQ:
    """GPTQ (Frantar et al., 2023): the inputs not yet rounded make up for each rounding error.

    With H = L D L^T and L unit upper triangular, input i is rounded at
    w_i + sum over j < i of L_ji (w_j - q_j). The inputs of most variance go first.
    """

    def __init__(self, statistics: Statistics) -> None:
        self._full = statistics.is_full
        if not self._full:
            return
        self._order = np.argsort(-statistics.diagonal, axis=1, kind="stable")
        rows, groups = self._order[:, :, None], np.arange(len(self._order))[:, None, None]
        self._gram = statistics.gram[groups, rows, self._order[:, None, :]]
        factor = np.linalg.cholesky(self._gram[:, ::-1, ::-1].astype(float))[:, ::-1, ::-1]
        factor = factor / np.diagonal(factor, axis1=1, axis2=2)[:, None, :]
        self._shares = np.ascontiguousarray(np.triu(factor, 1).transpose(0, 2, 1), np.float32)

    def round(
        self, matrix: Array, steps: Array, snap: Snap, sweeps: int = 0, keep: Array | None = None
    ) -> Rounded:
        """`sweeps` rounds of coordinate descent follow. None of them can raise the error.

        Weights outside `keep` become zero, and the others make up for that too.
        """
        free = np.broadcast_to(np.float32(1) if keep is None else keep, matrix.shape)
        if not self._full:
            return Rounded(snap(matrix / steps) * free, steps, matrix * free)
        order = self._order[:, :, None]
        free = np.take_along_axis(free, order, axis=1)

        def snap_row(values: Array, row: int) -> Array:
            return snap(values) if keep is None else snap(values) * free[:, row]

        weights = np.take_along_axis(matrix, order, axis=1)
        sizes = np.take_along_axis(np.broadcast_to(steps, matrix.shape), order, axis=1)
        integers, wanted = np.zeros_like(weights), np.zeros_like(weights)
        self._sweep(self._shares, weights, sizes, snap_row, integers, wanted, 0 * weights)
        if sweeps:
            shares = self._gram / np.diagonal(self._gram, axis1=1, axis2=2)[:, :, None]
            shares = shares - np.eye(shares.shape[-1], dtype=np.float32)
            lost = weights - integers * sizes
            for _ in range(sweeps):
                self._sweep(shares, weights, sizes, snap_row, integers, wanted, lost)
        back = np.argsort(order, axis=1)
        integers, wanted = (np.take_along_axis(x, back, axis=1) for x in (integers, wanted * free))
        return Rounded(integers, steps, wanted)

    @staticmethod
    def _sweep(
        shares: Array,
        weights: Array,
        sizes: Array,
        snap: Callable[[Array, int], Array],
        integers: Array,
        wanted: Array,
        lost: Array,
    ) -> None:
        """Round each row i in turn at w_i + shares_i . lost, and update the last three arrays."""
        for start in range(0, weights.shape[1], _BLOCK):
            block = slice(start, start + _BLOCK)
            inside = shares[:, block, block]
            outside = weights[:, block] + shares[:, block] @ lost - inside @ lost[:, block]
            for index in range(inside.shape[1]):
                row = start + index
                value = outside[:, index] + (inside[:, index, None] @ lost[:, block])[:, 0]
                wanted[:, row], integers[:, row] = value, snap(value / sizes[:, row], row)
                lost[:, row] = weights[:, row] - integers[:, row] * sizes[:, row]


def snap_between(low: int, high: int) -> Snap:
    return lambda values: np.minimum(np.maximum(np.rint(values), low), high)


def snap_to(table: Array) -> Snap:
    borders = (table[1:] + table[:-1]) / 2
    return lambda values: table[np.searchsorted(borders, values)]
