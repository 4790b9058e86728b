"""`kerf.Learner` is the simplest learner: a cost and a projection for each level of a kernel."""

import inspect
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from kerf.core.budgets import require_reachable
from kerf.core.errors import KerfError
from kerf.core.space import Space, additive_cost
from kerf.core.user_code import find_object
from kerf.learners.base import Levels
from kerf.learners.kernel_learner import KernelLearner, Solver
from kerf.learners.registry import installed
from kerf.nets.kernels import Kernel
from kerf.recovery.compressed import Compressed
from kerf.recovery.constraint import Constraint, Projection, project
from kerf.recovery.masks import mask_of
from kerf.refit.refitter import Fit
from kerf.refit.statistics import Statistics
from kerf.utils.arrays import Array
from kerf.utils.text import gist

_DEFAULT_COST = 0.5
_RATE_FACTOR = 0.5
"""A projection is most often a kind of rounding, so this is the quantizers' factor."""


class Learner(KernelLearner):
    """Subclass this to compress one kernel at a time. Kerf makes your class with no arguments.

    Kerf searches for each kernel's level under `--keep_cost`, refits, fine-tunes and exports.
    Only `levels`, `level_name`, `cost` and `project` are public.

    Attributes:
        levels: The numbers that a kernel's level is chosen from, from gentlest to harshest.
        level_name: What reports call them.
    """

    levels: Sequence[float]

    def __init__(self) -> None:
        pass

    @abstractmethod
    def cost(self, shape: tuple[int, ...], level: float) -> float:
        """Return what a kernel of this shape costs at a level, in any unit. Harsher is cheaper."""

    @abstractmethod
    def project(self, weight: Any, level: float) -> Any:
        """Return the tensor that stands for this float32 kernel at a level, in the same shape.

        Write it in TensorFlow ops: it is also traced into the training step. It needs no
        gradient, and should leave its own result as it is.
        """

    def make_space(self) -> Space:
        try:
            levels = np.array(self.levels).tolist()
            prices = [self._prices(kernel, levels) for kernel in self.kernels]
        except Exception as error:  # The user's code may raise anything.
            raise _failure(self.name, error) from error
        units = [self.unit(k, levels, x / x[0]) for k, x in zip(self.kernels, prices, strict=True)]
        share = additive_cost(prices, 0, sum(price[0] for price in prices))
        budget = 1.0 if self.budgets.levels_given else self.budgets.keep_cost or _DEFAULT_COST
        space = Space(units, share, budget)
        least = float(share(space.harshest))
        require_reachable("keep_cost", budget, least, f"at {self.name}'s harshest level")
        return space

    def _prices(self, kernel: Kernel, levels: Sequence[float]) -> Array:
        """Return the kernel's cost at each level. A faulty plug-in fails here, before any work."""
        shape = tuple(kernel.variable.shape)
        prices = np.array([self.cost(shape, level) for level in levels], float)
        if not (len(prices) and prices[0] > 0 and (np.diff([*prices, 0]) <= 0).all()):
            raise ValueError("its levels must run from the dearest to the cheapest")
        traced = tf.function(lambda weight: self.project(weight, levels[-1]))
        result = traced.get_concrete_function(tf.TensorSpec(shape)).structured_outputs
        if tuple(result.shape) != shape or result.dtype != tf.float32:
            raise ValueError(f"project must give a float32 tensor of its input's shape, {shape}")
        return prices

    def solver(self, kernel: Kernel, matrix: Array, statistics: Statistics) -> Solver:
        keep = self.nonzero.get(kernel.path, True)

        def solve(level: float, _: object) -> Fit:
            weight = self._projection(level).project(kernel.from_matrix(matrix) * keep)
            return Fit(kernel.to_matrix(np.where(keep, weight, np.float32(0))))

        return solve

    def _projection(self, level: float) -> Projection:
        return Projection(type(self).__name__, level, self.project)

    def apply(self, levels: Levels) -> Compressed:
        chains: dict[str, list[Constraint]] = {p: [mask_of(x)] for p, x in self.nonzero.items()}
        for kernel in (k for k in self.kernels if k.name in levels):
            masks = chains.get(kernel.path, [])
            chains[kernel.path] = [
                *masks,
                self._projection(levels[kernel.name]),
                *(x.copy() for x in masks),
            ]
        project((net := self.refit(levels)[0]).weights, chains)
        return Compressed(net, chains, rate_factor=_RATE_FACTOR)


def plugin_class(name: str) -> type[Learner]:
    """Return a learner with only the plug-in's four public members, so no other name can clash."""
    kind = find_object(installed().get(name, name), "--learner")
    if not (inspect.isclass(kind) and issubclass(kind, Learner)):
        raise KerfError(f"--learner {name} must be a subclass of kerf.Learner.")
    try:
        own = kind()
        members: dict[str, Any] = {"levels": own.levels, "level_name": str(own.level_name)}
    except Exception as error:  # The user's code may raise anything.
        raise _failure(name, error) from error
    members |= {"cost": staticmethod(own.cost), "project": staticmethod(own.project)}
    return type(kind.__name__, (Learner,), {**members, "__init__": KernelLearner.__init__})


def _failure(name: str, error: Exception) -> KerfError:
    return KerfError(f"--learner {name} raised {type(error).__name__}: {gist(error)}.")
