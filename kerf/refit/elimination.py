"""The optimal brain surgeon ranks channels, and refits the layers that read them."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.linalg import cho_factor, cho_solve
from sklearn.linear_model import lars_path_gram

from kerf.refit.statistics import Statistics, within
from kerf.utils.arrays import Array

_MANY_ROWS = 512
"""NumPy solves in float64, which for more rows than this takes longer than scoring a plan."""
_ROUNDS = 24
"""Each update inverts a matrix, so a wide group loses several channels between two of them."""


@dataclass(frozen=True)
class Reader:
    """A reader is a kernel that sums over a group's channels."""

    matrix: Array
    statistics: Statistics
    rows: Array
    """This (channels, rows of each) holds the matrix rows of each channel of the group."""

    def parts(self, blocks: Sequence[Array]) -> Iterator[tuple[Array, Array, Array]]:
        """Yield some channels, their weights and their part of the Hessian's or inverse's blocks.

        The weights are scaled so that errors are shares of the output that matters. The channels
        of one part have equally many rows in one block.
        """
        importance = self.statistics.importance
        total = float((self.statistics.energy(self.matrix) * importance).sum()) + 1e-30
        for block, span in zip(blocks, self.statistics.spans, strict=True):
            counts = ((self.rows >= span.start) & (self.rows < span.stop)).sum(axis=1)
            for count in np.unique(counts[counts > 0]):
                channels = np.flatnonzero(counts == count)
                rows = within(self.rows[channels].ravel(), span)
                weights = self.matrix[:, rows + span.start] * np.sqrt(importance / total)[:, None]
                own = block[:, rows] if block.ndim == 2 else block[:, rows[:, None], rows]
                yield channels, weights, own


def without_rows(matrix: Array, statistics: Statistics, removed: Array) -> Array:
    """Return the least-squares matrix that doesn't use these rows.

    With P = H^-1 and r the removed rows, that is W - P[:, r] P[r, r]^-1 W[r]. Where many go,
    it is quicker to add H[k, k]^-1 H[k, r] W[r] to the kept rows k.
    """
    matrix = matrix.copy()
    for index, span in enumerate(statistics.spans):
        if not len(rows := within(removed, span)) or statistics.is_diagonal:
            continue
        if len(matrix) == 1 and len(rows) > _MANY_ROWS:
            hessian, part = statistics.hessian[index][0], matrix[0, span]
            kept = np.delete(np.arange(len(part)), rows)
            if len(kept):
                own = hessian[kept]
                lost = own.take(rows, 1) @ part[rows]
                part[kept] += cho_solve(cho_factor(own.take(kept, 1), check_finite=False), lost)
        else:
            columns, part = statistics.inverse[index][:, :, rows], matrix[:, span]
            part -= columns @ np.linalg.solve(columns[:, rows], part[:, rows])
    matrix[:, removed] = 0
    return matrix


class _Elimination:
    """This follows some weights and their inverse Hessian, as channels go."""

    def __init__(self, channels: Array, weights: Array, inverse: Array) -> None:
        self.channels, self._each = channels, weights.shape[1] // len(channels)
        self._inverse = inverse if inverse.ndim == 3 else None
        self._weights = weights if inverse.ndim == 3 else weights / np.sqrt(inverse[..., None])

    def costs(self) -> Array:
        """Return the error that each channel's removal adds, tr(W_c^T P_cc^-1 W_c)."""
        groups, rows, outputs = self._weights.shape
        weights = self._weights.reshape(groups, -1, self._each, outputs)
        if self._inverse is None:
            return np.square(weights).sum(axis=(0, 2, 3))
        own = np.arange(rows).reshape(-1, self._each)
        blocks = np.linalg.inv(self._inverse[:, own[:, :, None], own[:, None, :]])
        return (blocks * (weights @ weights.swapaxes(-1, -2))).sum(axis=(0, 2, 3))

    def remove(self, channels: Array) -> None:
        gone = np.isin(self.channels, channels)
        flags, self.channels = np.repeat(gone, self._each), self.channels[~gone]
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
    states = [
        _Elimination(*part) for each in readers for part in each.parts(each.statistics.inverse)
    ]
    rank = None if order is None else np.argsort(order)
    left = np.arange(size)
    taken, errors = [], [np.zeros(1)]
    while len(left):
        costs = np.zeros(size)
        for state in states:
            costs[state.channels] += state.costs()
        costs = costs[left]
        chosen = np.argsort(costs if rank is None else rank[left], kind="stable")
        chosen = chosen[: max(size // _ROUNDS, 1)]
        taken.append(left[chosen])
        errors.append(np.maximum(costs[chosen], 0))
        left = np.delete(left, chosen)
        for state in states if len(left) else ():
            state.remove(taken[-1])
    return np.concatenate(taken), np.cumsum(np.concatenate(errors))


def lasso_order(readers: Sequence[Reader], size: int) -> Array:
    """Return the order in which a growing L1 penalty zeroes the channels' gains (He et al., 2017).

    The error is (1 - b)^T A (1 - b), where A_cd sums H_ij (W W^T)_ij over the rows of c and d.
    """
    gram = np.zeros((size, size))
    for reader in readers:
        for channels, weights, hessian in reader.parts(reader.statistics.hessian):
            count, each = len(channels), weights.shape[1] // len(channels)
            if hessian.ndim == 3:
                products = (hessian * (weights @ weights.swapaxes(1, 2))).sum(0)
                sums = products.reshape(count, each, count, each).sum(axis=(1, 3))
                gram[np.ix_(channels, channels)] += sums
            else:
                own = (hessian * np.square(weights).sum(axis=-1)).sum(axis=0)
                gram[channels, channels] += own.reshape(count, each).sum(axis=1)
    gram /= gram.diagonal().mean() + 1e-30
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Dead channels make the path degenerate; they go first.
        path = lars_path_gram(
            gram.sum(axis=1), gram, n_samples=1, max_iter=2 * size, method="lasso"
        )[2]
    return np.lexsort((gram.diagonal(), (path != 0).sum(axis=1)))
