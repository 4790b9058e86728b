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
_EVERY = 10
"""Choosing a mask takes about as long as a step, so it is done once in this many."""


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
    """Return the share of the way to the final sparsity (Zhu and Gupta, 2017)."""
    done = tf.minimum(tf.math.divide_no_nan(step, _PRUNING_SHARE * steps), 1.0)
    return 1 - tf.square(1 - done)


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
        self.pattern, self.zeros = parse_pattern(pattern), tuple(zeros)

    @property
    def is_final(self) -> bool:
        return bool(np.count_nonzero(~self.keep.numpy()) >= self.zeros[1])

    def advance(self, weight: Any, step: Any, steps: Any) -> Any:
        due = (step % _EVERY == 0) & (step < _PRUNING_SHARE * steps + _EVERY)
        tightened = lambda: self._tightened(weight, share_pruned(step, steps))  # noqa: E731
        self.keep.assign(keep := tf.cond(due, tightened, lambda: tf.identity(self.keep.value)))
        return weight * tf.cast(keep, weight.dtype)

    def settle(self, variable: Any) -> None:
        self.keep.assign(self._tightened(variable.value, tf.constant(1.0)))

    def _tightened(self, weight: Any, share: Any) -> Any:
        given = self._arguments
        layout, (first, last) = Layout(*map(tuple, given["layout"])), self.zeros
        scores = tf.square(layout.to_matrix(self.forward(weight)))
        scores *= tf.constant(given["variances"])[..., None]
        scores *= tf.constant(given["importances"])[:, None]
        zeros = last - tf.cast((1 - share) * (last - first), tf.int32)
        keep = self.pattern.keep(tf.where(scores > 0, scores, 0.0), zeros)
        return self.keep.value & tf.reshape(layout.from_matrix(keep), weight.shape)
