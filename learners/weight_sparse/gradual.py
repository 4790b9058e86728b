"""These masks tighten in stages during fine-tuning.

tfmot's polynomial schedule (Zhu and Gupta, 2017) says how far. Each stage prunes and refits on
fresh statistics of the net as it then is, and may bring back weights that an earlier one removed.
"""

from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np
import tensorflow as tf

from kerf.core.constraint import Mask
from kerf.core.execution import Execution
from kerf.evaluation.job import Job
from kerf.nets.kernels import Kernel
from kerf.refit.admm import Pruner
from kerf.refit.calibration import Calibration
from kerf.refit.patterns import Pattern
from kerf.refit.refitter import within_constraint
from kerf.refit.statistics import Statistics
from kerf.utils.arrays import Array

_PRUNING_SHARE = 0.7
"""The rest of the steps train the final mask."""
_STEPS_A_STAGE = 50
_MOST_STAGES = 12
"""A net needs some steps to recover from a stage, and each stage costs a calibration."""
_ITERATIONS = 30
"""Training goes on after each stage, so ADMM need not converge."""


@lru_cache(maxsize=8)
def schedule(steps: int) -> dict[int, float]:
    """Return, for each step at which masks change, the share of the way to the final sparsity."""
    end = max(int(_PRUNING_SHARE * steps), 1)
    count = int(np.clip(end // _STEPS_A_STAGE, 1, _MOST_STAGES))
    starts = end * np.arange(1, count) // count
    shares = 1 - np.square(1 - starts.astype(np.float32) / np.float32(end))
    return {**dict(zip(starts.tolist(), shares.tolist(), strict=True)), end: 1.0}


class Stages:
    """The masks of one net share its statistics at each stage."""

    def __init__(
        self, student: Job, pattern: Pattern, first: Calibration, execution: Execution
    ) -> None:
        # There are a dozen calibrations, so each gets a quarter of the samples.
        count = max(
            len(student.calibration_samples) // 4, min(len(student.calibration_samples), 128)
        )
        self._student = replace(
            student, options=replace(student.options, calibration_samples=count)
        )
        self._execution = Execution(devices=execution.devices, clock=execution.clock)
        self.pattern = pattern
        self.masks: dict[str, GradualMask] = {}
        self._share, self._calibration, self._late = 0.0, first, False

    def statistics(self, share: float, path: str) -> Statistics:
        if share != self._share:
            self._share, self._late = share, self._execution.must_stop()
            if not self._late:
                self._recalibrate()
        # With the diagonal alone, pruning takes no time and refits nothing.
        return self._calibration.diagonals[path] if self._late else self._calibration[path]

    def _recalibrate(self) -> None:
        weights = self._student.net.weights
        for path, mask in self.masks.items():  # Weights drift behind their masks.
            weights[path].assign(mask.project(weights[path].numpy()))
        self._calibration = Calibration(self._student, self._execution)


class GradualMask(Mask):
    def __init__(self, keep: Array, kernel: Kernel, zeros: int, stages: Stages) -> None:
        super().__init__(keep)
        self._kernel, self._stages = kernel, stages
        self._first = self._last = zeros
        self._reached = tf.Variable(0.0, dtype=tf.float64, trainable=False)
        stages.masks[kernel.path] = self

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
        if self._first == self._last or share <= self._reached.numpy():
            return
        self._reached.assign(share)
        kernel, statistics = self._kernel, self._stages.statistics(share, self._kernel.path)
        matrix = np.nan_to_num(kernel.to_matrix(self.project(weight.numpy())))
        pruner = Pruner(matrix, statistics, self._stages.pattern)
        zeros = round(self._first + share * (self._last - self._first))
        matrix, mask = pruner.prune(zeros, _ITERATIONS)
        self.keep.assign(kernel.from_matrix(mask))
        weight.assign(within_constraint(weight, kernel.from_matrix(matrix)))
