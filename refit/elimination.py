"""Which channels go first, and the refit of the layers that read them. Pure functions on arrays."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from sklearn.linear_model import lars_path_gram

from kerf.refit.statistics import Statistics
from kerf.utils.arrays import Array

_ROUNDS = 24
"""Wide groups lose several channels between two updates."""


@dataclass(frozen=True)
class Reader:
    """A kernel that sums over a group's channels."""

    matrix: Array
    statistics: Statistics
    rows: Array
    """(channels, rows of each): the matrix rows that belong to each channel of the group."""

    def weighted(self) -> Array:
        """The group's rows, scaled so that errors are shares of the output that matters."""
        importance = self.statistics.importance
        total = float((self.statistics.energy(self.matrix) * importance).sum()) + 1e-30
        return self.matrix[:, self.rows.ravel()] * np.sqrt(importance / total)[:, None, :]

    def block(self, square: Array) -> Array:
        rows = self.rows.ravel()
        return square[:, rows[:, None], rows]


def refit(matrix: Array, statistics: Statistics, removed: Array) -> Array:
    """The least-squares matrix that doesn't use these rows (optimal brain surgeon).

    With P = H^-1 and r the removed rows: W - P[:, r] P[r, r]^-1 W[r].
    """
    if statistics.is_full and len(removed):
        columns = statistics.inverse[:, :, removed]
        matrix = matrix - columns @ np.linalg.solve(columns[:, removed], matrix[:, removed])
    else:
        matrix = matrix.copy()
    matrix[:, removed] = 0
    return matrix


class _Elimination:
    """One reader's weights and inverse Hessian, as channels go."""

    def __init__(self, reader: Reader) -> None:
        self._each = reader.rows.shape[1]
        self._weights = reader.weighted()
        self._inverse = None
        if reader.statistics.is_full:
            self._inverse = reader.block(reader.statistics.inverse)
        else:
            self._weights *= np.sqrt(reader.statistics.gram[:, reader.rows.ravel(), None])

    def costs(self) -> Array:
        """The error that each channel's removal adds: tr(W_c^T P_cc^-1 W_c)."""
        groups, rows, outputs = self._weights.shape
        weights = self._weights.reshape(groups, -1, self._each, outputs)
        if self._inverse is None:
            return np.square(weights).sum(axis=(0, 2, 3))
        own = np.arange(rows).reshape(-1, self._each)
        blocks = np.linalg.inv(self._inverse[:, own[:, :, None], own[:, None, :]])
        return (blocks * (weights @ weights.swapaxes(-1, -2))).sum(axis=(0, 2, 3))

    def remove(self, gone: Array) -> None:
        flags = np.repeat(gone, self._each)
        out, left = np.flatnonzero(flags), np.flatnonzero(~flags)
        weights = self._weights[:, left]
        if self._inverse is not None:
            cross = self._inverse[:, left[:, None], out]
            gain = cross @ np.linalg.inv(self._inverse[:, out[:, None], out])
            weights -= gain @ self._weights[:, out]
            self._inverse = self._inverse[:, left[:, None], left] - gain @ cross.swapaxes(-1, -2)
        self._weights = weights


def eliminate(
    readers: Sequence[Reader], size: int, order: Array | None = None
) -> tuple[Array, Array]:
    """Remove channels greedily by reconstruction error, or in the given order.

    Returns the order, and the error after 0, 1, ... `size` removals.
    """
    states = [_Elimination(reader) for reader in readers]
    rank = None if order is None else np.argsort(order)
    left = np.arange(size)
    taken, errors = [], [np.zeros(1)]
    while len(left):
        costs = sum((state.costs() for state in states), np.zeros(len(left)))
        chosen = np.argsort(costs if rank is None else rank[left], kind="stable")
        chosen = chosen[: max(size // _ROUNDS, 1)]
        taken.append(left[chosen])
        errors.append(np.maximum(costs[chosen], 0))
        gone = np.isin(np.arange(len(left)), chosen)
        left = left[~gone]
        for state in states if len(left) else ():
            state.remove(gone)
    return np.concatenate(taken), np.cumsum(np.concatenate(errors))


def lasso_order(readers: Sequence[Reader], size: int) -> Array:
    """The order in which a growing L1 penalty on per-channel gains zeroes them (He et al., 2017).

    The error is (1 - b)^T A (1 - b), where A_cd sums H_ij (W W^T)_ij over the rows of c and d.
    """
    gram = np.zeros((size, size))
    for reader in readers:
        weights, statistics = reader.weighted(), reader.statistics
        if statistics.is_full:
            products = (reader.block(statistics.gram) * (weights @ weights.swapaxes(1, 2))).sum(0)
            gram += products.reshape(size, -1, size, reader.rows.shape[1]).sum(axis=(1, 3))
        else:
            own = statistics.gram[:, reader.rows.ravel()] * np.square(weights).sum(axis=-1)
            gram += np.diag(own.sum(axis=0).reshape(size, -1).sum(axis=1))
    gram /= gram.diagonal().mean() + 1e-30
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Dead channels make the path degenerate; they go first.
        path = lars_path_gram(
            gram.sum(axis=1), gram, n_samples=1, max_iter=2 * size, method="lasso"
        )[2]
    return np.lexsort((gram.diagonal(), (path != 0).sum(axis=1)))
