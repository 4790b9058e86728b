"""ADMM prunes a matrix and refits the weights that stay, in closed form."""

from typing import Any

import numpy as np
import tensorflow as tf

from kerf.core.patterns import Pattern
from kerf.core.tensors import cholesky, compiled, gram
from kerf.refit.statistics import Statistics
from kerf.utils.arrays import Array

_PENALTY = 0.5
"""This is rho. Near the scaled Hessian's unit diagonal, neither term of the update dominates."""


class Pruner:
    """This minimises tr((W - W0)^T H (W - W0)) over sparse W, by ADMM (after Boza, 2024).

    With H scaled to a unit diagonal, each iteration is

        W <- (H + rho I)^-1 (H W0 + rho (Z - U))
        Z <- mask * (W + U)
        U <- U + W - Z

    and the mask tightens on a cubic schedule over the first two thirds of them.
    """

    def __init__(self, matrix: Array, statistics: Statistics, pattern: Pattern) -> None:
        self._matrix = matrix
        self._pattern = pattern
        self._importance = statistics.importance[:, None, :]
        self._scale = np.sqrt(statistics.diagonal)[..., None]
        self._solver = []
        for block, span in zip(statistics.hessian, statistics.spans, strict=True):
            if not statistics.is_diagonal:
                block = block / self._scale[:, span] / self._scale[:, span].transpose(0, 2, 1)
                np.einsum("gii->gi", block)[:] += _PENALTY
                self._solver.append(_PENALTY * gram(cholesky(block)[1]))

    def prune(self, zeros: int, iterations: int) -> tuple[Array, Array]:
        """Return the refitted matrix, and the mask of the weights that stay."""
        start = self._matrix * self._scale
        if not self._solver or not zeros:
            mask = self._pattern.keep(np.square(start) * self._importance, zeros).numpy()
            return np.where(mask, self._matrix, np.float32(0)), mask
        tightening = max(2 * iterations // 3, 1)
        counts = np.rint(zeros * (1 - np.linspace(1, 0, tightening + 1)[1:] ** 3)).astype(np.int32)
        given = (start, self._importance, counts, iterations, *self._solver)
        sparse, mask = (x.numpy() for x in _iterated(*given, pattern=self._pattern))
        return np.where(mask, sparse / self._scale, np.float32(0)), mask


@compiled
def _iterated(
    start: Any, importance: Any, counts: Any, iterations: Any, *solver: Any, pattern: Pattern
) -> tuple[Any, Any]:
    """`counts` has the zeros of each of the first iterations."""

    def iterate(number: Any, sparse: Any, dual: Any, mask: Any) -> tuple[Any, ...]:
        # The first line of the update, rearranged to need one product.
        parts = tf.split(sparse - dual - start, [tf.shape(block)[1] for block in solver], 1)
        moved = start + tf.concat([*map(tf.matmul, solver, parts)], 1) + dual
        mask = tf.cond(
            number < tf.size(counts),
            lambda: pattern.keep(tf.square(moved) * importance, counts[number]),
            lambda: mask,
        )
        sparse = moved * tf.cast(mask, moved.dtype)
        return number + 1, sparse, moved - sparse, tf.ensure_shape(mask, [None] * 3)

    first = (0, start, tf.zeros_like(start), tf.ones_like(start, tf.bool))
    _, sparse, _, mask = tf.while_loop(lambda number, *_: number < iterations, iterate, first)
    return sparse, mask
