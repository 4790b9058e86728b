"""ADMM prunes a matrix and refits the weights that stay, in closed form."""

import numpy as np

from kerf.refit.patterns import Pattern
from kerf.refit.statistics import Statistics, block_product, spd_inverse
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
                identity = np.eye(block.shape[-1], dtype=np.float32)
                self._solver.append(_PENALTY * spd_inverse(block + _PENALTY * identity))

    def prune(self, zeros: int, iterations: int) -> tuple[Array, Array]:
        """Return the refitted matrix, and the mask of the weights that stay."""
        start = self._matrix * self._scale
        if not self._solver or not zeros:
            mask = self._keep(start, zeros)
            return np.where(mask, self._matrix, np.float32(0)), mask
        sparse, dual = start, np.zeros_like(start)
        tightening = max(2 * iterations // 3, 1)
        for iteration in range(1, iterations + 1):
            # The first line above, rearranged to need one product.
            moved = start + block_product(self._solver, sparse - dual - start) + dual
            if iteration <= tightening:
                mask = self._keep(moved, round(zeros * (1 - (1 - iteration / tightening) ** 3)))
            sparse = moved * mask
            dual = moved - sparse
        return np.where(mask, sparse / self._scale, np.float32(0)), mask

    def _keep(self, scaled: Array, zeros: int) -> Array:
        return self._pattern.keep(np.square(scaled) * self._importance, zeros)
