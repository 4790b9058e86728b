"""The sets that quantized tensors stay in while they are trained."""

from typing import Any

import numpy as np
import tensorflow as tf

from kerf.core.constraint import Constraint
from kerf.core.quantized import Integers, integer_limits
from kerf.utils.arrays import Array


def _straight_through(value: Any, rounded: Any) -> Any:
    return value + tf.stop_gradient(rounded - value)


class Grid(Constraint):
    """Multiples of a learned step (LSQ; Esser et al., 2020)."""

    def __init__(self, shape: tuple[int, ...], steps: Array, bits: int) -> None:
        """`steps` broadcasts to `shape`, which is a reshape of the weight."""
        self._shape = shape
        self._start = steps
        self._low, self._high = integer_limits(bits)
        # The logarithm keeps a step positive, and makes its changes relative.
        self._growth = tf.Variable(np.zeros_like(steps))
        self.rate = 0.008 / self._high

    def _steps(self) -> Any:
        return self._start * tf.exp(self._growth)

    def forward(self, weight: Any) -> Any:
        steps = self._steps()
        counts = tf.reshape(weight, self._shape) / steps
        # Half a step of room lets a weight on the last level still feel its gradient.
        counts = tf.clip_by_value(counts, self._low - 0.499, self._high + 0.499)
        return tf.reshape(_straight_through(counts, tf.round(counts)) * steps, weight.shape)

    def integers(self, weight: Array) -> Integers:
        steps = self._steps().numpy()
        counts = np.rint(np.nan_to_num(weight.reshape(self._shape) / steps))
        return Integers(np.clip(counts, self._low, self._high).astype(np.int8), steps)

    def project(self, weight: Array) -> Array:
        return self.integers(weight).floats().reshape(weight.shape)

    def scale(self) -> Array:
        typical = np.median(self._start)
        return np.broadcast_to(np.clip(self._start / typical, 0.1, 10), self._shape)

    def state(self) -> list[Any]:
        return [self._growth]


class Codebook(Constraint):
    """A few learned values, each of them a multiple of one fixed step."""

    def __init__(self, table: Array, step: float) -> None:
        self._step = np.float32(step)
        self._table = tf.Variable(table.astype(np.float32))
        self.rate = 0.5 / len(table)

    def _values(self) -> Any:
        table = tf.gather(self._table, tf.argsort(self._table))
        return _straight_through(table, tf.clip_by_value(tf.round(table), -127, 127))

    def _nearest(self, counts: Any, table: Any) -> Any:
        borders = tf.stop_gradient(table[1:] + table[:-1]) / 2
        return tf.gather(table, tf.searchsorted(borders, counts))

    def forward(self, weight: Any) -> Any:
        counts = tf.reshape(weight, [-1]) / self._step
        counts = tf.clip_by_value(counts, -160, 160)
        # The codebook gets the gradient of its members, and each weight gets its own.
        chosen = self._nearest(counts, self._values()) + (counts - tf.stop_gradient(counts))
        return tf.reshape(chosen * self._step, weight.shape)

    def integers(self, weight: Array) -> Integers:
        counts = tf.constant(np.nan_to_num(weight.ravel() / self._step))
        chosen = np.rint(np.nan_to_num(self._nearest(counts, self._values()).numpy()))
        return Integers(chosen.astype(np.int8), np.full(1, self._step))

    def project(self, weight: Array) -> Array:
        return self.integers(weight).floats().reshape(weight.shape)

    def state(self) -> list[Any]:
        return [self._table]
