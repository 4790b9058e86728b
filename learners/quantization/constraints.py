"""Quantized tensors stay in these sets while they are trained."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from kerf.core.constraint import Constraint, straight_through
from kerf.core.quantized import Integers, integer_limits
from kerf.utils.arrays import Array

_LAST_PULL = 0.005
"""At this share a step, a weight that gradients leave alone settles in some hundred steps."""


class _Levels(Constraint):
    def advance(self, step: int, steps: int, weight: Any) -> None:
        """Draw each weight towards its level, more firmly as the run goes on (Nagel et al., 2022).

        Otherwise many hover on the border of two levels, and end on either by chance.
        """
        if weight.trainable:
            values = weight.numpy()
            pull = _LAST_PULL * step / steps * (self.project(values) - values)
            weight.value.assign(values + pull, read_value=False)

    def project(self, weight: Array) -> Array:
        form = self.integers(weight)
        assert form is not None
        return form.floats().reshape(weight.shape)


class Grid(_Levels):
    """A grid holds the multiples of a learned scale.

    Training rounds on its first scales and learns a gain on each, whose gradient is
    exact. Under LSQ (Esser et al., 2020) a new scale moves weights to other levels, which undoes
    the error feedback that they were rounded with.
    """

    rate = 0.001

    def __init__(self, shape: tuple[int, ...], scales: Array, bits: int) -> None:
        """`scales` broadcasts to `shape`, which is a reshape of the weight."""
        self._shape, self.bits = shape, bits
        self._scales = tf.Variable(scales, trainable=False)
        self._low, self._high = integer_limits(bits)
        self._log_gain = tf.Variable(np.zeros_like(scales))

    def forward(self, weight: Any) -> Any:
        counts = tf.reshape(weight, self._shape) / self._scales
        # Half a level of room lets a weight on the last level still feel its gradient.
        counts = tf.clip_by_value(counts, self._low - 0.499, self._high + 0.499)
        counts = straight_through(counts, tf.round(counts))
        return tf.reshape(counts * (self._scales * tf.exp(self._log_gain)), weight.shape)

    def advance(self, step: int, steps: int, weight: Any) -> None:
        super().advance(step, steps, weight)
        if step == steps:
            gain = np.exp(self._log_gain.numpy())
            weight.assign((weight.numpy().reshape(self._shape) * gain).reshape(weight.shape))
            self._scales.assign(self._scales * gain)
            self._log_gain.assign(np.zeros_like(gain))

    def change_scales(self, change: Callable[[Array], Array], weight: Any) -> None:
        """The weight keeps its integers."""
        values = self.integers(weight.numpy()).values
        self._scales.assign(change(self._scales.numpy()))
        weight.assign(Integers(values, self._scales.numpy()).floats().reshape(weight.shape))

    def integers(self, weight: Array) -> Integers:
        scales = self._scales.numpy()
        counts = np.rint(np.nan_to_num(weight.reshape(self._shape) / scales))
        return Integers(np.clip(counts, self._low, self._high).astype(np.int8), scales)

    def relative_scales(self) -> Array:
        scales = self._scales.numpy()
        return np.broadcast_to(np.clip(scales / np.median(scales), 0.1, 10), self._shape)

    def state(self) -> list[Any]:
        return [self._scales, self._log_gain]


class Codebook(_Levels):
    """A codebook has a few learned values, each of them a multiple of one fixed scale."""

    def __init__(self, table: Array, scale: float, has_zero: bool) -> None:
        """With `has_zero`, a mask follows this constraint, and zero is a value besides these."""
        self._has_zero = has_zero
        self._scale = np.float32(scale)
        self._table = tf.Variable(table.astype(np.float32))
        self.rate = 0.5 / len(table)

    def advance(self, step: int, steps: int, weight: Any) -> None:
        if weight.constraint:
            self.keep_within(np.asarray(weight.constraint(weight.value)))
        super().advance(step, steps, weight)

    def keep_within(self, weight: Array) -> None:
        """Keep the table in the range of these values, which meet the weight's Keras constraint."""
        low, high = np.round(np.array([weight.min(), weight.max()]) / self._scale, 3)
        self._table.assign(np.clip(self._table.numpy(), math.ceil(low), math.floor(high)))

    def forward(self, weight: Any) -> Any:
        counts = tf.reshape(weight, [-1]) / self._scale
        counts = tf.clip_by_value(counts, -160, 160)
        table = tf.gather(self._table, tf.argsort(self._table))
        table = straight_through(table, tf.clip_by_value(tf.round(table), -127, 127))
        places = tf.searchsorted(tf.stop_gradient(table[1:] + table[:-1]) / 2, counts)
        # The codebook gets the gradient of its members, and each weight gets its own.
        chosen = tf.gather(table, places) + (counts - tf.stop_gradient(counts))
        return tf.reshape(chosen * self._scale, weight.shape)

    def integers(self, weight: Array) -> Integers:
        """Each step calls this, so it avoids eager operations, which are ten times as slow."""
        table = np.clip(np.rint(np.sort(np.nan_to_num(self._table.numpy()))), -127, 127)
        counts = np.nan_to_num(weight.ravel() / self._scale)
        chosen = table[np.searchsorted((table[1:] + table[:-1]) / 2, counts)]
        chosen = chosen * (weight.ravel() != 0) if self._has_zero else chosen
        return Integers(chosen.astype(np.int8), np.full(1, self._scale))

    def state(self) -> list[Any]:
        return [self._table]
