"""Most learners compress each kernel by itself, and only say what a kernel becomes at a level."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

from kerf.core.space import Choice, Unit
from kerf.learners.base import BaseLearner, Levels, error_curve
from kerf.nets.kernels import Kernel
from kerf.nets.net import Net
from kerf.refit.calibration import Calibration, is_large
from kerf.refit.refitter import Fit, Purpose, Refitter
from kerf.refit.statistics import Statistics
from kerf.utils.allocator import give_back
from kerf.utils.arrays import Array

Solver = Callable[[float, Purpose], Fit]
"""A solver compresses one matrix at any level."""

_MOST_PROBES = 10
"""Each probe of a kernel's error is a solve, and the curve between them is smooth."""


class KernelLearner(BaseLearner):
    """This supplies the roll-outs, the errors and the refit. Each kernel is one unit."""

    weighs_outputs = True
    """Its solver trades the error in one output of a kernel against that in another."""

    def prepare(self) -> None:
        self.kernels = self.choose_kernels()

    @abstractmethod
    def solver(self, kernel: Kernel, matrix: Array, statistics: Statistics) -> Solver:
        """Do the work that all levels share, such as factoring the Hessian."""

    def unit(
        self, kernel: Kernel, levels: Sequence[float], kept: Any, original: Any = None
    ) -> Unit:
        facts = (tuple(levels), tuple(kept), kernel.stride, original, self.level_name)
        return Unit(kernel.name, kernel.kind, [kernel.variable], *facts)

    @cached_property
    def nonzero(self) -> dict[str, Array]:
        """Return, for each kernel that came with zeros, a mask of its other weights."""
        masks = ((kernel.path, kernel.variable.numpy() != 0) for kernel in self.source.kernels)
        return {path: mask for path, mask in masks if not mask.all()}

    @cached_property
    def statistics(self) -> Calibration | Mapping[str, Statistics]:
        """A large model's roll-outs go by the Hessians' diagonals, with which solving is quick.

        A tied head's inputs are so alike that its diagonal would overrate its error fourfold.
        """
        if not is_large(self.source):
            return super().statistics
        tied = [k.path for k in self.kernels if k.by_token and k.source is not None]
        whole = self.calibration.of_few(tied, self.weighs_outputs) if tied else None
        found = self.calibration.diagonals | (whole or {})
        give_back()
        return found

    @cached_property
    def _solvers(self) -> dict[str, Solver]:
        originals, statistics = self.scorer.originals, self.statistics
        return {k.path: self.solver(k, originals[k.path], statistics[k.path]) for k in self.kernels}

    def quick_fit(self, kernel: Kernel, level: float) -> Fit:
        return self._solvers[kernel.path](level, Purpose.ROLLOUT)

    def _quick_matrix(self, kernel: Kernel, level: float) -> Array:
        key = (kernel.path, level, "as solved")
        return self.scorer.cached(key, lambda: self.quick_fit(kernel, level).matrix)

    def load(self, choice: Choice) -> None:
        for kernel, unit, index in zip(self.kernels, self.units, choice, strict=True):
            level = unit.levels[index]
            self.scorer.load(kernel.path, level, partial(self._quick_matrix, kernel, level))

    def end_search(self) -> None:
        if is_large(self.source):
            for name in ("scorer", "_solvers", "statistics"):
                vars(self).pop(name, None)
            give_back()

    def errors(self, unit: int) -> Array:
        kernel, levels = self.kernels[unit], self.units[unit].levels
        original, statistics = self.scorer.originals[kernel.path], self.statistics[kernel.path]

        def error(index: int) -> float:
            return statistics.error(self._quick_matrix(kernel, levels[index]), original)

        places = np.linspace(0, 1, min(len(levels), _MOST_PROBES))
        # Good plans lie among the gentler levels, so a long ladder is probed closer there.
        return error_curve(
            error, len(levels), places if len(places) == len(levels) else places**1.5
        )

    def rankings(self) -> Mapping[str, list[Array]]:
        """Under this criterion, each kernel loses the same share of its output."""
        pairs = ((self.statistics[k.path], self.scorer.originals[k.path]) for k in self.kernels)
        whole = [statistics.error(0 * matrix, matrix) + 1e-30 for statistics, matrix in pairs]
        return {"error": [self.errors(unit) / each for unit, each in enumerate(whole)]}

    def refit(self, levels: Levels, start: Net | None = None) -> tuple[Net, dict[str, Any]]:
        """Return a copy with the kernels that the plan names compressed, and their details."""
        by_path = {k.path: levels[k.name] for k in self.kernels if k.name in levels}

        def solve(purpose: Purpose, kernel: Kernel, matrix: Array, statistics: Statistics) -> Fit:
            return self.solver(kernel, matrix, statistics)(by_path[kernel.path], purpose)

        refitter = Refitter(self.source, self.calibration, self.execution, self.weighs_outputs)
        return refitter.refit(by_path, solve, start)
