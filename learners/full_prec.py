"""`full-prec` compresses nothing. It exports and measures any model."""

from kerf.core.space import Space, additive_cost
from kerf.learners.base import Levels
from kerf.learners.kernel_learner import KernelLearner, Solver
from kerf.recovery.compressed import Compressed
from kerf.refit.refitter import Fit
from kerf.utils.arrays import Array


class FullPrecision(KernelLearner):
    def prepare(self) -> None:
        self.kernels = []

    def make_space(self) -> Space:
        return Space([], additive_cost([], 1, 1), 1.0)

    def solver(self, kernel: object, matrix: Array, statistics: object) -> Solver:
        return lambda *_: Fit(matrix)

    def apply(self, levels: Levels) -> Compressed:
        return Compressed(self.job.net.copy())
