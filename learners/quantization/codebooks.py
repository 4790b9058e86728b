"""A codebook gives a whole layer 2^bits values of its own choice.

The values lie on an 8-bit grid, so that every runtime can hold the result as int8 unchanged.
"""

import numpy as np

from kerf.refit.gptq import Rounded, gptq
from kerf.refit.statistics import Statistics, block_product
from kerf.utils.arrays import Array

_LLOYD_ROUNDS = 40
"""The centres start near their optimum, and a round costs only a binary search."""
_STRETCHES = (1.0, 1.1, 1.2, 1.35)
"""GPTQ widens the weights, so wider codebooks than that of k-means are tried too."""


def fit_codebook(
    matrix: Array,
    statistics: Statistics,
    bits: int,
    work: float,
    keep: Array | None = None,
) -> Rounded:
    """Weights outside `keep` are zero, which takes one of the codes.

    A kernel keeps its first codebook if refitting that would take more multiplications than `work`.
    """
    weights = statistics.diagonal[:, :, None] * statistics.importance[:, None, :]
    free = np.ones(matrix.shape, bool) if keep is None or not keep.any() else keep
    centres = weighted_k_means(matrix[free], weights[free], 2**bits - (keep is not None))

    def rounded(values: Array) -> Rounded:
        scale = np.float32(max(np.abs(values).max() / 127, 1e-12))
        table = np.unique(np.rint(values / scale)).astype(np.float32)
        found = gptq(matrix, statistics, np.full((1, 1, 1), scale), table, 2 * bool(work), keep)
        return Rounded(found.integers, found.scales, found.unrounded, table)

    def error(candidate: Rounded) -> float:
        return statistics.error(candidate.matrix(), matrix)

    if statistics.is_diagonal or 2 * matrix.size * matrix.shape[1] * len(centres) > work:
        return rounded(centres)
    best = min((rounded(centres * stretch) for stretch in _STRETCHES), key=error)
    for _ in range(2 if bits <= 5 else 0):
        refitted = _least_squares(best.integers, free, matrix, statistics)
        best = min(best, rounded(refitted), key=error)
    return best


def weighted_k_means(values: Array, weights: Array, count: int) -> Array:
    """Run Lloyd's algorithm in one dimension, where a cluster is a run of the sorted values."""
    order = np.argsort(values)
    values, weights = values[order].astype(float), weights[order].astype(float) + 1e-30
    distinct = np.unique(values)
    if len(distinct) <= count:
        return distinct
    # The best density of centres is the cube root of that of the values (Panter and Dite, 1951).
    density, edges = np.histogram(values, 16 * count, weights=weights)
    reach = np.concatenate([[0], np.cumsum(np.cbrt(density))])
    centres = np.interp((np.arange(count) + 0.5) / count * reach[-1], reach, edges)
    mass, moment = (np.concatenate([[0], np.cumsum(x)]) for x in (weights, weights * values))
    for _ in range(_LLOYD_ROUNDS):
        ends = [0, *np.searchsorted(values, (centres[1:] + centres[:-1]) / 2), len(values)]
        held = np.diff(mass[ends])
        means = np.diff(moment[ends]) / np.maximum(held, 1e-300)
        centres = np.sort(np.where(held > 1e-12 * mass[-1], means, centres))
    return centres


def _least_squares(integers: Array, free: Array, matrix: Array, statistics: Statistics) -> Array:
    """Return the values that, with the weights assigned so, give the least output error."""
    members = [(integers == value) & free for value in np.unique(integers[free])]
    gram, target = [], []
    for member in members:
        pull = (
            block_product(statistics.hessian, member.astype(np.float32))
            * statistics.importance[:, None, :]
        )
        gram.append([pull.sum(where=other, dtype=float) for other in members])
        target.append((pull * matrix).sum(dtype=float))
    return np.linalg.lstsq(np.array(gram), np.array(target), rcond=None)[0]
