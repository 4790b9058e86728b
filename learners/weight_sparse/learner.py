"""The learner: one unit for each kernel, whose level is its sparsity."""

import math
from collections.abc import Mapping
from functools import partial

import numpy as np

from kerf.core.constraint import Mask
from kerf.core.errors import KerfError
from kerf.core.space import Choice, Space, Unit, additive_cost
from kerf.core.workload import Cost
from kerf.evaluation.subject import Job
from kerf.learners.base import Compressed, SearchingLearner
from kerf.learners.scorer import closest
from kerf.learners.weight_sparse.gradual import GradualMask, Stages
from kerf.nets.kernels import Kernel
from kerf.nets.net import Net
from kerf.recovery.hints import whole_hints
from kerf.refit.admm import Pruner
from kerf.refit.patterns import NOfM, parse_pattern, zeros_for
from kerf.refit.statistics import Statistics
from kerf.refit.walker import refit_in_order
from kerf.utils.arrays import Array

_DEFAULT_SPARSITY = 0.75
_LEVEL_RATIO = 0.94
"""Each level keeps this share of the weights of the one before."""
_LEAST_DENSITY = 0.001
_ROLLOUT_ITERATIONS = 15
_FINAL_ITERATIONS = 90
_RATE_FACTOR = 1.5
_GRADUAL = 200
"""With fewer steps than this, a net has no time to recover from masks that tighten."""


class WeightSparse(SearchingLearner):
    level_title = "sparsity"

    def __init__(self, job: Job, cost: Cost) -> None:
        super().__init__(job, cost)
        self._pattern = parse_pattern(job.settings.sparsity_pattern)
        self._kernels = self.choose_kernels("weight-sparse can prune", self._misfit)
        self._total = sum(kernel.size for kernel in job.kernels)
        self._pruners: dict[str, Pruner] = {}
        self.space = self._make_space()

    def _misfit(self, kernel: Kernel) -> str | None:
        channels = kernel.layout.split[kernel.layout.inputs[-1]] if kernel.layout.inputs else 1
        if isinstance(self._pattern, NOfM):
            if kernel.kind in ("depthwise", "embedding"):
                return "N:M runs along the input channels of a product, and it has none"
            if channels % self._pattern.m:
                return f"its {channels} input channels don't divide into runs of {self._pattern.m}"
        return None

    def _make_space(self) -> Space:
        sparsity = self.job.settings.sparsity
        prunable = sum(kernel.size for kernel in self._kernels)
        most = self._pattern.sparsity if isinstance(self._pattern, NOfM) else 1 - _LEAST_DENSITY
        reach = most * prunable / self._total
        if sparsity is None and self.job.levels_given:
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
        kept = tuple(1 - level for level in levels)
        units = [Unit(k.name, k.kind, [k.variable], levels, kept, k.stride) for k in self._kernels]
        costs = [
            np.array([k.size - zeros_for(level, k.size) for level in levels]) for k in self._kernels
        ]
        return Space(units, additive_cost(costs, self._total - prunable, self._total), 1 - sparsity)

    def check(self, levels: Mapping[str, float]) -> None:
        super().check(levels)
        for name, level in levels.items():
            if isinstance(self._pattern, NOfM) and level not in self.space.units[0].levels:
                allowed = f"0 or {self._pattern.sparsity} under this pattern"
            elif not 0 <= level < 1:
                allowed = "from 0 to below 1"
            else:
                continue
            raise KerfError(f"In the plan, the sparsity of {name!r} is {allowed}; got {level}.")

    def _prune(self, kernel: Kernel, zeros: int, iterations: int) -> tuple[Array, Array]:
        if kernel.path not in self._pruners:
            matrix = self.scorer.originals[kernel.path]
            self._pruners[kernel.path] = Pruner(matrix, self.statistics[kernel.path], self._pattern)
        return self._pruners[kernel.path].prune(zeros, iterations)

    def _quickly_pruned(self, kernel: Kernel, zeros: int) -> Array:
        return self._prune(kernel, zeros, _ROLLOUT_ITERATIONS)[0]

    def load(self, choice: Choice) -> None:
        for kernel, level in zip(self._kernels, self.space.levels(choice).values(), strict=True):
            zeros = zeros_for(level, kernel.size)
            self.scorer.load(kernel.path, zeros, partial(self._quickly_pruned, kernel, zeros))

    def errors(self, unit: int) -> Array:
        kernel, count = self._kernels[unit], len(self.space.units[unit].levels)
        measured = np.unique(np.rint(np.linspace(0, 1, 10) ** 1.5 * (count - 1)).astype(int))
        errors = [
            self.statistics[kernel.path].error(
                self._quickly_pruned(
                    kernel, zeros_for(self.space.units[unit].levels[i], kernel.size)
                ),
                self.scorer.originals[kernel.path],
            )
            for i in measured
        ]
        # The root of the error is close to linear in the level.
        roots = np.sqrt(np.maximum.accumulate(np.maximum(errors, 0)))
        return np.interp(np.arange(count), measured, roots) ** 2

    def rankings(self) -> Mapping[str, list[Array]]:
        """Magnitude, and LAMP (Lee et al., 2021): w^2 over the sum of the layer's w^2 from w up."""
        found: dict[str, list[Array]] = {"global magnitude": [], "global LAMP": []}
        for kernel, unit in zip(self._kernels, self.space.units, strict=True):
            squares = np.sort(np.square(kernel.matrix().ravel(), dtype=float))
            lamp = squares / (np.cumsum(squares[::-1])[::-1] + 1e-300)
            last = [max(zeros_for(level, kernel.size) - 1, 0) for level in unit.levels]
            found["global magnitude"].append(squares[last])
            found["global LAMP"].append(lamp[last])
        return found

    def levels(self, choice: Choice) -> dict[str, float]:
        """The chosen levels, eased by what their grid had to overshoot the budget."""
        levels = self.space.levels(choice)
        removed = sum(levels[kernel.name] * kernel.size for kernel in self._kernels)
        if isinstance(self._pattern, NOfM) or not removed:
            return levels
        ease = (1 - self.space.budget) * self._total / removed
        if ease > 1:  # Only the rounding up to whole weights met the budget.
            return levels
        return {name: math.ceil(level * ease * 1e6 - 1e-4) / 1e6 for name, level in levels.items()}

    def apply(self, levels: Mapping[str, float]) -> Compressed:
        zeros = {k.path: zeros_for(levels.get(k.name, 0.0), k.size) for k in self._kernels}
        net, keep = self._pruned_net(zeros)
        pruned = [kernel for kernel in self._kernels if zeros[kernel.path]]
        hints = whole_hints(net)
        schedule, short = self.job.settings.sparsity_schedule, self.job.finetune_steps < _GRADUAL
        if schedule == "one-shot" or (schedule == "auto" and short):
            return Compressed(net, {k.path: [Mask(keep[k.path])] for k in pruned}, hints=hints)
        stages = Stages(self.job, net, self._pattern, self.statistics)
        masks = {k.path: GradualMask(keep[k.path], k, zeros[k.path], stages) for k in pruned}

        def loosen() -> None:
            # Half of the way on a logarithmic scale, which a refit alone nearly makes good.
            first = dict(zeros)
            for kernel in pruned:
                if kernel.variable.trainable:
                    density = (1 - zeros[kernel.path] / kernel.size) ** 0.5
                    first[kernel.path] = min(
                        zeros_for(1 - density, kernel.size), zeros[kernel.path]
                    )
            start, start_keep = self._pruned_net(first)
            net.model.set_weights(start.model.get_weights())
            for path, mask in masks.items():
                mask.loosen(start_keep[path], first[path])

        constraints = {path: [mask] for path, mask in masks.items()}
        return Compressed(net, constraints, gradual=loosen, rate_factor=_RATE_FACTOR, hints=hints)

    def _pruned_net(self, zeros: Mapping[str, int]) -> tuple[Net, dict[str, Array]]:
        """The better of refitting each kernel alone and refitting them in order, with its masks."""
        masks = {}
        for kernel in self._kernels:
            count = zeros[kernel.path]
            prune = partial(self._prune, kernel, count, 2 * _ROLLOUT_ITERATIONS)
            matrix, mask = self.job.checkpoint.remember(("prune", kernel.path, count), prune)
            self.scorer.load(kernel.path, ("final", count), partial(np.asarray, matrix))
            masks[kernel.path] = kernel.from_matrix(mask)
        alone = self.scorer.net.copy()
        if self.job.net.graph is None or not any(zeros.values()):
            return alone, masks

        def compress(kernel: Kernel, matrix: Array, statistics: Statistics) -> tuple[Array, Array]:
            pruner = Pruner(matrix, statistics, self._pattern)
            matrix, mask = pruner.prune(zeros[kernel.path], _FINAL_ITERATIONS)
            return matrix, kernel.from_matrix(mask)

        in_order = alone.copy()
        later = refit_in_order(self.job, in_order, self.statistics, dict.fromkeys(zeros, compress))
        best = closest(self.job, [alone, in_order])
        return best, masks if best is alone else masks | later


def _sparsity_levels(density: float) -> tuple[float, ...]:
    """A geometric ladder of densities through this one, from dense to a twelfth of it."""
    ladder = density * _LEVEL_RATIO ** np.arange(-120, 41)
    densities = np.unique(np.clip(ladder, _LEAST_DENSITY, 1))[::-1]
    return tuple((1 - densities).tolist())
