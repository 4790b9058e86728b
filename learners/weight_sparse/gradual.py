"""A mask that tightens during fine-tuning, on tfmot's polynomial schedule (Zhu and Gupta, 2017)."""

from functools import lru_cache
from typing import Any

import numpy as np
import tensorflow as tf

from kerf.core.constraint import Mask
from kerf.learners.statistics import Statistics
from kerf.learners.weight_sparse.patterns import Pattern
from kerf.nets.kernels import Kernel
from kerf.utils.arrays import Array
from kerf.utils.tfmot import load_tfmot

_PRUNING_SHARE = 0.45
"""The rest of the steps train the final mask."""
_UPDATES = 40


@lru_cache(maxsize=8)
def schedule(steps: int) -> dict[int, float]:
    """For each step at which masks change, the share of the way to the final sparsity."""
    end = max(int(_PRUNING_SHARE * steps), 1)
    every = max(end // _UPDATES, 1)
    # tfmot takes sparsities below 1, so ask for half the way and double it.
    decay = load_tfmot().sparsity.keras.PolynomialDecay(0.0, 0.5, 0, end, frequency=every)
    shares = {step: 2 * float(decay(step)[1]) for step in range(every, end, every)}
    return {**shares, end: 1.0}


class GradualMask(Mask):
    def __init__(
        self, keep: Array, kernel: Kernel, statistics: Statistics, pattern: Pattern, zeros: int
    ) -> None:
        super().__init__(keep)
        self._kernel = kernel
        self._pattern = pattern
        self._saliency = statistics.diagonal[:, :, None] * statistics.importance[:, None, :]
        self._first = self._last = zeros
        self._reached = tf.Variable(0.0, dtype=tf.float64, trainable=False)

    def state(self) -> list[Any]:
        return [self.keep, self._reached]

    def loosen(self, keep: Array, zeros: int) -> None:
        """Start from this gentler mask."""
        self.keep.assign(keep)
        self._first = zeros

    def advance(self, step: int, steps: int, weight: Any) -> None:
        # A run that is short of time skips steps.
        due = (share for at, share in schedule(steps).items() if at <= step)
        share = 1.0 if step == steps else max(due, default=0.0)
        if share <= self._reached.numpy():
            return
        self._reached.assign(share)
        zeros = round(self._first + share * (self._last - self._first))
        if np.count_nonzero(~self.keep.numpy()) < zeros:
            matrix = self._kernel.to_matrix(self.project(weight.numpy()))
            mask = self._pattern.keep(np.square(matrix) * self._saliency, zeros)
            self.keep.assign(self._kernel.from_matrix(mask))
            weight.assign(self._kernel.from_matrix(matrix * mask))
