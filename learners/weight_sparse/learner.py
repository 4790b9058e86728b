"""Each kernel is a unit, whose level is its sparsity."""

import math
from collections.abc import Mapping
from dataclasses import astuple, dataclass, replace
from functools import partial

import numpy as np

from kerf.core.errors import KerfError
from kerf.core.patterns import NOfM, parse_pattern, zeros_for
from kerf.core.space import Choice, Space, Unit, additive_cost
from kerf.learners.base import Levels
from kerf.learners.kernel_learner import KernelLearner, Solver
from kerf.learners.weight_sparse.stages import refit_masks
from kerf.nets.kernels import Kernel, uncompressed_matrices
from kerf.recovery.compressed import Compressed
from kerf.recovery.hints import whole_hints
from kerf.recovery.masks import GradualMask, mask_of
from kerf.recovery.prepared import PreparedModel
from kerf.refit.admm import Pruner
from kerf.refit.refitter import Fit, Purpose
from kerf.refit.statistics import Statistics
from kerf.utils.arrays import Array

_DEFAULT_SPARSITY = 0.75
_LEVEL_RATIO = 0.94
"""Each level keeps this share of the weights of the one before, as errors grow geometrically."""
_LEAST_DENSITY = 0.001
_ITERATIONS = {Purpose.ROLLOUT: 15, Purpose.INDEPENDENT: 30, Purpose.SEQUENTIAL: 90}
"""A few of ADMM's iterations rank plans rightly. The fit that usually ships gets to converge."""
_FEWEST_ITERATIONS = 24
"""A large kernel gets fewer iterations, but enough to settle."""
_GRADUAL = 200
"""With fewer steps than this, a net has no time to recover from masks that tighten."""


class WeightSparse(KernelLearner):
    @dataclass(frozen=True)
    class Options(KernelLearner.Options):
        sparsity_pattern: str
        sparsity_schedule: str

    level_name = "sparsity"

    def prepare(self) -> None:
        self._pattern = parse_pattern(self.options.sparsity_pattern)
        others = sum(math.prod(each.shape) for each in uncompressed_matrices(self.job.net))
        self._total = sum(kernel.size for kernel in self.job.kernels) + others
        super().prepare()

    def misfit(self, kernel: Kernel) -> str | None:
        channels = kernel.layout.split[kernel.layout.inputs[-1]] if kernel.layout.inputs else 1
        if isinstance(self._pattern, NOfM):
            if kernel.kind in ("depthwise", "embedding"):
                return "N:M runs along the input channels of a product, and it has none"
            if channels % self._pattern.m:
                return f"its {channels} input channels don't divide into runs of {self._pattern.m}"
        return None

    def make_space(self) -> Space:
        sparsity, prunable = self.budgets.sparsity, sum(kernel.size for kernel in self.kernels)
        most = self._pattern.sparsity if isinstance(self._pattern, NOfM) else 1 - _LEAST_DENSITY
        reach = most * prunable / self._total
        if sparsity is None and self.budgets.levels_given:
            sparsity = 0.0
        elif sparsity is None:
            sparsity = reach if isinstance(self._pattern, NOfM) else _DEFAULT_SPARSITY
        if sparsity > reach + 1e-12:
            why = f"a layer can lose at most {most:.1%} of its weights"
            if prunable < self._total:
                why += f", and the layers left alone hold {1 - prunable / self._total:.1%} of all"
            raise KerfError(
                f"--sparsity {sparsity:g} is out of reach: {why}. The most that is possible is "
                f"{math.floor(reach * 1e4) / 1e4:g}."
            )
        levels: tuple[float, ...] = (0.0, most)
        if not isinstance(self._pattern, NOfM):
            levels = _sparsity_levels(1 - sparsity * self._total / prunable)
        units = [self.unit(kernel, levels, [1 - x for x in levels]) for kernel in self.kernels]
        costs = [np.array([k.size - zeros_for(x, k.size) for x in levels]) for k in self.kernels]
        return Space(units, additive_cost(costs, self._total - prunable, self._total), 1 - sparsity)

    def broken_rule(self, unit: Unit, level: float) -> str | None:
        lead = f"the sparsity of {unit.name!r} is"
        if isinstance(self._pattern, NOfM) and level not in unit.levels:
            return f"{lead} 0 or {self._pattern.sparsity} under this pattern"
        return None if 0 <= level < 1 else f"{lead} from 0 to below 1"

    def solver(self, kernel: Kernel, matrix: Array, statistics: Statistics) -> Solver:
        pruner = Pruner(matrix, statistics, self._pattern)
        affordable = int(self.job.flops_in(0.2) / (matrix.size * matrix.shape[1]))

        def solve(level: float, purpose: Purpose) -> Fit:
            iterations = min(_ITERATIONS[purpose], max(affordable, _FEWEST_ITERATIONS))
            pruned, mask = pruner.prune(zeros_for(level, kernel.size), iterations)
            if purpose is Purpose.INDEPENDENT:  # In sequence, the next layer undoes shrinkage.
                pruned = statistics.rescaled(pruned, statistics.energy(matrix))
            return Fit(pruned, kernel.from_matrix(mask))

        return solve

    def rankings(self) -> Mapping[str, list[Array]]:
        """Rank by magnitude, and by LAMP (Lee et al., 2021): w^2 over the sum of w^2 from w up."""
        found: dict[str, list[Array]] = {"magnitude": [], "LAMP": []}
        for kernel, unit in zip(self.kernels, self.units, strict=True):
            squares = np.sort(np.square(kernel.matrix().ravel(), dtype=float))
            lamp = squares / (np.cumsum(squares[::-1])[::-1] + 1e-300)
            last = [max(zeros_for(level, kernel.size) - 1, 0) for level in unit.levels]
            found["magnitude"].append(squares[last])
            found["LAMP"].append(lamp[last])
        return found

    def levels_of(self, choice: Choice) -> dict[str, float]:
        """Ease the chosen levels by what their ladder had to overshoot the budget."""
        levels = self.space.levels(choice)
        removed = sum(levels[kernel.name] * kernel.size for kernel in self.kernels)
        if isinstance(self._pattern, NOfM) or not removed:
            return levels
        ease = (1 - self.space.budget) * self._total / removed
        if ease > 1:  # Only the rounding up to whole weights met the budget.
            return levels
        return {name: math.ceil(level * ease * 1e6 - 1e-4) / 1e6 for name, level in levels.items()}

    def apply(self, levels: Levels) -> Compressed:
        zeros = {k.name: zeros_for(levels.get(k.name, 0.0), k.size) for k in self.kernels}
        pruned = [kernel for kernel in self.kernels if zeros[kernel.name]]
        # A kernel that keeps all its weights is refitted too, to make up for those before it.
        levels = {k.name: zeros[k.name] / k.size for k in self.kernels if pruned}
        net, keep = self.refit(levels)
        masks = {kernel.path: [mask_of(keep[kernel.path])] for kernel in pruned}
        return Compressed(net, masks, hints=whole_hints(net))

    def for_training(self, refitted: Compressed, levels: Levels, steps: int) -> PreparedModel:
        schedule = self.options.sparsity_schedule
        if schedule == "one-shot" or (schedule == "auto" and steps < _GRADUAL):
            return super().for_training(refitted, levels, steps)
        pruned = [kernel for kernel in self.kernels if kernel.path in refitted.constraints]
        # Half of the way on a logarithmic scale, which a refit alone nearly makes good.
        first = {k.name: 1 - (1 - levels[k.name]) ** 0.5 for k in pruned if k.variable.trainable}
        first = {k.name: first.get(k.name, levels.get(k.name, 0.0)) for k in self.kernels}
        (net, keep), masks = self.refit(first), {}
        for kernel in pruned:
            zeros = [zeros_for(each[kernel.name], kernel.size) for each in (first, levels)]
            found = self.calibration.diagonals[kernel.path]
            given = (astuple(kernel.layout), self.options.sparsity_pattern, zeros)
            sizes = (found.diagonal.tolist(), found.importance.tolist())
            mask = GradualMask(kernel.variable.shape, *given, *sizes)
            masks[kernel.path] = [mask.holding(keep[kernel.path])]
        prepared = PreparedModel.of(replace(refitted, net=net, constraints=masks), steps)
        prepared.parts.refit = partial(refit_masks, self.job, self.execution)
        return prepared


def _sparsity_levels(density: float) -> tuple[float, ...]:
    """Return a geometric ladder of densities through this one, from dense to a twelfth of it."""
    ladder = density * _LEVEL_RATIO ** np.arange(-120, 41)
    densities = np.unique(np.clip(ladder, _LEAST_DENSITY, 1))[::-1]
    return tuple((1 - densities).tolist())
