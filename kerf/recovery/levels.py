"""Quantized tensors stay in these sets while they are trained."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from kerf.core.quantized import Integers, integer_limits
from kerf.recovery.constraint import Constraint, stored, straight_through
from kerf.utils.arrays import Array

_LAST_PULL = 0.005
"""At this share a step, a weight that gradients leave alone settles in some hundred steps."""


class _Levels(Constraint):
    def advance(self, weight: Any, step: Any, steps: Any) -> Any:
        """Draw each weight towards its level, more firmly as the run goes on (Nagel et al., 2022).

        Otherwise many hover on the border of two levels, and end on either by chance.
        """
        share = tf.minimum(tf.math.divide_no_nan(step, steps), 1.0)
        return weight + _LAST_PULL * share * (self._nearest(weight) - weight)

    def _nearest(self, weight: Any) -> Any:
        return self.forward(weight)

    def project(self, weight: Array) -> Array:
        form = self.integers(weight)
        assert form is not None
        return form.floats().reshape(weight.shape)


@stored
class Grid(_Levels):
    """A grid holds the multiples of a learned scale.

    Training rounds on its first scales and learns a gain on each, whose gradient is
    exact. Under LSQ (Esser et al., 2020) a new scale moves weights to other levels, which undoes
    the error feedback that they were rounded with.
    """

    rate = 0.001

    def __init__(self, shape: Sequence[int], shared: Sequence[int], bits: int) -> None:
        """`shape` is a reshape of the weight, and one scale serves the `shared` axes of it."""
        super().__init__(shape=tuple(shape), shared=tuple(shared), bits=bits)
        self._shape, self.bits = tuple(shape), bits
        self._low, self._high = integer_limits(bits)
        each = tuple(1 if axis in shared else size for axis, size in enumerate(shape))
        self._scales = self.add_weight(each, "ones", trainable=False, name="scales")
        self._log_gain = self.add_weight(each, "zeros", name="log_gain")

    def forward(self, weight: Any) -> Any:
        counts = tf.reshape(weight, self._shape) / self._scales
        # Half a level of room lets a weight on the last level still feel its gradient.
        counts = tf.clip_by_value(counts, self._low - 0.499, self._high + 0.499)
        counts = straight_through(counts, tf.round(counts))
        return tf.reshape(counts * (self._scales * tf.exp(self._log_gain)), weight.shape)

    def _nearest(self, weight: Any) -> Any:
        counts = tf.round(tf.reshape(weight, self._shape) / self._scales)
        counts = tf.clip_by_value(counts, self._low, self._high)
        return tf.reshape(counts * self._scales, weight.shape)

    def settle(self, variable: Any) -> None:
        gain = np.exp(self._log_gain.numpy())
        self.change_scales(lambda scales: scales * gain, variable)
        self._log_gain.assign(np.zeros_like(gain))

    def change_scales(self, change: Callable[[Array], Array], weight: Any) -> None:
        """The weight keeps its integers."""
        values = self.integers(weight.numpy()).values
        self._scales.assign(change(self._scales.numpy()))
        weight.assign(Integers(values, self._scales.numpy()).floats().reshape(weight.shape))

    def integers(self, weight: Array) -> Integers:
        scales = self._scales.numpy()
        counts = weight.reshape(self._shape) / scales
        np.clip(np.rint(counts, counts), self._low, self._high, counts)
        with np.errstate(invalid="ignore"):  # Training that has diverged is undone.
            return Integers(counts.astype(np.int8), scales)

    def relative_scales(self, shape: Sequence[int]) -> Array | None:
        scales = self._scales.numpy()
        each = np.broadcast_to(np.clip(scales / np.median(scales), 0.1, 10), self._shape)
        each = each.reshape(shape)
        for axis in range(each.ndim):
            if (each == (first := each.take([0], axis))).all():
                each = first
        # Buckets of one channel differ little.
        return each if each.size <= scales.size else None


@stored
class Codebook(_Levels):
    """A codebook has a few learned values, each of them a multiple of one fixed scale."""

    def __init__(self, size: int, scale: float, has_zero: bool, bounded: bool = False) -> None:
        """With `has_zero`, a mask follows this constraint, and zero is a value besides these.

        If it is `bounded`, the weight has a Keras constraint, whose range the table must keep to.
        """
        super().__init__(size=size, scale=scale, has_zero=has_zero, bounded=bounded)
        self._has_zero, self._bounded, self._scale = has_zero, bounded, np.float32(scale)
        self._table = self.add_weight((size,), "zeros", name="table")
        self.rate = 0.5 / size

    def advance(self, weight: Any, step: Any, steps: Any) -> Any:
        moved = super().advance(weight, step, steps)
        self.keep_within(weight)
        return moved

    def settle(self, variable: Any) -> None:
        self.keep_within(variable.value)

    def keep_within(self, weight: Any) -> None:
        """Keep the table in the range of these values, which meet the weight's Keras constraint."""
        if self._bounded:
            low = tf.math.ceil(tf.reduce_min(weight) / self._scale - 1e-3)
            high = tf.floor(tf.reduce_max(weight) / self._scale + 1e-3)
            self._table.assign(tf.clip_by_value(self._table, low, high))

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
        table = np.clip(np.rint(np.sort(np.nan_to_num(self._table.numpy()))), -127, 127)
        counts = np.nan_to_num(weight.ravel() / self._scale)
        chosen = table[np.searchsorted((table[1:] + table[:-1]) / 2, counts)]
        chosen = chosen * (weight.ravel() != 0) if self._has_zero else chosen
        return Integers(chosen.astype(np.int8), np.full(1, self._scale))
