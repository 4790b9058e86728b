"""Makes a whole learner of a user's `kerf.Learner`: one unit for each kernel."""

import inspect
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from kerf.core import plugin
from kerf.core.constraint import Constraint, Mask, straight_through
from kerf.core.errors import KerfError
from kerf.core.space import Choice, Space, Unit, additive_cost
from kerf.core.user_code import find_object
from kerf.core.workload import Cost
from kerf.evaluation.subject import Job
from kerf.learners.base import Compressed, SearchingLearner
from kerf.learners.registry import installed
from kerf.learners.scorer import closest
from kerf.nets.kernels import Kernel
from kerf.recovery.trainer import project
from kerf.refit.walker import refit_in_order
from kerf.utils.arrays import Array
from kerf.utils.text import gist

_DEFAULT_COST = 0.5
_RATE_FACTOR = 0.5


class Projection(Constraint):
    def __init__(self, method: plugin.Learner, level: float) -> None:
        self._method, self._level = method, level

    def forward(self, weight: Any) -> Any:
        return straight_through(weight, self._method.project(tf.stop_gradient(weight), self._level))

    def project(self, weight: Array) -> Array:
        return np.asarray(self._method.project(tf.constant(weight), self._level), weight.dtype)

    def state(self) -> list[Any]:
        return []


class Plugged(SearchingLearner):
    def __init__(self, job: Job, cost: Cost) -> None:
        super().__init__(job, cost)
        self._name = name = str(job.settings.learner)
        kind = find_object(installed().get(name, name), "--learner")
        if not (inspect.isclass(kind) and issubclass(kind, plugin.Learner)):
            raise KerfError(f"--learner {name} must be a subclass of kerf.Learner.")
        self._kernels = self.choose_kernels(f"{name} can compress", self.not_float32)
        try:
            self._method = kind()
            self._levels = tuple(np.array(self._method.levels).tolist())
            prices = [self._tried(kernel) for kernel in self._kernels]
        except Exception as error:  # The user's code may raise anything.
            raise KerfError(
                f"--learner {name} raised {type(error).__name__}: {gist(error)}."
            ) from error
        self.level_title = str(self._method.level_name)
        units = [
            Unit(k.name, k.kind, [k.variable], self._levels, tuple(price / price[0]), k.stride)
            for k, price in zip(self._kernels, prices, strict=True)
        ]
        share = additive_cost(prices, 0, sum(price[0] for price in prices))
        budget = 1.0 if job.levels_given else job.settings.keep_cost or _DEFAULT_COST
        self.space = Space(units, share, budget)
        if not self.space.fits(self.space.harshest):
            least = np.ceil(share(self.space.harshest) * 1e3) / 1e3
            raise KerfError(
                f"--keep_cost {budget:g} is out of reach: at {name}'s harshest level, the least "
                f"that is possible is {least:g}."
            )

    def _tried(self, kernel: Kernel) -> Array:
        """The kernel's cost at each level. A fault in the plug-in shows here, before any work."""
        shape = tuple(kernel.variable.shape)
        prices = np.array([self._method.cost(shape, level) for level in self._levels], float)
        if not (len(prices) and prices[0] > 0 and (np.diff([*prices, 0]) <= 0).all()):
            raise ValueError("its levels must run from the dearest to the cheapest")
        traced = tf.function(lambda weight: self._method.project(weight, self._levels[-1]))
        made = traced.get_concrete_function(tf.TensorSpec(shape)).structured_outputs
        if tuple(made.shape) != shape or made.dtype != tf.float32:
            raise ValueError(f"project must give a float32 tensor of its input's shape, {shape}")
        return prices

    def check(self, levels: Mapping[str, float]) -> None:
        super().check(levels)
        for name, level in levels.items():
            if level not in self._levels:
                raise KerfError(
                    f"In the plan, the level of {name!r} is one of {self._levels}; got {level}."
                )

    def _projected(self, kernel: Kernel, level: float, matrix: Array | None = None) -> Array:
        matrix = self.scorer.originals[kernel.path] if matrix is None else matrix
        keep = self.nonzero.get(kernel.path, True)
        weight = Projection(self._method, level).project(kernel.from_matrix(matrix) * keep)
        return kernel.to_matrix(np.where(keep, weight, np.float32(0)))

    def load(self, choice: Choice) -> None:
        for kernel, index in zip(self._kernels, choice, strict=True):
            level = self._levels[index]
            self.scorer.load(kernel.path, level, partial(self._projected, kernel, level))

    def errors(self, unit: int) -> Array:
        kernel = self._kernels[unit]
        statistics, original = self.statistics[kernel.path], self.scorer.originals[kernel.path]
        errors = [statistics.error(self._projected(kernel, x), original) for x in self._levels]
        return np.maximum.accumulate(errors)

    def rankings(self) -> Mapping[str, list[Array]]:
        """The same share of each kernel's output is lost."""
        whole = (self.statistics[k.path].error(0 * k.matrix(), k.matrix()) for k in self._kernels)
        return {"global error": [self.errors(i) / (x + 1e-30) for i, x in enumerate(whole)]}

    def apply(self, levels: Mapping[str, float]) -> Compressed:
        chosen = {k.path: levels[k.name] for k in self._kernels if k.name in levels}
        for kernel in self._kernels:
            matrix = self.scorer.originals[kernel.path]
            if kernel.path in chosen:
                matrix = self._projected(kernel, chosen[kernel.path])
            self.scorer.assign(kernel.path, matrix)
        net = self.scorer.net.copy()
        if net.graph is not None:

            def compress(kernel: Kernel, matrix: Array, _: object) -> tuple[Array, None]:
                return self._projected(kernel, chosen[kernel.path], matrix), None

            in_order = net.copy()
            refit_in_order(self.job, in_order, self.statistics, dict.fromkeys(chosen, compress))
            net = closest(self.job, [net, in_order])
        masks: dict[str, list[Constraint]] = {p: [Mask(keep)] for p, keep in self.nonzero.items()}
        constraints = masks | {
            path: [*masks.get(path, []), Projection(self._method, level), *masks.get(path, [])]
            for path, level in chosen.items()
        }
        project(net, constraints)
        return Compressed(net, constraints, rate_factor=_RATE_FACTOR)
