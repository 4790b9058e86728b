"""A mask holds some weights at zero. A gradual one tightens as the model trains."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from kerf.core.patterns import parse_pattern
from kerf.nets.kernels import Layout
from kerf.recovery.constraint import Constraint, stored
from kerf.utils.arrays import Array

_PRUNING_SHARE = 0.7
"""The rest of the steps train the final mask."""
_STEPS_A_STAGE, _MOST_STAGES = 50, 12
"""A net needs some steps to recover from a stage, and a stage may cost a calibration."""


@stored
class Mask(Constraint):
    def __init__(self, shape: Sequence[int], **arguments: Any) -> None:
        super().__init__(shape=tuple(shape), **arguments)
        self.keep = self.add_weight(tuple(shape), "ones", "bool", trainable=False, name="keep")

    def forward(self, weight: Any) -> Any:
        return weight * tf.cast(self.keep.value, weight.dtype)

    def advance(self, weight: Any, step: Any, steps: Any) -> Any:
        """An optimizer may move what is hidden, which must not count in a norm or a penalty."""
        return self.forward(weight)

    def project(self, weight: Array) -> Array:
        # A product would leave negative zeros, which sparse encoders and gzip treat as values.
        return np.where(self.keep.numpy(), weight, np.zeros((), weight.dtype))


def mask_of(keep: Array) -> Mask:
    return Mask(keep.shape).holding(keep)


def share_pruned(step: Any, steps: Any) -> Any:
    """Return the share of the way to the final sparsity (Zhu and Gupta, 2017), in stages."""
    end = _PRUNING_SHARE * steps
    stages = tf.clip_by_value(tf.floor(end / _STEPS_A_STAGE), 1, _MOST_STAGES)
    done = tf.floor(stages * tf.math.divide_no_nan(step, end)) / stages
    return 1 - tf.square(1 - tf.minimum(done, 1.0))


@stored
class GradualMask(Mask):
    """The weights go first whose loss changes the model's outputs least."""

    def __init__(
        self,
        shape: Sequence[int],
        layout: Sequence[Sequence[int]],
        pattern: str,
        zeros: Sequence[int],
        variances: Sequence[Sequence[float]],
        importances: Sequence[Sequence[float]],
    ) -> None:
        """`zeros` has the first number and the last. The last two are by input and by output."""
        given = {"layout": layout, "pattern": pattern, "zeros": zeros}
        super().__init__(shape, **given, variances=variances, importances=importances)
        self.pattern, self.importances = parse_pattern(pattern), np.array(importances, np.float32)

    def zeros_at(self, share: Any) -> Any:
        first, last = self._arguments["zeros"]
        return last - tf.cast((1 - tf.cast(share, tf.float32)) * (last - first), tf.int32)

    def lags(self, share: Any) -> Any:
        return tf.math.count_nonzero(~self.keep.value, dtype=tf.int32) < self.zeros_at(share)

    def advance(self, weight: Any, step: Any, steps: Any) -> Any:
        self.keep.assign(keep := self._tightened(weight, share_pruned(step, steps)))
        return weight * tf.cast(keep, weight.dtype)

    def settle(self, variable: Any) -> None:
        self.keep.assign(self._tightened(variable.value, 1.0))

    def _tightened(self, weight: Any, share: Any) -> Any:
        def chosen() -> Any:
            layout = Layout(*map(tuple, self._arguments["layout"]))
            scores = tf.square(layout.to_matrix(self.forward(weight))) * self.importances[:, None]
            scores *= tf.constant(self._arguments["variances"])[..., None]
            keep = self.pattern.keep(tf.where(scores > 0, scores, 0.0), self.zeros_at(share))
            return self.keep.value & tf.reshape(layout.from_matrix(keep), weight.shape)

        return tf.cond(self.lags(share), chosen, lambda: tf.identity(self.keep.value))
