"""All three methods are applied to one kernel, quickly enough for a roll-out."""

from functools import cached_property

import numpy as np

from kerf.core.patterns import Pattern, zeros_for
from kerf.learners.quantization.grids import fit_grid
from kerf.refit.admm import Pruner
from kerf.refit.elimination import without_rows
from kerf.refit.statistics import Statistics
from kerf.utils.arrays import Array

_ITERATIONS = 12
"""These of ADMM are fewer than weight-sparse's, as new widths make most solves new."""


class JointSolver:
    """This prunes and rounds one kernel that has lost these inputs."""

    def __init__(
        self,
        matrix: Array,
        statistics: Statistics,
        removed: Array,
        pattern: Pattern,
        one_scale: bool = False,
    ) -> None:
        self._pattern, self._one_scale = pattern, one_scale
        self._shape, self._kept = matrix.shape, np.delete(np.arange(matrix.shape[1]), removed)
        self._matrix = without_rows(matrix, statistics, removed)[:, self._kept]
        self._all_statistics = statistics

    @cached_property
    def _statistics(self) -> Statistics:
        return self._all_statistics.of_inputs(self._kept)

    @cached_property
    def _pruner(self) -> Pruner:
        return Pruner(self._matrix, self._statistics, self._pattern)

    def solve(self, sparsity: float, bits: int, noise: Array | None = None) -> Array:
        """If rounding would take too long, its `noise` on the whole matrix is added instead."""
        matrix, keep = self._matrix, None
        if not len(self._kept):
            return np.zeros(self._shape, np.float32)
        if sparsity:
            matrix, keep = self._pruner.prune(zeros_for(sparsity, matrix.size), _ITERATIONS)
        if noise is not None:
            matrix = matrix + noise[:, self._kept] * (True if keep is None else keep)
        elif bits < 8:  # At 8 bits the rounding changes no plan's rank.
            run = 0 if self._one_scale else matrix.shape[1]
            found = fit_grid(matrix, self._statistics, bits, run, 0, keep)
            matrix = found.matrix()
        whole = np.zeros(self._shape, np.float32)
        whole[:, self._kept] = matrix
        return whole
